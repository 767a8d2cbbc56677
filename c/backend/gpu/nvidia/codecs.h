// Weights as BF16 pairs for the tensor cores, exactly. A lane loads 16 bytes of a row, and four lanes make a
// step. staging.h says which columns pair up.
//
// `pair` moves the bits of a small float to where a BF16 has its lowest exponent bits. That reads 2^kShrink
// too small, subnormals included, and each kernel undoes it in its own way. Whole numbers become the
// mantissa of 128, which is then taken off.
#pragma once

#include "backend/gpu/kernels/block_tile.h"
#include "backend/gpu/launch/launches.h"

namespace spillway {

struct Packed {
    uint4 codes;
    uint scale;  // as it is stored
};

DEVICE uint word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Two BF16s with this biased exponent.
DEVICE uint powers_of_two(uint exponent) { return exponent * 0x00800080; }

constexpr uint kSignBits = 0x80008000, kOnes = 0x3f803f80;

DEVICE uint multiply_bf16_pairs(uint a, uint b) { return fma_bf16_pairs(a, b, kSignBits); }

// kStepScales is how many scales a row's step has, and scale_offset where a step's begin.
struct Bf16Codec {
    static constexpr Format kFormat = Format::bf16;
    static constexpr int kLaneCols = 8, kShrink = 0, kStepScales = 1;

    static constexpr uint scale_offset(uint) { return 0; }
    static DEVICE uint pair(const uint4& codes, int j) { return word_of(codes, j); }
};

struct Fp8Codec {
    static constexpr Format kFormat = Format::fp8;
    static constexpr int kLaneCols = 16, kShrink = 120, kStepScales = 1;

    static constexpr uint scale_offset(uint step) { return step / 2 * 4; }

    static DEVICE uint pair(const uint4& codes, int j) {
        return pick_bytes(word_of(codes, j / 2), 0, j % 2 ? 0xb3a2 : 0x9180) << 4 & 0x87f087f0;
    }
};

struct Mxfp8Codec {
    static constexpr Format kFormat = Format::mxfp8;
    static constexpr int kLaneCols = 16, kShrink = Fp8Codec::kShrink, kStepScales = 2;

    static constexpr uint scale_offset(uint step) { return step * 2; }
    static DEVICE uint pair(const uint4& codes, int j) { return Fp8Codec::pair(codes, j); }
};

struct Mxfp4Codec {
    static constexpr Format kFormat = Format::mxfp4;
    static constexpr int kLaneCols = kGroupCols, kShrink = 126, kStepScales = 4;

    static constexpr uint scale_offset(uint step) { return step * 4; }

    // One multiplication lays a nibble down twice: once for its magnitude, and once for its sign.
    static DEVICE uint pair(const uint4& codes, int j) {
        const uint word = word_of(codes, j / 4) >> (j & 2) * 4;
        return (j % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040) & 0x81c081c0;
    }
};

struct Q8Codec {
    static constexpr Format kFormat = Format::q8;
    static constexpr int kLaneCols = 16, kShrink = 0, kStepScales = 2;

    static constexpr uint scale_offset(uint step) { return step * 4; }

    // The sign bit turns the -128 into -256.
    static DEVICE uint pair(const uint4& codes, int j) {
        const uint bytes = pick_bytes(word_of(codes, j / 2), 0x43, j % 2 ? 0x4342 : 0x4140);
        return fma_bf16_pairs(bytes & 0xff7fff7f, kOnes, (bytes & 0x00800080) | 0xc300c300);
    }
};

struct Q4Codec {
    static constexpr Format kFormat = Format::q4;
    static constexpr int kLaneCols = kGroupCols, kShrink = 0, kStepScales = 4;

    static constexpr uint scale_offset(uint step) { return step * 8; }

    // Four levels from `first` on, each 32 too high.
    static constexpr uint levels(uint first) {
        uint bytes = 0;
        for (uint i = 0; i < 4; i++) bytes |= uint(q4_level(first + i) + 32) << 8 * i;
        return bytes;
    }

    // Two pairs share the lookup of their four nibbles.
    static DEVICE uint pair(const uint4& codes, int j) {
        constexpr uint kLevels[] = {levels(0), levels(4), levels(8), levels(12)}, kMinus160 = 0xc320c320;
        const uint word = word_of(codes, j / 4), shift = (j & 2) * 8, low_bits = (word & 0x77777777) >> shift;
        const uint four =
            pick_bytes(pick_bytes(kLevels[0], kLevels[1], low_bits),
                       pick_bytes(kLevels[2], kLevels[3], low_bits), (word >> (shift + 1) & 0x4444) | 0x3210);
        return fma_bf16_pairs(pick_bytes(four, 0x43, j % 2 ? 0x4342 : 0x4140), kOnes, kMinus160);
    }
};

template <class Codec>
constexpr bool kHasBf16Scales = Codec::kFormat == Format::q8 || Codec::kFormat == Format::q4;

// Scales that are powers of two are multiplied into the weights. Those are left this many powers too small,
// so that one factor holds any scale up to 2^33.
template <class Codec>
constexpr bool kHasExponents = Codec::kFormat == Format::mxfp4 || Codec::kFormat == Format::mxfp8;
constexpr uint kExponentUnitBits = 32;

// Of the scale of a lane's columns, within its step.
template <class Codec>
DEVICE uint lane_scale_offset() {
    return threadIdx.x % 4 / (4 / Codec::kStepScales) * (kHasBf16Scales<Codec> ? 2 : 1);
}

template <class Codec>
DEVICE uint load_scale(const uint8_t* scale) {
    if (Codec::kFormat == Format::fp8) return *reinterpret_cast<const uint*>(scale);
    if (kHasBf16Scales<Codec>) return *reinterpret_cast<const uint16_t*>(scale);
    return kHasExponents<Codec> ? *scale : 0;
}

// The k-th A fragment of a step, from its rows g and g + 8.
template <class Codec>
DEVICE void unpack(uint (&a)[4], const Packed (&rows)[2], int k) {
    UNROLLED (i, 4) a[i] = Codec::pair(rows[i % 2].codes, 2 * k + i / 2);
    UNROLLED (i, kHasExponents<Codec> ? 4 : 0) {
        const uint exponent = rows[i % 2].scale,
                   grown = min(exponent + Codec::kShrink - kExponentUnitBits, 255U);
        a[i] = multiply_bf16_pairs(a[i], exponent == 0 ? 0 : powers_of_two(grown));
    }
}

// Without a branch, and no more exactly than the rounding to BF16 that follows calls for.
struct QuickActivation {
    Activation given;
    float gate_rate, up_rate;

    __device__ explicit QuickActivation(const Activation& a)
        : given(a), gate_rate(2 * kLog2E / a.gate_cap), up_rate(2 * kLog2E / a.up_cap) {}

    __device__ float operator()(float g, float u) const {
        const auto quick_cap = [](float x, float cap, float rate) {
            const float capped = fmaf(-2 * cap, quick_logistic(x * rate), cap);
            return cap == 0 ? x : capped;
        };
        g = limit_gate(g, given.limit);
        u = limit_up(u, given.limit);
        return quick_cap(g, given.gate_cap, gate_rate) * quick_logistic(g * -kLog2E) *
               quick_cap(u, given.up_cap, up_rate);
    }
};

// choose(codec) for the codec of this format.
template <class Choose>
static auto with_tensor_codec(Format format, const Choose& choose) {
    if (format == Format::bf16) return choose(Bf16Codec{});
    if (format == Format::fp8) return choose(Fp8Codec{});
    if (format == Format::mxfp8) return choose(Mxfp8Codec{});
    if (format == Format::q8) return choose(Q8Codec{});
    if (format == Format::q4) return choose(Q4Codec{});
    return choose(Mxfp4Codec{});
}

}  // namespace spillway
