// The ops that read a sequence's past, in float32.
#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/delta_rule.comp"
#include "backend/gpu/kernels/float_attention.comp"
#include "backend/gpu/kernels/float_scores.comp"
#include "backend/gpu/kernels/merge_chunks.comp"
#include "backend/gpu/kernels/select_best.comp"

namespace spillway {

constexpr int kAttentionThreads = 128;

bool has_lone_queries(const Attention& a) {
    constexpr int kMostSharers = 4;
    return a.partials && a.group <= kMostSharers && a.key_cols <= 128 && fragments_can_attend(a) &&
           a.window_rows == 0 && !a.selection.rows;
}

static KernelHandle attention_kernel(int key_cols, bool is_plain) {
    if (is_plain)
        return key_cols == 64 ? handle_of<kernels::float_attention<64, true>>()
                              : handle_of<kernels::float_attention<128, true>>();
    return key_cols <= 128 ? handle_of<kernels::float_attention<128, false>>()
                           : handle_of<kernels::float_attention<kMaxKeyWidth, false>>();
}

Launch float_attention(const Attention& a, bool is_plain) {
    const Blocks blocks = {ceil_div(int64_t(a.rows) * a.heads, 4), 1, a.partials ? kMaxChunks : 1};
    return launch_of(attention_kernel(a.key_cols, is_plain), {blocks, kAttentionThreads}, a);
}

Launch merge_chunks(const Attention& a) {
    return launch_of(
        handle_of<kernels::merge_chunks<>>(),
        {{ceil_div(a.value_cols, 4 * kAttentionThreads), a.heads, a.rows}, kAttentionThreads, 0, true}, a);
}

bool fragments_can_attend(const Attention& a) {
    const bool latent = (a.key_cols == 512 || a.key_cols == 576) && a.value_cols == 512 &&
                        a.keys.offset_bytes == a.values.offset_bytes;
    const bool plain =
        (a.key_cols == 64 || a.key_cols == 128 || a.key_cols == 256) && a.value_cols == a.key_cols;
    return (latent || plain) && a.keys.format == kF16 && has_aligned_rows(a.q) && has_aligned_rows(a.y) &&
           has_aligned_rows(a.window.x);
}

// A block's queries share their keys, so it spans rows only where each sees one key more than the last.
Blocks divide_queries(Attention& a, int block_queries) {
    const bool spans_rows = !a.partials && !a.selection.rows && a.window_rows == 0 &&
                            a.keys.ratio_bits == 0 && a.rotation.pairs == 0;
    a.row_queries = spans_rows ? a.group : int(round_up(a.group, block_queries));
    a.spans_rows = spans_rows;
    return {ceil_div(int64_t(a.rows) * a.row_queries, block_queries), a.heads / a.group,
            a.partials ? kMaxChunks : 1};
}

bool fragments_can_score(const Indexing& a) {
    return a.keys.format == kF16 && a.keys.width == 128 && a.weights.cols <= 64 && has_aligned_rows(a.q);
}

Launch float_scores(const Indexing& a) {
    return launch_of(handle_of<kernels::float_scores<>>(), {{a.rows, ceil_div(256, a.rows)}, 128}, a);
}

Launch select_best(const Indexing& a) {
    return launch_of(handle_of<kernels::select_best<false>>(), {{a.rows}, 512}, a);
}

Launch select_candidates(Indexing a, const GpuSelection& candidates) {
    a.selection = candidates;
    return launch_of(handle_of<kernels::select_best<true>>(), {{a.rows}, 512}, a);
}

// A block that has its multiprocessor alone gets more registers.
static KernelHandle whole_delta_kernel(bool is_long, bool has_room) {
    if (!is_long) return handle_of<kernels::delta_rule<128, true>>();
    return has_room ? handle_of<kernels::delta_rule<128, true, 1>>()
                    : handle_of<kernels::delta_rule<128, true, 2>>();
}

Launch delta_rule(const DeltaRule& a, int64_t spans, bool is_long, int multiprocessors) {
    const Blocks blocks = {a.heads, spans, ceil_div(a.dim, kDeltaCols)};
    const bool is_whole = a.dim == 128 && std::ranges::all_of(std::array{a.q, a.k, a.v}, has_aligned_rows) &&
                          (a.decay.cols == a.heads || has_aligned_rows(a.decay));
    const KernelHandle kernel =
        is_whole       ? whole_delta_kernel(is_long, blocks.x * blocks.y * blocks.z <= multiprocessors)
        : a.dim <= 128 ? handle_of<kernels::delta_rule<128, false>>()
                       : handle_of<kernels::delta_rule<kMaxRecurrentDim, false>>();
    return launch_of(kernel, {blocks, kDeltaThreads}, a);
}

}  // namespace spillway
