#include "bench/tiers.h"

#include <cmath>

#include "bench/bench.h"
#include "experts/replay.h"

namespace spillway {

TierCounts tier_counts(Engine& engine) {
    const ExpertService& experts = engine.runtime.experts;
    return {engine.counts.all, experts.counts.traffic,
            experts.streamer ? read_counts(experts.streamer->reader) : ReadCounts{}};
}

static double ratio(double a, double b) { return b > 0 ? a / b : 0; }

TierReport report_tiers(const Plan& plan, const TierCounts& before, const TierCounts& after, double seconds,
                        Rates rates) {
    const int64_t steps = after.passes - before.passes;
    const auto more = [&](int64_t Traffic::*bytes) {
        return double(after.traffic.*bytes - before.traffic.*bytes);
    };
    const auto each = [&](int64_t Traffic::*bytes) { return int64_t(ratio(more(bytes), double(steps))); };
    const double all = more(&Traffic::vram) + more(&Traffic::ram) + more(&Traffic::drive);
    TierReport report = {
        .vram_share = ratio(more(&Traffic::vram), all),
        .ram_share = ratio(more(&Traffic::ram), all),
        .drive_share = ratio(more(&Traffic::drive), all),
        .prefetched_share = ratio(more(&Traffic::prefetched), more(&Traffic::drive)),
        .token = {each(&Traffic::vram), each(&Traffic::ram), each(&Traffic::drive)},
        .cpu_rate = ratio(more(&Traffic::on_cpu), after.traffic.cpu_seconds - before.traffic.cpu_seconds),
        .drive_rate = ratio(double(after.reads.bytes - before.reads.bytes),
                            after.reads.busy_seconds - before.reads.busy_seconds),
        .upload_bytes = double(each(&Traffic::uploaded)),
    };
    rates.disk = std::max(rates.disk, report.drive_rate);  // what the drive did, it can do
    const Placed& experts = all > 0 ? report.token : plan.token_experts;
    const double limit = limit_seconds(plan.token_trunk, experts, rates);  // infinite if a rate is unknown
    report.share_of_limit = std::isfinite(limit) ? ratio(limit * double(steps), seconds) : 0;
    return report;
}

std::string tiers_text(const Engine& engine, const TierReport& r) {
    std::string text;
    if (r.vram_share > 0)
        text += strf("%.0f%% of experts from VRAM, with %s uploaded a token; ", 100 * r.vram_share,
                     human_bytes(int64_t(r.upload_bytes)).c_str());
    if (r.ram_share > 0) text += strf("%.0f%% of experts from RAM; ", 100 * r.ram_share);
    if (r.drive_share > 0)
        text += strf("%.0f%% from the drive, %.0f%% of them read ahead; ", 100 * r.drive_share,
                     100 * r.prefetched_share);
    if (r.cpu_rate > 0) text += strf("CPU %.1f GB/s; ", r.cpu_rate / 1e9);
    if (r.drive_rate > 0)
        text += strf("drive %.2f GB/s, %s; ", r.drive_rate / 1e9,
                     reads_directly(engine.runtime.streamer.reader) ? "direct" : "buffered");
    if (r.share_of_limit > 0) text += strf("%.0f%% of the limit; ", 100 * r.share_of_limit);
    return text.substr(0, text.rfind(';'));
}

static char tier_of(const ExpertService& service, int64_t layer, int64_t id) {
    for (const ExpertGpu& gpu : service.gpus)
        if (gpu.device && layer < std::ssize(gpu.cache.layers) && gpu.cache.layers[layer].slot_of[id])
            return 'v';
    if (rank_of(service.layers[layer], id) != kLocal) return 'o';
    return !service.streamer || slot_of(service.streamer->experts, layer, id) ? 'r' : 'd';
}

std::vector<std::string> expert_tiers(const Engine& engine) {
    const ExpertService& service = engine.runtime.experts;
    std::vector<std::string> layers;
    for (const ExpertGroup& group : engine.plan.profile.groups) {
        if (!group.is_routed) continue;
        std::string& tiers = layers.emplace_back(group.experts.size(), 'v');
        const auto served = service.group_of.find(group.experts.data());
        for (int64_t id = 0; served != service.group_of.end() && id < std::ssize(tiers); id++)
            tiers[id] = tier_of(service, served->second, id);
    }
    return layers;
}

static Status time_prompt(Engine& engine, std::span<const int32_t> prompt, double* seconds) {
    const ExpertService& experts = engine.runtime.experts;
    const int64_t rows = engine.plan.settings.step_rows;
    for (int64_t i = 0; experts.replay && i < std::ssize(experts.groups); i++)  // drawn off the clock
        if (const ExpertGroup& group = experts.groups[i]; group.is_routed)
            replay_guess(*experts.replay, i, std::ssize(group.experts), group.top_k,
                         std::min(rows, std::ssize(prompt)));
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    return time_steps(engine, sequence, prompt, rows, seconds);
}

// With so few experts that it soon has them all. The first time also loads its kernels.
static Status time_gpu_alone(Engine& engine, std::span<const int32_t> prompt, double* seconds) {
    ExpertService& experts = engine.runtime.experts;
    Replay narrow = {.is_narrow = true};
    Replay* const routing = std::exchange(experts.replay, &narrow);
    Status status;
    for (int run = 0; run < 2 && status.ok(); run++) status = time_prompt(engine, prompt, seconds);
    experts.replay = routing;
    service_forget(experts);
    if (experts.streamer) ram_cache_clear(experts.streamer->experts);
    for (ExpertLayer& layer : experts.layers) clear_heat(layer);
    return status;
}

static Status time_cold_prompt(Engine& engine, const Rates& rates, std::span<const int32_t> prompt,
                               TieredTiming* t) {
    const Device* gpu = engine.plan.placement.first_gpu_layer == 0 ? &last_device(engine.runtime) : nullptr;
    double bus_rate = 0;
    if (gpu) TRY(gpu->table->layers->bus_rate(gpu->self(), &bus_rate));
    if (gpu) TRY(time_gpu_alone(engine, prompt, &t->gpu_seconds));
    const ReadCounts before = tier_counts(engine).reads;
    const ExpertCounts& counts = engine.runtime.experts.counts;
    const ExpertCounts counted = counts;
    TRY(time_prompt(engine, prompt, &t->prefill_seconds));
    const ReadCounts after = tier_counts(engine).reads;
    t->prefill_read_bytes = after.bytes - before.bytes;
    t->prefill_upload_bytes = counts.uploaded_bytes - counted.uploaded_bytes;

    const int64_t chosen_bytes = counts.chosen_bytes - counted.chosen_bytes,
                  trunk_bytes = engine.plan.token_trunk.disk *
                                ceil_div(std::ssize(prompt), engine.plan.settings.step_rows);
    const double drive_rate = ratio(double(t->prefill_read_bytes), after.busy_seconds - before.busy_seconds);
    t->drive_seconds = ratio(double(std::min(t->prefill_read_bytes, chosen_bytes + trunk_bytes)),
                             std::max(rates.disk, drive_rate));
    t->bus_seconds = ratio(double(chosen_bytes), bus_rate);
    return {};
}

// Of the last `tokens` that were replayed.
static double lru_share(const ExpertService& experts, int64_t tokens) {
    double slots = experts.streamer ? double(experts.streamer->experts.slots.size()) : 0, share = 0;
    const auto layers = double(std::ranges::count_if(experts.layers, is_routed));
    for (const ExpertGpu& gpu : experts.gpus)
        slots += double(std::ranges::count_if(gpu.cache.slots, &VramSlot::is_usable));
    for (const Replay::Layer& layer : experts.replay->layers) {
        if (layer.streams.empty()) continue;
        const RoutingWalk& r = layer.streams[0];
        share +=
            lru_hit_rate({r.experts, r.top_k, r.seed}, r.tokens - tokens, tokens, slots / layers) / layers;
    }
    return share;
}

// Each stream starts at another of the tokens. It chooses a token as an answer would, but is fed the next of
// these.
static Status time_streams(Engine& engine, std::span<const int32_t> tokens, size_t steps, double* seconds) {
    std::deque<Sequence> sequences(engine.plan.settings.sequences);
    std::vector<Feed> feeds;
    std::vector<SampleRow> rows(sequences.size());
    std::vector<int32_t> chosen(sequences.size());
    for (Sequence& sequence : sequences) {
        TRY(sequence_open(engine.pages, &sequence));
        feeds.push_back({.sequence = &sequence, .only_sampled = true});
    }
    const double start = now_seconds();
    for (size_t step = 0; step < steps; step++) {
        for (size_t i = 0; i < feeds.size(); i++)
            feeds[i].tokens = tokens.subspan((step + 37 * i) % tokens.size(), 1);
        Tensor logits;
        TRY(engine_step(engine, feeds, &logits));
        for (size_t i = 0; i < feeds.size(); i++)
            rows[i] = {{row_of(logits, int64_t(i)), size_t(logits.cols)}};
        const Device& sampler = engine_sampler(engine);
        TRY(sampler.table->sample(sampler.self(), rows, chosen.data()));
        progress(engine.monitor, "timing", int64_t(step + 1), int64_t(steps), Unit::tokens);
    }
    *seconds = now_seconds() - start;
    return {};
}

static Status time_decode(Engine& engine, const Rates& rates, std::span<const int32_t> answer,
                          TieredTiming* t) {
    ExpertService& experts = engine.runtime.experts;
    const int64_t streams = engine.plan.settings.sequences;
    if (experts.replay) experts.replay->streams = streams;
    double seconds;
    TRY(time_streams(engine, answer, answer.size() / 2, &seconds));  // for the caches to settle
    const TierCounts before = tier_counts(engine);
    TRY(time_streams(engine, answer, answer.size(), &seconds));
    t->decode_token_seconds = seconds / double(std::ssize(answer) * streams);
    t->decode = report_tiers(engine.plan, before, tier_counts(engine), seconds, rates);
    if (!experts.replay) return {};
    t->lru_share = lru_share(experts, std::ssize(answer));
    experts.replay->streams = 1;
    return {};
}

Status bench_tiers(Engine& engine, const Rates& rates, bool replay, int64_t prompt_tokens,
                   int64_t decode_tokens, TieredTiming* timing) {
    const int64_t vocab = engine.model->network.vocab;
    const std::vector<int32_t> tokens = random_prompt(1, prompt_tokens + decode_tokens, vocab);
    const std::span<const int32_t> prompt = std::span(tokens).first(prompt_tokens),
                                   answer = std::span(tokens).last(decode_tokens);
    TRY(check_prompt(engine, prompt_tokens > decode_tokens ? prompt : answer));
    Replay routing;
    ExpertService& experts = engine.runtime.experts;
    experts.replay = replay ? &routing : nullptr;
    *timing = {};
    Status status = time_cold_prompt(engine, rates, prompt, timing);
    if (status.ok()) status = time_decode(engine, rates, answer, timing);
    if (status.ok() && !experts.streamer) {
        const double split_seconds = experts.counts.split_seconds;
        status = time_prompt(engine, random_prompt(2, prompt_tokens, vocab), &timing->warm_prefill_seconds);
        timing->split_seconds = experts.counts.split_seconds - split_seconds;
    }
    experts.replay = nullptr;
    return status;
}

}  // namespace spillway
