// How a Gemm for many tokens gets its operands, and stores its results. A block has 32 to 128 tokens and 128
// or 256 rows of packed weights, and both pass through a ring of stages in shared memory. Each four lanes
// copy the rows that they will unpack themselves, and all share the tokens. Experts are one launch, since
// each tile names its own.
//
// Every shape of tile adds a row's columns in the same order, so a token's bits do not depend on the shape.
#pragma once

#include "backend/gpu/nvidia/codecs.h"
#include "backend/gpu/nvidia/tile_mma.h"

namespace spillway {

// A warp has `Fragments` of 16 rows, and so a lane twice as many rows. A stage has `Cols` columns. Its
// *depth* is how many fragments lie side by side in those, each against 32 bytes of a token.
template <class WeightCodec, bool IsFp8, int Tokens, int Fragments, int Threads, int Cols, int SharedBytes>
struct TileShape {
    using Codec = WeightCodec;
    static constexpr bool kIsFp8 = IsFp8;  // the tokens are, rather than BF16
    static constexpr Format kOperands = IsFp8 ? Format::fp8 : Format::bf16;
    static constexpr int kTokens = Tokens, kFragments = Fragments, kThreads = Threads, kCols = Cols;
    static constexpr int kLaneRows = 2 * Fragments, kRows = Threads / 4 * kLaneRows;
    static constexpr int kSteps = Cols / (4 * Codec::kLaneCols);
    static constexpr int kDepth = Cols / (IsFp8 ? 32 : 16), kStepDepth = kDepth / kSteps;

    // The scales of q8 and q4 do not fit the weights, so each *run* of the columns that share one is
    // multiplied alone.
    static constexpr bool kHasRuns = kHasBf16Scales<Codec>;
    static constexpr int kRuns = kHasRuns ? Cols / kGroupCols : 1, kRunDepth = kDepth / kRuns;

    static constexpr int kAtoms = kDepth / 4, kAtomBytes = Tokens * 128;
    static constexpr int kTokenBytes = kAtoms * kAtomBytes;

    static constexpr int kRowScaleBytes =
        Codec::kFormat == Format::bf16 ? 0 : std::max<int>(4, Codec::scale_offset(kSteps));
    static constexpr int kCodeBytes = kSteps * kRows * 64, kWeightBytes = kCodeBytes + kRows * kRowScaleBytes;
    static constexpr int kStages = std::min(4, SharedBytes / (kTokenBytes + kWeightBytes));
    static constexpr int kBlocksAtOnce = kRows * Tokens > 128 * 128 ? 1 : kRows* Tokens > 128 * 32 ? 2 : 3;
};

// A lane's results are neighbours, and are stored together. Gated, that is in the order of their staging.
template <class S>
DEVICE int first_result(const Gemm& p, const BlockTile& s) {
    return s.first_row + thread_index() / 4 * (p.gated ? S::kFragments : S::kLaneRows);
}

// A lane's rows 2 f and 2 f + 1 make fragment f. Gated, the second is up's.
template <class S>
DEVICE WeightRow lane_row(const Gemm& p, const BlockTile& s, int i) {
    const int result = first_result<S>(p, s) + (p.gated ? i / 2 : i);
    return weight_row(p, s, p.gated && i % 2, p.gated ? column_staged_at(p.staged.staging, result) : result);
}

// A lane's part in the ring. It calls `await` and then `advance` for each stage.
template <class S>
struct StageRing {
    static constexpr int kCopiedTokens = S::kThreads / 8;  // at once

    const uint8_t *codes[S::kLaneRows], *scales, *tokens[S::kTokens / kCopiedTokens];
    int count, term_stages, stages;  // each term of the inputs meets the same weights
    int weight_stage = 0, slot = 0;

    DEVICE StageRing(const Gemm& p, const BlockTile& s, const DependentLaunch& dependency)
        : count(s.count), term_stages(p.shape.cols / S::kCols), stages(p.terms * term_stages) {
        UNROLLED (i, S::kLaneRows) codes[i] = lane_row<S>(p, s, i).codes + threadIdx.x % 4 * 16;
        scales = lane_row<S>(p, s, threadIdx.x % S::kLaneRows).scales;
        UNROLLED (i, S::kTokens / kCopiedTokens)
            tokens[i] = input_row(p, s, i * kCopiedTokens + threadIdx.x / 8) + threadIdx.x % 8 * 16;
        fetch_weights(0, 0);
        dependency.await();
        ROLLED for (int stage = 0; stage < S::kStages - 1; stage++) {
            fetch_tokens(stage, stage);
            fetch_weights(stage + 1, stage + 1);
        }
    }

    // All slots' tokens come first, since those must be aligned.
    static DEVICE uint8_t* tokens_in(int slot) { return shared_memory() + slot * S::kTokenBytes; }
    static DEVICE uint8_t* weights_in(int slot) { return tokens_in(S::kStages) + slot * S::kWeightBytes; }

    // The 16 bytes that this lane of the warp copies. With runs they are read as matrices, so that a lane
    // gets a word of each of its row's four pieces; both sides then use all banks.
    static DEVICE uint8_t* codes_in(int slot, int step, int i, uint lane) {
        const uint place = S::kHasRuns ? lane % 4 * 8 + (lane / 4 + lane % 4 * 2) % 8 : lane;
        return weights_in(slot) +
               ((step * S::kLaneRows + i) * S::kThreads + threadIdx.x / kWarpSize * kWarpSize + place) * 16;
    }

    static DEVICE uint8_t* scales_in(int slot, int i) {
        return weights_in(slot) + S::kCodeBytes + (threadIdx.x / 4 * S::kLaneRows + i) * S::kRowScaleBytes;
    }

    DEVICE void fetch_weights(int to, int stage) {
        const uint first_step = weight_stage * S::kSteps, lane = threadIdx.x % 4;
        UNROLLED (i, S::kLaneRows)
            UNROLLED (step, S::kSteps)
                start_copy_ahead(codes_in(to, step, i, lane_index()), codes[i] + (first_step + step) * 64,
                                 stage < stages);
        if constexpr (S::kRowScaleBytes > 0)
            start_cached_copy<S::kRowScaleBytes>(scales_in(to, lane),
                                                 scales + S::Codec::scale_offset(first_step),
                                                 (stage < stages) & (lane < S::kLaneRows));
        commit_copies();
        weight_stage = weight_stage + 1 == term_stages ? 0 : weight_stage + 1;
    }

    // Tokens beyond the last are whatever the slot holds, and their sums are never stored.
    DEVICE void fetch_tokens(int to, uint stage) const {
        const int wanted = int(stage) < stages ? count : 0;
        uint8_t* const first =
            tokens_in(to) + threadIdx.x / 8 * 128 + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
        UNROLLED (i, S::kTokens / kCopiedTokens)
            UNROLLED (atom, S::kAtoms)
                start_copy(first + atom * S::kAtomBytes + i * kCopiedTokens * 128,
                           tokens[i] + (stage * S::kAtoms + atom) * 128,
                           i * kCopiedTokens + thread_index() / 8 < wanted);
        commit_copies();
    }

    DEVICE Packed read(int step, int i) const {
        using Codec = typename S::Codec;
        if (S::kHasRuns)
            return {load_matrices(codes_in(slot, step, i, lane_index() % 8 * 4 + lane_index() / 8))};
        return {
            *reinterpret_cast<const uint4*>(codes_in(slot, step, i, lane_index())),
            load_scale<Codec>(scales_in(slot, i) + Codec::scale_offset(step) + lane_scale_offset<Codec>())};
    }

    // The warp then has its weights in `slot`. The tokens are whole once all warps have come this far.
    DEVICE void await() const {
        await_copies<2 * S::kStages - 3>();
        __syncwarp();
    }

    // Once the warp has read its weights, and the block has left the stage before. So weights run a stage
    // further ahead than tokens.
    DEVICE void advance(int stage) {
        fetch_tokens(slot == 0 ? S::kStages - 1 : slot - 1, stage + S::kStages - 1);
        fetch_weights(slot, stage + S::kStages);
        slot = slot + 1 == S::kStages ? 0 : slot + 1;
    }
};

// The lane's i-th token lies i / 2 * 8 + i % 2 after its first.
template <class S>
DEVICE void store_results(const Gemm& p, const BlockTile& s, const TileSums<S>& sums) {
    const auto sum = [&](int i, int row) { return sums[row / 2][i / 2][row % 2 * 2 + i % 2]; };
    const int first_token = threadIdx.x % 4 * 2, tokens = s.count - first_token;
    const int first = first_result<S>(p, s), rows = p.matrices[s.matrix].rows - first;
    if (rows <= 0) return;
    if (p.gated) {
        using Hidden = std::conditional_t<S::kFragments == 1, uint16_t, uint>;
        const QuickActivation quick(p.activation);
        uint8_t* const y = row_of(p.staged.rows, s.first + first_token) + 2 * first;
        UNROLLED (i, S::kTokens / 4) {
            const int token = i / 2 * 8 + i % 2;
            const auto hidden = [&](int f) { return quick(sum(i, 2 * f), sum(i, 2 * f + 1)); };
            if (token < tokens)
                *reinterpret_cast<Hidden*>(y + token * uint(p.staged.rows.stride_bytes)) =
                    Hidden(bf16_pair(hidden(0), hidden(S::kFragments - 1)));
        }
        return;
    }
    struct alignas(4 * S::kLaneRows) Results {
        float values[S::kLaneRows];
    };
    uint8_t* const y = Address(result_row(p, s, first_token) + first);
    const auto stride_bytes = uint(p.matrices[s.matrix].y.stride_bytes);
    const bool is_whole = rows >= S::kLaneRows && (uintptr_t(y) | stride_bytes) % sizeof(Results) == 0;
    UNROLLED (i, S::kTokens / 4) {
        const int token = i / 2 * 8 + i % 2;
        Results results;
        UNROLLED (r, S::kLaneRows) results.values[r] = sum(i, r);
        float* const to = Floats(y + token * stride_bytes);
        if (token < tokens && is_whole) *reinterpret_cast<Results*>(to) = results;
        UNROLLED (r, S::kLaneRows)
            if (token < tokens && !is_whole && r < rows) to[r] = results.values[r];
    }
}

}  // namespace spillway
