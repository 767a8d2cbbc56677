// DeepSeek's compressor: pools every block of positions into one cached row. V4 has blocks of 4, which also
// take in the block before, and of 128. V4.1 has blocks of 1 and 2, and no bias for the position.
#pragma once

#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

constexpr int64_t kOverlappingRatio = 4;

struct Compressor {
    Weight values, gates;  // [c width, D], where c is 2 if blocks overlap; a block of 1 has no gates
    Vector position_bias;  // [ratio, c width]
    Vector norm;           // [width]
    Ring open_values, open_gates;
    Paged cache;
};

inline Compressor bind_compressor(Binder& b, StateLayout& state, const std::string& prefix, int64_t ratio,
                                  int64_t width, int64_t hidden) {
    const int64_t blocks = ratio == kOverlappingRatio ? 2 : 1, cols = blocks * width;
    Compressor w = {.values = bind_matrix(b, prefix + "wkv", {cols, hidden}, kExact)};
    if (ratio > 1) {
        w.gates = bind_matrix(b, prefix + "wgate", {cols, hidden}, kExact);
        w.open_values = declare_ring(state, blocks * ratio - 1, cols);
        w.open_gates = declare_ring(state, blocks * ratio - 1, cols);
    }
    if (ratio > 2) w.position_bias = bind_vector(b, prefix + "ape", {ratio, cols}, {0, 0.5f}, true);
    w.norm = bind_gain(b, prefix + "norm", width);
    w.cache = declare_paged(state, 1, width, ratio);
    return w;
}

// `unturned`, if given, gets the compressed rows before rope. It is CompressOp's y.
inline void run_compressor(Step& s, const Tensor& x, const Compressor& w, const Rotation& rotation, float eps,
                           const Tensor& unturned = {}) {
    const Tensor values = linear(s, x, w.values);
    const Tensor gates = w.gates.rows > 0 ? linear(s, x, w.gates) : Tensor{};
    compress(s, {{values, w.open_values},
                 {gates, w.open_gates},
                 w.position_bias,
                 w.norm,
                 eps,
                 rotation,
                 w.cache,
                 unturned});
}

}  // namespace spillway
