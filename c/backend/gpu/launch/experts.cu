// Experts with few rows: sorting their pairs, the CPU's arithmetic, and mailboxes.
#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/collect.comp"
#include "backend/gpu/kernels/grouping.comp"
#include "backend/gpu/kernels/ordered_gemv.comp"
#include "backend/gpu/kernels/post.comp"

namespace spillway {

static_assert(kTaken == Mailbox::kTaken && kUploaded == Mailbox::kUploaded);

Launch group_pairs(const Grouping& a) {
    return launch_of(handle_of<kernels::grouping<kMaxExperts>>(), {{1}, 512}, a);
}

template <Terms kTerms, int kFormat>
static KernelHandle ordered_kernel(const Gemm& p) {
    if (p.tokens == 1)
        return p.gated ? handle_of<kernels::ordered_gemv<int(kTerms), kFormat, 2, 1>>()
                       : handle_of<kernels::ordered_gemv<int(kTerms), kFormat, 1, 1>>();
    return p.gated ? handle_of<kernels::ordered_gemv<int(kTerms), kFormat, 2, kOrderedTileTokens>>()
                   : handle_of<kernels::ordered_gemv<int(kTerms), kFormat, 1, kOrderedTileTokens>>();
}

static KernelHandle ordered_kernel(const Gemm& p, Terms terms) {
    const Format format = p.shape.format;
    if (terms == kSingles) return ordered_kernel<kSingles, int(kF32)>(p);
    if (format == kMxfp8)
        return terms == kPairs ? ordered_kernel<kPairs, int(kMxfp8)>(p)
                               : ordered_kernel<kBlockPairs, int(kMxfp8)>(p);
    if (terms == kBlockPairs) return ordered_kernel<kBlockPairs, int(kFp8)>(p);
    if (terms == kPairs)
        return format == kFp8 ? ordered_kernel<kPairs, int(kFp8)>(p) : ordered_kernel<kPairs, int(kBf16)>(p);
    if (format == kMxfp4) return ordered_kernel<kIntegerGroups, int(kMxfp4)>(p);
    return format == kQ4 ? ordered_kernel<kIntegerGroups, int(kQ4)>(p)
                         : ordered_kernel<kIntegerGroups, int(kQ8)>(p);
}

Launch ordered_gemv(Gemm p, const Arithmetic& arithmetic) {
    p.splits = arithmetic.lanes;
    p.chunk_cols = arithmetic.chunk_cols;
    p.block_rows = kGroupCols;
    const Blocks blocks = divide_grid(p);
    return launch_of(ordered_kernel(p, arithmetic.terms), {blocks, p.block_rows * p.splits}, p);
}

Launch post_to_host(const Posting& a) {
    return launch_of(handle_of<kernels::post<>>(), {{a.x.rows}, kMailboxThreads}, a);
}

Launch collect_from_host(const Collecting& a) {
    return launch_of(handle_of<kernels::collect<>>(), {{a.outputs.rows}, kMailboxThreads}, a);
}

}  // namespace spillway
