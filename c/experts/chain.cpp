#include "experts/chain.h"

namespace spillway {

constexpr int kMaxFailures = 3;  // in a row; then the device is dropped

static bool is_cpu(const Tier& tier) { return tier.device->backend == Backend::cpu; }

void widen_limits(JobLimits& limits, const ExpertCall& call) {
    const int64_t pairs = call.x.rows * call.top_k;
    limits.pairs = std::max(limits.pairs, pairs);
    limits.tasks = std::max(limits.tasks, std::ssize(call.experts));
    limits.row_values = std::max(limits.row_values, call.x.rows * call.x.cols);
    limits.hidden_values = std::max(limits.hidden_values, pairs * call.experts[0].gate.rows);
    limits.pair_values = std::max(limits.pair_values, pairs * padded_stride(call.x.cols));
    if (call.experts.size() > 1) limits.slot_bytes = std::max(limits.slot_bytes, slot_bytes(call.experts[0]));
}

void chain_declare(Chain& chain, const ExpertCall& call) {
    widen_limits(chain.limits, call);
    chain.layers.push_back(call.experts);
}

// An expert that every token uses saves the most for its bytes, so those come first. The routed layers
// share the rest evenly, which keeps the device and the CPU both busy in each.
static void divide_slots(const Chain& chain, Tier& tier, std::span<uint8_t> memory) {
    std::vector<std::span<const Expert>> layers = chain.layers;
    std::ranges::stable_sort(layers, {}, &std::span<const Expert>::size);
    for (int64_t left = std::ssize(layers); const std::span<const Expert> experts : layers) {
        const int64_t bytes = slot_bytes(experts[0]),
                      share_bytes = std::ssize(memory) / (experts.size() == 1 ? 1 : left);
        const int64_t slots = std::min(std::ssize(experts), share_bytes / bytes);
        tier.layers[experts.data()] = {memory.data(), slots, std::vector<uint8_t*>(experts.size()),
                                       std::vector<bool>(experts.size())};
        memory = memory.subspan(slots * bytes);
        left--;
    }
}

Status chain_reserve(Chain& chain, std::span<Device> devices) {
    int64_t all_bytes = 0;
    for (const std::span<const Expert> experts : chain.layers)
        all_bytes += std::ssize(experts) * slot_bytes(experts[0]);
    const int64_t wanted_bytes = std::min(all_bytes, chain.max_resident_bytes);
    for (Device& device : devices) {
        Tier tier = {&device};
        std::span<uint8_t> slots;
        if (Status status = device.table->reserve(device.self(), chain.limits, wanted_bytes, &slots);
            !status.ok()) {
            if (is_cpu(tier)) return status;
            notice(chain.monitor,
                   strf("not using %s: %s", backend_name(device.backend), status.message.c_str()));
            chain.short_handed = true;
            continue;
        }
        if (!is_cpu(tier)) divide_slots(chain, tier, slots);
        tier.tasks.reserve(chain.limits.tasks);
        chain.tiers.push_back(std::move(tier));
    }
    chain.pairs.resize(chain.limits.pairs);
    chain.pending.reserve(chain.limits.tasks);
    return {};
}

// A counting sort of the pairs by expert. The busiest expert comes first, and so gets a free slot first.
static void group_pairs(Chain& chain, const ExpertCall& call) {
    const auto pairs = int32_t(call.x.rows * call.top_k);
    std::vector<ExpertTask>& tasks = chain.pending;
    tasks.clear();
    for (const Expert& expert : call.experts) tasks.push_back({&expert, 0, 0, nullptr, false});
    for (int32_t pair = 0; pair < pairs; pair++) tasks[call.ids[pair]].count++;
    for (int32_t end = 0; ExpertTask & task : tasks) task.first = end += task.count;
    for (int32_t pair = pairs; pair-- > 0;) chain.pairs[--tasks[call.ids[pair]].first] = pair;
    std::erase_if(tasks, [](const ExpertTask& task) { return task.count == 0; });
    std::ranges::sort(tasks, {}, [](const ExpertTask& task) { return std::pair(-task.count, task.first); });
}

// Whether the tier takes the task, and if so, where the expert will lie.
static bool place(Chain& chain, Tier& tier, const ExpertCall& call, ExpertTask& task) {
    task.slot = nullptr;
    if (is_cpu(tier)) return true;
    const Device& device = *tier.device;
    if (!same_formats(*task.expert, call.experts[0]) || !device.table->accepts(device.self(), *task.expert)) {
        if (!std::exchange(tier.said_why_it_declines, true))
            notice(chain.monitor, strf("%s has no kernel for some experts' formats; they go down the chain",
                                       backend_name(device.backend)));
        chain.counts.fallbacks += task.count;
        return false;
    }
    Residency& layer = tier.layers.at(call.experts.data());
    const int64_t id = task.expert - call.experts.data();
    if (!layer.slot_of[id] && layer.free_slots > 0) {
        layer.slot_of[id] = layer.next_slot;
        layer.next_slot += slot_bytes(*task.expert);
        layer.free_slots--;
    }
    task.slot = layer.slot_of[id];
    task.upload = !layer.loaded[id];
    return task.slot || ((device.reads_ram || task.count >= chain.upload_tokens) &&
                         slot_bytes(*task.expert) <= chain.limits.slot_bytes);
}

// The tier's tasks are pending again. Slots that the job was filling still count as empty.
static void fall_back(Chain& chain, Tier& tier, const Status& why) {
    for (const ExpertTask& task : tier.tasks) chain.counts.fallbacks += task.count;
    chain.pending.insert(chain.pending.end(), tier.tasks.begin(), tier.tasks.end());
    tier.tasks.clear();
    tier.finished_this_call = true;
    if (++tier.failures < kMaxFailures) return;
    notice(chain.monitor,
           strf("no longer using %s: %s", backend_name(tier.device->backend), why.message.c_str()));
}

static Status submit(Chain& chain, Tier& tier, const ExpertCall& call) {
    if (tier.finished_this_call || tier.failures >= kMaxFailures) return {};
    std::erase_if(chain.pending, [&](ExpertTask task) {
        if (!place(chain, tier, call, task)) return false;
        tier.tasks.push_back(task);
        return true;
    });
    if (tier.tasks.empty()) return {};
    const ExpertJob job = {call.x,
                           call.top_k,
                           call.weights,
                           chain.pairs.data(),
                           tier.tasks,
                           call.activation,
                           chain.exact,
                           call.short_spans,
                           tier.device == call.home ? call.y : Tensor{}};
    return tier.device->table->submit(tier.device->self(), job, &tier.fence);
}

struct PartialSums {  // where y has a part of the sum so far
    bool on_host = false, at_home = false;
};

static Status add_sum(Chain& chain, Tier& tier, const ExpertCall& call, PartialSums& sums) {
    const float* sum;
    TRY(tier.device->table->wait(tier.device->self(), tier.fence, &sum));
    const bool add = std::exchange(sums.on_host, true);
    const Op op = ScaleOp{call.y, {const_cast<float*>(sum), call.y.rows, call.y.cols, call.y.cols}, 1, add};
    const Device& cpu = *chain.tiers.back().device;
    cpu.table->run(cpu.self(), {&op, 1}, {});
    return {};
}

static Status collect(Chain& chain, Tier& tier, const ExpertCall& call, PartialSums& sums) {
    if (tier.tasks.empty()) return {};
    if (tier.device == call.home)
        sums.at_home = tier.finished_this_call = true;  // a second job would overwrite this one's sum
    else
        TRY(add_sum(chain, tier, call, sums));
    for (const ExpertTask& task : tier.tasks) {
        chain.counts.pairs[int(tier.device->backend)] += task.count;
        if (task.slot && task.upload)
            tier.layers.at(call.experts.data()).loaded[task.expert - call.experts.data()] = true;
    }
    tier.tasks.clear();
    tier.failures = 0;
    return {};
}

Status chain_run(Chain& chain, const ExpertCall& call) {
    group_pairs(chain, call);
    for (Tier& tier : chain.tiers) tier.finished_this_call = false;
    const auto recover = [&](Tier& tier, const Status& status) {
        if (status.ok() || is_cpu(tier)) return status;
        fall_back(chain, tier, status);
        return Status{};
    };
    const auto is_dropped = [](const Tier& tier) { return tier.failures >= kMaxFailures; };
    const bool short_handed = chain.short_handed || std::ranges::any_of(chain.tiers, is_dropped);
    const ExpertCounts before = chain.counts;
    PartialSums sums;
    while (!chain.pending.empty()) {
        for (Tier& tier : chain.tiers) TRY(recover(tier, submit(chain, tier, call)));
        for (Tier& tier : chain.tiers) TRY(recover(tier, collect(chain, tier, call, sums)));
    }
    if (call.home && sums.on_host)
        call.home->table->home->send(call.home->self(), bytes_of(call.y), sums.at_home);
    const int64_t on_cpu = chain.counts.pairs[int(Backend::cpu)] - before.pairs[int(Backend::cpu)];
    if (short_handed) chain.counts.fallbacks = std::max(chain.counts.fallbacks, before.fallbacks + on_cpu);
    return {};
}

}  // namespace spillway
