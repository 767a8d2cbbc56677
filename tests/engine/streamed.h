#pragma once

#include "runner.h"

namespace spillway {

// These models are too small for any --ram to matter, so their plans are told the room. `share` is of the way
// from the least that will do to enough for everything.
inline void stream(Runner& runner, double share) {
    Plan plan = runner.engine.plan;
    Streaming& s = plan.streaming;
    const int64_t all_bytes = s.fixed_bytes + s.sizes.kept_bytes.back() + s.slots.starts.back();
    s.is_used = true;
    s.step_bytes = std::min(s.step_bytes, all_bytes / 8);
    s.room_bytes = least_room_bytes(s) + int64_t(share * double(all_bytes - least_room_bytes(s)));
    runner.reopen(plan);
}

}  // namespace spillway
