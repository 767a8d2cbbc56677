#include "blocks/hyper_connection.h"

namespace spillway {

HyperConfig hyper_config(const Fields& f, float norm_eps) {
    return {integer(f, "hc_mult", 1, kMaxStreams), integer(f, "hc_sinkhorn_iters", 1, 1000),
            float(number(f, "hc_eps", 0, 1)), norm_eps};
}

HyperConnection bind_hyper_connection(Binder& b, const std::string& name, const HyperConfig& c,
                                      int64_t hidden, bool writes) {
    const int64_t outputs = writes ? c.streams * (c.streams + 2) : c.streams;
    return {bind_float_matrix(b, name + "_fn", {outputs, c.streams * hidden}),
            bind_vector(b, name + "_base", {outputs}, {0, 0.5f}, true),
            bind_vector(b, name + "_scale", {writes ? 3 : 1}, {0.5f, 0.1f}, true)};
}

StreamsRead hyper_read(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c) {
    const Tensor mix = exact_linear(s, streams, w.project);
    return {read_streams(s, {{}, streams, mix, w.base, w.scale, c.sinkhorn_rounds, c.eps, c.norm_eps},
                         streams.cols / c.streams),
            mix};
}

}  // namespace spillway
