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

DEVICE void prefetch_vectors(const RowProgram& program) {
    ROLLED for (int i = 0; i < program.vector_count; i++) {
        const Vector v = program.vectors[i];
        ROLLED for (size_t at = threadIdx.x * 32; at < v.size(); at += blockDim.x * 32)
            prefetch(v.data() + at);
    }
}

template <bool kAligned>
static __global__ __launch_bounds__(kRowThreads, 2) void run_rows(const IN_PLACE RowProgram program) {
    __shared__ Float4 scratch[Here<kAligned>::kScratchFloats / 4];
    __shared__ BatchRow about;
    __shared__ uint64_t code[RowProgram::kMaxWords];  // constant memory would miss at each op
    __shared__ RowProgram::Entry entries[RowProgram::kMaxOps];
    const DependentLaunch dependency(program.order);
    uint mine = 0, parts = 0;  // a bit for each op
    ROLLED for (int i = 0; i < program.ops; i++) {
        if (program.entries[i].chain == blockIdx.y) {
            mine |= 1U << i;
            parts = program.entries[i].parts;
        }
    }
    if (blockIdx.z >= max(parts, 1U)) return raise(program.signal);
    if (threadIdx.x == 0 && program.batch) about = program.batch[blockIdx.x];
    if (threadIdx.x < program.ops) entries[threadIdx.x] = program.entries[threadIdx.x];
    ROLLED for (int i = threadIdx.x; i < program.words; i += blockDim.x) code[i] = program.code[i];
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) prefetch_vectors(program);
    const Here<kAligned> here = {about, int(blockIdx.x), parts > 0 ? int(blockIdx.z) * kPartCols : -1,
                                 reinterpret_cast<float*>(scratch)};
    dependency.await();
    ROLLED for (; mine != 0; mine &= mine - 1) {
        __syncthreads();
        const RowProgram::Entry entry = entries[__ffs(int(mine)) - 1];
        run_kind(entry.kind, code + entry.first_word, here,
                 std::make_index_sequence<std::variant_size_v<RowOp>>());
    }
    raise(program.signal);
}

Launch row_program(const RowProgram& program, int64_t rows, int chains, bool aligned) {
    int parts = 1, threads = kPartCols / 4;
    ROLLED for (const RowProgram::Entry& entry : std::span(program.entries, program.ops)) {
        parts = std::max<int>(parts, entry.parts);
        if (entry.parts == 0) threads = kRowThreads;
    }
    return launch_of(aligned ? run_rows<true> : run_rows<false>, {blocks_of(rows, chains, parts), threads},
                     program);
}

}  // namespace spillway
