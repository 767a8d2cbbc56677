#include "blocks/moe.h"

namespace spillway {

Routing deepseek_routing(const Fields& f, Scoring scoring, int64_t experts) {
    const char* name = scoring == Scoring::sigmoid ? "sigmoid" : "sqrtsoftplus";
    for (const auto& [key, only] :
         {std::pair("scoring_func", name), {"topk_method", "noaux_tc"}, {"hidden_act", "silu"}})
        expect(f, text(f, key, only) == only, key, strf("must be %s", only));
    integer(f, "moe_layer_freq", 1, 1, 1);
    return {scoring, integer(f, "num_experts_per_tok", 1, experts), boolean(f, "norm_topk_prob", true),
            float(number(f, "routed_scaling_factor", 1e-6, 1e6))};
}

Expert bind_mlp(Binder& b, const std::string& prefix, int64_t width, int64_t hidden, MlpNames names,
                Listed listed) {
    return {bind_matrix(b, prefix + names.gate, {hidden, width}, listed),
            bind_matrix(b, prefix + names.up, {hidden, width}, listed),
            bind_matrix(b, prefix + names.down, {width, hidden}, listed)};
}

std::vector<Expert> bind_experts(Binder& b, const std::string& prefix, int64_t count, int64_t width,
                                 int64_t hidden, MlpNames names, Listed listed) {
    if (is_gguf(b)) return bind_gguf_experts(b, prefix, count, width, hidden);
    std::vector<Expert> experts;
    listed.role = Role::expert;
    // Stops at the first missing expert, which bounds the work that a wrong config can cause.
    for (const int64_t missing = b.missing; std::ssize(experts) < count && b.missing == missing;)
        experts.push_back(
            bind_mlp(b, prefix + std::to_string(experts.size()) + ".", width, hidden, names, listed));
    return experts;
}

std::vector<Expert> bind_experts_of_either_layout(Binder& b, const std::string& prefix, int64_t count,
                                                  int64_t width, int64_t hidden, Listed listed,
                                                  bool lists_stacked) {
    const std::string gate_up = prefix + "gate_up_proj";
    if (b.checkpoint ? has_tensor(b, gate_up) : lists_stacked)
        return bind_stacked_experts(b, gate_up, prefix + "down_proj", count, width, hidden, listed);
    return bind_experts(b, prefix, count, width, hidden, {}, listed);
}

Tensor run_mixture(Step& s, const Tensor& x, const Mixture& w) {
    if (w.experts.empty()) return mlp(s, x, w.shared, w.shared_activation);
    const Tensor gate = w.shared_gate.rows > 0 ? exact_linear(s, x, w.shared_gate) : Tensor{};
    const Choice choice = route(s, x, w.router, w.bias, w.routing, w.experts_of_token);
    const Ticket routed = dispatch_experts(s, x, w.experts, w.activation, choice);
    const Tensor shared = w.shared.up.rows > 0 ? mlp(s, x, w.shared, w.shared_activation) : Tensor{};
    if (gate.data) sigmoid_gate(s, shared, gate);
    const Tensor y = combine_experts(s, routed);
    if (shared.data) add(s, y, shared);
    return y;
}

}  // namespace spillway
