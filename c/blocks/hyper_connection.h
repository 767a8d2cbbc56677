// Hyper-connections: the residual is several streams, and each token decides how a sublayer reads them,
// writes them, and lets them mix.
#pragma once

#include "base/json.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

struct HyperConfig {
    int64_t streams;          // M
    int64_t sinkhorn_rounds;  // 0 if the streams never mix
    float eps, norm_eps;
    float post_scale = 2, post_eps = 0;
    Format listed_format = Format::f32;  // of the projection
};

struct HyperConnection {
    Weight project;  // [M (M + 2), M D]; [2 M, M D] if the streams never mix; for the head, [M, M D]
    Vector base, scale;
};

struct StreamsRead {
    Tensor x;    // the sublayer's input, before its norm
    Tensor mix;  // for write_streams
};

HyperConfig hyper_config(const Fields& f, float norm_eps);
// Binds NAME_fn, NAME_base and NAME_scale. The connection before the output head only reads the streams.
HyperConnection bind_hyper_connection(Binder& b, const std::string& name, const HyperConfig& c,
                                      int64_t hidden, bool writes = true);
StreamsRead hyper_read(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c);
// The mix alone, where the streams are read with other weights.
Tensor hyper_mix(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c);

inline Tensor stream(const Tensor& streams, int64_t j, int64_t width) {
    return columns(streams, j * width, width);
}
// So many copies of x, side by side.
Tensor spread(Step& s, const Tensor& x, int64_t streams);

}  // namespace spillway
