#include "engine/plan.h"

#include <bit>

#include "base/os.h"
#include "state/sequence.h"

namespace spillway {

constexpr int64_t kProgramBytes = 96 << 20;  // code, stacks, the tokenizer and tables of tensors
constexpr int64_t kMinContext = 1024;        // the lowest that the plan chooses by itself
constexpr int64_t kMinStepRows = 32, kUsualStepRows = 512, kMaxStepRows = 4096;
constexpr auto kFloatBytes = int64_t(sizeof(float));

void record_largest_step(const Network& network, const PlanSettings& settings, Chain& chain, Step& step) {
    const int64_t rows = settings.step_rows;
    chain = {.exact = settings.exact};
    step = {.chain = &chain,
            .rows = rows,
            .output_rows = settings.all_logits ? rows : std::min(rows, settings.sequences)};
    network.forward(step, network.weights.get());
    flush(step);
}

// What depends on the size of a step.
struct StepCost {
    Survey survey;
    JobLimits limits;
    int64_t activation_bytes = 0, logit_bytes = 0;
    Placed devices;  // their workspaces
    int64_t usable_vram_bytes = 0;
};

static Status measure_step(const Model& model, const Machine& machine, const PlanSettings& settings,
                           StepCost* cost) {
    Chain chain;
    Step step;
    record_largest_step(model.network, settings, chain, step);
    *cost = {step.survey, chain.limits, step.arena.peak_bytes};
    if (step.survey.indexer_keys.width && settings.sequences > 1)
        cost->logit_bytes = step.output_rows * padded_stride(model.network.vocab) * kFloatBytes;
    for (const Device& device : machine.devices) {
        Capacity capacity;
        TRY(device.table->survey(device.self(), chain.limits, &capacity));
        cost->usable_vram_bytes += capacity.usable_bytes;
        if (capacity.workspace_bytes > capacity.usable_bytes) continue;  // the chain will leave it out
        cost->devices.ram += capacity.host_bytes;
        cost->devices.vram += capacity.workspace_bytes;
    }
    return {};
}

static int64_t state_bytes(const StateLayout& state, const PlanSettings& s, int64_t context) {
    return (s.sequences + s.checkpoints) * (state.fixed_bytes + context * int64_t(sizeof(int32_t))) +
           page_count(context, s.sequences, s.checkpoints) * state.page_bytes;
}

// The CPU's attention reads the cache in place, so of the two workspaces only the indexer's keys take
// memory, and no pass can have more of them than the tighter bound lets through.
static void size_indexer(const StepCost& cost, Plan& plan) {
    const PlanSettings& s = plan.settings;
    const Paged& keys = cost.survey.indexer_keys;
    plan.workspace_rows = workspace_rows(s.workspace_factor, s.context);
    if (keys.width == 0) return;
    const int64_t key_rows =
        std::min(plan.workspace_rows.attention, plan.workspace_rows.indexer) / keys.ratio;
    plan.key_bytes = key_rows * code_bytes(keys.format, keys.width);
    const int64_t free_bytes =
        plan.budget.ram - cost.survey.trunk_bytes - plan.state.ram - plan.workspace.ram - plan.key_bytes;
    plan.indexer_budget_bytes = indexer_budget_bytes(s.indexer_fraction, free_bytes, plan.budget.ram);
    plan.score_bytes = score_buffer_bytes(s.step_rows, s.context / keys.ratio, plan.indexer_budget_bytes);
    plan.indexer.ram = plan.key_bytes + plan.score_bytes;
}

int64_t ram_left_for_weights(const Plan& plan) {
    return plan.budget.ram - plan.state.ram - plan.workspace.ram - plan.indexer.ram;
}

static int64_t mapped_layer_bytes(const Survey& survey) {
    return survey.largest_layer_bytes +
           survey.largest_layer_bytes / 16;  // faults map a little more than is read
}

// Weights are mapped, so the kernel can take their pages back at any moment and they need little room.
// To stay under --ram, though, they are unmapped only between layers, and a whole layer must fit.
static int64_t least_weight_bytes(const StepCost& cost, const PlanSettings& s) {
    constexpr int64_t kPagingBytes = 1 << 30;
    return std::min(mapped_layer_bytes(cost.survey), s.ram_bytes ? INT64_MAX : kPagingBytes);
}

// Sizes all but the weights for plan.settings, and returns what is left beyond their minimum.
static int64_t size_buffers(const Model& model, const StepCost& cost, Plan& plan) {
    plan.budget.vram = cost.usable_vram_bytes;
    plan.activation_bytes = cost.activation_bytes;
    plan.logit_bytes = cost.logit_bytes;
    plan.state = {.ram = state_bytes(model.state, plan.settings, plan.settings.context)};
    plan.workspace = {cost.devices.vram,
                      kProgramBytes + cost.activation_bytes + cost.logit_bytes + cost.devices.ram};
    size_indexer(cost, plan);
    return ram_left_for_weights(plan) - least_weight_bytes(cost, plan.settings);
}

// Each expert that a step touches is read once, so a step should give an expert many tokens: about 64.
static int64_t paying_step_rows(const StepCost& one_row) {
    return int64_t(std::bit_ceil(uint64_t(std::clamp<int64_t>(
        64 * one_row.limits.tasks / one_row.limits.pairs, kUsualStepRows, kMaxStepRows))));
}

// Halves the step from `rows` until the plan fits, and the step's own memory is in proportion. A step that
// was given is taken as it is.
static Status fit_step(const Model& model, const Machine& machine, const PlanSettings& given, int64_t rows,
                       Plan& plan, StepCost& cost) {
    PlanSettings& s = plan.settings;
    for (s.step_rows = std::min(given.step_rows ? given.step_rows : rows, s.context * s.sequences);;
         s.step_rows /= 2) {
        TRY(measure_step(model, machine, s, &cost));
        const bool modest = cost.activation_bytes <= plan.budget.ram / 4 &&
                            (!cost.usable_vram_bytes || cost.devices.vram > 0);
        if ((size_buffers(model, cost, plan) >= 0 && modest) || given.step_rows ||
            s.step_rows <= kMinStepRows)
            return {};
    }
}

// The step gives way first, since that costs only speed. If the context must be lowered all the same, it
// is lowered a little further, for a step that is still worth taking.
static Status fit(const Model& model, const Machine& machine, const PlanSettings& given, Plan& plan,
                  StepCost& cost) {
    PlanSettings& s = plan.settings;
    s.step_rows = 1;
    TRY(measure_step(model, machine, s, &cost));
    TRY(fit_step(model, machine, given, paying_step_rows(cost), plan, cost));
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

static Placed fill(int64_t bytes, int64_t gpu_bytes, Placed& room) {
    Placed placed = {.vram = std::min(gpu_bytes, room.vram)};
    placed.ram = std::min(bytes - placed.vram, room.ram);
    placed.disk = bytes - placed.vram - placed.ram;
    room.vram -= placed.vram;
    room.ram -= placed.ram;
    return placed;
}

static void place_weights(const Model& model, const Survey& survey, Plan& plan) {
    const int64_t vram_bytes = plan.workspace.vram ? plan.budget.vram - plan.workspace.vram : 0;
    const int64_t ram_bytes = std::max<int64_t>(0, ram_left_for_weights(plan));
    Placed room = {vram_bytes, ram_bytes};
    plan.trunk = fill(model.weight_bytes - survey.routed_bytes, survey.mlp_bytes, room);
    plan.experts = fill(survey.routed_bytes, survey.routed_bytes, room);

    room = {vram_bytes, ram_bytes + plan.state.ram - state_bytes(model.state, plan.settings, kPageRows)};
    Placed trunk = fill(survey.trunk_bytes, survey.mlp_bytes, room);
    if (trunk.disk > 0)
        trunk.disk += std::exchange(trunk.ram, 0);  // read in a cycle, its pages are gone before their turn
    const Placed experts = fill(survey.routed_bytes, survey.routed_bytes, room);
    const double used =
        survey.routed_bytes ? double(survey.routed_token_bytes) / double(survey.routed_bytes) : 0;
    for (int64_t Placed::*tier : {&Placed::vram, &Placed::ram, &Placed::disk})
        plan.token.*tier = trunk.*tier + int64_t(used * double(experts.*tier));

    if (plan.settings.ram_bytes && model.weight_bytes > ram_bytes)
        plan.max_mapped_bytes = ram_bytes - mapped_layer_bytes(survey);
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
    *plan = {.settings = given, .budget = {.ram = given.ram_bytes ? given.ram_bytes : available_ram_bytes()}};
    PlanSettings& s = plan->settings;
    s.context = given.context ? given.context : std::min(kDefaultContext, limit);
    s.workspace_factor = workspace_factor(given.workspace_factor, s.context);
    StepCost cost;
    TRY(fit(model, machine, given, *plan, cost));
    if (size_buffers(model, cost, *plan) < 0) plan->fits = refusal(*plan, given, least_weight_bytes(cost, s));
    place_weights(model, cost.survey, *plan);
    return {};
}

Placed plan_total(const Plan& plan) {
    Placed total;
    for (const Placed& part : {plan.trunk, plan.experts, plan.state, plan.workspace, plan.indexer})
        total = {total.vram + part.vram, total.ram + part.ram, total.disk + part.disk};
    return total;
}

}  // namespace spillway
