// From a pass's plan to ops with their devices' addresses.
#include "runtime/runtime.h"

namespace spillway {

// ---- Mailboxes

constexpr int64_t kGroups = 2, kFlagWords = kCacheLineBytes / sizeof(uint32_t);  // each flag has a cache line

static Mailboxes lay_out_mailboxes(const Plan& plan, int gpu, Arena& arena) {
    const int64_t rows = most_short_rows(plan.settings);
    Mailboxes m;
    int64_t x_floats = 0, output_floats = 0;
    for (const ExpertGroup& group : plan.placement.groups) {
        Mailboxes::Layer& layer = m.layers.emplace_back();
        if (group.owner != gpu || !has_mailbox(group)) continue;
        for (int32_t** list : {&layer.ids, &layer.next_ids, &layer.row_of})
            *list = take<int32_t>(arena, rows * group.top_k);
        layer.uploaded_slots = take<const uint8_t*>(arena, rows * group.top_k);
        layer.flags = take<uint32_t>(arena, 2 * kGroups * kFlagWords);
        x_floats = std::max(x_floats, rows * padded_stride(group.experts[0].gate.cols));
        output_floats = std::max(output_floats, x_floats * group.top_k);
    }
    m.x = take<float>(arena, x_floats);
    m.outputs = take<float>(arena, output_floats);
    return m;
}

Status open_mailboxes(Runtime& r, int index) {
    GpuRuntime& gpu = r.gpus[index];
    Arena measured, arena;
    lay_out_mailboxes(*r.plan, index, measured);
    if (measured.peak_bytes == 0) return {};
    TRY(gpu.device->table->layers->allocate_mapped(gpu.device->self(), measured.peak_bytes, &arena.base));
    gpu.mailboxes = lay_out_mailboxes(*r.plan, index, arena);
    return {};
}

static void bind_mailbox(const Runtime& r, const BoundPass& pass, int device, int64_t batch,
                         const ExpertsOp& call, Mailbox& mailbox) {
    const size_t group = r.plan->placement.group_of.at(call.experts.data());
    const Mailboxes& m = r.gpus[device].mailboxes;
    const Mailboxes::Layer& layer = m.layers[group];
    const int64_t first_row = rows_before(pass.shape, batch), first_pair = first_row * call.top_k;
    const int64_t cols = call.x.cols, stride = padded_stride(cols), pairs = call.x.rows * call.top_k;
    volatile uint32_t* flags = layer.flags + (first_row > 0 ? 2 * kFlagWords : 0);
    mailbox = {
        .slot_of = r.experts.gpus[device].cache.layers[group].published,
        .arithmetic = mailbox.arithmetic,
        .outputs = {reinterpret_cast<float*>(pass.gpus[device].calls.outputs.data()) + first_pair * stride,
                    pairs, cols, stride},
        .x = {m.x + first_row * stride, call.x.rows, cols, stride},
        .ids = layer.ids + first_pair,
        .next_ids = layer.next_ids + first_pair,
        .is_replayed = pass.shape.replays,
        .row_of = layer.row_of + first_pair,
        .posted = flags,
        .uploaded_slots = layer.uploaded_slots + first_pair,
        .host_outputs = {m.outputs + first_pair * stride, pairs, cols, stride},
        .answered = flags + kFlagWords};
}

// ---- Passes

static Workspace lay_out(uint8_t* base, const WorkspaceSizes& sizes, int64_t table_bytes,
                         int64_t score_bytes) {
    Arena arena = {base};
    const auto part = [&](int64_t bytes) {
        return Bytes(take_bytes(arena, round_up(bytes, kSlotAlignBytes)), size_t(bytes));
    };
    const Bytes buffers = part(sizes.arena);
    Workspace w = {buffers.data()};
    w.pass.scratch = part(sizes.scratch);
    w.calls = {part(sizes.x),      part(sizes.y),       part(sizes.outputs),
               part(sizes.tables), part(sizes.partial), part(sizes.job)};
    if (sizes.job_in_arena > 0) w.calls.job = buffers.last(sizes.job_in_arena);
    w.pass.tables = part(table_bytes);
    w.scores = reinterpret_cast<float*>(part(score_bytes).data());
    w.bytes = arena.used_bytes;
    return w;
}

static Status too_large(int64_t bytes, int64_t room_bytes) {
    return fail("this step needs %s of workspace, but the plan has %s; lower --step",
                human_bytes(bytes).c_str(), human_bytes(room_bytes).c_str());
}

static Status lay_out_workspaces(const Runtime& r, BoundPass& pass) {
    pass.host = lay_out(r.workspace.get(), pass.plan.host, 0, 0);
    if (pass.host.bytes > r.workspace.get_deleter().bytes)
        return too_large(pass.host.bytes, r.plan->workspace_bytes);
    for (size_t i = 0; i < r.gpus.size(); i++) {
        const GpuRuntime& gpu = r.gpus[i];
        const bool has_layers = gpu.state >= 0;
        Workspace& w = pass.gpus.emplace_back();
        if (!gpu.device) continue;
        w = lay_out(memory_at(gpu.elastic, 0).data(), pass.plan.gpus[i],
                    has_layers ? table_bytes(pass.shape, r.pages->context) : 0,
                    has_layers ? pass.shape.score_bytes : 0);
        w.pass.results = {pass.host.base, w.base, pass.plan.result_bytes};
    }
    return {};
}

static Status bind_stage(Runtime& r, BoundPass& pass, Stage& stage, BoundStage& bound) {
    uint8_t* const base = stage.device == kOnHost ? pass.host.base : pass.gpus[stage.device].base;
    for (const Stretch& stretch : stage.stretches) {
        const std::span<Op> ops = std::span(stage.ops).subspan(stretch.first_op, stretch.ops);
        bound.segments.push_back({ops, stretch.batch});
        for (Op& op : ops) {
            const Operands operands = operands_of(op);
            for (const Values& values : operands.values)
                set_address(values, base + uintptr_t(address_of(values)));
            if (stage.device == kOnHost || stage.is_call) continue;
            TRY(bind_weights(r, stage.device, operands));
            if (auto* combine = std::get_if<CombineOp>(&op))
                bind_mailbox(r, pass, stage.device, stretch.batch, combine->call, combine->mailbox);
            auto* dispatch = std::get_if<DispatchOp>(&op);
            if (!dispatch || !is_open(dispatch->mailbox)) continue;
            bind_mailbox(r, pass, stage.device, stretch.batch, dispatch->call, dispatch->mailbox);
            const int64_t first_row = rows_before(pass.shape, stretch.batch);
            bound.posts.push_back(
                {*dispatch, first_row == 0, first_row + dispatch->call.x.rows == rows_before(pass.shape)});
        }
    }
    for (const auto& [moves, transfers] :
         {std::pair(&stage.sends, &bound.sends), {&stage.fetches, &bound.fetches}})
        for (const Move& move : *moves)
            transfers->push_back({pass.host.base + move.host_offset, base + move.device_offset, move.bytes});
    return {};
}

Status bind_pass(Runtime& r, const PassShape& shape, BoundPass* pass) {
    const Plan& plan = *r.plan;
    *pass = {};
    pass->shape = shape;
    pass->plan =
        plan_pass({r.model->network, plan.profile, *r.machine, plan.placement, plan.settings.exact}, shape);
    TRY(lay_out_workspaces(r, *pass));
    for (size_t i = 0; i < r.gpus.size(); i++) {
        const int64_t room_bytes =
            std::min(r.gpus[i].elastic.bytes - plan.gpus[i].state_bytes, piece_at(r.gpus[i].elastic, 0).end);
        if (r.gpus[i].device && pass->gpus[i].bytes > room_bytes)
            return too_large(pass->gpus[i].bytes, room_bytes);
    }
    for (Stage& stage : pass->plan.stages) TRY(bind_stage(r, *pass, stage, pass->stages.emplace_back()));
    return {};
}

}  // namespace spillway
