#include "store/page_runs.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace spillway {

std::vector<std::span<uint8_t>> page_runs(const Checkpoint& checkpoint, std::vector<FileRange> planes,
                                          int64_t most_bytes) {
    std::ranges::sort(planes, {}, &FileRange::data);
    const int64_t page_bytes = getpagesize();
    std::vector<std::span<uint8_t>> runs;
    const Shard* last_shard = nullptr;
    for (const FileRange plane : planes) {
        const Shard* shard = last_shard && holds(*last_shard, plane.data())
                                 ? last_shard
                                 : shard_holding(checkpoint, plane.data());
        if (!shard) continue;
        uint8_t* const base = shard->mapping.get();
        uint8_t* const begin = base + (plane.data() - base) / page_bytes * page_bytes;
        uint8_t* const end = base + round_up(plane.data() + plane.size() - base, page_bytes);
        const bool is_same_shard = std::exchange(last_shard, shard) == shard;
        uint8_t* const last_end = is_same_shard ? runs.back().data() + runs.back().size() : nullptr;
        if (is_same_shard && begin <= last_end && end - runs.back().data() <= most_bytes)
            runs.back() = {runs.back().data(), std::max(end, last_end)};
        else
            runs.emplace_back(begin, end);
    }
    return runs;
}

}  // namespace spillway
