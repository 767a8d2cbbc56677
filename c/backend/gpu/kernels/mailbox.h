// The GPU's two sides of a Mailbox, whose fields these are.
#ifndef SPILLWAY_KERNELS_MAILBOX_H
#define SPILLWAY_KERNELS_MAILBOX_H

#include "backend/gpu/kernels/gemm.h"

NAMESPACE_BEGIN

CONST int kTaken = -1, kUploaded = -2, kMailboxThreads = 512;

// It also stages x, and gives each pair a tile, which is empty unless the GPU has the expert.
ARGUMENTS(Posting) {
    LaunchOrder order;
    GpuTensor x, host_x;
    Ints ids, next_ids, host_ids, host_next_ids;
    Flag is_replayed;
    int top_k;
    Longs slot_of;
    Ints host_row_of;
    StagedResults staged;
    Tiles tiles;
    Signal signal;
};

// Once the host has answered, copies its rows into `outputs`. Each pair gets a tile again, and if its expert
// has been uploaded, a staged row of x.
ARGUMENTS(Collecting) {
    LaunchOrder order;
    GpuTensor x, outputs, host_outputs;
    int top_k;
    Ints host_row_of;
    Longs uploaded_slots;
    StagedResults staged;
    Tiles tiles;
};

NAMESPACE_END
#endif
