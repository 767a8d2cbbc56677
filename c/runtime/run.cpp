// A pass, stage by stage, on the engine's thread. A GPU's stage is only queued, so the thread waits for a GPU
// only where it needs values from it: at a mailbox, at a call of the expert service, and where the next
// device takes over.
#include "experts/replay.h"
#include "runtime/runtime.h"

namespace spillway {

struct Running {
    Runtime& r;
    BoundPass& pass;
    std::span<const Batch> batches;
    const PassMonitor& monitor;
};

static const LayerTable& table_of(const Runtime& r, int gpu) { return *r.gpus[gpu].device->table->layers; }
static void* self_of(const Runtime& r, int gpu) { return r.gpus[gpu].device->self(); }

// ---- Bound passes are kept for short shapes, up to a bound on their ops and on what was compiled of them.

static int64_t memory_weight(const BoundPass& pass) {
    constexpr int64_t kOpsPerCompiledOp = 4;
    int64_t kept_ops = 0;
    for (const Stage& stage : pass.plan.stages) kept_ops += std::ssize(stage.ops);
    return kept_ops + (pass.plan.ops - kept_ops) / kOpsPerCompiledOp;
}

static void drop_old_passes(Runtime& r) {
    constexpr int64_t kMostOps = 32768;
    constexpr size_t kLeastPasses = 4;
    int64_t weight = 0;
    for (const auto& [shape, pass] : r.short_passes) weight += memory_weight(pass);
    while (weight > kMostOps && r.short_passes.size() > kLeastPasses) {
        const auto oldest = std::ranges::min_element(r.short_passes, {},
                                                     [](const auto& entry) { return entry.second.last_run; });
        weight -= memory_weight(oldest->second);
        r.short_passes.erase(oldest);
    }
}

static Status find_pass(Runtime& r, const PassShape& shape, BoundPass** pass) {
    r.last_pass = nullptr;
    r.long_pass = {};
    *pass = &r.long_pass;
    if (!shape.is_short) return bind_pass(r, shape, *pass);
    if (!r.short_passes.contains(shape)) {
        drop_old_passes(r);
        BoundPass bound;
        TRY(bind_pass(r, shape, &bound));
        r.short_passes.emplace(shape, std::move(bound));
    }
    *pass = &r.short_passes.at(shape);
    return {};
}

// ---- Before the stages

static void begin_on_gpu(const Running& run, int index) {
    Runtime& r = run.r;
    GpuRuntime& gpu = r.gpus[index];
    size_t spans = 0, pages = 0;
    for (const Batch& batch : run.batches) {
        spans += batch.spans.size();
        for (const Span& span : batch.spans) pages += ceil_div(span.position + span.rows, kPageRows);
    }
    gpu.batches.assign(run.batches.begin(), run.batches.end());
    gpu.spans.clear();
    gpu.spans.reserve(spans);
    gpu.pages.clear();
    gpu.pages.reserve(pages);
    for (Batch& batch : gpu.batches) {
        for (const Span& span : batch.spans)
            gpu.spans.push_back(span_on_gpu(*r.pages, r.pages->gpus[gpu.state], span, gpu.pages));
        batch.spans = std::span(gpu.spans).last(batch.spans.size());
        batch.indexer.scores = run.pass.gpus[index].scores;
    }
    table_of(r, index).begin(self_of(r, index), gpu.batches, run.pass.gpus[index].pass);
}

static Status take_memory(const Running& run) {
    Runtime& r = run.r;
    r.experts.host_memory = run.pass.host.calls;
    for (int i = 0; i < std::ssize(r.gpus); i++) {
        if (!r.gpus[i].device) continue;
        const Workspace& w = run.pass.gpus[i];
        const Bytes after = memory_at(r.gpus[i].elastic, w.bytes);
        const int64_t ahead_bytes =
            r.experts.streamer || r.experts.gpus[i].pinned.empty()
                ? 0
                : std::min({run.pass.plan.gpus[i].ahead, free_of_state(r, i) - w.bytes, std::ssize(after)});
        CallMemory& calls = r.experts.gpus[i].memory = w.calls;
        calls.ahead = after.first(ahead_bytes);
        const Status held = hold_workspace(r, i, w.bytes + ahead_bytes);
        if (r.gpus[i].state < 0) continue;  // it has no layers, so the expert service handles its failures
        TRY(held);
        TRY(r.pages->gpus[r.gpus[i].state].failure);
        begin_on_gpu(run, i);
    }
    return {};
}

// If a table chooses the first layer's experts, the drives can start on them before the pass does.
static Status prefetch_by_table(const Running& run) {
    Runtime& r = run.r;
    const std::vector<Router>& routers = r.plan->profile.routers;
    if (!run.pass.shape.guesses || routers.empty() || !routers[0].table) return {};
    const int64_t top_k = routers[0].routing.top_k;
    r.ids.clear();
    for (size_t i = 0; i < run.batches.size(); i++)
        for (const int32_t token : run.batches[i].tokens)
            for (int64_t rank = 0; rank < top_k && !run.pass.shape.batches[i].follows; rank++)
                r.ids.push_back(int32_t(table_entry(routers[0].table, token * top_k + rank)));
    return prefetch_first_layer(r.experts, r.ids.data(), std::ssize(r.ids) / top_k, run.pass.shape.is_short);
}

// ---- Calls of the expert service

// Both have the same stride.
static void copy_rows(const Runtime& r, int device, const Tensor& to, const Tensor& from) {
    const Device& cpu = r.machine->devices.back();
    const Op op = ScaleOp{to, from, 1, false};
    if (device == kOnHost) return cpu.table->run(cpu.self(), {&op, 1}, {});
    table_of(r, device).copy(self_of(r, device), bytes_of(to).data(), bytes_of(from).data(),
                             std::ssize(bytes_of(from)));
}

// The rows of `like`, in a tensor that joins all the parts.
static Tensor joined_rows(Bytes memory, int64_t first_row, const Tensor& like) {
    return {reinterpret_cast<float*>(memory.data()) + first_row * like.stride, like.rows, like.cols,
            like.stride};
}

static const CallMemory& call_memory(const Running& run, int device) {
    return (device == kOnHost ? run.pass.host : run.pass.gpus[device]).calls;
}

static Status collect_choice(Runtime& r, int device, const DispatchOp& op, int64_t first_row) {
    const ExpertsOp& call = op.call;
    const int64_t first = first_row * call.top_k, pairs = call.x.rows * call.top_k, bytes = pairs * 4;
    const std::array<Transfer, 3> lists = {
        Transfer{bytes_of(&r.ids[first], pairs).data(), bytes_of(call.ids, pairs).data(), bytes},
        {bytes_of(&r.weights[first], pairs).data(), bytes_of(call.weights, pairs).data(), bytes},
        {bytes_of(&r.next_ids[first], pairs).data(), bytes_of(op.next_ids, 0).data(),
         op.next_ids ? bytes : 0}};
    if (device != kOnHost) return table_of(r, device).fetch(self_of(r, device), lists);
    for (const Transfer& list : lists) std::copy_n(list.device, list.bytes, list.host);
    return {};
}

// Collects one part's rows and choices. The service's call begins when the last part has been collected, but
// other ranks may start on the earlier ones.
static Status dispatch(const Running& run, int device, int64_t batch, const DispatchOp& op) {
    Runtime& r = run.r;
    const PassShape& shape = run.pass.shape;
    const ExpertsOp& part = op.call;
    const CallMemory& memory = call_memory(run, device);
    const int64_t first_row = rows_before(shape, batch, part.layer),
                  rows = rows_before(shape, kAllBatches, part.layer);
    Tensor x = part.x, y = part.y;
    if (has_parts(shape)) {
        copy_rows(r, device, joined_rows(memory.x, first_row, x), x);
        x.rows = y.rows = rows;
        x = joined_rows(memory.x, 0, x);
        y = joined_rows(memory.y, 0, y);
    }
    if (first_row == 0) {
        for (std::vector<int32_t>* ids : {&r.ids, &r.next_ids}) ids->resize(rows * part.top_k);
        r.weights.resize(rows * part.top_k);
        r.span_rows.assign(rows, 1);
    }
    TRY(collect_choice(r, device, op, first_row));
    std::ranges::copy(run.batches[batch].span_rows, r.span_rows.begin() + first_row);
    const ExpertCall call = {y,
                             x,
                             part.experts,
                             part.activation,
                             part.top_k,
                             r.ids.data(),
                             r.weights.data(),
                             shape.is_short,
                             op.next_ids ? r.next_ids.data() : nullptr,
                             device,
                             r.span_rows};
    if (first_row + part.x.rows < rows) {
        begin_early(r.experts, call, first_row + part.x.rows);
        return {};
    }
    return std::ranges::count(r.ids, -1) > 0 ? damaged_router(part.layer) : begin_call(r.experts, call);
}

// The first part finishes the service's call, and each part then takes its rows of the result.
static Status combine(const Running& run, int device, int64_t batch, const CombineOp& op) {
    const int64_t first_row = rows_before(run.pass.shape, batch, op.call.layer);
    if (first_row == 0) TRY(finish_call(run.r.experts));
    if (has_parts(run.pass.shape))
        copy_rows(run.r, device, op.call.y, joined_rows(call_memory(run, device).y, first_row, op.call.y));
    return {};
}

static Status run_call(const Running& run, int device, const Segment& segment) {
    const Op& op = segment.ops[0];
    if (const auto* start = std::get_if<DispatchOp>(&op)) return dispatch(run, device, segment.batch, *start);
    if (const auto* end = std::get_if<CombineOp>(&op)) return combine(run, device, segment.batch, *end);
    const auto& mlp = std::get<ExpertsOp>(op);
    return run_mlp(run.r.experts,
                   {mlp.y, mlp.x, mlp.experts, mlp.activation, 1, nullptr, nullptr, run.pass.shape.is_short,
                    nullptr, kOnHost, run.batches[segment.batch].span_rows});
}

// ---- Mailboxes

// For benchmarks: writes replayed choices into the mailboxes. The second group's lists directly follow the
// first's, so one copy fills both.
static void replay_choices(Runtime& r, std::span<const Post> posts, int64_t rows) {
    int32_t* guesses = nullptr;  // of the layer before
    for (const Post& post : posts) {
        if (!post.is_first) continue;
        const ExpertsOp& call = post.op.call;
        Replay& replay = *r.experts.replay;
        const int64_t group = r.experts.group_of.at(call.experts.data()), experts = std::ssize(call.experts);
        if (guesses)
            std::copy_n(replay_guess(replay, group, experts, call.top_k, rows), rows * call.top_k, guesses);
        std::copy_n(replay_choice(replay, group, experts, call.top_k, rows), rows * call.top_k,
                    post.op.mailbox.ids);
        guesses = post.op.next_ids ? post.op.mailbox.next_ids : nullptr;
    }
}

// After a failure the GPU is still answered, so that it comes to its end.
static Status serve_posts(Runtime& r, int device, std::span<const Post> posts) {
    Status status;
    for (size_t i = 0; i < posts.size() && status.ok(); i++) {
        const bool other_group_follows = i + 1 < posts.size() && posts[i + 1].is_first != posts[i].is_first;
        status = table_of(r, device).await_post(self_of(r, device), *posts[i].op.mailbox.posted);
        if (status.ok()) status = serve_mailbox(r.experts, posts[i], other_group_follows);
    }
    if (status.ok()) return {};
    r.experts.gpus[device].unanswered = nullptr;
    for (const Post& post : posts) answer(*r.gpus[device].device, post.op.mailbox.answered);
    return status;
}

// ---- Stages

// A stage becomes a graph on its second run, since a shape may never come again. A stage with mailboxes does
// so on its first: loading a kernel waits for those that are running, so launching one by one would deadlock
// behind a kernel that waits for the host.
static Status run_short_stage(const Running& run, Stage& stage, BoundStage& bound) {
    Runtime& r = run.r;
    for (const Post& post : bound.posts) {
        *post.op.mailbox.posted = 0;
        *post.op.mailbox.answered = 0;
    }
    if (run.pass.shape.replays) replay_choices(r, bound.posts, rows_before(run.pass.shape));
    if (r.experts.streamer && !bound.posts.empty()) TRY(await_readers(r.experts));
    const bool compiles = run.pass.runs > 0 || !bound.posts.empty();
    table_of(r, stage.device)
        .run(self_of(r, stage.device), bound.segments, compiles ? &bound.launches : nullptr);
    if (bound.launches) {
        bound.segments.clear();
        stage.ops = std::vector<Op>();
    }
    return serve_posts(r, stage.device, bound.posts);
}

static Status run_stage(const Running& run, Stage& stage, BoundStage& bound) {
    Runtime& r = run.r;
    const int device = stage.device;
    for (const Transfer& transfer : bound.sends) table_of(r, device).send(self_of(r, device), transfer);
    const bool is_one_launch = device != kOnHost && !stage.is_call && run.pass.shape.is_short;
    if (is_one_launch) TRY(run_short_stage(run, stage, bound));
    for (size_t i = 0; i < bound.segments.size() && !is_one_launch; i++) {
        const Segment& segment = bound.segments[i];
        if (run.monitor.on_progress)
            TRY(run.monitor.on_progress(run.monitor.context, stage.stretches[i].progress));
        if (stage.is_call)
            TRY(run_call(run, device, segment));
        else if (device == kOnHost)
            TRY(run_on_host(r, segment.ops, run.batches[segment.batch]));
        else
            table_of(r, device).run(self_of(r, device), {&segment, 1}, nullptr);
    }
    return bound.fetches.empty() ? Status{} : table_of(r, device).fetch(self_of(r, device), bound.fetches);
}

static Status run_stages(const Running& run) {
    Runtime& r = run.r;
    TRY(take_memory(run));
    TRY(prefetch_by_table(run));
    TRY(begin_pass(r.experts, run.pass.shape.is_short));
    for (size_t i = 0; i < run.pass.stages.size(); i++)
        TRY(run_stage(run, run.pass.plan.stages[i], run.pass.stages[i]));
    for (size_t i = 0; i < r.gpus.size(); i++) {
        if (!r.gpus[i].device) continue;
        r.experts.gpus[i].pairs += run.pass.plan.resident_pairs[i];
        r.experts.counts.pairs[int(r.gpus[i].device->backend)] += run.pass.plan.resident_pairs[i];
    }
    return {};
}

Status run_pass(Runtime& r, const PassShape& shape, std::span<const Batch> batches,
                const PassMonitor& monitor) {
    BoundPass* pass;
    TRY(find_pass(r, shape, &pass));
    r.last_pass = pass;
    r.passes++;
    pass->last_run = r.passes;
    Status status = run_stages({r, *pass, batches, monitor});
    pass->runs++;
    if (status.ok()) return {};
    // What was queued must end before its memory is used again.
    Status lost;
    find_lost_gpu(r, &lost);
    abandon_call(r.experts);
    return status;
}

Tensor result_on_host(const Runtime& r, const Tensor& reference) {
    if (!reference.data) return reference;
    const BoundPass& pass = *r.last_pass;
    uint8_t* address = pass.host.base + pass.plan.result_offsets[buffer_of(reference.data)] +
                       offset_in_buffer(reference.data);
    return {reinterpret_cast<float*>(address), reference.rows, reference.cols, reference.stride};
}

Status fetch_results(Runtime& r, std::initializer_list<Bytes> results) {
    const int device = r.plan->placement.device_of_layer.back();
    if (device == kOnHost) return {};
    const Transfer& all = r.last_pass->gpus[device].pass.results;
    std::vector<Transfer> transfers;
    for (const Bytes bytes : results)
        if (!bytes.empty())
            transfers.push_back({bytes.data(), all.device + (bytes.data() - all.host), std::ssize(bytes)});
    return table_of(r, device).fetch(self_of(r, device), transfers);
}

}  // namespace spillway
