#include "engine/machine.h"

#include "base/os.h"

namespace spillway {

const Device* layer_gpu(const Machine& machine) {
    for (const Device& device : machine.devices)
        if (device.table->layers) return &device;
    return nullptr;
}

Status machine_open(const MachineSettings& settings, const Monitor& monitor, Machine* machine) {
    TRY(pool_start(machine->pool, settings.threads ? settings.threads : default_threads()));
    DeviceSettings device_settings = {&machine->pool, settings.vram_bytes, settings.cpu_kernels,
                                      settings.gpu_index};
    for (const auto [backend, named] : settings.gpus) {
        if (!named && !machine->devices.empty()) continue;  // it would most likely find the same card again
        device_settings.named = named;
        Device device;
        const Status status = device_open(backend, device_settings, &device);
        if (status.ok()) {
            machine->devices.push_back(std::move(device));
        } else if (named) {
            notice(monitor, strf("not using %s: %s", backend_name(backend), status.message.c_str()));
            machine->is_short_handed = true;
        }
    }
    return device_open(Backend::cpu, device_settings, &machine->devices.emplace_back());
}

}  // namespace spillway
