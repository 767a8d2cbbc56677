#include "blocks/hyper_connection.h"

namespace spillway {

HyperConfig hyper_config(const Fields& f, float norm_eps) {
    return {integer(f, "hc_mult", 1, kMaxStreams), integer(f, "hc_sinkhorn_iters", 1, 1000),
            float(number(f, "hc_eps", 0, 1)), norm_eps};
}

HyperConnection bind_hyper_connection(Binder& b, const std::string& name, const HyperConfig& c,
                                      int64_t hidden, bool writes) {
    const int64_t m = c.streams, parts = !writes ? 1 : c.sinkhorn_rounds == 0 ? 2 : 3;
    const int64_t outputs = parts == 3 ? m * (m + 2) : parts * m;
    return {bind_float_matrix(b, name + "_fn", {outputs, m * hidden}, c.listed_format),
            bind_vector(b, name + "_base", {outputs}, {0, 0.5f}, true),
            bind_vector(b, name + "_scale", {parts}, {0.5f, 0.1f}, true)};
}

static StreamsRead read(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c,
                        bool only_mix) {
    const Tensor mix = exact_linear(s, streams, w.project);
    const ReadStreamsOp op = {{},    streams,    mix,          w.base,    w.scale, c.sinkhorn_rounds,
                              c.eps, c.norm_eps, c.post_scale, c.post_eps};
    return {read_streams(s, op, streams.cols / c.streams, only_mix), mix};
}

StreamsRead hyper_read(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c) {
    return read(s, streams, w, c, false);
}

Tensor hyper_mix(Step& s, const Tensor& streams, const HyperConnection& w, const HyperConfig& c) {
    return read(s, streams, w, c, true).mix;
}

Tensor spread(Step& s, const Tensor& x, int64_t streams) {
    const Tensor all = blank(s, streams * x.cols);
    for (int64_t j = 0; j < streams; j++) assign(s, stream(all, j, x.cols), x);
    return all;
}

}  // namespace spillway
