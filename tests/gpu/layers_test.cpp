// Whole models with a GPU as the device of all their layers, or of some.
#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include <filesystem>
#include <set>

#include "bench/prompt_work.h"
#include "engine/op_trial.h"
#include "engine/skipping.h"
#include "engine/spilling.h"
#include "gpu/script.h"

namespace spillway {

constexpr const char* kFamilyFixtures[] = {"kimi_k3",   "glm5",  "deepseek_v4", "qwen3_moe",
                                           "glm5_next", "hy_v4", "qwen4_exp"};

TEST_CASE("a model gives the CPU's logits with all, half or none of its layers on a GPU") {
    for (const MachineSettings& machine : layer_machines()) {
        for (const std::string name : kFamilyFixtures) {
            const Synthetic model(fixture(name));
            PlanSettings settings = {.exact = true, .context = 64};
            Runner cpu(model.path, settings);
            const Logits want = prompt_and_answer(cpu, 18);
            for (const int64_t layers :
                 {cpu.model.network.layers, cpu.model.network.layers / 2, int64_t(0)}) {
                INFO(name, " with ", layers, " layers there");
                settings.max_gpu_layers = layers;
                Runner runner(model.path, settings, machine);
                CHECK(gpu_layers(runner.engine.plan) == layers);
                CHECK(errors(prompt_and_answer(runner, 18), want).back() < 2e-4);
                CHECK(runner.engine.runtime.experts.counts.fallbacks == 0);
            }
        }
    }
}

TEST_CASE("a prompt skips upper layers on a GPU, with all experts there or with few") {
    const Synthetic model(fixture("deepseek_v41"));
    for (const MachineSettings& machine : layer_machines()) {
        for (const int64_t experts : {INT64_MAX, int64_t(4)}) {
            Runner runner(model.path, {.exact = true, .context = kPageRows, .max_gpu_experts = experts},
                          machine);
            CHECK(gpu_layers(runner.engine.plan) == runner.model.network.layers);
            check_skipping(runner, model, 60);
        }
    }
}

// Pads each shard's header, so that one of its experts starts at a multiple of 16 bytes.
static void align_shards(const std::string& folder) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
        if (entry.path().extension() != ".safetensors") continue;
        std::string file;
        uint64_t header_bytes = 0, offset = 0;
        REQUIRE_OK(read_file(entry.path(), &file));
        memcpy(&header_bytes, file.data(), sizeof header_bytes);
        const Json header = Json::parse(file.substr(sizeof header_bytes, header_bytes));
        for (const auto& tensor : header.items())
            if (tensor.key().ends_with(".0.w1.weight") || tensor.key().ends_with(".0.gate_proj.weight"))
                offset = tensor.value()["data_offsets"][0];
        const uint64_t padding = -(sizeof header_bytes + header_bytes + offset) % 16;
        file.insert(sizeof header_bytes + header_bytes, padding, ' ');
        header_bytes += padding;
        memcpy(file.data(), &header_bytes, sizeof header_bytes);
        REQUIRE_OK(write_file(entry.path(), file));
    }
}

static bool lists_experts(const Engine& engine) {
    return std::ranges::any_of(engine.plan.profile.groups, [&](const ExpertGroup& group) {
        const int64_t bytes = round_up(std::ssize(group.experts) * kListedExpertBytes, kSlotAlignBytes);
        return engine.runtime.gpus[0].uploads.contains({group.experts.data(), bytes});
    });
}

// Small tensors leave many of the others unaligned, so both kinds of weights are used.
TEST_CASE("a GPU that shares the RAM reads the weights in place, and gives the same bits") {
    for (const MachineSettings& machine : layer_machines()) {
        for (const std::string name : {"glm5", "deepseek_v4"}) {
            const Synthetic model(fixture(name), {.layers = 2, .seed = 1});
            align_shards(model.path);
            Runner runner(model.path, {.context = 64}, machine);
            Device& gpu = runner.machine.devices[0];
            INFO(name, " on ", gpu.description);
            const auto uploaded_bytes = [&](bool shares_ram) {
                gpu.shares_ram = shares_ram;
                runner.reopen(Plan(runner.engine.plan));
                int64_t bytes = 0;
                for (const auto& [key, copy] : runner.engine.runtime.gpus[0].uploads) bytes += key.second;
                return bytes;
            };
            const int64_t all_bytes = uploaded_bytes(false);
            const Logits want = prompt_and_answer(runner, 18);
            const bool maps_files = gpu.backend == Backend::cuda || gpu.description.starts_with("llvmpipe");
            CHECK(uploaded_bytes(true) <= (maps_files ? all_bytes * 3 / 4 : all_bytes));
            CHECK((lists_experts(runner.engine) || !maps_files));
            CHECK((prompt_and_answer(runner, 18) == want));
        }
    }
}

TEST_CASE("each kind of kernel that a prompt needs can be timed on a GPU") {
    constexpr int64_t kRows = kShortSpanRows + 4;
    for (const MachineSettings& settings : layer_machines()) {
        std::set<Kernel> timed;
        for (const std::string name : {"kimi_k3", "glm5"}) {
            const Synthetic model(fixture(name));
            Runner runner(model.path, {.context = 64});
            Machine machine;
            REQUIRE_OK(machine_open(settings, {}, &machine));
            for (const OpWork& work : list_prompt_work(runner.engine.model->network, false, kRows).ops) {
                if (!work.key || timed.contains(work.key->kernel)) continue;
                timed.insert(work.key->kernel);
                double seconds = 0;
                REQUIRE_OK(time_op(machine, machine.devices[0], work.op, kRows, kPageRows, 0, &seconds));
                CHECK(seconds > 0);
            }
        }
        CHECK(timed.size() == 5);
    }
}

TEST_CASE("timing a GPU's reads of a file writes nothing to it, even if it holds only zeros") {
    constexpr int64_t kBytes = 256 << 20;  // the least that is timed
    for (const MachineSettings& settings : layer_machines()) {
        Machine machine;
        REQUIRE_OK(machine_open(settings, {}, &machine));
        const Device& gpu = machine.devices[0];
        if (!gpu.description.starts_with("llvmpipe")) continue;  // on the emulator it would take minutes
        const TempFolder folder;
        File file;
        Mapping mapping;
        REQUIRE_OK(file_open(folder.path + "/zeros", O_RDWR | O_CREAT, &file));
        REQUIRE(ftruncate(file.fd, kBytes) == 0);
        REQUIRE_OK(map_file(file, kBytes, &mapping));
        const Bytes run = {mapping.get(), size_t(kBytes)};
        std::vector<const uint8_t*> addresses;
        const Status mapped = gpu.table->layers->map_files(gpu.self(), {&run, 1}, &addresses);
        CHECK((mapped.ok() || mapped.message == "the GPU reads its own memory faster"));
        REQUIRE_OK(gpu.table->layers->map_files(gpu.self(), {}, &addresses));
    }
}

TEST_CASE("state on a GPU is rolled back, forked and copied out and in without a trace") {
    for (const MachineSettings& machine : layer_machines()) {
        for (const std::string name : kFamilyFixtures) {
            INFO(name);
            const Synthetic model(fixture(name), {.layers = 3, .seed = 1});
            Runner runner(model.path, {.context = 64, .sequences = 3, .max_gpu_layers = 2}, machine);
            const Tokens tokens = random_tokens(1, 6), draft = {tokens[2], tokens[3], 7, 8};
            const Logits want = runner.logits(tokens, 1);
            Sequence trunk, fork, restored;
            for (Sequence* sequence : {&trunk, &fork, &restored})
                REQUIRE_OK(sequence_open(runner.engine.pages, sequence));
            runner.feed(trunk, std::span(tokens).first(2), 2);
            runner.feed(trunk, draft, 4, true);
            REQUIRE(sequence_rewind(trunk, 4));
            runner.feed(trunk, std::span(tokens).subspan(4, 1), 1);
            sequence_copy(fork, trunk);

            const PagePool& pool = runner.engine.pages;
            std::vector<uint8_t> page(pool.layout.page_bytes), fixed(pool.layout.fixed_bytes + 1);
            REQUIRE_OK(copy_page(pool, page.data(), trunk.pages[0]));
            REQUIRE_OK(copy_fixed_block(pool, fixed.data(), trunk.fixed));
            Span unused;
            REQUIRE_OK(sequence_extend(restored, trunk.tokens, false, &unused));
            REQUIRE_OK(copy_page(pool, restored.pages[0], page.data()));
            REQUIRE_OK(copy_fixed_block(pool, restored.fixed, fixed.data()));

            const Feed feeds[] = {
                {&fork, std::span(tokens).last(1)}, {&trunk, draft}, {&restored, std::span(tokens).last(1)}};
            const Logits got = runner.step(feeds);
            CHECK((got[0] == want[5] && got[2] == want[5]));
        }
    }
}

TEST_CASE("a router that is not finite on a GPU fails the step, and the next one runs") {
    for (const MachineSettings& machine : layer_machines()) {
        std::vector<Expert> experts;
        const auto write = [&](Script& t) {
            experts = {t.lab.expert(Format::bf16, 64, 64), t.lab.expert(Format::bf16, 64, 64)};
            const Weight router = t.lab.weight(Format::f32, 2, 64);
            const Vector table = t.lab.vector(Script::kVocab * 64);
            const_cast<float&>(table[0]) = NAN;
            t.record = [&, router, table](Step& s) {
                const Tensor x =
                    embed(s, {Format::f32, bytes_of(table.data(), 0).data(), nullptr, Script::kVocab, 64});
                const Choice choice = route(s, x, router, {}, {Scoring::sigmoid, 1, true, 1});
                combine_experts(s, dispatch_experts(s, x, experts, {}, choice));
            };
        };
        ScriptRunner runner(write, machine, {.context = 64});
        for (const Tokens& tokens : {Tokens{0}, Tokens{0, 2}}) {
            const Feed feed = {&runner.sequences[0], tokens};
            Tensor none;
            CHECK_FAILS(engine_step(runner.engine, {&feed, 1}, &none), "router scores of layer 0");
        }
        runner.feed(std::array<int64_t, 1>{2});
    }
}

TEST_CASE("a plan gives a GPU the layers that fit, and stays under --vram") {
    for (MachineSettings on : layer_machines()) {
        ModelConfig config;
        Model model;
        REQUIRE_OK(shape_open("deepseek-v4-flash", &config));
        REQUIRE_OK(model_open(config, "", {}, &model));
        int64_t fewer_layers = -1;
        for (const int64_t mebibytes : {64, 3584}) {
            on.vram_bytes = {mebibytes << 20};
            Machine machine;
            REQUIRE_OK(machine_open(on, {}, &machine));
            Plan plan;
            REQUIRE_OK(make_plan(model, machine, {.ram_bytes = int64_t(256) << 30}, &plan));
            CHECK(plan_total(plan).vram <= on.vram_bytes[0]);
            CHECK(gpu_layers(plan) > fewer_layers);
            fewer_layers = gpu_layers(plan);
            const bool has_that_much =
                !machine.devices[0].description.starts_with("llvmpipe");  // it has 2 GiB
            if (has_that_much) CHECK(plan.settings.step_rows >= 256);
        }
        CHECK((fewer_layers > 0 && fewer_layers < model.network.layers));
    }
}

}  // namespace spillway
