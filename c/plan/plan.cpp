// The choice of step and context, and where the weights then lie.
#include "plan/plan.h"

#include <bit>

#include "base/os.h"
#include "plan/shares.h"
#include "plan/sizing.h"

namespace spillway {

constexpr int64_t kMinContext = 1024;  // the lowest that the plan chooses by itself
constexpr int64_t kMinStepRows = 32, kUsualStepRows = 512, kMaxStepRows = 4096;
// When each step takes nearly every expert from a drive, or over the bus.
constexpr int64_t kDriveStepRows = 8192, kBusStepRows = 16384;
constexpr int64_t kChunkRows = 2048, kSpilledChunkRows = 1024;
constexpr int64_t kPipelinedChunks = 8;  // of a step, for other ranks

// What the GPUs can do when the step takes least.
struct Prospects {
    int64_t gpus, gpu_layers;
    int64_t step_rows;  // as many as pay
    bool has_chunks;
};

// Each expert that a step touches is read once, so a step should give an expert many tokens: about 64.
// A GPU needs the most in any case, to fill its multiprocessors.
static Status find_prospects(Sizer& z, Plan& plan, Prospects* prospects) {
    PlanSettings& s = plan.settings;
    const Profile& profile = plan.profile;
    plan.placement.spills = false;
    plan.chunk_rows = s.step_rows = std::min(kUsualStepRows, s.context * s.sequences);
    z.may_hold_experts = s.max_gpu_experts == INT64_MAX;
    TRY(size_plan(z, plan));
    z.may_hold_experts = plan.placement.holds_experts;
    plan.chunk_rows = s.step_rows = kMinStepRows;
    TRY(size_plan(z, plan));
    const bool uses_bus = used_gpus(plan) > 0 && profile.routed_layers > 0 && !plan.placement.holds_experts;
    const int64_t experts_per_choice =
        profile.routed_experts / std::max<int64_t>(1, profile.routed_layers * profile.top_k);
    *prospects = {used_gpus(plan), gpu_layers(plan), kMaxStepRows, uses_bus || used_gpus(plan) > 1};
    if (prospects->has_chunks)
        prospects->step_rows = kBusStepRows;
    else if (plan.streaming.is_used)
        prospects->step_rows = kDriveStepRows;
    else if (gpu_layers(plan) == 0)
        prospects->step_rows = int64_t(
            std::bit_ceil(uint64_t(std::clamp(64 * experts_per_choice, kUsualStepRows, kMaxStepRows))));
    return {};
}

// Whether the step's own memory is in proportion. The experts' slots have it between long steps, so it may
// take whatever the layers leave. It takes memory from layers only up to a share, which is larger for the
// sake of uploading each expert once.
static bool suits_gpus(const Sizer& z, const Plan& plan, const Prospects& prospects) {
    if (used_gpus(plan) < prospects.gpus || plan.placement.holds_experts != z.may_hold_experts) return false;
    if (gpu_layers(plan) == prospects.gpu_layers) return true;
    const bool spills = plan.placement.spills;
    if (gpu_layers(plan) == 0 || (prospects.gpu_layers == z.model.network.layers && !spills)) return false;
    for (size_t i = 0; i < plan.gpus.size(); i++)
        if (z.step.gpu_bytes[i] > z.usable_bytes[i] / (spills ? 2 : 4)) return false;
    return true;
}

// Where a step's activations do not fit the GPUs, they wait in RAM, if that helps.
static Status size_step(Sizer& z, Plan& plan, const Prospects& prospects) {
    const int64_t rows = plan.settings.step_rows;
    const auto chunk_rows = [&](bool spills) {
        int64_t usual = spills ? kSpilledChunkRows : prospects.has_chunks ? kChunkRows : rows;
        if (z.cuts_for_ranks) usual = std::max(kPageRows, rows / kPipelinedChunks);
        return std::min(rows, plan.given.chunk_rows ? plan.given.chunk_rows : usual);
    };
    const bool may_spill =
        !z.may_hold_experts && prospects.has_chunks && prospects.gpu_layers > 0 && rows > chunk_rows(true);
    for (const bool spills : {false, true}) {
        plan.placement.spills = spills;
        plan.chunk_rows = chunk_rows(spills);
        TRY(size_plan(z, plan));
        if (!may_spill || suits_gpus(z, plan, prospects)) break;
    }
    return {};
}

// Halves the step from `rows` until the plan fits. A step that was given is taken as it is.
static Status fit_step(Sizer& z, Plan& plan, const Prospects& prospects, int64_t rows) {
    PlanSettings& s = plan.settings;
    const int64_t given_rows = plan.given.step_rows;
    for (s.step_rows = std::min(given_rows ? given_rows : rows, s.context * s.sequences);; s.step_rows /= 2) {
        TRY(size_step(z, plan, prospects));
        const bool is_modest = z.step.arena_bytes <= plan.budget.ram / 4 && suits_gpus(z, plan, prospects);
        if ((z.spare_ram_bytes >= 0 && is_modest) || given_rows || s.step_rows <= kMinStepRows) return {};
    }
}

// The step gives way first, since that costs only speed. If the context must be lowered all the same, it
// is lowered a little further, for a step that is still worth taking.
static Status fit(Sizer& z, Plan& plan) {
    PlanSettings& s = plan.settings;
    Prospects prospects;
    TRY(find_prospects(z, plan, &prospects));
    TRY(fit_step(z, plan, prospects, prospects.step_rows));
    if (z.spare_ram_bytes >= 0 || plan.given.context) return {};

    int64_t high = s.context, low = s.context = std::min(kMinContext, high);
    TRY(fit_step(z, plan, prospects, kUsualStepRows));
    while (high - low > kPageRows) {
        s.context = round_up((low + high) / 2 - kPageRows / 2, kPageRows);
        TRY(size_plan(z, plan));
        (z.spare_ram_bytes >= 0 ? low : high) = s.context;
    }
    s.context = low;
    return size_plan(z, plan);
}

// Short steps are those of decoding and drafting, and of a message of a few lines.
static void size_short_steps(Sizer& z, Plan& plan) {
    constexpr int64_t kShortStepRows = 128;
    Streaming& s = plan.streaming;
    s.short_rows =
        std::min(plan.settings.step_rows, std::max(kShortStepRows, most_short_rows(plan.settings)));
    s.short_workspace_bytes = std::min(plan.workspace_bytes, size_steps(z, plan, s.short_rows).host_bytes);
    s.step_bytes = plan.workspace_bytes - s.short_workspace_bytes;
    const StepSizes one_row = size_steps(z, plan, 1);
    for (size_t i = 0; i < plan.gpus.size(); i++) {
        const GpuLayers& gpu = plan.placement.gpus[i];
        GpuMemory& memory = plan.gpus[i];
        memory.cache_bytes = std::max<int64_t>(0, memory.all_bytes - gpu.weight_bytes - memory.mlp_bytes -
                                                      one_row.gpu_bytes[i] - state_bytes(gpu, 1, 1));
        if (plan.placement.holds_experts) memory.cache_bytes = 0;
    }
}

Placed fill_tiers(int64_t bytes, int64_t gpu_bytes, Placed& room) {
    Placed placed = {.vram = std::min(gpu_bytes, room.vram)};
    placed.ram = std::min(bytes - placed.vram, room.ram);
    placed.disk = bytes - placed.vram - placed.ram;
    room.vram -= placed.vram;
    room.ram -= placed.ram;
    return placed;
}

static void place_weights(const Model& model, Plan& plan) {
    const Profile& profile = plan.profile;
    const Streaming& s = plan.streaming;
    int64_t vram_bytes = 0, gpu_trunk_bytes = 0, cache_bytes = 0;
    for (size_t i = 0; i < plan.gpus.size(); i++) {
        const GpuMemory& memory = plan.gpus[i];
        vram_bytes += memory.all_bytes - memory.workspace_bytes - memory.state_bytes;
        gpu_trunk_bytes += plan.placement.gpus[i].weight_bytes + memory.mlp_bytes;
        cache_bytes += memory.cache_bytes;
    }
    for (const LayerProfile& layer : profile.layers)
        if (plan.placement.holds_experts) gpu_trunk_bytes -= layer.expert_bytes;
    const int64_t trunk_bytes = model.weight_bytes - profile.routed_bytes;
    const Division full = divide_room(s, 0),
                   early = divide_room(s, lendable_bytes(model, plan) + s.step_bytes);
    const int64_t ram_bytes = std::max<int64_t>(0, ram_left_for_weights(plan));
    Placed room = {std::max<int64_t>(0, vram_bytes),
                   s.is_used ? std::min(ram_bytes, full.trunk_bytes) : ram_bytes};
    plan.trunk = fill_tiers(trunk_bytes, std::min(trunk_bytes, gpu_trunk_bytes), room);
    if (s.is_used) room.ram = std::min(ram_bytes - plan.trunk.ram, s.slots.starts[full.slots]);
    Placed expert_room = room;
    plan.experts = fill_tiers(profile.routed_bytes, profile.routed_bytes, room);

    room = {plan.trunk.vram, INT64_MAX};
    plan.token_trunk = fill_tiers(profile.trunk_bytes, profile.trunk_bytes, room);
    if (s.is_used)
        plan.token_trunk.disk = std::min(plan.token_trunk.ram,
                                         s.sizes.kept_bytes.back() - s.sizes.kept_bytes[early.kept_entries]);
    plan.token_trunk.ram -= plan.token_trunk.disk;
    const bool holds_all = !s.is_used || early.slots == most_slots(s);
    share_experts(plan, std::max(plan.experts.vram, cache_bytes),
                  holds_all ? profile.routed_bytes : held_bytes(profile, early.slots));
    if (plan.ranks.empty()) return;
    const Placed& own = plan.ranks[0].experts;
    plan.experts = fill_tiers(own.vram + own.ram + own.disk, own.vram, expert_room);
}

static Status refusal(const Plan& plan, const PlanSettings& given, int64_t weight_bytes) {
    const int64_t other_bytes = plan.workspace.ram + plan.indexer.ram + plan.ngram_tables.ram;
    std::string remedy = given.ram_bytes ? "raise --ram" : "free some memory";
    if (plan.settings.context > kMinContext) remedy += " or lower --context";
    if (plan.settings.step_rows > kMinStepRows) remedy += " or lower --step";
    if (plan.key_bytes > 0 && plan.settings.workspace_factor > kMinWorkspaceFactor)
        remedy += " or lower --prefill-workspace-factor";
    return fail(
        "this needs at least %s of RAM (%s of weights, %s of state for a context of %ld, %s of workspace), "
        "but has %s; %s",
        human_bytes(weight_bytes + plan.state.ram + other_bytes).c_str(), human_bytes(weight_bytes).c_str(),
        human_bytes(plan.state.ram).c_str(), plan.settings.context, human_bytes(other_bytes).c_str(),
        human_bytes(plan.budget.ram).c_str(), remedy.c_str());
}

static Status fill_plan(Sizer& z, const PlanSettings& given, Plan& plan) {
    const Network& network = z.model.network;
    plan = {.given = given,
            .settings = given,
            .budget = {.ram = given.ram_bytes ? given.ram_bytes : available_ram_bytes()},
            .profile = profile_model(network, given.exact)};
    PlanSettings& s = plan.settings;
    s.context = given.context ? given.context : std::min(kDefaultContext, network.max_context);
    s.workspace_factor = workspace_factor(given.workspace_factor, s.context);
    TRY(fit(z, plan));
    if (z.spare_ram_bytes < 0) plan.fits = refusal(plan, given, least_weight_bytes(plan));
    size_short_steps(z, plan);
    place_weights(z.model, plan);
    return {};
}

Status make_plan(const Model& model, const Machine& machine, const PlanSettings& given, Plan* plan) {
    const int64_t limit = model.network.max_context;
    if (given.context > limit)
        return fail("--context %ld is more than this model's limit of %ld", given.context, limit);
    Sizer sizer = {model, machine};
    TRY(fill_plan(sizer, given, *plan));
    sizer.cuts_for_ranks = pipelines_ranks(*plan);  // which is known only once the weights are placed
    return sizer.cuts_for_ranks ? fill_plan(sizer, given, *plan) : Status{};
}

std::vector<double> rank_shares(const Plan& plan) {
    std::vector<double> shares(plan.ranks.size());
    std::ranges::transform(plan.ranks, shares.begin(), &RankPlan::share);
    return shares;
}

Placed token_bytes(const Plan& plan) {
    const Placed &trunk = plan.token_trunk, &experts = plan.token_experts;
    return {trunk.vram + experts.vram, trunk.ram + experts.ram, trunk.disk + experts.disk};
}

Placed plan_total(const Plan& plan) {
    Placed total;
    for (const Placed& part :
         {plan.trunk, plan.experts, plan.ngram_tables, plan.state, plan.workspace, plan.indexer})
        total = {total.vram + part.vram, total.ram + part.ram, total.disk + part.disk};
    return total;
}

}  // namespace spillway
