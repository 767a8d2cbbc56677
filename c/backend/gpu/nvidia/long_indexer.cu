// The indexer's scores for a long span. A block keeps the heads of several rows in shared memory, and a part
// of their keys passes through its registers, so that each key is loaded once for all those heads.
#include "backend/gpu/launch/launches.h"
#include "backend/gpu/nvidia/tile_mma.h"

namespace spillway {

constexpr int kScoreThreads = 128, kKeyCols = 128, kBlockHeads = 256, kPartKeys = 4096;

struct HeadTile {  // half of those heads
    static constexpr Format kOperands = Format::f16;
    static constexpr int kTokens = 128, kFragments = 1, kDepth = kKeyCols / 16, kRunDepth = kDepth;
    static constexpr int kAtomBytes = kTokens * 128, kBytes = 2 * kAtomBytes;
};

constexpr int kWeightsAt = 2 * HeadTile::kBytes;

// A lane loads 16 bytes of a key in turn, and the heads' columns are ordered to match.
template <int kHeads>
DEVICE void share_heads(const Indexing& a, int first_row, int last_row) {
    const auto row_of_head = [&](int i) { return min(first_row + i / kHeads, last_row); };
    const int lane = lane_index(), byte = lane / 8 * 64 + lane % 2 * 32 + lane / 2 % 4 * 4;
#pragma unroll 8
    for (int i = warp_index(); i < kBlockHeads; i += kScoreThreads / kWarpSize) {
        const vec4 four = Vec4s(row_of(a.q, row_of_head(i)) + i % kHeads * kKeyCols)[lane];
        uint8_t* const to = shared_memory() +
                            (i / HeadTile::kTokens * 2 + byte / 128) * HeadTile::kAtomBytes +
                            i % HeadTile::kTokens * 128;
        *Words(to + (byte % 128 ^ i % 8 * 16)) = f16_pair(four.x, four.y);
        *Words(to + ((byte + 16) % 128 ^ i % 8 * 16)) = f16_pair(four.z, four.w);
    }
    for (int i = thread_index(); i < kBlockHeads; i += kScoreThreads)
        Floats(shared_memory() + kWeightsAt)[i] = head_weight(a, row_of_head(i), i % kHeads);
}

template <int kHeads>
static __global__ __launch_bounds__(kScoreThreads, 3) void score_long_span(const IN_PLACE Indexing a) {
    constexpr int kTileRows = HeadTile::kTokens / kHeads, kStepKeys = kScoreThreads / 2;
    const DependentLaunch dependency(a.order);
    const int first_row = a.span_row + block_x() * 2 * kTileRows;
    const int last_row = min(first_row + 2 * kTileRows, a.span_row + a.span_rows) - 1;
    const BatchRow about = a.batch[last_row];
    const int count = scored_keys(a, last_row).count, end = min(count, (block_y() + 1) * kPartKeys);
    if (count <= a.selection.top_k || block_y() * kPartKeys >= count) return;
    float* const scores = scores_of(a, first_row);
    const int64_t stride = *a.row_stride;
    const int own_key = warp_index() * 16 + lane_index() / 4, q = lane_index() % 4;
    uint4 keys[2][kKeyCols / 32];
    const auto load_keys = [&](int first) {
        UNROLLED (half, 2) {
            const auto* key = reinterpret_cast<const uint4*>(
                cached_row(a.keys, about, 0, min(first + own_key + 8 * half, end - 1)));
            UNROLLED (i, kKeyCols / 32) keys[half][i] = key[4 * i + q];
        }
    };
    dependency.await();
    load_keys(block_y() * kPartKeys);
    share_heads<kHeads>(a, first_row, last_row);
    meet_block();
    ROLLED for (int first = block_y() * kPartKeys; first < end; first += kStepKeys) {
        TileWeights<HeadTile> fragments;
        UNROLLED (k, HeadTile::kDepth)
            UNROLLED (half, 2) {
                const uint4& words = keys[half][k / 2];
                fragments[k][0][half] = k % 2 ? words.z : words.x;
                fragments[k][0][2 + half] = k % 2 ? words.w : words.y;
                pin(fragments[k][0][half]);
                pin(fragments[k][0][2 + half]);
            }
        load_keys(first + kStepKeys);
        ROLLED for (int tile = 0; tile < 2; tile++) {
            TileSums<HeadTile> dots = {};
            start_multiplying<HeadTile>(dots, fragments, shared_memory() + tile * HeadTile::kBytes, 0,
                                        HeadTile::kTokens);
            await_sums<HeadTile>(dots);
            const auto* const weights = reinterpret_cast<const float2*>(shared_memory() + kWeightsAt) +
                                        tile * HeadTile::kTokens / 2 + q;
            UNROLLED (r, kTileRows) {
                float sums[2] = {};
                UNROLLED (i, kHeads / 2) {
                    const int n = r * kHeads / 8 + i / 4;
                    sums[i / 2 % 2] = fmaf(i % 2 ? weights[4 * n].y : weights[4 * n].x,
                                           fmaxf(dots[0][n][i % 4], 0), sums[i / 2 % 2]);
                }
                const float sum =
                    warp_sum((q < 2 ? sums[0] : sums[1]) + exchange(q < 2 ? sums[1] : sums[0], 2), 2);
                const int row = tile * kTileRows + r, key = first + own_key + q / 2 * 8;
                if (q % 2 == 0 && first_row + row <= last_row && key < end) scores[row * stride + key] = sum;
            }
        }
    }
}

bool has_long_scores(const Indexing& a) {
    return !a.among.rows && (a.weights.cols == 32 || a.weights.cols == 64);
}

Launch long_scores(const Indexing& a, int64_t most_keys) {
    const Blocks blocks = {ceil_div(int64_t(a.span_rows) * a.weights.cols, kBlockHeads),
                           ceil_div(std::max<int64_t>(most_keys, 1), kPartKeys)};
    return launch_of(handle_of(a.weights.cols == 32 ? score_long_span<32> : score_long_span<64>),
                     {blocks, kScoreThreads, kWeightsAt + kBlockHeads * int(sizeof(float))}, a);
}

}  // namespace spillway
