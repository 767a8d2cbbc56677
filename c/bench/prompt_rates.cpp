// The rates of a model's kernels on this machine.
#include "bench/prompt_time.h"
#include "bench/rate_cache.h"
#include "device/operands.h"
#include "engine/op_trial.h"

namespace spillway {

// An op is first timed once with few rows, and then with as many as take kRunSeconds.
constexpr int64_t kFirstRows = 32, kMostRows = 4096;
constexpr double kRunSeconds = 0.01, kTimingSeconds = 0.02;
// The most weights of a matmul that is timed. A GPU needs many tiles to keep all its multiprocessors busy.
constexpr int64_t kMostCpuWeights = 16 << 20, kMostGpuWeights = 128 << 20;

// ---- Ops are cut down to what is quick to make up, and is still long enough to reach the kernel's rate.

static void cut_down(auto&, int64_t) {}

static void cut_down(MatmulOp& op, int64_t most_weights) {
    const auto largest =
        std::ranges::max_element(op.w.begin(), op.w.begin() + op.matrices, {}, &Weight::rows);
    op.w[0] = *largest;
    op.matrices = 1;
    op.w[0].rows = op.y[0].cols = std::min(op.w[0].rows, round_up(most_weights / op.w[0].cols, 256));
    op.y[0].stride = padded_stride(op.y[0].cols);
}

// A model that is known only by its config has empty vectors. Any values will be made up for them.
static void cut_down(SparseAttentionOp& op, int64_t) { op.sinks = {}; }
static void cut_down(DeltaRuleOp& op, int64_t) {
    op.decay_bias = {op.decay.data, size_t(op.decay.cols)};
    op.a_log = {op.decay.data, size_t(op.state.heads)};
}

// Far enough into a prompt for a selection to drop keys.
static int64_t position_for(const Selection& selection, int64_t ratio) {
    return selection.rows ? (selection.top_k * selection.pool + kPageRows) * ratio : 0;
}

static int64_t position_for(const Op& op) {
    constexpr int64_t kLeastKeys = 1024;
    int64_t position = 0;
    if (const auto* dense = std::get_if<AttentionOp>(&op))
        position = position_for(dense->selection, dense->keys.ratio);
    if (const auto* sparse = std::get_if<SparseAttentionOp>(&op))
        position = position_for(sparse->selection, sparse->cache.ratio);
    if (const auto* indexer = std::get_if<IndexerOp>(&op))
        position = 4 * std::max(indexer->selection.top_k, kLeastKeys) * indexer->keys.ratio;
    return round_up(std::max(position, kLeastKeys), kPageRows);
}

// For each key, the op with the most arithmetic, cut down.
static std::map<KernelKey, Op> samples_of(const Device& device, const Model& model, const Plan& plan,
                                          int64_t rows) {
    const int64_t most_weights = std::min(device.backend == Backend::cpu ? kMostCpuWeights : kMostGpuWeights,
                                          probe_ram_bytes(plan.settings) / 8);
    std::map<KernelKey, Op> samples;
    const auto flops = [](const Op& op) { return op_flops(op, position_for(op)); };
    for (const OpWork& work : list_prompt_work(model.network, plan.settings.exact, rows).ops) {
        if (!work.key) continue;
        Op& sample = samples.try_emplace(*work.key, work.op).first->second;
        if (flops(work.op) > flops(sample)) sample = work.op;
    }
    for (auto& [key, op] : samples) std::visit([&](auto& some) { cut_down(some, most_weights); }, op);
    return samples;
}

static int64_t activation_bytes(Op op) {
    int64_t bytes = 0;
    for (const Values& values : operands_of(op).values)
        bytes += values.rows * std::max(values.row_bytes, values.stride_bytes);
    return bytes;
}

static Status measure_kernel(Machine& machine, const Device& device, const Model& model, const Plan& plan,
                             const KernelKey& key, const Op& first, double* rate) {
    const int64_t position = position_for(first), most_bytes = probe_ram_bytes(plan.settings) / 4;
    double seconds;
    TRY(time_op(machine, device, first, kFirstRows, position, 0, &seconds));
    const double growth =
        std::min(kRunSeconds / seconds, double(most_bytes) / double(activation_bytes(first)));
    const int64_t wanted_rows = std::clamp(int64_t(growth * kFirstRows), kFirstRows, kMostRows),
                  tile_rows = wanted_rows < kPageRows ? kFirstRows : kPageRows,
                  rows = wanted_rows / tile_rows * tile_rows;
    const Op op = rows == kFirstRows ? first : samples_of(device, model, plan, rows).at(key);
    if (seconds < kTimingSeconds) TRY(time_op(machine, device, op, rows, position, kTimingSeconds, &seconds));
    *rate = op_flops(op, position + rows / 2) / seconds;
    return {};
}

static Status measure_device(Machine& machine, const Device& device, const Model& model, const Plan& plan,
                             RateCache& cache, DeviceRates* rates) {
    const std::string name = strf("%s through %s in spillway " SPILLWAY_VERSION,
                                  rate_key(machine, device).c_str(), backend_name(device.backend));
    for (const auto& sample : samples_of(device, model, plan, kFirstRows)) {
        double* rate = &rates->flop_rates[sample.first];
        TRY(recall_rate(cache, name + ", op " + timing_key(sample.second), rate, [&] {
            return measure_kernel(machine, device, model, plan, sample.first, sample.second, rate);
        }));
    }
    if (device.backend == Backend::cpu) return {};
    return recall_rate(cache, name + ", bus", &rates->bus_rate,
                       [&] { return device.table->layers->bus_rate(device.self(), &rates->bus_rate); });
}

Status measure_prompt_rates(Machine& machine, const Model& model, const Plan& plan,
                            const std::string& cache_folder, const Monitor& monitor, PromptRates* rates) {
    *rates = {std::vector<DeviceRates>(machine.devices.size())};
    for (int i = 0; i <= host_of(machine); i++) {
        const bool is_cpu = i == host_of(machine);
        if (!is_cpu && !plan.placement.gpus[i].is_used) continue;
        TierUse use = {probe_ram_bytes(plan.settings), std::vector<int64_t>(host_of(machine)),
                       is_cpu && (plan.streaming.is_used || model.ngram_bytes > 0)};
        if (!is_cpu) use.gpu_bytes[i] = 1;
        Rates read;
        TRY(measure_rates(machine, model, use, cache_folder, Recall::remembered, monitor, &read));
        rates->devices[i].read_rate = is_cpu ? read.ram : read.vram;
        rates->drive_rate = read.disk;
        if (is_cpu && plan.placement.holds_experts) continue;
        RateCache cache = rate_cache_open(cache_folder, Recall::remembered);
        TRY(measure_device(machine, machine.devices[i], model, plan, cache, &rates->devices[i]));
        rate_cache_save(cache, monitor);
    }
    return {};
}

}  // namespace spillway
