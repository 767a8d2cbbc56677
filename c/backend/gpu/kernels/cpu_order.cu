#include "backend/gpu/kernels/cpu_order.h"

#include "backend/gpu/kernels/block_tile.h"

namespace spillway {

constexpr int kBlockRows = kGroupCols;  // so that a block has a whole group of the next matmul's inputs
constexpr int kMostLanes = 16, kRowThreads = 512;

// By a whole warp, whose lanes have the values of 32 columns in a row. Those past `cols` are not stored.
DEVICE void store_prepared(uint8_t* row, int cols, int col, float value, const Arithmetic& arithmetic) {
    if (arithmetic.terms != Terms::integer_groups) {
        const bool is_denormal = fabsf(value) < 0x1p-126f;
        if (arithmetic.rounds_to_bf16) value = is_denormal ? 0 : bf16(to_bf16(value));
        if (col < cols) reinterpret_cast<float*>(row)[col] = value;
        return;
    }
    int top = int(__float_as_uint(value) & INT32_MAX);  // comparing magnitudes as integers keeps a NaN
#pragma unroll
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) top = max(top, exchange(top, mask));
    const float largest = uintBitsToFloat(top);
    row[col] = uint8_t(__float_as_uint(value * int8_multiplier(largest) + kRounder));
    if (col % kGroupCols == 0) reinterpret_cast<float*>(row + cols)[col / kGroupCols] = largest / 127;
}

DEVICE void prepare_row(uint8_t* y, const float* x, int cols, const Arithmetic& arithmetic) {
    in_batches<8>(
        threadIdx.x, int(round_up(cols, kWarpSize)), blockDim.x,
        [&](int col) { return col < cols ? x[col] : 0; },
        [&](int col, float value) { store_prepared(y, cols, col, value, arithmetic); });
}

static __global__ __launch_bounds__(kRowThreads) void prepare(const IN_PLACE Preparation a) {
    const DependentLaunch dependency(a.order);
    dependency.await();
    prepare_row(a.y.data + blockIdx.x * a.y.stride_bytes, row_of(a.x, a.token_of[blockIdx.x]), int(a.x.cols),
                a.arithmetic);
}

Launch prepare_rows(const Preparation& a, int64_t rows) {
    return launch_of(prepare, {blocks_of(rows), kRowThreads}, a);
}

// ---- The terms of device/arithmetic.h. A lane takes every L-th unit of kCols columns: it loads a unit of
// weights, decodes it, and adds its product with a token's inputs to a sum.

template <Format F>
struct IntegerGroups {
    static constexpr int kCols = has_nibbles(F) ? 32 : 16, kWords = kCols / 4, kBatch = 4;
    struct Loaded {
        uint4 codes;
        uint scale;
    };
    struct Decoded {
        uint words[kWords];  // of int8 values
        float scale;
    };

    DEVICE int units(int cols) { return cols / kCols; }

    DEVICE Loaded load(const Weight&, const WeightRow& row, int unit) {
        const int group = unit * kCols / kGroupCols;
        return {load_once(row.codes + unit * 16), F == Format::mxfp4
                                                      ? uint(row.scales[group])
                                                      : reinterpret_cast<const uint16_t*>(row.scales)[group]};
    }

    static constexpr __host__ __device__ uint four_levels(uint first) {
        uint bytes = 0;
        for (uint i = 0; i < 4; i++)
            bytes |= uint(uint8_t(F == Format::q4 ? q4_level(first + i) : e2m1_doubled(first + i))) << 8 * i;
        return bytes;
    }

    // Of the four low nibbles.
    DEVICE uint levels_of(uint nibbles) {
        constexpr uint kLevels[] = {four_levels(0), four_levels(4), four_levels(8), four_levels(12)};
        const uint low_bits = nibbles & 0x7777;
        return pick_bytes(pick_bytes(kLevels[0], kLevels[1], low_bits),
                          pick_bytes(kLevels[2], kLevels[3], low_bits), (nibbles >> 1 & 0x4444) | 0x3210);
    }

    DEVICE Decoded decode(const Loaded& w) {
        const uint codes[] = {w.codes.x, w.codes.y, w.codes.z, w.codes.w};
        Decoded d;
#pragma unroll
        for (int i = 0; i < kWords; i++)
            d.words[i] = has_nibbles(F) ? levels_of(codes[i / 2] >> i % 2 * 16) : codes[i % 4];
        d.scale = F == Format::mxfp4 ? e8m0(w.scale) : bf16(w.scale);
        return d;
    }

    DEVICE float add(float sum, const Decoded& w, const uint8_t* x, int cols, int unit) {
        int total = 0;
#pragma unroll
        for (int i = 0; i < kWords; i += 4) {
            const uint4 v = *reinterpret_cast<const uint4*>(x + unit * kCols + 4 * i);
            const uint inputs[] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int j = 0; j < 4; j++) total = dot_int8(w.words[i + j], inputs[j], total);
        }
        const float step = reinterpret_cast<const float*>(x + cols)[unit * kCols / kGroupCols];
        return fmaf(float(total), w.scale * ((F == Format::mxfp4 ? 0.5f : 1) * step), sum);
    }
};

// 256 times too small.
DEVICE float2 fp8_pair(uint codes) {
    return {from_f16((codes & 0x80) << 8 | (codes & 0x7f) << 7),
            from_f16((codes & 0x8000) | (codes & 0x7f00) >> 1)};
}

DEVICE float add_pair(float sum, const float2& w, const uint8_t* x, int col) {
    const float2 inputs = reinterpret_cast<const float2*>(x)[col / 2];
    return fmaf(w.x, inputs.x, fmaf(w.y, inputs.y, sum));
}

template <Format F>
struct Pairs {
    static constexpr int kCols = 2, kBatch = 8;
    struct Loaded {
        uint codes;
        float scale;
    };
    using Decoded = float2;

    DEVICE int units(int cols) { return cols / kCols; }

    DEVICE Loaded load(const Weight&, const WeightRow& row, int unit) {
        if (F == Format::bf16) return {reinterpret_cast<const uint*>(row.codes)[unit], 1};
        return {reinterpret_cast<const uint16_t*>(row.codes)[unit],
                reinterpret_cast<const float*>(row.scales)[unit * kCols / kBlockSide]};
    }

    DEVICE Decoded decode(const Loaded& w) {
        if (F == Format::bf16) return {bf16(w.codes), bf16(w.codes >> 16)};
        const float2 small = fp8_pair(w.codes);
        return {small.x * (256 * w.scale), small.y * (256 * w.scale)};
    }

    DEVICE float add(float sum, const Decoded& w, const uint8_t* x, int, int unit) {
        return add_pair(sum, w, x, unit * kCols);
    }
};

// Sixteen lanes share a block. In each half of it, four of them share 16 columns, and take their pairs in
// turn.
struct BlockPairs {
    static constexpr int kCols = kBlockSide / kMostLanes, kBatch = 4;
    struct Loaded {
        uint codes[4];
        float scale;
    };
    struct Decoded {
        float2 pairs[4];
        float scale;
    };

    DEVICE int units(int cols) { return (cols + kBlockSide - 1) / kBlockSide * kMostLanes; }

    DEVICE int column(int unit, int pair) {
        const int lane = unit % kMostLanes;
        return unit / kMostLanes * kBlockSide + pair / 2 * 64 + lane / 4 * 16 + pair % 2 * 8 + lane % 4 * 2;
    }

    DEVICE Loaded load(const Weight& w, const WeightRow& row, int unit) {
        Loaded loaded;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const int col = column(unit, pair);
            loaded.codes[pair] = col < w.cols ? *reinterpret_cast<const uint16_t*>(row.codes + col) : 0;
        }
        loaded.scale = reinterpret_cast<const float*>(row.scales)[unit / kMostLanes];
        return loaded;
    }

    DEVICE Decoded decode(const Loaded& w) {
        Decoded d;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const float2 small = fp8_pair(w.codes[pair]);
            d.pairs[pair] = {256 * small.x, 256 * small.y};
        }
        d.scale = w.scale;
        return d;
    }

    DEVICE float add(float sum, const Decoded& w, const uint8_t* x, int cols, int unit) {
        float block = 0;
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            if (column(unit, pair) < cols) block = add_pair(block, w.pairs[pair], x, column(unit, pair));
        return fmaf(block, w.scale, sum);
    }
};

struct Singles {
    static constexpr int kCols = 1, kBatch = 1;
    using Loaded = float;
    using Decoded = float;

    DEVICE int units(int cols) { return cols; }

    static __device__ __noinline__ float value(Format format, WeightRow row, int col) {
        return weight_at({format, row.codes, row.scales}, 0, col);
    }
    DEVICE float load(const Weight& w, const WeightRow& row, int unit) { return value(w.format, row, unit); }
    DEVICE float decode(float w) { return w; }

    DEVICE float add(float sum, float w, const uint8_t* x, int, int unit) {
        return fmaf(w, reinterpret_cast<const float*>(x)[unit], sum);
    }
};

// The CPU adds within each four lanes first, but it transposes integer groups, which reverses that.
DEVICE float sum_lanes(float sum, const Arithmetic& arithmetic) {
    const bool is_transposed = arithmetic.terms == Terms::integer_groups;
    if (!is_transposed) sum = warp_sum(sum, 4);
    for (int mask = arithmetic.lanes / 2; mask >= (is_transposed ? 1 : 4); mask /= 2)
        sum += exchange(sum, mask);
    return sum;
}

// totals[m][t] = rows[m] . x[t]
template <class Codec, int M, int T>
DEVICE void multiply_rows(float (&totals)[M][T], const OrderedGemm& a, const WeightRow (&rows)[M],
                          const uint8_t* const (&x)[T]) {
    const int lanes = a.arithmetic.lanes, cols = int(a.w.cols), units = Codec::units(cols),
              chunk_units = a.arithmetic.chunk_cols / Codec::kCols;
    struct Loaded {
        typename Codec::Loaded of[M];
    };
    const auto load = [&](int unit) {
        Loaded loaded;
#pragma unroll
        for (int m = 0; m < M; m++) loaded.of[m] = Codec::load(a.w, rows[m], unit);
        return loaded;
    };
    ROLLED for (int first = 0; first < units; first += chunk_units) {
        float sums[M][T] = {};
        const auto add = [&](int unit, const Loaded& loaded) {
#pragma unroll
            for (int m = 0; m < M; m++) {
                const typename Codec::Decoded w = Codec::decode(loaded.of[m]);
#pragma unroll
                for (int t = 0; t < T; t++) sums[m][t] = Codec::add(sums[m][t], w, x[t], cols, unit);
            }
        };
        in_batches<(T > 1 ? (Codec::kBatch + 1) / 2 : Codec::kBatch)>(
            first + (threadIdx.x & (lanes - 1)), min(units, first + chunk_units), lanes, load, add);
#pragma unroll
        for (int i = 0; i < M * T; i++) totals[i / T][i % T] += sum_lanes(sums[i / T][i % T], a.arithmetic);
    }
}

template <class Codec, int M, int T>
static __global__ __launch_bounds__(kBlockRows* kMostLanes) void multiply(const IN_PLACE OrderedGemm a) {
    __shared__ float results[T][kBlockRows];
    const DependentLaunch dependency(a.order);
    dependency.await();
    const Tile tile = a.tiles[blockIdx.y];
    if (tile.count == 0) return;
    const int first_row = blockIdx.x * kBlockRows, row = threadIdx.x / a.arithmetic.lanes;
    WeightRow rows[M];
    const uint8_t* x[T];
#pragma unroll
    for (int m = 0; m < M; m++) {
        const Weight w = weight_rows(m == 0 ? a.w : a.up, min(first_row + row, int(a.w.rows) - 1), 1);
        rows[m] = {w.codes + uintptr_t(tile.slot), w.scales + uintptr_t(tile.slot)};
    }
#pragma unroll
    for (int t = 0; t < T; t++)
        x[t] = a.x.data + (tile.first + min(t, tile.count - 1)) / a.pairs_per_input * a.x.stride_bytes;
    float totals[M][T] = {};
    multiply_rows<Codec>(totals, a, rows, x);
#pragma unroll
    for (int t = 0; t < T; t++)
        if (threadIdx.x % a.arithmetic.lanes == t)
            results[t][row] =
                M == 1 ? totals[0][t] : activate<ScalarMath>(totals[0][t], totals[M - 1][t], a.activation);
    __syncthreads();

    const int token = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (token >= tile.count) return;
    uint8_t* y = a.y.data + (tile.first + token) * a.y.stride_bytes;
    store_prepared(y, int(a.w.rows), first_row + lane, results[token][lane],
                   M == 1 ? Arithmetic{Terms::singles} : a.next_arithmetic);
}

// choose(codec) for the codec of these terms and weights.
template <class Choose>
static auto with_codec(Terms terms, Format format, const Choose& choose) {
    if (terms == Terms::singles) return choose(Singles{});
    if (terms == Terms::block_pairs) return choose(BlockPairs{});
    if (format == Format::bf16) return choose(Pairs<Format::bf16>{});
    if (format == Format::fp8) return choose(Pairs<Format::fp8>{});
    if (format == Format::mxfp4) return choose(IntegerGroups<Format::mxfp4>{});
    if (format == Format::q4) return choose(IntegerGroups<Format::q4>{});
    return choose(IntegerGroups<Format::q8>{});
}

Launch ordered_gemm(const OrderedGemm& a, int64_t tiles, int64_t largest_count) {
    const auto kernel = with_codec(a.arithmetic.terms, a.w.format, [&]<class Codec>(Codec) {
        if (largest_count == 1) return a.up.rows ? multiply<Codec, 2, 1> : multiply<Codec, 1, 1>;
        return a.up.rows ? multiply<Codec, 2, kOrderedTileTokens> : multiply<Codec, 1, kOrderedTileTokens>;
    });
    return launch_of(kernel,
                     {blocks_of(ceil_div(a.w.rows, kBlockRows), tiles), kBlockRows * a.arithmetic.lanes}, a);
}

// ---- The mailbox

// A block for each row.
static __global__ __launch_bounds__(kRowThreads) void post(const IN_PLACE Posting a) {
    const DependentLaunch dependency(a.order);
    const Mailbox& m = a.mailbox;
    const float* x = row_of(a.x, blockIdx.x);
    float* host_x = row_of(m.x, blockIdx.x);
    dependency.await();
    in_batches<8>(
        threadIdx.x, int(a.x.cols), kRowThreads, [&](int col) { return x[col]; },
        [&](int col, float value) { host_x[col] = value; });
    ROLLED for (int rank = threadIdx.x; rank < a.top_k; rank += kRowThreads) {
        const int pair = blockIdx.x * a.top_k + rank;
        const int id = m.is_replayed ? load_fresh(m.ids + pair) : a.ids[pair];
        const uint8_t* slot = id < 0 ? nullptr : load_fresh(m.slot_of + id);
        a.tiles[pair] = {slot, pair, slot != nullptr};
        m.row_of[pair] = slot || id < 0 ? Mailbox::kTaken : 0;
        if (m.is_replayed) continue;
        m.ids[pair] = id;
        if (a.next_ids) m.next_ids[pair] = a.next_ids[pair];
    }
    raise(a.signal);
    prepare_row(a.prepared.data + blockIdx.x * a.prepared.stride_bytes, x, int(a.x.cols), m.arithmetic.up);
}

Launch post_to_host(const Posting& a) { return launch_of(post, {blocks_of(a.x.rows), kRowThreads}, a); }

// One thread polls, since each read of the host's memory slows the uploads that are being waited for.
static __global__ __launch_bounds__(kWarpSize) void await_answer(const IN_PLACE Collecting a) {
    const DependentLaunch dependency(a.order);
    const Mailbox& m = a.mailbox;
    dependency.await();
    int host_pairs = 0;
    ROLLED for (int pair = threadIdx.x; pair < m.outputs.rows; pair += kWarpSize) host_pairs +=
        load_fresh(m.row_of + pair) != Mailbox::kTaken;
    if (warp_sum(host_pairs) > 0 && threadIdx.x == 0) await_flag(m.answered);
}

Launch await_host(const Collecting& a) { return launch_of(await_answer, {blocks_of(1), kWarpSize}, a); }

// A block for each pair.
static __global__ __launch_bounds__(kRowThreads) void collect(const IN_PLACE Collecting a) {
    __shared__ int host_row;
    const DependentLaunch dependency(a.order);
    const Mailbox& m = a.mailbox;
    dependency.await();
    if (threadIdx.x == 0) {
        const int pair = blockIdx.x;
        const int row = load_fresh(m.row_of + pair);
        const bool is_uploaded = row == Mailbox::kUploaded;
        a.tiles[pair] = {is_uploaded ? load_fresh(m.uploaded_slots + pair) : nullptr, pair, is_uploaded};
        host_row = row;
    }
    __syncthreads();
    if (host_row == Mailbox::kUploaded)
        prepare_row(a.prepared.data + blockIdx.x * a.prepared.stride_bytes, row_of(a.x, blockIdx.x / a.top_k),
                    int(a.x.cols), m.arithmetic.up);
    if (host_row < 0) return;
    const float* from = row_of(m.host_outputs, host_row);
    float* to = row_of(m.outputs, blockIdx.x);
    in_batches<8>(
        threadIdx.x, int(m.outputs.cols), kRowThreads, [&](int col) { return load_fresh(from + col); },
        [&](int col, float value) { to[col] = value; });
}

Launch collect_from_host(const Collecting& a) {
    return launch_of(collect, {blocks_of(a.mailbox.outputs.rows), kRowThreads}, a);
}

}  // namespace spillway
