// The weights of a model that is too large to be mapped: the trunk, the RAM's cache of routed experts, and
// the reader that fills both.
#pragma once

#include "experts/ram_cache.h"
#include "store/trunk.h"

namespace spillway {

struct Streamer {
    const Checkpoint* checkpoint = nullptr;  // borrowed
    Trunk trunk;
    RamCache experts;

    // Of the service's call in progress.
    std::vector<Expert> at_hand;   // by id: where the layer's experts lie in RAM
    std::vector<RamSlot*> in_use;  // by the present round
    std::vector<int32_t> wanted, guesses;
    int64_t guessed_group = -1;

    Reader reader;  // last, so that it stops first
};

}  // namespace spillway
