// Memory that GPUs read experts from directly, without the CPU's threads.
#include <unistd.h>

#include "experts/chain.h"
#include "store/checkpoint.h"
#include "store/read_request.h"

namespace spillway {

bool is_shared(const Tier& tier, const Expert& expert) { return any_holds(tier.shared, expert.gate.codes); }

static void note_shared(const Chain& chain, Tier& tier, const Status& status, std::span<const Bytes> ranges) {
    tier.shared.clear();
    if (!status.ok())
        return notice(chain.monitor, strf("uploads to %s will be slower: %s",
                                          backend_name(tier.device->backend), status.message.c_str()));
    if (!tier.sharing) tier.sharing.reset(tier.device);
    tier.shared.assign(ranges.begin(), ranges.end());
}

void chain_share(Chain& chain, Bytes memory) {
    for (Tier& tier : chain.tiers)
        if (const DeviceTable& table = *tier.device->table; table.share && !memory.empty())
            note_shared(chain, tier, table.share(tier.device->self(), memory), {&memory, 1});
}

// The runs of pages that hold routed experts. None crosses from one shard to the next.
static std::vector<Bytes> expert_pages(const Chain& chain, const Checkpoint& checkpoint) {
    std::vector<std::pair<const uint8_t*, int64_t>> planes;
    for (const ExpertLayer& layer : chain.layers) {
        for (const Expert& expert : is_routed(layer) ? layer.experts : std::span<const Expert>()) {
            const ReadRequest request = read_request(expert);
            for_planes(request,
                       [&](const uint8_t* plane, int64_t bytes) { planes.emplace_back(plane, bytes); });
        }
    }
    std::ranges::sort(planes);
    const int64_t page_bytes = getpagesize();
    std::vector<Bytes> runs;
    const Shard* last_shard = nullptr;
    for (const auto& [plane, bytes] : planes) {
        const Shard* shard =
            last_shard && holds(*last_shard, plane) ? last_shard : shard_holding(checkpoint, plane);
        if (!shard) continue;
        uint8_t* const base = shard->mapping.get();
        uint8_t *begin = base + (plane - base) / page_bytes * page_bytes,
                *end = base + round_up(plane + bytes - base, page_bytes);
        if (std::exchange(last_shard, shard) == shard && begin <= runs.back().data() + runs.back().size())
            runs.back() = {runs.back().data(), std::max(end, runs.back().data() + runs.back().size())};
        else
            runs.emplace_back(begin, end);
    }
    return runs;
}

void chain_share_files(Chain& chain, const Checkpoint& checkpoint) {
    for (Tier& tier : chain.tiers) {
        if (!tier.device->table->share_files) continue;
        const std::vector<Bytes> runs = expert_pages(chain, checkpoint);
        if (!runs.empty())
            note_shared(chain, tier, tier.device->table->share_files(tier.device->self(), runs), runs);
    }
}

void chain_unshare(Chain& chain) {
    for (Tier& tier : chain.tiers) {
        tier.sharing.reset();
        tier.shared.clear();
    }
}

}  // namespace spillway
