// Weights as BF16 pairs for the tensor cores, exactly. A lane loads 16 bytes of a row, and four lanes make a
// step. Staging in kernels/products.h says which columns pair up.
//
// `pair` moves the bits of a small float to where a BF16 has its lowest exponent bits. That reads 2^kShrink
// too small, subnormals included, and each kernel undoes it in its own way.
#pragma once

#include "backend/gpu/kernels/share.h"

namespace spillway {

struct Packed {
    uint4 codes;
    uint scale;  // as it is stored
};

DEVICE uint word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Two BF16s with this biased exponent.
DEVICE uint powers_of_two(uint exponent) { return exponent * 0x00800080; }

struct Bf16Codec {
    static constexpr Format kFormat = Format::bf16;
    static constexpr int kLaneCols = 8, kShrink = 0;

    static constexpr uint scale_offset(uint) { return 0; }
    DEVICE uint pair(const uint4& codes, int j) { return word_of(codes, j); }
};

struct Fp8Codec {
    static constexpr Format kFormat = Format::fp8;
    static constexpr int kLaneCols = 16, kShrink = 120;

    static constexpr uint scale_offset(uint step) { return step / 2 * 4; }

    DEVICE uint pair(const uint4& codes, int j) {
        return pick_bytes(word_of(codes, j / 2), 0, j % 2 ? 0xb3a2 : 0x9180) << 4 & 0x87f087f0;
    }
};

struct Mxfp4Codec {
    static constexpr Format kFormat = Format::mxfp4;
    static constexpr int kLaneCols = kGroupCols, kShrink = 126;

    static constexpr uint scale_offset(uint step) { return step * 4; }

    // One multiplication lays a nibble down twice: once for its magnitude, and once for its sign.
    DEVICE uint pair(const uint4& codes, int j) {
        const uint word = word_of(codes, j / 4) >> (j & 2) * 4;
        return (j % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040) & 0x81c081c0;
    }
};

// The k-th A fragment of a step, from its rows g and g + 8.
template <class Codec>
DEVICE void unpack(uint (&a)[4], const Packed (&rows)[2], int k) {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = Codec::pair(rows[i % 2].codes, 2 * k + i / 2);
}

// Without a branch, and no more exactly than the rounding to BF16 that follows calls for.
struct QuickActivation {
    Activation given;
    float gate_rate, up_rate;

    __device__ explicit QuickActivation(const Activation& a)
        : given(a), gate_rate(2 * kLog2E / a.gate_cap), up_rate(2 * kLog2E / a.up_cap) {}

    __device__ float operator()(float g, float u) const {
        const auto soft_cap = [](float x, float cap, float rate) {
            const float capped = fmaf(-2 * cap, quick_logistic(x * rate), cap);
            return cap == 0 ? x : capped;
        };
        apply_limit(g, u, given.limit);
        return soft_cap(g, given.gate_cap, gate_rate) * quick_logistic(g * -kLog2E) *
               soft_cap(u, given.up_cap, up_rate);
    }
};

// choose(codec) for the codec of this format.
template <class Choose>
static auto with_tensor_codec(Format format, const Choose& choose) {
    if (format == Format::bf16) return choose(Bf16Codec{});
    if (format == Format::fp8) return choose(Fp8Codec{});
    return choose(Mxfp4Codec{});
}

}  // namespace spillway
