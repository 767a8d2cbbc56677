// Which device has each layer, and which may compute each layer's experts. The CPU has the first layers, and
// each GPU a run of those that follow, so a token crosses to each GPU once.
#pragma once

#include <unordered_map>

#include "device/machine.h"
#include "plan/profile.h"

namespace spillway {

struct StateRange {
    int64_t first = 0, bytes = 0;
};

struct GpuLayers {
    bool is_used = false;  // for layers or for experts
    int64_t first_layer = 0, layers = 0;
    bool holds_tables = false;
    StateRange page_part, block_part;  // of the state
    int64_t weight_bytes = 0;
};

struct Placement {
    std::vector<GpuLayers> gpus;       // as in the machine
    std::vector<int> device_of_layer;  // a GPU, or kOnHost
    int64_t first_gpu_layer = 0;
    bool holds_experts = false;  // the GPUs have all layers with all their experts, and need no service

    // Between the chunks of a long step, activations wait in RAM, and the GPUs get the experts as the host's
    // jobs.
    bool spills = false;

    std::vector<ExpertGroup> groups;  // that the expert service computes
    std::unordered_map<const Expert*, size_t> group_of;
};

inline int device_of_layer(const Placement& p, int64_t layer) {
    return p.device_of_layer[std::min(layer, std::ssize(p.device_of_layer) - 1)];
}

inline const ExpertGroup* find_group(const Placement& p, std::span<const Expert> experts) {
    const auto found = p.group_of.find(experts.data());
    return found == p.group_of.end() ? nullptr : &p.groups[found->second];
}

struct Room {  // on one GPU
    bool is_usable = false;
    int64_t bytes = 0;
    int64_t max_layers = 0;
    int64_t workspace_bytes = 0;  // of those, what weights and state must leave to a long step
};

struct PlacementRequest {
    const Model& model;
    const Profile& profile;
    const Machine& machine;
    bool exact;
    std::vector<Room> rooms;
    int64_t pages, blocks;  // of state, that must fit beside the weights
    bool with_experts;      // a layer must fit with all its routed experts
};

int64_t state_bytes(const GpuLayers& gpu, int64_t pages, int64_t blocks);

// Gives the group to a GPU or to the host, and finds whether that GPU has the CPU's bits for it.
void set_owner(const Machine& machine, int owner, bool exact, ExpertGroup& group);

// As many layers as fit, from the last one back, and so that every layer has the same room left for its
// experts.
Placement place(const PlacementRequest& request);

}  // namespace spillway
