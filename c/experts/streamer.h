// The weights of a model that is too large to be mapped: the trunk, the RAM's cache of routed experts, and
// the reader that fills both.
#pragma once

#include "experts/chain.h"
#include "experts/ram_cache.h"
#include "store/trunk.h"

namespace spillway {

struct Streamer {
    const Checkpoint* checkpoint = nullptr;  // borrowed
    Trunk trunk;
    RamCache experts;

    // Of the chain's call in progress.
    std::vector<Expert> at_hand, next_at_hand;  // by id: where this layer's and the next one's lie in RAM
    std::vector<RamSlot*> in_use;               // by the present round
    std::vector<int32_t> wanted, guesses;
    bool used_mapping = false;

    Reader reader;  // last, so that it stops first
};

// A call begins with all its tasks waiting. Each round then makes some of them ready, with their experts in a
// GPU or at hand, waiting for the drives if need be. The jobs of the round before must have finished.
void begin_call(const CallState& t);
Status gather_ready(const CallState& t);
void end_call(const CallState& t);
// Before the first call, for a turn that has only its guesses.
void read_first_layer(const CallState& t);

}  // namespace spillway
