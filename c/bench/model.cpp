#include "base/random.h"
#include "bench/bench.h"
#include "bench/calibration.h"

namespace spillway {

Status time_steps(Engine& engine, Sequence& sequence, std::span<const int32_t> tokens, int64_t rows,
                  double* seconds) {
    const double start = now_seconds();
    for (int64_t done = 0; done < std::ssize(tokens);) {
        const Feed feed = {&sequence, tokens.subspan(done, std::min(rows, std::ssize(tokens) - done))};
        Tensor logits;
        TRY(engine_step(engine, {&feed, 1}, &logits));
        progress(engine.monitor, "timing", done += std::ssize(feed.tokens), std::ssize(tokens), Unit::tokens);
    }
    *seconds = now_seconds() - start;
    return {};
}

static Status measure_ram(const Engine& engine, int64_t token_bytes, double* rate) {
    const Device& cpu = *engine.step.cpu;
    return cpu.table->read_rate(cpu.self(), probe_ram_bytes(engine.plan.settings, token_bytes), rate);
}

static Status time_decode(Engine& engine, Sequence& sequence, std::span<const int32_t> tokens,
                          ModelTiming* timing) {
    const size_t turns = std::min<size_t>(7, tokens.size());
    std::vector<double> rates(turns + 1), shares(turns);
    TRY(measure_ram(engine, timing->token_bytes, &rates[0]));
    for (size_t i = 0; i < turns; i++) {
        const size_t first = tokens.size() * i / turns, count = tokens.size() * (i + 1) / turns - first;
        double seconds;
        TRY(time_steps(engine, sequence, tokens.subspan(first, count), 1, &seconds));
        TRY(measure_ram(engine, timing->token_bytes, &rates[i + 1]));
        timing->decode_token_seconds += seconds / double(tokens.size());
        shares[i] = double(timing->token_bytes) * double(count) / seconds / std::max(rates[i], rates[i + 1]);
    }
    timing->ram_rate = median(rates);
    timing->share_of_ram_rate = median(shares);
    return {};
}

Status bench_model(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, ModelTiming* timing) {
    *timing = {.token_bytes = engine.step.survey.trunk_bytes + engine.step.survey.routed_token_bytes};
    std::vector<int32_t> tokens(std::max(prompt_tokens, decode_tokens));
    for (size_t i = 0; i < tokens.size(); i++)
        tokens[i] = int32_t(random_bits(1, i) % engine.model->network.vocab);
    TRY(check_prompt(engine, tokens));
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    // The first prompt touches memory and fills caches, so it is run again unless it took long.
    for (int run = 0; run < 2 && timing->prefill_seconds < 60; run++) {
        TRY(time_steps(engine, sequence, std::span(tokens).first(prompt_tokens),
                       engine.plan.settings.step_rows, &timing->prefill_seconds));
        sequence_rewind(sequence, 0);
    }
    return time_decode(engine, sequence, std::span(tokens).first(decode_tokens), timing);
}

}  // namespace spillway
