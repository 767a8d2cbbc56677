// A GPU's sampler against the CPU's.
#include "device/sample_scratch.h"
#include "engine/asking.h"
#include "gpu/script.h"

namespace spillway {

struct SampledRows {  // every kind of logits under a seeded choice of settings
    int64_t vocab;
    std::vector<float> logits;
    std::vector<uint32_t> allowed, nothing;
    std::vector<Adjustment> adjustments;
    std::vector<int32_t> draft_masses, masses;
    std::vector<SampleRow> rows;

    SampledRows(int64_t n, int64_t count)
        : vocab(n), logits(count * n), nothing(ceil_div(n, 32)), masses(count * n) {
        for (int64_t id = 0; id < n; id++) {
            if (id % 32 == 0) allowed.push_back(uint32_t(random_bits(1, id)) | 1);
            if (id % 7 == 1) adjustments.push_back({int32_t(id), 1.3f, float(id % 5 - 2)});
            draft_masses.push_back(int32_t(random_bits(2, id) >> 34));
        }
        for (int64_t r = 0; r < count; r++) add_row(r);
    }

    void add_row(int64_t r) {
        const std::span<float> x(&logits[r * vocab], vocab);
        for (int64_t id = 0; id < vocab; id++) {
            const double u = random_unit(100 + r, id);
            const double kinds[] = {20 * u, 0, 1e-4 * u, std::round(6 * u),
                                    6 * u + (id % 3001 == 2 ? 25 : 0)};
            x[id] = float(kinds[r % 5]) - 3;
        }
        uint64_t counter = 0;
        const auto pick = [&]<class T>(std::initializer_list<T> values) {
            return values.begin()[random_bits(vocab + r, counter++) % values.size()];
        };
        if (r % 13 == 12) x.back() = pick({NAN, INFINITY, -INFINITY});
        rows.push_back({x, std::span(adjustments).first(pick({size_t(0), adjustments.size()})),
                        r == 7            ? nothing.data()
                        : pick({0, 0, 1}) ? allowed.data()
                                          : nullptr,
                        pick({0.0f, 0.3f, 1.44f, 1.44f, 4.0f, 1e30f}),
                        pick({int64_t(0), int64_t(0), int64_t(1), int64_t(40), vocab * 3 / 4, vocab}),
                        pick({1.0, 0.95, 0.95, 0.5, 0.0}), pick({0.0f, 0.0f, 0.05f}), random_bits(3, r),
                        r % 13 != 12 && r != 7 && r % 3 ? &masses[r * vocab] : nullptr,
                        pick({0, 0, 1}) ? draft_masses.data() : nullptr, 2, random_unit(4, r)});
    }

    auto outcome(const Device& device) {
        std::ranges::fill(masses, -1);
        Tokens tokens(rows.size());
        REQUIRE_OK(device.table->sample(device.self(), rows, tokens.data()));
        return std::pair(tokens, masses);
    }
};

// The first half of the rows lie on the GPU, and the host's copy of them is spoilt.
static void compare_samplers(int64_t vocab, int64_t count) {
    for (const MachineSettings& settings : layer_machines()) {
        Machine machine;
        REQUIRE_OK(machine_open(settings, {}, &machine));
        const Device& gpu = machine.devices.front();
        if (gpu.backend == Backend::vulkan) continue;  // it leaves this to the CPU
        SampledRows sampled(vocab, count);
        const auto expected = sampled.outcome(machine.devices.back());
        CHECK(expected.first[7] == kNothingAllowed);
        CHECK(expected.first[12] == kNotFinite);

        const Bytes resident = bytes_of(sampled.logits.data(), count / 2 * vocab);
        const int64_t table_bytes = batch_table_bytes(0, 1, 0, 0);
        Bytes memory;
        REQUIRE_OK(gpu.table->reserve(gpu.self(), {.sample_bytes = sample_scratch_bytes(8, vocab)}));
        REQUIRE_OK(gpu.table->allocate(gpu.self(), table_bytes + std::ssize(resident), &memory));
        const Transfer results = {resident.data(), &memory[table_bytes], std::ssize(resident)};
        gpu.table->layers->begin(gpu.self(), {}, {memory.first(table_bytes), {}, results});
        gpu.table->layers->send(gpu.self(), results);
        std::ranges::fill(resident, 0xff);
        const auto actual = sampled.outcome(gpu);
        INFO(vocab);
        for (int64_t r = 0; r < count; r++) CHECK(actual.first[r] == expected.first[r]);
        CHECK((actual.second == expected.second));
    }
}

TEST_CASE("a GPU samples the CPU's tokens and masses under every setting") {
    compare_samplers(3, 20);
    compare_samplers(1031, 60);
    compare_samplers(9217, 30);
}

TEST_CASE("a GPU samples the CPU's tokens and masses at real vocabularies" * doctest::test_suite("wide")) {
    compare_samplers(32000, 70);
    compare_samplers(129280, 40);
}

TEST_CASE("only the logits that the host reads leave a GPU") {
    for (const MachineSettings& machine : layer_machines()) {
        if (machine.gpus[0].backend == Backend::vulkan) continue;  // the CPU samples for it
        const Synthetic model(fixture("glm5"), {.layers = 1, .seed = 1});
        Runner runner(model.path, {.exact = true, .context = 64, .sequences = 3}, machine);
        Engine& engine = runner.engine;
        const Tokens token = {1};
        {
            Sequence sequences[3];
            for (Sequence& sequence : sequences) REQUIRE_OK(sequence_open(engine.pages, &sequence));
            const Feed feeds[] = {{.sequence = &sequences[0], .tokens = token, .only_sampled = true},
                                  {.sequence = &sequences[1], .tokens = token},
                                  {.sequence = &sequences[2], .tokens = token, .only_sampled = true}};
            std::fill_n(engine.runtime.workspace.get(), engine.plan.workspace_bytes, 0xff);
            Tensor logits;
            REQUIRE_OK(engine_step(engine, feeds, &logits));
            for (int row = 0; row < 3; row++) CHECK(std::isnan(*row_of(logits, row)) == (row != 1));
            CHECK(&engine_sampler(engine) == runner.machine.devices.data());
        }
        std::fill_n(engine.runtime.workspace.get(), engine.plan.workspace_bytes, 0xff);
        Asked reader(token, 2);
        reader.logprobs = true;
        reader.alternatives = 1;
        reader.on_token = [](void*, const Token& chosen, bool*) {
            CHECK(chosen.id == chosen.alternatives[0].id);
            CHECK(chosen.logprob < 0);
            return Status{};
        };
        answer_alone(engine, reader);
    }
}

}  // namespace spillway
