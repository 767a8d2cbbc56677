// Opening the expert service: its GPUs, their shares of the experts, and the memory that they read directly.
#include <bit>
#include <numeric>

#include "base/random.h"
#include "experts/calls.h"
#include "store/page_runs.h"
#include "store/read_request.h"

namespace spillway {

void service_open(ExpertService& s, std::vector<ExpertGroup> groups, const Device& cpu, Pool& pool,
                  int64_t gpus) {
    // The estimates start at a fast core's, since a CPU that seemed too slow would get no work and never be
    // measured.
    constexpr double kCoreSecondsPerUnit = 12e-12, kCoreSecondsPerByte = 50e-12;
    s.cpu = &cpu;
    s.pool = &pool;
    s.cpu_seconds_per_unit = kCoreSecondsPerUnit / pool_threads(pool);
    s.cpu_seconds_per_byte = kCoreSecondsPerByte / pool_threads(pool);
    s.gpus.resize(gpus);
    s.groups = std::move(groups);
    for (const ExpertGroup& group : s.groups) {
        s.group_of[group.experts.data()] = std::ssize(s.layers);
        clear_heat(s.layers.emplace_back(ExpertLayer{group.experts}));
        s.gpu_of.emplace_back(group.experts.size(), kOnHost);
        if (group.experts.size() > 1)
            s.passing_bytes = std::max(s.passing_bytes, slot_bytes(group.experts[0]));
    }
    if (std::ranges::any_of(s.groups, &ExpertGroup::is_declined))
        notice(s.monitor, "a GPU has no kernel for some experts' formats, so another device computes them");
}

// How many of a layer's experts a GPU with so many slots always takes. A cache serves most uses of four times
// as many experts, and the bus the others; the CPU keeps half, since it works meanwhile. Rounding keeps the
// share the same when a little more or less VRAM is free.
static int64_t share_size(int64_t experts, int64_t slots) {
    const auto rounded = int64_t(std::bit_floor(uint64_t(slots)));
    return slots >= experts ? experts : std::min(4 * rounded, std::max(experts / 2, rounded));
}

std::vector<int32_t> shuffled_ids(const ExpertGroup& group) {
    std::vector<int32_t> ids(group.experts.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::sort(ids, {}, [&](int32_t id) { return random_bits(uint64_t(group.layer), id); });
    return ids;
}

static void take_share(ExpertService& s, int index, int64_t group) {
    const ExpertGpu& gpu = s.gpus[index];
    const ExpertGroup& g = s.groups[group];
    if (g.owner == index && g.has_same_bits) return;
    std::vector<int32_t> ids = shuffled_ids(g);
    std::erase_if(ids, [&](int32_t id) { return s.gpu_of[group][id] != kOnHost; });
    const int64_t experts = std::ssize(g.experts), slots = gpu.cache.layers[group].slots;
    int64_t count = share_size(experts, slots);
    if (g.has_same_bits) count = std::min(count, experts / 2);  // the layer's own GPU has a cache to use too
    for (const int32_t id : std::span(ids).first(std::min(count, std::ssize(ids))))
        s.gpu_of[group][id] = index;
}

static Status open_tables(const ExpertService& s, ExpertGpu& gpu) {
    int64_t experts = 0;
    for (const ExpertGroup& group : s.groups) experts += std::ssize(group.experts);
    uint8_t* mapped = nullptr;
    if (gpu.holds_layers && experts > 0)
        TRY(gpu.device->table->layers->allocate_mapped(gpu.device->self(), experts * int64_t(sizeof mapped),
                                                       &mapped));
    else
        gpu.own_tables.resize(experts);
    auto* table =
        mapped ? reinterpret_cast<const uint8_t**>(static_cast<void*>(mapped)) : gpu.own_tables.data();
    std::fill_n(table, experts, nullptr);
    for (const ExpertGroup& group : s.groups) {
        gpu.cache.layers.push_back({std::vector<uint8_t*>(group.experts.size()), table});
        table += group.experts.size();
    }
    return {};
}

Status service_add_gpu(ExpertService& s, int index, const Device& device, bool holds_layers,
                       const CacheMemory& memory) {
    ExpertGpu& gpu = s.gpus[index];
    gpu.device = &device;
    gpu.holds_layers = holds_layers;
    TRY(open_tables(s, gpu));
    std::vector<int64_t> cached;
    for (int64_t group = 0; group < std::ssize(s.groups); group++)
        if (std::ranges::count(s.groups[group].caches, index) > 0) cached.push_back(group);
    divide_slots(gpu.cache, s.layers, cached, memory);
    set_window(gpu.cache, memory.window);
    for (const int64_t group : cached) take_share(s, index, group);
    return {};
}

void leave_out_gpu(ExpertService& s, const Device& device, const Status& why) {
    notice(s.monitor, strf("not using %s: %s", backend_name(device.backend), why.message.c_str()));
    s.short_handed = true;
}

using Pin = decltype(DeviceTable::pin);

static void pin_ranges(ExpertService& s, Pin DeviceTable::*pin, std::span<const Bytes> ranges) {
    for (ExpertGpu& gpu : s.gpus) {
        if (!gpu.device || !(gpu.device->table->*pin) || ranges.empty()) continue;

        const Status status = (gpu.device->table->*pin)(gpu.device->self(), ranges, &gpu.pinned);
        if (!gpu.pinning) gpu.pinning.reset(gpu.device);
        if (!status.ok())
            notice(s.monitor, strf("%s uploads to %s will be slower: %s", gpu.pinned.empty() ? "all" : "some",
                                   backend_name(gpu.device->backend), status.message.c_str()));
    }
}

void service_pin(ExpertService& s, Bytes memory) {
    pin_ranges(s, &DeviceTable::pin, {&memory, !memory.empty()});
}

// The runs of pages that hold routed experts.
static std::vector<Bytes> expert_pages(const ExpertService& s, const Checkpoint& checkpoint) {
    std::vector<FileRange> planes;
    for (const ExpertLayer& layer : s.layers) {
        for (const Expert& expert : is_routed(layer) ? layer.experts : std::span<const Expert>()) {
            const ReadRequest request = read_request(expert);
            for_planes(request,
                       [&](const uint8_t* plane, int64_t bytes) { planes.emplace_back(plane, bytes); });
        }
    }
    return page_runs(checkpoint, std::move(planes));
}

void service_pin_files(ExpertService& s, const Checkpoint& checkpoint) {
    const auto can_pin = [](const ExpertGpu& gpu) { return gpu.device && gpu.device->table->pin_files; };
    if (std::ranges::any_of(s.gpus, can_pin))
        pin_ranges(s, &DeviceTable::pin_files, expert_pages(s, checkpoint));
}

void service_unpin(ExpertService& s) {
    for (ExpertGpu& gpu : s.gpus) {
        gpu.pinning.reset();
        gpu.pinned.clear();
    }
}

}  // namespace spillway
