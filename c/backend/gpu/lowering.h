// From ops to tasks. Each op names its operands once, through the calls here, and that one walk measures what
// it needs, uploads its weights, or schedules it with the device's addresses.
#pragma once

#include "backend/gpu/gpu.h"

namespace spillway {

enum class Mode { measure, upload, measure_pass, run };  // measure_pass measures for the pass in progress

struct Lowering {
    Gpu& gpu;
    Mode mode;
    Builder builder = {};
    Footprint footprint = {};  // of the operands named since the last task
    LayerNeeds needs = {};
    Status status = {};

    const Pass& pass() const { return gpu.layers.pass; }
    bool runs() const { return mode == Mode::run; }
};

template <class T>
inline T* in_arena(const Lowering& l, T* p) {
    return l.runs() && p ? reinterpret_cast<T*>(on_device(l.gpu.layers.arena, p)) : p;
}

inline Tensor placed(const Lowering& l, const Tensor& t) {
    return {in_arena(l, t.data), t.rows, t.cols, t.stride};
}

inline Tensor use(Lowering& l, const Tensor& t, bool writes, bool by_row = true) {
    note(l.footprint, placed(l, t), writes, by_row);
    return placed(l, t);
}

inline Tensor in(Lowering& l, const Tensor& t) { return use(l, t, false); }
inline Tensor out(Lowering& l, const Tensor& t) { return use(l, t, true); }

template <class T>
inline T* use(Lowering& l, T* values, int64_t count, bool writes) {
    if (values) note(l.footprint, access_of(in_arena(l, values), count * int64_t(sizeof(T)), writes));
    return in_arena(l, values);
}

// State has addresses of its own, beyond any real ones. Rows share it unless each is a span.
inline void use_state(Lowering& l, int64_t LayerNeeds::*first_byte, int64_t offset_bytes, bool writes) {
    l.needs.*first_byte = std::min(l.needs.*first_byte, offset_bytes);
    const uintptr_t space = uintptr_t(first_byte == &LayerNeeds::first_page_byte ? 1 : 2) << 60;
    note(l.footprint, {space + uintptr_t(offset_bytes), 1, 1, 1, writes, l.pass().has_single_rows});
}

inline Paged use(Lowering& l, const Paged& cache, bool writes) {
    if (cache.width > 0) use_state(l, &LayerNeeds::first_page_byte, cache.offset_bytes, writes);
    return cache;
}

inline Recent in(Lowering& l, const Recent& recent) {
    if (recent.ring.rows > 0) use_state(l, &LayerNeeds::first_fixed_byte, recent.ring.offset_bytes, false);
    return {use(l, recent.x, false, l.pass().has_single_rows), recent.ring};
}

// The device's copy of `bytes` that are known by a host address; write(copy) makes it.
template <class Write>
inline const uint8_t* uploaded(Lowering& l, const void* address, int64_t bytes, const Write& write) {
    l.needs.weight_bytes += bytes;
    if (l.mode == Mode::measure || l.mode == Mode::measure_pass || bytes == 0 || !l.status.ok())
        return nullptr;
    Layers& layers = l.gpu.layers;
    if (const auto found = layers.uploads.find({address, bytes}); found != layers.uploads.end())
        return found->second;
    if (l.runs() || layers.weights.used_bytes + bytes > layers.weights.capacity_bytes) {
        l.status = fail("an op uses weights that were not planned for the GPU");
        return nullptr;
    }
    uint8_t* copy = layers.uploads[{address, bytes}] = take_bytes(layers.weights, bytes);
    l.status = write(copy);
    return copy;
}

inline Weight uploaded(Lowering& l, const Weight& w) {
    return in_slot(
        w, uploaded(l, w.codes, slot_bytes(w), [&](uint8_t* to) { return upload(l.gpu.bus, to, {w}); }));
}

inline const uint8_t* uploaded(Lowering& l, std::span<const uint8_t> bytes) {
    return uploaded(l, bytes.data(), round_up(std::ssize(bytes), kSlotAlignBytes),
                    [&](uint8_t* to) { return upload(l.gpu.bus, to, bytes); });
}

inline Vector uploaded(Lowering& l, Vector v) {
    const Vector copy = {reinterpret_cast<const float*>(uploaded(l, bytes_of(v.data(), std::ssize(v)))),
                         v.size()};
    if (l.footprint.vector_count < Footprint::kMostVectors && !v.empty())
        l.footprint.vectors[l.footprint.vector_count++] = copy;
    return copy;
}

inline Rotation uploaded(Lowering& l, Rotation rotation) {
    rotation.frequencies = uploaded(l, rotation.frequencies);
    return rotation;
}

inline Builder& builder_for(Lowering& l, const Tensor& x) {
    // The head of a long pass often has only a row for each span.
    l.builder.many_tokens =
        l.mode < Mode::measure_pass || (!l.pass().is_short && x.rows > std::ssize(l.pass().spans));
    return l.builder;
}

// lower_attention.cpp
void lower(Lowering& l, const AttentionOp& op);
void lower(Lowering& l, const SparseAttentionOp& op);
void lower(Lowering& l, const IndexerOp& op);
void lower(Lowering& l, const DeltaRuleOp& op);

}  // namespace spillway
