// A call, from its assignments to its sum. Devices work at once, in rounds if experts must come from a drive.
// A GPU that does not have the layer gives a sum that counts only when its last job has succeeded, so
// whatever it fails at is computed again elsewhere.
#include "base/os.h"
#include "experts/calls.h"
#include "experts/replay.h"
#include "experts/streamer.h"

namespace spillway {

int64_t next_routed_group(const ExpertService& s, int64_t group) {
    const auto next =
        std::ranges::find_if(s.groups.begin() + (group + 1), s.groups.end(), &ExpertGroup::is_routed);
    const bool is_in_pass =
        next != s.groups.end() && next->is_drafting == (group >= 0 && s.groups[group].is_drafting);
    return is_in_pass ? next - s.groups.begin() : -1;
}

static Tensor rows_in(Bytes memory, int64_t rows, int64_t cols) {
    const Tensor t = {reinterpret_cast<float*>(memory.data()), rows, cols, padded_stride(cols)};
    assert(bytes_of(t).size() <= memory.size());
    return t;
}

static Tensor rows_from(const Tensor& t, int64_t first) {
    return {row_of(t, first), t.rows - first, t.cols, t.stride};
}

// ---- Rounds

void number_rows(OpenCall& c, std::span<const int32_t> pairs, int64_t& next_row) {
    for (const int32_t pair : pairs)
        if (c.row_of[pair] < 0) c.row_of[pair] = int32_t(next_row++);
}

// A task's outputs must lie together. Those that a lost rank has begun may not, so each run is a task.
static void add_cpu_tasks(OpenCall& c, const ExpertTask& task) {
    for (int32_t i = task.first; i < task.first + task.count; i++) {
        if (i == task.first || c.row_of[c.pairs[i]] != c.row_of[c.pairs[i - 1]] + 1)
            c.cpu_tasks.push_back({task.expert, i, 0});
        c.cpu_tasks.back().count++;
    }
}

static ExpertJob job_of(const ExpertService& s, const OpenCall& c, std::span<const ExpertTask> tasks) {
    const ExpertCall& call = c.call;
    return {c.host_x, call.top_k,      call.weights, c.pairs.data(),
            tasks,    call.activation, s.exact,      call.short_spans};
}

static bool can_start(const Assignment& a) { return a.is_ready && !a.is_done; }

static int64_t upload_bytes(std::span<const ExpertTask> tasks) {
    int64_t bytes = 0;
    for (const ExpertTask& task : tasks) bytes += task.slot && !task.upload ? 0 : expert_bytes(*task.expert);
    return bytes;
}

static Status start_owner(ExpertService& s, OpenCall& c, int64_t first_row) {
    const ExpertCall& call = c.call;
    ExpertGpu& gpu = s.gpus[call.device];
    ExpertJob job = job_of(s, c, gpu.summed);
    job.x = call.x;
    job.y = call.y;
    job.is_on_device = true;
    job.workspace = gpu.memory.job;
    job.continues = gpu.has_sum;
    gpu.has_open_jobs = true;
    gpu.has_sum |= !gpu.summed.empty();
    if (!gpu.summed.empty()) TRY(gpu.device->table->submit(gpu.device->self(), job));
    job.tasks = gpu.separate;
    job.outputs = rows_from(rows_in(gpu.memory.outputs, c.gpu_rows, call.x.cols), first_row);
    job.arithmetic = s.groups[c.group].arithmetic;
    return gpu.separate.empty() ? Status{} : gpu.device->table->submit(gpu.device->self(), job);
}

// After a helper GPU has failed, gives all its work in this call to the layer's own device, and empties the
// slots that it was filling.
static void fall_back(ExpertService& s, OpenCall& c, int index, const Status& why) {
    ExpertGpu& gpu = s.gpus[index];
    for (Assignment& a : c.assignments) {
        if (a.device != index) continue;
        s.counts.fallbacks += a.task.count;
        if (a.task.upload) vacate(gpu.cache.layers[c.group], a.id);
        a = {{&c.call.experts[a.id], a.task.first, a.task.count},
             a.id,
             c.call.device,
             c.call.device != kOnHost};
    }
    gpu.summed.clear();
    gpu.has_sum = false;
    gpu.failures += !gpu.holds_layers;
    if (gpu.failures == kMaxFailures)
        notice(s.monitor,
               strf("no longer using %s: %s", backend_name(gpu.device->backend), why.message.c_str()));
}

static Status start_helper(const ExpertService& s, const OpenCall& c, int index) {
    const ExpertGpu& gpu = s.gpus[index];
    ExpertJob job = job_of(s, c, gpu.summed);
    job.workspace = gpu.memory.job;
    job.continues = gpu.has_sum;
    job.is_last = std::ranges::none_of(c.assignments,
                                       [&](const Assignment& a) { return !a.is_done && a.device == index; });
    return gpu.device->table->submit(gpu.device->self(), job);
}

// Returns the seconds that it took. A job's outputs lie together, so a task that a lost rank has left with
// rows among the others' is a job of its own.
static double run_on_cpu(const ExpertService& s, const OpenCall& c) {
    const double start_seconds = now_seconds();
    const auto first_row = [&](const ExpertTask& task) { return c.row_of[c.pairs[task.first]]; };
    for (std::span<const ExpertTask> left = c.cpu_tasks; !left.empty();) {
        size_t count = 1;
        while (count < left.size() &&
               first_row(left[count]) == first_row(left[count - 1]) + left[count - 1].count)
            count++;
        ExpertJob job = job_of(s, c, left.first(count));
        job.outputs = rows_from(c.outputs, first_row(left[0]));
        job.span_rows = c.call.span_rows;
        job.layer_experts = std::ssize(c.call.experts);
        std::ignore = s.cpu->table->submit(s.cpu->self(), job);  // it cannot fail
        left = left.subspan(count);
    }
    return now_seconds() - start_seconds;
}

static void hand_out_ready(ExpertService& s, OpenCall& c) {
    c.cpu_tasks.clear();
    for (ExpertGpu& gpu : s.gpus) {
        gpu.summed.clear();
        gpu.separate.clear();
    }
    constexpr double kSliceSeconds = 5e-3;  // in which a fast link fills the system's buffers
    int64_t rows = 0;
    double seconds = 0;
    for (Assignment& a : c.assignments) {
        if (!can_start(a)) continue;
        if (c.slice_rows > 0 && a.device == kOnHost) {
            rows += a.task.count;
            if (rows > c.slice_rows || seconds > kSliceSeconds) continue;
            if (!c.call.short_spans) seconds += expected_cpu_seconds(s, a.task);
        }
        a.is_done = true;
        if (!a.is_summed)
            number_rows(c, std::span(&c.pairs[a.task.first], a.task.count),
                        a.device == kOnHost ? c.cpu_rows : c.gpu_rows);
        if (a.device == kOnHost)
            add_cpu_tasks(c, a.task);
        else
            (a.is_summed ? s.gpus[a.device].summed : s.gpus[a.device].separate).push_back(a.task);
    }
    for (const ExpertGpu& gpu : s.gpus) {
        const int64_t bytes = upload_bytes(gpu.summed) + upload_bytes(gpu.separate);
        s.counts.uploaded_bytes += bytes;
        if (is_decoding(c)) s.counts.traffic.uploaded += bytes;
    }
}

// A GPU that reads the experts where they lie needs no threads for them.
static bool feeds_itself(const ExpertGpu& gpu) {
    const auto is_direct = [&](const ExpertTask& task) {
        return (task.slot && !task.upload) || is_pinned(gpu, *task.expert);
    };
    return std::ranges::all_of(gpu.summed, is_direct) && std::ranges::all_of(gpu.separate, is_direct);
}

static void note_cpu_time(ExpertService& s, const OpenCall& c, double seconds) {
    if (c.cpu_tasks.empty() || !c.call.ids) return;
    if (!c.call.short_spans) return learn_cpu_cost(s, c.cpu_tasks, seconds);
    const int64_t bytes = std::ssize(c.cpu_tasks) * expert_bytes(c.call.experts[0]);
    learn(s.cpu_seconds_per_byte, seconds / double(bytes), 0.1);
    s.counts.traffic.on_cpu += bytes;
    s.counts.traffic.cpu_seconds += seconds;
}

// Measures the bus in a long call that it shares with the CPU. Waiting for it is free, since the host has
// nothing to do before both have ended.
static Status time_bus(ExpertService& s, const OpenCall& c, int64_t bytes, double start_seconds) {
    ExpertGpu& gpu = s.gpus[c.call.device];
    if (c.call.short_spans || s.streamer || c.cpu_tasks.empty() || bytes == 0 || gpu.bus_rate == 0 ||
        gpu.pinned.empty())
        return {};
    const double cpu_end_seconds = now_seconds();
    TRY(gpu.device->table->layers->fetch(gpu.device->self(), {}));  // which does not wait for upload_ahead
    const double end_seconds = now_seconds();
    learn_bus_rate(gpu, bytes, end_seconds - start_seconds, end_seconds - cpu_end_seconds);
    return {};
}

// If the owner needs no threads for its uploads, one thread queues its jobs while the others compute.
static Status run_round(ExpertService& s, OpenCall& c) {
    const int owner = c.call.device;
    const int64_t first_gpu_row = c.gpu_rows;
    const double start_seconds = now_seconds();
    hand_out_ready(s, c);
    const bool is_last = !has_work_left(c);
    const int64_t next = next_routed_group(s, c.group);
    Status on_owner;
    const auto queue_on_owner = [&] {
        on_owner = start_owner(s, c, first_gpu_row);
        if (is_last && !c.call.short_spans && next >= 0 && s.groups[next].owner == owner)
            upload_ahead(s, next);
    };
    std::vector<Status> on_helpers(s.gpus.size());
    double cpu_seconds = 0;
    const auto run_others = [&] {
        for (int i = 0; i < std::ssize(s.gpus); i++)
            if (i != owner && !s.gpus[i].summed.empty()) on_helpers[i] = start_helper(s, c, i);
        cpu_seconds = run_on_cpu(s, c);
    };
    if (owner != kOnHost && feeds_itself(s.gpus[owner])) {
        side_by_side(*s.pool, queue_on_owner, run_others);
    } else {
        if (owner != kOnHost) queue_on_owner();
        run_others();
    }
    note_cpu_time(s, c, cpu_seconds);
    for (int i = 0; i < std::ssize(s.gpus); i++) {
        ExpertGpu& gpu = s.gpus[i];
        if (i == owner || gpu.summed.empty()) continue;
        if (on_helpers[i].ok()) on_helpers[i] = gpu.device->table->wait(gpu.device->self(), &gpu.sum);
        gpu.has_sum = true;
        if (on_helpers[i].ok())
            gpu.failures = 0;
        else
            fall_back(s, c, i, on_helpers[i]);
    }
    if (owner == kOnHost || !on_owner.ok()) return on_owner;
    const ExpertGpu& gpu = s.gpus[owner];
    return time_bus(s, c, upload_bytes(gpu.summed) + upload_bytes(gpu.separate), start_seconds);
}

// A dense or shared MLP belongs to the trunk, unless the plan gave it to a GPU.
static Status lease_mlp(Streamer& streamer, OpenCall& c) {
    ReadRequest request = read_request(c.call.experts[0]);
    TRY(trunk_lease(streamer.trunk, request));
    c.leased = expert_of(request);
    c.assignments[0].task.expert = &c.leased;
    return {};
}

Status run_next_round(ExpertService& s, OpenCall& c) {
    if (s.streamer && c.call.ids) {
        if (std::ranges::none_of(c.assignments, can_start)) {
            TRY(await_readers(s));
            TRY(gather_ready(s, c));
        }
        if (!c.call.short_spans && is_cancelled(s.monitor)) return cancelled();
    } else {
        for (Assignment& a : c.assignments) a.is_ready = true;
        if (s.streamer && needs_ram(c.assignments[0])) TRY(lease_mlp(*s.streamer, c));
    }
    return run_round(s, c);
}

// A call in which a GPU has work is not sliced, since a round may end by waiting for that.
Status run_rounds(ExpertService& s, OpenCall& c) {
    const auto is_on_host = [](const Assignment& a) { return a.device == kOnHost; };
    const bool is_shared = c.call.ids && expects_replies(s);
    if (is_shared && std::ranges::all_of(c.assignments, is_on_host)) c.slice_rows = INT64_MAX;
    for (ExpertGpu& gpu : s.gpus) gpu.has_sum = false;
    while (has_work_left(c) || (is_shared && expects_replies(s))) {
        const bool is_idle = !has_work_left(c);
        if (!is_idle) TRY(run_next_round(s, c));
        if (is_shared) poll_ranks(s, c, is_idle);
    }
    return {};
}

// ---- Sums. Order: the owner's own sum, the separate rows in the router's order, the other GPUs' sums.

static Tensor sum_of(const ExpertGpu& gpu, const Tensor& y) {
    return {const_cast<float*>(gpu.sum), y.rows, y.cols, y.cols};
}

static void sum_on_host(const ExpertService& s, const OpenCall& c) {
    const ExpertCall& call = c.call;
    const auto run = [&](const Op& op) { s.cpu->table->run(s.cpu->self(), {&op, 1}, {}); };
    bool has_sum = c.cpu_rows > 0;
    if (has_sum && call.ids)
        run(SumPairsOp{call.y, c.outputs, c.row_of.data(), call.weights, call.top_k, false});
    for (const ExpertGpu& gpu : s.gpus)
        if (gpu.has_sum) run(ScaleOp{call.y, sum_of(gpu, call.y), 1, std::exchange(has_sum, true)});
}

static void sum_on_owner(const ExpertService& s, const OpenCall& c) {
    const ExpertCall& call = c.call;
    const ExpertGpu& owner = s.gpus[call.device];
    const LayerTable& table = *owner.device->table->layers;
    const auto send = [&](Bytes from, uint8_t* to) {
        table.send(owner.device->self(), {from.data(), to, std::ssize(from)});
    };
    const auto run = [&](const Op& op) {
        const Segment segment = {{&op, 1}, 0};
        table.run(owner.device->self(), {&segment, 1}, nullptr);
    };
    bool has_sum = owner.has_sum;
    if (c.gpu_rows > 0) {
        const int64_t pairs = std::ssize(c.row_of);
        auto* row_of = reinterpret_cast<int32_t*>(owner.memory.tables.data());
        auto* weights = reinterpret_cast<float*>(row_of + pairs);
        const Tensor outputs = rows_in(owner.memory.outputs, c.gpu_rows, call.y.cols);
        send(bytes_of(c.row_of.data(), pairs), bytes_of(row_of, pairs).data());
        send(bytes_of(call.weights, pairs), bytes_of(weights, pairs).data());
        send(bytes_of(c.outputs.data, c.cpu_rows * c.outputs.stride), owner.memory.outputs.data());
        run(SumPairsOp{call.y, outputs, row_of, weights, call.top_k, std::exchange(has_sum, true)});
    }
    for (const ExpertGpu& gpu : s.gpus) {
        if (&gpu == &owner || !gpu.has_sum) continue;
        Tensor partial = sum_of(gpu, call.y);
        send(bytes_of(partial), owner.memory.partial.data());
        partial.data = reinterpret_cast<float*>(owner.memory.partial.data());
        run(ScaleOp{call.y, partial, 1, std::exchange(has_sum, true)});
    }
}

// ---- Calls

void count_pairs(ExpertService& s, const OpenCall& c, int64_t fallbacks_before) {
    int64_t on_cpu = 0;
    for (const Assignment& a : c.assignments) {
        if (a.device == kOnHost) {
            on_cpu += a.rank == kLocal ? a.task.count : 0;
            continue;
        }
        s.gpus[a.device].pairs += a.task.count;
        s.counts.pairs[int(s.gpus[a.device].device->backend)] += a.task.count;
    }
    s.counts.pairs[int(Backend::cpu)] += on_cpu;
    const bool has_dropped =
        std::ranges::any_of(s.gpus, [](const ExpertGpu& gpu) { return gpu.failures >= kMaxFailures; });
    if (s.short_handed || has_dropped || s.groups[c.group].is_declined)
        s.counts.fallbacks = std::max(s.counts.fallbacks, fallbacks_before + on_cpu);
}

void open_call(ExpertService& s, OpenCall& c, const ExpertCall& call) {
    c.call = call;
    c.group = s.group_of.at(call.experts.data());
    c.row_of.assign(call.x.rows * call.top_k, -1);
    c.cpu_rows = c.gpu_rows = c.slice_rows = c.ready_rows = 0;
    c.offered_rows.assign(s.remote.size(), 0);
    c.rank_of = s.layers[c.group].rank_of;
    c.rank_of.resize(call.experts.size(), kLocal);
    c.host_x = call.x;
    if (s.groups[c.group].has_same_bits) c.call.span_rows = {};  // a GPU cannot follow the CPU's GEMM
}

static void open_routed_call(ExpertService& s, const ExpertCall& given) {
    OpenCall& c = s.routed;
    open_call(s, c, given);
    if (!s.replay) return;
    ExpertCall& call = c.call;
    const int64_t next = next_routed_group(s, c.group);
    call.ids = replay_choice(*s.replay, c.group, std::ssize(call.experts), call.top_k, call.x.rows);
    if (call.next_ids && next >= 0)
        call.next_ids =
            replay_guess(*s.replay, next, std::ssize(s.groups[next].experts), call.top_k, call.x.rows);
}

static Status measure_bus(ExpertGpu& gpu) {
    if (gpu.peak_bus_rate > 0) return {};
    TRY(gpu.device->table->layers->bus_rate(gpu.device->self(), &gpu.peak_bus_rate));
    gpu.bus_rate = gpu.peak_bus_rate;
    return {};
}

void begin_early(ExpertService& s, const ExpertCall& call, int64_t ready_rows) {
    OpenCall& c = s.routed;
    if (!s.pipelines_ranks) return;
    if (!std::exchange(c.is_early, true)) open_routed_call(s, call);
    c.outputs = rows_in(s.host_memory.outputs, std::ssize(c.row_of), call.x.cols);
    offer_rows(s, c, ready_rows);
}

void poll_early_call(ExpertService& s) {
    if (s.routed.is_early) poll_ranks(s, s.routed, false);
}

Status begin_call(ExpertService& s, const ExpertCall& call) {
    OpenCall& c = s.routed;
    if (!std::exchange(c.is_early, false)) open_routed_call(s, call);
    if (s.streamer) TRY(await_readers(s));
    group_pairs(s, c);
    assign_devices(s, c);
    for (const Assignment& a : c.assignments)
        if (is_decoding(c) && a.rank == kLocal)
            (needs_ram(a) ? s.counts.traffic.ram : s.counts.traffic.vram) += expert_bytes(*a.task.expert);
    if (call.device == kOnHost) offer_rows(s, c, call.x.rows);
    if (s.streamer) start_reads(s, c);
    return {};
}

// The host gets x only if another device than the owner has work.
static Status prepare_host(ExpertService& s, OpenCall& c) {
    const ExpertCall& call = c.call;
    const bool is_owned = call.device != kOnHost;
    int64_t cpu_pairs = 0;
    for (const Assignment& a : c.assignments) cpu_pairs += a.device == kOnHost ? a.task.count : 0;
    c.outputs = rows_in(s.host_memory.outputs, is_owned ? cpu_pairs : std::ssize(c.row_of), call.x.cols);
    if (!is_owned) return {};
    c.gpu_rows = cpu_pairs;
    if (std::ranges::all_of(c.assignments, [&](const Assignment& a) { return a.device == call.device; }))
        return {};
    c.host_x = rows_in(s.host_memory.x, call.x.rows, call.x.cols);
    assert(c.host_x.stride == call.x.stride);
    const Device& owner = *s.gpus[call.device].device;
    const Transfer x = {s.host_memory.x.data(), bytes_of(call.x).data(), std::ssize(bytes_of(call.x))};
    return owner.table->layers->fetch(owner.self(), {&x, 1});
}

Status finish_call(ExpertService& s) {
    OpenCall& c = s.routed;
    const int64_t fallbacks = s.counts.fallbacks;
    TRY(prepare_host(s, c));
    if (c.call.device != kOnHost) offer_rows(s, c, c.call.x.rows);
    TRY(run_rounds(s, c));
    c.call.device == kOnHost ? sum_on_host(s, c) : sum_on_owner(s, c);
    count_pairs(s, c, fallbacks);
    if (c.call.short_spans && c.call.device != kOnHost && s.groups[c.group].has_same_bits)
        admit_hot_experts(s, c);
    c.assignments.clear();
    return {};
}

void abandon_call(ExpertService& s) {
    drop_replies(s, s.routed);
    s.routed.is_early = false;
    for (OpenCall* c : {&s.routed, &s.mlp}) {
        for (const Assignment& a : c->assignments)
            if (a.task.upload) vacate(s.gpus[a.device].cache.layers[c->group], a.id);
        c->assignments.clear();
    }
}

// The CPU's outputs are the result.
Status run_mlp(ExpertService& s, const ExpertCall& call) {
    OpenCall& c = s.mlp;
    const int64_t fallbacks = s.counts.fallbacks;
    open_call(s, c, call);
    c.ones.assign(call.x.rows, 1);
    c.call.weights = c.ones.data();
    c.outputs = call.y;
    group_pairs(s, c);
    assign_devices(s, c);
    const bool reads_mapping = s.streamer && needs_ram(c.assignments[0]) &&
                               !is_in_trunk(s.streamer->trunk, read_request(call.experts[0]));
    TRY(run_rounds(s, c));
    sum_on_host(s, c);
    count_pairs(s, c, fallbacks);
    if (reads_mapping) checkpoint_unmap_pages(*s.streamer->checkpoint);
    c.assignments.clear();
    return {};
}

Status begin_pass(ExpertService& s, bool is_short) {
    for (ExpertGpu& gpu : s.gpus) gpu.ahead_group = -1;
    for (const ExpertGroup& group : s.groups)
        if (group.has_same_bits) TRY(measure_bus(s.gpus[group.owner]));
    const int64_t first = next_routed_group(s, -1);
    if (first >= 0 && !is_short) upload_ahead(s, first);
    return {};
}

}  // namespace spillway
