#include "state/gpu_state.h"

namespace spillway {

static uint8_t* lowest_address(const GpuState& state) {
    return state.room.data() + state.room.size() - state.vram_bytes;
}

// The highest free place comes first, so that the lowest can be given back.
bool acquire(GpuState& state, StatePart& part, int64_t number) {
    uint8_t*& address = part.addresses[number];
    const int64_t bytes = placed_bytes(part.bytes);
    if (address || bytes == 0) return false;
    if (!part.free_in_vram.empty()) {
        address = part.free_in_vram.extract(std::prev(part.free_in_vram.end())).value();
        return false;
    }
    if (state.vram_bytes + bytes <= std::ssize(state.room)) {
        state.vram_bytes += bytes;
        address = lowest_address(state);
        return true;
    }
    if (!part.free_in_ram.empty()) {
        address = part.free_in_ram.back();
        part.free_in_ram.pop_back();
        return false;
    }
    state.ram_bytes += bytes;
    if (state.failure.ok())
        state.failure = state.gpu->table->layers->allocate_mapped(state.gpu->self(), bytes, &address);
    return true;
}

static bool give_back_lowest(GpuState& state) {
    for (StatePart* part : {&state.pages, &state.blocks}) {
        if (!part->free_in_vram.contains(lowest_address(state))) continue;
        part->free_in_vram.erase(lowest_address(state));
        state.vram_bytes -= placed_bytes(part->bytes);
        return true;
    }
    return false;
}

void release(GpuState& state, StatePart& part, int64_t number) {
    uint8_t* address = std::exchange(part.addresses[number], nullptr);
    if (!address) return;
    if (!any_holds({&state.room, 1}, address)) return part.free_in_ram.push_back(address);
    part.free_in_vram.insert(address);
    for (bool shrinks = true; shrinks;) shrinks = give_back_lowest(state);
}

}  // namespace spillway
