// x[h] W for many tokens, which folds MLA's keys into its queries. A block turns 128 columns of one head's W
// into BF16 in shared memory, and its warps take 16 tokens at a time. Those columns share their FP8 scales,
// which go into x; MXFP8's go into W. It is bound by writing y.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

constexpr int kTransposeThreads = 256, kBlockTokens = 512, kMostRows = 256;
constexpr int kRowBytes = 2 * kBlockSide + 16;  // eight rows then cover all banks

DEVICE void widen_columns(const GpuWeight& w, int first_row, int rows, int first_col, uint8_t* tile,
                          float* scales) {
    const bool is_fp8 = w.shape.format == Format::fp8;
    for (int i = threadIdx.x; i < rows * (kBlockSide / 8); i += kTransposeThreads) {
        const int row = i / (kBlockSide / 8), col = i % (kBlockSide / 8) * 8;
        const WeightRow r = weight_row(w.shape, w.first, w.phase, first_row + row);
        uint4& to = *reinterpret_cast<uint4*>(tile + row * kRowBytes + 2 * col);
        if (w.shape.format != Format::bf16) {
            const float power = is_fp8 ? 1 : e8m0(r.scales[(first_col + col) / kGroupCols]);
            const uint2 codes = *reinterpret_cast<const uint2*>(r.codes + first_col + col);
            const auto pair = [&](uint two) { return bf16_pair(e4m3(two) * power, e4m3(two >> 8) * power); };
            to = {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
        } else {
            to = *reinterpret_cast<const uint4*>(r.codes + 2 * (first_col + col));
        }
        if (col == 0)
            scales[row] = is_fp8 ? reinterpret_cast<const float*>(r.scales)[first_col / kBlockSide] : 1;
    }
}

static __global__ __launch_bounds__(kTransposeThreads,
                                    2) void multiply_transposed(const IN_PLACE TransposedGemm op) {
    __shared__ float scales[kMostRows];
    const DependentLaunch dependency(op.order);
    const int first_col = blockIdx.x * kBlockSide, head = blockIdx.y, lane = threadIdx.x % kWarpSize,
              pair_col = lane % 4 * 2;
    widen_columns(op.w, head * op.head_rows + op.first_row, op.rows, first_col, shared_memory(), scales);
    __syncthreads();
    dependency.await();
    const uint8_t* tile = shared_memory() + lane % 16 * kRowBytes + lane / 16 * 16;
    const int end = min(op.x.rows, int(blockIdx.z + 1) * kBlockTokens);
    for (int first = blockIdx.z * kBlockTokens + threadIdx.x / kWarpSize * 16; first < end;
         first += kTransposeThreads / 2) {
        const auto x = [&](int half) {
            return row_of(op.x, min(first + half * 8 + lane / 4, end - 1)) + head * (op.x.cols / op.heads) +
                   pair_col;
        };
        const float* const inputs[] = {x(0), x(1)};
        float sums[kBlockSide / 8][4] = {};
#pragma unroll 4
        for (int k = 0; k < op.rows; k += 16) {
            uint tokens[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int row = k + i / 2 * 8;
                const float2 v = *reinterpret_cast<const float2*>(inputs[i % 2] + row);
                tokens[i] = bf16_pair(v.x * scales[row + pair_col], v.y * scales[row + pair_col + 1]);
            }
#pragma unroll
            for (int n = 0; n < kBlockSide / 16; n++) {
                const uint4 b = load_transposed_matrices(tile + k * kRowBytes + n * 32);
                mma_bf16(sums[2 * n], tokens, b.x, b.y);
                mma_bf16(sums[2 * n + 1], tokens, b.z, b.w);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int token = first + lane / 4 + half * 8;
            float* y = row_of(op.y, token) + head * (op.y.cols / op.heads) + first_col + pair_col;
#pragma unroll
            for (int n = 0; n < kBlockSide / 8; n++)
                if (token < end)
                    *reinterpret_cast<float2*>(y + 8 * n) = {sums[n][2 * half], sums[n][2 * half + 1]};
        }
    }
}

bool tensor_cores_can_transpose(const TransposedGemm& op) {
    const auto has_pairs = [&](const GpuTensor& t) {
        return reinterpret_cast<uintptr_t>(t.data) % 8 == 0 && (t.stride | t.cols / op.heads) % 2 == 0;
    };
    const Format format = op.w.shape.format;
    return (format == Format::bf16 || format == Format::fp8 || format == Format::mxfp8) &&
           op.w.shape.cols % kBlockSide == 0 && op.rows % 16 == 0 && op.rows <= kMostRows &&
           has_pairs(op.x) && has_pairs(op.y);
}

Launch tensor_transposed_gemm(const TransposedGemm& op) {
    const Blocks blocks = {op.w.shape.cols / kBlockSide, op.heads, ceil_div(op.x.rows, kBlockTokens)};
    return launch_of(handle_of(multiply_transposed), {blocks, kTransposeThreads, op.rows * kRowBytes}, op);
}

}  // namespace spillway
