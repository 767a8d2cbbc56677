// What the backend needs of a GPU's API. cuda/ has it for CUDA and HIP, and vulkan/ for Vulkan. All else in
// this folder is compiled once for each of the three.
#pragma once

#include <memory>

#include "backend/gpu/launch/launch.h"
#include "device/device.h"

namespace spillway {

struct Driver;

struct CloseDriver {
    void operator()(Driver* driver) const;
};

struct Card {
    Backend backend;
    std::string name;
    std::string identity;  // changes with the card and its driver
    int cards;             // how many GPUs this backend has
    bool shares_ram;
    bool pins, pins_files;  // it can pin the caller's memory, and file mappings
    int64_t piece_bytes;    // of the largest allocation
    int64_t shared_bytes;   // that a block may have
    TensorCores cores;
    decltype(DeviceTable::sample) sample;
    bool is_software =
        false;  // it compiles and runs kernels on the CPU, at whatever pace other programs leave
};

using OwnedDriver = std::unique_ptr<Driver, CloseDriver>;

Status driver_open(const DeviceSettings& settings, OwnedDriver* driver, Card* card);

// Before a thread makes other calls.
void make_current(Driver& driver);

// ---- Memory

enum class Side { device, host };  // the host's is pinned, and kernels can address it

struct FreeMemory {
    Driver* driver;
    Side side;
    void operator()(uint8_t* memory) const;  // it waits for all that is queued
};

using Memory = std::unique_ptr<uint8_t, FreeMemory>;

Status allocate(Driver& driver, Side side, int64_t bytes, Memory* memory);
Status ask_free_memory(Driver& driver, int64_t* free_bytes, int64_t* total_bytes);

// Where kernels find pinned memory. An address of the device's own is returned as it is.
uint8_t* device_address(const Driver& driver, const volatile void* address);

// Whole pages. Memory that another device has pinned for all is not `is_own`, and needs no unpinning.
Status pin_piece(Driver& driver, Bytes piece, bool is_file, bool* is_own);
// Pins pages of a read-only file mapping for this device alone, and says where its kernels find them.
Status map_file(Driver& driver, Bytes piece, const uint8_t** address);
void unpin_piece(Driver& driver, uint8_t* piece);

// ---- Work. It runs in order within each lane, and has surely started only after a `flush` or a `poll`.

enum class Lane { kernels, experts };

// Whether `start_copy` takes this address, which may be any of the host's.
bool can_copy(const Driver& driver, const uint8_t* address);
Status start_copy(Driver& driver, Lane lane, uint8_t* to, const uint8_t* from, int64_t bytes);
Status start_clear(Driver& driver, uint8_t* to, uint8_t byte, int64_t bytes);
// A driver that compiles kernels at run time starts compiling this one in the background.
void expect_launch(Driver& driver, const Launch& launch);
Status start_launch(Driver& driver, const Launch& launch, LaunchOrder order);
Status flush(Driver& driver);

// The kernels' lane stands still until the host sets `answered`, unless the GPU has taken all the pairs. The
// host then calls `take_answers`.
Launch await_host(const volatile uint32_t* answered, const int32_t* host_row_of, int64_t pairs);
void take_answers(Driver& driver);

// Launches between the first two are not run but recorded, to be replayed by the third.
Status begin_graph(Driver& driver);
Status end_graph(Driver& driver, Launches* graph);
Status start_graph(Driver& driver, const Launches& graph);

// ---- Waiting. No call here blocks.

struct Event;

struct DestroyEvent {
    void operator()(Event* event) const;
};

using OwnedEvent = std::unique_ptr<Event, DestroyEvent>;

// An event has happened once the work that its lane had at the last `mark` has finished. An event that was
// never marked has happened too.
Status create_event(Driver& driver, OwnedEvent* event);
Status mark(Driver& driver, Lane lane, Event* event);
// The lane goes on once the event has happened.
Status follow(Driver& driver, Lane lane, Event* event);
Status poll(Driver& driver, Event* event, bool* has_happened);
Status poll(Driver& driver, Lane lane, bool* is_idle);

// Whoever waits for a Signal's word calls this meanwhile, for the APIs whose kernels cannot write it
// themselves.
void deliver_signals(Driver& driver);

}  // namespace spillway
