// What the instructions of the real amdgcn.h compute. Where each element of a matrix lies follows the
// formulas of AMD's matrix instruction calculator, for v_wmma_f32_16x16x16_f16 and v_mfma_f32_16x16x16_f16.
#pragma once

#include <cassert>

#include "instructions.h"

namespace spillway {

inline uint pick_bytes(uint a, uint b, uint selector) {
    uint picked = 0;
    for (int bit = 0; bit < 32; bit += 8) {
        assert(uint8_t(selector >> bit) < 8);  // the others give constants
        picked |= uint(uint8_t((uint64_t(b) << 32 | a) >> uint8_t(selector >> bit) * 8)) << bit;
    }
    return picked;
}

// An operand has 8 words on RDNA 3, 4 on RDNA 4, and 2 on CDNA.
template <int kWords, int kSums>
void multiply_matrices(float (&sums)[kSums], const uint (&a)[kWords], const uint (&b)[kWords]) {
    constexpr int kLanes = kWords == 2 ? 64 : 32;
    uint mine[2 * kWords];
    std::copy_n(b, kWords, std::copy_n(a, kWords, mine));
    const emulator::Lane* lanes =
        (kLanes == 64 ? emulator::meet_wave : emulator::meet_warp)(mine, sizeof mine);
    const int lane = threadIdx.x % kLanes;
    if (kWords == 8) assert(memcmp(lanes[lane], lanes[lane ^ 16], sizeof mine) == 0);
    // A[i, k], or with `first_word`, B[k, i].
    const auto element = [&](int first_word, int i, int k) {
        const int holder = kWords == 8 ? i : kWords == 4 ? 16 * (k / 4 % 2) + i : 16 * (k / 4) + i;
        const int word = kWords == 8 ? k / 2 : kWords == 4 ? 2 * (k / 8) + k / 2 % 2 : k / 2 % 2;
        return f16(lanes[holder][first_word + word] >> k % 2 * 16);
    };
    float column[16];
    for (int k = 0; k < 16; k++) column[k] = element(kWords, lane % 16, k);
    for (int i = 0; i < 16; i++) {
        const int group = kWords == 8 ? i % 2 : i / kSums, index = kWords == 8 ? i / 2 : i % kSums;
        for (int k = 0; k < 16 && group == lane / 16; k++) sums[index] += element(0, i, k) * column[k];
    }
}

}  // namespace spillway
