#include <numeric>

#include "base/random.h"
#include "bench/bench.h"
#include "store/synthetic.h"

namespace spillway {

constexpr int64_t kExperts = 64, kChosen = 16, kWidth = 3584, kHidden = 3072, kMaxTokens = 512;
constexpr Activation kActivation = {4, 25};

struct Rig {
    Mapping memory;
    std::vector<Expert> experts;
    Tensor x, y;
    std::vector<int32_t> ids;
    std::vector<float> weights = std::vector<float>(kMaxTokens * kChosen, 1.0f / kChosen);
};

static Status rig_open(Pool& pool, Rig* rig) {
    const int64_t matrix_bytes = weight_bytes({Format::mxfp4, nullptr, nullptr, kHidden, kWidth});
    TRY(map_memory(
        3 * kExperts * matrix_bytes + 2 * kMaxTokens * padded_stride(kWidth) * int64_t(sizeof(float)),
        &rig->memory));
    Arena arena = {rig->memory.get()};
    const auto matrix = [&](int64_t rows, int64_t cols) {
        const ListedTensor tensor = {"w", Format::mxfp4, {rows, cols}, {0, 0.02f}};
        return synthesize(pool, tensor, uint64_t(arena.used_bytes), take_bytes(arena, matrix_bytes));
    };
    while (rig->experts.size() < kExperts)
        rig->experts.push_back({matrix(kHidden, kWidth), matrix(kHidden, kWidth), matrix(kWidth, kHidden)});
    rig->x = take_tensor(arena, kMaxTokens, kWidth);
    rig->y = take_tensor(arena, kMaxTokens, kWidth);
    for (int64_t i = 0; i < kMaxTokens * rig->x.stride; i++)
        rig->x.data[i] = float(2 * random_unit(1, i) - 1);

    // Four rows in a row share no expert, so single tokens taken in turn never find theirs in a cache.
    for (int64_t row = 0; row < kMaxTokens; row += kExperts / kChosen) {
        int32_t order[kExperts];
        std::iota(order, order + kExperts, 0);
        std::ranges::sort(order, {}, [&](int32_t e) { return random_bits(row, e); });
        rig->ids.insert(rig->ids.end(), order, order + kExperts);
    }
    return {};
}

static ExpertCall call_of(const Rig& rig, int64_t tokens, const int32_t* ids) {
    ExpertCall call = {rig.y, rig.x, rig.experts, kActivation, kChosen, ids, rig.weights.data()};
    call.x.rows = call.y.rows = tokens;
    return call;
}

// The chain from `first` on; that device must do all the work.
static Status chain_from(Machine& machine, size_t first, const Rig& rig, Chain& chain) {
    chain_declare(chain, call_of(rig, kMaxTokens, nullptr));
    return chain_reserve(chain, std::span(machine.devices).subspan(first));
}

static Status check_alone(const Chain& chain, Backend backend) {
    if (backend == Backend::cpu || chain.counts.pairs[int(Backend::cpu)] == 0) return {};
    return fail("%s left some of the benchmark's experts to the CPU; it needs 1.5 GB of VRAM",
                backend_name(backend));
}

static Status time_resident(Chain& chain, const Rig& rig, std::vector<ExpertTiming>* timings) {
    const Backend backend = chain.tiers.front().device->backend;
    TRY(chain_run(chain, call_of(rig, kExperts / kChosen, rig.ids.data())));  // fills the slots
    for (const int64_t tokens : {int64_t(1), kMaxTokens}) {
        const auto step = [&](int64_t i) {
            return chain_run(chain, call_of(rig, tokens, &rig.ids[i % (kMaxTokens / tokens) * kChosen]));
        };
        ExpertTiming timing = {backend,
                               tokens,
                               {},
                               double(std::min(kExperts, tokens * kChosen) * expert_bytes(rig.experts[0])),
                               2.0 * 3 * kWidth * kHidden * kChosen * double(tokens)};
        TRY(time_repeatedly(chain.monitor, 1.5, step, &timing.timing));
        timings->push_back(timing);
    }
    return check_alone(chain, backend);
}

static Status time_uploads(Chain& gpu, Chain& cpu, const Rig& rig, std::vector<UploadTiming>* timings) {
    const Backend backend = gpu.tiers.front().device->backend;
    std::vector<int32_t> ids(kMaxTokens * kChosen);
    for (const int64_t tokens : {1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128}) {
        Timing upload, compute;
        for (auto [chain, timing] : {std::pair(&gpu, &upload), std::pair(&cpu, &compute)}) {
            const auto step = [&, on = chain](int64_t i) {
                for (int64_t pair = 0; pair < tokens * kChosen; pair++)
                    ids[pair] = int32_t((i * kChosen + pair % kChosen) % kExperts);
                return chain_run(*on, call_of(rig, tokens, ids.data()));
            };
            TRY(time_repeatedly(chain->monitor, 0.15, step, timing));
        }
        timings->push_back(
            {backend, tokens, upload.median_seconds / kChosen, compute.median_seconds / kChosen});
    }
    return check_alone(gpu, backend);
}

Status bench_experts(Machine& machine, bool exact, const Monitor& monitor,
                     std::vector<ExpertTiming>* resident, std::vector<UploadTiming>* uploads) {
    Rig rig;
    TRY(rig_open(machine.pool, &rig));
    const size_t last = machine.devices.size() - 1;
    Chain cpu = {.exact = exact, .monitor = monitor};
    TRY(chain_from(machine, last, rig, cpu));
    TRY(time_resident(cpu, rig, resident));
    for (size_t first = 0; first < last; first++) {
        Chain keeping = {.exact = exact, .monitor = monitor};
        TRY(chain_from(machine, first, rig, keeping));
        if (keeping.short_handed) continue;
        TRY(time_resident(keeping, rig, resident));
        Chain passing = {.exact = exact, .upload_tokens = 1, .max_resident_bytes = 0, .monitor = monitor};
        TRY(chain_from(machine, first, rig, passing));
        TRY(time_uploads(passing, cpu, rig, uploads));
    }
    return {};
}

}  // namespace spillway
