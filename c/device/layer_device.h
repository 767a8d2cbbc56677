// A GPU that holds layers: it keeps their weights and state, and runs their ops.
//
// Ops and batches always hold host addresses. The device mirrors the step's arena and its share of the state,
// and has a copy of each weight that it was given, so it can tell where each address lies in its own memory.
#pragma once

#include "base/status.h"
#include "device/job.h"

namespace spillway {

using Bytes = std::span<uint8_t>;

template <class T>
Bytes bytes_of(const T* values, int64_t count) {
    return {reinterpret_cast<uint8_t*>(const_cast<T*>(values)), size_t(count) * sizeof(T)};
}

// With the gaps between its rows.
inline Bytes bytes_of(const Tensor& t) {
    return bytes_of(t.data, t.rows ? (t.rows - 1) * t.stride + t.cols : 0);
}

// Of ranges in rising order.
inline bool any_holds(std::span<const Bytes> ranges, const uint8_t* address) {
    const auto after = std::ranges::upper_bound(ranges, address, {},
                                                [](Bytes range) -> const uint8_t* { return range.data(); });
    return after != ranges.begin() && address < after[-1].data() + after[-1].size();
}

// `count` blocks of host memory, of which the device keeps the bytes from `first_byte` on.
struct Mirror {
    uint8_t* base;
    int64_t count, stride_bytes, first_byte;
};

inline int64_t mirrored_bytes(const Mirror& m) { return m.count * (m.stride_bytes - m.first_byte); }

struct LayerNeeds {  // of some ops
    int64_t weight_bytes = 0;
    int64_t scratch_bytes = 0;
    int64_t first_page_byte = INT64_MAX, first_fixed_byte = INT64_MAX;  // the lowest state that they touch
};

inline void add_needs(LayerNeeds& total, const LayerNeeds& more) {
    total = {total.weight_bytes + more.weight_bytes, std::max(total.scratch_bytes, more.scratch_bytes),
             std::min(total.first_page_byte, more.first_page_byte),
             std::min(total.first_fixed_byte, more.first_fixed_byte)};
}

struct DeviceLayout {  // the scratch comes with the job limits
    Mirror arena, pages, fixed_blocks;
    int64_t weight_bytes, score_bytes;
    int64_t rows;  // the most in a batch
};

// Room for a batch's description: its rows, its spans and their page tables.
inline int64_t batch_table_bytes(const DeviceLayout& l) {
    return round_up(1024 + 64 * l.rows + 128 * l.fixed_blocks.count + 8 * l.pages.count, 256);
}

inline int64_t device_bytes(const DeviceLayout& l) {
    constexpr int64_t kRoundingBytes = 2 << 20;
    return mirrored_bytes(l.arena) + mirrored_bytes(l.pages) + mirrored_bytes(l.fixed_blocks) +
           l.weight_bytes + l.score_bytes + batch_table_bytes(l) + kRoundingBytes;
}

// Calls without a Status only queue their work. If that or a job fails, the device is lost, and every later
// `fetch` fails too.
struct LayerTable {
    // Adds what the ops need. It reads no weight.
    void (*measure)(void* self, std::span<const Op> ops, LayerNeeds* needs);

    // Gives up what it had as the device of layers, and takes device_bytes(layout). `reserve` must follow
    // before ops run.
    Status (*allocate)(void* self, const DeviceLayout& layout);

    // Uploads the weights that the ops name, unless it has them.
    Status (*upload)(void* self, std::span<const Op> ops);

    // Starts a pass, whose spans are all short or all long. Short passes of one `kind` and shape must run
    // the same lists of ops, for only the first is read, and the others replay it.
    void (*begin)(void* self, const Batch& batch, uint32_t kind);
    void (*run)(void* self, std::span<const Op> ops);

    // Part of the arena, from the host: in place of the device's values, or added to them as floats.
    void (*send)(void* self, Bytes values, bool add);

    // Waits for all that was queued, and brings these parts of the arena to the host.
    Status (*fetch)(void* self, std::initializer_list<Bytes> values);

    // Each side is either in the device's share of the state, or plain memory that lasts until a `fetch`.
    void (*copy)(void* self, uint8_t* to, const uint8_t* from, int64_t bytes);

    // Once the last job has run, uploads these experts from shared memory to their slots, beside the ops that
    // follow. The next job, or a `wait`, waits for them.
    void (*fill)(void* self, std::span<const ExpertTask> tasks);

    // How long the last job's uploads took, by the device's clock; 0 until they have ended.
    double (*upload_seconds)(void* self);

    // The limit of those: bytes a second from pinned memory.
    Status (*bus_rate)(void* self, double* rate);
};

inline Status damaged_router(int64_t layer) {
    return fail(
        "the router scores of layer %ld are not finite, or its table names no expert; the checkpoint is "
        "probably damaged",
        layer);
}

}  // namespace spillway
