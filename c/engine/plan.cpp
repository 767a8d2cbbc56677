#include "engine/plan.h"

#include <bit>

#include "base/os.h"
#include "engine/step_cost.h"
#include "experts/replay.h"
#include "state/sequence.h"

namespace spillway {

constexpr int64_t kMinContext = 1024;  // the lowest that the plan chooses by itself
constexpr int64_t kMinStepRows = 32, kUsualStepRows = 512, kMaxStepRows = 4096;
constexpr int64_t kSpillingStepRows =
    8192;  // when each step takes nearly every expert from a drive or over the bus
constexpr auto kFloatBytes = int64_t(sizeof(float));

// Code and stacks, and then the tokenizer and tables of tensors, which are small where the vocabulary is.
static int64_t program_bytes(const Model& model) {
    return (32 << 20) + std::min<int64_t>(64 << 20, 512 * model.network.vocab);
}

static Placed state_bytes(const StateLayout& state, const Plan& plan, int64_t context) {
    const PlanSettings& s = plan.settings;
    const int64_t blocks = s.sequences + s.snapshots, pages = page_count(context, s.sequences, s.snapshots);
    const int64_t on_host = blocks * plan.gpu_needs.first_fixed_byte + pages * plan.gpu_needs.first_page_byte;
    // Saved state passes through RAM, even the GPU's part of it.
    const int64_t passing = s.snapshots > 0 ? state.fixed_bytes - plan.gpu_needs.first_fixed_byte : 0;
    return {blocks * state.fixed_bytes + pages * state.page_bytes - on_host,
            on_host + passing + blocks * context * int64_t(sizeof(int32_t))};
}

int64_t gpu_layers(const Model& model, const Plan& plan) {
    return std::max<int64_t>(0, model.network.layers - plan.placement.first_gpu_layer);
}

DeviceLayout device_layout(const StateLayout& state, const Plan& plan) {
    const PlanSettings& s = plan.settings;
    return {.arena = {nullptr, 1, plan.activation_bytes, 0},
            .pages = {nullptr, page_count(s.context, s.sequences, s.snapshots), state.page_bytes,
                      plan.gpu_needs.first_page_byte},
            .fixed_blocks = {nullptr, s.sequences + s.snapshots, state.fixed_bytes,
                             plan.gpu_needs.first_fixed_byte},
            .weight_bytes = plan.gpu_needs.weight_bytes,
            .score_bytes = plan.score_bytes,
            .rows = s.step_rows};
}

static int64_t spare_vram_bytes(const Model& model, const StepCost& cost, const Plan& plan) {
    return cost.gpu_room_bytes - device_bytes(device_layout(model.state, plan));
}

static void size_scores(const StepCost& cost, int64_t budget_bytes, Plan& plan) {
    const Paged& keys = cost.dry_run.indexer_keys;
    if (keys.width == 0) return;
    plan.indexer_budget_bytes = budget_bytes;
    plan.score_bytes =
        score_buffer_bytes(plan.settings.step_rows, plan.settings.context / keys.ratio, budget_bytes);
}

// The GPU takes layers from the last one back, each with its state for the whole context, while they fit
// beside the smallest buffer of scores. The last layers have the head, and the step then changes device once.
static void place_layers(const Model& model, const StepCost& cost, Plan& plan) {
    plan.placement = {};
    plan.gpu_needs = {0, cost.limits.scratch_bytes, model.state.page_bytes, model.state.fixed_bytes};
    size_scores(cost, 1, plan);
    if (!cost.gpu) return;
    const std::vector<LayerNeeds>& layers = cost.dry_run.layer_needs;
    const int64_t lowest = std::max<int64_t>(0, model.network.layers - plan.settings.max_gpu_layers);
    Plan trial = plan;
    for (int64_t layer = std::ssize(layers) - 1; layer >= lowest; layer--) {
        trial.placement.first_gpu_layer = layer;
        add_needs(trial.gpu_needs, layers[layer]);
        if (spare_vram_bytes(model, cost, trial) < 0) return;
        if (layer < model.network.layers) plan = trial;
    }
}

// The CPU's attention and all of a GPU's ops read the cache in place, so of the two workspaces only the CPU
// indexer's keys take memory, and no pass can have more of them than the tighter bound lets through.
// Both devices slice their scores alike.
static void size_indexer(const Model& model, const StepCost& cost, Plan& plan) {
    const PlanSettings& s = plan.settings;
    const Paged& keys = cost.dry_run.indexer_keys;
    plan.workspace_rows = workspace_rows(s.workspace_factor, s.context);
    if (keys.width == 0) return;
    const bool on_cpu = plan.placement.first_gpu_layer > 0, on_gpu = gpu_layers(model, plan) > 0;
    const int64_t key_rows =
        std::min(plan.workspace_rows.attention, plan.workspace_rows.indexer) / keys.ratio;
    plan.key_bytes = on_cpu ? key_rows * code_bytes(keys.format, keys.width) : 0;
    const int64_t free_ram_bytes =
        plan.budget.ram - cost.dry_run.trunk_bytes - plan.state.ram - plan.workspace.ram - plan.key_bytes;
    size_scores(cost,
                std::min(on_cpu ? indexer_budget_bytes(s.indexer_fraction, free_ram_bytes, plan.budget.ram)
                                : INT64_MAX,
                         on_gpu ? indexer_budget_bytes(s.indexer_fraction,
                                                       spare_vram_bytes(model, cost, plan), plan.budget.vram)
                                : INT64_MAX),
                plan);
    plan.indexer = {on_gpu ? plan.score_bytes : 0, on_cpu ? plan.key_bytes + plan.score_bytes : 0};
}

// What is left of the GPU goes to the routed experts: all of them for good, or else slots for the chain.
static void place_rest(const Model& model, const StepCost& cost, Plan& plan) {
    const auto keep = [&](int64_t bytes) {
        if (bytes > spare_vram_bytes(model, cost, plan)) return false;
        plan.gpu_needs.weight_bytes += bytes;
        return true;
    };
    Placement& p = plan.placement;
    p.experts = p.first_gpu_layer == 0 && !cost.dry_run.mixes_formats && keep(cost.dry_run.routed_slot_bytes);
    p.embedding = p.experts && keep(cost.dry_run.embedding_slot_bytes);
    const int64_t bytes = gpu_layers(model, plan) > 0 ? device_bytes(device_layout(model.state, plan)) : 0;
    plan.slot_bytes = cost.devices.vram ? plan.budget.vram - cost.devices.vram - bytes : 0;
    plan.workspace.vram =
        cost.devices.vram +
        (bytes ? bytes - plan.gpu_needs.weight_bytes - plan.state.vram - plan.indexer.vram : 0);
    if (!cost.gpu || p.experts) return;
    constexpr int64_t kPinnedBytesPerTableByte = 512;  // the GPU's page tables for experts in RAM
    const int64_t table_bytes = std::clamp<int64_t>(
        plan.slot_bytes, 0, std::min(cost.dry_run.routed_bytes, plan.budget.ram) / kPinnedBytesPerTableByte);
    plan.slot_bytes -= table_bytes;
    plan.workspace.vram += table_bytes;
}

static int64_t ram_left_for_weights(const Plan& plan) {
    return plan.budget.ram - plan.state.ram - plan.workspace.ram - plan.indexer.ram;
}

// The state's RAM that a short context leaves unused.
static int64_t lendable_bytes(const Model& model, const Plan& plan) {
    return plan.state.ram - state_bytes(model.state, plan, std::min(kPageRows, plan.settings.context)).ram;
}

// A GPU's layers are loaded through the mapping, one at a time.
static int64_t loading_bytes(const Model& model, const DryRun& dry_run, const Plan& plan) {
    int64_t bytes = 0;
    for (int64_t layer = plan.placement.first_gpu_layer; layer < std::ssize(dry_run.layer_needs); layer++)
        bytes = std::max(bytes, dry_run.layer_needs[layer].weight_bytes);
    return bytes + (plan.placement.experts ? dry_run.routed_bytes / model.network.layers : 0);
}

static int64_t least_weight_bytes(const Model& model, const DryRun& dry_run, const Plan& plan) {
    return std::max(std::min(plan.mapped_bytes, least_room_bytes(plan.streaming)),
                    plan.settings.ram_bytes > 0 ? loading_bytes(model, dry_run, plan) : 0);
}

// Maps the weights if they fit, and returns the RAM that is left beyond their minimum. Without --ram, mapped
// weights may count on the state's memory, since the kernel takes their pages back if the context grows. A
// slab's it cannot, so that leaves some room for the rest of the machine.
static int64_t size_weights(const Model& model, const StepCost& cost, Plan& plan) {
    const bool is_bounded = plan.settings.ram_bytes > 0;
    const int64_t left_bytes = ram_left_for_weights(plan);
    const int64_t host_bytes = std::max<int64_t>(0, model.weight_bytes - plan.gpu_needs.weight_bytes);
    // Beside what a GPU keeps, faults map a little more than is read.
    plan.mapped_bytes = host_bytes + model.small_bytes + (plan.gpu_needs.weight_bytes ? host_bytes / 16 : 0);
    Streaming& s = plan.streaming =
        size_streaming(cost.dry_run, plan.placement, model.small_bytes, plan.slot_bytes);
    s.room_bytes = left_bytes - (is_bounded ? 0 : plan.budget.ram / 16);
    const int64_t mapped_spare_bytes =
                      left_bytes + (is_bounded ? 0 : lendable_bytes(model, plan)) - plan.mapped_bytes,
                  streaming_spare_bytes = s.room_bytes - least_room_bytes(s);
    // A GPU that shares the RAM can read a slab in place, but not a file's mapping.
    s.is_used = mapped_spare_bytes < 0 || (cost.gpu_reads_ram && streaming_spare_bytes >= 0);
    return std::min(s.is_used ? streaming_spare_bytes : mapped_spare_bytes,
                    left_bytes - (is_bounded ? loading_bytes(model, cost.dry_run, plan) : 0));
}

// Sizes all but the weights for plan.settings, and returns what is left beyond their minimum.
static int64_t size_buffers(const Model& model, const StepCost& cost, Plan& plan) {
    plan.budget.vram = cost.usable_vram_bytes;
    plan.activation_bytes = cost.activation_bytes;
    plan.logit_bytes = cost.logit_bytes;
    place_layers(model, cost, plan);
    plan.state = state_bytes(model.state, plan, plan.settings.context);
    if (model.network.head.max_drafts > 0 && plan.settings.drafts > 0)
        plan.draft_mass_bytes =
            plan.settings.sequences * plan.settings.drafts * model.network.vocab * kFloatBytes;
    plan.workspace.ram = program_bytes(model) + plan.settings.front_end_bytes + cost.activation_bytes +
                         cost.logit_bytes + plan.draft_mass_bytes + cost.devices.ram;
    plan.workspace.ram += plan.settings.context * plan.settings.front_end_token_bytes;
    size_indexer(model, cost, plan);
    place_rest(model, cost, plan);
    return size_weights(model, cost, plan);
}

// Each expert that a step touches is read once, so a step should give an expert many tokens: about 64.
// A GPU needs the most in any case, to fill its multiprocessors.
static int64_t paying_step_rows(const StepCost& one_row) {
    if (one_row.gpu) return kMaxStepRows;
    return int64_t(std::bit_ceil(
        uint64_t(std::clamp<int64_t>(64 * one_row.limits.tasks / std::max<int64_t>(1, one_row.limits.pairs),
                                     kUsualStepRows, kMaxStepRows))));
}

// Halves the step from `rows` until the plan fits, and the step's own memory is in proportion. A step that
// was given is taken as it is.
static Status fit_step(const Model& model, const Machine& machine, const PlanSettings& given, int64_t rows,
                       Plan& plan, StepCost& cost) {
    PlanSettings& s = plan.settings;
    s.step_rows = kMinStepRows;
    TRY(measure_step(model, machine, s, &cost));
    const bool gpu_can_help = cost.devices.vram > 0;
    for (s.step_rows = std::min(given.step_rows ? given.step_rows : rows, s.context * s.sequences);;
         s.step_rows /= 2) {
        TRY(measure_step(model, machine, s, &cost));
        const bool fits = size_buffers(model, cost, plan) >= 0;
        const int64_t vram_bytes = cost.gpu ? cost.activation_bytes + cost.limits.scratch_bytes : 0;
        const bool modest = cost.activation_bytes <= plan.budget.ram / 4 &&
                            vram_bytes <= cost.usable_vram_bytes / 4 &&
                            (!gpu_can_help || cost.devices.vram > 0);
        if ((fits && modest) || given.step_rows || s.step_rows <= kMinStepRows) return {};
    }
}

// The step gives way first, since that costs only speed. If the context must be lowered all the same, it
// is lowered a little further, for a step that is still worth taking.
static Status fit(const Model& model, const Machine& machine, const PlanSettings& given, Plan& plan,
                  StepCost& cost) {
    PlanSettings& s = plan.settings;
    s.step_rows = 1;
    TRY(measure_step(model, machine, s, &cost));
    size_buffers(model, cost, plan);
    const bool spills =
        plan.streaming.is_used ||
        (cost.devices.vram > 0 && cost.dry_run.routed_slot_bytes > 0 && !plan.placement.experts);
    TRY(fit_step(model, machine, given, spills ? kSpillingStepRows : paying_step_rows(cost), plan, cost));
    if (size_buffers(model, cost, plan) >= 0 || given.context) return {};

    int64_t high = s.context, low = s.context = std::min(kMinContext, high);
    TRY(fit_step(model, machine, given, kUsualStepRows, plan, cost));
    while (high - low > kPageRows) {
        s.context = round_up((low + high) / 2 - kPageRows / 2, kPageRows);
        (size_buffers(model, cost, plan) >= 0 ? low : high) = s.context;
    }
    s.context = low;
    return {};
}

// Short steps are those of decoding and drafting, and of a message of a few lines.
static Status size_short_steps(const Model& model, const Machine& machine, const StepCost& longest,
                               Plan& plan) {
    constexpr int64_t kShortStepRows = 128;
    PlanSettings settings = plan.settings;
    settings.step_rows =
        std::min(settings.step_rows, std::max(kShortStepRows, settings.sequences * kShortSpanRows));
    StepCost cost;
    TRY(measure_step(model, machine, settings, &cost));
    plan.streaming.short_rows = settings.step_rows;
    plan.streaming.short_arena_bytes = cost.activation_bytes;
    plan.streaming.step_bytes =
        longest.activation_bytes + longest.cpu_bytes - cost.activation_bytes - cost.cpu_bytes;
    return {};
}

static Placed fill(int64_t bytes, int64_t gpu_bytes, Placed& room) {
    Placed placed = {.vram = std::min(gpu_bytes, room.vram)};
    placed.ram = std::min(bytes - placed.vram, room.ram);
    placed.disk = bytes - placed.vram - placed.ram;
    room.vram -= placed.vram;
    room.ram -= placed.ram;
    return placed;
}

// By the hit rates of real routing, for caches that hold so many bytes of experts.
static Placed token_experts(const DryRun& dry_run, int64_t vram_bytes, int64_t ram_bytes) {
    if (dry_run.routed_layers == 0) return {};
    const int64_t experts = dry_run.routed_experts / dry_run.routed_layers;
    const auto served = [&](int64_t bytes) {
        const double slots = double(experts) * (double(bytes) / double(dry_run.routed_bytes));
        return int64_t(double(dry_run.routed_token_bytes) * expected_hit_rate(experts, dry_run.top_k, slots));
    };
    const int64_t in_vram = served(vram_bytes), in_either = served(vram_bytes + ram_bytes);
    return {in_vram, in_either - in_vram, dry_run.routed_token_bytes - in_either};
}

static void place_weights(const Model& model, const DryRun& dry_run, Plan& plan) {
    const Streaming& s = plan.streaming;
    const int64_t kept_expert_bytes = plan.placement.experts ? dry_run.routed_slot_bytes : 0;
    const int64_t trunk_bytes = model.weight_bytes - dry_run.routed_bytes;
    const int64_t gpu_trunk_bytes =
        std::min(trunk_bytes, plan.gpu_needs.weight_bytes - kept_expert_bytes + dry_run.mlp_bytes);
    const Division full = divide_room(s, 0),
                   early = divide_room(s, lendable_bytes(model, plan) + s.step_bytes);
    const int64_t ram_bytes = std::max<int64_t>(0, ram_left_for_weights(plan));
    Placed room = {plan.gpu_needs.weight_bytes + plan.slot_bytes,
                   s.is_used ? std::min(ram_bytes, full.trunk_bytes) : ram_bytes};
    plan.trunk = fill(trunk_bytes, gpu_trunk_bytes, room);
    if (s.is_used) room.ram = std::min(ram_bytes - plan.trunk.ram, full.slots * s.slot_bytes);
    plan.experts = fill(dry_run.routed_bytes, dry_run.routed_bytes, room);

    room = {plan.trunk.vram, INT64_MAX};
    plan.token_trunk = fill(dry_run.trunk_bytes, dry_run.trunk_bytes, room);
    if (s.is_used)
        plan.token_trunk.disk = std::min(plan.token_trunk.ram,
                                         s.sizes.kept_bytes.back() - s.sizes.kept_bytes[early.kept_entries]);
    plan.token_trunk.ram -= plan.token_trunk.disk;
    const bool holds_all = !s.is_used || early.slots == s.most_slots;
    plan.token_experts =
        token_experts(dry_run, plan.experts.vram,
                      holds_all ? dry_run.routed_bytes : early.slots * (dry_run.routed_bytes / s.most_slots));
}

static Status refusal(const Plan& plan, const PlanSettings& given, int64_t weight_bytes) {
    const int64_t other_bytes = plan.workspace.ram + plan.indexer.ram;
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

Status make_plan(const Model& model, const Machine& machine, const PlanSettings& given, Plan* plan) {
    const int64_t limit = model.network.max_context;
    if (given.context > limit)
        return fail("--context %ld is more than this model's limit of %ld", given.context, limit);
    *plan = {.given = given,
             .settings = given,
             .budget = {.ram = given.ram_bytes ? given.ram_bytes : available_ram_bytes()}};
    PlanSettings& s = plan->settings;
    s.context = given.context ? given.context : std::min(kDefaultContext, limit);
    s.workspace_factor = workspace_factor(given.workspace_factor, s.context);
    StepCost cost;
    TRY(fit(model, machine, given, *plan, cost));
    if (size_buffers(model, cost, *plan) < 0)
        plan->fits = refusal(*plan, given, least_weight_bytes(model, cost.dry_run, *plan));
    TRY(size_short_steps(model, machine, cost, *plan));
    Chain chain;
    Step placed = {.gpu = cost.gpu, .placement = plan->placement};
    record_largest_step(model.network, s, chain, placed);
    plan->layers_on_gpu = gpu_layers(model, *plan);
    plan->routed_layers = placed.dry_run.routed_layers;
    place_weights(model, placed.dry_run, *plan);
    return {};
}

Placed token_bytes(const Plan& plan) {
    const Placed &trunk = plan.token_trunk, &experts = plan.token_experts;
    return {trunk.vram + experts.vram, trunk.ram + experts.ram, trunk.disk + experts.disk};
}

Placed plan_total(const Plan& plan) {
    Placed total;
    for (const Placed& part : {plan.trunk, plan.experts, plan.state, plan.workspace, plan.indexer})
        total = {total.vram + part.vram, total.ram + part.ram, total.disk + part.disk};
    return total;
}

}  // namespace spillway
