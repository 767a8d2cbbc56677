// What a sequence gets must not depend on threads, batching, rollbacks or reuse.
#include "runner.h"

namespace spillway {

constexpr const char* kOneOfEachFamily[] = {"kimi_k3",      "glm5",      "deepseek_v4", "llama",
                                            "deepseek_v41", "glm5_next", "hy_v4",       "qwen4_exp"};

static Logits tail(const Logits& logits, size_t first) {
    return {logits.begin() + int64_t(first), logits.end()};
}

TEST_CASE("logits do not depend on the threads, and short spans give the bits of single steps") {
    for (const char* name : kOneOfEachFamily) {
        const Synthetic model(fixture(name));
        const Tokens tokens = random_tokens(1, kPageRows + 10);
        for (MachineSettings machine : every_machine()) {
            machine.threads = 1;
            Runner one(model.path, {}, machine);
            machine.threads = 5;
            Runner five(model.path, {}, machine);
            CHECK((one.logits(tokens, 1) == five.logits(tokens, kShortSpanRows)));
            CHECK((one.logits(tokens, 100) == five.logits(tokens, 100)));
        }
    }
}

TEST_CASE("sequences that share a ragged step get what they would get alone") {
    for (const char* name : kOneOfEachFamily) {
        const Synthetic model(fixture(name));
        Runner runner(model.path, {.sequences = 3});
        const Tokens a = random_tokens(1, 41), b = random_tokens(2, 30);
        Sequence decoding, prefilling;
        REQUIRE_OK(sequence_open(runner.engine.pages, &decoding));
        REQUIRE_OK(sequence_open(runner.engine.pages, &prefilling));
        runner.feed(decoding, std::span(a).first(40), 40);
        const Feed feeds[] = {{&prefilling, b}, {&decoding, std::span(a).last(1)}};
        CHECK((runner.step(feeds) == Logits{runner.logits(b, 30).back(), runner.logits(a, 40).back()}));
    }
}

TEST_CASE("rejected speculative rows leave no trace") {
    for (const char* name : kOneOfEachFamily) {
        const Synthetic model(fixture(name));
        Runner runner(model.path, {.sequences = 2});
        const Tokens tokens = random_tokens(1, kPageRows + 12);
        const Logits want = runner.logits(tokens, 1);
        Sequence sequence;
        REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
        for (size_t round = 0, done = 0; done + 5 <= tokens.size(); round++) {
            const size_t kept = random_bits(3, round) % 6;
            Tokens draft = random_tokens(100 + round, 5);
            std::copy_n(tokens.begin() + int64_t(done), kept, draft.begin());
            const Logits got = runner.feed(sequence, draft, 5, true);
            for (size_t i = 0; i < kept; i++) REQUIRE((got[i] == want[done + i]));
            REQUIRE(sequence_rewind(sequence, int64_t(done += kept)));
        }
    }
}

TEST_CASE("forks share pages until they part, and give them back") {
    for (const char* name : kOneOfEachFamily) {
        const Synthetic model(fixture(name));
        Runner runner(model.path, {.context = 2 * kPageRows, .sequences = 2});
        const Tokens tokens = random_tokens(1, kPageRows + 20);
        const Logits want = runner.logits(tokens, 1);
        {
            Sequence trunk, fork;
            REQUIRE_OK(sequence_open(runner.engine.pages, &trunk));
            REQUIRE_OK(sequence_open(runner.engine.pages, &fork));
            runner.feed(trunk, std::span(tokens).first(kPageRows + 10), 10);
            sequence_copy(fork, trunk);
            CHECK(runner.engine.pages.free_pages.size() == 2);
            runner.feed(fork, std::span(tokens).subspan(kPageRows + 10, 5), 5);
            runner.feed(trunk, random_tokens(2, 10), 10);
            CHECK((runner.feed(fork, std::span(tokens).last(5), 5) == tail(want, kPageRows + 15)));
            CHECK(sequence_rewind(fork, 5) == (runner.model.state.fixed_bytes == 0));
        }
        CHECK(runner.engine.pages.free_pages.size() == 4);
    }
}

TEST_CASE("a GPU that was asked for but cannot be used is reported once, and its work counted") {
    const Synthetic model(fixture("kimi_k3"));
    std::vector<std::string> notices;
    Runner runner(model.path, {}, {.gpus = {{Backend::vulkan, true}}, .cards = {99}},
                  collect_notices(&notices));
    runner.logits(random_tokens(1, 4), 1);
    CHECK(notices.size() == 1);
    CHECK(runner.engine.runtime.experts.counts.fallbacks ==
          runner.engine.runtime.experts.counts.pairs[int(Backend::cpu)]);
}

}  // namespace spillway
