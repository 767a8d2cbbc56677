#include "device/device.h"

#include "device/library.h"

namespace spillway {

bool backend_is_built(Backend backend) {
    return backend == Backend::cpu || library_is_built(backend_name(backend));
}

Status device_open(Backend backend, const DeviceSettings& settings, Device* device) {
    if (backend == Backend::cpu) return cpu_open(settings, device);
    void* entry = nullptr;
    TRY(find_in_library(backend_name(backend), "spillway_open_backend", false, &entry));
    Status status;
    reinterpret_cast<decltype(&spillway_open_backend)>(entry)(settings, device, &status);
    return status;
}

}  // namespace spillway
