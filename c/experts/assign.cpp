// Which device computes each chosen expert.
#include "experts/calls.h"

namespace spillway {

// A counting sort.
void group_pairs(ExpertService& s, OpenCall& c, const int32_t* row_of) {
    const ExpertCall& call = c.call;
    const auto pairs = int32_t(call.x.rows * call.top_k);
    const auto id_of = [&](int32_t pair) { return call.ids ? call.ids[pair] : 0; };
    const auto is_left = [&](int32_t pair) {
        return id_of(pair) >= 0 && (!row_of || row_of[pair] != Mailbox::kTaken);
    };
    c.uses.assign(call.experts.size(), 0);
    for (int32_t pair = 0; pair < pairs; pair++)
        if (is_left(pair)) c.uses[id_of(pair)]++;
    c.assignments.clear();
    int32_t end = 0;
    for (int32_t id = 0; id < std::ssize(c.uses); id++) {
        if (c.uses[id] > 0) c.assignments.push_back({{&call.experts[id], end, c.uses[id]}, id});
        end += c.uses[id];
        c.uses[id] = end;
    }
    c.pairs.resize(end);
    for (int32_t pair = pairs - 1; pair >= 0; pair--)
        if (is_left(pair)) c.pairs[--c.uses[id_of(pair)]] = pair;

    std::ranges::fill(c.uses, 0);
    for (int32_t pair = 0; pair < pairs; pair++)
        if (id_of(pair) >= 0) c.uses[id_of(pair)]++;
    if (!call.ids) return;
    add_heat(s.layers[c.group], c.uses, call.x.rows);
    const int64_t chosen = std::ssize(c.uses) - std::ranges::count(c.uses, 0);
    s.counts.chosen_bytes += chosen * expert_bytes(call.experts[0]);
}

// ---- The fixed rule. It looks at the expert's id and its number of rows, and at nothing that varies.

static int fixed_gpu(const ExpertService& s, const OpenCall& c, const Assignment& a) {
    const ExpertGroup& group = s.groups[c.group];
    const int sharer = s.gpu_of[c.group][a.id];
    if (sharer != kOnHost && is_available(s.gpus[sharer])) return sharer;
    const bool has_many_rows = !c.call.short_spans && a.task.count > kFewRows;
    if (!has_many_rows || group.takers.empty() || slot_bytes(*a.task.expert) > s.passing_bytes)
        return kOnHost;
    const int taker = group.takers[a.id % group.takers.size()];
    return is_available(s.gpus[taker]) ? taker : c.call.device;
}

// ---- The free choice, between the CPU and a GPU that gives the same bits.

// A unit is one byte of an expert times one token. Reading the expert costs the CPU as much as 8 more tokens.
// A quant's weight costs about 0.8 bytes, however few bits it has.
static double cpu_units(const ExpertTask& task) {
    const Weight& up = task.expert->up;
    const double least_bytes = is_quant(up.format) ? 0.8 * double(3 * up.rows * up.cols) : 0;
    return std::max(double(expert_bytes(*task.expert)), least_bytes) * (task.count + 8);
}

double expected_cpu_seconds(const ExpertService& s, const ExpertTask& task) {
    return s.cpu_seconds_per_unit * cpu_units(task);
}

void learn_cpu_cost(ExpertService& s, std::span<const ExpertTask> tasks, double seconds) {
    double units = 0;
    for (const ExpertTask& task : tasks) units += cpu_units(task);
    learn(s.cpu_seconds_per_unit, seconds / units, 0.5);
}

// If the bus ended before the CPU, its real time is unknown, so its estimated rate is raised a little.
// Asking the GPU takes a moment even then, and longer when it has been idle for long.
void learn_bus_rate(ExpertGpu& gpu, int64_t bytes, double seconds, double late_seconds) {
    constexpr double kGrowth = 1.03, kMostLoss = 0.9, kQuerySeconds = 15e-6, kQueryShare = 0.01;
    const bool is_late = late_seconds > std::max(kQuerySeconds, kQueryShare * seconds) && seconds > 0;
    const double sample = is_late ? double(bytes) / seconds : kGrowth * gpu.bus_rate;
    set_bus_rate(gpu, std::max(sample, kMostLoss * gpu.bus_rate));
}

// Moves the CPU's experts with the most rows to the GPU, as many as make the call end soonest.
static void share_with_bus(ExpertService& s, OpenCall& c) {
    const ExpertGpu& gpu = s.gpus[c.call.device];
    const double upload_seconds = double(expert_bytes(c.call.experts[0])) / gpu.bus_rate;
    const double fetch_seconds = 2 * double(bytes_of(c.call.x).size()) / gpu.bus_rate;  // if the CPU has any
    double cpu_seconds = 0, bus_seconds = 0;
    std::vector<Assignment*> left;
    for (Assignment& a : c.assignments) {
        if (a.device == c.call.device && needs_ram(a)) bus_seconds += upload_seconds;
        if (a.device != kOnHost || a.rank != kLocal) continue;
        cpu_seconds += expected_cpu_seconds(s, a.task);
        left.push_back(&a);
    }
    std::ranges::stable_sort(left, {}, [](const Assignment* a) { return -a->task.count; });
    // Experts that are not pinned are copied by the CPU's threads, which then do nothing else.
    const auto seconds = [&] {
        return gpu.pinned.empty() ? cpu_seconds + bus_seconds : std::max(cpu_seconds, bus_seconds);
    };
    size_t best_count = 0;
    double best_seconds = fetch_seconds + seconds();
    for (size_t count = 1; count <= left.size(); count++) {
        cpu_seconds -= expected_cpu_seconds(s, left[count - 1]->task);
        bus_seconds += upload_seconds;
        const double total = seconds() + (count < left.size() ? fetch_seconds : 0);
        if (total >= best_seconds) continue;
        best_seconds = total;
        best_count = count;
    }
    s.counts.split_seconds += best_seconds;
    for (Assignment* a : std::span(left).first(best_count)) {
        a->device = c.call.device;
        find_slot(s, c, a->device, *a);
    }
}

void assign_devices(ExpertService& s, OpenCall& c) {
    const int owner = c.call.device;
    const bool is_free = owner != kOnHost && s.groups[c.group].has_same_bits;
    for (Assignment& a : c.assignments) {
        a.device = fixed_gpu(s, c, a);
        a.is_summed = a.device != kOnHost;
        if (!a.is_summed && is_free) {
            const ExpertGpu& gpu = s.gpus[owner];
            if (ahead_slot(gpu, c, a.id) || gpu.cache.layers[c.group].slot_of[a.id]) a.device = owner;
        }
        if (a.device != kOnHost) find_slot(s, c, a.device, a);
    }
    if (s.cluster) assign_ranks(c);
    if (is_free && !c.call.short_spans) share_with_bus(s, c);
}

}  // namespace spillway
