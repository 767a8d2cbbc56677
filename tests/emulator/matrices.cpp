// The instructions that a warp runs together. Each lane works out its own fragment.
#include "backend/gpu/cuda/intrinsics.h"

namespace spillway {

template <class Widen>
static void mma(float (&c)[4], const uint (&a)[4], uint b0, uint b1, const Widen& widen) {
    const uint mine[] = {a[0], a[1], a[2], a[3], b0, b1};
    const emulator::Lane* lanes = emulator::meet_warp(mine, sizeof mine);
    const uint g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    float rows[2][16], cols[2][16];
    for (uint i = 0; i < 32; i++) {
        const uint side = i / 16, k = i % 16;
        rows[side][k] = widen(lanes[4 * g + k / 2 % 4][side + k / 8 * 2] >> k % 2 * 16);
        cols[side][k] = widen(lanes[4 * (2 * q + side) + k / 2 % 4][4 + k / 8] >> k % 2 * 16);
    }
    for (uint i = 0; i < 4; i++) {
        double sum = c[i];
        for (uint k = 0; k < 16; k++) sum += double(rows[i / 2][k]) * cols[i % 2][k];
        c[i] = float(sum);
    }
}

void mma_bf16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma(c, a, b0, b1, [](uint bits) { return bf16(bits); });
}

void mma_f16(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
    mma(c, a, b0, b1, [](uint bits) { return f16(bits); });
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
