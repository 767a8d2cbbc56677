// What each op reads and writes. Planning, binding, uploading and a GPU's scheduling all work from this list.
#pragma once

#include <cstring>

#include "device/op.h"

namespace spillway {

enum class Use : uint8_t {
    read,       // row t of the op reads row t
    write,      // row t of the op writes row t, and may read it
    look_back,  // it also reads earlier rows of its span
    gather,     // it reads any row
};

// Activations: a tensor, or a flat list.
struct Values {
    void* field;  // the op's pointer to them
    int64_t rows, row_bytes;
    int64_t stride_bytes;  // 0 for a list
    Use use;
    bool* is_last_use = nullptr;  // where to tell the op that no later one reads them; may be null
};

inline uint8_t* address_of(const Values& values) {
    uint8_t* address;
    memcpy(&address, values.field, sizeof address);
    return address;
}

inline void set_address(const Values& values, uint8_t* address) {
    memcpy(values.field, &address, sizeof address);
}

// A block of each page, or of the fixed block.
struct StateUse {
    bool is_paged, writes;
    int64_t offset_bytes, bytes;
    Format format = Format::f32;
};

template <class T, size_t kMost>
struct ShortList {
    T items[kMost];
    size_t count = 0;

    void push_back(const T& item) {
        assert(count < kMost);
        items[count++] = item;
    }
    const T* begin() const { return items; }
    const T* end() const { return items + count; }
};

// The entries point into the op, so that binding the op can replace each address.
struct Operands {
    ShortList<Values, 1 + MatmulOp::kMaxMatrices> values;
    ShortList<Weight*, MatmulOp::kMaxMatrices> matrices;
    ShortList<Vector*, 3> vectors;
    ShortList<StateUse, 3> state;
    RouteOp* token_table = nullptr;  // the op, if it has such a table
    ExpertsOp* experts = nullptr;

    void add(Tensor& t, Use use, bool* is_last_use = nullptr) {
        constexpr auto kBytes = int64_t(sizeof(float));
        if (t.data) values.push_back({&t.data, t.rows, t.cols * kBytes, t.stride * kBytes, use, is_last_use});
    }
    template <class T>
    void add(T*& list, int64_t count, Use use) {
        if (list) values.push_back({static_cast<void*>(&list), 1, count * int64_t(sizeof(T)), 0, use});
    }

    void add(Selection& selection, int64_t rows, Use use) {
        add(selection.rows, rows * selection.top_k, use);
    }

    void read(Tensor& t) { add(t, Use::read); }
    void write(Tensor& t) { add(t, Use::write); }
    void read(Weight& w) { matrices.push_back(&w); }
    void read(Vector& v) {
        if (!v.empty()) vectors.push_back(&v);
    }
    void read(Rotation& rotation) { read(rotation.frequencies); }
    void add(const Paged& cache, bool writes) {
        const int64_t bytes = cache.heads * (kPageRows / cache.ratio) * code_bytes(cache.format, cache.width);
        state.push_back({true, writes, cache.offset_bytes, bytes, cache.format});
    }
    void add(const Ring& ring, bool writes) {
        state.push_back({false, writes, ring.offset_bytes, code_bytes(Format::f32, ring.rows * ring.width)});
    }

    void read(const Paged& cache) {
        if (cache.width > 0) add(cache, false);
    }
    void write(const Paged& cache) { add(cache, true); }
    void read(Recent& recent) {
        add(recent.x, Use::look_back);
        if (recent.ring.rows > 0) add(recent.ring, false);
    }
    void write(const Ring& ring) { add(ring, true); }
    void write(const Recurrent& r) {
        state.push_back({false, true, r.offset_bytes, code_bytes(Format::f32, r.heads * r.dim * r.dim)});
    }

    template <class... Each>
    Operands& reads(Each&... each) {
        (read(each), ...);
        return *this;
    }
    template <class... Each>
    Operands& writes(Each&... each) {
        (write(each), ...);
        return *this;
    }
};

inline int64_t token_table_bytes(const RouteOp& op) {
    return op.vocab * op.routing.top_k * int64_t(sizeof(int64_t));
}

inline void list(Operands& o, EmbedOp& op) { o.writes(op.y).reads(op.table); }
inline void list(Operands& o, LookupOp& op) { o.writes(op.y); }
inline void list(Operands& o, PickOutputsOp& op) { o.writes(op.y).add(op.x, Use::gather); }
inline void list(Operands& o, ScaleOp& op) { o.writes(op.y).reads(op.x); }
inline void list(Operands& o, GateOp& op) { o.writes(op.y).reads(op.gate); }
inline void list(Operands& o, RmsNormOp& op) { o.writes(op.y).reads(op.x, op.gain); }
inline void list(Operands& o, LayerNormOp& op) { o.writes(op.y).reads(op.x, op.gain, op.bias); }
inline void list(Operands& o, HeadMatmulOp& op) {
    o.writes(op.y).reads(op.w).add(op.x, Use::read, &op.is_last_reader);
}
inline void list(Operands& o, CopyHeadTailsOp& op) { o.writes(op.y).reads(op.x); }
inline void list(Operands& o, MixResidualsOp& op) { o.writes(op.y).reads(op.bank, op.x, op.gain, op.query); }
inline void list(Operands& o, ReadStreamsOp& op) {
    o.writes(op.y, op.mix).reads(op.streams, op.base, op.scale);
}
inline void list(Operands& o, WriteStreamsOp& op) { o.writes(op.streams).reads(op.x, op.mix); }
inline void list(Operands& o, SumStreamsOp& op) { o.writes(op.y).reads(op.streams, op.weights); }
inline void list(Operands& o, GateStreamsOp& op) {
    o.writes(op.y).reads(op.streams, op.keys, op.value, op.stream_gain, op.key_gain);
}
inline void list(Operands& o, RopeOp& op) { o.writes(op.x).reads(op.rotation); }
inline void list(Operands& o, AppendOp& op) { o.writes(op.cache).reads(op.x); }
inline void list(Operands& o, RememberOp& op) { o.writes(op.recent.ring).reads(op.recent.x); }
inline void list(Operands& o, PreviousOp& op) { o.writes(op.y).reads(op.recent); }
inline void list(Operands& o, AttentionOp& op) {
    o.writes(op.y).reads(op.q, op.keys, op.values).add(op.selection, op.q.rows, Use::read);
}
inline void list(Operands& o, ShortConvOp& op) { o.writes(op.y).reads(op.input, op.taps); }

inline void list(Operands& o, MatmulOp& op) {
    o.add(op.x, Use::read, &op.is_last_reader);
    for (int i = 0; i < op.matrices; i++) o.writes(op.y[i]).reads(op.w[i]);
}

inline void list(Operands& o, CompressOp& op) {
    o.writes(op.cache, op.y).reads(op.values, op.gates, op.position_bias, op.gain, op.rotation);
}

inline void list(Operands& o, IndexerOp& op) {
    o.reads(op.q, op.weights, op.keys).add(op.selection, op.q.rows, Use::write);
    o.add(op.candidates, op.q.rows, Use::write);
    o.add(op.among, op.q.rows, Use::read);
}

inline void list(Operands& o, SparseAttentionOp& op) {
    o.writes(op.y).reads(op.q, op.cache, op.window, op.sinks, op.rotation);
    o.add(op.selection, op.q.rows, Use::read);
}

inline void list(Operands& o, DeltaRuleOp& op) {
    o.writes(op.y, op.state).reads(op.q, op.k, op.v, op.decay, op.beta, op.decay_bias, op.a_log);
}

inline void list(Operands& o, RouteOp& op) {
    const int64_t pairs = op.logits.rows * op.routing.top_k;
    o.reads(op.logits, op.bias).add(op.ids, pairs, Use::write);
    o.add(op.weights, pairs, Use::write);
    if (op.table) o.token_table = &op;
}

inline void list(Operands& o, ExpertsOp& op) {
    o.writes(op.y).reads(op.x).add(op.ids, op.x.rows * op.top_k, Use::read);
    o.add(op.weights, op.x.rows * op.top_k, Use::read);
    o.experts = &op;
}

inline void list(Operands& o, DispatchOp& op) {
    list(o, op.call);
    o.add(op.next_ids, op.call.x.rows * op.call.top_k, Use::read);
}

inline void list(Operands& o, CombineOp& op) { list(o, op.call); }

inline void list(Operands& o, SumPairsOp& op) {
    o.writes(op.y).add(op.outputs, Use::gather);
    o.add(op.row_of, op.y.rows * op.top_k, Use::read);
    o.add(op.weights, op.y.rows * op.top_k, Use::read);
}

template <class SomeOp>
Operands operands_of(SomeOp& op) {
    Operands operands;
    list(operands, op);
    return operands;
}

inline Operands operands_of(Op& any) {
    return std::visit([](auto& op) { return operands_of(op); }, any);
}

}  // namespace spillway
