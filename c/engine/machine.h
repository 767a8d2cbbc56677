// The threads and devices that a run uses.
#pragma once

#include "base/monitor.h"
#include "device/device.h"

namespace spillway {

struct WantedBackend {
    Backend backend;
    bool named;  // by the user, who is then told if it cannot be used
};

struct MachineSettings {
    int threads = 0;                  // 0: one for each physical core
    std::vector<WantedBackend> gpus;  // in the order of Backend
    int64_t vram_bytes = 0;
    std::string cpu_kernels;
    int gpu_index = 0;
};

struct Machine {
    Pool pool;
    std::vector<Device> devices;   // the chain; the CPU is last
    bool is_short_handed = false;  // a backend was named and is not usable, or a GPU has been lost
};

// The first GPU of the chain that can hold layers, or null.
const Device* layer_gpu(const Machine& machine);

Status machine_open(const MachineSettings& settings, const Monitor& monitor, Machine* machine);

}  // namespace spillway
