#include <numeric>

#include "base/random.h"
#include "bench/bench.h"
#include "bench/expert_rig.h"
#include "store/synthetic.h"

namespace spillway {

constexpr int64_t kMaxTokens = 512, kTurns = 4;

struct RandomLayer {
    const ExpertShape& shape;
    Mapping memory;
    std::vector<Expert> experts;
    Tensor x, y;
    std::vector<int32_t> ids;
    std::vector<float> weights;
    std::vector<int32_t> one_span = std::vector<int32_t>(kMaxTokens, kMaxTokens);
};

static Status make_layer(Pool& pool, RandomLayer* layer) {
    const ExpertShape& s = layer->shape;
    const int64_t experts = kTurns * s.chosen,
                  matrix_bytes = slot_bytes(Weight{s.format, nullptr, nullptr, s.hidden, s.width});
    TRY(map_memory(
        3 * experts * matrix_bytes + 2 * kMaxTokens * padded_stride(s.width) * int64_t(sizeof(float)),
        &layer->memory));
    Arena arena = {layer->memory.get()};
    uint64_t seed = 0;
    const auto matrix = [&](int64_t rows, int64_t cols) {
        return synthesize(pool, s.format, rows, cols, seed++, take_bytes(arena, matrix_bytes));
    };
    while (std::ssize(layer->experts) < experts)
        layer->experts.push_back(
            {matrix(s.hidden, s.width), matrix(s.hidden, s.width), matrix(s.width, s.hidden)});
    layer->x = take_tensor(arena, kMaxTokens, s.width);
    layer->y = take_tensor(arena, kMaxTokens, s.width);
    for (int64_t i = 0; i < kMaxTokens * layer->x.stride; i++)
        layer->x.data[i] = float(2 * random_unit(1, i) - 1);
    layer->weights.assign(kMaxTokens * s.chosen, 1 / float(s.chosen));

    // kTurns rows in a row share no expert, so single tokens taken in turn seldom find theirs in a cache.
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t row = 0; row < kMaxTokens; row += kTurns) {
        std::ranges::sort(order, {}, [&](int32_t e) { return random_bits(row, e); });
        layer->ids.insert(layer->ids.end(), order.begin(), order.end());
    }
    return {};
}

static ExpertCall call_of(const RandomLayer& layer, int64_t tokens, const int32_t* ids) {
    ExpertCall call = {layer.y,
                       layer.x,
                       layer.experts,
                       layer.shape.activation,
                       layer.shape.chosen,
                       ids,
                       layer.weights.data()};
    call.x.rows = call.y.rows = tokens;
    call.short_spans = tokens <= kShortSpanRows;
    if (tokens == kMaxTokens) call.span_rows = layer.one_span;
    return call;
}

// Of the machine's devices from `first` on; that one must do all the work.
static Status open_from(Machine& machine, int first, const RandomLayer& layer, RigSettings settings,
                        ExpertRig* rig) {
    const std::span<const Expert> experts = layer.experts;
    TRY(rig_open(machine.pool, std::span(machine.devices).subspan(first), {&experts, 1}, settings, rig));
    if (first < host_of(machine)) give_all_to_gpu(*rig);
    return {};
}

static Status check_resident(const ExpertRig& rig, const RandomLayer& layer) {
    const ExpertService& s = rig.service;
    if (s.gpus.empty() || s.gpus[0].cache.layers[0].slots == std::ssize(layer.experts)) return {};
    return fail("%s cannot hold the benchmark's experts; it needs 1.5 GB of VRAM",
                backend_name(s.gpus[0].device->backend));
}

static Status check_alone(const ExpertRig& rig) {
    const ExpertService& s = rig.service;
    if (s.gpus.empty() || s.counts.pairs[int(Backend::cpu)] == 0) return {};
    return fail("%s left some of the benchmark's experts to the CPU",
                backend_name(s.gpus[0].device->backend));
}

static Status time_resident(ExpertRig& rig, const Device& device, const RandomLayer& layer,
                            std::vector<ExpertTiming>* timings) {
    const int64_t chosen = layer.shape.chosen;
    TRY(check_resident(rig, layer));
    TRY(rig_call(rig, call_of(layer, kTurns, layer.ids.data())));  // fills the slots
    for (const int64_t tokens : {int64_t(1), kMaxTokens}) {
        const auto step = [&](int64_t i) {
            return rig_call(rig, call_of(layer, tokens, &layer.ids[i % (kMaxTokens / tokens) * chosen]));
        };
        ExpertTiming timing = {
            device.backend,
            tokens,
            {},
            double(std::min(std::ssize(layer.experts), tokens * chosen) * expert_bytes(layer.experts[0])),
            double(2 * 3 * layer.shape.width * layer.shape.hidden * chosen * tokens)};
        TRY(time_repeatedly(rig.service.monitor, 1.5, step, &timing.timing));
        timings->push_back(timing);
    }
    return check_alone(rig);
}

static Status time_uploads(ExpertRig& gpu, ExpertRig& cpu, const RandomLayer& layer,
                           std::vector<UploadTiming>* timings) {
    const int64_t chosen = layer.shape.chosen;
    const Backend backend = gpu.service.gpus[0].device->backend;
    std::vector<int32_t> ids(kMaxTokens * chosen);
    for (const int64_t tokens : {1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128}) {
        Timing upload, compute;
        for (auto [rig, timing] : {std::pair(&gpu, &upload), std::pair(&cpu, &compute)}) {
            const auto step = [&, on = rig](int64_t i) {
                for (int64_t pair = 0; pair < tokens * chosen; pair++)
                    ids[pair] = int32_t((i * chosen + pair % chosen) % std::ssize(layer.experts));
                return rig_call(*on, call_of(layer, tokens, ids.data()));
            };
            TRY(time_repeatedly(rig->service.monitor, 0.15, step, timing));
        }
        timings->push_back({backend, tokens, upload.median_seconds / double(chosen),
                            compute.median_seconds / double(chosen)});
    }
    return check_alone(gpu);
}

Status bench_experts(Machine& machine, const ExpertShape& shape, bool exact, bool on_cpu,
                     const Monitor& monitor, std::vector<ExpertTiming>* resident,
                     std::vector<UploadTiming>* uploads) {
    RandomLayer layer = {shape};
    TRY(make_layer(machine.pool, &layer));
    const RigSettings settings = {kMaxTokens, shape.chosen, exact, INT64_MAX, monitor};
    ExpertRig cpu;
    TRY(open_from(machine, host_of(machine), layer, settings, &cpu));
    if (on_cpu) TRY(time_resident(cpu, machine.devices.back(), layer, resident));
    for (int first = 0; first < host_of(machine); first++) {
        ExpertRig keeping, passing;
        TRY(open_from(machine, first, layer, settings, &keeping));
        if (keeping.service.short_handed) continue;
        TRY(time_resident(keeping, machine.devices[first], layer, resident));
        if (!uploads || !on_cpu) continue;
        TRY(open_from(machine, first, layer, {kMaxTokens, shape.chosen, exact, 0, monitor}, &passing));
        TRY(time_uploads(passing, cpu, layer, uploads));
    }
    return {};
}

// The host has few distinct experts, but each of the layer's has its own slot on the device.
Status bench_expert_layer(Machine& machine, const ExpertShape& shape, int64_t count, bool exact,
                          const Monitor& monitor, std::vector<ExpertTiming>* timings) {
    if (machine.devices.size() == 1) return {};
    RandomLayer layer = {shape};
    TRY(make_layer(machine.pool, &layer));
    for (size_t i = 0; std::ssize(layer.experts) < count; i++)
        layer.experts.push_back(Expert(layer.experts[i]));
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t row = 0; row < kMaxTokens; row++) {
        std::ranges::sort(order, {}, [&](int32_t e) { return random_bits(row, e); });
        std::copy_n(order.begin(), shape.chosen, &layer.ids[row * shape.chosen]);
    }
    for (int first = 0; first < host_of(machine); first++) {
        const Device& device = machine.devices[first];
        ExpertRig rig;
        TRY(open_from(machine, first, layer, {kMaxTokens, shape.chosen, exact, INT64_MAX, monitor}, &rig));
        if (rig.service.short_handed || !check_resident(rig, layer).ok()) continue;
        const auto step = [&](int64_t) {
            return rig_call(rig, call_of(layer, kMaxTokens, layer.ids.data()));
        };
        TRY(step(0));  // fills the slots
        ExpertTiming& t = timings->emplace_back(
            ExpertTiming{device.backend,
                         kMaxTokens,
                         {},
                         double(count * expert_bytes(layer.experts[0])),
                         double(2 * 3 * shape.width * shape.hidden * shape.chosen * kMaxTokens)});
        TRY(time_repeatedly(monitor, 0.5, step, &t.timing));
        TRY(check_alone(rig));
    }
    return {};
}

}  // namespace spillway
