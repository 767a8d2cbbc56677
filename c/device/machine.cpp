#include "device/machine.h"

#include "base/os.h"

namespace spillway {

static Status open_card(const MachineSettings& settings, Backend backend, int card, bool named,
                        Machine& machine) {
    const size_t gpu = machine.devices.size();
    const bool is_first_backend = gpu == 0 || machine.devices[0].backend == backend;
    const auto sharers = int(is_first_backend ? std::ranges::count(settings.cards, card) : 0);
    Device device;
    TRY(device_open(backend,
                    {.pool = &machine.pool,
                     .vram_bytes = value_for_gpu(settings.vram_bytes, gpu, 0),
                     .gpu_index = card,
                     .named = named,
                     .sharers = std::max(1, sharers)},
                    &device));
    device.card = card;
    device.max_layers = value_for_gpu(settings.max_layers, gpu, INT64_MAX);
    machine.devices.push_back(std::move(device));
    return {};
}

// Opens the backend's other cards. The user did not name them, so one that does not work is skipped without a
// message. An integrated GPU beside a discrete one is skipped too, since it reads no faster than the CPU.
static void open_further_cards(const MachineSettings& settings, Backend backend, Machine& machine) {
    std::vector<Device>& devices = machine.devices;
    for (int card = 1; card < devices[0].cards; card++)
        std::ignore = open_card(settings, backend, card, false, machine);
    if (!std::ranges::all_of(devices, &Device::shares_ram))
        std::erase_if(devices, [](const Device& device) { return device.shares_ram; });
}

Status machine_open(const MachineSettings& settings, const Monitor& monitor, Machine* machine) {
    Topology topology;
    TRY(read_topology(&topology));
    const int threads = settings.threads ? settings.threads : default_threads(std::ssize(topology.cores));
    TRY(pool_start(machine->pool, threads, topology));
    machine->has_named_cards = !settings.cards.empty();
    for (const auto [backend, named] : settings.gpus) {
        const bool is_first = machine->devices.empty();
        if (!named && !is_first) continue;  // it would most likely find the same card again
        for (const int card : is_first && machine->has_named_cards ? settings.cards : std::vector{0}) {
            const Status opened = open_card(settings, backend, card, named, *machine);
            const bool is_missed = named || !machine->devices.empty();
            if (opened.ok() || !is_missed) continue;
            notice(monitor, strf("not using %s: %s", backend_name(backend), opened.message.c_str()));
            machine->is_short_handed = true;
        }
        if (is_first && !machine->has_named_cards && !machine->devices.empty())
            open_further_cards(settings, backend, *machine);
    }
    return device_open(Backend::cpu, {.pool = &machine->pool, .cpu_kernels = settings.cpu_kernels},
                       &machine->devices.emplace_back());
}

}  // namespace spillway
