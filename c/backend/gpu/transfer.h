// Between the host and the GPU. Copied straight from pageable memory, bytes would cross at a seventh of the
// bus's rate, so the worker threads move them through a ring of pinned buffers. Experts have a lane of their
// own, so that they cross while kernels run; all else is ordered with the kernels.
#pragma once

#include <deque>

#include "backend/gpu/driver.h"
#include "base/pool.h"
#include "device/device.h"
#include "device/sample_scratch.h"

namespace spillway {

struct SmallCopy {
    uint8_t* to;
    const uint8_t* from;
    int64_t bytes;
};

struct ExpertLane {
    OwnedEvent arrived;
    OwnedEvent freed[2], queued;   // in the kernels' lane
    std::deque<OwnedEvent> fills;  // that have not been seen to end, the oldest first
    std::vector<OwnedEvent> spare_events;
    // Small planes that are not pinned, such as converted scales, fill two pinned buffers in turn.
    OwnedEvent loose_drained[2];
    int loose_buffer = 0;
    int64_t loose_bytes = 0;              // that are taken of it
    std::vector<SmallCopy> small_copies;  // that are not queued yet
    bool uses_ring = false;               // its uploads may still be reading a buffer
    bool is_ahead = false;                // it has uploads that the kernels' lane does not wait for
};

struct Bus {
    static constexpr int kBuffers = 4;
    static constexpr int64_t kBufferBytes = 6 << 20, kLooseBufferBytes = 1 << 20;
    static constexpr int64_t kAllBufferBytes = kBuffers * kBufferBytes + 2 * kLooseBufferBytes;

    struct Words {  // that kernels write for the host
        volatile uint32_t fence;
        int32_t damaged_layer;  // -1 for none
        volatile uint32_t tokens[kSampledTogether];
    };

    Pool* pool = nullptr;
    Driver* driver = nullptr;
    Memory ring;  // and then the experts' lane's two buffers
    OwnedEvent drained[kBuffers];
    int next = 0;
    Words* words = nullptr;  // after all the buffers
    Memory finished_blocks;
    uint32_t last_fence = 0;
    std::vector<Transfer> fetching;  // kept only to reuse its memory
    ExpertLane lane;
    std::vector<uint8_t*> registered;  // the pieces that this device has pinned
    std::vector<Bytes> pinned;         // in rising order
    double timeout_seconds = 0;        // of a wait
    bool has_long_work = false;        // a prefill is queued, which gets much longer
    bool is_hung = false;  // a wait has timed out; calls that would block, such as freeing, must not be made
};

Status bus_open(Pool* pool, Driver& driver, Bus* bus);

// Pins this memory piece by piece, in place of what was pinned before, and keeps the pieces that succeed.
// What lies there crosses without the ring or the threads, and is read after `upload_expert` has returned.
Status pin(Bus& bus, std::span<const Bytes> ranges, bool are_files);

// Lays the matrices out one after another, as a slot holds them.
Status upload(Bus& bus, uint8_t* slot, std::span<const Weight> matrices);
// For tables. It needs no other thread.
Status upload(Bus& bus, uint8_t* to, std::span<const uint8_t> from);

// Uploads in the experts' lane. After `await_freed`, that lane waits for the kernels that were queued at the
// last `mark_freed` of the same half. Kernels queued after `await_experts` wait for the uploads so far.
Status upload_expert(Bus& bus, uint8_t* slot, const Expert& expert);
Status mark_freed(Bus& bus, int half);
Status await_freed(Bus& bus, int half);
Status await_experts(Bus& bus);
// The lane goes on once the kernels that are queued now have run.
Status await_kernels(Bus& bus);

// A mark is open until the uploads before it have ended.
Status mark_filled(Bus& bus);
Status count_open_fills(Bus& bus, int64_t most, int64_t* count);

// Bytes a second from pinned memory.
Status measure_bus(Bus& bus, double* rate);

// These two move whole words, by kernels. What `send` writes counts as the previous level's.
Status send(Bus& bus, const Transfer& transfer);
// Returns when all that was queued has finished.
Status fetch(Bus& bus, std::span<const Transfer> transfers);

inline Signal signal_of(const Bus& bus, volatile uint32_t* word, uint32_t value) {
    return {const_cast<Words>(word), Words(bus.finished_blocks.get()), value};
}

Signal next_signal(Bus& bus);
// Waits until a kernel has raised a word in pinned memory to `value` or beyond.
Status await_word(Bus& bus, const volatile uint32_t& word, uint32_t value);
inline Status await_signal(Bus& bus, uint32_t value) { return await_word(bus, bus.words->fence, value); }
// Waits for all that was queued.
Status drain(Bus& bus, const char* doing);

}  // namespace spillway
