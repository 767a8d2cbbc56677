// The ops that a forward pass is recorded as. Each comment is the contract for every backend.
// An op names no position or page: those come with the batch, so a recorded list can be replayed.
// operands.h says what each op reads and writes.
#pragma once

#include <array>
#include <span>
#include <variant>

#include "base/memory.h"
#include "device/arithmetic.h"
#include "device/batch.h"

namespace spillway {

struct Tensor {  // float32 activations
    float* data = nullptr;
    int64_t rows = 0, cols = 0;
    int64_t stride = 0;  // floats from one row to the next
};

inline float* row_of(const Tensor& t, int64_t row) { return t.data + row * t.stride; }
inline Tensor columns(const Tensor& t, int64_t first, int64_t count) {
    return {t.data + first, t.rows, count, t.stride};
}

// Rows lie an odd number of cache lines apart, so that a column does not crowd into one cache set.
constexpr int64_t padded_stride(int64_t cols) { return (ceil_div(cols, 16) | 1) * 16; }

inline Tensor take_tensor(Arena& arena, int64_t rows, int64_t cols) {
    return {take<float>(arena, rows * padded_stride(cols)), rows, cols, padded_stride(cols)};
}

using Vector = std::span<const float>;  // a small weight: a gain, a bias

// Limits of the backends' fixed buffers; models refuse a config that exceeds them.
constexpr int64_t kMaxWidth = 1 << 20;  // of any matrix
constexpr int64_t kMaxKeyWidth = 1024;
constexpr int64_t kMaxRecurrentDim = 256;
constexpr int64_t kMaxConvTaps = 16;
constexpr int64_t kMaxResidualBlocks = 1024;
constexpr int64_t kMaxExperts = 4096;
constexpr int64_t kMaxIndexerHeads = 256;
constexpr int64_t kMaxIndexerWidth = 512;
constexpr int64_t kMaxChosenKeys = 16384;
constexpr int64_t kMaxStreams = 16;

// y[t] = scale * table[token t]
struct EmbedOp {
    Tensor y;
    Weight table;
    float scale;
};

struct NgramTable;

// y[t] = the rows of the table that the tokens up to t choose, side by side. No device gets it: the runtime
// reads the rows from the drive, and has the CPU decode them.
struct LookupOp {
    Tensor y;
    const NgramTable* table;
};

// y[i] = x[output row i]
struct PickOutputsOp {
    Tensor y, x;
};

// y = scale * x, added to y if `add`. y may be x.
struct ScaleOp {
    Tensor y, x;
    float scale;
    bool add;
};

// y *= sigmoid(gate), or silu(gate). A gate of one column applies to the whole row. If the gate is wider than
// y, the last columns of each of its heads are used.
struct GateOp {
    Tensor y, gate;
    int64_t heads = 1;
    bool is_silu = false;
};

// y = gain * x / sqrt(mean(x^2) + eps), over each run of `width` columns. The gain is for one run or for the
// whole row, and an empty one is 1. If x is wider than y, each of its runs is wider too, and only the first
// `width` columns of each are used.
struct RmsNormOp {
    Tensor y, x;
    int64_t width;
    Vector gain;
    float eps;
};

// y = gain * (x - mean) / sqrt(variance + eps) + bias
struct LayerNormOp {
    Tensor y, x;
    Vector gain, bias;
    float eps;
};

// y[i] = x w[i]^T for matrices of one format. Unless `exact`, x may be rounded to 16-bit floats, or for
// quantised weights to int8 per 32 values or to FP8.
struct MatmulOp {
    static constexpr int kMaxMatrices = 8;
    Tensor x;
    std::array<Tensor, kMaxMatrices> y;
    std::array<Weight, kMaxMatrices> w;
    int matrices;
    bool exact;
    bool is_last_reader = false;  // no later op reads x; the plan sets this
};

// A matmul with its own matrix W for each head. w is [heads * head_rows, cols], and W is `rows` rows of head
// h, from `first_row` on. x and y hold equal slices for the heads, and the op may use only the leading
// columns of each.
struct HeadMatmulOp {
    Tensor y, x;
    Weight w;
    int64_t heads, first_row, rows;
    bool transposed;  // y[h] = x[h] W, rather than x[h] W^T
    bool exact;
    bool is_last_reader = false;
};

// For each head, y's last `width` columns = x's last `width` columns.
struct CopyHeadTailsOp {
    Tensor y, x;
    int64_t heads, width;
};

// Attention over depth. With v ranging over the D-wide blocks of `bank` and x:
//   y = sum of softmax(rmsnorm(v, gain) . query) * v
struct MixResidualsOp {
    Tensor y, bank, x;
    Vector gain, query;
    float eps;
};

// Hyper-connections: the residual is M streams, side by side. `mix`, [M + M + M M], is first divided by
// sqrt(mean(streams^2) + norm_eps), as if it had been projected from normed streams. Then:
//   pre = sigmoid(mix scale[0] + base) + eps;  post = post_scale sigmoid(mix scale[1] + base) + post_eps
//   C = softmax of each row of (mix scale[2] + base) + eps, then its columns and rows normalised in turn
// y = sum of pre[j] * streams[j], unless it has no data, and mix becomes [pre, post, C]. A mix of 2 M columns
// has no C, and one of M columns only pre.
struct ReadStreamsOp {
    Tensor y, streams, mix;
    Vector base, scale;
    int64_t sinkhorn_rounds;
    float eps, norm_eps;
    float post_scale = 2, post_eps = 0;
};

// In place: streams[k] = post[k] * x + sum over j of C[j, k] * streams[j]. A mix without C leaves the streams
// unmixed. One of M columns holds logits, and post = 2 sigmoid(mix).
struct WriteStreamsOp {
    Tensor streams, x, mix;
};

// y = sum of weights[j] * streams[j]; without weights, the mean. Weights as wide as the streams are the
// logits of a gate for each channel, and count by their sigmoids.
struct SumStreamsOp {
    Tensor y, streams, weights;
};

// Adds `value` to each stream, gated by how well the stream matches its key. With rms over one stream's D
// columns:
//   a = sum of (rms(streams[j]) stream_gain[j]) (rms(keys[j]) key_gain[j]) / sqrt(D)
//   y[j] = sigmoid(sign(a) sqrt(max(|a|, 1e-6))) * value, added to y if `add`. y may be the streams.
struct GateStreamsOp {
    Tensor y, streams, keys, value;
    Vector stream_gain, key_gain;  // [M, D]
    float eps;
    bool add;
};

// Pair i of the 2n columns from `first_col` of a head is rotated by the angle position * frequencies[i].
struct Rotation {
    Vector frequencies;  // [n]
    int64_t head_cols, first_col;
    bool interleaved;  // pair i is (2i, 2i + 1), rather than (i, i + n)
};

// In place.
struct RopeOp {
    Tensor x;
    Rotation rotation;
};

// Stores each row of x, [heads, width], at its position.
struct AppendOp {
    Tensor x;
    Paged cache;
};

// The rows of this step, and the ring that has those before them. Ops that look back read both; the ring
// is brought up to date after them, by RememberOp.
struct Recent {
    Tensor x;
    Ring ring;
};

inline const float* recent_row(const Recent& recent, const Span& span, int64_t position) {
    if (position < span.position) return ring_row(recent.ring, span, position);
    return row_of(recent.x, span.first_row + position - span.position);
}

struct RememberOp {
    Recent recent;
};

// y[t] = the row of position t - 1, or zeros at position 0.
struct PreviousOp {
    Tensor y;
    Recent recent;
};

// Pools each block of r = cache.ratio positions that the step completes into one row of the cache. The values
// are weighted channel by channel with softmax(gates + position_bias), summed, normed, and rotated to the
// block's first position. If values have twice the cache's width, their first half is pooled into the next
// block. Missing gates or bias count as zeros. Without a gain there is no norm, and without frequencies no
// rotation.
struct CompressOp {
    Recent values, gates;
    Vector position_bias;  // [r, values.x.cols]
    Vector gain;
    float eps;
    Rotation rotation;
    Paged cache;
    // Optional. The row that completes a block gets the block's result before rotation, and other rows zeros.
    Tensor y = {};
    bool is_pooled = false;  // `values` is the y of another CompressOp, so only a block's last row is read
};

// For each row of the batch, the cached rows that it attends to. Its visible rows are divided into *pools* of
// `pool` consecutive rows, followed by a tail of at least `least_tail` rows. It attends to the whole tail and
// to at most top_k pools, which `rows` lists in ascending order.
struct Selection {
    int32_t* rows;  // [batch rows, top_k]; null selects all
    int64_t top_k;
    int64_t pool = 1, least_tail = 0;
};

inline int64_t whole_pools(const Selection& selection, int64_t visible) {
    return std::max<int64_t>(visible - selection.least_tail, 0) / selection.pool;
}

// How many of the visible rows are not selected.
inline int64_t dropped_rows(const Selection& selection, int64_t visible) {
    if (!selection.rows) return 0;
    return std::max<int64_t>(whole_pools(selection, visible) - selection.top_k, 0) * selection.pool;
}

// How many of a span's first rows still select all their visible rows, in a cache with a row for each
// position.
inline int64_t rows_that_select_all(const Selection& selection, const Span& span) {
    const int64_t most_visible = (selection.top_k + 1) * selection.pool + selection.least_tail - 1;
    return selection.rows ? std::clamp<int64_t>(most_visible - span.position, 0, span.rows) : span.rows;
}

// The i-th cached row that a row of the batch has selected.
inline int64_t selected_row(const Selection& selection, int64_t batch_row, int64_t dropped, int64_t i) {
    const int64_t pool = selection.pool;
    if (dropped == 0 || i >= selection.top_k * pool) return i + dropped;
    return selection.rows[batch_row * selection.top_k + i / pool] * pool + i % pool;
}

// Selects by score(s) = sum over h of weights[h] * max(0, q[h] . keys[s]), the lower s on a tie. Scores are
// taken in the slices that the batch asks for, which changes no bit. Each key stands for one of the
// selection's pools. An indexer can also list candidates, so that a later one scores only those keys. The
// candidates' pools hold at least top_k keys.
struct IndexerOp {
    Selection selection;
    Tensor q, weights;  // weights without data are ones, and still have a column for each head
    Paged keys;
    Selection candidates = {};  // output: the pools of keys whose best scores are highest
    Selection among = {};       // or input: an earlier indexer's candidates, to choose from
};

// y[h] = softmax(scale * q[h] . keys) values, over the selected positions up to the row's own. Consecutive
// heads share a cached head. Of a cached value only the first y.cols / heads columns count, so both can be
// one cache.
struct AttentionOp {
    Tensor y, q;
    Paged keys, values;
    float scale;
    Selection selection = {};
};

// The same with one cached head that is both key and value, over the selected rows of `cache` (if it has
// a width) and the last `window_rows` positions of `window`. exp(sinks[h]) joins the softmax's sum. Queries
// and the window may be rounded to the cache's format, even if it has no width.
struct SparseAttentionOp {
    Tensor y, q;
    int64_t heads;
    Paged cache;
    Selection selection;
    Recent window;
    int64_t window_rows;
    Vector sinks;  // may be empty
    float scale;
    bool sees_span = false;  // every row's window ends at the last position of its span, not at its own

    // Only if results are as wide as queries: each query may first be RMS-normed without a gain, and rotated
    // to its position. The values were rotated too, so each result is then rotated back.
    bool norms_queries = false;
    float query_eps = 0;
    Rotation rotation = {};
};

// y[t] = silu(sum over j of taps[c, j] * x[t - (n - 1 - j) dilation]) for each channel c; x is zero before
// the start.
struct ShortConvOp {
    Tensor y;
    Recent input;
    Vector taps;  // [channels, n]
    int64_t dilation = 1;
};

// Kimi Delta Attention. For each head, with S [key, value] and z = decay + decay_bias:
//   q /= |q| sqrt(dim);  k /= |k|
//   g = lower_bound * sigmoid(exp(a_log) z), or -exp(a_log) softplus(z) if lower_bound is 0
//   S = diag(exp g) S;  S += k (sigmoid(beta) (v - S^T k))^T;  y = S^T q
// Gated DeltaNet is the same with one column of z for each head, and consecutive heads that share a q and a
// k.
struct DeltaRuleOp {
    Tensor y, q, k, v, decay, beta;
    Vector decay_bias, a_log;
    float lower_bound;
    Recurrent state;
};

enum class Scoring { sigmoid, softmax, sqrt_softplus };

struct Routing {
    Scoring scoring;
    int64_t top_k;
    bool normalize;
    float scale;
    // The experts form `groups` equal groups, each scored by the sum of its two best. Only experts of the
    // best `kept_groups` groups can be chosen.
    int64_t groups = 1, kept_groups = 1;
};

// With s = scoring(logits): chooses the top_k of s + bias, best first, the lower id on a tie. A weight is
// scale * s, over the sum of the chosen s if `normalize`. A row that is not finite, or whose table
// names no expert, gets ids of -1.
struct RouteOp {
    int32_t* ids;    // [rows, top_k]
    float* weights;  // [rows, top_k]
    Tensor logits;
    Vector bias;  // may be empty
    Routing routing;
    const uint8_t* table;  // if not null, int64 [vocab, top_k]: the token alone chooses
    int64_t vocab;
};

inline int64_t table_entry(const uint8_t* table, int64_t index) {  // it may be unaligned
    int64_t id;
    __builtin_memcpy(&id, table + index * sizeof id, sizeof id);
    return id;
}

// Where a GPU has all of a layer's experts: in banks of 2^bits slots, since an allocation may be limited.
struct ExpertBanks {
    static constexpr int kMost = 16;
    std::array<const uint8_t*, kMost> starts = {};
    int bits = 0;
    bool are_listed = false;  // a slot has only the addresses of an expert that lies elsewhere
};

// y[t] = sum over rank of weights[t, rank] * experts[ids[t, rank]](x[t]). By itself it is a dense MLP; routed
// experts are a DispatchOp and a CombineOp. The CPU gets none of the three, but jobs of the expert service.
struct ExpertsOp {
    Tensor y, x;
    std::span<const Expert> experts;  // of one shape
    Activation activation;
    int64_t top_k;
    const int32_t* ids;    // [rows, top_k]; null for one expert that every row takes, with weight 1
    const float* weights;  // [rows, top_k]
    int64_t layer;         // for the error message if an id is -1
    bool exact;
    ExpertBanks banks = {};
};

// Through a mailbox, a GPU that has only some of a layer's experts hands the others to the host in the middle
// of a recorded graph. Everything but `outputs` lies in pinned memory that both can address.
struct Mailbox {
    const uint8_t* const* slot_of = nullptr;  // for each expert, where the GPU has it, or null
    ExpertArithmetic arithmetic = {};
    Tensor outputs = {};  // a row for each pair

    // The GPU fills these in, and then sets `posted` to 1.
    Tensor x = {};
    int32_t *ids = nullptr, *next_ids = nullptr;
    bool is_replayed = false;   // the host has written both lists, and the GPU follows them
    int32_t* row_of = nullptr;  // for each pair: kTaken if the GPU computes it, else 0
    volatile uint32_t* posted = nullptr;

    // The host computes the other pairs, and writes each one's row of `host_outputs` to `row_of`. Or it
    // uploads a pair's expert instead, and writes kUploaded there and the slot to `uploaded_slots`. Then it
    // sets `answered` to 1.
    static constexpr int32_t kTaken = -1, kUploaded = -2;
    const uint8_t** uploaded_slots = nullptr;
    Tensor host_outputs = {};
    volatile uint32_t* answered = nullptr;
};

inline bool is_open(const Mailbox& mailbox) { return mailbox.arithmetic.up.terms != Terms::unknown; }

// Starts the call. A GPU that has all the experts does the whole of it, and one with a mailbox its part.
struct DispatchOp {
    ExpertsOp call;
    const int32_t* next_ids;  // [rows, top_k]: a guess at the next layer's choice; may be null
    Mailbox mailbox = {};
};

// After it, the call's y is complete.
struct CombineOp {
    ExpertsOp call;
    Mailbox mailbox = {};
};

// y[t] = sum over rank of weights[t, rank] * outputs[row_of[t, rank]], added to y if `add`. A row of -1 is
// left out.
struct SumPairsOp {
    Tensor y, outputs;
    const int32_t* row_of;
    const float* weights;
    int64_t top_k;
    bool add;
};

using Op = std::variant<EmbedOp, PickOutputsOp, ScaleOp, GateOp, RmsNormOp, LayerNormOp, MatmulOp,
                        HeadMatmulOp, CopyHeadTailsOp, MixResidualsOp, ReadStreamsOp, WriteStreamsOp,
                        SumStreamsOp, GateStreamsOp, RopeOp, AppendOp, RememberOp, CompressOp, IndexerOp,
                        AttentionOp, SparseAttentionOp, ShortConvOp, DeltaRuleOp, RouteOp, ExpertsOp,
                        DispatchOp, CombineOp, SumPairsOp, PreviousOp, LookupOp>;

}  // namespace spillway
