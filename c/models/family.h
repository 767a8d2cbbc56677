// What a family of models gives the engine: a way to read its config and tensors, and one forward pass.
#pragma once

#include <memory>

#include "base/json.h"
#include "blocks/mtp.h"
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
// A block head runs its layers once, in `begin`, over the anchor and fillers, and `next` reads one of the
// output rows. An MTP head runs its layer in `next`. Its row t takes the hidden state of position t and the
// token at t + 1, so it lags by one position. After each forward pass, `follow` fills its cache from
// Step::for_head.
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

// Of weights whose member `mtp` is an Mtp. What the head's layer caches depends on its input alone, so
// `Follow` runs neither its attention nor its experts.
template <class Weights, auto Follow, auto Next>
DraftHead mtp_head() {
    return {.max_drafts = kMaxMtpDrafts,
            .follow = kOfWeights<Weights, Follow>,
            .begin =
                [](Step& s, const void* weights) {
                    return Carried{last_hidden(s, static_cast<const Weights*>(weights)->mtp)};
                },
            .next = kOfWeights<Weights, Next>};
}

// Describes the layers that most of a prompt can skip. From `first_layer` on, a layer's state depends only on
// that layer's input, and above `first_layer` it is only a sliding window. So each layer needs `look_back`
// more of a prompt's last positions than the layer above it. The forward pass must obey Step::skipped_layers.
struct UpperLayers {
    int64_t first_layer = 0;
    int64_t look_back = 0;  // 0: every position needs every layer
};

struct Network {
    int64_t vocab = 0, layers = 0, max_context = 0;
    std::unique_ptr<void, void (*)(void*)> weights = {nullptr, nullptr};
    Tensor (*forward)(Step& s, const void* weights) = nullptr;  // the logits of the output rows
    DraftHead head;
    UpperLayers upper;
};

// How many of the last layers a row can skip, if the next position whose logits or state are wanted is
// `distance` ahead.
int64_t skippable_layers(const Network& network, int64_t distance);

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
    const char* name;    // also the name of its entry point, if it has one
    const char* toggle;  // K3 in K3_CUDA; null if it has none
    std::span<const std::string_view> model_types;

    // Reads the config and binds the tensors. It reports problems with the config through its Fields, and
    // those with tensors through the Binder.
    void (*bind)(const Fields& config, Binder& binder, StateLayout& state, Network* network);
    // Edits the config's sizes to keep the first `layers` layers and have `experts` routed experts (0
    // leaves either as it is), and to announce no draft head.
    Status (*resize)(Json& config, int64_t layers, int64_t experts);
    // After `resize`, announces the draft head that the config had before, or else an MTP head. Null if the
    // family has none.
    void (*announce_head)(Json& config, const Json& before) = nullptr;
};

extern const Family kKimiK3, kGlm5, kHy4, kDeepseekV4, kQwen4, kLlama;

// Where a config has the sizes: in this section if it has one, and else at the top.
constexpr const char* kTextSection = "text_config";
Fields sizes_of(const Fields& config);
bool ties_head(const Fields& config);

// Whether the config announces FP8, whose blocks must then have this side.
bool is_block_fp8(const Fields& config, int64_t side = kBlockSide);

// For each layer, whether a list has one of the words `yes` rather than one of `no`. Empty without the list.
std::vector<bool> layer_kinds(const Fields& f, const char* key, int64_t layers,
                              std::initializer_list<std::string_view> yes,
                              std::initializer_list<std::string_view> no);
// For each layer, whether a list has its number. The first layer's is `first`.
std::vector<bool> listed_layers(const Fields& f, const char* key, int64_t layers, int64_t first);

// For `resize`. The lists have an entry for each layer, and perhaps more.
void keep_layers(Json& config, int64_t layers, std::initializer_list<const char*> lists);
// Drops the numbers from `end` on from those of the lists that are there.
void keep_numbers(Json& config, int64_t end, std::initializer_list<const char*> lists);
void set_experts(Json& config, const char* count_key, const char* top_k_key, int64_t experts);

}  // namespace spillway
