#include "base/random.h"
#include "bench/bench.h"
#include "bench/calibration.h"

namespace spillway {

std::vector<int32_t> random_prompt(uint64_t seed, int64_t tokens, int64_t vocab) {
    std::vector<int32_t> prompt(tokens);
    for (int64_t i = 0; i < tokens; i++) prompt[i] = int32_t(random_bits(seed, i) % vocab);
    return prompt;
}

Status time_steps(Engine& engine, Sequence& sequence, std::span<const int32_t> tokens, int64_t rows,
                  double* seconds) {
    const double start = now_seconds();
    const bool is_prompt = rows > 1 && sequence.tokens.empty();
    for (int64_t done = 0; done < std::ssize(tokens);) {
        Feed feed = {&sequence, tokens.subspan(done, std::min(rows, std::ssize(tokens) - done))};
        if (is_prompt) feed.prompt = tokens;
        Tensor logits;
        TRY(engine_step(engine, {&feed, 1}, &logits));
        progress(engine.monitor, "timing", done += std::ssize(feed.tokens), std::ssize(tokens), Unit::tokens);
    }
    *seconds = now_seconds() - start;
    return {};
}

const Device& weights_device(const Engine& engine) {
    return engine.plan.placement.first_gpu_layer == 0 ? last_device(engine.runtime) : engine_cpu(engine);
}

static Status measure_memory(const Engine& engine, const ModelTiming& timing, double* rate) {
    const Device& device = *timing.device;
    return device.table->read_rate(device.self(), probe_ram_bytes(engine.plan.settings, timing.token_bytes),
                                   rate);
}

static Status time_decode(Engine& engine, Sequence& sequence, std::span<const int32_t> tokens,
                          ModelTiming* timing) {
    const size_t turns = std::min<size_t>(7, tokens.size());
    std::vector<double> rates(turns + 1), shares(turns);
    TRY(measure_memory(engine, *timing, &rates[0]));
    for (size_t i = 0; i < turns; i++) {
        const size_t first = tokens.size() * i / turns, count = tokens.size() * (i + 1) / turns - first;
        double seconds;
        TRY(time_steps(engine, sequence, tokens.subspan(first, count), 1, &seconds));
        TRY(measure_memory(engine, *timing, &rates[i + 1]));
        timing->decode_token_seconds += seconds / double(tokens.size());
        shares[i] = double(timing->token_bytes) * double(count) / seconds / std::max(rates[i], rates[i + 1]);
    }
    timing->read_rate = median(rates);
    timing->share_of_limit = median(shares);
    return {};
}

Status bench_model(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, ModelTiming* timing) {
    constexpr int64_t kWarmingTokens = 6;  // with which a GPU records its graphs, and the workspace shrinks
    const Profile& profile = engine.plan.profile;
    *timing = {.token_bytes = profile.trunk_bytes + profile.routed_token_bytes,
               .token_flops = profile.token_flops,
               .device = &weights_device(engine)};
    const std::vector<int32_t> all =
        random_prompt(1, prompt_tokens + kWarmingTokens + decode_tokens, engine.model->network.vocab);
    TRY(check_prompt(engine, all));
    const std::span<const int32_t> tokens = all;
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    // The first prompt touches memory and fills caches, so it is run again unless that is a small part of it.
    const int64_t rows = engine.plan.settings.step_rows;
    for (int run = 0; run < (prompt_tokens > 8 * rows ? 1 : 2) && timing->prefill_seconds < 60; run++) {
        sequence_rewind(sequence, 0);
        TRY(time_steps(engine, sequence, tokens.first(prompt_tokens), rows, &timing->prefill_seconds));
    }
    double unused;
    TRY(time_steps(engine, sequence, tokens.subspan(prompt_tokens, kWarmingTokens), 1, &unused));
    return time_decode(engine, sequence, tokens.last(decode_tokens), timing);
}

}  // namespace spillway
