// Synthetic checkpoints, and an engine around one.
#pragma once

#include "engine/scheduler.h"
#include "models/synthetic.h"
#include "numeric.h"

namespace spillway {

using Tokens = std::vector<int32_t>;
using Logits = std::vector<Doubles>;

inline std::string fixture(const std::string& name) { return "tests/fixtures/" + name; }

inline Logits npy_rows(const std::string& path, size_t rows) {
    const std::string file = contents(path);
    const size_t start = 10 + uint8_t(file[8]), cols = (file.size() - start) / sizeof(float) / rows;
    std::vector<float> values(rows * cols);
    memcpy(values.data(), file.data() + start, values.size() * sizeof(float));
    Logits logits;
    while (logits.size() < rows)
        logits.emplace_back(values.data() + logits.size() * cols, values.data() + (logits.size() + 1) * cols);
    return logits;
}

struct Synthetic : TempFolder {
    int64_t vocab = 0;

    explicit Synthetic(const std::string& shape, SyntheticSettings settings = {.seed = 1}) {
        Lab lab(2);
        ModelConfig config;
        REQUIRE_OK(shape_open(shape, &config));
        REQUIRE_OK(write_synthetic_model(lab.pool, config, settings, path, {}, &vocab));
    }
};

inline Tokens random_tokens(uint64_t seed, size_t count) {
    Tokens tokens(count);
    for (size_t i = 0; i < count; i++) tokens[i] = int32_t(random_bits(seed, i) % 256);
    return tokens;
}

// Each GPU that works here ahead of the CPU, then the CPU alone with each instruction set.
inline std::vector<MachineSettings> every_machine() {
    std::vector<MachineSettings> machines;
    Lab lab(1);
    for (const Device& device : lab.devices()) {
        if (device.backend == Backend::cpu)
            machines.push_back({.cpu_kernels = device.description});
        else
            machines.push_back({.gpus = {{device.backend, true}}});
    }
    return machines;
}

inline Status open_model(const std::string& path, Model* model, const StateLayout& state = {},
                         const WeightFormats& formats = {}) {
    ModelConfig config;
    TRY(config_open(path, &config));
    return model_open(config, path, state, model, formats);
}

struct Runner {
    Model model;
    Machine machine;
    Engine engine;

    explicit Runner(const std::string& folder, PlanSettings settings = {}, const MachineSettings& on = {},
                    const Monitor& monitor = {}, const std::string& cache_folder = "") {
        settings.all_logits = true;
        StateLayout state = state_for(settings);
        if (!settings.drafts) state.speculative_rows = 5;
        REQUIRE_OK(open_model(folder, &model, state, settings.formats));
        REQUIRE_OK(machine_open(on, monitor, &machine));
        REQUIRE_OK(open_recoded(model.recoding, cache_folder, machine.pool, monitor, model.checkpoint));
        Plan plan;
        REQUIRE_OK(make_plan(model, machine, settings, &plan));
        REQUIRE_OK(engine_open(machine, model, plan, monitor, &engine));
    }

    void close() {
        std::destroy_at(&engine);
        std::construct_at(&engine);
    }

    void reopen(const Plan& plan) {
        close();
        REQUIRE_OK(engine_open(machine, model, plan, {}, &engine));
    }

    Logits step(std::span<const Feed> feeds) {
        Tensor logits;
        REQUIRE_OK(engine_step(engine, feeds, &logits, {0, std::ssize(feeds[0].tokens)}));
        Logits rows;
        while (std::ssize(rows) < logits.rows) rows.push_back(doubles(logits, std::ssize(rows)));
        return rows;
    }

    Logits feed(Sequence& sequence, std::span<const int32_t> tokens, size_t step_rows,
                bool speculative = false) {
        Logits all;
        for (size_t done = 0; done < tokens.size(); done += step_rows) {
            const Feed one = {&sequence, tokens.subspan(done, std::min(step_rows, tokens.size() - done)),
                              Outputs::all, speculative};
            for (Doubles& row : step({&one, 1})) all.push_back(std::move(row));
        }
        return all;
    }

    Logits logits(std::span<const int32_t> tokens, size_t step_rows) {
        Sequence sequence;
        REQUIRE_OK(sequence_open(engine.pages, &sequence));
        return feed(sequence, tokens, step_rows);
    }
};

// The relative error of each position, over the columns that `want` has, in ascending order. A NaN,
// which could not be sorted, counts as infinite.
inline Doubles errors(const Logits& got, const Logits& want) {
    Doubles all;
    for (size_t i = 0; i < got.size(); i++)
        all.push_back(error(std::vector<float>(got[i].begin(), got[i].end()).data(), want.at(i)));
    std::ranges::replace_if(
        all, [](double x) { return std::isnan(x); }, INFINITY);
    std::ranges::sort(all);
    return all;
}

}  // namespace spillway
