#include "blocks/kda.h"

namespace spillway {

KdaConfig kda_config(const Fields& f, float eps) {
    return {
        .heads = integer(f, "num_heads", 1, 1024),
        .dim = integer(f, "head_dim", 1, kMaxRecurrentDim),
        .taps = integer(f, "short_conv_kernel_size", 1, kMaxConvTaps),
        .lower_bound = float(number(f, "gate_lower_bound", -1e4, -1e-6, 0)),
        .full_rank_gate = boolean(f, "use_full_rank_gate", false),
        .eps = eps,
    };
}

// A_log has one value for each head. Kimi K3 pads it to d entries, which must not be read as one for each
// channel.
static Vector bind_a_log(Binder& b, const std::string& name, const KdaConfig& c) {
    const Shape* stored = stored_shape(b, name);
    const Shape shape = stored && element_count(*stored) >= c.heads
                            ? *stored
                            : Shape{c.lists_like_kimi ? std::max(c.heads, c.dim) : c.heads};
    return bind_vector(b, name, shape, {0, 0.4f}, true);
}

Kda bind_kda(Binder& b, StateLayout& state, const std::string& prefix, const KdaConfig& c, int64_t hidden) {
    const int64_t width = c.heads * c.dim;
    const auto conv_projection = [&](const std::string& name) {
        return ConvProjection{
            bind_matrix(b, name + "_proj", {width, hidden}),
            bind_vector(b, name + "_conv1d.weight", {width, 1, c.taps}, {0, 0.5f}, c.lists_like_kimi),
            declare_ring(state, c.taps - 1, width)};
    };
    return {
        .q = conv_projection(prefix + "q"),
        .k = conv_projection(prefix + "k"),
        .v = conv_projection(prefix + "v"),
        .decay_a = bind_matrix(b, prefix + "f_a_proj", {c.dim, hidden}),
        .decay_b = bind_matrix(b, prefix + "f_b_proj", {width, c.dim}),
        .beta = bind_matrix(b, prefix + "b_proj", {c.heads, hidden}),
        .gate = c.full_rank_gate ? bind_matrix(b, prefix + "g_proj", {width, hidden})
                                 : bind_matrix(b, prefix + "g_a_proj", {c.dim, hidden}),
        .gate_b = c.full_rank_gate ? Weight{} : bind_matrix(b, prefix + "g_b_proj", {width, c.dim}),
        .out = bind_matrix(b, prefix + "o_proj", {hidden, width}),
        .decay_bias = bind_vector(b, prefix + "dt_bias", {width}, {-4, 1.5f}, true),
        .a_log = bind_a_log(b, prefix + "A_log", c),
        .out_norm = bind_vector(b, prefix + "o_norm.weight", {c.dim}, kGainFill, c.lists_like_kimi),
        .state = declare_recurrent(state, c.heads, c.dim),
    };
}

Tensor kda(Step& s, const Tensor& x, const Kda& w, const KdaConfig& c) {
    const Tensor q = linear(s, x, w.q.proj), k = linear(s, x, w.k.proj), v = linear(s, x, w.v.proj);
    const Tensor beta = linear(s, x, w.beta), decay = linear(s, x, w.decay_a), gate = linear(s, x, w.gate);
    const DeltaRuleOp recurrence = {
        .y = {},
        .q = short_conv(s, q, w.q.taps, w.q.history),
        .k = short_conv(s, k, w.k.taps, w.k.history),
        .v = short_conv(s, v, w.v.taps, w.v.history),
        .decay = linear(s, decay, w.decay_b),
        .beta = beta,
        .decay_bias = w.decay_bias,
        .a_log = w.a_log,
        .lower_bound = c.lower_bound,
        .state = w.state,
    };
    const Tensor heads = rmsnorm(s, delta_rule(s, recurrence), w.out_norm, c.eps);
    sigmoid_gate(s, heads, c.full_rank_gate ? gate : linear(s, gate, w.gate_b));
    return linear(s, heads, w.out);
}

}  // namespace spillway
