// The matmul, for any codec. Few tokens stream the weights through registers, bound by memory; many tokens
// share a panel of decoded weights in the L1 cache, bound by arithmetic. Both sum a row in chunks, lane by
// lane and then across the lanes, so they give the same bits.
#pragma once

#include <bit>

#include "backend/cpu/simd/vector.h"

namespace spillway {
namespace {

// One core keeps more cache lines in flight on several distant streams than on one.
constexpr int kStreams = 4;
constexpr int kTileRows = 4;  // like kStreams, one Quad of sums
constexpr int kPrefetchBytes = 2048, kNearPrefetchBytes = 512;
constexpr int kMaxStreamedTokens = kRegisters == 32 ? 4 : 2;

// A chunk is about 4 kB of a decoded row, so that a panel takes at most half of the L1 cache.
template <class C>
constexpr int64_t kChunkBlocks = 4096 / std::bit_floor(sizeof(typename C::Weights));

template <class C>
int64_t input_bytes(int64_t cols) {
    // An odd number of cache lines keeps the tokens of a tile out of each other's cache sets.
    return (pieces(pieces(cols, C::kCols) * sizeof(typename C::Inputs), 64) | 1) * 64;
}

template <class C>
void prepare(uint8_t* input, const float* x, int64_t cols) {
    auto* block = reinterpret_cast<typename C::Inputs*>(input);
    for (; cols >= C::kCols; cols -= C::kCols) {
        C::encode(block++, x);
        x += C::kCols;
    }
    if (cols == 0) return;
    float padded[C::kCols] = {};
    __builtin_memcpy(padded, x, size_t(cols) * sizeof(float));
    C::encode(block, padded);
}

template <class C>
INLINE const typename C::Inputs* input_of(const MatmulArgs& p, int64_t token) {
    const int64_t row = p.picks ? p.picks[token] : token;
    return reinterpret_cast<const typename C::Inputs*>(p.inputs + row * p.input_stride_bytes);
}

template <class C>
INLINE typename C::Weights decode_block(Row row, int64_t block) {
    return C::decode(from_column<C::kFormat>(row, block * C::kCols));
}

template <class C>
[[gnu::noinline]] typename C::Weights decode_tail(Row row, int64_t cols) {
    const int64_t tail = cols % C::kCols;
    return C::decode(PaddedRow<C::kFormat, C::kCols>(from_column<C::kFormat>(row, cols - tail), tail).row());
}

// Weights are prefetched into the L2 cache far ahead, and into L1 just before their use. Zen 5 decodes a
// tenth faster if they go straight into L1.
template <class C>
INLINE void prefetch_ahead(Row row, int64_t block, bool in_two_steps) {
    const Row at = from_column<C::kFormat>(row, block * C::kCols);
    constexpr int kBlockLines = pieces(code_bytes(C::kFormat, C::kCols), 64);
    UNROLLED (line, kBlockLines) {
        if (in_two_steps) __builtin_prefetch(at.codes + kPrefetchBytes + line * 64, 0, 2);
        __builtin_prefetch(at.codes + (in_two_steps ? kNearPrefetchBytes : kPrefetchBytes) + line * 64);
    }
    if constexpr (has_groups(C::kFormat)) __builtin_prefetch(at.scales + 256);
}

// totals[t] += blocks [begin, end) of kStreams rows.
template <class C, int T>
INLINE void stream_chunk(Quad* totals, const Row* rows, const typename C::Inputs* const* inputs,
                         int64_t begin, int64_t end, int64_t cols) {
    Floats sums[kStreams][T] = {};
    const typename C::Inputs* x[T];
    const int64_t whole = least(end, cols / C::kCols);
    const bool in_two_steps = !is_amd();
    for (int64_t block = begin; block < whole; block++) {
        UNROLLED (t, T) x[t] = inputs[t] + block;
        UNROLLED (r, kStreams) {
            prefetch_ahead<C>(rows[r], block, in_two_steps);
            const typename C::Weights w = decode_block<C>(rows[r], block);
            C::template accumulate<1, T>(sums + r, &w, x);
        }
    }
    if (whole < end) {
        UNROLLED (t, T) x[t] = inputs[t] + whole;
        typename C::Weights w[kStreams];
        for (int r = 0; r < kStreams; r++) w[r] = decode_tail<C>(rows[r], cols);
        C::template accumulate<kStreams, T>(sums, w, x);
    }
    UNROLLED (t, T) totals[t] += sum_lanes(sums[0][t], sums[1][t], sums[2][t], sums[3][t]);
}

template <class C, int T = kMaxStreamedTokens>
void multiply_streamed(const MatmulArgs& p) {
    if constexpr (T > 1)
        if (p.tokens < T) return multiply_streamed<C, T - 1>(p);
    const typename C::Inputs* inputs[T];
    UNROLLED (t, T) inputs[t] = input_of<C>(p, t);
    const int64_t blocks = pieces(p.w.cols, C::kCols), stream_rows = pieces(p.w.rows, kStreams);
    for (int64_t i = 0; i < stream_rows; i++) {
        int64_t index[kStreams];
        Row rows[kStreams];
        UNROLLED (r, kStreams) {
            index[r] = least(r * stream_rows + i, p.w.rows - 1);  // a short stream repeats the last row
            rows[r] = row_of<C::kFormat>(p.w, index[r]);
        }
        Quad totals[T] = {};
        for (int64_t block = 0; block < blocks; block += kChunkBlocks<C>)
            stream_chunk<C, T>(totals, rows, inputs, block, least(blocks, block + kChunkBlocks<C>), p.w.cols);
        UNROLLED (t, T)
            UNROLLED (r, kStreams) p.y[t * p.y_stride + index[r]] = totals[t][r];
    }
}

template <class C>
struct Panel {
    typename C::Weights weights[kChunkBlocks<C>][kTileRows];
    int64_t first_row, rows, first_block, blocks;
};

template <class C>
INLINE void fill_panel(Panel<C>& panel, const Weight& w) {
    const int64_t whole = least(panel.blocks, w.cols / C::kCols - panel.first_block);
    for (int r = 0; r < kTileRows; r++) {
        const Row row = row_of<C::kFormat>(w, panel.first_row + least(r, panel.rows - 1));
        for (int64_t b = 0; b < whole; b++) panel.weights[b][r] = decode_block<C>(row, panel.first_block + b);
        if (whole < panel.blocks) panel.weights[whole][r] = decode_tail<C>(row, w.cols);
    }
}

// Fetches slice `part` of `parts` of the panel that follows, so that its reads hide under this one's work.
template <class C>
INLINE void prefetch_next_panel(const Panel<C>& panel, const Weight& w, int64_t part, int64_t part_lines) {
    const int64_t bytes = code_bytes(C::kFormat, panel.blocks * C::kCols);
    UNROLLED (r, kTileRows) {
        const Row row = from_column<C::kFormat>(row_of<C::kFormat>(w, panel.first_row + kTileRows + r),
                                                panel.first_block * C::kCols);
        for (int64_t i = part * part_lines * 64; i < least(bytes, (part + 1) * part_lines * 64); i += 64)
            __builtin_prefetch(row.codes + i, 0, 2);
        if (has_groups(C::kFormat) && part < 2 * scale_bytes(C::kFormat, 1))
            __builtin_prefetch(row.scales + part * 64, 0, 2);
    }
}

template <class C, int T = C::kTileTokens>
INLINE void multiply_tile(const MatmulArgs& p, const Panel<C>& panel, int64_t token, int64_t tokens) {
    if constexpr (T > 1)
        if (tokens < T) return multiply_tile<C, T - 1>(p, panel, token, tokens);
    Floats sums[kTileRows][T] = {};
    const typename C::Inputs* x[T];
    UNROLLED (t, T) x[t] = input_of<C>(p, token + t) + panel.first_block;
    int64_t b = 0;
    do {
        C::template accumulate<kTileRows, T>(sums, panel.weights[b], x);
        UNROLLED (t, T) x[t]++;
        b++;
    } while (b < panel.blocks);
    Quad totals[T];
    UNROLLED (t, T) totals[t] = sum_lanes(sums[0][t], sums[1][t], sums[2][t], sums[3][t]);
    UNROLLED (t, T) {
        float* y = p.y + (token + t) * p.y_stride + panel.first_row;
        if (panel.rows == kTileRows) {
            const Quad total = (panel.first_block > 0 ? load<Quad>(y) : Quad{}) + totals[t];
            __builtin_memcpy(y, &total, sizeof total);
        } else {
            for (int r = 0; r < panel.rows; r++) y[r] = (panel.first_block > 0 ? y[r] : 0) + totals[t][r];
        }
    }
}

template <class C>
void multiply_panels(const MatmulArgs& p, int64_t first_token, int64_t tokens) {
    const int64_t blocks = pieces(p.w.cols, C::kCols), tiles = pieces(tokens, C::kTileTokens);
    Panel<C> panel;
    for (panel.first_block = 0; panel.first_block < blocks; panel.first_block += kChunkBlocks<C>) {
        panel.blocks = least(kChunkBlocks<C>, blocks - panel.first_block);
        const int64_t lines_per_tile = pieces(code_bytes(C::kFormat, panel.blocks * C::kCols), 64 * tiles);
        for (panel.first_row = 0; panel.first_row < p.w.rows; panel.first_row += kTileRows) {
            panel.rows = least(kTileRows, p.w.rows - panel.first_row);
            fill_panel(panel, p.w);
            for (int64_t tile = 0; tile < tiles; tile++) {
                prefetch_next_panel(panel, p.w, tile, lines_per_tile);
                const int64_t done = tile * C::kTileTokens;
                multiply_tile<C>(p, panel, first_token + done, tokens - done);
            }
        }
    }
}

template <class C>
void multiply(const MatmulArgs& p) {
    if (p.tokens <= kMaxStreamedTokens) return multiply_streamed<C>(p);
    // Tokens go in even batches whose chunk of inputs stays in the L2 cache.
    constexpr int64_t kBatchTokens = kL2Bytes * 5 / 8 / (kChunkBlocks<C> * sizeof(typename C::Inputs));
    const int64_t batch =
        pieces(pieces(p.tokens, pieces(p.tokens, kBatchTokens)), C::kTileTokens) * C::kTileTokens;
    for (int64_t token = 0; token < p.tokens; token += batch)
        multiply_panels<C>(p, token, least(batch, p.tokens - token));
}

template <class C>
constexpr MatmulKernel kMatmul = {
    input_bytes<C>,
    prepare<C>,
    multiply<C>,
    {kFusesMultiplyAdd ? C::kTerms : Terms::unknown, C::kRoundsToBf16, kLanes, kChunkBlocks<C>* C::kCols}};

// Reads memory in the matmul's pattern with almost no arithmetic, to measure the bandwidth.
inline uint32_t stream_read(const uint8_t* memory, int64_t bytes) {
    const int64_t stream_bytes = bytes / kStreams / 64 * 64;
    Ints seen = {};
    for (int64_t line = 0; line < stream_bytes; line += 64) {
        UNROLLED (s, kStreams) {
            const uint8_t* p = memory + s * stream_bytes + line;
            __builtin_prefetch(p + kPrefetchBytes);
            UNROLLED (i, 64 / sizeof(Ints)) seen ^= load<Ints>(p + i * sizeof(Ints));
        }
    }
    uint32_t digest = 0;
    for (int i = 0; i < kLanes; i++) digest ^= uint32_t(seen[i]);
    return digest;
}

}  // namespace
}  // namespace spillway
