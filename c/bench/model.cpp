#include "base/random.h"
#include "bench/bench.h"

namespace spillway {

// From an empty context, `rows` tokens at a time.
static Status time_steps(Engine& engine, std::span<const int32_t> tokens, int64_t rows, double* seconds) {
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    const double start = now_seconds();
    for (int64_t done = 0; done < std::ssize(tokens); done += rows) {
        const Feed feed = {&sequence, tokens.subspan(done, std::min(rows, std::ssize(tokens) - done))};
        Tensor logits;
        TRY(engine_step(engine, {&feed, 1}, &logits));
        progress(engine.monitor, "timing", std::ssize(sequence.tokens), std::ssize(tokens), Unit::tokens);
    }
    *seconds = now_seconds() - start;
    return {};
}

Status bench_model(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, ModelTiming* timing) {
    std::vector<int32_t> tokens(std::max(prompt_tokens, decode_tokens));
    for (size_t i = 0; i < tokens.size(); i++)
        tokens[i] = int32_t(random_bits(1, i) % engine.model->network.vocab);
    TRY(check_prompt(engine, tokens));
    // The first prompt touches memory and fills caches, so it is run again unless it took long.
    const auto prompt = std::span(tokens).first(prompt_tokens);
    TRY(time_steps(engine, prompt, engine.plan.settings.step_rows, &timing->prefill_seconds));
    if (timing->prefill_seconds < 60)
        TRY(time_steps(engine, prompt, engine.plan.settings.step_rows, &timing->prefill_seconds));
    TRY(time_steps(engine, std::span(tokens).first(decode_tokens), 1, &timing->decode_token_seconds));
    timing->decode_token_seconds /= double(decode_tokens);
    return {};
}

}  // namespace spillway
