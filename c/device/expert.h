// A gated MLP, and how it lies in a device's memory.
#pragma once

#include "base/memory.h"
#include "format/weight.h"

namespace spillway {

// act(g, u) = cap(g, gate_cap) sigmoid(g) * cap(u, up_cap), where cap(x, c) = c tanh(x / c), or x if c is 0.
// Before that, a `limit` other than 0 bounds g from above and u on both sides. So the default is SwiGLU.
struct Activation {
    float gate_cap = 0, up_cap = 0, limit = 0;
};

struct Expert {       // down(act(gate x, up x))
    Weight gate, up;  // [hidden, width]
    Weight down;      // [width, hidden]
};

inline int64_t expert_bytes(const Expert& e) {
    return weight_bytes(e.gate) + weight_bytes(e.up) + weight_bytes(e.down);
}

inline bool same_formats(const Expert& a, const Expert& b) {
    return a.gate.format == b.gate.format && a.up.format == b.up.format && a.down.format == b.down.format;
}

// In a device's memory an expert is one slot: the codes and scales of each matrix, aligned.
constexpr int64_t kSlotAlignBytes = 256;

inline int64_t slot_bytes(const Weight& w) {
    return round_up(code_bytes(w), kSlotAlignBytes) + round_up(scale_bytes(w), kSlotAlignBytes);
}

inline int64_t slot_bytes(const Expert& e) {
    return slot_bytes(e.gate) + slot_bytes(e.up) + slot_bytes(e.down);
}

inline Weight in_slot(const Weight& w, const uint8_t* slot) {
    return {w.format, slot, slot + round_up(code_bytes(w), kSlotAlignBytes), w.rows, w.cols, w.phase};
}

inline Expert in_slot(const Expert& e, const uint8_t* slot) {
    const uint8_t* up = slot + slot_bytes(e.gate);
    return {in_slot(e.gate, slot), in_slot(e.up, up), in_slot(e.down, up + slot_bytes(e.up))};
}

// The slot of a *listed* expert has the addresses of those six parts instead.
constexpr int64_t kListedExpertBytes = 6 * sizeof(uint8_t*);

// Each of its pointers names the place of that address.
inline Expert in_list(Expert e, const uint8_t* slot) {
    for (Weight* w : {&e.gate, &e.up, &e.down}) {
        w->codes = slot;
        w->scales = slot + sizeof slot;
        slot += 2 * sizeof slot;
    }
    return e;
}

}  // namespace spillway
