// The kernel that runs a RowProgram.
#include "backend/gpu/kernels/caches.h"
#include "backend/gpu/kernels/residuals.h"
#include "backend/gpu/kernels/routing.h"

namespace spillway {

constexpr int kRowThreads = 512;

template <class H, size_t... Kinds>
DEVICE void run_kind(int kind, const uint64_t* code, const H& here, std::index_sequence<Kinds...>) {
    ((kind == Kinds ? run(*reinterpret_cast<const std::variant_alternative_t<Kinds, RowOp>*>(code), here)
                    : void()),
     ...);
}

template <bool kAligned>
static __global__ __launch_bounds__(kRowThreads, 2) void run_rows(const IN_PLACE RowProgram program) {
    __shared__ uint64_t code[RowProgram::kMaxWords];
    __shared__ Four scratch[Here<kAligned>::kScratchFloats / 4];
    const TakeTurn turn(program.turn);
    if (threadIdx.x < program.words) code[threadIdx.x] = program.code[threadIdx.x];
    const Here<kAligned> here = {program.batch, int(blockIdx.x), reinterpret_cast<float*>(scratch)};
    turn.await();
#pragma unroll 1
    for (int i = 0; i < program.ops; i++) {
        const RowProgram::Entry entry = program.entries[i];
        if (entry.chain != blockIdx.y) continue;
        __syncthreads();
        run_kind(entry.kind, code + entry.first_word, here,
                 std::make_index_sequence<std::variant_size_v<RowOp>>());
    }
    raise(program.signal);
}

Launch row_program(const RowProgram& program, int64_t rows, int chains, bool aligned) {
    return launch_of(aligned ? run_rows<true> : run_rows<false>, {blocks_of(rows, chains), kRowThreads},
                     program);
}

}  // namespace spillway
