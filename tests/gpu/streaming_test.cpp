// A GPU that holds layers whose experts lie in VRAM, in RAM and on the drive.
#include <optional>

#include "engine/streamed.h"
#include "gpu/script.h"

namespace spillway {

// Three layers on a GPU that has room for a quarter of their experts.
struct Spilling {
    Synthetic model;
    Tokens tokens = random_tokens(1, 43);
    PlanSettings settings = {.exact = true, .context = 64, .step_rows = 20};
    Logits want;
    std::optional<Runner> runner;
    size_t loans = 0;  // after the prompt

    Spilling(const std::string& name, MachineSettings machine)
        : model(fixture(name), {.layers = 3, .experts = 16}) {
        want = run(runner.emplace(model.path, settings));
        const DryRun dry_run = runner->engine.step.dry_run;
        machine.vram_bytes = 1 << 30;
        machine.vram_bytes -= Runner(model.path, settings, machine).engine.plan.slot_bytes +
                              dry_run.embedding_slot_bytes + dry_run.routed_slot_bytes * 5 / 7;
        const Plan& plan = runner.emplace(model.path, settings, machine).engine.plan;
        REQUIRE((gpu_layers(runner->model, plan) == 3 && !plan.placement.experts));
    }

    Logits run(Runner& r) {
        Sequence sequence;
        REQUIRE_OK(sequence_open(r.engine.pages, &sequence));
        Logits all = r.feed(sequence, std::span(tokens).first(40), 20);
        loans = r.engine.chain.tiers[0].loans.size();
        for (Doubles& row : r.feed(sequence, std::span(tokens).last(3), 1)) all.push_back(std::move(row));
        return all;
    }

    double worst_error() { return errors(run(*runner), want).back(); }
};

TEST_CASE("a model gives the CPU's logits when a GPU's experts come through both caches") {
    for (const MachineSettings& machine : layer_machines()) {
        for (const std::string name : {"deepseek_v4", "qwen3_moe"}) {
            INFO(name);
            Spilling s(name, machine);
            for (const int64_t upload_tokens : {0, 1}) {
                stream(*s.runner, 0.1);
                s.runner->engine.chain.upload_tokens = upload_tokens;
                CHECK(s.worst_error() < 2e-4);
                const ExpertCounts& counts = s.runner->engine.chain.counts;
                CHECK((counts.fallbacks == 0 && counts.uploaded_bytes > 0 && counts.traffic.drive > 0));
            }
        }
    }
}

TEST_CASE(
    "a GPU reads a prompt's experts ahead from the mapping or the slab, into slots that it gives back") {
    for (MachineSettings machine : layer_machines()) {
        machine.threads = 2;
        Spilling s("qwen3_moe", machine);
        for (const bool is_mapped : {true, false}) {
            INFO("mapped ", is_mapped);
            Engine& engine = s.runner->engine;
            if (is_mapped && !engine.step.gpu->table->share_files) continue;
            if (is_mapped) {
                REQUIRE_OK(engine_preload(engine));
            } else {
                stream(*s.runner, 1);
                ram_cache_warm(engine.streamer.experts);
                for (const RamSlot& slot : engine.streamer.experts.slots)
                    REQUIRE_OK(read_wait(engine.streamer.reader, slot.read));
            }
            const Tier& gpu = engine.chain.tiers[0];
            REQUIRE(!gpu.shared.empty());
            engine.chain.learns_costs = false;
            engine.chain.cpu_cost = {CostEstimate{1}, CostEstimate{1}};
            CHECK(s.worst_error() < 2e-4);
            CHECK((s.loans > 0 && gpu.loans.empty() && engine.chain.counts.fallbacks == 0));

            for (const Residency& layer : gpu.layers)
                CHECK(std::ssize(layer.empty) + std::ssize(layer.slot_of) -
                          std::ranges::count(layer.slot_of, nullptr) ==
                      layer.slots);
        }
    }
}

}  // namespace spillway
