// A model of one layer whose forward pass is a test's own, on an engine.
#pragma once

#include <functional>

#include "runner.h"

namespace spillway {

struct Script {
    static constexpr int64_t kVocab = 256;

    Lab lab{1};
    StateLayout state;
    std::function<void(Step&)> record;

    // Of the last recording. Once a pass has run, they lie on the host.
    std::vector<Tensor> results;
    std::vector<Tensor> choices;  // results that are whole numbers
    Tensor temporary = {};        // all other buffers outlive the pass
    int64_t inputs = 0;

    // Seeded values, that depend on the token alone.
    Tensor input(Step& s, int64_t cols, float limit = 1) { return embed(s, table(false, cols), limit); }
    // These make every sum exact, and ties common.
    Tensor whole_input(Step& s, int64_t cols) { return embed(s, table(true, cols)); }

    Tensor constant(Step& s, Vector values) {
        return layernorm(s, input(s, std::ssize(values), 0), values, values, 1);
    }

    void expect(const Tensor& t) { results.push_back(t); }
    void expect(const int32_t* ids, int64_t rows, int64_t count) {
        choices.push_back({reinterpret_cast<float*>(const_cast<int32_t*>(ids)), rows, count, count});
    }

    // All tables are windows on the same values.
    Weight table(bool is_whole, int64_t cols) {
        constexpr int64_t kMostCols = 3 * 7168, kShift = 4100, kMostInputs = 16;
        static std::vector<float> pools[2];
        std::vector<float>& pool = pools[is_whole];
        pool.reserve(kVocab * kMostCols + kMostInputs * kShift);
        const int64_t first = inputs++ * kShift;
        REQUIRE(first + kVocab * cols <= int64_t(pool.capacity()));
        while (std::ssize(pool) < first + kVocab * cols) {
            const double value = 2 * random_unit(9, pool.size()) - 1;
            pool.push_back(float(is_whole ? std::round(0.7 * value) : value));
        }
        return {Format::f32, bytes_of(&pool[first], 0).data(), nullptr, kVocab, cols};
    }
};

struct ScriptRunner {
    static constexpr uint32_t kGuard = 0x7fc12345;  // a NaN

    Script script;
    Model model;
    Machine machine;
    Engine engine;
    Sequence sequences[2];
    uint64_t passes = 0;

    ScriptRunner(const std::function<void(Script&)>& write, const MachineSettings& on,
                 const PlanSettings& settings) {
        script.state = state_for(settings);
        script.state.speculative_rows = 5;
        write(script);
        model.state = script.state;
        model.network.vocab = Script::kVocab;
        model.network.layers = 1;
        model.network.max_context = kMaxContext;
        model.network.weights = {&script, [](void*) {}};
        model.network.forward = [](Step& s, const void* weights) {
            Script& own = *static_cast<Script*>(const_cast<void*>(weights));
            own.results.clear();
            own.choices.clear();
            own.inputs = 0;
            own.record(s);
            for (Buffer& buffer : s.program.buffers) buffer.is_result = true;
            if (own.temporary.data) s.program.buffers[buffer_of(own.temporary.data)].is_result = false;
            return Tensor{};
        };
        REQUIRE_OK(machine_open(on, {}, &machine));
        Plan plan;
        REQUIRE_OK(make_plan(model, machine, settings, &plan));
        REQUIRE_OK(engine_open(machine, model, plan, {}, &engine));
        REQUIRE(gpu_layers(plan) == !on.gpus.empty());
        for (Sequence& sequence : std::span(sequences, settings.sequences))
            REQUIRE_OK(sequence_open(engine.pages, &sequence));
    }

    // Every buffer of the last pass.
    std::span<uint32_t> arena() const {
        return {reinterpret_cast<uint32_t*>(engine.runtime.workspace.get()),
                size_t(engine.runtime.last_pass->plan.result_bytes / 4)};
    }

    void feed(std::span<const int64_t> rows, bool speculative = false, Outputs outputs = Outputs::last) {
        const Tokens tokens = random_tokens(++passes, size_t(std::ranges::max(rows)));
        std::vector<Feed> feeds;
        for (size_t i = 0; i < rows.size(); i++)
            feeds.push_back({&sequences[i], std::span(tokens).last(rows[i]), outputs, speculative});
        Tensor none;
        REQUIRE_OK(engine_step(engine, feeds, &none));
    }

    // The whole arena starts out as guards, and ends up on the host.
    void feed_guarded(std::span<const int64_t> rows, bool speculative = false) {
        Runtime& r = engine.runtime;
        const int64_t bytes =
            r.gpus.empty() ? engine.plan.workspace_bytes
                           : std::min(engine.plan.workspace_bytes, engine.plan.gpus[0].workspace_bytes);
        std::fill_n(reinterpret_cast<uint32_t*>(r.workspace.get()), bytes / 4, kGuard);
        for (const GpuRuntime& gpu : r.gpus)
            gpu.device->table->layers->send(gpu.device->self(),
                                            {r.workspace.get(), gpu.elastic.pieces[0].data(), bytes});
        feed(rows, speculative);
        REQUIRE_OK(fetch_results(r, {bytes_of(arena().data(), std::ssize(arena()))}));
        record_pass(model.network, r.last_pass->shape, engine.plan.settings.exact);
        for (std::vector<Tensor>* tensors : {&script.results, &script.choices})
            for (Tensor& t : *tensors) t = result_on_host(r, t);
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
