// The runtime on any set of GPUs, which are fake here.
#include "engine/asking.h"
#include "engine/skipping.h"
#include "engine/spilling.h"
#include "fake_gpu.h"

namespace spillway {

constexpr int64_t kGiB = 1 << 30;
constexpr const char* kMixtures[] = {"kimi_k3",      "glm5",      "deepseek_v4", "qwen3_moe",
                                     "deepseek_v41", "qwen4_exp", "glm5_next"};

struct FakeGpus {
    std::vector<FakeSettings> settings;
    std::deque<FakeGpu> gpus = {};  // those of the last runner come last

    void equip(Machine& machine) {
        for (const FakeSettings& one : settings) add_fake_gpu(gpus.emplace_back(one), machine.devices);
        machine.has_named_cards = true;
    }

    std::unique_ptr<Runner> operator()(const std::string& folder, const PlanSettings& how) {
        auto runner = std::make_unique<Runner>(folder, how, MachineSettings{.threads = 2});
        const PlanSettings given = runner->engine.plan.given;
        runner->close();
        equip(runner->machine);
        Plan plan;
        REQUIRE_OK(make_plan(runner->model, runner->machine, given, &plan));
        runner->reopen(plan);
        return runner;
    }
};

// For one GPU and for two.
static void for_each_mixture(void (*check)(const OpenRunner&, const std::string&)) {
    for (const std::string name : kMixtures) {
        for (const size_t count : {1, 2}) {
            INFO(name, " on ", count);
            FakeGpus fakes = {std::vector<FakeSettings>(count)};
            check(std::ref(fakes), name);
        }
    }
}

TEST_CASE("the caches of experts change no bit") {
    for_each_mixture([](const OpenRunner& open, const std::string& name) {
        check_caches_change_no_bit(open, name, true);
    });
}

TEST_CASE("the chunks of a prompt share each expert's upload") {
    for_each_mixture(check_chunks_share_uploads);
}
TEST_CASE("streams in two groups get the bits that they would get alone") {
    for_each_mixture(check_groups_change_no_bit);
}
TEST_CASE("state that outgrows its room in VRAM goes on in RAM") { for_each_mixture(check_state_overflows); }

TEST_CASE("chunks that skip upper layers share the calls of the layers that they run") {
    const Synthetic model(fixture("deepseek_v41"));
    for (const size_t count : {1, 2}) {
        FakeGpus fakes = {std::vector<FakeSettings>(count)};
        check_skipping(*fakes(model.path, {.exact = true, .context = 256, .max_gpu_experts = 4}), model, 150);
    }
}

TEST_CASE("a GPU whose allocations are small changes no bit, with all experts or with some") {
    for (const std::string name : {"deepseek_v4", "qwen3_moe"}) {
        const Synthetic model(fixture(name), {.layers = 3, .experts = 64, .seed = 1});
        for (const int64_t gpu_experts : {INT64_MAX, int64_t(40)}) {
            INFO(name, " with ", gpu_experts);
            const PlanSettings settings = {
                .exact = true, .context = 2048, .step_rows = 8, .max_gpu_experts = gpu_experts};
            FakeGpus whole = {{{}}};
            const std::unique_ptr<Runner> roomy = whole(model.path, settings);
            FakeGpus pieces = {
                {{.piece_bytes = round_up(roomy->engine.plan.gpus[0].workspace_bytes, 1 << 18)}}};
            const std::unique_ptr<Runner> runner = pieces(model.path, settings);
            REQUIRE(gpu_layers(runner->engine.plan) == 3);
            CHECK(pieces.gpus[0].memory.size() > whole.gpus[0].memory.size() + 1);
            const Tokens tokens = random_tokens(1, 24);
            CHECK((runner->logits(tokens, 8) == roomy->logits(tokens, 8)));
        }
    }
}

TEST_CASE("state fills a GPU's pieces from the top without crossing a seam, and gives all back") {
    std::vector<uint8_t> low(2560), high(1280);
    GpuState state = {nullptr, {0, 768, std::vector<uint8_t*>(4)}, {}, {{low, high}, 3840}, 3840};
    for (int page = 0; page < 4; page++) CHECK(acquire(state, state.pages, page));
    CHECK(state.pages.addresses == std::vector{&high[512], &low[1792], &low[1024], &low[256]});
    for (const int page : {1, 3, 2}) release(state, state.pages, page);
    CHECK(state.vram_bytes == 768);
}

TEST_CASE("any mix of GPUs gives the CPU's logits, twice alike, and each of them works") {
    const FakeSettings helper = {.holds_layers = false};
    for (const std::string name : kMixtures) {
        const Synthetic model(fixture(name), kSpillingShape);
        PlanSettings settings = {.exact = true, .context = 64, .step_rows = 40};
        Runner cpu(model.path, settings);
        const Logits want = prompt_and_answer(cpu);
        for (const std::vector<FakeSettings>& mix :
             {std::vector<FakeSettings>(3), {{}, helper}, {helper, helper}}) {
            for (const auto& most : {std::pair(INT64_MAX, INT64_MAX), {INT64_MAX, 2}, {1, 2}}) {
                const int64_t layers = most.first, experts = most.second;
                INFO(name, " on ", mix.size(), " GPUs with ", layers, " layers and ", experts, " experts");
                settings.max_gpu_layers = layers;
                settings.max_gpu_experts = experts;
                FakeGpus fakes = {mix};
                const std::unique_ptr<Runner> runner = fakes(model.path, settings);
                const Logits cold = prompt_and_answer(*runner);
                CHECK(errors(cold, want).back() < 2e-4);
                CHECK((prompt_and_answer(*runner) == cold));
                CHECK(counts_of(*runner).fallbacks == 0);
                for (const FakeGpu& gpu : fakes.gpus) CHECK((gpu.launches > 0 || experts == INT64_MAX));
            }
        }
    }
}

TEST_CASE("a token is one launch on each GPU, whatever the CPU computes meanwhile") {
    const Synthetic model(fixture("deepseek_v4"), {.layers = 4, .experts = 16, .seed = 1});
    FakeGpus fakes = {std::vector<FakeSettings>(2)};
    const std::unique_ptr<Runner> runner = fakes(model.path, {.context = 64, .max_gpu_experts = 4});
    runner->logits(random_tokens(1, 30), 1);
    for (const FakeGpu& gpu : fakes.gpus) CHECK((gpu.launches == 30 && gpu.uploads > 0));
    const Traffic& traffic = counts_of(*runner).traffic;
    CHECK((traffic.on_cpu > 0 && traffic.vram > 0 && traffic.uploaded < traffic.on_cpu / 2));
}

TEST_CASE("the loss of either of two GPUs at any call costs no text, and the other goes on") {
    const Synthetic model(fixture("glm5"), {.layers = 3, .seed = 1});
    const PlanSettings settings = {.exact = true, .context = 64, .step_rows = 8, .max_gpu_experts = 2};
    const auto answer = [&](FakeGpus& fakes) {
        const std::unique_ptr<Runner> runner = fakes(model.path, settings);
        Asked request(random_tokens(1, 4), 3);
        Tokens tokens = answer_alone(runner->engine, request);
        CHECK(gpu_layers(runner->engine.plan) == 3);
        return tokens;
    };
    FakeGpus sound = {std::vector<FakeSettings>(2)};
    const Tokens want = answer(sound);
    for (const size_t lost : {0, 1}) {
        for (int64_t call = 0; call < std::ssize(sound.gpus[lost].calls); call++) {
            INFO("GPU ", lost, " at call ", call);
            FakeGpus fakes = {sound.settings};
            fakes.settings[lost] = {Fault::gpu_lost, call};
            CHECK(answer(fakes) == want);
        }
    }
}

static Plan plan_for(const char* name, const std::vector<FakeSettings>& gpus, const PlanSettings& settings) {
    ModelConfig config;
    Model model;
    FakeGpus fakes = {gpus};
    Machine machine;
    REQUIRE_OK(shape_open(name, &config));
    REQUIRE_OK(model_open(config, "", state_for(settings), &model));
    REQUIRE_OK(machine_open({.threads = 1}, {}, &machine));
    fakes.equip(machine);
    Plan plan;
    REQUIRE_OK(make_plan(model, machine, settings, &plan));
    REQUIRE_OK(plan.fits);
    CHECK(plan_total(plan).ram + plan.shared_bytes <= plan.budget.ram);
    for (size_t i = 0; i < gpus.size(); i++) CHECK(plan.gpus[i].all_bytes <= gpus[i].memory_bytes);
    return plan;
}

TEST_CASE("unequal GPUs get layers in proportion, and each has a cache") {
    const Plan plan =
        plan_for("deepseek-v4-flash", {{.memory_bytes = 24 * kGiB}, {.memory_bytes = 12 * kGiB}},
                 {.ram_bytes = 256 * kGiB});
    const std::vector<GpuLayers>& gpus = plan.placement.gpus;
    CHECK(gpus[0].layers + gpus[1].layers == 43);
    CHECK((gpus[0].layers > 27 && gpus[0].layers < 34));
    for (const GpuMemory& memory : plan.gpus) CHECK(memory.cache_bytes > memory.all_bytes / 2);
}

TEST_CASE("at the default context, all of GLM-5.3's layers fit on a 24 GB card") {
    const Plan plan = plan_for("glm-5.3", {{.memory_bytes = 23 * kGiB}},
                               {.sequences = 2, .snapshots = 8, .ram_bytes = 1024 * kGiB});
    CHECK(gpu_layers(plan) == 78);
    CHECK((plan.settings.context == kDefaultContext && plan.gpus[0].cache_bytes > 2 * kGiB));
}

TEST_CASE("a step has 16,384 rows on a small GPU too") {
    for (const int64_t gibibytes : {4, 9, 12, 24}) {
        INFO(gibibytes);
        CHECK(plan_for("deepseek-v4-flash", {{.memory_bytes = gibibytes * kGiB}}, {.ram_bytes = 256 * kGiB})
                  .settings.step_rows == 16384);
    }
}

TEST_CASE("a GPU that shares the RAM shares its budget, and no expert is kept twice") {
    const Plan plan = plan_for("deepseek-v4-flash", {{.memory_bytes = 128 * kGiB, .shares_ram = true}},
                               {.ram_bytes = 120 * kGiB});
    CHECK(gpu_layers(plan) == 43);
    CHECK((plan.streaming.is_used && plan.experts.vram > 90 * kGiB && plan.experts.ram < 2 * kGiB));
}

}  // namespace spillway
