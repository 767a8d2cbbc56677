// A model of one layer whose forward pass is a test's own, on an engine.
#pragma once

#include <functional>

#include "runner.h"

namespace spillway {

struct Script {
    Lab lab{1};
    StateLayout state;
    std::function<void(Step&)> record;

    uint64_t pass = 0;
    std::vector<Tensor> results;
    std::vector<Bytes> choices;  // results that are whole numbers

    // Seeded values; whole ones make every sum exact, and ties common.
    Tensor input(Step& s, int64_t cols, double limit = 1, bool whole = false) const {
        const Tensor t = blank(s, cols);
        flush(s);
        for (int64_t i = 0; s.batch && i < t.rows * cols; i++) {
            const double value = limit * (2 * random_unit(pass << 32 | s.arena.used_bytes, i) - 1);
            row_of(t, i / cols)[i % cols] = float(whole ? std::round(value) : value);
        }
        to_device(s, t);
        return t;
    }

    void expect(const Tensor& t) { results.push_back(t); }
};

struct Stage {
    static constexpr int64_t kVocab = 256;
    static constexpr uint32_t kGuard = 0x7fc12345;  // a NaN

    Script script;
    Model model;
    Machine machine;
    Engine engine;
    Sequence sequences[2];

    Stage(const std::function<void(Script&)>& write, const MachineSettings& on, PlanSettings settings) {
        script.state = state_for(settings);
        script.state.speculative_rows = 5;
        write(script);
        model.state = script.state;
        model.network.vocab = kVocab;
        model.network.layers = 1;
        model.network.max_context = kMaxContext;
        model.network.weights = {&script, [](void*) {}};
        model.network.forward = [](Step& s, const void* weights) {
            Script& own = *static_cast<Script*>(const_cast<void*>(weights));
            own.results.clear();
            own.choices.clear();
            begin_layer(s, 0);
            own.record(s);
            return Tensor{};
        };
        REQUIRE_OK(machine_open(on, {}, &machine));
        Plan plan;
        REQUIRE_OK(make_plan(model, machine, settings, &plan));
        REQUIRE_OK(engine_open(machine, model, plan, {}, &engine));
        REQUIRE((on.gpus.empty() || plan.placement.embedding));
        for (Sequence& sequence : std::span(sequences, settings.sequences))
            REQUIRE_OK(sequence_open(engine.pages, &sequence));
    }

    std::span<uint32_t> arena() const {
        return {reinterpret_cast<uint32_t*>(engine.step.arena.base),
                size_t(engine.plan.activation_bytes / 4)};
    }

    void feed(std::span<const int64_t> rows, bool speculative = false) {
        const Tokens tokens = random_tokens(++script.pass, size_t(std::ranges::max(rows)));
        std::vector<Feed> feeds;
        for (size_t i = 0; i < rows.size(); i++)
            feeds.push_back({&sequences[i], std::span(tokens).last(rows[i]), Outputs::last, speculative});
        Tensor none;
        REQUIRE_OK(engine_step(engine, feeds, &none));
    }

    // The whole arena starts out as guards, and ends up on the host.
    void feed_guarded(std::span<const int64_t> rows, bool speculative = false) {
        std::ranges::fill(arena(), kGuard);
        const Device* gpu = engine.step.gpu;
        const Bytes all = bytes_of(arena().data(), std::ssize(arena()));
        if (gpu) gpu->table->layers->send(gpu->self(), all, false);
        feed(rows, speculative);
        if (gpu) REQUIRE_OK(gpu->table->layers->fetch(gpu->self(), {all}));
    }
};

// Each GPU that works here and can be a layer's GPU, ahead of the CPU.
inline std::vector<MachineSettings> layer_machines() {
    std::vector<MachineSettings> machines;
    Lab lab(1);
    for (const Device& device : lab.devices())
        if (device.table->layers) machines.push_back({.threads = 2, .gpus = {{device.backend, true}}});
    return machines;
}

}  // namespace spillway
