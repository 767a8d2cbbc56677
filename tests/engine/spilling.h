// What must hold on any GPUs that have a model's layers but only some of its experts. It is checked on fake
// GPUs in engine/gpus_test.cpp, and on real ones in gpu/spilling_test.cpp.
#pragma once

#include <functional>

#include "engine/streamed.h"
#include "plan/sizing.h"

namespace spillway {

// Opens the model on the GPUs that are being tested.
using OpenRunner = std::function<std::unique_ptr<Runner>(const std::string& folder, const PlanSettings&)>;

constexpr SyntheticSettings kSpillingShape = {.layers = 3, .experts = 16, .seed = 1};

// A long step, a short span, and single steps.
inline Logits prompt_and_answer(Runner& runner, size_t prompt_rows = 40) {
    const Tokens tokens = random_tokens(1, prompt_rows + 6);
    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    Logits all = runner.feed(sequence, std::span(tokens).first(prompt_rows + 3), prompt_rows);
    for (Doubles& row : runner.feed(sequence, std::span(tokens).last(3), 1)) all.push_back(std::move(row));
    return all;
}

inline const ExpertCounts& counts_of(const Runner& runner) { return runner.engine.runtime.experts.counts; }

// From now on, all that may cross the bus does.
inline void favour_bus(Runner& runner) {
    ExpertService& service = runner.engine.runtime.experts;
    for (ExpertGpu& gpu : service.gpus) gpu.bus_rate = gpu.peak_bus_rate = 1e18;
    service.cpu_seconds_per_unit = service.cpu_seconds_per_byte = 1;
}

// Only pinned experts cross beside the CPU, and Vulkan cannot pin a file.
inline bool has_used_bus_if_it_can(const Runner& runner) {
    return (counts_of(runner).traffic.shared_with_bus > 0) ==
           (runner.machine.devices[0].backend != Backend::vulkan);
}

// Neither the size of the caches, nor what earlier requests have left in them, changes a bit.
inline void check_caches_change_no_bit(const OpenRunner& open, const std::string& name, bool exact) {
    const Synthetic model(fixture(name), kSpillingShape);
    PlanSettings settings = {.exact = exact, .context = 64, .step_rows = 40};
    settings.max_gpu_experts = 0;
    const Logits want = prompt_and_answer(*open(model.path, settings));
    if (exact) {
        Runner cpu(model.path, settings);
        CHECK(errors(want, prompt_and_answer(cpu)).back() < 2e-4);
    }
    settings.max_gpu_experts = 5;
    const std::unique_ptr<Runner> runner = open(model.path, settings);
    CHECK((prompt_and_answer(*runner) == want));
    REQUIRE_OK(engine_preload(runner->engine));
    REQUIRE_OK(engine_warm(runner->engine));
    CHECK((prompt_and_answer(*runner) == want));
    const Traffic& traffic = counts_of(*runner).traffic;
    CHECK((traffic.vram > 0 && traffic.on_cpu > 0 && counts_of(*runner).fallbacks == 0));

    favour_bus(*runner);
    CHECK((prompt_and_answer(*runner) == want));
    CHECK(has_used_bus_if_it_can(*runner));
    stream(*runner, 0.1);
    CHECK((prompt_and_answer(*runner) == want));
    CHECK(counts_of(*runner).traffic.drive > 0);
}

// A prompt of several chunks is one call of each layer's experts, with its activations in VRAM or in RAM.
inline void check_chunks_share_uploads(const OpenRunner& open, const std::string& name) {
    constexpr int64_t kRows = 270;
    const Synthetic model(fixture(name), {.layers = 2, .experts = 6, .seed = 1});
    const PlanSettings settings = {
        .exact = true, .context = 320, .step_rows = kRows, .max_gpu_experts = 0, .chunk_rows = kPageRows};
    Runner cpu(model.path, settings);
    const Logits want = prompt_and_answer(cpu, kRows);
    const std::unique_ptr<Runner> runner = open(model.path, settings);
    for (const bool spills : {false, true}) {
        INFO("spills ", spills);
        Plan plan = runner->engine.plan;
        plan.placement.spills = spills;
        Sizer sizer = {runner->model, runner->machine, false};
        REQUIRE_OK(size_plan(sizer, plan));
        runner->reopen(plan);
        REQUIRE_OK(engine_preload(runner->engine));
        CHECK(errors(prompt_and_answer(*runner, kRows), want).back() < 2e-4);
        CHECK(runner->engine.counts.all == 5);
        CHECK((counts_of(*runner).uploaded_bytes > 0 &&
               counts_of(*runner).uploaded_bytes <= plan.profile.routed_bytes));
    }
}

// Several streams run as two groups, and each gets the bits that it would get alone.
inline void check_groups_change_no_bit(const OpenRunner& open, const std::string& name) {
    const Synthetic model(fixture(name), kSpillingShape);
    const std::unique_ptr<Runner> runner =
        open(model.path, {.context = 32, .sequences = 3, .max_gpu_experts = 4});
    runner->engine.plan.token_experts.ram = runner->engine.plan.token_trunk.vram;  // so that groups pay
    const Tokens tokens[] = {random_tokens(1, 3), random_tokens(2, 3), random_tokens(3, 3)};
    std::vector<Logits> want;
    for (const Tokens& own : tokens) want.push_back(runner->logits(own, 1));
    REQUIRE_OK(engine_preload(runner->engine));
    service_forget(runner->engine.runtime.experts);
    favour_bus(*runner);
    Sequence sequences[3];
    for (Sequence& sequence : sequences) REQUIRE_OK(sequence_open(runner->engine.pages, &sequence));
    for (size_t step = 0; step < 3; step++) {
        std::vector<Feed> feeds;
        for (size_t i = 0; i < 3; i++)
            feeds.push_back({&sequences[i], std::span(tokens[i]).subspan(step, 1)});
        CHECK((runner->step(feeds) == Logits{want[0][step], want[1][step], want[2][step]}));
        // A GPU that shares the RAM reads its experts from the drive, and such a plan has one group.
        CHECK(runner->engine.batches.batches.size() == (runner->machine.devices[0].shares_ram ? 1 : 2));
    }
    CHECK(has_used_bus_if_it_can(*runner));
}

// State that outgrows its room in VRAM goes on in RAM.
inline void check_state_overflows(const OpenRunner& open, const std::string& name) {
    const Synthetic model(fixture(name), {.experts = 6, .seed = 1});
    const std::unique_ptr<Runner> runner =
        open(model.path, {.context = 192, .step_rows = 128, .max_gpu_experts = 2});
    const Logits want = prompt_and_answer(*runner, 126);
    Plan plan = runner->engine.plan;
    for (size_t i = 0; i < plan.gpus.size(); i++)
        plan.gpus[i].state_bytes = state_bytes(plan.placement.gpus[i], 1, 1);
    runner->reopen(plan);
    CHECK((prompt_and_answer(*runner, 126) == want));
    int paged_gpus = 0;  // one with only recurrent layers has no state that grows
    for (const GpuState& gpu : runner->engine.pages.gpus) {
        paged_gpus += gpu.pages.bytes > 0;
        CHECK((gpu.ram_bytes > 0) == (gpu.pages.bytes > 0));
    }
    CHECK(paged_gpus > 0);
}

}  // namespace spillway
