// A gated MLP, and how it lies in a device's memory.
#pragma once

#include <array>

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

inline bool same_formats(const Weight& a, const Weight& b) {
    return a.format == b.format && a.has_row_scales == b.has_row_scales;
}

// Whether one kernel can multiply both the gate and the up projection. All quants take the same inputs.
inline bool has_joint_gate(const Expert& e) {
    return same_formats(e.gate, e.up) || (is_quant(e.gate.format) && is_quant(e.up.format));
}

inline bool same_formats(const Expert& a, const Expert& b) {
    return same_formats(a.gate, b.gate) && same_formats(a.up, b.up) && same_formats(a.down, b.down);
}

// In a device's memory an expert is one slot: the codes and scales of each matrix, aligned. NVFP4's tensor
// scale follows them.
constexpr int64_t kSlotAlignBytes = 256;

struct Plane {
    const uint8_t* data;
    int64_t bytes;
};

// The parts of w that a slot holds, in order. The last one points into `w` itself, which must outlive it.
inline std::array<Plane, 3> planes_of(const Weight& w) {
    return {{{w.codes, code_bytes(w)},
             {w.scales, scale_bytes(w)},
             {reinterpret_cast<const uint8_t*>(&w.tensor_scale),
              w.format == Format::nvfp4 ? int64_t(sizeof w.tensor_scale) : 0}}};
}

inline int64_t slot_bytes(const Weight& w) {
    int64_t bytes = 0;
    for (const Plane& plane : planes_of(w)) bytes += round_up(plane.bytes, kSlotAlignBytes);
    return bytes;
}

inline int64_t slot_bytes(const Expert& e) {
    return slot_bytes(e.gate) + slot_bytes(e.up) + slot_bytes(e.down);
}

inline Weight in_slot(Weight w, const uint8_t* slot) {
    w.codes = slot;
    w.scales = slot + round_up(code_bytes(w), kSlotAlignBytes);
    return w;
}

inline Expert in_slot(const Expert& e, const uint8_t* slot) {
    const uint8_t* up = slot + slot_bytes(e.gate);
    return {in_slot(e.gate, slot), in_slot(e.up, up), in_slot(e.down, up + slot_bytes(e.up))};
}

// A *listed* expert is read in place. Its slot holds only six addresses: the codes and scales of each matrix.
constexpr int64_t kListedExpertBytes = 6 * sizeof(uint8_t*);

// In the result, `codes` and `scales` point to the entries of that list, not to the weights.
inline Expert in_list(Expert e, const uint8_t* slot) {
    for (Weight* w : {&e.gate, &e.up, &e.down}) {
        w->codes = slot;
        w->scales = slot + sizeof slot;
        slot += 2 * sizeof slot;
    }
    return e;
}

}  // namespace spillway
