// A GPU as the home of layers whose experts lie in VRAM, in RAM and on the drive.
#include "engine/streamed.h"
#include "gpu/script.h"

namespace spillway {

TEST_CASE("a model gives the CPU's logits when a GPU's experts come through both caches") {
    for (MachineSettings machine : home_machines()) {
        for (const std::string name : {"deepseek_v4", "qwen3_moe"}) {
            const Synthetic model(fixture(name), {.layers = 3, .experts = 16});
            const Tokens tokens = random_tokens(1, 23);
            PlanSettings settings = {.exact = true, .context = 64, .step_rows = 20};
            const auto run = [&](Runner& runner) {
                Sequence sequence;
                REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
                Logits all = runner.feed(sequence, std::span(tokens).first(20), 20);
                for (Doubles& row : runner.feed(sequence, std::span(tokens).last(3), 1))
                    all.push_back(std::move(row));
                return all;
            };
            Runner cpu(model.path, settings);
            const Logits want = run(cpu);

            machine.vram_bytes = 1 << 30;
            const Survey& survey = cpu.engine.step.survey;
            machine.vram_bytes -= Runner(model.path, settings, machine).engine.plan.slot_bytes +
                                  survey.embedding_slot_bytes + survey.routed_slot_bytes * 3 / 4;
            Runner runner(model.path, settings, machine);
            INFO(name);
            REQUIRE(
                (gpu_layers(runner.model, runner.engine.plan) == 3 && !runner.engine.plan.placement.experts));
            for (const int64_t upload_tokens : {0, 1}) {
                stream(runner, 0.1);
                runner.engine.chain.upload_tokens = upload_tokens;
                CHECK(errors(run(runner), want).back() < 2e-4);
                const ExpertCounts& counts = runner.engine.chain.counts;
                CHECK((counts.fallbacks == 0 && counts.uploaded_bytes > 0 && counts.traffic.drive > 0));
            }
        }
    }
}

}  // namespace spillway
