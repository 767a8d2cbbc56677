// Requests that share steps, end in every way, and resume from a store.
#include <list>

#include "engine/asking.h"
#include "engine/chunk_size.h"
#include "engine/poison.h"

namespace spillway {

TEST_CASE("requests that come and go in one batch get what they would get alone") {
    for (const char* name : {"kimi_k3", "glm5", "deepseek_v4", "llama", "deepseek_v41", "qwen4_exp"}) {
        const Synthetic model(fixture(name));
        Runner alone(model.path, {.step_rows = 16}),
            shared(model.path, {.step_rows = 16, .sequences = 3, .drafts = 2});
        Scheduler scheduler;
        REQUIRE_OK(scheduler_open(shared.engine, {}, &scheduler));
        std::list<Asked> requests;
        for (uint64_t i = 0; i < 7; i++) {
            Asked& request =
                requests.emplace_back(random_tokens(i, 1 + random_bits(1, i) % 40), 20 + 2 * i,
                                      Sampling{.temperature = double(i % 3), .top_p = 0.9, .seed = i});
            request.vocab = 6;
            REQUIRE_OK(scheduler_submit(scheduler, request));
            scheduler_step(scheduler);
        }
        CHECK((scheduler_load(scheduler).running == 3 && scheduler_load(scheduler).waiting > 0));
        while (scheduler_step(scheduler)) {
        }
        for (Asked& request : requests) {
            CHECK((request.status.ok() && request.finishes == 1 &&
                   std::ssize(request.answer) == request.max_tokens));
            CHECK((Tokens(request.answer) == answer_alone(alone.engine, request)));
        }
    }
}

TEST_CASE("a stream goes on beside a long prompt, whose progress is reported") {
    const Synthetic model(fixture("llama"));
    Runner runner(model.path, {.sequences = 2});
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    Asked stream(random_tokens(1, 4), 100), reader(random_tokens(2, 300), 1);
    REQUIRE_OK(scheduler_submit(scheduler, stream));
    scheduler_step(scheduler);
    std::vector<int64_t> done;
    runner.engine.monitor = {.context = &done,
                             .on_progress = [](void* list, std::string_view, int64_t tokens, int64_t, Unit) {
                                 static_cast<std::vector<int64_t>*>(list)->push_back(tokens);
                             }};
    REQUIRE_OK(scheduler_submit(scheduler, reader));
    size_t steps = 0;
    for (; reader.finishes == 0; steps++) scheduler_step(scheduler);
    CHECK((steps >= 3 && stream.answer.size() == 1 + steps));
    CHECK((std::ranges::is_sorted(done) && done.size() > 2 * steps && done.back() == 300));
}

TEST_CASE("a long prompt gets every other step while short ones keep coming") {
    const Synthetic model(fixture("llama"));
    Runner runner(model.path, {.step_rows = 16, .sequences = 2});
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    Asked reader(random_tokens(1, 160), 1);
    std::list<Asked> others;
    REQUIRE_OK(scheduler_submit(scheduler, reader));
    for (uint64_t step = 0; step < 20; step++) {
        REQUIRE_OK(scheduler_submit(scheduler, others.emplace_back(random_tokens(2 + step, 5), 1)));
        scheduler_step(scheduler);
    }
    CHECK(reader.finishes == 1);
    CHECK(std::ranges::count(others, 1, &Asked::finishes) >= 10);
}

TEST_CASE("a chunk beside running answers shrinks with its position, and follows the time that it took") {
    ChunkSize size;
    for (int step = 0; step < 5; step++) note_chunk(size, 0, double(chunk_rows(size, 0)), true, 0.01);
    CHECK(chunk_rows(size, 500) == 2048);
    CHECK(chunk_rows(size, 32768) == 64);
    note_chunk(size, 32768, 8, false, 0.01);
    CHECK(chunk_rows(size, 32768) == 64);
    note_chunk(size, 32768, 64, true, 0.3);
    CHECK(chunk_rows(size, 32768) == 32);
    CHECK(chunk_rows(size, 1 << 20) == kShortSpanRows);
}

TEST_CASE("a prompt's log-probabilities are the model's, though it is cached and shares its steps") {
    for (const char* name : {"llama", "kimi_k3"}) {
        const Synthetic model(fixture(name));
        Runner runner(model.path, {.exact = true, .step_rows = 16, .sequences = 2}),
            plain(model.path, {.exact = true});
        Scheduler scheduler;
        REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
        struct Scored : Asked {
            using Asked::Asked;
            std::vector<Logprob> chosen, likeliest;
        };
        Scored request(random_tokens(1, 40), 0);
        request.alternatives = 2;
        request.on_prompt_token = [](void* self, const Token& token) {
            auto& scored = static_cast<Scored&>(Asked::of(self));
            scored.chosen.push_back({token.id, token.logprob});
            scored.likeliest.push_back(token.alternatives[0]);
            return Status{};
        };
        Asked earlier(request.prompt, 1), stream(random_tokens(2, 3), 9);
        REQUIRE_OK(generate(scheduler, earlier));
        REQUIRE_OK(scheduler_submit(scheduler, stream));
        REQUIRE_OK(generate(scheduler, request));
        REQUIRE((request.chosen.size() == 39 && request.answer.empty()));
        const Logits logits = plain.logits(request.prompt, 40);
        for (size_t n = 0; n < 39; n++) {
            double total = 0;
            for (const double logit : logits[n]) total += std::exp(logit);
            CHECK(request.chosen[n].id == request.prompt[n + 1]);
            CHECK(std::abs(request.chosen[n].logprob - logits[n][request.prompt[n + 1]] + std::log(total)) <
                  2e-4);
            CHECK(request.likeliest[n].id == std::ranges::max_element(logits[n]) - logits[n].begin());
        }
    }
}

TEST_CASE("generation ends at a stop token, a callback's word or a full context, and never cuts a prompt") {
    const Synthetic model(fixture("kimi_k3"));
    Runner runner(model.path, {.context = 24, .drafts = 3});
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    const auto ends = [&](Asked& request, Finish finish, int64_t tokens) {
        request.vocab = 1;  // so every draft is right
        REQUIRE_OK(generate(scheduler, request));
        return request.statistics.finish == finish && request.statistics.generated_tokens == tokens;
    };
    Asked full(Tokens(14), 99), capped(Tokens(14), 3), stopped(Tokens(14), 99), told(Tokens(14), 99),
        none({1}, 0);
    stopped.stop_ids = {0};
    told.stop_after = 3;
    CHECK((ends(full, Finish::context, 11) && full.statistics.accepted == 7));
    CHECK(ends(capped, Finish::length, 3));
    CHECK(ends(stopped, Finish::stop, 1));
    CHECK(ends(none, Finish::length, 0));
    CHECK(ends(told, Finish::stop, 3));
    Asked sequel(Tokens(20), 1);
    CHECK(
        (ends(sequel, Finish::length, 1) && sequel.statistics.cached_tokens == 16));  // no row past the stop

    Asked too_long(Tokens(25), 1), foreign({512}, 1);
    CHECK_FAILS(generate(scheduler, too_long), "has 25 tokens, but the context holds 24");
    CHECK_FAILS(generate(scheduler, foreign), "outside the model's vocabulary");
}

TEST_CASE("a request that fails or is cancelled leaves the others alone") {
    const Synthetic model(fixture("deepseek_v4"));
    Runner runner(model.path, {.sequences = 4});
    Asked good(random_tokens(1, 9), 8), left(random_tokens(2, 9), 8), broken(random_tokens(3, 9), 8),
        cornered(random_tokens(4, 9), 8), queued(random_tokens(5, 9), 8);
    const Tokens want = answer_alone(runner.engine, good);
    good.answer.clear();
    broken.on_token = [](void*, const Token&, bool*) { return fail("the pipe broke"); };
    cornered.fill_mask = [](void*, std::span<const int32_t>, std::span<uint32_t> allowed) {
        std::ranges::fill(allowed, 0);
        return Status{};
    };
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    for (Asked* request : {&good, &left, &broken, &cornered, &queued})
        REQUIRE_OK(scheduler_submit(scheduler, *request));
    scheduler_step(scheduler);
    left.cancel = queued.cancel = true;
    while (scheduler_step(scheduler)) {
    }
    CHECK((good.status.ok() && good.answer == want));
    CHECK((left.status.outcome == Outcome::cancelled && left.answer.size() == 1 && left.finishes == 1));
    CHECK((queued.status.outcome == Outcome::cancelled && queued.answer.empty() && queued.finishes == 1));
    CHECK_FAILS(broken.status, "the pipe broke");
    CHECK_FAILS(cornered.status, "allows no token");
}

TEST_CASE("numbers that are not finite fail only the request that has them") {
    for (const char* name : {"llama", "kimi_k3", "glm5", "deepseek_v4"}) check_poison_stays_put(name, {});
}

TEST_CASE("a mask holds for drafted rows, and log-probabilities are the model's") {
    const Synthetic model(fixture("llama"));
    Runner plain(model.path), drafting(model.path, {.drafts = 4});
    struct Scored : Asked {
        using Asked::Asked;
        Doubles scores;
    };
    Scored request(random_tokens(1, 10), 60, {.temperature = 1, .seed = 1, .frequency_penalty = 0.1});
    // Position n takes the id 40 + n % 3, or every seventh one 41 or 99.
    request.fill_mask = [](void* self, std::span<const int32_t> drafts, std::span<uint32_t> allowed) {
        const size_t n = Asked::of(self).answer.size() + drafts.size();
        std::ranges::fill(allowed, 0);
        for (const size_t id : {n % 7 ? 40 + n % 3 : 41, n % 7 ? 40 + n % 3 : 99})
            allowed[id / 32] |= 1U << id % 32;
        return Status{};
    };
    request.logprobs = true;
    request.on_token = [](void* self, const Token& token, bool*) {
        Asked::of(self).answer.push_back(token.id);
        static_cast<Scored&>(Asked::of(self)).scores.push_back(token.logprob);
        return Status{};
    };
    const Tokens answer = answer_alone(drafting.engine, request);
    CHECK(request.statistics.accepted > 10);
    Tokens text = request.prompt;
    text.insert(text.end(), answer.begin(), answer.end());
    const Logits logits = plain.logits(text, 1);
    for (size_t n = 0; n < answer.size(); n++) {
        CHECK((n % 7 ? answer[n] == int32_t(40 + n % 3) : answer[n] == 41 || answer[n] == 99));
        double total = 0;
        for (const double logit : logits[9 + n]) total += std::exp(logit);
        CHECK(request.scores[n] == doctest::Approx(logits[9 + n][answer[n]] - std::log(total)).epsilon(1e-4));
    }
    CHECK(answer == answer_alone(plain.engine, request));
}

// Keeps all that it is offered, so the plan needs enough snapshots.
struct Shelf {
    struct Entry {
        Sequence sequence;
        std::vector<float> logits;
    };
    PagePool& pool;
    std::list<Entry> entries = {};
    int releases = 0;

    static bool restore(void* self, const Request& request, Sequence& sequence, std::vector<float>* logits,
                        double) {
        for (const Entry& entry : static_cast<Shelf*>(self)->entries) {
            const Tokens& tokens = entry.sequence.tokens;
            if (std::ranges::mismatch(tokens, request.prompt).in1 != tokens.end() ||
                tokens.size() <= sequence.tokens.size() || (tokens == request.prompt && entry.logits.empty()))
                continue;
            sequence_copy(sequence, entry.sequence);
            *logits = entry.logits;
        }
        return true;
    }

    static void offer(void* self, const Request&, const Sequence& sequence, std::span<const float> logits) {
        Shelf& shelf = *static_cast<Shelf*>(self);
        Entry& entry = shelf.entries.emplace_back();
        REQUIRE_OK(sequence_open(shelf.pool, &entry.sequence));
        sequence_copy(entry.sequence, sequence);
        entry.logits.assign(logits.begin(), logits.end());
    }

    static bool release(void* self) {
        Shelf& shelf = *static_cast<Shelf*>(self);
        if (shelf.entries.empty()) return false;
        shelf.entries.pop_front();
        return ++shelf.releases;
    }

    PrefixStore store() { return {this, restore, nullptr, offer, release}; }
};

TEST_CASE("a prompt resumes from its slot or the store, and is answered as a cold one is") {
    for (const char* name : {"kimi_k3", "glm5", "deepseek_v4", "llama"}) {
        const Synthetic model(fixture(name));
        Runner cold(model.path, {.step_rows = 8}),
            warm(model.path, {.step_rows = 8, .snapshots = 16, .drafts = 3});
        Shelf shelf = {warm.engine.pages};
        Scheduler scheduler;
        REQUIRE_OK(scheduler_open(warm.engine, shelf.store(), &scheduler));
        const auto cached_tokens = [&](Tokens& text) {
            Asked request(text, 6);
            request.snapshots = {11, std::ssize(text)};
            request.vocab = 4;
            REQUIRE_OK(generate(scheduler, request));
            const int64_t cached = request.statistics.cached_tokens;
            CHECK((Tokens(request.answer) == answer_alone(cold.engine, request)));
            text.insert(text.end(), request.answer.begin(), request.answer.end());
            return cached;
        };
        const bool rewinds = rewinds_anywhere(warm.model.state);
        Tokens text = random_tokens(1, 20);
        CHECK(cached_tokens(text) == 0);
        text.resize(20);
        CHECK(cached_tokens(text) == 20);  // from the stored logits
        text.insert(text.end(), {1, 2, 3, 4});
        CHECK(cached_tokens(text) == 25);            // all but the answer's last token, which was never fed
        for (const size_t changed : {21, 19, 16}) {  // a partial match tells no more than its block
            text[changed] ^= 1;
            CHECK(cached_tokens(text) == (changed > 20 ? 20 : rewinds ? 16 : 11));
        }
        text[3] ^= 1;
        CHECK(cached_tokens(text) == 0);
    }
}

TEST_CASE("a stream goes on while the store reads its disk, and a request may leave meanwhile") {
    const Synthetic model(fixture("llama"));
    Runner runner(model.path, {.sequences = 2});
    int stops = 0;
    const PrefixStore slow = {.context = &stops,
                              .restore = [](void*, const Request& request, Sequence&, std::vector<float>*,
                                            double) { return request.prompt.size() < 10; },
                              .stop_restoring = [](void* count, Sequence&) { ++*static_cast<int*>(count); }};
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, slow, &scheduler));
    Asked restored(random_tokens(1, 20), 1), stream(random_tokens(2, 4), 6);
    for (Asked* request : {&restored, &stream}) REQUIRE_OK(scheduler_submit(scheduler, *request));
    for (int step = 0; step < 6; step++) scheduler_step(scheduler);
    CHECK((stream.finishes == 1 && restored.finishes == 0));
    restored.cancel = true;
    scheduler_step(scheduler);
    CHECK((restored.status.outcome == Outcome::cancelled && stops == 1));
}

TEST_CASE("the store gives up its pages to a request that needs them") {
    const Synthetic model(fixture("llama"));
    Runner runner(model.path, {.context = 3 * kPageRows, .snapshots = 3});
    Shelf shelf = {runner.engine.pages};
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, shelf.store(), &scheduler));
    for (uint64_t i = 0; i < 3; i++) {
        Asked request(random_tokens(i, 2 * kPageRows - 2), 5);
        REQUIRE_OK(generate(scheduler, request));
    }
    CHECK(shelf.releases == 1);
}

TEST_CASE("a prompt that is cancelled within a slow step keeps the steps before it") {
    const Synthetic model(fixture("kimi_k3"));
    Runner runner(model.path, {.step_rows = 32, .snapshots = 2});
    Asked request(random_tokens(1, 80), 4), retry(request.prompt, 4);
    const Tokens want = answer_alone(runner.engine, request);
    runner.engine.monitor.context = &request;
    runner.engine.monitor.on_progress = [](void* self, std::string_view, int64_t done, int64_t, Unit) {
        if (done <= 32 || Asked::of(self).cancel.exchange(true)) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(550));  // a step is cancelled only after 0.5 s
    };
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    CHECK(generate(scheduler, request).outcome == Outcome::cancelled);
    REQUIRE_OK(generate(scheduler, retry));
    CHECK((retry.statistics.cached_tokens == 32 && retry.answer == want));
}

}  // namespace spillway
