// A prompt's early positions skip DeepSeek V4.1's upper layers, and nothing that is wanted changes.
#include "engine/skipping.h"

#include "engine/asking.h"
#include "engine/streamed.h"

namespace spillway {

static int64_t cpu_pairs(const Runner& runner) {
    return engine_expert_counts(runner.engine).pairs[int(Backend::cpu)];
}

TEST_CASE("skipping upper layers changes no logits, at any length, and with streamed weights") {
    const Synthetic model(fixture("deepseek_v41"));
    Runner runner(model.path, {.exact = true, .context = 256});
    for (const int64_t length : {60, 61, 77, 150}) check_skipping(runner, model, length);
    for (const double share : {0.0, 0.5}) {
        stream(runner, share);
        check_skipping(runner, model, 150);
    }
}

// Layers 2 to 5 are the upper ones, and a window looks 7 positions back.
TEST_CASE("a row runs just the layers that the last position needs of it") {
    const Synthetic model(fixture("deepseek_v41"));
    const Runner runner(model.path);
    for (const auto& [distance, skipped] :
         {std::pair(0, 0), {7, 0}, {8, 2}, {14, 2}, {15, 3}, {21, 3}, {22, 4}, {999, 4}})
        CHECK(skippable_layers(runner.model.network, distance) == skipped);
}

TEST_CASE("a request's prompt skips them in every step, and its drafts are as good") {
    constexpr int64_t kPrompt = 300, kTopK = 2, kLowerLayers = 2, kLayers = 6;
    const Synthetic model(fixture("deepseek_v41"), {.seed = 1, .draft_head = true});
    // Short steps skip nothing.
    Runner skipping(model.path, {.exact = true, .context = 384, .step_rows = 64, .drafts = 3}),
        whole(model.path, {.exact = true, .context = 384, .step_rows = kShortSpanRows, .drafts = 3});
    Asked request(random_tokens(1, kPrompt), 1);
    request.vocab = 3;
    answer_alone(whole.engine, request);
    answer_alone(skipping.engine, request);
    CHECK(cpu_pairs(whole) >= kPrompt * kTopK * kLayers);
    CHECK(cpu_pairs(skipping) * kLayers < cpu_pairs(whole) * (kLowerLayers + 1));

    request.max_tokens = 30;
    const Tokens want = answer_alone(whole.engine, request);
    const int64_t accepted = request.statistics.accepted;
    CHECK(answer_alone(skipping.engine, request) == want);
    CHECK((request.statistics.accepted == accepted && accepted > 0));
}

TEST_CASE("no prompt resumes where a cancelled one has skipped layers") {
    const Synthetic model(fixture("deepseek_v41"));
    Runner runner(model.path, {.exact = true, .context = 384, .step_rows = 64});
    Asked cancelled(random_tokens(1, 300), 1), shorter(random_tokens(1, 66), 8);
    const Tokens want = answer_alone(runner.engine, shorter);
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    REQUIRE_OK(scheduler_submit(scheduler, cancelled));
    scheduler_step(scheduler);
    cancelled.cancel = true;
    scheduler_step(scheduler);
    REQUIRE(cancelled.status.outcome == Outcome::cancelled);
    shorter.answer.clear();
    REQUIRE_OK(generate(scheduler, shorter));
    CHECK((shorter.statistics.cached_tokens == 0 && shorter.answer == want));
}

}  // namespace spillway
