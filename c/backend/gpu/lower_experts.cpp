// The tasks of experts that need no job: the GPU has them all, or it has a mailbox for the others.
#include "backend/gpu/lowering.h"

namespace spillway {

// Where kernels find what lies in pinned memory.
template <class Pointer>
static Pointer mapped(const Lowering& l, const volatile void* address) {
    return l.bus ? Pointer(device_address(*l.bus->driver, address)) : nullptr;
}

static GpuTensor mapped(const Lowering& l, Tensor t) {
    t.data = mapped<Floats>(l, t.data);
    return on_gpu(t);
}

static Ints damaged_layer(const Lowering& l) {
    return l.bus ? mapped<Ints>(l, &l.bus->words->damaged_layer) : nullptr;
}

void lower(Lowering& l, const ExpertsOp& op) {
    if (op.x.rows > 0) add_experts(builder_for(l, op.x), op, damaged_layer(l));
}

// With a staged row of x for every `pairs_per_input` pairs.
static OrderedWork take_work(Builder& b, const ExpertsOp& call, const Mailbox& mailbox,
                             int64_t pairs_per_input) {
    return begin_ordered_experts(b, in_slot(call.experts[0], nullptr), call.activation, mailbox.arithmetic,
                                 call.x.rows * call.top_k, pairs_per_input);
}

// The host is waiting for the post, so whatever follows in the program stays behind it.
void lower(Lowering& l, const DispatchOp& op) {
    const ExpertsOp& call = op.call;
    const Mailbox& m = op.mailbox;
    if (!is_open(m)) return lower(l, call);
    Builder& b = l.builder;
    const int64_t pairs = call.x.rows * call.top_k;
    const OrderedWork work = take_work(b, call, m, call.top_k);
    Tile* tiles = take<Tile>(b.scratch, pairs);
    if (!l.runs()) return;
    Footprint footprint = footprint_of(l, op);
    note(footprint, access_of(tiles, pairs * int64_t(sizeof(Tile)), true));
    note(footprint, access_of(work.x.rows, call.x.rows, true));
    const Posting posting = {.x = on_gpu(call.x),
                             .host_x = mapped(l, m.x),
                             .ids = const_cast<Ints>(call.ids),
                             .next_ids = const_cast<Ints>(op.next_ids),
                             .host_ids = mapped<Ints>(l, m.ids),
                             .host_next_ids = mapped<Ints>(l, m.next_ids),
                             .is_replayed = m.is_replayed,
                             .top_k = int(call.top_k),
                             .slot_of = mapped<Longs>(l, m.slot_of),
                             .host_row_of = mapped<Ints>(l, m.row_of),
                             .staged = work.x,
                             .tiles = tiles,
                             .signal = signal_of(*l.bus, m.posted, 1)};
    add_launch(*b.schedule, footprint, post_to_host(posting));
    follow_last_task(*b.schedule);
    add_ordered_experts(b, work, m.outputs, tiles, pairs, 1);
}

// The wait comes after all that precedes it in the program, so that the GPU does that work meanwhile.
void lower(Lowering& l, const CombineOp& op) {
    const ExpertsOp& call = op.call;
    const Mailbox& m = op.mailbox;
    if (!is_open(m)) return;
    Builder& b = l.builder;
    const int64_t pairs = call.x.rows * call.top_k;
    const OrderedWork work = take_work(b, call, m, 1);
    Tile* tiles = take<Tile>(b.scratch, pairs);
    if (!l.runs()) return;
    follow_all_tasks(*b.schedule);
    const Collecting collecting = {.x = on_gpu(call.x),
                                   .outputs = on_gpu(m.outputs),
                                   .host_outputs = mapped(l, m.host_outputs),
                                   .top_k = int(call.top_k),
                                   .host_row_of = mapped<Ints>(l, m.row_of),
                                   .uploaded_slots = mapped<Longs>(l, m.uploaded_slots),
                                   .staged = work.x,
                                   .tiles = tiles};
    for (const Launch& launch :
         {await_host(m.answered, collecting.host_row_of, pairs), collect_from_host(collecting)}) {
        add_launch(*b.schedule, {}, launch);
        follow_last_task(*b.schedule);
    }
    add_ordered_experts(b, work, m.outputs, tiles, pairs, 1);
    add_expert_sum(builder_for(l, call.y), weighted_sum_of(call, m.outputs, damaged_layer(l)), {});
}

void lower(Lowering& l, const SumPairsOp& op) {
    const SumRow sum = {.y = on_gpu(op.y),
                        .outputs = on_gpu(op.outputs),
                        .number_of = const_cast<Ints>(op.row_of),
                        .weights = const_cast<Floats>(op.weights),
                        .top_k = int(op.top_k),
                        .start = op.add ? on_gpu(op.y) : GpuTensor{}};
    add_expert_sum(builder_for(l, op.y), sum, {});
}

}  // namespace spillway
