#include "plan/pass.h"

#include "device/operands.h"

namespace spillway {

constexpr auto kFloatBytes = int64_t(sizeof(float));

int64_t total_bytes(const WorkspaceSizes& s) {
    int64_t total = 0;
    for (const int64_t bytes : {s.arena, s.scratch, s.x, s.y, s.outputs, s.tables, s.partial, s.job})
        total += round_up(bytes, kSlotAlignBytes);
    return total;
}

int64_t moved_bytes(const PassPlan& pass) {
    int64_t total = 0;
    for (const Stage& stage : pass.stages)
        for (const std::vector<Move>* moves : {&stage.sends, &stage.fetches})
            for (const Move& move : *moves) total += move.bytes;
    return total;
}

int64_t rows_before(const PassShape& shape, int64_t batch, int64_t layer) {
    int64_t rows = 0;
    for (const BatchShape& before :
         std::span(shape.batches).first(std::min(batch, std::ssize(shape.batches))))
        rows += before.follows || layer >= before.depth ? 0 : before.rows;
    return rows;
}

int device_of_op(const Placement& placement, const Op& op, int64_t layer) {
    if (std::holds_alternative<LookupOp>(op)) return kOnHost;
    const int device = device_of_layer(placement, layer);
    const bool lacks_table = device != kOnHost && !placement.gpus[device].holds_tables;
    return lacks_table && std::holds_alternative<EmbedOp>(op) ? kOnHost : device;
}

static bool has_jobs_on(const ExpertGroup& group, int gpu) {
    return std::ranges::count(group.caches, gpu) + std::ranges::count(group.takers, gpu) > 0;
}

JobLimits job_limits(const Placement& placement, int gpu, int64_t rows) {
    JobLimits limits = {.has_host_jobs = false, .is_frugal = placement.spills};
    for (const ExpertGroup& group : placement.groups) {
        if (!has_jobs_on(group, gpu)) continue;
        widen_limits(limits, group.experts, rows, group.top_k);
        limits.has_host_jobs |= group.owner != gpu || placement.spills;
    }
    for (const ExpertGroup& group : placement.groups)  // whatever the service lets pass through
        if (limits.pairs > 0 && group.experts.size() > 1)
            limits.slot_bytes = std::max(limits.slot_bytes, slot_bytes(group.experts[0]));
    return limits;
}

struct Cutter {
    const PassInputs& in;
    const PassShape& shape;
    const Recording& recording;
    PassPlan pass = {};
    std::vector<int64_t> times = {};  // as place_buffers wants them
    int64_t layer = -1;
};

static bool is_posted(const Cutter& c, const ExpertGroup& group) {
    return c.shape.is_short && has_mailbox(group);
}

static int call_device(const Cutter& c, const ExpertGroup& group) {
    return spills(c.in.placement, c.shape) ? kOnHost : group.owner;
}

// ---- The memory of calls

static void widen(int64_t& bytes, int64_t needed) { bytes = std::max(bytes, needed); }

static void size_call(Cutter& c, const ExpertGroup& group) {
    const int64_t rows = rows_before(c.shape), experts = std::ssize(group.experts),
                  pairs = rows * group.top_k;
    const int64_t row_bytes = padded_stride(group.experts[0].gate.cols) * kFloatBytes;
    if (is_posted(c, group)) {
        constexpr int64_t kPairsPerUpload = 3, kMostUploads = 12;
        WorkspaceSizes& own = c.pass.gpus[group.owner];
        widen(own.ahead, std::min(pairs / kPairsPerUpload, kMostUploads) * slot_bytes(group.experts[0]));
        return widen(own.outputs, pairs * row_bytes);
    }
    for (int gpu = 0; gpu < std::ssize(c.pass.gpus); gpu++) {
        const auto job_bytes = c.in.machine.devices[gpu].table->job_bytes;
        if (job_bytes && has_jobs_on(group, gpu) && c.pass.gpus[gpu].job == 0)
            c.pass.gpus[gpu].job = job_bytes(job_limits(c.in.placement, gpu, rows));
    }
    if (!group.is_routed) return;
    const int device = call_device(c, group);
    WorkspaceSizes &own = sizes_on(c.pass, device), &host = c.pass.host;
    if (has_parts(c.shape))
        for (int64_t* bytes : {&own.x, &own.y}) widen(*bytes, rows * row_bytes);
    if (device == kOnHost) return widen(host.outputs, pairs * row_bytes);

    const int64_t separate_pairs = c.shape.is_short ? pairs : std::min(pairs, experts * kFewRows);
    widen(host.x, rows * row_bytes);
    for (int64_t* bytes : {&own.outputs, &host.outputs}) widen(*bytes, separate_pairs * row_bytes);
    widen(own.tables, 2 * pairs * kFloatBytes);
    if (group.caches.size() > 1 || group.takers.size() > 1) widen(own.partial, rows * row_bytes);
    // Once nearly every expert is chosen, as many as cross the bus during the attention of these rows. The
    // bus also idles while the CPU's inputs and outputs are copied, so it is never less than a sixteenth.
    constexpr int64_t kRowsPerLayer = 16384, kLeastRowsPerExpert = 8;
    if (c.shape.is_short || pairs < kLeastRowsPerExpert * experts) return;
    const int64_t idle_rows = std::clamp(rows, kRowsPerLayer / 16, kRowsPerLayer * 3 / 4);
    widen(own.ahead, experts * idle_rows / kRowsPerLayer * slot_bytes(group.experts[0]));
}

// ---- Stages

static void append(Cutter& c, const Op& op, int device, bool is_call, int64_t batch, int64_t layer) {
    std::vector<Stage>& stages = c.pass.stages;
    const bool changes_batch = !stages.empty() && stages.back().stretches.back().batch != batch;
    if (stages.empty() || is_call || stages.back().is_call || stages.back().device != device ||
        (changes_batch && spills(c.in.placement, c.shape) && !c.shape.batches[batch].follows))
        stages.push_back({device, is_call});
    Stage& stage = stages.back();
    // Progress is reported between stretches, but a short pass on a GPU must not be held up for it.
    const bool reports = layer != c.layer && (device == kOnHost || !c.shape.is_short);
    if (stage.stretches.empty() || changes_batch || reports)
        stage.stretches.push_back({stage.ops.size(), 0, batch, double(c.pass.ops) / double(c.times.size())});
    c.layer = layer;
    stage.ops.push_back(op);
    stage.stretches.back().ops++;
    c.pass.ops++;
}

// What a half of a routed call does not use is struck out, so that it need not be kept or moved.
static void trim_call(const Cutter& c, const ExpertGroup& group, Op& op) {
    auto* dispatch = std::get_if<DispatchOp>(&op);
    auto* combine = std::get_if<CombineOp>(&op);
    if (is_posted(c, group)) {
        (dispatch ? dispatch->mailbox : combine->mailbox).arithmetic = group.arithmetic;
        return;
    }
    if (combine) {
        combine->call.ids = nullptr;
        combine->call.weights = nullptr;
    }
    if (has_parts(c.shape)) (dispatch ? dispatch->call.y : combine->call.x).data = nullptr;
}

static void add_op(Cutter& c, size_t index, int64_t batch) {
    const Placement& placement = c.in.placement;
    Op op = c.recording.program.ops[index];
    const int64_t layer = c.recording.program.layer_of_op[index];
    const int device = device_of_op(placement, op, layer);
    c.times[index] = c.pass.ops;
    const ExpertsOp* experts = operands_of(op).experts;
    const ExpertGroup* group = experts ? find_group(placement, experts->experts) : nullptr;
    if (experts && !group) {
        if (std::holds_alternative<CombineOp>(op)) return;
        c.pass.resident_pairs[device] += experts->x.rows * experts->top_k;
    }
    if (!group) return append(c, op, device, false, batch, layer);
    size_call(c, *group);
    if (group->is_routed) trim_call(c, *group, op);
    append(c, op, call_device(c, *group), !is_posted(c, *group), batch, layer);
}

static bool waits_for_service(const Cutter& c, const Op& op) {
    const auto* combine = std::get_if<CombineOp>(&op);
    return combine && find_group(c.in.placement, combine->call.experts);
}

// Each part in turn goes on until it would wait. A batch that follows another starts when that has ended.
static void interleave(Cutter& c) {
    std::vector<Section> left = c.recording.sections;
    const auto is_done = [](const Section& section) { return section.first_op == section.end_op; };
    while (!std::ranges::all_of(left, is_done)) {
        for (int64_t batch = 0; batch < std::ssize(left); batch++) {
            Section& section = left[batch];
            if (is_done(section) || (c.shape.batches[batch].follows && !is_done(left[batch - 1]))) continue;
            do {
                add_op(c, section.first_op, batch);
                section.first_op++;
            } while (!is_done(section) && !waits_for_service(c, c.recording.program.ops[section.first_op]));
        }
    }
}

// A device has only the routers of its own layers.
static std::vector<Router> early_routers(const PassInputs& in) {
    std::vector<Router> routers = in.profile.routers;
    routers.resize(std::min<size_t>(routers.size(), in.network.layers));
    for (size_t layer = 1; layer < routers.size(); layer++)
        if (in.placement.device_of_layer[layer] != in.placement.device_of_layer[layer - 1])
            routers[layer] = {};
    return routers;
}

// While activations wait in RAM, a GPU's arena holds nothing but results during a job.
static void put_jobs_in_arenas(PassPlan& pass) {
    for (WorkspaceSizes& sizes : pass.gpus) {
        if (sizes.arena == 0) continue;
        sizes.job_in_arena = round_up(std::exchange(sizes.job, 0), kSlotAlignBytes);
        sizes.arena =
            round_up(std::max(sizes.arena, pass.result_bytes + sizes.job_in_arena), kSlotAlignBytes);
    }
}

PassPlan plan_pass(const PassInputs& in, const PassShape& shape) {
    const Recording recording = record_pass(in.network, shape, in.exact, early_routers(in));
    Cutter c = {in, shape, recording};
    PassPlan& pass = c.pass;
    pass.gpus.resize(in.placement.gpus.size());
    pass.resident_pairs.resize(in.placement.gpus.size());
    pass.logits = recording.logits;
    pass.confidence = recording.confidence;
    c.times.assign(recording.program.ops.size(), -1);
    interleave(c);
    for (const Stage& stage : pass.stages)
        if (stage.device != kOnHost)
            widen(pass.gpus[stage.device].scratch,
                  in.machine.devices[stage.device].table->layers->scratch_bytes(
                      stage.is_call ? std::span<const Op>() : stage.ops));
    place_buffers(recording, c.times, shape, in.placement, pass);
    if (spills(in.placement, shape)) put_jobs_in_arenas(pass);
    return std::move(c.pass);
}

}  // namespace spillway
