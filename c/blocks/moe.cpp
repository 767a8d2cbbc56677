#include "blocks/moe.h"

namespace spillway {

Expert bind_mlp(Binder& b, const std::string& prefix, int64_t width, int64_t hidden, MlpNames names,
                Listed listed) {
    return {bind_matrix(b, prefix + names.gate, {hidden, width}, listed),
            bind_matrix(b, prefix + names.up, {hidden, width}, listed),
            bind_matrix(b, prefix + names.down, {width, hidden}, listed)};
}

std::vector<Expert> bind_experts(Binder& b, const std::string& prefix, int64_t count, int64_t width,
                                 int64_t hidden, MlpNames names, Listed listed) {
    std::vector<Expert> experts;
    // One missing expert condemns the layer, and bounds the work that a lying config can cause.
    for (const int64_t missing = b.missing; std::ssize(experts) < count && b.missing == missing;)
        experts.push_back(
            bind_mlp(b, prefix + std::to_string(experts.size()) + ".", width, hidden, names, listed));
    return experts;
}

}  // namespace spillway
