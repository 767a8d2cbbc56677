// The tasks of experts that need no job: the GPU has them all, or it has a mailbox for the others.
#include "backend/gpu/lowering.h"

namespace spillway {

static int32_t* damaged_layer(const Lowering& l) { return l.bus ? &l.bus->words->damaged_layer : nullptr; }

void lower(Lowering& l, const ExpertsOp& op) {
    if (op.x.rows > 0) add_experts(builder_for(l, op.x), op, damaged_layer(l));
}

// With a prepared row of x for every `pairs_per_input` pairs.
static OrderedWork take_work(Builder& b, const ExpertsOp& call, const Mailbox& mailbox,
                             int64_t pairs_per_input) {
    const int64_t pairs = call.x.rows * call.top_k;
    const Expert shape = in_slot(call.experts[0], nullptr);
    return {shape,
            call.activation,
            mailbox.arithmetic,
            take_prepared_rows(b, pairs / pairs_per_input, shape.up.cols),
            take_prepared_rows(b, pairs, shape.down.cols),
            int(pairs_per_input)};
}

// The host is waiting for the post, so whatever follows in the program stays behind it.
void lower(Lowering& l, const DispatchOp& op) {
    const ExpertsOp& call = op.call;
    const Mailbox& mailbox = op.mailbox;
    if (!is_open(mailbox)) return lower(l, call);
    Builder& b = l.builder;
    const int64_t pairs = call.x.rows * call.top_k;
    const OrderedWork work = take_work(b, call, mailbox, call.top_k);
    Tile* tiles = take<Tile>(b.scratch, pairs);
    if (!l.runs()) return;
    const Access tables = access_of(tiles, pairs * int64_t(sizeof(Tile)), true);
    Footprint footprint = footprint_of(l, op);
    note(footprint, tables);
    note(footprint, access_of(work.x, call.x.rows, true));
    const Signal signal = {mailbox.posted, 1, finished_blocks(*l.bus)};
    add_launch(
        *b.schedule, footprint,
        post_to_host({{}, mailbox, call.x, call.ids, op.next_ids, int(call.top_k), work.x, tiles, signal}));
    follow_last_task(*b.schedule);
    add_ordered_experts(b, work, mailbox.outputs, tiles, pairs, 1);
}

// The wait comes after all that precedes it in the program, so that the GPU does that work meanwhile.
void lower(Lowering& l, const CombineOp& op) {
    const ExpertsOp& call = op.call;
    const Tensor& outputs = op.mailbox.outputs;
    if (!is_open(op.mailbox)) return;
    Builder& b = l.builder;
    const int64_t pairs = call.x.rows * call.top_k;
    const OrderedWork work = take_work(b, call, op.mailbox, 1);
    Tile* tiles = take<Tile>(b.scratch, pairs);
    if (!l.runs()) return;
    follow_all_tasks(*b.schedule);
    const Collecting collecting = {{}, op.mailbox, call.x, int(call.top_k), work.x, tiles};
    for (const Launch& launch : {await_host(collecting), collect_from_host(collecting)}) {
        add_launch(*b.schedule, {}, launch);
        follow_last_task(*b.schedule);
    }
    add_ordered_experts(b, work, outputs, tiles, pairs, 1);
    add_expert_sum(builder_for(l, call.y),
                   {call.y, outputs, nullptr, call.weights, int(call.top_k), call.ids, damaged_layer(l),
                    int32_t(call.layer)},
                   {});
}

void lower(Lowering& l, const SumPairsOp& op) {
    const SumOp sum = {.y = op.y,
                       .outputs = op.outputs,
                       .number_of = op.row_of,
                       .weights = op.weights,
                       .top_k = int(op.top_k),
                       .start = op.add ? op.y.data : nullptr,
                       .start_stride = int32_t(op.y.stride)};
    add_expert_sum(builder_for(l, op.y), sum, {});
}

}  // namespace spillway
