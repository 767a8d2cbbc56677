// Latent attention for long spans, on Hopper's warpgroups. A block has 64 queries in shared memory, and keys
// pass through it 64 at a time. Each of its two warpgroups scores half of those keys, and then sums half of
// the values' columns with the shares of all.
#include "backend/gpu/nvidia/attention.h"

namespace spillway {

constexpr int kLatentThreads = 256, kSide = 64;  // of queries, and of keys
constexpr int kAtomBytes = kSide * 128;          // 64 columns of each

template <int kKeyCols>
constexpr int kLatentTileBytes = kKeyCols / 64 * kAtomBytes;

#ifdef SPILLWAY_WARPGROUPS

// Of a byte of a row, as swizzled_matrix wants it.
DEVICE int swizzled(int row, int byte) {
    return byte / 128 * kAtomBytes + row * 128 + (byte % 128 ^ row % 8 * 16);
}

// A warp takes eight, and a lane four of each 128 columns.
template <int kKeyCols>
DEVICE void prepare_queries(const Attention& a, const AttentionBlock& block, uint8_t* tile) {
    constexpr int kFours = (kKeyCols + 127) / 128;
    const int first = 8 * warp_index(), col = 4 * lane_index();
    const float* const own = values_of(a, find_query(a, block, first + lane_index() % 8));
    vec4 values[8][kFours];
    UNROLLED (i, 8) {
        const float* const q = address_of_lane(own, i) + col;
        UNROLLED (j, kFours) values[i][j] = 128 * j + col < kKeyCols ? *Vec4s(q + 128 * j) : vec4(0.0f);
    }
    if constexpr (kKeyCols == kFusedKeyCols) {
        find_turns(a, block.last_row);
        __syncthreads();
        UNROLLED (i, 8) {
            float squares = 0;
            UNROLLED (j, kFours) squares = add_dot(values[i][j], values[i][j], squares);
            const float scale = inverse_rms(warp_sum(squares, kWarpSize), kKeyCols, a.query_eps);
            UNROLLED (j, kFours) values[i][j] = values[i][j] * (a.norms_queries ? scale : 1);
        }
        UNROLLED (j, kFours) {
            if (!turns_before(a, 128 * j + 128)) continue;
            UNROLLED (i, 8) {
                turn_pair(128 * j + col, 1, values[i][j].x, values[i][j].y);
                turn_pair(128 * j + col + 2, 1, values[i][j].z, values[i][j].w);
            }
        }
    }
    UNROLLED (i, 8)
        UNROLLED (j, kFours) {
            const vec4 v = values[i][j];
            if (128 * j + col < kKeyCols)
                *Uvec2s(tile + 2 * j * kAtomBytes + first * 128 + swizzled(i, 2 * col)) = {
                    f16_pair(v.x, v.y), f16_pair(v.z, v.w)};
        }
}

// A warp copies eight keys, which its first lanes have found.
template <int kKeyCols>
DEVICE void fetch_keys(uint8_t* tile, const uint8_t* own_key, bool is_wanted) {
    UNROLLED (i, 2) {
        const int key = 4 * i + lane_index() / 8, piece = lane_index() % 8 * 16;
        const uint8_t* const from = address_of_lane(own_key, key) + piece;
        uint8_t* const to = tile + swizzled(8 * warp_index() + key, piece);
        UNROLLED (atom, kKeyCols / 64) start_copy(to + atom * kAtomBytes, from + atom * 128, is_wanted);
    }
    commit_copies();
}

template <int N>
DEVICE void await_products(float (&sums)[N][4]) {
    wgmma_wait<0>();
    UNROLLED (i, 4 * N) pin(sums[i / 4][i % 4]);
}

// What the other warpgroup has for the lane's two queries.
DEVICE void trade(float (&values)[2]) {
    float2* const traded = shared_array<float2, kLatentThreads / 4, 1>();
    if (threadIdx.x % 4 == 0) traded[threadIdx.x / 4] = {values[0], values[1]};
    __syncthreads();
    const float2 other = traded[threadIdx.x / 4 ^ kLatentThreads / 8];
    values[0] = other.x;
    values[1] = other.y;
}

template <int kKeyCols>
DEVICE void attend_in_warpgroups(const Attention& a) {
    constexpr int kTileBytes = kLatentTileBytes<kKeyCols>;
    const DependentLaunch dependency(a.order);
    const AttentionBlock block = find_block(a, kSide);
    const int group = threadIdx.x / 128, own_query = warp_index() % 4 * 16 + lane_index() / 4;
    uint8_t *const query_tile = shared_memory() + 2 * kTileBytes, *const share_tile = query_tile + kTileBytes;
    const auto tile_of = [](int key) { return shared_memory() + key / kSide % 2 * kTileBytes; };
    const auto find = [&](int key) { return find_key(a, block, key + 8 * warp_index() + lane_index() % 8); };
    Query queries[] = {find_query(a, block, own_query), find_query(a, block, own_query + 8)};
    dependency.await();
    fetch_keys<kKeyCols>(tile_of(0), find(0), true);
    const uint8_t* found = find(kSide);
    prepare_queries<kKeyCols>(a, block, query_tile);
    float sums[32][4] = {};
    ROLLED for (int key = 0; key < block.end; key += kSide) {
        await_copies<0>();
        publish_shared();
        __syncthreads();
        float scores[4][4] = {};
        const uint64_t all_queries = swizzled_matrix(query_tile),
                       own_keys = swizzled_matrix(tile_of(key) + group * kWarpKeys * 128);
        wgmma_begin();
        UNROLLED (k, kKeyCols / 16) {
            const int at = k / 4 * kAtomBytes / 16 + k % 4 * 2;
            warpgroup_mma_f16(scores, all_queries + at, own_keys + at);
        }
        wgmma_commit();
        fetch_keys<kKeyCols>(tile_of(key + kSide), found, key + kSide < block.end);
        found = find(key + 2 * kSide);
        await_products(scores);

        float tops[2], others[2];
        UNROLLED (half, 2)
            others[half] = tops[half] =
                mask_scores(scores, queries[half], half, key + group * kWarpKeys, a.scale * kLog2E);
        trade(others);
        UNROLLED (half, 2) {
            soften(scores, sums, queries[half], half, fmaxf(tops[half], others[half]));
            UNROLLED (n, 4)
                *Words(share_tile +
                       swizzled(own_query + 8 * half, 64 * group + 16 * n + threadIdx.x % 4 * 4)) =
                    f16_pair(scores[n][2 * half], scores[n][2 * half + 1]);
        }
        publish_shared();
        __syncthreads();
        const uint64_t shares = swizzled_matrix(share_tile),
                       values = swizzled_matrix(tile_of(key) + 4 * group * kAtomBytes, kAtomBytes);
        wgmma_begin();
        UNROLLED (k, kSide / 16)
            UNROLLED (part, 2)
                warpgroup_mma_f16_transposed(sums + 16 * part, shares + 2 * k,
                                             values + (2 * part * kAtomBytes + 16 * k * 128) / 16);
        wgmma_commit();
        await_products(sums);
    }
    float totals[2], others[2];
    UNROLLED (half, 2) others[half] = totals[half] = warp_sum(queries[half].total, 4);
    trade(others);
    UNROLLED (half, 2)
        store_sums<kKeyCols == kFusedKeyCols>(a, queries[half], sums, half, 256 * group,
                                              totals[half] + others[half]);
}

#endif

template <int kKeyCols>
static __global__ __launch_bounds__(kLatentThreads) void attend_latents(
    [[maybe_unused]] const IN_PLACE Attention a) {
#ifdef SPILLWAY_WARPGROUPS
    attend_in_warpgroups<kKeyCols>(a);
#endif
}

template <int kKeyCols>
static Launch launch_latents(Attention& a) {
    const Blocks blocks = divide_queries(a, kSide);
    return launch_of(handle_of(attend_latents<kKeyCols>),
                     {blocks, kLatentThreads, 3 * kLatentTileBytes<kKeyCols> + kAtomBytes, true}, a);
}

Launch warpgroup_attention(Attention a) {
    return a.key_cols == 512 ? launch_latents<512>(a) : launch_latents<576>(a);
}

}  // namespace spillway
