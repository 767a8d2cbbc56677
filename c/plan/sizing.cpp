#include "plan/sizing.h"

#include "device/sample_scratch.h"
#include "state/sequence.h"
#include "tables/row_cache.h"

namespace spillway {

constexpr auto kFloatBytes = int64_t(sizeof(float));

// Code and stacks, and then the tokenizer and tables of tensors, which are small where the vocabulary is.
int64_t program_bytes(const Model& model) {
    return (32 << 20) + std::min<int64_t>(64 << 20, 512 * model.network.vocab);
}

static int64_t all_pages(const PlanSettings& s) { return page_count(s.context, s.sequences, s.snapshots); }
static int64_t all_blocks(const PlanSettings& s) { return s.sequences + s.snapshots; }

// A GPU takes a layer only if this much of its state fits too.
static int64_t least_pages(const PlanSettings& s) {
    constexpr int64_t kLeastTokens = 8192;
    return std::min(all_pages(s), kLeastTokens / kPageRows);
}

int64_t table_bytes(const PassShape& shape, int64_t context) {
    int64_t rows = 0, spans = 0;
    for (const BatchShape& batch : shape.batches) {
        rows += batch.rows;
        spans += batch.spans;
    }
    return batch_table_bytes(std::ssize(shape.batches), rows, spans,
                             spans * (ceil_div(context, kPageRows) + 1));
}

// ---- Steps

static PassShape largest_forward(const Network& network, const Plan& plan, int64_t rows, bool is_short) {
    const PlanSettings& s = plan.settings;
    PassShape shape = {.is_short = is_short, .guesses = true};
    int64_t outputs = std::min(rows, most_output_rows(s));
    for (int64_t left = rows; left > 0;) {
        const int64_t part = is_short ? left : std::min(left, plan.chunk_rows),
                      spans = std::min(part, s.sequences);
        shape.batches.push_back({part, spans, std::min(part, outputs)});
        if (network.head.follow) shape.batches.push_back({part, spans, part, 0, true});
        left -= part;
        outputs -= std::min(part, outputs);
    }
    return shape;
}

static std::vector<PassShape> largest_passes(const Network& network, const Plan& plan, int64_t rows) {
    const int64_t block_rows = std::max<int64_t>(1, network.head.block_rows);
    std::vector<PassShape> passes =
        token_passes(network, std::clamp<int64_t>(rows / block_rows, 1, plan.settings.sequences));
    passes[0] = largest_forward(network, plan, std::min(rows, most_short_rows(plan.settings)), true);
    if (rows > kShortSpanRows) passes.push_back(largest_forward(network, plan, rows, false));
    if (rows > plan.chunk_rows && plan.placement.spills)
        passes.push_back(largest_forward(network, plan, plan.chunk_rows, false));
    return passes;
}

// The buffers of a smaller pass may happen to leave wider gaps.
static int64_t with_slack(const WorkspaceSizes& sizes) { return total_bytes(sizes) + sizes.arena / 8; }

StepSizes size_steps(Sizer& z, const Plan& plan, int64_t rows) {
    const Placement& p = plan.placement;
    std::vector<int64_t> key = {rows, plan.settings.step_rows, plan.chunk_rows, p.spills, p.holds_experts};
    for (const GpuLayers& gpu : p.gpus) key.insert(key.end(), {gpu.is_used, gpu.layers, gpu.holds_tables});
    const auto [known, is_new] =
        z.known_steps.try_emplace(key, StepSizes{.gpu_bytes = std::vector<int64_t>(p.gpus.size())});
    StepSizes& sizes = known->second;
    if (!is_new) return sizes;
    const PassInputs inputs = {z.model.network, plan.profile, z.machine, p, plan.settings.exact};
    for (const PassShape& shape : largest_passes(z.model.network, plan, rows)) {
        const PassPlan pass = plan_pass(inputs, shape);
        sizes.arena_bytes = std::max(sizes.arena_bytes, pass.host.arena);
        sizes.host_bytes = std::max(sizes.host_bytes, with_slack(pass.host));
        sizes.op_bytes = std::max(sizes.op_bytes, 2 * pass.ops * int64_t(sizeof(Op)));
        sizes.moved_bytes = std::max(sizes.moved_bytes, moved_bytes(pass));
        for (size_t i = 0; i < p.gpus.size(); i++)
            sizes.gpu_bytes[i] = std::max(sizes.gpu_bytes[i], with_slack(pass.gpus[i]));
    }
    return sizes;
}

static int64_t score_bytes(const Plan& plan, int64_t budget_bytes) {
    const Paged& keys = plan.profile.indexer_keys;
    const int64_t rows =
        std::min(plan.settings.step_rows, std::max(plan.chunk_rows, most_short_rows(plan.settings)));
    return keys.width ? score_buffer_bytes(rows, plan.settings.context / keys.ratio, budget_bytes) : 0;
}

// Without the indexer's scores.
static int64_t gpu_workspace_bytes(const Sizer& z, const Plan& plan, size_t gpu) {
    if (plan.placement.gpus[gpu].layers == 0) return z.step.gpu_bytes[gpu];
    const PassShape largest = largest_forward(z.model.network, plan, plan.settings.step_rows, false);
    return z.step.gpu_bytes[gpu] + table_bytes(largest, plan.settings.context) + 2 * kSlotAlignBytes;
}

// ---- Placement

static JobLimits limits_for(const Sizer& z, const Plan& plan, const Placement& placement, int gpu) {
    JobLimits limits = job_limits(placement, gpu, plan.settings.step_rows);
    if (z.machine.devices[gpu].table->sample)
        limits.sample_bytes = sample_scratch_bytes(most_output_rows(plan.settings), z.model.network.vocab);
    return limits;
}

static Status unusable(int64_t needed_bytes, int64_t usable_bytes) {
    return fail("its workspace takes %s of VRAM, but only %s may be used; raise --vram or lower --step",
                human_bytes(needed_bytes).c_str(), human_bytes(usable_bytes).c_str());
}

// What each GPU has beside its own workspace, if it had to take any expert.
static Status measure_gpus(Sizer& z, Plan& plan) {
    plan.gpus.assign(host_of(z.machine), {});
    z.usable_bytes.clear();
    plan.budget.vram = 0;
    for (int i = 0; i < host_of(z.machine); i++) {
        const Device& device = z.machine.devices[i];
        JobLimits limits = limits_for(z, plan, {}, i);
        for (const ExpertGroup& group : plan.profile.groups)
            widen_limits(limits, group.experts, plan.settings.step_rows, group.top_k);
        Capacity capacity;
        TRY(device.table->measure(device.self(), limits, &capacity));
        if (device.shares_ram) capacity.usable_bytes = std::min(capacity.usable_bytes, plan.budget.ram);
        plan.budget.vram += capacity.usable_bytes;
        z.usable_bytes.push_back(capacity.usable_bytes - capacity.workspace_bytes);
        if (z.usable_bytes[i] < 0)
            plan.gpus[i].is_unusable = unusable(capacity.workspace_bytes, capacity.usable_bytes);
    }
    return {};
}

// A GPU's workspace depends on the placement, and the other way round. So each round leaves the room that the
// one before has needed. With `only_gpu`, the others stay out.
static void place_with_workspace(Sizer& z, Plan& plan, bool with_experts, int only_gpu = -1) {
    const PlanSettings& s = plan.settings;
    PlacementRequest request = {z.model,
                                plan.profile,
                                z.machine,
                                s.exact,
                                {},
                                with_experts ? all_pages(s) : least_pages(s),
                                with_experts ? all_blocks(s) : s.sequences,
                                with_experts};
    for (int i = 0; i < host_of(z.machine); i++) {
        const Device& device = z.machine.devices[i];
        const bool is_usable = plan.gpus[i].is_unusable.ok() && (only_gpu < 0 || only_gpu == i);
        const bool holds_layers = is_usable && device.table->layers;
        request.rooms.push_back(
            {is_usable, z.usable_bytes[i], holds_layers ? std::min(s.max_gpu_layers, device.max_layers) : 0});
    }
    const bool spills = plan.placement.spills;
    for (bool has_room = false; !has_room;) {
        plan.placement = place(request);
        plan.placement.spills = spills;
        if (with_experts && !plan.placement.holds_experts) return;
        z.step = size_steps(z, plan, s.step_rows);
        has_room = true;
        for (size_t i = 0; i < request.rooms.size(); i++) {
            const GpuLayers& gpu = plan.placement.gpus[i];
            Room& room = request.rooms[i];
            const int64_t workspace_bytes =
                gpu_workspace_bytes(z, plan, i) + (gpu.layers ? score_bytes(plan, 1) : 0);
            const int64_t piece_bytes = z.machine.devices[i].piece_bytes;
            const int64_t left_bytes =
                workspace_bytes > piece_bytes ? -1 : z.usable_bytes[i] - workspace_bytes;
            if (!gpu.is_used ||
                gpu.weight_bytes + state_bytes(gpu, request.pages, request.blocks) <= left_bytes)
                continue;
            has_room = false;
            room.workspace_bytes = std::max(room.workspace_bytes, workspace_bytes);
            if (gpu.layers > 0 && workspace_bytes <= piece_bytes) continue;
            room = {};
            plan.gpus[i].is_unusable = unusable(workspace_bytes, std::min(z.usable_bytes[i], piece_bytes));
        }
    }
}

// One GPU that holds everything is quicker than several, unless the user has asked for those.
static void choose_placement(Sizer& z, Plan& plan) {
    const int gpus = host_of(z.machine);
    if (z.may_hold_experts && gpus > 1 && !z.machine.has_named_cards) {
        place_with_workspace(z, plan, true,
                             int(std::ranges::max_element(z.usable_bytes) - z.usable_bytes.begin()));
        if (plan.placement.holds_experts) return;
    }
    if (z.may_hold_experts && gpus > 0) {
        place_with_workspace(z, plan, true);
        if (plan.placement.holds_experts) return;
    }
    place_with_workspace(z, plan, false);
}

// ---- Memory

static int64_t spare_vram_bytes(const Sizer& z, const Plan& plan, size_t i) {
    const PlanSettings& s = plan.settings;
    const GpuLayers& gpu = plan.placement.gpus[i];
    const int64_t state = plan.placement.holds_experts ? state_bytes(gpu, all_pages(s), all_blocks(s))
                                                       : state_bytes(gpu, least_pages(s), s.sequences);
    return z.usable_bytes[i] - gpu.weight_bytes - state - gpu_workspace_bytes(z, plan, i);
}

static int64_t host_state_bytes(const StateLayout& state, const Plan& plan, int64_t context) {
    const PlanSettings& s = plan.settings;
    int64_t page_bytes = state.page_bytes, block_bytes = state.fixed_bytes;
    for (const GpuLayers& gpu : plan.placement.gpus) {
        page_bytes -= gpu.page_part.bytes;
        block_bytes -= gpu.block_part.bytes;
    }
    // Saved state passes through RAM, even the GPUs' part of it.
    const int64_t passing_bytes = s.snapshots > 0 ? state.fixed_bytes - block_bytes : 0;
    return all_blocks(s) * (block_bytes + context * int64_t(sizeof(int32_t))) +
           page_count(context, s.sequences, s.snapshots) * page_bytes + passing_bytes;
}

// The CPU's attention and all of a GPU's ops read the cache in place, so of the two workspaces only the CPU
// indexer's keys take memory, and no pass can have more of them than the tighter bound lets through.
// All devices slice their scores alike.
static void size_indexer(const Sizer& z, Plan& plan) {
    const PlanSettings& s = plan.settings;
    const Paged& keys = plan.profile.indexer_keys;
    plan.workspace_rows = workspace_rows(s.workspace_factor, s.context);
    plan.indexer = {};
    if (keys.width == 0) return;
    const bool on_cpu = plan.placement.first_gpu_layer > 0;
    const int64_t key_rows =
        std::min(plan.workspace_rows.attention, plan.workspace_rows.indexer) / keys.ratio;
    plan.key_bytes = on_cpu ? key_rows * code_bytes(keys.format, keys.width) : 0;
    const int64_t free_ram_bytes =
        plan.budget.ram - plan.profile.trunk_bytes - plan.state.ram - plan.workspace.ram - plan.key_bytes;
    int64_t budget_bytes =
        on_cpu ? indexer_budget_bytes(s.indexer_fraction, free_ram_bytes, plan.budget.ram) : INT64_MAX;
    for (size_t i = 0; i < plan.gpus.size(); i++) {
        if (plan.placement.gpus[i].layers == 0) continue;
        budget_bytes = std::min(
            {budget_bytes, z.machine.devices[i].piece_bytes - gpu_workspace_bytes(z, plan, i),
             indexer_budget_bytes(s.indexer_fraction, spare_vram_bytes(z, plan, i), z.usable_bytes[i])});
    }
    plan.indexer_budget_bytes = budget_bytes;
    plan.score_bytes = score_bytes(plan, budget_bytes);
    plan.indexer.ram = on_cpu ? plan.key_bytes + plan.score_bytes : 0;
}

static int64_t cached_bytes(const Placement& placement, int gpu, bool are_routed) {
    int64_t bytes = 0;
    for (const ExpertGroup& group : placement.groups)
        if ((group.experts.size() > 1) == are_routed && std::ranges::count(group.caches, gpu) > 0)
            bytes += std::ssize(group.experts) * slot_bytes(group.experts[0]);
    return bytes;
}

static int64_t mailbox_bytes(const Plan& plan, int gpu) {
    int64_t row_bytes = 0;
    for (const ExpertGroup& group : plan.placement.groups)
        if (group.owner == gpu && has_mailbox(group))
            row_bytes = std::max(row_bytes,
                                 (1 + group.top_k) * padded_stride(group.experts[0].gate.cols) * kFloatBytes);
    return most_short_rows(plan.settings) * row_bytes;
}

// Where two pieces of a GPU's memory meet, up to one item's room is lost.
static int64_t with_seams(const Device& gpu, int64_t bytes, int64_t item_bytes) {
    return bytes == 0 || gpu.piece_bytes == INT64_MAX ? bytes
                                                      : bytes + (bytes / gpu.piece_bytes + 1) * item_bytes;
}

// Divides what a GPU has beyond its layers, and adds it to the plan's totals.
static Status size_gpu(const Sizer& z, Plan& plan, int i) {
    constexpr int64_t kPinnedBytesPerTableByte = 512;  // of the GPU's page tables for experts in RAM
    const PlanSettings& s = plan.settings;
    const Device& device = z.machine.devices[i];
    const GpuLayers& gpu = plan.placement.gpus[i];
    GpuMemory& memory = plan.gpus[i];
    memory.limits = limits_for(z, plan, plan.placement, i);
    Capacity capacity;
    TRY(device.table->measure(device.self(), memory.limits, &capacity));

    const int64_t scores = gpu.layers > 0 ? plan.score_bytes : 0,
                  expert_bytes =
                      with_seams(device, cached_bytes(plan.placement, i, true), memory.limits.slot_bytes),
                  full_state_bytes = with_seams(device, state_bytes(gpu, all_pages(s), all_blocks(s)),
                                                state_bytes(gpu, 1, 1));
    int64_t spare_bytes = std::max<int64_t>(0, spare_vram_bytes(z, plan, i) - scores);
    const int64_t pinned_bytes = device.table->layers && expert_bytes > 0
                                     ? std::min(plan.profile.routed_bytes, plan.budget.ram)
                                     : 0,
                  page_table_bytes = std::min(spare_bytes, pinned_bytes / kPinnedBytesPerTableByte);
    spare_bytes -= page_table_bytes;
    memory.mlp_bytes =
        std::min(spare_bytes / kSlotAlignBytes * kSlotAlignBytes, cached_bytes(plan.placement, i, false));
    memory.workspace_bytes = round_up(gpu_workspace_bytes(z, plan, i) + scores, kSlotAlignBytes);
    const int64_t fixed_bytes = gpu.weight_bytes + memory.mlp_bytes,
                  elastic_bytes = (z.usable_bytes[i] - page_table_bytes - fixed_bytes) / kSlotAlignBytes *
                                  kSlotAlignBytes;
    memory.state_bytes = std::clamp<int64_t>(elastic_bytes - memory.workspace_bytes, 0, full_state_bytes);
    memory.all_bytes =
        fixed_bytes + std::min(elastic_bytes, memory.workspace_bytes + memory.state_bytes + expert_bytes);

    // Pages and blocks differ in size, so up to one of each may find no room.
    if (memory.state_bytes < full_state_bytes)
        plan.overflow_bytes += full_state_bytes - memory.state_bytes + state_bytes(gpu, 1, 1);
    if (device.shares_ram)
        plan.shared_bytes += memory.all_bytes + capacity.workspace_bytes + page_table_bytes;
    plan.state.vram += memory.state_bytes;
    plan.indexer.vram += scores;
    plan.workspace.vram += capacity.workspace_bytes + page_table_bytes + memory.workspace_bytes - scores;
    plan.workspace.ram += capacity.host_bytes + mailbox_bytes(plan, i);
    return {};
}

int64_t ram_left_for_weights(const Plan& plan) {
    return plan.budget.ram - plan.shared_bytes - plan.state.ram - plan.workspace.ram - plan.indexer.ram -
           plan.ngram_tables.ram;
}

int64_t lendable_bytes(const Model& model, const Plan& plan) {
    return plan.state.ram - host_state_bytes(model.state, plan, std::min(kPageRows, plan.settings.context));
}

// A GPU's layers are loaded through the mapping, one at a time.
static int64_t loading_bytes(const Plan& plan) {
    int64_t bytes = 0;
    for (const LayerProfile& layer : std::span(plan.profile.layers).subspan(plan.placement.first_gpu_layer))
        bytes =
            std::max(bytes, layer.weight_bytes +
                                (plan.placement.holds_experts ? layer.expert_bytes + layer.table_bytes : 0));
    return plan.settings.ram_bytes > 0 ? bytes : 0;
}

int64_t least_weight_bytes(const Plan& plan) {
    return std::max(std::min(plan.mapped_bytes, least_room_bytes(plan.streaming)), loading_bytes(plan));
}

// Maps the weights if they fit, and returns the RAM that is left beyond their minimum. Without --ram, mapped
// weights may count on the state's memory, since the kernel takes their pages back if the context grows. A
// slab's it cannot, so that leaves some room for the rest of the machine.
static int64_t size_weights(const Sizer& z, Plan& plan) {
    const Model& model = z.model;
    const bool is_bounded = plan.settings.ram_bytes > 0;
    int64_t gpu_bytes = 0, mlp_bytes = 0;
    for (size_t i = 0; i < plan.gpus.size(); i++) {
        gpu_bytes += plan.placement.gpus[i].weight_bytes;
        mlp_bytes += plan.gpus[i].mlp_bytes;
    }
    const int64_t left_bytes = ram_left_for_weights(plan),
                  host_bytes = std::max<int64_t>(0, model.weight_bytes - gpu_bytes);
    // Beside what a GPU keeps, faults map a little more than is read.
    plan.mapped_bytes = host_bytes + model.small_bytes + (gpu_bytes ? host_bytes / 16 : 0);
    Streaming& s = plan.streaming =
        size_streaming(plan.profile, plan.placement, model.small_bytes, mlp_bytes);
    s.room_bytes = left_bytes - (is_bounded ? 0 : plan.budget.ram / 16);
    const int64_t mapped_spare_bytes =
                      left_bytes + (is_bounded ? 0 : lendable_bytes(model, plan)) - plan.mapped_bytes,
                  streaming_spare_bytes = s.room_bytes - least_room_bytes(s);
    // The cache of a GPU that shares the RAM is the only copy of its experts.
    const bool wants_slab = plan.shared_bytes > 0 && !plan.placement.holds_experts;
    s.is_used = mapped_spare_bytes < 0 || (wants_slab && streaming_spare_bytes >= 0);
    return std::min(s.is_used ? streaming_spare_bytes : mapped_spare_bytes, left_bytes - loading_bytes(plan));
}

static Status size_memory(Sizer& z, Plan& plan) {
    const PlanSettings& s = plan.settings;
    const Network& network = z.model.network;
    const Device& cpu = z.machine.devices.back();
    choose_placement(z, plan);
    Capacity capacity;
    TRY(cpu.table->measure(cpu.self(), {}, &capacity));
    const bool takes_passes =
        s.sequences > 1 && (plan.profile.indexer_keys.width > 0 || host_of(z.machine) > 0);
    plan.workspace_bytes = z.step.host_bytes;
    plan.spilled_row_bytes = plan.placement.spills ? z.step.moved_bytes / s.step_rows : 0;
    plan.logit_bytes = takes_passes ? most_output_rows(s) * padded_stride(network.vocab) * kFloatBytes : 0;
    plan.draft_mass_bytes = network.head.max_drafts > 0 && s.drafts > 0
                                ? s.sequences * s.drafts * network.vocab * kFloatBytes
                                : 0;
    plan.state = {.ram = host_state_bytes(z.model.state, plan, s.context)};
    plan.workspace = {.ram = program_bytes(z.model) + z.step.op_bytes + s.front_end_bytes +
                             s.context * s.front_end_token_bytes + capacity.host_bytes +
                             plan.workspace_bytes + plan.logit_bytes + plan.draft_mass_bytes};
    plan.ngram_tables = {.ram = row_cache_bytes(plan.profile.ngram_tables, cached_ngram_tokens(s)),
                         .disk = z.model.ngram_bytes};
    size_indexer(z, plan);
    plan.overflow_bytes = plan.shared_bytes = 0;
    for (int i = 0; i < std::ssize(plan.gpus); i++)
        if (plan.placement.gpus[i].is_used) TRY(size_gpu(z, plan, i));
    plan.state.ram += plan.overflow_bytes;
    z.spare_ram_bytes = size_weights(z, plan);
    return {};
}

// A GPU that shares the RAM is first offered all of it, and then gives back what the host lacks.
Status size_plan(Sizer& z, Plan& plan) {
    constexpr int kRounds = 4;
    TRY(measure_gpus(z, plan));
    TRY(size_memory(z, plan));
    for (int round = 0; round < kRounds && z.spare_ram_bytes < 0 && plan.shared_bytes > 0; round++) {
        for (size_t i = 0; i < plan.gpus.size(); i++)
            if (z.machine.devices[i].shares_ram)
                z.usable_bytes[i] = std::max<int64_t>(0, plan.gpus[i].all_bytes + z.spare_ram_bytes);
        for (GpuMemory& memory : plan.gpus) memory = {.is_unusable = memory.is_unusable};
        TRY(size_memory(z, plan));
    }
    return {};
}

}  // namespace spillway
