// A block for each row.
#include "backend/gpu/kernels/mailbox.h"
#include "backend/gpu/kernels/stage.h"

KERNEL_BEGIN(post, Posting)
LAUNCH_BOUNDS(kMailboxThreads, 1);

DEVICE void run() {
    const int row = block_x();
    await_inputs();
    copy_floats(row_of(a.host_x, row), row_of(a.x, row), a.x.cols);
    ROLLED for (int pair = row * a.top_k + thread_index(); pair < (row + 1) * a.top_k;
                pair += kMailboxThreads) {
        const int id = a.is_replayed ? load_fresh(a.host_ids + pair) : AT(a.ids, pair);
        const int64_t slot = id < 0 ? 0l : load_fresh_long(a.slot_of + id);
        const Tile tile = {slot, pair, slot != 0l ? 1 : 0};
        AT(a.tiles, pair) = tile;
        AT(a.host_row_of, pair) = slot != 0l || id < 0 ? kTaken : 0;
        if (a.is_replayed) continue;
        AT(a.host_ids, pair) = id;
        if (IS_SET(a.next_ids)) AT(a.host_next_ids, pair) = AT(a.next_ids, pair);
    }
    raise_signal(a.signal);
    stage_row(row_of(a.staged.rows, row), row_of(a.x, row), a.x.cols, a.staged.staging);
}
KERNEL_END
