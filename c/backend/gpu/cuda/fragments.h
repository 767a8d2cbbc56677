// kernels/fragments.h on the matrix cores of NVIDIA and AMD. nvidia/ptx.h and amdgcn.h have their layouts.

#if SPILLWAY_AMD
enum { RDNA3, RDNA4, CDNA };
CONST int kWaveSize = MATRIX_CORES == CDNA ? 64 : 32;
CONST int kLaneWords = MATRIX_CORES == RDNA3 ? 8 : 128 / kWaveSize;
#else
CONST int kWaveSize = 32, kLaneWords = 4;
#endif
CONST int kLaneSums = 256 / kWaveSize;

struct Left {
    uint words[kLaneWords];
};

using Right = Left;

struct Sums {
    float values[kLaneSums];
};

DEVICE int wave_lane() { return thread_index() % kWaveSize; }

#if SPILLWAY_AMD
DEVICE int first_word() { return wave_lane() / 16 * kLaneWords % 8; }

DEVICE Left load_left(int at, int stride) {
    const uint* row = reinterpret_cast<const uint*>(tile + at + wave_lane() % 16 * stride);
    Left left;
    __builtin_memcpy(&left, __builtin_assume_aligned(row + first_word(), kLaneWords > 2 ? 16 : 8),
                     sizeof left);
    return left;
}

DEVICE Right load_right(int at, int stride) { return load_left(at, stride); }

DEVICE Right load_right_by_rows(int at, int stride) {
    const auto value = [&](int k) {
        uint16_t half;
        __builtin_memcpy(&half, reinterpret_cast<const uint16_t*>(tile + at + k * stride) + wave_lane() % 16,
                         2);
        return uint(half);
    };
    Right right;
    UNROLLED (i, kLaneWords)
        right.words[i] = value(2 * (first_word() + i)) | value(2 * (first_word() + i) + 1) << 16;
    return right;
}

// Of the lane's i-th sum, in floats.
DEVICE int sum_offset(int i, int stride) {
    const int row = MATRIX_CORES == RDNA3 ? 2 * i + wave_lane() / 16 : wave_lane() / 16 * kLaneSums + i;
    return row * 4 * stride + wave_lane() % 16;
}

DEVICE Sums multiply_add(const Left& left, const Right& right, Sums sums) {
    multiply_matrices(sums.values, left.words, right.words);
    return sums;
}
#else
DEVICE Left words_of(const uint4& v) { return {{v.x, v.y, v.z, v.w}}; }
DEVICE const uint8_t* vector_at(int at) { return reinterpret_cast<const uint8_t*>(tile + at); }

DEVICE Left load_left(int at, int stride) {
    return words_of(load_matrices(vector_at(at + wave_lane() % 16 * stride + wave_lane() / 16)));
}

DEVICE Right load_right(int at, int stride) {
    const int lane = wave_lane();
    return words_of(load_matrices(vector_at(at + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2)));
}

DEVICE Right load_right_by_rows(int at, int stride) {
    return words_of(load_transposed_matrices(vector_at(at + wave_lane() % 16 * stride + wave_lane() / 16)));
}

DEVICE int sum_offset(int i, int stride) {
    return (wave_lane() / 4 + i / 2 % 2 * 8) * 4 * stride + i / 4 * 8 + wave_lane() % 4 * 2 + i % 2;
}

DEVICE Sums multiply_add(const Left& left, const Right& right, Sums sums) {
    UNROLLED (half, 2)
        mma_f16(reinterpret_cast<float(&)[4]>(sums.values[4 * half]), left.words, right.words[2 * half],
                right.words[2 * half + 1]);
    return sums;
}
#endif

DEVICE Sums zero_sums() { return {}; }

// The tile holds words, so that is what these two move.
DEVICE Sums load_sums(int at, int stride) {
    Sums sums;
    UNROLLED (i, kLaneSums)
        sums.values[i] = uintBitsToFloat(reinterpret_cast<const uint*>(tile + at)[sum_offset(i, stride)]);
    return sums;
}

DEVICE void store_sums(const Sums& sums, int at, int stride) {
    UNROLLED (i, kLaneSums)
        reinterpret_cast<uint*>(tile + at)[sum_offset(i, stride)] = floatBitsToUint(sums.values[i]);
}

DEVICE Sums scaled(Sums sums, float factor) {
    UNROLLED (i, kLaneSums) sums.values[i] *= factor;
    return sums;
}

DEVICE Sums scaled(Sums sums, const Sums& factors) {
    UNROLLED (i, kLaneSums) sums.values[i] *= factors.values[i];
    return sums;
}
