// Attention on tensor cores. Queries stay in registers and keys pass through shared memory, 32 at a time.
// A head of over 128 columns is too wide for one warp, so several share 16 queries: each scores a slice of
// the columns, they add up their scores, and each then sums a slice of the values.
#include "backend/gpu/kernels/attention_results.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

constexpr int kTileKeys = 32;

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

// Where key i of a row lies. Each lane finds one of a tile's, a tile before it is needed.
DEVICE const uint8_t* find_key(const Attention& a, const Keys& keys, int row, int i) {
    if (i >= keys.in_window) return key_row(a, a.batch[row], keys, row, blockIdx.y, i);
    return a.narrow_window +
           int64_t((row - a.first_row) * a.window_step + a.window_rows - 1 - i) * a.key_cols * 2;
}

// Eight threads for each row.
template <class S>
DEVICE void fetch_tile(uint8_t* tile, const Attention& a, const uint8_t* lanes_key) {
#pragma unroll
    for (int i = 0; i < kTileKeys * 8 / S::kThreads; i++) {
        const int k = i * S::kThreads / 8 + threadIdx.x / 8, piece = threadIdx.x % 8 * 16;
        const auto* from = reinterpret_cast<const uint8_t*>(
                               __shfl_sync(0xffffffff, reinterpret_cast<uintptr_t>(lanes_key), k)) +
                           piece;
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

struct Query {  // a lane has two: rows g and g + 8 of its warp's fragments
    int row, head;
    bool is_real;
    int end;  // of the keys that it sees
    float top, total;
};

// Turns scores into shares, and scales the sums so far to match.
template <int N>
DEVICE void soften(float (&scores)[4][4], float (&sums)[N][4], Query& query, int half, int first,
                   float scale) {
    float top = query.top;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = first + i / 2 * 8 + int(threadIdx.x) % 4 * 2 + i % 2 < query.end ? score * scale : -INFINITY;
        top = fmaxf(top, score);
    }
    top = warp_max(top, 4);
    if (top != query.top) {
        const float keep = exp2f(query.top - top);
        query.top = top;
        query.total *= keep;
#pragma unroll
        for (int i = 0; i < 2 * N; i++) sums[i / 2][2 * half + i % 2] *= keep;
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        query.total += scores[i / 2][2 * half + i % 2] = exp2f(scores[i / 2][2 * half + i % 2] - top);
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

template <class S>
DEVICE void store_sums(const Attention& a, const Query& query, const float (&sums)[2 * S::kValueSteps][4],
                       int half) {
    const float total = warp_sum(query.total, 4);
    if (!query.is_real) return;
    const int first_col = threadIdx.x / kWarpSize % S::kSlices * S::kValueSteps * 16 + threadIdx.x % 4 * 2;
    float* y = result_of(a, query.row, query.head, block_z());
    const float scale = result_scale(a, query.head, query.top, total);
#pragma unroll
    for (int n = 0; n < 2 * S::kValueSteps; n++)
        *reinterpret_cast<float2*>(y + first_col + n * 8) = {sums[n][2 * half] * scale,
                                                             sums[n][2 * half + 1] * scale};
    if (first_col == 0) store_softmax(a, y, query.top, total);
}

// Late rows see the most, so their blocks start first.
template <class S>
static __global__ __launch_bounds__(S::kThreads) void attend(const IN_PLACE Attention a) {
    const DependentLaunch dependency(a.order);
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize,
              first_query = (grid_x() - 1 - block_x()) * S::kQueries;
    const int last_row = a.first_row + min((first_query + S::kQueries - 1) / a.row_queries, a.rows - 1);
    const Keys keys = keys_of(a, a.batch[last_row], last_row);
    const int first = block_z() * chunk_keys(a, keys.count),
              end = min(keys.count, first + chunk_keys(a, keys.count));
    if (first >= end) return;
    Query queries[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int number = first_query + warp / S::kSlices * 16 + half * 8 + lane / 4;
        const int row = a.first_row + number / a.row_queries, head = number % a.row_queries;
        queries[half] = {min(row, last_row),
                         int(blockIdx.y) * a.group + min(head, a.group - 1),
                         row <= last_row && head < a.group,
                         end - max(last_row - row, 0),
                         -INFINITY,
                         0};
    }
    dependency.await();
    const auto tile_of = [&](int key) {
        return shared_memory() + (key - first) / kTileKeys % 2 * S::kStageBytes;
    };
    // Past the end it is the last key again, which is masked.
    const auto find = [&](int key) { return find_key(a, keys, last_row, min(key + lane, end - 1)); };
    const uint8_t* found = find(first);
    const auto fetch = [&](int key) {
        if (key < end) fetch_tile<S>(tile_of(key), a, found);
        commit_copies();
        if (key + kTileKeys < end) found = find(key + kTileKeys);
    };
    fetch(first);
    uint q[S::kKeySteps][4];
#pragma unroll
    for (int i = 0; i < 4 * S::kKeySteps; i++) {
        const Query& query = queries[i % 2];
        const int col = (warp % S::kSlices * S::kKeySteps + i / 4) * 16 + i / 2 % 2 * 8 + lane % 4 * 2;
        const float2 pair =
            *reinterpret_cast<const float2*>(row_of(a.q, query.row) + query.head * S::kKeyCols + col);
        q[i / 4][i % 4] = f16_pair(pair.x, pair.y);
    }
    float sums[2 * S::kValueSteps][4] = {};
#pragma unroll 1
    for (int key = first; key < end; key += kTileKeys) {
        await_copies<0>();
        __syncthreads();
        fetch(key + kTileKeys);
        float scores[4][4] = {};
        score_tile<S>(scores, q, tile_of(key));
#pragma unroll
        for (int half = 0; half < 2; half++) soften(scores, sums, queries[half], half, key, a.scale * kLog2E);
        sum_values<S>(sums, scores, tile_of(key));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) store_sums<S>(a, queries[half], sums, half);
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
    if constexpr (KeyCols > 128) {
        constexpr int kValueCols = std::min(KeyCols, 512);
        return has_few_queries ? launch_shape<Shape<KeyCols, kValueCols, 4, 1>>(a)
                               : launch_shape<Shape<KeyCols, kValueCols, 2, 4>>(a);
    } else {
        return has_few_queries ? launch_shape<Shape<KeyCols, KeyCols, 2, 1>>(a)
                               : launch_shape<Shape<KeyCols, KeyCols, 1, 8>>(a);
    }
}

Launch tensor_attention(Attention a) {
    if (a.key_cols == 256) return launch_width<256>(a);
    if (a.key_cols < 512) return a.key_cols == 64 ? launch_width<64>(a) : launch_width<128>(a);
    return a.key_cols == 512 ? launch_width<512>(a) : launch_width<576>(a);
}

}  // namespace spillway
