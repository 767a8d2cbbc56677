// Draft heads whose device is a GPU.
#include "engine/poison.h"
#include "gpu/script.h"

namespace spillway {

TEST_CASE("a head on a GPU makes the CPU's drafts, for two requests at once") {
    for (const MachineSettings& machine : layer_machines()) {
        for (const std::string name : {"glm5", "deepseek_v4", "drafts/dspark.json", "qwen4_exp"}) {
            const Synthetic model(fixture(name), {.layers = 2, .seed = 1, .draft_head = true});
            // The answers, and how many drafts each had accepted.
            const auto outcome = [&](int64_t layers, const MachineSettings& on) {
                Runner runner(
                    model.path,
                    {.exact = true, .context = 64, .sequences = 2, .max_gpu_layers = layers, .drafts = 2},
                    on);
                CHECK(gpu_layers(runner.engine.plan) == layers);
                Scheduler scheduler;
                REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
                Asked greedy(random_tokens(1, 17), 7), sampled(random_tokens(2, 3), 7, {.temperature = 1});
                greedy.vocab = 3;
                sampled.vocab = 20;
                REQUIRE_OK(scheduler_submit(scheduler, greedy));
                REQUIRE_OK(generate(scheduler, sampled));
                REQUIRE_OK(greedy.status);
                return std::tuple(greedy.answer, sampled.answer, greedy.statistics.accepted,
                                  sampled.statistics.accepted);
            };
            INFO(name);
            CHECK((outcome(name == "deepseek_v4" ? 2 : 1, machine) == outcome(0, {})));
        }
    }
}

TEST_CASE("on a GPU too, numbers that are not finite fail only the request that has them") {
    for (const MachineSettings& machine : layer_machines())
        for (const char* name : {"llama", "deepseek_v4"}) check_poison_stays_put(name, machine);
}

}  // namespace spillway
