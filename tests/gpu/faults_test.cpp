// Real faults of a real GPU. A kernel fault spoils the GPU for the rest of its process, and one case takes
// all the VRAM, so `make test-faults` runs those two, each by itself.
#include <dlfcn.h>

#include "engine/asking.h"
#include "gpu/script.h"

// The Vulkan backend finds this before the loader's, since the tests export it. With `submissions_left` at 0,
// the device is lost.
static int submissions_left = -1;

extern "C" __attribute__((visibility("default"))) int vkQueueSubmit(void* queue, unsigned count,
                                                                    const void* batches, void* fence) {
    constexpr int kDeviceLost = -4;
    static void* const real = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkQueueSubmit");
    if (submissions_left == 0) return kDeviceLost;
    submissions_left -= submissions_left > 0;
    return reinterpret_cast<decltype(&vkQueueSubmit)>(real)(queue, count, batches, fence);
}

namespace spillway {
namespace {

constexpr PlanSettings kSettings = {.exact = true, .context = 64};

struct Trial {
    Synthetic files{fixture("kimi_k3"), {.layers = 2, .seed = 1}};
    MachineSettings on;
    Asked request{random_tokens(1, 5), 8};
    Tokens want;
    int notices = 0;
    Monitor monitor = {.context = &notices, .on_notice = [](void* count, std::string_view line) {
                           MESSAGE(std::string(line));
                           ++*static_cast<int*>(count);
                       }};

    explicit Trial(const MachineSettings& machine) : on(machine) {
        Runner sound(files.path, kSettings, on);
        REQUIRE(gpu_layers(sound.engine.plan) > 0);
        want = answer_alone(sound.engine, request);
        request.answer.clear();
    }

    void check(const Engine& engine) const {
        CHECK(request.answer == want);
        CHECK(notices == 1);
        CHECK(gpu_layers(engine.plan) == 0);
        CHECK(engine.runtime.experts.counts.fallbacks > 0);
    }

    // `spoil` gets the device between two tokens.
    void answer_despite(void (*spoil)(const Engine&, const Device& gpu)) {
        Runner runner(files.path, kSettings, on, monitor);
        Scheduler scheduler;
        REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
        REQUIRE_OK(scheduler_submit(scheduler, request));
        while (request.answer.size() < 4) scheduler_step(scheduler);
        spoil(runner.engine, runner.machine.devices[0]);
        while (scheduler_step(scheduler)) {
        }
        REQUIRE_OK(request.status);
        check(runner.engine);
    }
};

// Rivals reserve ever smaller amounts, until not a megabyte is left.
std::vector<Device> take_all_vram(Backend backend, Pool& pool) {
    constexpr int kLargestBits = 39, kSmallestBits = 20;
    std::vector<Device> rivals(2);  // since each leaves some to spare
    for (Device& rival : rivals) REQUIRE_OK(device_open(backend, {&pool}, &rival));
    Bytes memory;
    for (const Device& rival : rivals)
        for (int bits = kLargestBits; bits >= kSmallestBits;)
            bits -= !rival.table->allocate(rival.self(), int64_t(1) << bits, &memory).ok();
    return rivals;
}

void run_alone(const Device& gpu, const Op& op) {
    const Segment segment = {{&op, 1}, 0};
    gpu.table->layers->run(gpu.self(), {&segment, 1}, nullptr);
}

}  // namespace

TEST_CASE("an answer goes on after a launch has failed") {
    for (const MachineSettings& on : layer_machines())
        Trial(on).answer_despite([](const Engine& engine, const Device& gpu) {
            const Tensor no_rows = {reinterpret_cast<float*>(engine.runtime.gpus[0].elastic.pieces[0].data()),
                                    0, 32, 32};
            const ExpertsOp call = {no_rows, no_rows, engine.plan.profile.groups[0].experts};
            run_alone(gpu, CombineOp{call, {.arithmetic = {{Terms::singles}}}});  // an empty grid
        });
}

TEST_CASE("an answer goes on after a Vulkan device is lost at any submission of a token") {
    static int sound_submissions;
    for (const MachineSettings& on : layer_machines())
        for (sound_submissions = 0; on.gpus[0].backend == Backend::vulkan && sound_submissions < 6;
             sound_submissions++) {
            Trial(on).answer_despite(
                [](const Engine&, const Device&) { submissions_left = sound_submissions; });
            submissions_left = -1;
        }
}

TEST_CASE("out of memory between the plan and the engine" * doctest::test_suite("faults")) {
    REQUIRE_MESSAGE(!layer_machines().empty(), "this needs a GPU");
    for (const MachineSettings& on : layer_machines()) {
        Trial trial(on);
        Runner runner(trial.files.path, kSettings, {.threads = 2});
        Machine machine;
        REQUIRE_OK(machine_open(trial.on, {}, &machine));
        Plan plan;
        REQUIRE_OK(make_plan(runner.model, machine, kSettings, &plan));
        REQUIRE(gpu_layers(plan) > 0);
        const std::vector<Device> rivals = take_all_vram(trial.on.gpus[0].backend, runner.machine.pool);
        Engine engine;
        REQUIRE_OK(engine_open(machine, runner.model, plan, trial.monitor, &engine));
        answer_alone(engine, trial.request);
        trial.check(engine);
    }
}

TEST_CASE("a kernel fault in the middle of an answer" * doctest::test_suite("faults")) {
    REQUIRE_MESSAGE(!layer_machines().empty(), "this needs a GPU");
    for (const MachineSettings& on : layer_machines())
        Trial(on).answer_despite([](const Engine& engine, const Device& gpu) {
            constexpr uintptr_t kFarBytes = uintptr_t(1) << 44;  // from the arena: beyond any memory
            const Tensor x = {reinterpret_cast<float*>(engine.runtime.gpus[0].elastic.pieces[0].data()), 1, 4,
                              4};
            run_alone(gpu, ScaleOp{{x.data + kFarBytes / sizeof(float), 1, 4, 4}, x, 1, false});
        });
}

}  // namespace spillway
