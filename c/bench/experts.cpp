#include <numeric>

#include "base/random.h"
#include "bench/bench.h"
#include "store/synthetic.h"

namespace spillway {

constexpr int64_t kMaxTokens = 512, kTurns = 4;

struct ExpertRig {
    const ExpertShape& shape;
    Mapping memory;
    std::vector<Expert> experts;
    Tensor x, y;
    std::vector<int32_t> ids;
    std::vector<float> weights;
};

static Status rig_open(Pool& pool, ExpertRig* rig) {
    const ExpertShape& s = rig->shape;
    const int64_t experts = kTurns * s.chosen,
                  matrix_bytes = slot_bytes(Weight{s.format, nullptr, nullptr, s.hidden, s.width});
    TRY(map_memory(
        3 * experts * matrix_bytes + 2 * kMaxTokens * padded_stride(s.width) * int64_t(sizeof(float)),
        &rig->memory));
    Arena arena = {rig->memory.get()};
    uint64_t seed = 0;
    const auto matrix = [&](int64_t rows, int64_t cols) {
        return synthesize(pool, s.format, rows, cols, seed++, take_bytes(arena, matrix_bytes));
    };
    while (std::ssize(rig->experts) < experts)
        rig->experts.push_back(
            {matrix(s.hidden, s.width), matrix(s.hidden, s.width), matrix(s.width, s.hidden)});
    rig->x = take_tensor(arena, kMaxTokens, s.width);
    rig->y = take_tensor(arena, kMaxTokens, s.width);
    for (int64_t i = 0; i < kMaxTokens * rig->x.stride; i++)
        rig->x.data[i] = float(2 * random_unit(1, i) - 1);
    rig->weights.assign(kMaxTokens * s.chosen, 1 / float(s.chosen));

    // kTurns rows in a row share no expert, so single tokens taken in turn seldom find theirs in a cache.
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t row = 0; row < kMaxTokens; row += kTurns) {
        std::ranges::sort(order, {}, [&](int32_t e) { return random_bits(row, e); });
        rig->ids.insert(rig->ids.end(), order.begin(), order.end());
    }
    return {};
}

static ExpertCall call_of(const ExpertRig& rig, int64_t tokens, const int32_t* ids) {
    ExpertCall call = {
        rig.y, rig.x, rig.experts, rig.shape.activation, rig.shape.chosen, ids, rig.weights.data()};
    call.x.rows = call.y.rows = tokens;
    return call;
}

// The chain from `first` on; that device must do all the work.
static Status chain_from(Machine& machine, size_t first, const ExpertRig& rig, Chain& chain) {
    chain_declare(chain, call_of(rig, kMaxTokens, nullptr));
    return chain_reserve(chain, std::span(machine.devices).subspan(first));
}

static Status check_alone(const Chain& chain, Backend backend) {
    if (backend == Backend::cpu || chain.counts.pairs[int(Backend::cpu)] == 0) return {};
    return fail("%s left some of the benchmark's experts to the CPU; it needs 1.5 GB of VRAM",
                backend_name(backend));
}

static Status time_resident(Chain& chain, const ExpertRig& rig, std::vector<ExpertTiming>* timings) {
    const int64_t chosen = rig.shape.chosen;
    const Device& device = *chain.tiers.front().device;
    const Backend backend = device.backend;
    TRY(chain_run(chain, call_of(rig, kTurns, rig.ids.data())));  // fills the slots
    for (const int64_t tokens : {int64_t(1), kMaxTokens}) {
        std::vector<double> device_seconds;
        const auto step = [&](int64_t i) {
            TRY(chain_run(chain, call_of(rig, tokens, &rig.ids[i % (kMaxTokens / tokens) * chosen])));
            device_seconds.push_back(device.table->job_seconds ? device.table->job_seconds(device.self())
                                                               : 0);
            return Status{};
        };
        ExpertTiming timing = {
            backend,
            tokens,
            {},
            double(std::min(std::ssize(rig.experts), tokens * chosen) * expert_bytes(rig.experts[0])),
            double(2 * 3 * rig.shape.width * rig.shape.hidden * chosen * tokens)};
        TRY(time_repeatedly(chain.monitor, 1.5, step, &timing.timing));
        timing.device_seconds = median(device_seconds);
        timings->push_back(timing);
    }
    return check_alone(chain, backend);
}

static Status time_uploads(Chain& gpu, Chain& cpu, const ExpertRig& rig, std::vector<UploadTiming>* timings) {
    const int64_t chosen = rig.shape.chosen;
    const Backend backend = gpu.tiers.front().device->backend;
    std::vector<int32_t> ids(kMaxTokens * chosen);
    for (const int64_t tokens : {1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128}) {
        Timing upload, compute;
        for (auto [chain, timing] : {std::pair(&gpu, &upload), std::pair(&cpu, &compute)}) {
            const auto step = [&, on = chain](int64_t i) {
                for (int64_t pair = 0; pair < tokens * chosen; pair++)
                    ids[pair] = int32_t((i * chosen + pair % chosen) % std::ssize(rig.experts));
                return chain_run(*on, call_of(rig, tokens, ids.data()));
            };
            TRY(time_repeatedly(chain->monitor, 0.15, step, timing));
        }
        timings->push_back({backend, tokens, upload.median_seconds / double(chosen),
                            compute.median_seconds / double(chosen)});
    }
    return check_alone(gpu, backend);
}

Status bench_experts(Machine& machine, const ExpertShape& shape, bool exact, bool on_cpu,
                     const Monitor& monitor, std::vector<ExpertTiming>* resident,
                     std::vector<UploadTiming>* uploads) {
    ExpertRig rig = {shape};
    TRY(rig_open(machine.pool, &rig));
    const size_t last = machine.devices.size() - 1;
    Chain cpu = {.exact = exact, .monitor = monitor};
    TRY(chain_from(machine, last, rig, cpu));
    if (on_cpu) TRY(time_resident(cpu, rig, resident));
    for (size_t first = 0; first < last; first++) {
        Chain keeping = {.exact = exact, .monitor = monitor};
        TRY(chain_from(machine, first, rig, keeping));
        if (keeping.short_handed) continue;
        TRY(time_resident(keeping, rig, resident));
        if (!uploads || !on_cpu) continue;
        Chain passing = {.exact = exact, .upload_tokens = 1, .max_resident_bytes = 0, .monitor = monitor};
        TRY(chain_from(machine, first, rig, passing));
        TRY(time_uploads(passing, cpu, rig, uploads));
    }
    return {};
}

// The host has few distinct experts, but each of the layer's has its own slot on the device.
Status bench_expert_layer(Machine& machine, const ExpertShape& shape, int64_t count, bool exact,
                          const Monitor& monitor, std::vector<ExpertTiming>* timings) {
    if (machine.devices.size() == 1) return {};
    ExpertRig rig = {shape};
    TRY(rig_open(machine.pool, &rig));
    for (size_t i = 0; std::ssize(rig.experts) < count; i++) rig.experts.push_back(Expert(rig.experts[i]));
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t row = 0; row < kMaxTokens; row++) {
        std::ranges::sort(order, {}, [&](int32_t e) { return random_bits(row, e); });
        std::copy_n(order.begin(), shape.chosen, &rig.ids[row * shape.chosen]);
    }
    for (size_t first = 0; first + 1 < machine.devices.size(); first++) {
        const Device& device = machine.devices[first];
        Chain chain = {.exact = exact, .upload_tokens = 1, .monitor = monitor};
        widen_limits(chain.limits, call_of(rig, kMaxTokens, nullptr));
        Capacity capacity;
        TRY(device.table->measure(device.self(), chain.limits, &capacity));
        if (capacity.usable_bytes - capacity.workspace_bytes < count * slot_bytes(rig.experts[0])) continue;
        TRY(chain_from(machine, first, rig, chain));
        const auto step = [&](int64_t) { return chain_run(chain, call_of(rig, kMaxTokens, rig.ids.data())); };
        TRY(step(0));  // fills the slots
        ExpertTiming& t = timings->emplace_back(
            ExpertTiming{device.backend,
                         kMaxTokens,
                         {},
                         double(count * expert_bytes(rig.experts[0])),
                         double(2 * 3 * shape.width * shape.hidden * shape.chosen * kMaxTokens)});
        TRY(time_repeatedly(monitor, 0.5, step, &t.timing));
        TRY(check_alone(chain, device.backend));
    }
    return {};
}

}  // namespace spillway
