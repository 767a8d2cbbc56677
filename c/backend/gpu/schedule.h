// Turns a list of tasks into few launches. A task goes to the first level after all those whose memory it
// overlaps, so what is independent runs together, and a row op joins the chain that feeds it.
#pragma once

#include <vector>

#include "backend/gpu/driver.h"
#include "backend/gpu/launch/operands.h"

namespace spillway {

struct RowOp {  // borrows any of those of kernels/rows.h
    int kind;
    std::span<const std::byte> bytes;

    template <class Op>
    RowOp(const Op& op) : kind(kind_of(op)), bytes(std::as_bytes(std::span(&op, 1))) {}
};

struct Access {
    uintptr_t begin;
    int64_t rows, row_bytes, stride_bytes;
    bool writes;
    bool by_row;  // the block of row i touches only row i
};

struct Footprint {
    static constexpr int kMost = 2 + MatmulOp::kMaxMatrices;
    static constexpr int kMostVectors = 3;
    Access accesses[kMost] = {};
    int count = 0;
    int64_t weight_bytes = 0;

    // Of a row op.
    bool aligned = true;     // as row_program wants it
    int64_t split_cols = 0;  // its width, if it can be run in parts
    bool can_wait = false;   // it skips a level, to run beside the next row ops
    Vector vectors[kMostVectors] = {};
    int vector_count = 0;
};

inline bool is_aligned(const Access& a) {
    return (a.begin | uintptr_t(a.row_bytes | a.stride_bytes)) % 16 == 0;
}

void note(Footprint& footprint, const Access& access);
void note(Footprint& footprint, const Tensor& t, bool writes, bool by_row = true);

struct Schedule {
    struct Task {
        Footprint footprint;
        int level, program;  // the program is -1 for a launch of its own
        int place;           // its chain, or the index of that launch
        int first_word = 0;
    };
    struct Placed {
        int level;
        int64_t weight_bytes;
        Launch launch;
    };
    struct Chain {
        int64_t split_cols, bytes;  // for each row
    };
    struct Program {
        int level;
        int64_t rows;
        bool aligned;
        RowProgram code;
        Chain chains[kMostProgramOps];
    };

    std::vector<Task> tasks;
    std::vector<Placed> launches;
    std::vector<Program> programs;
    std::vector<int> order;
    int lowest_level = 0;           // for further tasks, whatever they touch
    bool has_small_blocks = false;  // for its row programs
    bool only_compiles = false;
};

void add_launch(Schedule& schedule, const Footprint& footprint, const Launch& launch);
void add_row_op(Schedule& schedule, const Footprint& footprint, int64_t rows, const RowOp& op);

// Further tasks go to later levels than the last one's, or than those of all so far.
void follow_last_task(Schedule& schedule);
void follow_all_tasks(Schedule& schedule);

// Replace what a task runs with something that also writes `more`. False if that cannot be done in its level.
bool amend_row_op(Schedule& schedule, size_t task, const Access& more, const RowOp& op);
bool amend_launch(Schedule& schedule, size_t task, const Access& more, const Launch& launch);

// Whether a task from `first_task` on writes any of t, or if `or_read`, reads it.
bool is_touched(const Schedule& schedule, size_t first_task, const Tensor& t, bool or_read);

// Empties the schedule. If there is a signal, the last task must be a row op.
Status launch_all(Schedule& schedule, Driver& driver, std::span<BatchRow> batch, const Signal& signal = {});

}  // namespace spillway
