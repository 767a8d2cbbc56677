// DeepSeek V4's compressor: pools every block of 4 or 128 positions into one cached row. Blocks of 4 also
// take in the block before.
#pragma once

#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

struct Compressor {
    Weight values, gates;  // [c width, D], where c is 2 if blocks overlap
    Vector position_bias;  // [ratio, c width]
    Vector norm;           // [width]
    Ring open_values, open_gates;
    Paged cache;
};

inline Compressor bind_compressor(Binder& b, StateLayout& state, const std::string& prefix, int64_t ratio,
                                  int64_t width, int64_t hidden) {
    const int64_t blocks = ratio == 4 ? 2 : 1, cols = blocks * width;
    return {
        .values = bind_matrix(b, prefix + "wkv", {cols, hidden}, kExact),
        .gates = bind_matrix(b, prefix + "wgate", {cols, hidden}, kExact),
        .position_bias = bind_vector(b, prefix + "ape", {ratio, cols}, {0, 0.5f}, true),
        .norm = bind_gain(b, prefix + "norm", width),
        .open_values = declare_ring(state, blocks * ratio - 1, cols),
        .open_gates = declare_ring(state, blocks * ratio - 1, cols),
        .cache = declare_paged(state, 1, width, ratio),
    };
}

inline void run_compressor(Step& s, const Tensor& x, const Compressor& w, const Rotation& rotation,
                           float eps) {
    const Tensor values = exact_linear(s, x, w.values), gates = exact_linear(s, x, w.gates);
    compress(
        s, {{values, w.open_values}, {gates, w.open_gates}, w.position_bias, w.norm, eps, rotation, w.cache});
}

}  // namespace spillway
