// Answers outlive the GPU that they began on.
#include "engine/asking.h"
#include "engine/prefixes.h"

#include "fake_gpu.h"

namespace spillway {
namespace {

struct Opened {
    Synthetic files;
    Model model;
    PlanSettings settings;
    bool streams = false;  // with the least room that will do, until the GPU is lost

    Opened(const std::string& name, const PlanSettings& how)
        : files(fixture(name), {.layers = 2, .seed = 1, .draft_head = how.drafts > 0}), settings(how) {
        REQUIRE_OK(open_model(files.path, &model, state_for(settings)));
    }
};

// An engine with a fake GPU.
struct FaultRig {
    FakeGpu gpu;
    std::vector<std::string> notices;
    Machine machine;
    Engine engine;
    Prefixes prefixes;
    Scheduler scheduler;

    FaultRig(const Opened& opened, const FakeSettings& fake, const std::string& folder = "") : gpu(fake) {
        const Monitor monitor = collect_notices(&notices);
        REQUIRE_OK(machine_open({.threads = 1}, monitor, &machine));
        add_fake_gpu(gpu, machine.devices);
        Plan plan;
        REQUIRE_OK(make_plan(opened.model, machine, opened.settings, &plan));

        plan.streaming.is_used = opened.streams;
        plan.streaming.room_bytes = least_room_bytes(plan.streaming);

        REQUIRE_OK(engine_open(machine, opened.model, plan, monitor, &engine));

        const bool has_store = opened.settings.snapshots > 0;
        if (has_store) REQUIRE_OK(prefixes_open(engine, {folder, 1 << 30, "test"}, &prefixes));
        REQUIRE_OK(scheduler_open(engine, has_store ? prefixes_store(prefixes) : PrefixStore{}, &scheduler));
    }

    void lose_gpu() {
        gpu.fault = Fault::gpu_lost;
        gpu.faulty_call = std::ssize(gpu.calls);
    }

    // The second request arrives when the first has begun its answer.
    std::pair<Tokens, Tokens> two_answers() {
        Asked greedy(random_tokens(1, 3), 3), sampled(random_tokens(2, 2), 2, {.temperature = 1});
        greedy.snapshots = {3};
        REQUIRE_OK(scheduler_submit(scheduler, greedy));
        scheduler_step(scheduler);
        REQUIRE_OK(generate(scheduler, sampled));
        REQUIRE_OK(greedy.status);
        CHECK((greedy.finishes == 1 && sampled.finishes == 1));
        return {greedy.answer, sampled.answer};
    }
};

constexpr PlanSettings kSmall = {
    .exact = true, .context = 32, .step_rows = 8, .sequences = 2, .snapshots = 4, .ram_bytes = 1 << 30};

void sweep(const Opened& opened) {
    FaultRig sound(opened, {});
    const auto want = sound.two_answers();
    REQUIRE((sound.notices.empty() && sound.engine.runtime.experts.counts.fallbacks == 0));
    REQUIRE(gpu_layers(sound.engine.plan) == opened.settings.max_gpu_layers);
    const std::vector<Call>& calls = sound.gpu.calls;
    const int64_t last_fetch = calls.rend() - std::find(calls.rbegin(), calls.rend(), Call::fetches) - 1;
    for (const Fault fault :
         {Fault::declined, Fault::failed, Fault::timed_out, Fault::out_of_memory, Fault::gpu_lost}) {
        for (int64_t call = 0; call < std::ssize(calls); call++) {
            if (!can_befall(fault, calls[call])) continue;
            INFO("fault ", int(fault), " at call ", call);
            FaultRig rig(opened, {fault, call});
            CHECK((rig.two_answers() == want));
            if (call > last_fetch) continue;  // nothing needed the GPU again
            CHECK(rig.engine.runtime.experts.counts.fallbacks > 0);
            CHECK(rig.gpu.is_closed == (fault != Fault::declined));
            CHECK(rig.notices.size() == size_t(rig.gpu.is_closed));
        }
    }
}

}  // namespace

TEST_CASE("any fault at any call of a layer's GPU leaves every family's answers as they were") {
    for (const std::string name : {"deepseek_v32", "deepseek_v4", "glm4_moe_lite", "glm5", "granitemoe",
                                   "hy_v4", "kimi_k3", "llama", "qwen3", "qwen3_moe", "qwen4_exp"}) {
        Opened opened(name, kSmall);
        for (const int64_t layers : {1, 2}) {
            INFO(name, " with ", layers, " layers on the GPU");
            opened.settings.max_gpu_layers = layers;
            opened.settings.max_gpu_experts = layers == 1 ? 2 : INT64_MAX;
            sweep(opened);
        }
    }
}

TEST_CASE("any fault while a head drafts leaves the answers as they were") {
    PlanSettings settings = kSmall;
    settings.drafts = 1;
    settings.max_gpu_layers = 2;
    Opened opened("deepseek_v4", settings);
    sweep(opened);
    opened.settings.max_gpu_experts = 2;
    sweep(opened);
}

TEST_CASE("the loss of a GPU while the weights stream leaves the answers as they were") {
    Opened opened("glm5", kSmall);
    opened.streams = true;
    opened.settings.max_gpu_layers = 1;
    FaultRig sound(opened, {});
    const auto want = sound.two_answers();
    for (int64_t call = 0; call < std::ssize(sound.gpu.calls); call++)
        CHECK((FaultRig(opened, {Fault::gpu_lost, call}).two_answers() == want));
}

TEST_CASE("after the loss of a GPU, a prompt comes back from the disk, and its files stay") {
    const Opened opened("kimi_k3", {.exact = true, .context = 128, .step_rows = 16, .snapshots = 4});
    const TempFolder folder;
    const auto ask = [](FaultRig& rig, size_t tokens_before_loss) {
        Asked request(random_tokens(1, 80), 6);
        request.snapshots = {80};
        REQUIRE_OK(scheduler_submit(rig.scheduler, request));
        while (request.answer.size() < tokens_before_loss) scheduler_step(rig.scheduler);
        prefixes_save_all(rig.prefixes);
        rig.lose_gpu();
        const int64_t passes = rig.engine.counts.prefill;
        while (scheduler_step(rig.scheduler)) {
        }
        REQUIRE_OK(request.status);
        CHECK(rig.engine.counts.prefill - passes == 1);  // the whole prompt takes five
        CHECK(rig.notices == std::vector<std::string>{"going on without cuda: injected fault"});
        return request.answer;
    };
    FaultRig sound(opened, {}), first(opened, {}, folder.path);
    Asked request(random_tokens(1, 80), 6);
    REQUIRE_OK(generate(sound.scheduler, request));
    CHECK(ask(first, 3) == request.answer);
    FaultRig second(opened, {}, folder.path);
    CHECK(ask(second, 0) == request.answer);
}

TEST_CASE("requests fail with the reason while the plan without the GPU does not fit") {
    const Opened opened("glm5", kSmall);
    FaultRig rig(opened, {});
    const auto want = rig.two_answers();
    rig.engine.plan.given.ram_bytes = 1 << 20;
    rig.lose_gpu();
    for (int round = 0; round < 2; round++) {
        Asked request(random_tokens(3, 4), 2);
        CHECK_FAILS(generate(rig.scheduler, request), "without the GPU, this needs at least");
        CHECK(request.finishes == 1);
    }
    rig.engine.plan.given = kSmall;
    CHECK((rig.two_answers() == want));
    CHECK(rig.notices.size() == 1);
}

TEST_CASE("a failure that does not stick is no loss of the GPU") {
    const Opened opened("glm5", kSmall);
    FaultRig rig(opened, {});
    const int64_t opening_calls = std::ssize(rig.gpu.calls);
    rig.two_answers();
    const auto& calls = rig.gpu.calls;
    FaultRig damaged(opened,
                     {Fault::damaged,
                      std::find(calls.begin() + opening_calls, calls.end(), Call::fetches) - calls.begin()});
    Asked request(random_tokens(1, 3), 3);
    CHECK_FAILS(generate(damaged.scheduler, request), "injected fault");
    CHECK((damaged.notices.empty() && !damaged.gpu.is_closed));
}

}  // namespace spillway
