#include "state/gpu_state.h"

namespace spillway {

static int64_t lowest_offset(const GpuState& state) { return state.memory.bytes - state.vram_bytes; }

// Allocates just below the VRAM that the state already has. Null if there is no room.
static uint8_t* take_vram(GpuState& state, int64_t bytes) {
    const int64_t end = lowest_offset(state),
                  piece_first = end > 0 ? piece_at(state.memory, end - 1).first : 0;
    const int64_t gap_bytes = end - bytes < piece_first ? end - piece_first : 0;
    if (state.vram_bytes + gap_bytes + bytes > state.room_bytes) return nullptr;
    if (gap_bytes > 0) state.gaps[piece_first] = gap_bytes;
    state.vram_bytes += gap_bytes + bytes;
    return memory_at(state.memory, lowest_offset(state)).data();
}

// The highest free place comes first, so that the lowest can be given back.
bool acquire(GpuState& state, StatePart& part, int64_t number) {
    uint8_t*& address = part.addresses[number];
    const int64_t bytes = placed_bytes(part.bytes);
    if (address || bytes == 0) return false;
    if (!part.free_in_vram.empty()) {
        address =
            memory_at(state.memory, part.free_in_vram.extract(std::prev(part.free_in_vram.end())).value())
                .data();
        return false;
    }
    address = take_vram(state, bytes);
    if (address) return true;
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
        if (!part->free_in_vram.contains(lowest_offset(state))) continue;
        part->free_in_vram.erase(lowest_offset(state));
        state.vram_bytes -= placed_bytes(part->bytes);
        const auto gap = state.gaps.extract(lowest_offset(state));
        if (gap) state.vram_bytes -= gap.mapped();
        return true;
    }
    return false;
}

void release(GpuState& state, StatePart& part, int64_t number) {
    uint8_t* address = std::exchange(part.addresses[number], nullptr);
    if (!address) return;
    const int64_t offset = offset_of(state.memory, address);
    if (offset < 0) return part.free_in_ram.push_back(address);
    part.free_in_vram.insert(offset);
    for (bool shrinks = true; shrinks;) shrinks = give_back_lowest(state);
}

}  // namespace spillway
