// Attention on tensor cores. Queries stay in registers and keys pass through shared memory, 32 at a time.
// A head of over 256 columns is too wide for one warp, so several share 16 queries: each scores a slice of
// the columns, they add up their scores, and each then sums a slice of the values.
#include "backend/gpu/nvidia/attention.h"

namespace spillway {

constexpr int kTileKeys = kWarpKeys;

template <int KeyCols, int ValueCols, int Slices, int Groups>
struct Shape {
    static constexpr int kKeyCols = KeyCols, kSlices = Slices;
    static constexpr int kQueries = 16 * Groups, kThreads = Slices * Groups * kWarpSize;
    static constexpr int kKeySteps = KeyCols / 16 / Slices,
                         kValueSteps = ValueCols / 16 / Slices;  // of a warp
    static constexpr bool kIsLatent = KeyCols >= 512;            // its values are its keys' first columns
    static constexpr int kRowBytes = 2 * KeyCols + 16;           // eight rows then cover all banks
    static constexpr int kValuesAt = kIsLatent ? 0 : kTileKeys * kRowBytes,
                         kStageBytes = kValuesAt + kTileKeys * kRowBytes;
    static constexpr int kSharedBytes = 2 * kStageBytes + (Slices > 1 ? kThreads * 16 * sizeof(float) : 0);
};

// A block for each row of the copy.
static __global__ void narrow(const IN_PLACE Attention a) {
    const DependentLaunch dependency(a.order);
    const int owner = min(int(blockIdx.x) / a.window_step, a.rows - 1), row = a.first_row + owner;
    const int position =
        keys_of(a, a.batch[row], row).last - (a.window_rows - 1 - (int(blockIdx.x) - owner * a.window_step));
    if (position < 0) return;
    const float* from = recent_row(a.window, a.batch[row], position);
    dependency.await();
    const float2 pair = reinterpret_cast<const float2*>(from)[threadIdx.x];
    reinterpret_cast<uint*>(a.narrow_window)[blockIdx.x * blockDim.x + threadIdx.x] =
        f16_pair(pair.x, pair.y);
}

Launch copy_window(const Attention& a) {
    return launch_of(handle_of(narrow), {{narrow_window_rows(a)}, a.key_cols / 2}, a);
}

// Eight threads for each row. Each lane has found one of the keys.
template <class S>
DEVICE void fetch_tile(uint8_t* tile, const Attention& a, const uint8_t* lanes_key) {
#pragma unroll
    for (int i = 0; i < kTileKeys * 8 / S::kThreads; i++) {
        const int k = i * S::kThreads / 8 + threadIdx.x / 8, piece = threadIdx.x % 8 * 16;
        const uint8_t* from = address_of_lane(lanes_key, k) + piece;
        uint8_t* to = tile + k * S::kRowBytes + piece;
#pragma unroll
        for (int at = 0; at < 2 * S::kKeyCols; at += 128) {
            start_copy(to + at, from + at);
            if (!S::kIsLatent)
                start_copy(to + S::kValuesAt + at, from + (a.values.offset_bytes - a.keys.offset_bytes) + at);
        }
    }
}

template <class S>
DEVICE void score_tile(float (&scores)[4][4], const uint (&q)[S::kKeySteps][4], const uint8_t* tile) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    tile +=
        (lane % 8 + lane / 16 * 8) * S::kRowBytes + lane / 8 % 2 * 16 + warp % S::kSlices * S::kKeySteps * 32;
#pragma unroll
    for (int i = 0; i < 2 * S::kKeySteps; i++) {
        const uint4 b = load_matrices(tile + i % 2 * 16 * S::kRowBytes + i / 2 * 32);
        mma_f16(scores[i % 2 * 2], q[i / 2], b.x, b.y);
        mma_f16(scores[i % 2 * 2 + 1], q[i / 2], b.z, b.w);
    }
    if constexpr (S::kSlices > 1) {
        auto* shared = reinterpret_cast<float4(*)[4][kWarpSize]>(shared_memory() + 2 * S::kStageBytes);
#pragma unroll
        for (int n = 0; n < 4; n++)
            shared[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * S::kSlices; i++) {
            const float4 part = shared[warp - warp % S::kSlices + i / 4][i % 4][lane];
            const float values[] = {part.x, part.y, part.z, part.w};
#pragma unroll
            for (int j = 0; j < 4; j++) scores[i % 4][j] = i < 4 ? values[j] : scores[i % 4][j] + values[j];
        }
    }
}

template <class S>
DEVICE void sum_values(float (&sums)[2 * S::kValueSteps][4], const float (&shares)[4][4],
                       const uint8_t* tile) {
    const int lane = threadIdx.x % kWarpSize;
    tile += S::kValuesAt + lane % 16 * S::kRowBytes + lane / 16 * 16 +
            threadIdx.x / kWarpSize % S::kSlices * S::kValueSteps * 32;
#pragma unroll
    for (int k = 0; k < 2; k++) {
        uint p[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            p[i] = f16_pair(shares[2 * k + i / 2][i % 2 * 2], shares[2 * k + i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int n = 0; n < S::kValueSteps; n++) {
            const uint4 b = load_transposed_matrices(tile + k * 16 * S::kRowBytes + n * 32);
            mma_f16(sums[2 * n], p, b.x, b.y);
            mma_f16(sums[2 * n + 1], p, b.z, b.w);
        }
    }
}

// The warp's slice of its queries, as fragments.
template <class S>
DEVICE void load_queries(uint (&q)[S::kKeySteps][4], const Attention& a, const Query (&queries)[2]) {
    const int warp = warp_index(), first_col = warp % S::kSlices * S::kKeySteps * 16 + threadIdx.x % 4 * 2;
    float2 pairs[4 * S::kKeySteps];
    UNROLLED (i, 4 * S::kKeySteps)
        pairs[i] = *reinterpret_cast<const float2*>(values_of(a, queries[i % 2]) + first_col + i / 2 * 8);
    if constexpr (S::kKeyCols == kFusedKeyCols) {
        auto* const shared = reinterpret_cast<float2(*)[8]>(shared_memory() + 2 * S::kStageBytes);
        float squares[2] = {}, scales[2] = {1, 1};
        UNROLLED (i, 4 * S::kKeySteps)
            squares[i % 2] = fmaf(pairs[i].x, pairs[i].x, fmaf(pairs[i].y, pairs[i].y, squares[i % 2]));
        const float2 own = {warp_sum(squares[0], 4), warp_sum(squares[1], 4)};
        if (threadIdx.x % 4 == 0) shared[warp][lane_index() / 4] = own;
        __syncthreads();
        UNROLLED (half, 2) {
            float sum = 0;
            UNROLLED (slice, S::kSlices) {
                const float2 part = shared[warp - warp % S::kSlices + slice][lane_index() / 4];
                sum += half ? part.y : part.x;
            }
            if (a.norms_queries) scales[half] = inverse_rms(sum, S::kKeyCols, a.query_eps);
        }
        UNROLLED (i, 4 * S::kKeySteps) pairs[i] = {pairs[i].x * scales[i % 2], pairs[i].y * scales[i % 2]};
        UNROLLED (part, S::kKeySteps / 4) {
            if (!turns_before(a, first_col / 64 * 64 + 64 * part + 64)) continue;
            UNROLLED (i, 16)
                turn_pair(first_col + 64 * part + i / 2 * 8, 1, pairs[16 * part + i].x,
                          pairs[16 * part + i].y);
        }
    }
    UNROLLED (i, 4 * S::kKeySteps) q[i / 4][i % 4] = f16_pair(pairs[i].x, pairs[i].y);
}

template <class S>
static __global__ __launch_bounds__(S::kThreads) void attend(const IN_PLACE Attention a) {
    const DependentLaunch dependency(a.order);
    const AttentionBlock block = find_block(a, S::kQueries);
    const int first = block.first, end = block.end,
              own_query = warp_index() / S::kSlices * 16 + lane_index() / 4;
    if (first >= end) return;
    Query queries[] = {find_query(a, block, own_query), find_query(a, block, own_query + 8)};
    if constexpr (S::kKeyCols == kFusedKeyCols) find_turns(a, block.last_row);
    dependency.await();
    const auto tile_of = [&](int key) {
        return shared_memory() + (key - first) / kTileKeys % 2 * S::kStageBytes;
    };
    // Keys are found a tile before they are fetched.
    const uint8_t* found = find_key(a, block, first + lane_index());
    const auto fetch = [&](int key) {
        if (key < end) fetch_tile<S>(tile_of(key), a, found);
        commit_copies();
        if (key + kTileKeys < end) found = find_key(a, block, key + kTileKeys + lane_index());
    };
    fetch(first);
    uint q[S::kKeySteps][4];
    load_queries<S>(q, a, queries);
    float sums[2 * S::kValueSteps][4] = {};
    ROLLED for (int key = first; key < end; key += kTileKeys) {
        await_copies<0>();
        __syncthreads();
        fetch(key + kTileKeys);
        float scores[4][4] = {};
        score_tile<S>(scores, q, tile_of(key));
        UNROLLED (half, 2)
            soften(scores, sums, queries[half], half,
                   mask_scores(scores, queries[half], half, key, a.scale * kLog2E));
        sum_values<S>(sums, scores, tile_of(key));
    }
    UNROLLED (half, 2)
        store_sums<S::kKeyCols == kFusedKeyCols>(a, queries[half], sums, half,
                                                 warp_index() % S::kSlices * S::kValueSteps * 16,
                                                 warp_sum(queries[half].total, 4));
}

template <class S>
static Launch launch_shape(Attention& a) {
    const Blocks blocks = divide_queries(a, S::kQueries);
    return launch_of(handle_of(attend<S>), {blocks, S::kThreads, S::kSharedBytes, true}, a);
}

// Rows that select their keys share none, so a block has only one row's queries.
template <int KeyCols>
static Launch launch_width(Attention& a) {
    const bool has_few_queries = a.partials || (a.selection.rows && a.group <= 16);
    constexpr int kValueCols = std::min(KeyCols, 512), kFewSlices = KeyCols > 128 ? 4 : 2,
                  kManySlices = KeyCols > 256 ? 2 : 1;
    return has_few_queries ? launch_shape<Shape<KeyCols, kValueCols, kFewSlices, 1>>(a)
                           : launch_shape<Shape<KeyCols, kValueCols, kManySlices, 8 / kManySlices>>(a);
}

Launch tensor_attention(Attention a, const TensorCores& cores) {
    if (cores.has_warpgroups && a.key_cols >= 512 && !a.partials) return warpgroup_attention(a);
    if (a.key_cols == 256) return launch_width<256>(a);
    if (a.key_cols < 512) return a.key_cols == 64 ? launch_width<64>(a) : launch_width<128>(a);
    return a.key_cols == 512 ? launch_width<512>(a) : launch_width<576>(a);
}

}  // namespace spillway
