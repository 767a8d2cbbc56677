// Gemm in float32, for every format and shape. A thread takes eight columns at a time.
#include "backend/gpu/kernels/block_tile.h"

namespace spillway {

constexpr int kThreads = 256, kUnitCols = 8;

struct Unit {
    float values[kUnitCols];
};

// Rows of whole, aligned units.
template <Format F>
struct AlignedCodec {
    DEVICE Format format(Format) { return F; }

    DEVICE Unit weights(Format, const WeightRow& row, int unit, int) {
        const uint8_t* codes = row.codes + unit * int(code_bytes(F, kUnitCols));
        Unit w;
        if constexpr (has_nibbles(F)) {
            const uint word = *reinterpret_cast<const uint*>(codes);
            const float scale = group_scale(row, unit);
#pragma unroll
            for (int i = 0; i < kUnitCols; i++) w.values[i] = nibble_value(word >> 4 * i) * scale;
        } else if constexpr (F == Format::fp8 || F == Format::q8) {
            const uint2 words = *reinterpret_cast<const uint2*>(codes);
            const float scale = group_scale(row, unit);
#pragma unroll
            for (int i = 0; i < kUnitCols; i++)
                w.values[i] = byte_value((i < 4 ? words.x : words.y) >> i % 4 * 8) * scale;
        } else {
            const uint4 a = load_once(codes), b = F == Format::f32 ? load_once(codes + 16) : a;
            const uint words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
            for (int i = 0; i < kUnitCols; i++) {
                const uint half = words[i / 2] >> i % 2 * 16;
                w.values[i] = F == Format::f32    ? uintBitsToFloat(words[i])
                              : F == Format::bf16 ? bf16(half)
                                                  : from_f16(half);
            }
        }
        return w;
    }

    DEVICE Unit inputs(const uint8_t* row, int unit, int) {
        const float4 a = reinterpret_cast<const float4*>(row)[2 * unit],
                     b = reinterpret_cast<const float4*>(row)[2 * unit + 1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    // Small floats are placed at the top of an f16's exponent and mantissa, where they read too small.
    DEVICE float nibble_value(uint code) {
        return F == Format::q4 ? float(q4_level(code)) : 16384 * from_f16((code & 8) << 12 | (code & 7) << 9);
    }

    DEVICE float byte_value(uint code) {
        return F == Format::q8 ? float(int8_t(code))
                               : 256 * from_f16((code & 0x80) << 8 | (code & 0x7f) << 7);
    }

    DEVICE float group_scale(const WeightRow& row, int unit) {
        if constexpr (F == Format::fp8)
            return reinterpret_cast<const float*>(row.scales)[unit / (kBlockSide / kUnitCols)];
        const int group = unit / (kGroupCols / kUnitCols);
        return F == Format::mxfp4 ? e8m0(row.scales[group])
                                  : bf16(reinterpret_cast<const uint16_t*>(row.scales)[group]);
    }
};

// Any format and width, a value at a time. Past the end of a row, both sides are zero.
struct AnyCodec {
    DEVICE Format format(Format given) { return given; }

    static __device__ __noinline__ float value(Format format, WeightRow row, int col) {
        return weight_at({format, row.codes, row.scales}, 0, col);
    }

    DEVICE Unit weights(Format format, const WeightRow& row, int unit, int cols) {
        Unit w;
#pragma unroll
        for (int i = 0; i < kUnitCols; i++)
            w.values[i] = unit * kUnitCols + i < cols ? value(format, row, unit * kUnitCols + i) : 0;
        return w;
    }

    DEVICE Unit inputs(const uint8_t* row, int unit, int cols) {
        Unit x;
#pragma unroll
        for (int i = 0; i < kUnitCols; i++)
            x.values[i] =
                unit * kUnitCols + i < cols ? reinterpret_cast<const float*>(row)[unit * kUnitCols + i] : 0;
        return x;
    }
};

// choose(codec) for the codec of this format.
template <class Choose>
static auto with_codec(Format format, bool aligned, const Choose& choose) {
    if (!aligned) return choose(AnyCodec{});
    if (format == Format::f32) return choose(AlignedCodec<Format::f32>{});
    if (format == Format::f16) return choose(AlignedCodec<Format::f16>{});
    if (format == Format::bf16) return choose(AlignedCodec<Format::bf16>{});
    if (format == Format::mxfp4) return choose(AlignedCodec<Format::mxfp4>{});
    if (format == Format::fp8) return choose(AlignedCodec<Format::fp8>{});
    if (format == Format::q8) return choose(AlignedCodec<Format::q8>{});
    return choose(AlignedCodec<Format::q4>{});
}

// `splits` threads, a whole number of warps, walk R rows together for T tokens. Gated, half are up's.
template <class Codec, int T, int R>
static __global__ __launch_bounds__(kThreads) void multiply(const IN_PLACE Gemm p) {
    __shared__ float partials[T][R][kThreads / kWarpSize];
    const DependentLaunch dependency(p.order);
    if (p.experts.are_fresh) dependency.await();
    const BlockTile s = locate(p);
    if (s.count == 0) return;
    const Format format = Codec::format(p.format);
    const int part = threadIdx.x & (p.splits - 1), group_rows = p.gated ? R / 2 : R;
    WeightRow rows[R];
#pragma unroll
    for (int r = 0; r < R; r++) {
        rows[r] = weight_row(
            p, s, format, r >= group_rows,
            s.first_row + threadIdx.x / p.splits * group_rows + (r < group_rows ? r : r - group_rows));
        if (T == 1 && dependency.waits && !p.experts.are_fresh)
            for (int at = part * 128; at < code_bytes(format, p.cols); at += p.splits * 128)
                prefetch(rows[r].codes + at);
    }
    dependency.await();
    const uint8_t* x[T];
#pragma unroll
    for (int t = 0; t < T; t++) x[t] = input_row(p, s, t);

    struct Units {
        Unit w[R], first_token;
    };
    float sums[T][R] = {};
    const auto load = [&](int unit) {
        Units u;
#pragma unroll
        for (int r = 0; r < R; r++) u.w[r] = Codec::weights(format, rows[r], unit, p.cols);
        u.first_token = Codec::inputs(x[0], unit, p.cols);
        return u;
    };
    in_batches<(T > 1 || std::is_same_v<Codec, AnyCodec> ? 1
                : R > 1                                  ? 2
                                                         : 4)>(
        part, (p.cols + kUnitCols - 1) / kUnitCols, p.splits, load, [&](int unit, const Units& u) {
#pragma unroll
            for (int t = 0; t < T; t++) {
                const Unit inputs = t == 0 ? u.first_token : Codec::inputs(x[t], unit, p.cols);
#pragma unroll
                for (int i = 0; i < R * kUnitCols; i++)
                    sums[t][i % R] = fmaf(u.w[i % R].values[i / R], inputs.values[i / R], sums[t][i % R]);
            }
        });
#pragma unroll
    for (int i = 0; i < T * R; i++) {
        const float sum = warp_sum(sums[i / R][i % R]);
        if (threadIdx.x % kWarpSize == 0) partials[i / R][i % R][threadIdx.x / kWarpSize] = sum;
    }
    __syncthreads();

    const int token = threadIdx.x / p.block_rows, row = threadIdx.x % p.block_rows,
              warps = p.splits / kWarpSize;
    if (token >= T) return;
    const auto total = [&](int r) {
        float sum = 0;
        for (int warp = 0; warp < warps; warp++) sum += partials[token][r][row / group_rows * warps + warp];
        return sum;
    };
    const float y = total(row % group_rows);
    store_result(p, s, token, s.first_row + row,
                 p.gated ? activate<ScalarMath>(y, total(row % group_rows + group_rows), p.activation) : y);
}

dim3 divide_grid(Gemm& p) {
    constexpr int kMaxTileGroupBits = 3;
    if (p.gated) p.matrix_count = 1;
    int blocks = 0;
    for (Matrix& m : std::span(p.matrices, p.matrix_count))
        m.first_block = std::exchange(blocks, blocks + int(ceil_div(m.rows, p.block_rows)));
    // A single token's experts share nothing, and each is best read in one run.
    while (p.tokens > 1 && p.tile_group_bits < kMaxTileGroupBits && 1 << p.tile_group_bits < p.tiles)
        p.tile_group_bits++;
    return blocks_of(blocks << p.tile_group_bits, ceil_div(p.tiles, 1 << p.tile_group_bits), p.heads);
}

static bool is_aligned(const void* p, int64_t stride_bytes) {
    return (reinterpret_cast<uintptr_t>(p) | uintptr_t(stride_bytes)) % sizeof(float4) == 0;
}

Launch float_gemm(Gemm p, bool many_tokens) {
    constexpr int kRows = 4, kBusyThreads = 1 << 15, kFewRows = 256;
    int64_t rows = 0;
    for (const Matrix& m : std::span(p.matrices, p.matrix_count)) rows += m.rows * p.heads;
    p.splits = kWarpSize;  // and more for a matrix that would leave the device idle
    while (!many_tokens && !p.experts.tiles && !p.experts.ids && p.splits < kThreads &&
           rows / kRows * p.splits < kBusyThreads && 2 * p.splits * kUnitCols <= p.cols)
        p.splits *= 2;
    // A small matrix is read again for each token, from the cache, rather than by few blocks for all.
    if (!many_tokens && !p.gated && !p.experts.tiles && !p.experts.ids && rows <= kFewRows) {
        p.tiles = p.tokens;
        p.tile_tokens = 1;
    }
    const bool one_token = p.tokens == 1 || p.tile_tokens == 1,
               one_row = one_token && !p.gated && rows <= kFewRows;
    p.block_rows = kThreads / p.splits * (one_row ? 1 : p.gated ? kRows / 2 : kRows);
    const bool aligned = p.cols % kUnitCols == 0 && is_aligned(p.x.data, p.x.stride_bytes | p.x_head_bytes);
    const auto kernel = with_codec(p.format, aligned, [&]<class Codec>(Codec) {
        return one_row     ? multiply<Codec, 1, 1>
               : one_token ? multiply<Codec, 1, kRows>
                           : multiply<Codec, kFewTileTokens, kRows>;
    });
    const dim3 blocks = divide_grid(p);
    return launch_of(kernel, {blocks, kThreads, 0, one_token && p.splits > kWarpSize}, p);
}

constexpr int kRowSplits = 16;

struct Transposed {
    LaunchOrder order;
    HeadMatmulOp op;
    int splits;  // neighbouring threads that share a unit of columns, and take its rows in turn
};

template <class Codec, int T>
static __global__ __launch_bounds__(kThreads) void multiply_transposed(const IN_PLACE Transposed a) {
    const DependentLaunch dependency(a.order);
    const HeadMatmulOp& op = a.op;
    const Format format = Codec::format(op.w.format);
    const int cols = int(op.w.cols), units = (cols + kUnitCols - 1) / kUnitCols,
              all_units = int(op.heads) * units;
    const int index = int(blockIdx.y * kThreads + threadIdx.x) / a.splits, part = threadIdx.x % a.splits;
    const int head = min(index, all_units - 1) / units, unit = index % units, first = blockIdx.x * T;
    const int64_t first_row = head * (op.w.rows / op.heads) + op.first_row;
    Weight all = op.w;
    all.format = format;
    const Weight w = weight_rows(all, first_row, op.rows);
    const auto row_at = [&](uint row) {
        return WeightRow{w.codes + row * uint(code_bytes(format, cols)),
                         w.scales + uint(scale_row(format, w.phase, row)) * uint(scale_bytes(format, cols))};
    };
    for (int row = part; T == 1 && unit % 8 == 0 && row < op.rows; row += a.splits)
        prefetch(row_at(row).codes + code_bytes(format, unit * kUnitCols));
    dependency.await();
    const float* x[T];
#pragma unroll
    for (int t = 0; t < T; t++)
        x[t] = row_of(op.x, min(first + t, int(op.x.rows) - 1)) + head * (op.x.cols / op.heads);
    float sums[T][kUnitCols] = {};
    struct Term {
        Unit w;
        float x[T];
    };
    const auto load = [&](int row) {
        Term term = {Codec::weights(format, row_at(row), unit, cols), {}};
#pragma unroll
        for (int t = 0; t < T; t++) term.x[t] = x[t][row];
        return term;
    };
    in_batches<(std::is_same_v<Codec, AnyCodec> ? 1
                : T > 1                         ? 2
                        : 6)>(part, int(op.rows), a.splits, load, [&](int, const Term& term) {
#pragma unroll
        for (int i = 0; i < T * kUnitCols; i++) {
            float& sum = sums[i / kUnitCols][i % kUnitCols];
            sum = fmaf(term.w.values[i % kUnitCols], term.x[i / kUnitCols], sum);
        }
    });
    float* y = row_of(op.y, first) + head * (op.y.cols / op.heads) + unit * kUnitCols;
#pragma unroll
    for (int i = 0; i < T * kUnitCols; i++) {
        const int t = i / kUnitCols, col = i % kUnitCols;
        const float sum = a.splits > 1 ? warp_sum(sums[t][col], kRowSplits) : sums[t][col];
        if (part == 0 && index < all_units && first + t < op.y.rows && unit * kUnitCols + col < cols)
            y[t * op.y.stride + col] = sum;
    }
}

Launch transposed_gemm(const HeadMatmulOp& op, bool many_tokens) {
    const int splits = many_tokens ? 1 : kRowSplits;
    const auto kernel = with_codec(op.w.format, op.w.cols % kUnitCols == 0, [&]<class Codec>(Codec) {
        return op.x.rows == 1 ? multiply_transposed<Codec, 1> : multiply_transposed<Codec, kFewTileTokens>;
    });
    const int64_t threads = op.heads * ceil_div(op.w.cols, kUnitCols) * splits;
    return launch_of(kernel,
                     {blocks_of(ceil_div(op.x.rows, kFewTileTokens), ceil_div(threads, kThreads)), kThreads},
                     Transposed{{}, op, splits});
}

}  // namespace spillway
