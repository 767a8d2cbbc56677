// The memory plan and the two budgets of sparse attention.
#include "base/os.h"
#include "runner.h"

namespace spillway {

constexpr int64_t kGiB = 1 << 30;

TEST_CASE("the workspace factor and the rows that follow from it") {
    const int64_t cases[][5] = {{4096, 0, 5, 20480, 163840},        {163840, 0, 5, 819200, 6553600},
                                {262144, 0, 5, 1310720, 10485760},  {262145, 0, 2, 524290, 4194320},
                                {1048576, 0, 2, 2097152, 16777216}, {1048576, 3, 3, 3145728, 25165824},
                                {1048576, 5, 5, 5242880, 41943040}};
    for (const auto& [context, given, factor, attention, indexer] : cases) {
        CHECK(workspace_factor(given, context) == factor);
        CHECK(workspace_rows(factor, context).attention == attention);
        CHECK(workspace_rows(factor, context).indexer == indexer);
    }
}

TEST_CASE("requests are packed into passes in order, and never divided") {
    const auto passes = [](int64_t rows, const std::vector<PassRequest>& requests) {
        std::vector<size_t> counts;
        for (size_t first = 0; first < requests.size(); first += counts.back())
            REQUIRE_OK(
                next_pass(std::span(requests).subspan(first), {rows, 8 * rows}, &counts.emplace_back()));
        return counts;
    };
    using Counts = std::vector<size_t>;
    CHECK(passes(2000, {{1, 1000}, {1, 1000}, {1, 1000}}) == Counts{2, 1});
    CHECK(passes(5000, {{1, 1000}, {1, 1000}, {1, 1000}}) == Counts{3});
    CHECK(passes(2000, {{1, 600}, {1, 900}, {1, 600}, {1, 400}, {1, 1000}}) == Counts{2, 3});
    CHECK(passes(1 << 22, {{4096, 1 << 20}, {32, 1 << 20}, {32, 1 << 20}, {1, 1}}) ==
          Counts{1, 2, 1});  // 2^27 scores
    size_t count;
    const PassRequest too_long = {1, 2001};
    CHECK_FAILS(next_pass({&too_long, 1}, {2000, 16000}, &count), "2001");
}

TEST_CASE("scores are sliced under the budget, unless they are few") {
    CHECK(indexer_budget_bytes(0.2, 4 * kGiB, 80 * kGiB) == 858'993'459);
    CHECK(indexer_budget_bytes(0.2, 80 * kGiB, 80 * kGiB) == 17'179'869'184);
    CHECK(indexer_budget_bytes(0.5, 80 * kGiB, 80 * kGiB) == 25'769'803'776);
    CHECK(indexer_budget_bytes(0.2, -1, 80 * kGiB) == 1);
    const int64_t cases[][6] = {
        {4096, 93'000, 858'993'459, 372'736, 2304, 2},    {4096, 200'000, 858'993'459, 800'768, 1072, 4},
        {8192, 262'144, 858'993'459, 1'048'576, 819, 11}, {4096, 93'000, 1'526'726'656, 372'736, 4096, 1},
        {4096, 93'000, 1'526'726'655, 372'736, 4095, 2},  {2000, 3'999, 1'048'576, 16'384, 2000, 1},
        {2000, 4'000, 1'048'576, 16'384, 64, 32},         {64, 262'144, 1'000, 1'048'576, 1, 64},
        {4096, 1 << 20, 512 << 20, 4 << 20, 128, 32}};
    for (const auto& [rows, cols, budget, row_bytes, slice_rows, slices] : cases) {
        const Slicing got = slice_scores(rows, cols, budget);
        CHECK((got.row_bytes == row_bytes && got.slice_rows == slice_rows && got.slices == slices));
    }
    for (uint64_t i = 0; i < 10000; i++) {
        const auto draw = [&](uint64_t stream, int bits) {
            return int64_t(random_bits(stream, i) >> (64 - bits)) + 1;
        };
        const int64_t rows = draw(1, 13), cols = draw(2, int(8 + i % 13)), budget = draw(3, int(1 + i % 31));
        const Slicing got = slice_scores(rows, cols, budget);
        REQUIRE(got.slice_rows * got.row_bytes <=
                score_buffer_bytes(rows + draw(4, 4) - 1, cols + draw(5, 12) - 1, budget));
    }
}

TEST_CASE("a lower workspace factor takes more passes for the same logits") {
    for (const char* name : {"glm5", "deepseek_v4"}) {
        const Synthetic model(fixture(name));
        const auto run = [&](int64_t factor, int64_t passes) {
            Runner runner(model.path,
                          {.context = 64, .step_rows = 256, .sequences = 4, .workspace_factor = factor});
            Sequence sequences[4];
            std::vector<Tokens> prompts(4);
            std::vector<Feed> feeds;
            for (size_t i = 0; i < 4; i++) {
                REQUIRE_OK(sequence_open(runner.engine.pages, &sequences[i]));
                feeds.push_back({&sequences[i], prompts[i] = random_tokens(i, 60 - i), Outputs::all});
            }
            Logits logits = runner.step(feeds);
            CHECK(runner.engine.counts.prefill == passes);
            return logits;
        };
        CHECK((run(2, 2) == run(5, 1)));
    }
}

TEST_CASE("a small indexer budget takes more slices for the same logits") {
    const Synthetic model(fixture("glm5"), {.layers = 1});
    const Tokens tokens = random_tokens(1, 2900);  // just over 8 million scores
    Runner whole(model.path, {.context = 2900, .step_rows = 2900}),
        sliced(model.path, {.context = 2900, .step_rows = 2900, .indexer_fraction = 1e-4});
    CHECK((whole.logits(tokens, 2900) == sliced.logits(tokens, 2900)));
    CHECK((whole.engine.counts.indexer_slices == 1 && sliced.engine.counts.indexer_slices > 2));
}

struct Planner {
    Model model;
    Machine machine;

    explicit Planner(const char* name) {
        ModelConfig config;
        REQUIRE_OK(shape_open(name, &config));
        REQUIRE_OK(model_open(config, "", {}, &model));
        REQUIRE_OK(machine_open({}, {}, &machine));
    }

    Plan operator()(const PlanSettings& settings) const {
        Plan plan;
        REQUIRE_OK(make_plan(model, machine, settings, &plan));
        if (plan.fits.ok()) CHECK(plan_total(plan).ram <= plan.budget.ram);
        return plan;
    }
};

TEST_CASE("without a budget, a model that is too large takes the free RAM but for a margin") {
    const Plan plan = Planner("deepseek-v4-pro")({.context = 1024});
    const double share = double(plan_total(plan).ram) / double(plan.budget.ram);
    CHECK(double(plan.budget.ram) == doctest::Approx(available_ram_bytes()).epsilon(0.25));
    CHECK((plan.streaming.is_used && share > 0.9 && share < 0.95));
}

TEST_CASE("a plan lowers the context only to fit, and gives what is left to the experts") {
    const Planner plan("glm-5.3");
    const Plan roomy = plan({.ram_bytes = 192 * kGiB}), tight = plan({.ram_bytes = 12 * kGiB});
    CHECK((roomy.fits.ok() && roomy.settings.context == kDefaultContext &&
           plan_total(roomy).ram > 192 * kGiB - kGiB / 8));
    CHECK((tight.fits.ok() && tight.settings.context < kDefaultContext &&
           tight.settings.workspace_factor == 5));
    CHECK_FALSE(plan({.context = tight.settings.context + 2 * kPageRows,
                      .step_rows = tight.settings.step_rows,
                      .ram_bytes = 12 * kGiB})
                    .fits.ok());
    CHECK_FAILS(plan({.context = kDefaultContext, .ram_bytes = 12 * kGiB}).fits, "lower --context");
    CHECK(double(token_bytes(roomy).ram + token_bytes(roomy).disk) ==
          doctest::Approx(18.73e9 + 22.65e9).epsilon(1e-3));

    const Plan two = plan({.context = 1 << 20, .ram_bytes = 256 * kGiB});
    const Plan five = plan({.context = 1 << 20, .ram_bytes = 256 * kGiB, .workspace_factor = 5});
    CHECK((two.settings.workspace_factor == 2 && two.key_bytes < five.key_bytes &&
           two.experts.ram > five.experts.ram));
}

}  // namespace spillway
