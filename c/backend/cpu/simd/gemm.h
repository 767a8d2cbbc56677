// The GEMM for long spans: its blocking for the caches, around any microkernel.
//
// A panel is a few rows of weights by one chunk of columns, decoded into the L1 cache, where every tile of
// tokens meets it. The tiles' inputs are packed into the L2 cache a slab of chunks at a time, and the sums of
// a band of panels wait there between slabs. A sum adds its chunks in order, so of all these sizes only the
// chunk's decides its bits.
//
// A microkernel has a Codec for its inputs; kPanelRows, kChunkBlocks, kTileTokens and kTokenMultiple; and:
//   decode(Panel&, source)
//   pack(Inputs&, p, tile, chunk)                    from the prepared rows
//   multiply(Sums&, panel, inputs, tokens, blocks)   adds to the sums
//   store(y, y_stride, sums, tokens, rows)
#pragma once

#include "backend/cpu/simd/matmul.h"

namespace spillway {
namespace {

struct Range {  // of tokens, chunks or a codec's blocks
    int64_t first, count;
};

// The i-th run of `size` among `total`.
constexpr Range nth_range(int64_t i, int64_t size, int64_t total) {
    return {i * size, least(size, total - i * size)};
}

// A panel's worth of weights. Decoding a row fetches the same part of the next panel's scales into the L2
// cache.
struct Source {
    Weight w;             // it may have too few rows, and the last then stands in for the rest
    Range chunk;          // of blocks
    int64_t next_scales;  // the distance in bytes
};

template <Format F>
INLINE Row source_row(const Source& s, int64_t index, int64_t col) {
    const Row row = from_column<F>(row_of<F>(s.w, least(index, s.w.rows - 1)), col);
    if constexpr (has_groups(F)) __builtin_prefetch(row.scales + s.next_scales, 0, 2);
    return row;
}

template <class C, int Blocks>
INLINE void decode_rows(typename C::Weights (*rows)[Blocks], int64_t first, int64_t count,
                        const Source& source) {
    const Source s = source;  // a copy, so that the compiler knows that the stores do not change it
    const int64_t col = s.chunk.first * C::kCols, cols = s.w.cols - col;
    for (int64_t r = 0; r < count; r++) {
        const Row row = source_row<C::kFormat>(s, first + r, col);
        if (cols >= Blocks * C::kCols) {
            UNROLLED (b, Blocks) rows[r][b] = decode_block<C>(row, b);
        } else {
            for (int64_t b = 0; b < cols / C::kCols; b++) rows[r][b] = decode_block<C>(row, b);
            if (cols % C::kCols > 0) rows[r][cols / C::kCols] = decode_tail<C>(row, cols);
        }
    }
}

// Whether a block's sums must be multiplied by Weights::scale.
template <class C>
constexpr bool kScalesBlocks = sizeof(typename C::Weights) > sizeof(typename C::Inputs);

template <class K>
struct Gemm {
    static constexpr int64_t kCacheBytes = 256 << 10;  // for the inputs, and again for the sums
    static constexpr int64_t kMaxTiles = pieces(kMaxGemmTokens, K::kTileTokens);
    static constexpr int64_t kInputTiles = round_up_to(kCacheBytes / sizeof(typename K::Inputs), kMaxTiles);
    static constexpr int64_t kSumTiles = round_up_to(kCacheBytes / sizeof(typename K::Sums), kMaxTiles);

    const MatmulArgs& p;
    int64_t blocks, tiles, tile_tokens;
    alignas(64) typename K::Panel panel;
    typename K::Inputs inputs[kInputTiles];  // [chunk, tile]
    typename K::Sums sums[kSumTiles];        // [panel, tile]

    explicit Gemm(const MatmulArgs& args)
        : p(args),
          blocks(pieces(p.w.cols, K::Codec::kCols)),
          tiles(pieces(p.tokens, K::kTileTokens)),
          tile_tokens(round_up_to(pieces(p.tokens, tiles), K::kTokenMultiple)) {}

    Range tile(int64_t i) const { return nth_range(i, tile_tokens, p.tokens); }
    Range chunk(int64_t i) const { return nth_range(i, K::kChunkBlocks, blocks); }
};

template <class K>
void pack_slab(Gemm<K>& g, Range slab) {
    for (int64_t t = 0; t < g.tiles; t++)
        for (int64_t c = 0; c < slab.count; c++)
            K::pack(g.inputs[c * g.tiles + t], g.p, g.tile(t), g.chunk(slab.first + c));
}

struct Distance {  // to the panel that is decoded next
    int64_t panels, chunks;
};

// The codes of the next panel's slab. A core stalls if it asks for many lines at once, so they are fetched
// a few before each tile, which then hides their wait. Each stream takes its rows in the order of memory.
struct NextCodes {
    const uint8_t* row;  // of the first stream
    int64_t stride, row_bytes, stream_rows, tile_lines;
    int64_t offset = 0;
};

INLINE void prefetch_for_tile(NextCodes& next) {
    for (int64_t i = 0; i < next.tile_lines; i++) {
        UNROLLED (s, kStreams)
            __builtin_prefetch(next.row + s * next.stream_rows * next.stride + next.offset, 0, 2);
        next.offset += 64;
        if (next.offset < next.row_bytes) continue;
        next.offset = 0;
        next.row += next.stride;
    }
}

template <class K>
void multiply_slab(Gemm<K>& g, typename K::Sums* sums, int64_t panel, Range slab, Distance next) {
    constexpr int64_t kChunkCols = K::kChunkBlocks * K::Codec::kCols;
    const MatmulArgs& p = g.p;
    const Format format = p.w.format;
    const Range rows = nth_range(panel, K::kPanelRows, p.w.rows);
    Source source = {weight_rows(p.w, rows.first, rows.count),
                     {},
                     next.panels * K::kPanelRows * scale_bytes(format, p.w.cols) +
                         next.chunks * scale_bytes(format, kChunkCols)};
    constexpr int64_t kStreamRows = K::kPanelRows / kStreams;
    const int64_t slab_bytes = code_bytes(format, least(p.w.cols, slab.count * kChunkCols));
    NextCodes codes = {source.w.codes + next.panels * K::kPanelRows * code_bytes(format, p.w.cols) +
                           (slab.first + next.chunks) * code_bytes(format, kChunkCols),
                       code_bytes(format, p.w.cols), slab_bytes, kStreamRows,
                       pieces(pieces(slab_bytes, 64) * kStreamRows, slab.count * g.tiles)};
    for (int64_t c = 0; c < slab.count; c++) {
        source.chunk = g.chunk(slab.first + c);
        const bool is_last = source.chunk.first + source.chunk.count == g.blocks;
        K::decode(g.panel, source);
        for (int64_t t = 0; t < g.tiles; t++) {
            const Range tile = g.tile(t);
            float* y = p.y + tile.first * p.y_stride + rows.first;
            if (source.chunk.first == 0) sums[t] = {};
            for (int64_t i = 0; i < tile.count && is_last; i++)
                UNROLLED (line, K::kPanelRows / 16) __builtin_prefetch(y + i * p.y_stride + 16 * line, 1, 2);
            prefetch_for_tile(codes);
            K::multiply(sums[t], g.panel, g.inputs[c * g.tiles + t], tile.count, source.chunk.count);
            if (is_last) K::store(y, p.y_stride, sums[t], tile.count, rows.count);
        }
    }
}

template <class K>
void gemm(const MatmulArgs& p) {
    Gemm<K> g(p);
    const int64_t chunks = pieces(g.blocks, K::kChunkBlocks), panels = pieces(p.w.rows, K::kPanelRows);
    const int64_t slab_chunks = pieces(chunks, pieces(chunks, Gemm<K>::kInputTiles / g.tiles));
    // With one slab no sums wait, so the inputs are packed once for all the panels.
    const bool sums_wait = slab_chunks < chunks;
    const int64_t band_panels = sums_wait ? Gemm<K>::kSumTiles / g.tiles : panels;
    for (int64_t b = 0; b * band_panels < panels; b++) {
        const Range band = nth_range(b, band_panels, panels);
        for (int64_t s = 0; s * slab_chunks < chunks; s++) {
            const Range slab = nth_range(s, slab_chunks, chunks);
            const Distance after_band = slab.first + slab.count < chunks
                                            ? Distance{1 - band.count, slab.count}
                                            : Distance{1, -slab.first};
            pack_slab(g, slab);
            for (int64_t i = 0; i < band.count; i++)
                multiply_slab(g, g.sums + (sums_wait ? i * g.tiles : 0), band.first + i, slab,
                              i + 1 < band.count ? Distance{1, 0} : after_band);
        }
    }
}

}  // namespace
}  // namespace spillway
