// What a model's layers hold and what a token reads, from the operands of its ops.
#pragma once

#include "experts/group.h"
#include "experts/ram_cache.h"
#include "models/model.h"
#include "store/read_request.h"

namespace spillway {

struct StateOffsets {  // of the first and the last block that a layer uses
    int64_t first = INT64_MAX, last = -1;
};

// In a GPU's slots. The head and the draft head count with the last layer.
struct LayerProfile {
    int64_t weight_bytes = 0;  // all but the next two
    int64_t expert_bytes = 0;  // the routed experts
    int64_t table_bytes = 0;   // of which a token reads one row
    StateOffsets pages, blocks;
};

struct TrunkUse {
    ReadRequest request;
    int64_t layer;
    bool is_mlp;
};

struct Profile {
    std::vector<LayerProfile> layers;
    std::vector<ExpertGroup> groups;  // without their devices
    std::vector<TrunkUse> trunk;      // in order of use
    std::vector<Weight> tables;
    std::vector<const NgramTable*> ngram_tables;  // in order of use
    std::vector<Router> routers;                  // for each of the model's own layers
    Paged indexer_keys = {};  // those with the most rows; of width 0 if there is no indexer

    int64_t routed_bytes = 0, routed_layers = 0, routed_experts = 0, top_k = 0;
    SlotLayout slots;  // of the RAM cache, should they stream

    // For one token, without drafts.
    int64_t trunk_bytes = 0;  // dense and shared MLPs included
    int64_t routed_token_bytes = 0;
    double token_flops = 0;  // of the layers' matmuls with weights
    double head_flops = 0;   // which only the rows that get logits need
};

Profile profile_model(const Network& network, bool exact);

// Of the RAM cache, for those of the groups that are routed.
SlotLayout ram_slots(std::span<const ExpertGroup> groups);

// The routed experts' bytes that so many of the RAM cache's slots hold.
inline int64_t held_bytes(const Profile& profile, int64_t slots) {
    return slots == profile.routed_experts ? profile.routed_bytes
                                           : slots * (profile.routed_bytes / profile.routed_experts);
}

}  // namespace spillway
