// A block for each pair.
#include "backend/gpu/kernels/mailbox.h"
#include "backend/gpu/kernels/stage.h"

KERNEL_BEGIN(collect, Collecting)
LAUNCH_BOUNDS(kMailboxThreads, 1);
BLOCK_SHARED(int, host_row, 1);

DEVICE void run() {
    const int pair = block_x();
    await_inputs();
    if (thread_index() == 0) {
        host_row[0] = load_fresh(a.host_row_of + pair);
        const bool is_uploaded = host_row[0] == kUploaded;
        const Tile tile = {is_uploaded ? load_fresh_long(a.uploaded_slots + pair) : 0l, pair,
                           is_uploaded ? 1 : 0};
        AT(a.tiles, pair) = tile;
    }
    barrier();
    if (host_row[0] == kUploaded)
        stage_row(row_of(a.staged.rows, pair), row_of(a.x, pair / a.top_k), a.x.cols, a.staged.staging);
    if (host_row[0] >= 0)
        copy_floats(row_of(a.outputs, pair), row_of(a.host_outputs, host_row[0]), a.outputs.cols);
}
KERNEL_END
