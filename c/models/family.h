// What a family of models gives the engine: a way to read its config and tensors, and one forward pass.
#pragma once

#include <memory>

#include "base/json.h"
#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxVocab = 1 << 22;
constexpr int64_t kMaxContext = 1 << 24;

struct Network {
    int64_t vocab = 0, layers = 0, max_context = 0;
    std::unique_ptr<void, void (*)(void*)> weights = {nullptr, nullptr};
    Tensor (*forward)(Step& s, const void* weights) = nullptr;  // the logits of the output rows
};

// Moves a family's own struct into `network`.
template <class Weights, Tensor (*Forward)(Step&, const Weights&)>
void adopt(Network* network, Weights weights) {
    network->vocab = weights.config.vocab;
    network->layers = weights.config.layers;
    network->max_context = weights.config.max_context;
    network->weights = {new Weights(std::move(weights)), [](void* p) { delete static_cast<Weights*>(p); }};
    network->forward = [](Step& s, const void* p) { return Forward(s, *static_cast<const Weights*>(p)); };
}

struct Family {
    const char* name;    // also that of its entry point, if it has one
    const char* toggle;  // K3 in K3_CUDA; null if it has none
    std::span<const std::string_view> model_types;
    const char* config_section;  // where the sizes are; null for the top level

    // Problems with the config are left in its Fields, and those with tensors in the Binder.
    void (*bind)(const Fields& config, Binder& binder, StateLayout& state, Network* network);
    // Edits the config section to keep the first `layers` layers and have `experts` routed experts (0
    // leaves either as it is), and to announce no draft head.
    Status (*resize)(Json& config, int64_t layers, int64_t experts);
};

extern const Family kKimiK3, kGlm5, kDeepseekV4, kLlama;

// Whether the config announces FP8, whose blocks must then be the ones that the kernels know.
bool is_block_fp8(const Fields& config);

// For `resize`. The lists have an entry for each layer, and perhaps more.
void keep_layers(Json& config, int64_t layers, std::initializer_list<const char*> lists);
void set_experts(Json& config, const char* count_key, const char* top_k_key, int64_t experts);

}  // namespace spillway
