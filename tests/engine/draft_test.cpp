// Draft heads against their oracles, and drafts that change nothing but the speed.
#include <list>
#include <nlohmann/json.hpp>

#include "engine/asking.h"
#include "engine/drafter.h"
#include "engine/poison.h"
#include "engine/streamed.h"

namespace spillway {

constexpr const char* kHeads[] = {"glm5",      "deepseek_v32", "deepseek_v4", "dspark",   "deepseek_v41",
                                  "glm5_next", "hy_v4",        "qwen3_5_moe", "qwen4_exp"};

static Synthetic with_head(const std::string& name) {
    return Synthetic(fixture(name == "dspark" ? "drafts/dspark.json" : name),
                     {.seed = 1, .draft_head = true});
}

// For each sequence, a row for each of its `next` tokens: the confidence if there is one, then the logits.
static std::vector<Logits> head_rows(Engine& engine, std::span<Sequence* const> sequences,
                                     const std::vector<Tokens>& next) {
    std::vector<Anchor> anchors;
    for (size_t i = 0; i < sequences.size(); i++) anchors.push_back({sequences[i], next[i][0]});
    REQUIRE_OK(engine_begin_drafts(engine, anchors));
    std::vector<Logits> rows(sequences.size());
    for (size_t depth = 0; depth < next[0].size(); depth++) {
        Tokens tokens;
        for (const Tokens& own : next) tokens.push_back(own[depth]);
        Drafted drafted;
        REQUIRE_OK(engine_next_drafts(engine, tokens, &drafted));
        REQUIRE_OK(fetch_results(engine.runtime, {bytes_of(drafted.logits)}));
        for (int64_t i = 0; i < std::ssize(rows); i++) {
            Doubles& row = rows[i].emplace_back(doubles(drafted.logits, i));
            if (drafted.confidence.data) row.insert(row.begin(), *row_of(drafted.confidence, i));
        }
    }
    engine_end_drafts(anchors);
    return rows;
}

TEST_CASE("every draft head matches its oracle, after rejected rows and beside another sequence") {
    constexpr size_t kFed[] = {1, 2, 9, 24, 45}, kDepth = 3;
    for (const std::string name : kHeads) {
        const Synthetic model = with_head(name);
        Json json;
        REQUIRE_OK(read_json(fixture("drafts/" + name + "-tokens.json"), &json));
        const auto tokens = json.get<Tokens>();
        const Logits want = npy_rows(fixture("drafts/" + name + ".npy"), std::size(kFed) * kDepth);
        for (const MachineSettings& machine : every_machine()) {
            Runner runner(model.path, {.exact = true, .sequences = 2, .drafts = kDepth}, machine);
            INFO(name, " on ", runner.machine.devices.front().description);
            Sequence other, sequence;
            REQUIRE_OK(sequence_open(runner.engine.pages, &other));
            REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
            Logits got;
            for (const size_t fed : kFed) {
                const Tokens noise = random_tokens(fed, kDepth);
                const Feed feeds[] = {
                    {&other, noise},
                    {&sequence, std::span(tokens).first(fed).subspan(sequence.tokens.size())}};
                runner.step(feeds);
                runner.feed(sequence, random_tokens(fed, kDepth + 1), kDepth + 1, true);
                REQUIRE(sequence_rewind(sequence, int64_t(fed)));
                Sequence* const both[] = {&other, &sequence};
                const Logits rows =
                    head_rows(runner.engine, both, {noise, {&tokens[fed], &tokens[fed] + kDepth}})[1];
                got.insert(got.end(), rows.begin(), rows.end());
            }
            CHECK(errors(got, want).back() < 2e-4);
        }
    }
}

TEST_CASE("an MTP head writes to no page that a fork shares") {
    const Synthetic model = with_head("glm5");
    Runner runner(model.path, {.snapshots = 1, .drafts = 1});
    Sequence sequence, fork;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    REQUIRE_OK(sequence_open(runner.engine.pages, &fork));
    runner.feed(sequence, random_tokens(1, kPageRows), kPageRows);
    sequence_copy(fork, sequence);
    const auto page = [&] {
        return std::string(fork.pages[0], fork.pages[0] + runner.model.state.page_bytes);
    };
    const std::string before = page();
    runner.feed(sequence, Tokens{1}, 1);
    CHECK((page() == before));
    CHECK(sequence_rewind(sequence, 5));
}

TEST_CASE("drafts change no greedy answer, and under auto no seeded one") {
    for (const std::string name :
         {"glm5", "deepseek_v4", "dspark", "kimi_k3", "llama", "deepseek_v41", "glm5_next", "qwen4_exp"}) {
        const bool has_head = name != "kimi_k3" && name != "llama";
        const Synthetic model = has_head ? with_head(name) : Synthetic(fixture(name));
        Runner off(model.path);
        for (const int64_t drafts : {kAutoDrafts, int64_t(2), kMaxDrafts}) {
            INFO(name, " with --draft ", drafts);
            Runner on(model.path, {.context = kPageRows + 30, .drafts = drafts});
            Asked request(random_tokens(1, kPageRows - 15), 46,
                          {.temperature = drafts == kAutoDrafts ? 0.3 : 0});
            request.vocab = 3;  // few enough for random weights to guess some
            const Tokens want = answer_alone(off.engine, request);
            CHECK(answer_alone(on.engine, request) == want);
            const Statistics& s = request.statistics;
            CHECK((drafts == kAutoDrafts || (s.accepted > 0 && s.accepted < s.drafted)));
        }
    }
}

TEST_CASE("a head's drawn drafts keep the distribution of whole answers") {
    constexpr int kAnswers = 400;
    const Synthetic model(fixture("glm5"), {.layers = 1, .seed = 1, .draft_head = true});
    Runner runner(model.path, {.context = 16, .sequences = 8, .drafts = 2});
    Doubles want;  // of the eight answers of three ids below 2
    for (int answer = 0; answer < 8; answer++) {
        const Tokens text = {7, answer >> 2, answer >> 1 & 1, answer & 1};
        const Logits logits = runner.logits(text, 4);
        double& p = want.emplace_back(kAnswers);
        for (int i = 0; i < 3; i++) p *= sigmoid(logits[i][text[i + 1]] - logits[i][1 - text[i + 1]]);
    }
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    std::list<Asked> requests;
    for (uint64_t seed = 0; seed < kAnswers; seed++) {
        requests.emplace_back(Tokens{7}, 3, Sampling{.temperature = 1, .seed = seed}).vocab = 2;
        REQUIRE_OK(scheduler_submit(scheduler, requests.back()));
    }
    while (scheduler_step(scheduler)) {
    }
    Doubles seen(8);
    int64_t accepted = 0;
    for (const Asked& request : requests) {
        seen[request.answer.at(0) * 4 + request.answer.at(1) * 2 + request.answer.at(2)]++;
        accepted += request.statistics.accepted;
    }
    double chi_square = 0;
    for (int answer = 0; answer < 8; answer++)
        chi_square += std::pow(seen[answer] - want[answer], 2) / want[answer];
    CHECK(chi_square < 24.3);  // one in a thousand
    CHECK((accepted > kAnswers / 10 && accepted < kAnswers));
}

TEST_CASE("no choice of keys in a head's layer changes an answer, nor does a head that fails") {
    const Synthetic model = with_head("glm5");
    Runner off(model.path);
    Asked request(random_tokens(1, 60), 30);
    request.vocab = 3;
    const Tokens want = answer_alone(off.engine, request);
    const auto drafts = [&] {
        Runner on(model.path, {.drafts = 3});
        CHECK(answer_alone(on.engine, request) == want);
        Sequence sequence;
        REQUIRE_OK(sequence_open(on.engine.pages, &sequence));
        on.feed(sequence, request.prompt, 60);
        Sequence* const one[] = {&sequence};
        return head_rows(on.engine, one, {{1, 2}});
    };
    const std::vector<Logits> before = drafts();
    fill_rows(model, "model.layers.4.self_attn.indexer.weights_proj.weight", 0);  // all scores tie
    CHECK((drafts() != before));

    fill_rows(model, "model.layers.4.mlp.gate.weight", '\xff');
    Runner broken(model.path, {.drafts = 3});
    CHECK((answer_alone(broken.engine, request) == want));
}

TEST_CASE(
    "a head runs from the start, and if it is wrong, leaves the cache and gets a hundredth of the time") {
    const Synthetic model = with_head("dspark");
    Runner runner(model.path, {.context = kPageRows, .drafts = kAutoDrafts});
    stream(runner, 1);
    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    const Tokens text = {1, 2, 3};
    runner.feed(sequence, std::span(text).first(2), 2);
    const Sampling greedy;
    Draft draft = {.of = {&sequence, text, &greedy, model.vocab, 7}};
    Draft* const one[] = {&draft};
    Drafter drafter;
    // Each row takes a second, and the head a fifth of one.
    const auto head_runs = [&] {
        drafter.first_seconds = 0.2;
        REQUIRE_OK(drafter_propose(drafter, runner.engine, one, 7));
        drafter_learn(drafter, draft, Tokens{-1});
        drafter_note_step(drafter, 1 + draft.verified, double(1 + draft.verified));
        return !draft.predicted.tokens.empty();
    };
    for (int step = 0; step < 3; step++) drafter_note_step(drafter, 1, 1);
    CHECK(head_runs());

    const RamCache& cache = runner.engine.runtime.streamer.experts;
    const auto kept_experts = [&] {
        return std::ranges::count_if(cache.slots,
                                     [](const RamSlot& slot) { return slot.layer >= 0 && !slot.spare; });
    };
    const Network& network = runner.model.network;
    const int64_t with_the_heads = kept_experts();
    int64_t runs = 0;
    for (int step = 0; step < 10; step++) runs += head_runs();
    CHECK((runs < 6 && drafter.head_rests));
    CHECK((kept_experts() <= with_the_heads - network.head.layers && kept_experts() >= network.layers));
    runs = 0;
    for (int step = 0; step < 200; step++) runs += head_runs();
    CHECK(std::abs(runs - 10) <= 1);
}

TEST_CASE("a checkpoint that lacks its draft head runs without it") {
    const Synthetic model(fixture("glm5"));
    Json json;
    REQUIRE_OK(read_json(model.path + "/config.json", &json));
    json["num_nextn_predict_layers"] = 1;
    REQUIRE_OK(write_file(model.path + "/config.json", dump_json(json)));
    Runner runner(model.path, {.drafts = 2});
    CHECK_FAILS(runner.model.draft_head, "model.layers.4.enorm");
    Asked request(random_tokens(1, 5), 5);
    CHECK((answer_alone(runner.engine, request).size() == 5 && runner.model.state.fixed_bytes == 0));
}

TEST_CASE("a lookup continues the longest match, and then the latest") {
    const auto after = [](const Tokens& text) {
        Proposal proposal;
        look_up(text, 4, &proposal);
        return proposal.tokens;
    };
    CHECK(after({1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2}) == Tokens{3, 4, 5, 6});
    CHECK(after({2, 3, 3, 3, 3, 8, 2, 7, 1, 2}) == Tokens{7, 1, 2, 7});
    CHECK(after({1, 2, 3}).empty());
    CHECK(after({1}).empty());
}

TEST_CASE("under auto, rows go to the drafts that DSpark is confident of, or to a lookup that does better") {
    const Synthetic model = with_head("dspark");
    Runner runner(model.path, {.drafts = kAutoDrafts});
    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    const Tokens text = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2};
    runner.feed(sequence, std::span(text).first(10), 10);
    const Sampling greedy;
    Draft draft = {.of = {&sequence, text, &greedy, model.vocab, 7}};
    // Steps take so long that the head's own passes do not count, and each row adds a fifth.
    const auto verified = [&](const auto& teach) {
        Drafter drafter;
        for (int trial = 0; trial < 20; trial++) {
            for (int64_t rows = 1; rows <= 8; rows++)
                drafter_note_step(drafter, rows, 800 + 200 * double(rows));
            tally(drafter.depths, 0, trial % 4 > 0);
            for (int of_class = 0; of_class < AcceptanceRates::kClasses; of_class++) teach(drafter, of_class);
        }
        Draft* const one[] = {&draft};
        REQUIRE_OK(drafter_propose(drafter, runner.engine, one, 7));
        return draft.verified;
    };
    CHECK(verified([](Drafter& d, int c) { tally(d.confidences, c, true, 0.75); }) == 4);
    const std::vector<int> classes = draft.predicted.classes;
    const int64_t doubtful =
        std::ranges::find_if(classes, [&](int c) { return c != classes[0]; }) - classes.begin();
    REQUIRE(doubtful < 4);
    CHECK(verified([&](Drafter& d, int c) { tally(d.confidences, c, c == classes[0], 0.75); }) == doubtful);
    CHECK(verified([](Drafter& d, int c) { tally(d.confidences, c, false, 0.75); }) == 0);
    CHECK(verified([](Drafter&, int) {}) == 3);  // by depth alone, while nothing is known of the confidences
    CHECK(verified([](Drafter& d, int c) { tally(d.lookups, c, true); }) == 7);
    CHECK((draft.predicted.tokens.empty() && draft.tokens[0] == 3));
}

// The times are those of V4 Flash in the VRAM of an H200. Its milliseconds are given as seconds, so that the
// test's own run time does not count.
TEST_CASE("at the published acceptance, auto comes near the best fixed number in its first answer") {
    const Synthetic model = with_head("dspark");
    Runner runner(model.path, {.drafts = kAutoDrafts});
    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    const Tokens text = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    runner.feed(sequence, std::span(text).first(8), 8);
    const Sampling greedy;
    constexpr double kStepSeconds[] = {6.2, 8.3, 9.1, 10.2, 10.9}, kHeadSeconds = 1.1;
    // Each draft is right if a step's draw is below its share of the published rate.
    const auto rate = [&](double share, int64_t fixed_rows) {
        double tokens = 0, seconds = 0;
        for (uint64_t seed = 0; seed < 4; seed++) {
            Drafter drafter;
            Draft draft = {.of = {&sequence, text, &greedy, model.vocab, 7}};
            Draft* const one[] = {&draft};
            for (uint64_t step = 0; step < 100; step++) {
                const double draw = random_unit(seed, step);
                int64_t rows = fixed_rows, right = 0;
                for (const double kept : kPublishedAcceptance) right += draw < share * kept;
                if (fixed_rows < 0) {
                    drafter.first_seconds = kHeadSeconds;
                    REQUIRE_OK(drafter_propose(drafter, runner.engine, one, 4));
                    rows = draft.verified;
                    Tokens emitted = draft.predicted.tokens;
                    emitted.resize(std::min(right, std::ssize(emitted)));
                    emitted.push_back(-1);
                    emitted.resize(std::min(right, rows) + 1);
                    drafter_learn(drafter, draft, emitted);
                    drafter_note_step(drafter, 1 + rows, kStepSeconds[rows]);
                }
                tokens += double(1 + std::min(right, rows));
                seconds +=
                    kStepSeconds[rows] + (rows > 0 || !draft.predicted.tokens.empty() ? kHeadSeconds : 0);
            }
        }
        return tokens / seconds;
    };
    CHECK(rate(1, -1) > 0.95 * std::max(rate(1, 2), rate(1, 3)));
    CHECK(rate(0, -1) > 0.97 * rate(0, 0));
}

// Tokens a second against those of plain decoding, when each draft is right with a chance of `acceptance`,
// each extra row costs `row_cost` of a step, and timings are noisy.
static double simulated_speedup(double acceptance, double row_cost) {
    AcceptanceRates rates;
    StepCosts costs;
    double seconds = 0, tokens = 0;
    for (uint64_t step = 0; step < 2000; step++) {
        Doubles survivals;
        for (int i = 1; i <= 7; i++) survivals.push_back(std::pow(chance(rates, 0), i));
        const int64_t drafts = choose_draft_count(costs, 1, survivals, 0).drafts;
        for (int64_t i = 0, hit = 1; hit && i <= drafts; i++) {
            tokens++;
            hit = random_unit(1, 8 * step + i) < acceptance;
            tally(rates, 0, hit);
        }
        const double cost = 1 + row_cost * double(drafts);
        note_step(costs, 1 + drafts, cost * (0.8 + 0.4 * random_unit(2, step)) * (1 + double(step) / 2000));
        seconds += cost;
    }
    return tokens / seconds;
}

TEST_CASE("the choice of lengths does not lose, and comes near the best fixed one") {
    for (const double row_cost : {0.02, 0.15, 0.5, 0.95}) {
        for (const double acceptance : {0.0, 0.2, 0.5, 0.8, 0.95}) {
            double best = 0;
            for (int drafts = 0; drafts <= 7; drafts++)
                best = std::max(best, (1 - std::pow(acceptance, drafts + 1)) / (1 - acceptance) /
                                          (1 + row_cost * drafts));
            INFO("a row costs ", row_cost, ", acceptance ", acceptance, ", best ", best);
            CHECK(simulated_speedup(acceptance, row_cost) > std::max(0.97, 0.9 * best));
        }
    }
}

}  // namespace spillway
