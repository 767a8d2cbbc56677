#include "app/rig.h"

#include "cluster/link.h"

namespace spillway {

// A described GPU is taken to need about as much for itself as a CUDA card does.

static Status measure_described(void* self, const JobLimits&, Capacity* capacity) {
    constexpr int64_t kDriverBytes = 768 << 20;
    *capacity = {.usable_bytes =
                     std::max<int64_t>(0, static_cast<const RigGpu*>(self)->bytes - kDriverBytes)};
    return {};
}

constexpr int64_t kDescribedScratchBytes = 256 << 20;

constexpr LayerTable kDescribedLayers = {
    .scratch_bytes = [](std::span<const Op>) { return kDescribedScratchBytes; }};

constexpr DeviceTable kDescribedGpu = {
    .close = [](void*) {},
    .measure = measure_described,
    .job_bytes = [](const JobLimits& limits) { return kDescribedScratchBytes + 2 * limits.row_values; },
    .accepts = [](void*, const Expert&) { return true; },
    .layers = &kDescribedLayers,
};

Status open_rig(const RigMachine& described, Machine* machine) {
    for (const RigGpu& gpu : described.gpus) {
        Device device = make_device(Backend::cuda, "described", kDescribedGpu, const_cast<RigGpu*>(&gpu));
        device.card = int(machine->devices.size());
        device.shares_ram = gpu.shares_ram;
        device.max_layers = gpu.max_layers;
        machine->devices.push_back(std::move(device));
    }
    return cpu_open({.pool = &machine->pool}, &machine->devices.emplace_back());
}

// Several GPUs are read one after another.
Rates rig_rates(const RigMachine& described, size_t gpus) {
    double bytes = 0, seconds = 0;
    for (const RigGpu& gpu : std::span(described.gpus).first(std::min(gpus, described.gpus.size()))) {
        bytes += double(gpu.bytes);
        seconds += double(gpu.bytes) / gpu.rate;
    }
    return {seconds > 0 ? bytes / seconds : 0, described.ram_rate, described.drive_rate};
}

Status plan_with_rig(const Rig& rig, const Model& model, const Machine& first, PlanSettings settings,
                     Plan* plan) {
    const int64_t ranks = std::ssize(rig.machines);
    const std::vector<ExpertGroup> groups = routed_groups(model, settings.exact);
    settings.front_end_bytes += link_bytes(ranks - 1);
    settings.ranks = {{.name = "rank 0", .rates = rig_rates(rig.machines[0])}};
    for (int64_t rank = 1; rank < ranks; rank++) {
        const RigMachine& described = rig.machines[rank];
        RankOffer offer = {
            .name = strf("rank %ld", rank), .rates = rig_rates(described, 1), .link = rig.link};
        Machine machine;
        TRY(open_rig(described, &machine));
        TRY(offer_memory(machine, model, groups,
                         {.exact = settings.exact, .short_rows = settings.sequences * kShortSpanRows},
                         described.ram_bytes - link_bytes(1), &offer));
        settings.ranks.push_back(offer);
    }
    return make_plan(model, first, settings, plan);
}

// A GPU's attention gains from the heads that share a key, and from the rows that do unless each selects its
// own.
static double gpu_attention_share(const Op& op) {
    const auto* grouped = std::get_if<AttentionOp>(&op);
    if (!grouped || grouped->q.cols >= 32 * grouped->keys.width) return 0.5;
    return grouped->selection.rows ? 0.1 : 0.3;
}

// The share of its rate in large matmuls with 8-bit weights that a device reaches in each kind of kernel, as
// on an H100 and a Zen 5.
static double kernel_share(const KernelKey& key, const Op& op, bool is_gpu) {
    switch (key.kernel) {
        case Kernel::matmul:
            if (key.exact) return is_gpu ? 0.05 : 0.4;
            return is_gpu && key.format == Format::bf16 ? 0.7 : 1;
        case Kernel::head_matmul: return is_gpu ? 0.25 : 0.45;
        case Kernel::attention: return is_gpu ? gpu_attention_share(op) : 0.5;
        case Kernel::indexer: return 0.4;
        case Kernel::recurrence: return is_gpu ? 0.02 : 0.17;
    }
    return 1;
}

PromptRates rig_prompt_rates(const Rig& rig, const Model& model, const Plan& plan) {
    const RigMachine& first = rig.machines[0];
    PromptRates rates = {.drive_rate = first.drive_rate};
    for (const RigGpu& gpu : first.gpus) rates.devices.push_back({gpu.rate, first.bus_rate});
    rates.devices.push_back({first.ram_rate});
    for (const OpWork& work : list_prompt_work(model.network, plan.settings.exact, kPageRows).ops)
        for (size_t i = 0; work.key && i < rates.devices.size(); i++) {
            const bool is_gpu = i < first.gpus.size();
            rates.devices[i].flop_rates[*work.key] =
                kernel_share(*work.key, work.op, is_gpu) * (is_gpu ? first.gpu_flops : first.cpu_flops);
        }
    for (const RigMachine& machine : rig.machines)
        rates.rank_speeds.push_back(machine.cpu_flops / first.cpu_flops);
    return rates;
}

}  // namespace spillway
