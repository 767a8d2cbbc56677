#include "app/rig.h"

#include "cluster/link.h"

namespace spillway {

// ---- Planning. A described GPU is taken to need about as much for itself as a CUDA card does.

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
        machine->devices.push_back(std::move(device));
    }
    return cpu_open({.pool = &machine->pool}, &machine->devices.emplace_back());
}

// Several GPUs are read one after another.
static Rates rates_of(const RigMachine& described, size_t gpus) {
    double bytes = 0, seconds = 0;
    for (const RigGpu& gpu : std::span(described.gpus).first(std::min(gpus, described.gpus.size()))) {
        bytes += double(gpu.bytes);
        seconds += double(gpu.bytes) / gpu.rate;
    }
    return {seconds > 0 ? bytes / seconds : 0, described.ram_rate, described.drive_rate};
}

Status plan_rig(const Rig& rig, const Model& model, const Machine& first, PlanSettings settings, Plan* plan,
                Rates* rates) {
    const int64_t ranks = std::ssize(rig.machines);
    *rates = rates_of(rig.machines[0], SIZE_MAX);
    settings.ram_bytes = rig.machines[0].ram_bytes;
    if (ranks == 1) return make_plan(model, first, settings, plan);
    const std::vector<ExpertGroup> groups = routed_groups(model, settings.exact);
    settings.front_end_bytes += link_bytes(ranks - 1);
    settings.ranks = {{.name = "rank 0", .rates = *rates}};
    for (int64_t rank = 1; rank < ranks; rank++) {
        const RigMachine& described = rig.machines[rank];
        RankOffer offer = {.name = strf("rank %ld", rank), .rates = rates_of(described, 1), .link = rig.link};
        Machine machine;
        TRY(open_rig(described, &machine));
        TRY(offer_memory(machine, model, groups,
                         {.exact = settings.exact, .short_rows = settings.sequences * kShortSpanRows},
                         described.ram_bytes - link_bytes(1), &offer));
        settings.ranks.push_back(offer);
    }
    return make_plan(model, first, settings, plan);
}

// ---- Prompts. A step reads each expert once, and ends with the slowest of the things that work at once.

static double expert_flops(const Profile& profile) {
    double flops = 0;
    for (const ExpertGroup& group : profile.groups)
        if (group.is_routed && !group.is_drafting)
            flops += 6 * double(group.top_k * group.experts[0].gate.rows * group.experts[0].gate.cols);
    return flops;
}

// Rank 0's GPUs take the experts that have many rows, whichever rank owns them.
static double gpu_expert_seconds(const RigMachine& first, const Plan& plan) {
    const int64_t kept_bytes = plan.ranks.empty() ? plan.experts.ram : plan.ranks[0].room.ram;
    const auto gpus = double(first.gpus.size()),
               crossing = double(plan.profile.routed_bytes - plan.experts.vram);
    return std::max({double(plan.settings.step_rows) * expert_flops(plan.profile) / (gpus * first.gpu_flops),
                     crossing / (gpus * first.bus_rate), (crossing - double(kept_bytes)) / first.drive_rate});
}

// The ranks get their rows one after another, and all their outputs come through rank 0's link.
static double cpu_expert_seconds(const Rig& rig, const Plan& plan) {
    const Profile& profile = plan.profile;
    const auto rows = double(plan.settings.step_rows), top_k = double(profile.top_k);
    const double layer_rows_seconds =
        rows * double(profile.routed_layers * expert_row_bytes(profile.groups)) / rig.link.rate;
    const std::vector<RankPlan> alone = {{.share = 1, .experts = plan.experts}};
    double sending_seconds = 0, replying_seconds = 0, working_seconds = 0;
    for (size_t rank = 0; const RankPlan& own : plan.ranks.empty() ? alone : plan.ranks) {
        const RigMachine& machine = rig.machines[rank];
        working_seconds =
            std::max({working_seconds, own.share * rows * expert_flops(profile) / machine.cpu_flops,
                      double(own.experts.disk) / machine.drive_rate});
        if (rank > 0) {
            sending_seconds += (1 - std::pow(1 - own.share, top_k)) * layer_rows_seconds;
            replying_seconds += own.share * top_k * layer_rows_seconds;
        }
        rank++;
    }
    return sending_seconds + std::max(working_seconds, replying_seconds);
}

double expected_prefill_rate(const Rig& rig, const Plan& plan) {
    const Profile& profile = plan.profile;
    const RigMachine& first = rig.machines[0];
    const auto rows = double(plan.settings.step_rows);
    const double on_gpus = double(gpu_layers(plan)) / double(profile.layers.size()),
                 trunk_flops = rows * (profile.token_flops - expert_flops(profile)),
                 trunk_seconds =
                     std::max(trunk_flops * (on_gpus / first.gpu_flops + (1 - on_gpus) / first.cpu_flops),
                              double(plan.trunk.disk) / first.drive_rate);
    const bool has_many_rows =
        plan.settings.step_rows * profile.top_k * profile.routed_layers > kFewRows * profile.routed_experts;
    const bool uses_gpus = plan.placement.holds_experts ||
                           (has_many_rows && std::ranges::any_of(plan.placement.gpus, &GpuLayers::is_used));
    return rows /
           (trunk_seconds + (uses_gpus ? gpu_expert_seconds(first, plan) : cpu_expert_seconds(rig, plan)));
}

}  // namespace spillway
