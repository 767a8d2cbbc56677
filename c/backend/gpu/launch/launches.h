// Each function chooses a kernel's constants and its grid. Their files are compiled by the GPU's compiler, or
// for Vulkan by the host's, which finds SPIR-V in place of each kernel's source.
#pragma once

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/gemm.h"
#include "backend/gpu/kernels/indexer.h"
#include "backend/gpu/kernels/mailbox.h"
#include "backend/gpu/kernels/move.h"
#include "backend/gpu/kernels/rows.h"
#include "backend/gpu/launch/launch.h"

namespace spillway {

// choose(format), with the format as a type whose `value` is a constant.
template <Format... kFormatList, class Choose>
auto with_format_among(Format format, const Choose& choose) {
    decltype(choose(std::integral_constant<int, int(kBf16)>())) chosen = {};
    ((format == kFormatList ? void(chosen = choose(std::integral_constant<int, int(kFormatList)>()))
                            : void()),
     ...);
    return chosen;
}

template <class Choose>
auto with_format(Format format, const Choose& choose) {
    return with_format_among<kF32, kF16, kBf16, kMxfp4, kFp8, kQ8, kQ4, kMxfp8>(format, choose);
}

inline bool has_aligned_rows(const GpuTensor& t) { return uintptr_t(t.data) % 16 == 0 && t.stride % 4 == 0; }

// ---- Matmuls. A token's sums depend only on the weights' shape and the kind of kernel.

// Sets the matrices' first blocks, once `tile_tokens`, `tiles` and `block_rows` are known.
Blocks divide_grid(Gemm& p);
// The weight rows of all its matrices and heads.
int64_t rows_of(const Gemm& p);
// The number of its matrices' Format, or 0 if they are two different quants.
inline int common_format(const Gemm& p) {
    return p.gated && p.up_shape.format != p.shape.format ? 0 : int(p.shape.format);
}

constexpr int kFewTileTokens = 8, kOrderedTileTokens = 4;
// For int8 inputs, or the CPU's arithmetic. A quant takes long to decode, so more tokens share that.
inline int ordered_tile_tokens(Format format, int64_t tokens) {
    return is_quant(format) && tokens > kOrderedTileTokens ? kFewTileTokens : kOrderedTileTokens;
}
Launch float_gemv(Gemm p, bool many_tokens);
Launch ordered_gemv(Gemm p, const Arithmetic& arithmetic);
Launch transposed_gemm(TransposedGemm p, bool many_tokens);
Launch quant_gemv(Gemm p, bool is_int8, bool follows_cpu);
Launch quant_row_sums(const QuantRowSums& p);
Launch group_pairs(const Grouping& grouping);

// ---- Kernels on fragments

// The least that every device lets a block share, and what the largest of these kernels take.
constexpr int64_t kLeastSharedBytes = 32 << 10, kAmpleSharedBytes = 48 << 10;
constexpr int kSmallTileTokens = 64, kLargeTileTokens = 128;

bool fragments_can_multiply(const Weight& w);
Launch tile_gemm(Gemm p);
constexpr int kQuantTileCols = 64;  // rows are a multiple of it
Launch quant_tile_gemm(Gemm p);
// For caches of 16 bits, and the widths of the published models. The same holds for nvidia/.
bool fragments_can_attend(const Attention& a);
Launch tile_attention(Attention a);
bool fragments_can_score(const Indexing& a);
Launch tile_scores(const Indexing& a);

// Sets `row_queries` for blocks of so many queries.
Blocks divide_queries(Attention& a, int block_queries);

// ---- Other ops

// Whether the rows are few, and so few queries share each key that fragments would be nearly empty. For such
// attention, `is_plain` chooses a faster variant of float_attention.
bool has_lone_queries(const Attention& a);
Launch float_attention(const Attention& a, bool is_plain);
Launch merge_chunks(const Attention& a);
Launch float_scores(const Indexing& a);
Launch select_best(const Indexing& a);
Launch select_candidates(Indexing a, const GpuSelection& candidates);
Launch delta_rule(const DeltaRule& a, int64_t spans, bool is_long, int multiprocessors);

#define KIND_OF(kind, Op, function) \
    constexpr int kind_of(const Op&) { return kind; }
ROW_OPS(KIND_OF)
#undef KIND_OF

// If `aligned`, every row and slice of a row is whole, aligned runs of four floats. Small blocks are for long
// spans, so that more of their rows wait for memory at once. They add in another order.
Launch row_program(const RowProgram& program, int64_t rows, int chains, bool aligned, bool has_small_blocks);

Launch post_to_host(const Posting& posting);
Launch collect_from_host(const Collecting& collecting);

inline Move move_of(void* to, const void* from, int64_t bytes) {
    return {Words(to), Words(from), uint64_t(bytes) / 4};
}
Launch move_words(const Moves& moves);
// Reads the memory, to measure bandwidth. It may write 0 to `zero_word`, which must hold 0 already.
Launch read_all(const uint8_t* memory, int64_t bytes, uint8_t* zero_word);

// ---- nvidia/

// What the current device supports. `multiprocessors` is left at 0.
TensorCores ask_tensor_cores();

// The input form for the tensor-core kernels, or kAsFloats if they cannot take the matrix.
Staging tensor_staging(const Weight& w, bool many_tokens);
int gemv_tile_tokens(Format format, int64_t tokens);
Launch tensor_gemv(Gemm p);
int gemm_tile_tokens(int64_t tokens, int64_t weight_rows, int multiprocessors);
Launch tensor_gemm(Gemm p, const TensorCores& cores);
// For FP8 and MXFP4 weights.
Launch tensor_gemm_fp8(Gemm p, const TensorCores& cores);
// Its heads are so many parts of the columns, whose results are left to be added; 0 if it cannot take w.
int narrow_parts(const Weight& w);
Launch narrow_gemm(const Gemm& p);
bool tensor_cores_can_transpose(const TransposedGemm& p);
Launch tensor_transposed_gemm(const TransposedGemm& p);

constexpr int64_t narrow_window_rows(const Attention& a) {
    return int64_t(a.rows - 1) * a.window_step + a.window_rows;
}
Launch copy_window(const Attention& a);
// With keys of this width it also norms and rotates the queries, and rotates unsplit results back.
constexpr int kFusedKeyCols = 512;
// Whole results may be staged for tiles, unless the weights have nibbles, or a warp has under 64 columns.
Launch tensor_attention(Attention a, const TensorCores& cores);
Launch warpgroup_attention(Attention a);
Launch tensor_scores(const Indexing& a);
bool has_long_scores(const Indexing& a);
Launch long_scores(const Indexing& a, int64_t most_keys);

}  // namespace spillway
