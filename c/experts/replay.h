// Routing with the locality of a real model's. Random weights choose their experts evenly, which says nothing
// about a cache, so benchmarks replay this instead, and plans expect it.
//
// A choice either repeats one of a recent token's, or is drawn by a fixed popularity. The constants are
// fitted to the published hit rates of Kimi K3; docs/performance.md has both.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway {

struct RoutingWalk {  // one layer's
    int64_t experts = 0, top_k = 0;
    uint64_t seed = 0, draws = 0;
    int64_t tokens = 0;
    std::vector<int32_t> history = {};  // a ring of the last tokens' choices
};

// The top_k different experts of the next token.
void walk(RoutingWalk& routing, std::span<int32_t> ids);

// The share of the choices of `tokens`, after the first `warm_tokens`, that a layer finds among its `slots`
// most recently used experts.
double lru_hit_rate(RoutingWalk routing, int64_t warm_tokens, int64_t tokens, double slots);
double expected_hit_rate(int64_t experts, int64_t top_k, double slots);

struct Replay {
    struct Layer {
        std::vector<RoutingWalk> streams;
        std::vector<int32_t> ids, guesses;
        bool prefetched = false;
    };
    bool is_narrow = false;  // all tokens choose the same experts
    int64_t streams = 1;     // that have nothing to do with each other, and take a step's rows in turn
    std::vector<Layer> layers = {};
};

// Both give [rows, top_k], until the next call for that layer. A guess at the layer's coming choice has 65%
// of it right, as the next layer's router has when it is run early.
const int32_t* replay_choice(Replay& replay, int64_t layer, int64_t experts, int64_t top_k, int64_t rows);
const int32_t* replay_guess(Replay& replay, int64_t layer, int64_t experts, int64_t top_k, int64_t rows);

}  // namespace spillway
