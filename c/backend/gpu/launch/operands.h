// From the operands of an op to those of its kernel.
#pragma once

#include <bit>

#include "backend/gpu/launch/launches.h"

namespace spillway {

static_assert(kMostMatrices == MatmulOp::kMaxMatrices && kMostBanks == ExpertBanks::kMost);

inline GpuTensor on_gpu(const Tensor& t) { return {t.data, int(t.rows), int(t.cols), int(t.stride)}; }
inline Floats on_gpu(Vector v) { return v.empty() ? nullptr : const_cast<Floats>(v.data()); }
inline GpuSelection on_gpu(const Selection& s) {
    return {s.rows, int(s.top_k), int(s.pool), int(s.least_tail)};
}
inline GpuRecent on_gpu(const Recent& r) { return {on_gpu(r.x), r.ring.offset_bytes, int(r.ring.rows)}; }

inline GpuCache on_gpu(const Paged& c) {
    const int ratio_bits = std::countr_zero(uint64_t(std::max<int64_t>(c.ratio, 1)));
    return {c.offset_bytes, c.format,
            int(c.width),   int(code_bytes(c.format, c.width)),
            ratio_bits,     std::countr_zero(uint64_t(kPageRows)) - ratio_bits};
}

inline GpuRotation on_gpu(const Rotation& r) {
    return {on_gpu(r.frequencies), int(r.frequencies.size()), int(r.head_cols), int(r.first_col),
            r.interleaved};
}

inline GpuWeight on_gpu(const Weight& w) {
    const bool has_blocks = rows_share_scales(w.format, w);
    return {{const_cast<Address>(w.codes), const_cast<Address>(w.scales)},
            {w.format, int(w.cols), int(code_bytes(w.format, w.cols)), int(scale_bytes(w.format, w.cols)),
             has_blocks ? std::countr_zero(unsigned(kBlockSide)) : 0},
            has_blocks ? int(w.phase) : 0};
}

inline GpuBanks on_gpu(const ExpertBanks& banks, const Expert& expert) {
    GpuBanks converted = {.slot_bytes = banks.are_listed ? kListedExpertBytes : slot_bytes(expert),
                          .bits = banks.bits};
    for (int i = 0; i < kMostBanks; i++) converted.starts[i] = intptr_t(banks.starts[i]);
    return converted;
}

}  // namespace spillway
