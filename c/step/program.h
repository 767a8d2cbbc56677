// A recorded forward pass: ops over numbered buffers. It names no device and no address of activations.
#pragma once

#include <vector>

#include "device/op.h"

namespace spillway {

struct Buffer {
    int64_t bytes;
    int64_t scope_end = INT64_MAX;  // the first op after the Scope that it was made in
    bool is_result = false;         // it outlives the pass
};

struct Router {
    Weight matrix;  // has no rows in a layer without a router
    Vector bias;
    Routing routing;
    const uint8_t* table;
};

struct Program {
    std::vector<Op> ops;
    std::vector<int32_t> layer_of_op;
    std::vector<Buffer> buffers;
    std::vector<Router> routers;  // for each layer
};

// Until a program is planned, each pointer to activations is a reference: the buffer's number, and an offset
// within it. So slicing a tensor is the same arithmetic before and after.
constexpr int kBufferOffsetBits = 40;

inline uint8_t* new_buffer(Program& program, int64_t bytes) {
    program.buffers.push_back({bytes});
    const uintptr_t reference = program.buffers.size() << kBufferOffsetBits;
    return reinterpret_cast<uint8_t*>(reference);  // NOLINT(*-no-int-to-ptr)
}

inline size_t buffer_of(const void* reference) { return (uintptr_t(reference) >> kBufferOffsetBits) - 1; }

inline int64_t offset_in_buffer(const void* reference) {
    return int64_t(uintptr_t(reference) & ((uintptr_t(1) << kBufferOffsetBits) - 1));
}

}  // namespace spillway
