// The experts that one call chooses among, and which devices may compute them.
#pragma once

#include <span>
#include <vector>

#include "device/arithmetic.h"

namespace spillway {

constexpr int kOnHost = -1;  // in place of a GPU's index

// A layer's routed experts, or a dense or shared MLP, which is one expert that every token chooses.
struct ExpertGroup {
    std::span<const Expert> experts;  // of one shape; their address identifies the group
    int64_t layer = 0, top_k = 1;
    bool is_routed = true;
    bool is_drafting = false;  // it belongs to the draft head

    int owner = kOnHost;  // the GPU that has the layer, if it has kernels for these experts
    // Whether that GPU matches the CPU's arithmetic for them, so that either may compute any of them.
    bool has_same_bits = false;
    ExpertArithmetic arithmetic = {};
    std::vector<int> caches = {};  // the GPUs that keep some of them
    std::vector<int> takers = {};  // the GPUs that take, in turn, those with many rows
    bool is_declined = false;      // a GPU has no kernels for them
};

// Whether short steps go through a Mailbox: no other GPU needs the host to start its jobs.
inline bool has_mailbox(const ExpertGroup& group) { return group.has_same_bits && group.caches.size() == 1; }

// In a long step, an expert with more rows than this is multiplied on a GPU, whether or not that holds it.
constexpr int64_t kFewRows = 32;

}  // namespace spillway
