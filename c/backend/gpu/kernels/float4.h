// Rows of floats, four values at a time.
#pragma once

#include "backend/gpu/kernels/rows.h"
#include "backend/gpu/kernels/warp.h"

namespace spillway {

struct alignas(16) Float4 {
    float v[4];
};

template <class F>
DEVICE Float4 each(const F& f) {
    return {{f(0), f(1), f(2), f(3)}};
}

DEVICE Float4 operator*(const Float4& a, const Float4& b) {
    return each([&](int i) { return a.v[i] * b.v[i]; });
}
DEVICE Float4 operator*(const Float4& a, float b) {
    return each([&](int i) { return a.v[i] * b; });
}
DEVICE Float4 operator+(const Float4& a, const Float4& b) {
    return each([&](int i) { return a.v[i] + b.v[i]; });
}
DEVICE Float4 multiply_add(const Float4& a, float b, const Float4& c) {
    return each([&](int i) { return fmaf(a.v[i], b, c.v[i]); });
}

DEVICE float dot(const Float4& a, const Float4& b, float sum) {
    return fmaf(a.v[3], b.v[3], fmaf(a.v[2], b.v[2], fmaf(a.v[1], b.v[1], fmaf(a.v[0], b.v[0], sum))));
}

// Values past the end read as zero, and are not written.
template <bool kAligned>
struct Floats {
    float* data;
    int count;

    __device__ Floats(const float* values, int64_t n) : data(const_cast<float*>(values)), count(int(n)) {
        is_global(data);
    }

    __device__ Float4 operator()(int at) const {
        if (kAligned) return *reinterpret_cast<const Float4*>(data + at);
        return each([&](int i) { return at + i < count ? data[at + i] : 0; });
    }

    __device__ void set(int at, const Float4& values) const {
        if (kAligned) *reinterpret_cast<Float4*>(data + at) = values;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (!kAligned && at + i < count) data[at + i] = values.v[i];
    }
};

// The threads that share a row: the block, or one warp.
struct ThreadGroup {
    int index, size;
};

DEVICE ThreadGroup whole_block() { return {int(threadIdx.x), int(blockDim.x)}; }
DEVICE ThreadGroup own_warp() { return {int(threadIdx.x % kWarpSize), kWarpSize}; }
DEVICE float group_sum(const ThreadGroup& group, float value) {
    return group.size == kWarpSize ? warp_sum(value) : block_sum(value);
}

// y(at) = value(at), throughout.
template <int kBatch = 4, class Row, class Value>
DEVICE void fill(const Row& y, const Value& value, const ThreadGroup& group = whole_block()) {
    in_batches<kBatch>(4 * group.index, y.count, 4 * group.size, value,
                       [&](int at, const Float4& v) { y.set(at, v); });
}

template <int kBatch = 4, class Row>
DEVICE float sum_of_squares(const Row& x, const ThreadGroup& group = whole_block()) {
    float sum = 0;
    in_batches<kBatch>(4 * group.index, x.count, 4 * group.size, x,
                       [&](int, const Float4& v) { sum = dot(v, v, sum); });
    return group_sum(group, sum);
}

// 1 / sqrt(mean + eps)
DEVICE float inverse_rms(float squares, int count, float eps) {
    return rsqrtf(__fdividef(squares, float(count)) + eps);
}

// The row that a block works on, or its part of it.
template <bool kAligned>
struct Here {
    static constexpr int kScratchFloats = kMaxExperts * 3 / 2;

    const BatchRow& about;
    int row;
    int part_col;    // -1 for the whole
    float* scratch;  // in shared memory

    __device__ int first_col() const { return max(part_col, 0); }
    __device__ Floats<kAligned> part(const float* values, int64_t count) const {
        return {values + first_col(), part_col < 0 ? count : kPartCols};
    }
    __device__ Floats<kAligned> floats(const float* values, int64_t count) const { return {values, count}; }
    __device__ Floats<kAligned> operator()(const Tensor& t) const { return part(row_of(t, row), t.cols); }
    __device__ Floats<kAligned> operator()(Vector v) const { return {v.data(), int64_t(v.size())}; }
    __device__ const Span& span() const { return about.span; }
    __device__ int position() const { return position_of(about, row); }
};

}  // namespace spillway
