// The weights that a GPU which shares the RAM reads where they lie, in the mapped files.
#include "runtime/runtime.h"
#include "store/page_runs.h"

namespace spillway {

// Kernels load 16 bytes at a time. Safetensors promises only 8, so some shards have to be copied.
static bool is_aligned(const uint8_t* plane) { return uintptr_t(plane) % 16 == 0; }

void UnmapFiles::operator()(const Device* gpu) const {
    std::vector<const uint8_t*> none;
    std::ignore = gpu->table->layers->map_files(gpu->self(), {}, &none);
}

void map_in_place(const Checkpoint& checkpoint, std::span<const Weight> matrices, GpuRuntime& gpu) {
    const Device& device = *gpu.device;
    if (!device.shares_ram || !device.table->layers->map_files) return;
    std::vector<FileRange> planes;
    for (const Weight& w : matrices) {
        if (!is_aligned(w.codes)) continue;
        planes.emplace_back(w.codes, code_bytes(w));
        if (scale_bytes(w) > 0) planes.emplace_back(w.scales, scale_bytes(w));
    }
    std::vector<Bytes> runs = page_runs(checkpoint, std::move(planes), device.piece_bytes);
    InPlace& in_place = gpu.in_place;
    if (!device.table->layers->map_files(device.self(), runs, &in_place.addresses).ok()) return;
    in_place.runs = std::move(runs);
    in_place.mapping.reset(&device);
}

const uint8_t* address_in_place(const InPlace& in_place, const uint8_t* plane, int64_t bytes) {
    const auto end_of = [](Bytes run) -> const uint8_t* { return run.data() + run.size(); };
    const auto run = std::ranges::lower_bound(in_place.runs, plane + bytes, {}, end_of);
    if (run == in_place.runs.end() || plane < run->data() || !is_aligned(plane)) return nullptr;
    return in_place.addresses[run - in_place.runs.begin()] + (plane - run->data());
}

}  // namespace spillway
