// A GPU that holds layers, and runs their ops. The runtime divides its memory, so every address in an op, a
// batch's pages and its fixed blocks included, is the device's own.
#pragma once

#include "base/status.h"
#include "device/job.h"

namespace spillway {

// Ops that run in order, on one of the pass's batches.
struct Segment {
    std::span<const Op> ops;
    int64_t batch;
};

struct Transfer {
    uint8_t *host, *device;
    int64_t bytes;
};

// A pass's share of the device's memory, beside its activations.
struct PassMemory {
    Bytes tables;  // batch_table_bytes, where kernels find positions and pages
    Bytes scratch;
    Transfer results;  // where the logits lie, so the sampler can map a host address to the device's copy
};

// The size of PassMemory::tables. `rows`, `spans` and `pages` are totals over all batches.
constexpr int64_t batch_table_bytes(int64_t batches, int64_t rows, int64_t spans, int64_t pages) {
    return round_up(256 * batches + 64 * rows + 128 * spans + 8 * pages, 256);
}

struct DestroyLaunches {
    void (*destroy)(void* launches);
    void operator()(void* launches) const { destroy(launches); }
};

// The launches of some segments, to be replayed for other batches of the same shapes.
using Launches = std::unique_ptr<void, DestroyLaunches>;

// The kinds of optimised kernel. Each has a float32 fallback that can do all of its work.
struct FastKernels {
    bool matmul = false, attention = false, indexer = false;
};

// Calls without a Status only queue their work. If that or a job on the device fails, the device is lost, and
// every later call that waits for it fails too.
struct LayerTable {
    // The scratch that these ops need. It reads no address.
    int64_t (*scratch_bytes)(std::span<const Op> ops);

    // Host memory that kernels can address too. It lasts until the next `reserve`.
    Status (*allocate_mapped)(void* self, int64_t bytes, uint8_t** memory);

    // Lays the matrices out one after another, as a slot holds them.
    Status (*upload)(void* self, uint8_t* slot, std::span<const Weight> matrices);

    // Starts a pass. The batches must last until it ends.
    void (*begin)(void* self, std::span<const Batch> batches, const PassMemory& memory);

    // Queues the segments. If `launches` is given and empty, they are first recorded into it. If it is
    // already recorded, it is replayed and `segments` is ignored. Ops with a mailbox need `launches`.
    void (*run)(void* self, std::span<const Segment> segments, Launches* launches);

    // Both move whole 32-bit words, and are done with the host's memory when they return. `fetch` also waits
    // for all queued work, except for the uploads that `fill` has started.
    void (*send)(void* self, const Transfer& transfer);
    Status (*fetch)(void* self, std::span<const Transfer> transfers);

    // Either side may be host memory, which must last until the next `fetch`.
    void (*copy)(void* self, uint8_t* to, const uint8_t* from, int64_t bytes);

    // Waits until a mailbox's `posted` is set.
    Status (*await_post)(void* self, const volatile uint32_t& posted);

    // Call this after setting a mailbox's `answered`, so that the device continues.
    void (*take_answers)(void* self);

    // Waits for all that was queued, and says why the device is lost, if it is.
    Status (*check)(void* self);

    // Uploads these experts to their slots while ops run. With `after_ops`, the uploads start only after the
    // ops that are queued now. Later jobs wait for the uploads.
    void (*fill)(void* self, std::span<const ExpertTask> tasks, bool after_ops);

    // Waits until at most `most` calls of `fill` are unfinished, and returns their number in `count`.
    Status (*open_fills)(void* self, int64_t most, int64_t* count);

    // Measures the upload rate from pinned memory, in bytes a second.
    Status (*bus_rate)(void* self, double* rate);

    // Disables the fast kernels that are set here, and enables the others.
    void (*decline)(void* self, FastKernels kernels);
    // While this is on, `run` launches nothing, and only starts compiling the kernels, in parallel.
    void (*only_compile)(void* self, bool is_on);

    // Makes these page ranges of read-only file mappings readable by kernels, replacing any earlier ones, and
    // returns their device addresses. It fails and maps none if the driver refuses one, or if the GPU reads
    // them more slowly than its own memory. Null for a device that cannot map files.
    Status (*map_files)(void* self, std::span<const Bytes> runs,
                        std::vector<const uint8_t*>* addresses) = nullptr;
};

inline Status damaged_router(int64_t layer) {
    return numerical(
        fail("the router scores of layer %ld are not finite, or its table names no expert; the checkpoint is "
             "probably damaged",
             layer));
}

}  // namespace spillway
