// The instructions that a warp runs together. Each lane works out its own fragment.
#include "backend/gpu/cuda/intrinsics.h"

namespace spillway {

// A word has so many values.
template <uint kValues, class Widen>
static void mma(float (&c)[4], const uint (&a)[4], uint b0, uint b1, const Widen& widen) {
    const uint mine[] = {a[0], a[1], a[2], a[3], b0, b1};
    const emulator::Lane* lanes = emulator::meet_warp(mine, sizeof mine);
    const uint g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    constexpr uint kCols = 8 * kValues;
    float rows[2][kCols], cols[2][kCols];
    for (uint i = 0; i < 2 * kCols; i++) {
        const uint side = i / kCols, k = i % kCols, word = k / kValues, shift = k % kValues * 32 / kValues;
        rows[side][k] = widen(lanes[4 * g + word % 4][side + word / 4 * 2] >> shift);
        cols[side][k] = widen(lanes[4 * (2 * q + side) + word % 4][4 + word / 4] >> shift);
    }
    for (uint i = 0; i < 4; i++) {
        double sum = c[i];
        for (uint k = 0; k < kCols; k++) sum += double(rows[i / 2][k]) * cols[i % 2][k];
        c[i] = float(sum);
    }
}

void mma_bf16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma<2>(c, a, b0, b1, [](uint bits) { return bf16(bits); });
}

void mma_f16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma<2>(c, a, b0, b1, [](uint bits) { return f16(bits); });
}

void mma_tf32(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma<1>(c, a, b0, b1, [](uint bits) { return uintBitsToFloat(bits & 0xffffe000); });
}

void mma_fp8(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma<4>(c, a, b0, b1, [](uint bits) { return (bits & 0x7f) == 0x7f ? NAN : e4m3(bits); });
}

static uint4 load(const uint8_t* row, bool transposed) {
    const emulator::Lane* lanes = emulator::meet_warp(reinterpret_cast<const uint4*>(row), sizeof(uint4));
    const uint g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    const auto word = [&](uint i) {
        const auto half = [&](uint r) { return lanes[8 * i + r][g / 2] >> g % 2 * 16 & 0xffff; };
        return transposed ? half(2 * q) | half(2 * q + 1) << 16 : lanes[8 * i + g][q];
    };
    return {word(0), word(1), word(2), word(3)};
}

uint4 load_matrices(const uint8_t* row) { return load(row, false); }
uint4 load_transposed_matrices(const uint8_t* row) { return load(row, true); }

}  // namespace spillway
