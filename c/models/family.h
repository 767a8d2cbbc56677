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

struct Carried {  // from one pass of a draft head to the next
    Tensor hidden, logits;
};

struct Drafted {  // a row for each sequence
    Tensor logits;
    Tensor confidence;  // before the sigmoid; without data if the head has none
};

// Layers that guess the tokens after an anchor, which is the token that has been chosen but not yet fed.
// `begin` starts at the anchor's position, and `next` gives one draft from the token before it.
//
// A block head runs its layers once, in `begin`, over the anchor and fillers. `next` reads its output row.
// An MTP head runs its layer in `next`, and lags: its row t takes the hidden state of position t and token t
// + 1. So after each forward pass `follow` caches the rows before those that were fed, from Step::for_head.
struct DraftHead {
    int64_t max_drafts = 0;  // 0: there is no head
    int64_t block_rows = 0;  // 0 for MTP
    int64_t layers = 1;
    int32_t filler = 0;
    void (*follow)(Step& s, const void* weights, const Tensor& hidden) = nullptr;
    Carried (*begin)(Step& s, const void* weights) = nullptr;
    Drafted (*next)(Step& s, const void* weights, const Carried& carried) = nullptr;
};

// An MTP head is trained for one draft, and each further one is less likely.
constexpr int64_t kMaxMtpDrafts = 7;

// A function of a family's own weights, for Network and DraftHead.
template <class Weights, auto Function>
constexpr auto kOfWeights = [](Step& s, const void* weights, const auto&... more) {
    return Function(s, *static_cast<const Weights*>(weights), more...);
};

struct Network {
    int64_t vocab = 0, layers = 0, max_context = 0;
    std::unique_ptr<void, void (*)(void*)> weights = {nullptr, nullptr};
    Tensor (*forward)(Step& s, const void* weights) = nullptr;  // the logits of the output rows
    DraftHead head;
};

// Moves a family's own struct into `network`.
template <class Weights, Tensor (*Forward)(Step&, const Weights&)>
void adopt(Network* network, Weights weights) {
    network->vocab = weights.config.vocab;
    network->layers = weights.config.layers;
    network->max_context = weights.config.max_context;
    network->weights = {new Weights(std::move(weights)), [](void* p) { delete static_cast<Weights*>(p); }};
    network->forward = kOfWeights<Weights, Forward>;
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
    // After `resize`, announces the draft head that the config had before, or else an MTP head. Null if the
    // family has none.
    void (*announce_head)(Json& config, const Json& before) = nullptr;
};

extern const Family kKimiK3, kGlm5, kDeepseekV4, kLlama;

// Whether the config announces FP8, whose blocks must then be the ones that the kernels know.
bool is_block_fp8(const Fields& config);

// For `resize`. The lists have an entry for each layer, and perhaps more.
void keep_layers(Json& config, int64_t layers, std::initializer_list<const char*> lists);
void set_experts(Json& config, const char* count_key, const char* top_k_key, int64_t experts);

}  // namespace spillway
