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
    std::string cpu_kernels;
    std::vector<int> cards;  // of the first usable GPU backend; empty for all of them
    // One value for every GPU, or one for each in order, of which the last stands for any further ones.
    std::vector<int64_t> vram_bytes, max_layers;
};

inline int64_t value_for_gpu(const std::vector<int64_t>& values, size_t gpu, int64_t otherwise) {
    return values.empty() ? otherwise : values[std::min(gpu, values.size() - 1)];
}

struct Cluster;

struct Machine {
    Pool pool;
    std::vector<Device> devices;   // the GPUs in order of preference, and then the CPU
    bool is_short_handed = false;  // a backend was named and is not usable, or a GPU has been lost
    bool has_named_cards = false;  // by --gpu, so all are used even if one could hold the model
    Cluster* cluster = nullptr;    // borrowed; on rank 0, if a launcher has started other ranks
};

// The CPU's index among the devices, which is also the number of GPUs.
inline int host_of(const Machine& machine) { return int(machine.devices.size()) - 1; }

Status machine_open(const MachineSettings& settings, const Monitor& monitor, Machine* machine);

}  // namespace spillway
