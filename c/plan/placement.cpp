#include "plan/placement.h"

#include "state/gpu_state.h"

namespace spillway {

int64_t state_bytes(const GpuLayers& gpu, int64_t pages, int64_t blocks) {
    return pages * placed_bytes(gpu.page_part.bytes) + blocks * placed_bytes(gpu.block_part.bytes);
}

// A place between two layers, and where it divides the state. Layers that share state cannot be divided.
struct Cut {
    int64_t page_byte, block_byte;
    bool is_allowed = true;
};

static std::vector<Cut> list_cuts(const Profile& profile, const StateLayout& state) {
    const std::vector<LayerProfile>& layers = profile.layers;
    std::vector<Cut> cuts(layers.size() + 1, {state.page_bytes, state.fixed_bytes});
    for (int64_t l = std::ssize(layers) - 1; l >= 0; l--)
        cuts[l] = {std::min(cuts[l + 1].page_byte, layers[l].pages.first),
                   std::min(cuts[l + 1].block_byte, layers[l].blocks.first)};
    int64_t last_page_byte = -1, last_block_byte = -1;
    for (size_t l = 0; l < layers.size(); l++) {
        cuts[l].is_allowed = last_page_byte < cuts[l].page_byte && last_block_byte < cuts[l].block_byte;
        last_page_byte = std::max(last_page_byte, layers[l].pages.last);
        last_block_byte = std::max(last_block_byte, layers[l].blocks.last);
    }
    return cuts;
}

// The most layers before `end` that fit the room, if each needs `extra_bytes` more.
static GpuLayers fill_gpu(const PlacementRequest& r, std::span<const Cut> cuts, const Room& room, int64_t end,
                          int64_t extra_bytes) {
    GpuLayers best = {.is_used = room.is_usable, .first_layer = end}, gpu = best;
    while (gpu.first_layer > 0 && gpu.layers < room.max_layers) {
        gpu.first_layer--;
        gpu.layers++;
        const LayerProfile& layer = r.profile.layers[gpu.first_layer];
        const Cut &from = cuts[gpu.first_layer], &to = cuts[end];
        gpu.weight_bytes += layer.weight_bytes + (r.with_experts ? layer.expert_bytes : 0);
        gpu.page_part = {from.page_byte, to.page_byte - from.page_byte};
        gpu.block_part = {from.block_byte, to.block_byte - from.block_byte};
        const int64_t spare_bytes = room.bytes - gpu.weight_bytes - state_bytes(gpu, r.pages, r.blocks);
        if (spare_bytes < std::max(room.workspace_bytes, gpu.layers * extra_bytes)) break;
        if (from.is_allowed) best = gpu;
    }
    return best;
}

static Placement fill_gpus(const PlacementRequest& r, std::span<const Cut> cuts, int64_t extra_bytes) {
    Placement p = {.gpus = std::vector<GpuLayers>(r.rooms.size()), .first_gpu_layer = r.model.network.layers};
    for (int64_t i = std::ssize(r.rooms) - 1; i >= 0; i--) {
        p.gpus[i] = fill_gpu(r, cuts, r.rooms[i], p.first_gpu_layer, extra_bytes);
        p.first_gpu_layer = p.gpus[i].first_layer;
    }
    return p;
}

// Only where the experts need no room, a GPU keeps the tables too.
static void place_tables(const PlacementRequest& r, Placement& p) {
    for (size_t i = 0; i < p.gpus.size(); i++) {
        GpuLayers& gpu = p.gpus[i];
        int64_t bytes = 0;
        for (const LayerProfile& layer : std::span(r.profile.layers).subspan(gpu.first_layer, gpu.layers))
            bytes += layer.table_bytes;
        gpu.holds_tables = gpu.weight_bytes + bytes + state_bytes(gpu, r.pages, r.blocks) <=
                           r.rooms[i].bytes - r.rooms[i].workspace_bytes;
        if (gpu.holds_tables) gpu.weight_bytes += bytes;
    }
}

// A GPU without layers helps with every layer. Without one, the CPU's layers are dealt to the other GPUs.
static void find_helpers(const PlacementRequest& r, const Placement& p, ExpertGroup& group) {
    std::vector<int> idle, busy;
    for (int i = 0; i < std::ssize(p.gpus); i++) {
        if (!p.gpus[i].is_used) continue;
        if (takes_experts(r.machine.devices[i], group.experts))
            (p.gpus[i].layers == 0 ? idle : busy).push_back(i);
        else
            group.is_declined = true;
    }
    if (group.owner != kOnHost) group.caches = {group.owner};
    group.caches.insert(group.caches.end(), idle.begin(), idle.end());
    if (group.caches.empty() && !busy.empty()) group.caches = {busy[group.layer % std::ssize(busy)]};
    if (!group.is_routed) group.caches.resize(std::min<size_t>(group.caches.size(), 1));
    if (group.caches.empty()) return;

    // Every card has a bus of its own, so a long step's experts are dealt to all that can hold layers.
    group.takers = {group.caches[0]};
    const auto has_taker_on_card = [&](int i) {
        return std::ranges::any_of(group.takers, [&](int taker) {
            return r.machine.devices[taker].card == r.machine.devices[i].card;
        });
    };
    for (const std::vector<int>* gpus : {&busy, &idle})
        for (const int i : *gpus)
            if (group.is_routed &&
                r.machine.devices[i].backend == r.machine.devices[group.takers[0]].backend &&
                !has_taker_on_card(i))
                group.takers.push_back(i);
}

void set_owner(const Machine& machine, int owner, bool exact, ExpertGroup& group) {
    const Device& cpu = machine.devices.back();
    const Expert& expert = group.experts[0];
    group.owner = owner;
    group.arithmetic = {cpu.table->arithmetic(cpu.self(), expert.up.format, exact),
                        cpu.table->arithmetic(cpu.self(), expert.down.format, exact)};
    group.has_same_bits =
        owner != kOnHost && machine.devices[owner].follows_cpu && gpu_can_follow(group.arithmetic, expert);
}

static void place_groups(const PlacementRequest& r, Placement& p) {
    for (ExpertGroup group : r.profile.groups) {
        const int device = p.device_of_layer[group.layer];
        const bool has_kernels = device != kOnHost && takes_experts(r.machine.devices[device], group.experts);
        if (has_kernels && (!group.is_routed || p.holds_experts)) continue;  // they are ops like any other
        set_owner(r.machine, has_kernels && group.experts.size() > 1 ? device : kOnHost, r.exact, group);
        find_helpers(r, p, group);
        p.group_of[group.experts.data()] = p.groups.size();
        p.groups.push_back(std::move(group));
    }
}

Placement place(const PlacementRequest& r) {
    const std::vector<Cut> cuts = list_cuts(r.profile, r.model.state);
    const int64_t first_layer = fill_gpus(r, cuts, 0).first_gpu_layer;
    int64_t low = 0, high = int64_t(1) << 44;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (fill_gpus(r, cuts, middle).first_gpu_layer == first_layer ? low : high) = middle;
    }
    Placement p = fill_gpus(r, cuts, low);
    p.device_of_layer.assign(r.model.network.layers, kOnHost);
    for (int i = 0; i < std::ssize(p.gpus); i++)
        std::fill_n(p.device_of_layer.begin() + p.gpus[i].first_layer, p.gpus[i].layers, i);
    p.holds_experts =
        r.with_experts && first_layer == 0 &&
        std::ranges::all_of(r.profile.groups, [&](const ExpertGroup& g) {
            return !g.is_routed || takes_experts(r.machine.devices[p.device_of_layer[g.layer]], g.experts);
        });
    if (p.holds_experts) place_tables(r, p);
    for (GpuLayers& gpu : p.gpus) gpu.is_used &= gpu.layers > 0 || !p.holds_experts;
    place_groups(r, p);
    return p;
}

}  // namespace spillway
