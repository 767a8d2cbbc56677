// A step reads each expert once, and ends with the slowest of the things that work at once.
#include "bench/prompt_time.h"

#include <cmath>

#include "plan/shares.h"
#include "tables/table.h"

namespace spillway {

constexpr int64_t kSliceRows = 128;  // that are taken to lie at one position
// Ops that move activations write too, and reach this share of the read rate.
constexpr double kMovingShare = 0.6;
// On average an expert leaves half of a GPU's last tile empty.
constexpr double kIdleTileRows = 64;
// A drive takes as long for an n-gram table's row as for so many bytes in a long read.
constexpr double kRandomReadBytes = 16 << 10;

struct Prompt {
    const Network& network;
    const Plan& plan;
    const PromptRates& rates;
    PromptWork work;
    int64_t tokens;
};

struct StepTime {
    std::vector<double> layer_seconds;  // on each device, without the routed experts
    // The routed experts, if one kind of device computed them all.
    double cpu_expert_seconds = 0, gpu_expert_seconds = 0;
    double expert_bytes = 0, expert_rows = 0;  // that are chosen, and that are routed, over all layers
};

static double seconds_for(double amount, double rate) { return amount > 0 ? amount / rate : 0; }

static double flop_rate(const DeviceRates& device, const KernelKey& key) {
    const auto found = device.flop_rates.find(key);
    return found == device.flop_rates.end() ? 0 : found->second;
}

// The GPUs share the experts evenly, so the slowest counts.
static void add_experts(const Prompt& p, const OpWork& op, double rows, double flops, StepTime& t) {
    const auto experts = double(op.experts), top_k = double(op.top_k);
    const double chosen_share = 1 - std::pow(1 - top_k / experts, rows),
                 bytes = chosen_share * op.weight_bytes,
                 tile_flops = flops * (1 + kIdleTileRows * chosen_share * experts / (rows * top_k));
    const DeviceRates& cpu = p.rates.devices.back();
    t.cpu_expert_seconds += seconds_for(flops, flop_rate(cpu, *op.key)) + seconds_for(bytes, cpu.read_rate);
    double slowest_seconds = 0;
    for (size_t i = 0; i < p.plan.gpus.size(); i++) {
        const DeviceRates& gpu = p.rates.devices[i];
        if (p.plan.placement.gpus[i].is_used)
            slowest_seconds = std::max({slowest_seconds, seconds_for(tile_flops, flop_rate(gpu, *op.key)),
                                        seconds_for(bytes, gpu.read_rate)});
    }
    t.gpu_expert_seconds += seconds_for(slowest_seconds, double(used_gpus(p.plan)));
    t.expert_bytes += bytes;
    t.expert_rows += rows;
}

static void add_op(const Prompt& p, const OpWork& op, int64_t first, int64_t end, StepTime& t) {
    double rows = 0, flops = 0;
    for (int64_t start = first; start < end; start += kSliceRows) {
        const int64_t slice_rows = std::min(kSliceRows, end - start), middle = start + slice_rows / 2;
        if (op.layer >= p.network.layers - skippable_layers(p.network, p.tokens - middle)) continue;
        rows += double(slice_rows);
        flops += op.repeats * op_flops(op.op, middle) * double(slice_rows) / double(p.work.rows);
    }
    if (rows == 0) return;
    if (op.experts > 0) return add_experts(p, op, rows, flops, t);
    const int gpu = device_of_layer(p.plan.placement, op.layer);
    const size_t index = gpu == kOnHost ? p.plan.gpus.size() : size_t(gpu);
    const DeviceRates& device = p.rates.devices[index];
    t.layer_seconds[index] += seconds_for(rows * op.row_bytes, kMovingShare * device.read_rate);
    if (op.key) t.layer_seconds[index] += seconds_for(flops, flop_rate(device, *op.key));
    if (gpu == kOnHost) t.layer_seconds[index] += seconds_for(op.weight_bytes, device.read_rate);
}

// Chunks pass through the GPUs as through a pipeline.
static double layers_seconds(const Plan& plan, const StepTime& t, int64_t rows) {
    double all = 0, slowest = 0;
    for (const double seconds : std::span(t.layer_seconds).first(plan.gpus.size())) {
        all += seconds;
        slowest = std::max(slowest, seconds);
    }
    return t.layer_seconds.back() + slowest + (all - slowest) / double(ceil_div(rows, plan.chunk_rows));
}

// The other ranks get their rows one after another, and all their outputs come through rank 0's link.
// Pipelined, they start after the first chunk's attention.
static double ranks_seconds(const Prompt& p, const StepTime& t, double chosen_share, int64_t rows) {
    const Plan& plan = p.plan;
    if (plan.ranks.empty()) return t.cpu_expert_seconds;
    const auto top_k = double(plan.profile.top_k);
    const double row_bytes = t.expert_rows * double(expert_row_bytes(plan.profile.groups));
    const double chunks = pipelines_ranks(plan) ? double(ceil_div(rows, plan.chunk_rows)) : 1,
                 head_start = t.layer_seconds.back() * (1 - 1 / chunks);
    double sending = 0, replying = 0, working = 0;
    for (size_t rank = 1; rank < plan.ranks.size(); rank++) {
        const RankPlan& own = plan.ranks[rank];
        const RankOffer& offer = plan.settings.ranks[rank];
        const double speed = p.rates.rank_speeds.empty() ? 1 : p.rates.rank_speeds[rank];
        working = std::max({working, own.share * t.cpu_expert_seconds / speed,
                            seconds_for(chosen_share * double(own.experts.disk), offer.rates.disk)});
        sending += (1 - std::pow(1 - own.share, top_k)) * row_bytes / offer.link.rate;
        replying += own.share * top_k * row_bytes / offer.link.rate;
    }
    const double others = std::max(working, replying);
    return sending +
           std::max({plan.ranks[0].share * t.cpu_expert_seconds, others - head_start, others / chunks});
}

// Activations that wait in RAM are copied through pinned buffers, and nothing overlaps that. The experts'
// inputs and sums cross too.
static double spilling_seconds(const Prompt& p, const StepTime& t, int64_t rows) {
    const Plan& plan = p.plan;
    if (plan.spilled_row_bytes == 0 || rows <= plan.chunk_rows) return 0;
    const double bytes = double(rows * plan.spilled_row_bytes) +
                         2 * t.expert_rows * double(expert_row_bytes(plan.profile.groups));
    const int gpu = plan.placement.device_of_layer.back();
    return bytes / p.rates.devices[gpu].bus_rate + 2 * bytes / p.rates.devices.back().read_rate;
}

static double ngram_read_bytes(const Profile& profile) {
    double reads = 0;
    for (const NgramTable* table : profile.ngram_tables)
        reads += double(table->heads.size()) * (table->parts[0].scales ? 2 : 1);
    return reads * kRandomReadBytes;
}

static double step_seconds(const Prompt& p, int64_t first, int64_t end) {
    const Plan& plan = p.plan;
    const Profile& profile = plan.profile;
    const int64_t rows = end - first;
    StepTime t = {std::vector<double>(p.rates.devices.size())};
    for (const OpWork& op : p.work.ops) add_op(p, op, first, end, t);

    const double chosen_share = t.expert_bytes / double(std::max<int64_t>(1, profile.routed_bytes));
    const bool has_many_rows =
        rows * profile.top_k * profile.routed_layers > kFewRows * profile.routed_experts;
    double expert_seconds = 0, disk_bytes = double(plan.experts.disk);
    if (plan.placement.holds_experts || (has_many_rows && used_gpus(plan) > 0)) {
        // Rank 0's GPUs take the experts that have many rows, whichever rank owns them.
        const auto crossing_bytes = double(profile.routed_bytes - plan.experts.vram);
        double bus_rate = 0;
        for (size_t i = 0; i < plan.gpus.size(); i++)
            bus_rate += plan.placement.gpus[i].is_used ? p.rates.devices[i].bus_rate : 0;
        expert_seconds = std::max(t.gpu_expert_seconds, seconds_for(chosen_share * crossing_bytes, bus_rate));
        if (!plan.ranks.empty()) disk_bytes = std::max(0.0, crossing_bytes - double(plan.ranks[0].room.ram));
    } else {
        expert_seconds = ranks_seconds(p, t, chosen_share, rows);
    }

    const double working = layers_seconds(plan, t, rows) + expert_seconds + spilling_seconds(p, t, rows),
                 reading =
                     seconds_for(double(plan.trunk.disk) + chosen_share * disk_bytes, p.rates.drive_rate),
                 looking_up = seconds_for(double(rows) * ngram_read_bytes(profile), p.rates.drive_rate);
    // Only the first step waits for its n-gram rows. Those of the others are read during the step before.
    return first == 0 ? looking_up + std::max(working, reading) : std::max(working, reading + looking_up);
}

double expected_prompt_seconds(const Model& model, const Plan& plan, const PromptRates& rates,
                               int64_t tokens) {
    const Prompt prompt = {model.network, plan, rates,
                           list_prompt_work(model.network, plan.settings.exact, kSliceRows), tokens};
    double seconds = 0;
    for (int64_t first = 0; first < tokens; first += plan.settings.step_rows)
        seconds += step_seconds(prompt, first, std::min(tokens, first + plan.settings.step_rows));
    return seconds;
}

}  // namespace spillway
