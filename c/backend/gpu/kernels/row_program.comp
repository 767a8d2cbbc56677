// The kernel that runs a RowProgram.
#include "backend/gpu/kernels/any_format.h"
#include "backend/gpu/kernels/rows.h"
#include "backend/gpu/kernels/stage.h"

KERNEL_BEGIN(row_program, RowProgram)
CONSTANT(0, bool,
         kAligned);        // every row and slice of a row is whole, aligned runs of four. That changes no bit
CONSTANT(1, int, kKinds);  // a bit for each that it has code for
CONSTANT(2, int, kExperts);  // at most
LAUNCH_BOUNDS(kRowThreads, 2);

CONST int kMostRotatedCols = 1024, kMostSources = 256;
BLOCK_SHARED(float, scratch, kExperts * 3 / 2);
BLOCK_SHARED(uint64_t, sources, 2 * kMostSources);  // rows that an op has found
BLOCK_SHARED(BatchRow, about, 1);
BLOCK_SHARED(ProgramEntry, entries, kMostProgramOps);

int part_col;  // -1 for the whole row

#include "backend/gpu/kernels/row_vectors.h"

#include "backend/gpu/kernels/rowwise.h"

#include "backend/gpu/kernels/caches.h"
#include "backend/gpu/kernels/residuals.h"
#include "backend/gpu/kernels/routing.h"

#ifdef __cplusplus
BLOCK_SHARED(uint64_t, code, kMostProgramWords);  // constant memory would miss at each op
#define CODE_AT(Op, word) (*reinterpret_cast<const Op*>(code + (word)))

DEVICE void fetch_code() {
    ROLLED for (int i = thread_index(); i < a.words; i += thread_count()) code[i] = a.code[i];
}
#else
#define CODE_AT(Op, word) Op(uint64_t(a) + 8u * uint(1 + (word)))
void fetch_code() {}
#endif

#define RUN_KIND(kind, Op, function)                                            \
    case kind:                                                                  \
        if ((kKinds >> kind & 1) != 0) function(CODE_AT(Op, entry.first_word)); \
        break;

DEVICE void run() {
    int mine = 0, parts = 0;  // a bit for each op
    ROLLED for (int i = 0; i < a.ops; i++) {
        if (a.entries[i].chain != block_y()) continue;
        mine |= 1 << i;
        parts = a.entries[i].parts;
    }
    if (block_z() >= max(parts, 1)) {
        raise_signal(a.signal);
        return;
    }
    if (thread_index() == 0 && IS_SET(a.batch)) about[0] = AT(a.batch, block_x());
    if (thread_index() < a.ops) entries[thread_index()] = a.entries[thread_index()];
    fetch_code();
    ROLLED for (int i = 0; kPrefetches && i < a.vector_count && block_x() + block_y() + block_z() == 0; i++) {
        ROLLED for (int at = thread_index() * 32; at < a.vectors[i].count; at += thread_count() * 32)
            prefetch(Address(a.vectors[i].data + at));
    }
    part_col = parts > 0 ? block_z() * kPartCols : -1;
    await_inputs();
    ROLLED for (; mine != 0; mine &= mine - 1) {
        memory_barrier();
        const ProgramEntry entry = entries[findLSB(mine)];
        switch (entry.kind) { ROW_OPS(RUN_KIND) }
    }
    raise_signal(a.signal);
}
KERNEL_END
