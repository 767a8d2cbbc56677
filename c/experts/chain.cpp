#include "base/os.h"
#include "experts/replay.h"
#include "experts/streamer.h"

namespace spillway {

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
    if (chain.layer_of.try_emplace(call.experts.data(), std::ssize(chain.layers)).second)
        clear_heat(chain.layers.emplace_back(ExpertLayer{call.experts}));
}

Status chain_reserve(Chain& chain, std::span<Device> devices) {
    int64_t all_bytes = 0;
    for (const ExpertLayer& layer : chain.layers)
        all_bytes += std::ssize(layer.experts) * slot_bytes(layer.experts[0]);
    const int64_t wanted_bytes = std::min(all_bytes, chain.max_resident_bytes);
    for (Device& device : devices) {
        Tier tier = {&device};
        std::span<uint8_t> slots;
        Status status = device.table->reserve(device.self(), chain.limits, wanted_bytes, &slots);
        if (!status.ok()) {
            if (is_cpu(tier) || &device == chain.owner) return status;
            notice(chain.monitor,
                   strf("not using %s: %s", backend_name(device.backend), status.message.c_str()));
            chain.short_handed = true;
            continue;
        }
        if (!is_cpu(tier)) tier.layers = divide_slots(chain.layers, slots);
        tier.tasks.reserve(chain.limits.tasks);
        tier.fills.reserve(chain.limits.tasks);
        tier.loans.reserve(chain.limits.tasks);
        chain.tiers.push_back(std::move(tier));
    }
    chain.pairs.resize(chain.limits.pairs);
    for (std::vector<int32_t>* ids : {&chain.uses, &chain.next_uses, &chain.next_order})
        ids->reserve(chain.limits.tasks);
    chain.waiting.reserve(chain.limits.tasks);
    chain.ready.reserve(chain.limits.tasks);
    return {};
}

void chain_forget(Chain& chain) {
    for (Tier& tier : chain.tiers) {
        return_loans(tier);
        for (Residency& residency : tier.layers)
            for (int64_t id = 0; id < std::ssize(residency.slot_of); id++) vacate(residency, id);
    }
}

int64_t next_routed_layer(const CallState& t) {
    const std::vector<ExpertLayer>& layers = t.chain.layers;
    const auto next = std::find_if(layers.begin() + (t.layer + 1), layers.end(), is_routed);
    return next == layers.end() ? -1 : next - layers.begin();
}

static void replay_routing(CallState& t) {
    ExpertCall& call = t.call;
    if (call.ids)
        call.ids = replay_choice(*t.chain.replay, t.layer, std::ssize(call.experts), call.top_k, call.x.rows);
    if (!call.next_ids) return;
    const int64_t next = next_routed_layer(t);
    call.next_ids = replay_guess(*t.chain.replay, next, std::ssize(t.chain.layers[next].experts), call.top_k,
                                 call.x.rows);
}

// A counting sort of the pairs by expert. The busiest expert comes first, and then the hottest, since the
// first are the likeliest to go to a GPU.
static void group_pairs(const CallState& t) {
    Chain& chain = t.chain;
    const ExpertCall& call = t.call;
    const auto pairs = int32_t(call.x.rows * call.top_k);
    chain.uses.assign(call.experts.size(), 0);
    for (int32_t pair = 0; pair < pairs; pair++) chain.uses[call.ids[pair]]++;
    ExpertLayer& layer = chain.layers[t.layer];
    add_heat(layer, chain.uses, call.x.rows);

    std::vector<ExpertTask>& tasks = chain.waiting;
    tasks.clear();
    for (int32_t id = 0, end = 0; const int32_t count : chain.uses)
        tasks.push_back({&call.experts[id++], end += count, count, nullptr, false});
    for (int32_t pair = pairs; pair-- > 0;) chain.pairs[--tasks[call.ids[pair]].first] = pair;
    std::erase_if(tasks, [](const ExpertTask& task) { return task.count == 0; });
    std::ranges::sort(tasks, {}, [&](const ExpertTask& task) {
        return std::tuple(-task.count, -layer.heat[id_of(t, task)], task.first);
    });
    if (is_routed(layer)) chain.counts.chosen_bytes += std::ssize(tasks) * expert_bytes(call.experts[0]);
}

static void count_traffic(const CallState& t) {
    Traffic& traffic = t.chain.counts.traffic;
    for (const ExpertTask& task : t.chain.waiting)
        (holder_of(t.chain, t.layer, id_of(t, task)) ? traffic.vram : traffic.ram) +=
            expert_bytes(*task.expert);
}

// The tier's tasks are waiting again, and the slots that the job was filling are empty.
static void fall_back(const CallState& t, Tier& tier, const Status& why) {
    Chain& chain = t.chain;
    for (const ExpertTask& task : tier.tasks) {
        chain.counts.fallbacks += task.count;
        if (task.upload) vacate(tier.layers[t.layer], id_of(t, task));
        chain.waiting.push_back({&t.call.experts[id_of(t, task)], task.first, task.count, nullptr, false});
    }
    tier.tasks.clear();
    tier.failed = true;
    if (++tier.failures < kMaxFailures || tier.device == chain.owner) return;
    notice(chain.monitor,
           strf("no longer using %s: %s", backend_name(tier.device->backend), why.message.c_str()));
}

static Status submit(const CallState& t, Tier& tier) {
    const ExpertCall& call = t.call;
    const ExpertJob job = {call.x,
                           call.top_k,
                           call.weights,
                           t.chain.pairs.data(),
                           tier.tasks,
                           call.activation,
                           t.chain.exact,
                           call.short_spans,
                           tier.device == call.owner ? call.y : Tensor{},
                           tier.has_sum};
    return tier.device->table->submit(tier.device->self(), job, &tier.fence);
}

static void count_done(const CallState& t, Tier& tier) {
    for (const ExpertTask& task : tier.tasks) t.chain.counts.pairs[int(tier.device->backend)] += task.count;
    tier.tasks.clear();
    tier.has_sum = true;
    tier.failures = 0;
}

static Status add_sum(CallState& t, Tier& tier) {
    const float* sum;
    TRY(tier.device->table->wait(tier.device->self(), tier.fence, &sum));
    const Tensor& y = t.call.y;
    const Op op =
        ScaleOp{y, {const_cast<float*>(sum), y.rows, y.cols, y.cols}, 1, std::exchange(t.y_is_set, true)};
    const Device& cpu = *t.chain.tiers.back().device;
    cpu.table->run(cpu.self(), {&op, 1}, {});
    return {};
}

// A layer's GPU adds to y itself, so there is no falling back from its failure.
static Status collect(CallState& t, Tier& tier, bool wait_for_owner) {
    if (tier.tasks.empty()) return {};
    if (tier.device == t.call.owner) {
        count_done(t, tier);
        const float* unused;
        return wait_for_owner ? tier.device->table->wait(tier.device->self(), tier.fence, &unused) : Status{};
    }
    const Status status = add_sum(t, tier);
    if (status.ok())
        count_done(t, tier);
    else
        fall_back(t, tier, status);
    return {};
}

void note_uploads(Tier& owner, bool short_spans, int64_t bytes) {
    owner.is_busy = true;
    owner.bus_free_seconds =
        std::max(owner.bus_free_seconds, now_seconds()) + owner.bus[short_spans].done.seconds * double(bytes);
}

// A layer's GPU is never waited for, so its own clock tells how long its last job's uploads took.
static void learn_from_owner(Tier& owner) {
    const int64_t bytes = std::exchange(owner.untimed_bytes, 0);
    const double seconds = bytes ? owner.device->table->layers->upload_seconds(owner.device->self()) : 0;
    if (seconds > 0) learn(owner.bus[owner.untimed_is_short].done, seconds, double(bytes));
}

// To learn the cost of any other GPU, its job is now and then waited for before the CPU starts on its own.
static Status learn_by_waiting(CallState& t, Tier& tier, double start_seconds, int64_t bytes) {
    constexpr int64_t kFirstTimedJobs = 16, kJobsPerTimed = 64;
    CostEstimate& done = tier.bus[t.call.short_spans].done;
    if (done.samples >= kFirstTimedJobs && ++tier.uploading_jobs % kJobsPerTimed != 0) return {};
    TRY(collect(t, tier, true));
    learn(done, now_seconds() - start_seconds, double(bytes));
    return {};
}

static Status start_gpu(CallState& t, Tier& tier, bool delays_cpu) {
    if (tier.tasks.empty()) return {};
    learn_from_owner(tier);
    int64_t bytes = 0;
    for (const ExpertTask& task : tier.tasks) bytes += task.upload ? expert_bytes(*task.expert) : 0;
    const double start_seconds = now_seconds();
    const Status status = submit(t, tier);
    if (!status.ok()) {
        fall_back(t, tier, status);
        return Status{};
    }
    t.chain.counts.uploaded_bytes += bytes;
    if (is_counted(t)) t.chain.counts.traffic.uploaded += bytes;
    if (tier.device == t.call.owner) note_uploads(tier, t.call.short_spans, bytes);
    if (bytes == 0 || !t.chain.learns_costs) return {};
    learn(tier.bus[t.call.short_spans].feeding, delays_cpu ? now_seconds() - start_seconds : 0,
          double(bytes));
    if (tier.device != t.call.owner) return learn_by_waiting(t, tier, start_seconds, bytes);
    tier.untimed_bytes = bytes;
    tier.untimed_is_short = t.call.short_spans;
    return {};
}

// The CPU keeps each pair's output until the last round, so that its sum does not depend on the rounds.
static Status run_on_cpu(const CallState& t, Tier& cpu) {
    if (cpu.tasks.empty()) return {};
    const double start_seconds = now_seconds();
    TRY(submit(t, cpu));
    const double seconds = now_seconds() - start_seconds;
    double units = 0;
    for (const ExpertTask& task : cpu.tasks) {
        units += cpu_units(expert_bytes(*task.expert), task.count);
        if (is_counted(t)) t.chain.counts.traffic.on_cpu += expert_bytes(*task.expert);
    }
    if (is_counted(t)) t.chain.counts.traffic.cpu_seconds += seconds;
    if (t.chain.learns_costs) learn(t.chain.cpu_cost[t.call.short_spans], seconds, units);
    count_done(t, cpu);
    return {};
}

// A layer's GPU that reads the experts where they lie needs no threads for them.
static bool feeds_itself(const CallState& t, const Tier& tier) {
    return tier.device == t.call.owner && !tier.shared.empty() &&
           std::ranges::all_of(tier.tasks, [&](const ExpertTask& task) {
               return !task.upload || is_shared(tier, *task.expert);
           });
}

// The CPU's job has ended when this returns. One of its threads starts the device's meanwhile, if it can.
static Status start_jobs(CallState& t) {
    Chain& chain = t.chain;
    Tier *owner = nullptr, &cpu = chain.tiers.back();
    for (Tier& tier : std::span(chain.tiers).first(chain.tiers.size() - 1))
        if (feeds_itself(t, tier))
            owner = &tier;
        else
            TRY(start_gpu(t, tier, true));
    if (!owner) return run_on_cpu(t, cpu);
    Status on_owner, on_cpu;
    const auto start_owner = [&, cpu_cost = chain.cpu_cost[false]] {  // the CPU's job changes it
        on_owner = start_gpu(t, *owner, false);
        if (chain.waiting.empty()) upload_ahead(t, *owner, cpu_cost);
    };
    side_by_side(*chain.pool, start_owner, [&] { on_cpu = run_on_cpu(t, cpu); });
    return on_owner.ok() ? on_cpu : on_owner;
}

// What a layer's GPU was given ahead, or for a step that was given up, may still be under way. It must have
// ended before the RAM's cache refills a slot that it reads, and before a job that follows no fetch.
static Status await_owner(const CallState& t) {
    for (Tier& tier : t.chain.tiers) {
        const float* unused;
        if ((t.chain.streamer || !t.call.owner) && std::exchange(tier.is_busy, false))
            TRY(tier.device->table->wait(tier.device->self(), tier.fence, &unused));
    }
    return {};
}

static Status run_round(CallState& t) {
    Chain& chain = t.chain;
    TRY(await_owner(t));
    if (chain.streamer)
        TRY(gather_ready(t));
    else
        std::swap(chain.ready, chain.waiting);
    place_tasks(t);
    const std::span gpus = std::span(chain.tiers).first(chain.tiers.size() - 1);
    TRY(start_jobs(t));
    for (Tier& tier : gpus)
        if (tier.device != t.call.owner) TRY(collect(t, tier, false));
    for (Tier& tier : gpus) TRY(collect(t, tier, !chain.waiting.empty()));
    const bool gives_up = !chain.waiting.empty() && !t.call.short_spans && is_cancelled(chain.monitor);
    return gives_up ? cancelled() : Status{};
}

Status chain_prefetch(Chain& chain, const ExpertCall& call) {
    CallState t = {chain, call, -1};
    if (chain.replay) replay_routing(t);
    TRY(await_owner(t));
    read_first_layer(t);
    return {};
}

Status chain_run(Chain& chain, const ExpertCall& call) {
    CallState t = {chain, call, chain.layer_of.at(call.experts.data())};
    if (call.next_ids && next_routed_layer(t) < 0) t.call.next_ids = nullptr;
    if (chain.replay && call.experts.size() > 1) replay_routing(t);
    chain.ready.clear();
    for (Tier& tier : chain.tiers) {
        tier.has_sum = tier.failed = false;
        tier.tasks.clear();
    }
    group_pairs(t);
    for (Tier& tier : chain.tiers) settle_loans(t, tier);
    if (is_counted(t)) count_traffic(t);
    const bool short_handed = chain.short_handed || !std::ranges::all_of(chain.tiers, is_available);
    const ExpertCounts before = chain.counts;

    if (chain.streamer) begin_call(t);
    while (!chain.waiting.empty()) TRY(run_round(t));
    if (chain.streamer) end_call(t);
    if (chain.tiers.back().has_sum) TRY(add_sum(t, chain.tiers.back()));
    if (call.owner && t.y_is_set) {
        const auto owner_has_sum = [&](const Tier& tier) {
            return tier.device == call.owner && tier.has_sum;
        };
        call.owner->table->layers->send(call.owner->self(), bytes_of(call.y),
                                        std::ranges::any_of(chain.tiers, owner_has_sum));
    }
    const int64_t on_cpu = chain.counts.pairs[int(Backend::cpu)] - before.pairs[int(Backend::cpu)];
    if (short_handed) chain.counts.fallbacks = std::max(chain.counts.fallbacks, before.fallbacks + on_cpu);
    return {};
}

}  // namespace spillway
