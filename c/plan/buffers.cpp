// Where a pass's buffers lie. A buffer has a copy on each device that uses it, and a copy takes memory from
// its first use to its last. Time is counted in the stages' ops.
#include <map>
#include <numeric>

#include "device/operands.h"
#include "plan/pass.h"

namespace spillway {

constexpr int64_t kFirstOffset = kSlotAlignBytes;  // so that no offset is a null pointer

struct Copy {
    size_t buffer;
    int device;
    int64_t begin, end;  // inclusive
    size_t stage;        // that used it last
    size_t writer;       // the stage that gave it its values
    int64_t offset = 0;
    int64_t last_use = -1;  // by an op, unless its values are also wanted elsewhere
};

struct PlannedMove {
    size_t stage;
    bool is_send;
    size_t host, device;  // copies
};

struct Tracker {
    bool spills;
    std::vector<int64_t> stage_begins = {};  // and the end of the last
    std::vector<Copy> copies = {};
    std::vector<std::vector<size_t>> valid = {};  // for each buffer, the copies that have its values
    std::vector<PlannedMove> moves = {};
    std::vector<size_t> uses = {};  // the copy of each operand, in order
};

static size_t add_copy(Tracker& t, size_t buffer, int device, int64_t time, size_t stage) {
    t.valid[buffer].push_back(t.copies.size());
    t.copies.push_back({buffer, device, time, time, stage, stage});
    return t.copies.size() - 1;
}

// It is fetched as soon as the stage that wrote it has ended.
static size_t copy_on_host(Tracker& t, size_t buffer) {
    for (const size_t copy : t.valid[buffer])
        if (t.copies[copy].device == kOnHost) return copy;
    const size_t source = t.valid[buffer][0], stage = t.copies[source].writer;
    const int64_t time = t.stage_begins[stage + 1] - 1;
    t.copies[source].end = std::max(t.copies[source].end, time);
    t.copies[source].last_use = INT64_MAX;
    const size_t host = add_copy(t, buffer, kOnHost, time, stage);
    t.moves.push_back({stage, false, host, source});
    return host;
}

static size_t copy_on(Tracker& t, size_t buffer, int device, size_t stage, int64_t time) {
    for (const size_t copy : t.valid[buffer])
        if (t.copies[copy].device == device &&
            (!t.spills || device == kOnHost || t.copies[copy].stage == stage))
            return copy;
    if (t.valid[buffer].empty()) return add_copy(t, buffer, device, time, stage);
    const size_t host = copy_on_host(t, buffer);
    if (device == kOnHost) return host;
    t.copies[host].end = std::max(t.copies[host].end, t.stage_begins[stage]);
    const size_t own = add_copy(t, buffer, device, t.stage_begins[stage], stage);
    t.moves.push_back({stage, true, host, own});
    return own;
}

static void track(Tracker& t, const Values& values, int device, size_t stage, int64_t time) {
    const size_t buffer = buffer_of(address_of(values)), copy = copy_on(t, buffer, device, stage, time);
    t.copies[copy].end = time;
    t.copies[copy].stage = stage;
    t.copies[copy].last_use = std::max(t.copies[copy].last_use, time);
    t.uses.push_back(copy);
    if (values.use != Use::write) return;
    t.copies[copy].writer = stage;
    t.valid[buffer].assign(1, copy);
}

// Each copy takes the lowest gap that is large enough. Returns the end of the highest.
static int64_t fit_copies(std::span<Copy*> copies, const Program& program, int64_t first_offset) {
    std::ranges::stable_sort(copies, {}, &Copy::begin);
    std::map<int64_t, const Copy*> live;  // by offset
    int64_t peak = first_offset;
    for (Copy* copy : copies) {
        const auto bytes_of_copy = [&](const Copy& c) {
            return round_up(program.buffers[c.buffer].bytes, kCacheLineBytes);
        };
        std::erase_if(live, [&](const auto& entry) { return entry.second->end < copy->begin; });
        copy->offset = first_offset;
        for (const auto& [offset, other] : live) {
            if (copy->offset + bytes_of_copy(*copy) <= offset) break;
            copy->offset = offset + bytes_of_copy(*other);
        }
        if (bytes_of_copy(*copy) > 0) live[copy->offset] = copy;
        peak = std::max(peak, copy->offset + bytes_of_copy(*copy));
    }
    return peak;
}

static void assign_offsets(Tracker& t, const Program& program, PassPlan& pass) {
    pass.result_bytes = kFirstOffset;
    for (const Buffer& buffer : program.buffers) {
        pass.result_offsets.push_back(pass.result_bytes);
        if (buffer.is_result) pass.result_bytes += round_up(buffer.bytes, kCacheLineBytes);
    }
    for (int device = kOnHost; device < std::ssize(pass.gpus); device++) {
        std::vector<Copy*> temporaries;
        bool has_results = device == kOnHost;
        for (Copy& copy : t.copies) {
            if (copy.device != device) continue;
            copy.offset = pass.result_offsets[copy.buffer];
            if (program.buffers[copy.buffer].is_result)
                has_results = true;
            else
                temporaries.push_back(&copy);
        }
        if (temporaries.empty() && !has_results) continue;  // such a GPU may have no memory to give
        sizes_on(pass, device).arena =
            fit_copies(temporaries, program, has_results ? pass.result_bytes : kFirstOffset);
    }
}

// visit(values, stage, time)
template <class Visit>
static void for_operands(PassPlan& pass, const Visit& visit) {
    int64_t time = 0;
    for (size_t stage = 0; stage < pass.stages.size(); stage++) {
        for (Op& op : pass.stages[stage].ops) {
            for (const Values& values : operands_of(op).values) visit(values, stage, time);
            time++;
        }
    }
}

void place_buffers(const Recording& recording, std::span<const int64_t> times, const PassShape& shape,
                   const Placement& placement, PassPlan& pass) {
    const Program& program = recording.program;
    Tracker t = {spills(placement, shape), {0}};
    t.valid.resize(program.buffers.size());
    for (const Stage& stage : pass.stages)
        t.stage_begins.push_back(t.stage_begins.back() + std::ssize(stage.ops));
    for (const Tensor& carried : recording.carried)  // only the head's device uses them
        if (carried.data) add_copy(t, buffer_of(carried.data), placement.device_of_layer.back(), 0, 0);
    for_operands(pass, [&](const Values& values, size_t stage, int64_t time) {
        track(t, values, pass.stages[stage].device, stage, time);
    });
    // Where memory allows, it is not used again within a scope: a GPU could then not run independent ops at
    // once.
    for (Copy& copy : t.copies) {
        const int64_t scope_end = program.buffers[copy.buffer].scope_end;
        if (shape.is_short || placement.holds_experts)
            copy.end = std::max(copy.end, scope_end <= std::ssize(times) ? times[scope_end - 1] : pass.ops);
    }
    assign_offsets(t, program, pass);

    const size_t* use = t.uses.data();
    for_operands(pass, [&](const Values& values, size_t, int64_t time) {
        const Copy& copy = t.copies[*use++];
        const int64_t offset = copy.offset + offset_in_buffer(address_of(values));
        if (values.is_last_use)
            *values.is_last_use = copy.last_use == time && !program.buffers[copy.buffer].is_result;
        set_address(values, reinterpret_cast<uint8_t*>(offset));  // NOLINT(performance-no-int-to-ptr)
    });
    for (const PlannedMove& move : t.moves) {
        const Copy &host = t.copies[move.host], &device = t.copies[move.device];
        Stage& stage = pass.stages[move.stage];
        (move.is_send ? stage.sends : stage.fetches)
            .push_back({host.offset, device.offset, program.buffers[host.buffer].bytes});
    }
}

}  // namespace spillway
