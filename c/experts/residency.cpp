// Which experts the GPUs keep.
#include <numeric>

#include "base/os.h"
#include "experts/calls.h"
#include "experts/replay.h"
#include "experts/streamer.h"

namespace spillway {

bool is_in_vram(const ExpertService& s, int64_t group, int32_t id) {
    return std::ranges::any_of(s.groups[group].caches, [&](int index) {
        const ExpertGpu& gpu = s.gpus[index];
        return is_available(gpu) && gpu.cache.layers[group].slot_of[id];
    });
}

// Whether short steps would use the GPU's copy.
static bool may_keep(const ExpertService& s, int gpu, int64_t group, int64_t id) {
    const int sharer = s.gpu_of[group][id];
    return sharer == gpu || (sharer == kOnHost && s.groups[group].owner == gpu &&
                             s.groups[group].has_same_bits && rank_of(s.layers[group], id) == kLocal);
}

// So that the two caches hold different experts, the RAM's copy of one that a GPU has is the first to go.
static void note_residence(ExpertService& s, int64_t group, int64_t id, bool on_gpu) {
    RamSlot* slot = s.streamer ? slot_of(s.streamer->experts, group, id) : nullptr;
    if (slot) set_spare(s.streamer->experts, *slot, on_gpu);
}

// Finds an empty slot, or empties that of an expert which is colder by `margin`. While RAM is short, what a
// GPU gives up may be in no cache at all, and one read from a drive costs more than many uses on the GPU
// save. So it gives up only what the RAM has, or would not keep either.
static bool make_room(ExpertService& s, const OpenCall& c, int gpu, int64_t id, float margin) {
    constexpr float kNegligibleHeat = 0.25f;
    VramLayer& held = s.gpus[gpu].cache.layers[c.group];
    if (!held.empty.empty()) return true;
    const ExpertLayer& layer = s.layers[c.group];
    const int64_t victim = coldest_resident(held, layer, c.uses);
    if (victim < 0 || layer.heat[id] <= layer.heat[victim] + margin) return false;
    if (s.streamer && !slot_of(s.streamer->experts, c.group, victim) &&
        layer.heat[victim] > coldest_heat(s.streamer->experts, c.group) + kNegligibleHeat)
        return false;
    vacate(held, victim);
    note_residence(s, c.group, victim, false);
    return true;
}

void find_slot(ExpertService& s, const OpenCall& c, int index, Assignment& a) {
    ExpertGpu& gpu = s.gpus[index];
    VramLayer& held = gpu.cache.layers[c.group];
    a.task.slot = held.slot_of[a.id];
    if (!a.task.slot) a.task.slot = ahead_slot(gpu, c, a.id);
    a.task.upload = !a.task.slot && may_keep(s, index, c.group, a.id) && make_room(s, c, index, a.id, 0);
    if (a.task.upload) held.published[a.id] = a.task.slot = occupy(held, a.id);
}

Status publish_fills(ExpertGpu& gpu, int64_t most_open) {
    VramCache& cache = gpu.cache;
    if (cache.fills.empty()) return {};
    int64_t open = 0;
    TRY(gpu.device->table->layers->open_fills(gpu.device->self(), most_open, &open));
    for (; std::ssize(cache.fills) > open; cache.fills.pop_front()) {
        VramLayer& held = cache.layers[cache.fills.front().layer];
        for (const int32_t id : cache.fills.front().ids) held.published[id] = held.slot_of[id];
    }
    if (open == 0) gpu.bus_busy_until = 0;
    return {};
}

void start_fill(ExpertGpu& gpu, int64_t group, std::span<const ExpertTask> tasks, std::vector<int32_t> ids) {
    const int64_t bytes = std::ssize(tasks) * expert_bytes(*tasks[0].expert);
    if (gpu.bus_rate > 0)
        gpu.bus_busy_until = std::max(gpu.bus_busy_until, now_seconds()) + double(bytes) / gpu.bus_rate;
    gpu.device->table->layers->fill(gpu.device->self(), tasks, false);
    gpu.cache.fills.push_back({group, std::move(ids)});
    gpu.fills_since_crossing++;
}

// The experts have slots, and are at hand.
static void fill_slots(ExpertService& s, ExpertGpu& gpu, int64_t group, std::vector<int32_t> ids) {
    if (ids.empty()) return;
    std::vector<ExpertTask> tasks;
    for (const int32_t id : ids) {
        tasks.push_back({expert_at_hand(s, group, id), 0, 0, gpu.cache.layers[group].slot_of[id], true});
        note_residence(s, group, id, true);
    }
    s.counts.uploaded_bytes += std::ssize(tasks) * expert_bytes(*tasks[0].expert);
    start_fill(gpu, group, tasks, std::move(ids));
}

// An expert must be hotter than its victim by a margin, for two reasons: an upload takes as much RAM
// bandwidth as a use on the CPU, and the hottest of several experts is partly just the luckiest. Without
// pinned memory an upload takes the CPU's threads too, so the margin is larger.
uint8_t* admit(ExpertService& s, const OpenCall& c, int32_t id, const Expert& at_hand) {
    constexpr float kPinnedMargin = 1, kUnpinnedMargin = 4;
    const int owner = s.groups[c.group].owner;
    ExpertGpu& gpu = s.gpus[owner];
    const bool has_room =
        make_room(s, c, owner, id, is_pinned(gpu, at_hand) ? kPinnedMargin : kUnpinnedMargin);
    return has_room ? occupy(gpu.cache.layers[c.group], id) : nullptr;
}

void admit_hot_experts(ExpertService& s, const OpenCall& c) {
    constexpr size_t kMostOpenFills = 3;
    const int owner = s.groups[c.group].owner;
    ExpertGpu& gpu = s.gpus[owner];
    if (!publish_fills(gpu).ok() || gpu.cache.fills.size() >= kMostOpenFills) return;
    VramLayer& held = gpu.cache.layers[c.group];
    std::vector<int32_t> missed, admitted;
    for (const Assignment& a : c.assignments)
        if (!held.slot_of[a.id] && may_keep(s, owner, c.group, a.id)) missed.push_back(a.id);
    std::ranges::stable_sort(missed, {}, [&](int32_t id) { return -s.layers[c.group].heat[id]; });
    for (const int32_t id : missed) {
        const Expert* expert = expert_at_hand(s, c.group, id);
        if (!expert) continue;
        if (!admit(s, c, id, *expert)) break;
        admitted.push_back(id);
        s.counts.traffic.uploaded += expert_bytes(*expert);
    }
    fill_slots(s, gpu, c.group, std::move(admitted));
}

static std::vector<int32_t> hottest_first(const ExpertLayer& layer) {
    std::vector<int32_t> ids(layer.experts.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::stable_sort(ids, {}, [&](int32_t id) { return -layer.heat[id]; });
    return ids;
}

void upload_ahead(ExpertService& s, int64_t index) {
    const ExpertGroup& group = s.groups[index];
    if (group.owner == kOnHost || s.streamer || (s.replay && s.replay->is_narrow)) return;
    ExpertGpu& gpu = s.gpus[group.owner];
    const int64_t bytes = slot_bytes(group.experts[0]);
    std::vector<ExpertTask> tasks;
    gpu.ahead_slot_of.assign(group.experts.size(), nullptr);
    gpu.ahead_group = index;
    for (const int32_t id : hottest_first(s.layers[index])) {
        const int64_t used_bytes = std::ssize(tasks) * bytes;
        if (used_bytes + bytes > std::ssize(gpu.memory.ahead)) break;
        if (group.takers[id % group.takers.size()] != group.owner || is_in_vram(s, index, id) ||
            !is_pinned(gpu, group.experts[id]))
            continue;
        gpu.ahead_slot_of[id] = &gpu.memory.ahead[used_bytes];
        tasks.push_back({&group.experts[id], 0, 0, gpu.ahead_slot_of[id], true});
        s.counts.uploaded_bytes += expert_bytes(group.experts[id]);
    }
    if (tasks.empty()) return;
    gpu.device->table->layers->fill(gpu.device->self(), tasks, true);
    gpu.cache.fills.push_back({index, {}});
}

// Reads the experts in, a few at a time, and uploads them.
static Status fill_from_drive(ExpertService& s, ExpertGpu& gpu, int64_t group, std::span<const int32_t> ids) {
    RamCache& ram = s.streamer->experts;
    const size_t at_once =
        std::min<size_t>(std::ranges::count(ram.slots, ram.held[group].slot_bytes, &RamSlot::bytes), 16);
    while (!ids.empty()) {
        if (is_cancelled(s.monitor)) return cancelled();
        const auto some = ids.first(std::min(ids.size(), at_once));
        ids = ids.subspan(some.size());
        release_all(ram);
        lease_experts(ram, group, some, Urgency::needed, Borrow::yes);
        std::vector<int32_t> found;
        for (const int32_t id : some) {
            RamSlot* slot = slot_of(ram, group, id);
            if (!slot || !read_wait(s.streamer->reader, slot->read).ok())
                continue;  // a request will report it
            mark_used(ram, *slot);
            occupy(gpu.cache.layers[group], id);
            found.push_back(id);
        }
        fill_slots(s, gpu, group, std::move(found));
        TRY(publish_fills(gpu, 0));
    }
    release_all(ram);
    return {};
}

// Fills the GPU's empty slots with the hottest experts. If they must come from a drive, it takes only those
// that have been used.
static Status warm_gpu(ExpertService& s, int index) {
    ExpertGpu& gpu = s.gpus[index];
    if (!gpu.device || !gpu.device->table->layers) return {};
    for (int64_t group = 0; group < std::ssize(s.groups); group++) {
        VramLayer& held = gpu.cache.layers[group];
        if (held.empty.empty() || !s.groups[group].is_routed) continue;
        std::vector<int32_t> ids = hottest_first(s.layers[group]);
        std::erase_if(ids, [&](int32_t id) {
            return held.slot_of[id] || !may_keep(s, index, group, id) ||
                   (s.streamer && s.layers[group].heat[id] == 0);
        });
        ids.resize(std::min(ids.size(), held.empty.size()));
        if (s.streamer) {
            TRY(fill_from_drive(s, gpu, group, ids));
            continue;
        }
        for (const int32_t id : ids) occupy(held, id);
        fill_slots(s, gpu, group, std::move(ids));
    }
    return {};
}

Status service_warm(ExpertService& s) {
    for (int index = 0; index < std::ssize(s.gpus); index++) TRY(warm_gpu(s, index));
    return await_readers(s);
}

Status service_set_window(ExpertService& s, int index, Offsets window) {
    ExpertGpu& gpu = s.gpus[index];
    if (!changes_slots(gpu.cache, window)) return {};
    Status status = publish_fills(gpu, 0);
    if (status.ok() && gpu.device->table->layers)
        status = gpu.device->table->layers->check(gpu.device->self());
    const bool has_gained = set_window(gpu.cache, window);
    return status.ok() && has_gained && !s.streamer && !gpu.pinned.empty() ? warm_gpu(s, index) : status;
}

void service_forget(ExpertService& s) {
    std::ignore = await_readers(s);
    for (ExpertGpu& gpu : s.gpus) {
        gpu.cache.fills.clear();
        for (VramLayer& held : gpu.cache.layers)
            for (int64_t id = 0; id < std::ssize(held.slot_of); id++) vacate(held, id);
    }
}

Status await_readers(ExpertService& s) {
    for (ExpertGpu& gpu : s.gpus) {
        TRY(publish_fills(gpu, 0));
        if (gpu.has_open_jobs) TRY(gpu.device->table->wait(gpu.device->self(), &gpu.sum));
        gpu.has_open_jobs = false;
    }
    return {};
}

}  // namespace spillway
