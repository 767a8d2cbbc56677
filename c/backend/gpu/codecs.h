// A codec is one weight format in one arithmetic, seen by one thread kCols columns at a time:
//   Weights decode(const Weight& row, int unit)
//   Values fetch(const Inputs&, int64_t offset)     the same columns of one token
//   float accumulate(float sum, Weights, Values)
// With one token, a thread reads kUnitsInFlight units of each row at once; more would cost it neighbours.
#pragma once

#include "backend/gpu/kernels.h"

namespace spillway {

// MXFP4 against int8 inputs, a group at a time.
struct Mxfp4Codec {
    static constexpr int kCols = kGroupCols, kUnitsInFlight = 3;
    struct Weights {
        int bytes[8];
        float scale;
    };
    using Values = Weights;

    DEVICE Weights decode(const Weight& row, int unit) {
        const uint4 packed = load_once(row.codes + unit * 16);
        const uint words[] = {packed.x, packed.y, packed.z, packed.w};
        Weights w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.bytes[i] = e2m1_bytes(words[i / 2] >> i % 2 * 16);
        w.scale = e8m0(__ldg(row.scales + unit));
        return w;
    }

    DEVICE Values fetch(const Inputs& x, int64_t offset) {
        const auto* codes = reinterpret_cast<const int4*>(x.codes + offset);
        const int4 a = codes[0], b = codes[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w},
                0.5f * x.steps[offset >> 5]};  // the codes are doubled
    }

    DEVICE float accumulate(float sum, const Weights& w, const Values& x) {
        int dot = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) dot = byte_dot(w.bytes[i], x.bytes[i], dot);
        return fmaf(float(dot), w.scale * x.scale, sum);
    }
};

// Block FP8 against float32 inputs. Two codes at a time become halves, as e4m3 in decode.h says.
struct Fp8Codec {
    static constexpr int kCols = 16, kUnitsInFlight = 4;
    struct Values {
        float values[16];
    };
    struct Weights {
        float values[16];
        float scale;
    };

    DEVICE Weights decode(const Weight& row, int unit) {
        const uint4 packed = load_once(row.codes + unit * 16);
        const uint words[] = {packed.x, packed.y, packed.z, packed.w};
        Weights w;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint codes = words[i / 2] << (i % 2 == 0 ? 8 : 0);  // in the high byte of each half
            const uint halves = (codes & 0x80008000) | (codes >> 1 & 0x3f803f80);
            w.values[i / 2 * 4 + i % 2] = __half2float(__ushort_as_half(uint16_t(halves)));
            w.values[i / 2 * 4 + i % 2 + 2] = __half2float(__ushort_as_half(uint16_t(halves >> 16)));
        }
        w.scale = 256 * __ldg(reinterpret_cast<const float*>(row.scales) + unit / (kBlockSide / kCols));
        return w;
    }

    DEVICE Values fetch(const Inputs& x, int64_t offset) {
        const auto* values = reinterpret_cast<const float4*>(x.values + offset);
        const float4 a = values[0], b = values[1], c = values[2], d = values[3];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w}};
    }

    DEVICE float accumulate(float sum, const Weights& w, const Values& x) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < 16; i++) dot = fmaf(w.values[i], x.values[i], dot);
        return fmaf(dot, w.scale, sum);
    }
};

// The other formats against float32 inputs, for rows of a multiple of 8 columns.
template <Format F>
struct FloatCodec {
    static constexpr int kCols = 8, kUnitsInFlight = 4;
    struct Weights {
        float values[8];
    };
    using Values = Weights;

    DEVICE float widen(uint bits) {
        return F == Format::bf16 ? bf16(bits) : __half2float(__ushort_as_half(uint16_t(bits)));
    }

    DEVICE Weights decode(const Weight& row, int unit) {
        const uint8_t* codes = row.codes + unit * code_bytes(F, kCols);
        Weights w;
        if constexpr (F == Format::mxfp4) {
            const uint word = *reinterpret_cast<const uint*>(codes);
            const int bytes[] = {e2m1_bytes(word), e2m1_bytes(word >> 16)};
            const float scale = e8m0(row.scales[unit / 4]);
#pragma unroll
            for (int i = 0; i < 8; i++) w.values[i] = 0.5f * float(int8_t(bytes[i / 4] >> i % 4 * 8)) * scale;
        } else {
            const uint4 a = load_once(codes), b = F == Format::f32 ? load_once(codes + 16) : a;
            const uint words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
            for (int i = 0; i < 8; i++)
                w.values[i] =
                    F == Format::f32 ? uintBitsToFloat(words[i]) : widen(words[i / 2] >> i % 2 * 16 & 0xffff);
        }
        return w;
    }

    DEVICE Values fetch(const Inputs& x, int64_t offset) {
        const auto* values = reinterpret_cast<const float4*>(x.values + offset);
        const float4 a = values[0], b = values[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    DEVICE float accumulate(float sum, const Weights& w, const Values& x) {
#pragma unroll
        for (int i = 0; i < 8; i++) sum = fmaf(w.values[i], x.values[i], sum);
        return sum;
    }
};

// Any format and any width, a value at a time.
struct ScalarCodec {
    static constexpr int kCols = 1, kUnitsInFlight = 1;
    using Weights = float;
    using Values = float;

    DEVICE float decode(const Weight& row, int unit) { return weight_at(row, 0, unit); }
    DEVICE float fetch(const Inputs& x, int64_t offset) { return x.values[offset]; }
    DEVICE float accumulate(float sum, float w, float x) { return fmaf(w, x, sum); }
};

}  // namespace spillway
