// GPUs that hold layers whose experts lie in VRAM, in RAM and on the drive.
#include "engine/spilling.h"

#include "format/quants.h"
#include "gpu/script.h"

namespace spillway {

static OpenRunner on(const MachineSettings& machine) {
    return [machine](const std::string& folder, const PlanSettings& settings) {
        auto runner = std::make_unique<Runner>(folder, settings, machine);
        REQUIRE(gpu_layers(runner->engine.plan) == runner->model.network.layers);
        return runner;
    };
}

static MachineSettings named_twice(MachineSettings machine) {
    machine.cards = {0, 0};
    machine.vram_bytes = {1 << 30};
    return machine;
}

TEST_CASE("a GPU's cache of experts changes no bit") {
    for (const MachineSettings& machine : layer_machines()) {
        check_caches_change_no_bit(on(machine), "deepseek_v4", false);
        check_caches_change_no_bit(on(named_twice(machine)), "qwen3_moe", true);
    }
}

// The same rows go to the CPU and to the GPU, in a short step and in a long one.
static void check_same_bits(const MachineSettings& machine, Format format, int64_t width, int64_t hidden,
                            bool exact, std::optional<Format> up_format = {}) {
    std::vector<Expert> experts;
    const auto write = [&](Script& t) {
        while (experts.size() < 3) {
            experts.push_back(t.lab.expert(format, width, hidden));
            if (up_format) experts.back().up = t.lab.weight(*up_format, hidden, width);
        }
        const Weight router = t.lab.weight(Format::f32, 3, width);
        t.record = [&, router](Step& s) {
            const Tensor x = t.input(s, width, 3);
            const Choice choice = route(s, x, router, {}, {Scoring::softmax, 2, true, 1});
            t.expect(combine_experts(s, dispatch_experts(s, x, experts, {4, 25, 5}, choice)));
        };
    };
    ScriptRunner runner(write, machine,
                        {.exact = exact, .context = 128, .step_rows = 20, .max_gpu_experts = 3});
    ExpertService& service = runner.engine.runtime.experts;
    if (!service.groups[0].has_same_bits) {
        CHECK(machine.cpu_kernels == "portable");  // which may lack a fused multiply-add
        return;
    }
    const auto outputs = [&](int64_t rows, Backend backend) {
        const int64_t pairs = service.counts.pairs[int(backend)];
        runner.passes = 0;
        runner.feed_guarded({&rows, 1});
        CHECK(service.counts.pairs[int(backend)] - pairs == 2 * rows);
        Logits all;
        while (std::ssize(all) < rows) all.push_back(doubles(runner.script.results[0], std::ssize(all)));
        return all;
    };
    const Logits want = outputs(16, Backend::cpu);
    REQUIRE_OK(service_warm(service));
    CHECK((outputs(16, machine.gpus[0].backend) == want));
    Logits of_long_step = outputs(18, machine.gpus[0].backend);
    CHECK(std::isfinite(want[0][0]));
    service_forget(service);
    service.gpus[0].bus_rate = 1;  // so that none crosses
    CHECK((outputs(18, Backend::cpu) == of_long_step));
}

TEST_CASE("an expert with few rows has the CPU's bits on a GPU, in every format and instruction set") {
    for (MachineSettings machine : layer_machines()) {
        for (const std::string& kernels : cpu_kernel_names()) {
            machine.cpu_kernels = kernels;
            for (const Format format : kAllFormats) {
                for (const bool exact : {false, true}) {
                    INFO(kernels, ", format ", int(format), ", exact ", exact);
                    check_same_bits(machine, format, 160, 64, exact);
                }
            }
        }
    }
}

// backend/matmul_test.cpp shows that a quant has the same bits in every instruction set.
TEST_CASE("an expert with few rows has the CPU's bits on a GPU, in quants of every kind of scale") {
    for (MachineSettings machine : layer_machines()) {
        machine.cpu_kernels = cpu_kernel_names()[0];
        check_same_bits(machine, Format::q4_k, 768, 256, false);
        check_same_bits(machine, Format::q2_k, 256, 256, false, Format::iq3_s);
        check_same_bits(machine, Format::q8_0, 1056, 64, false);
        for (const bool exact : {false, true}) check_same_bits(machine, Format::nvfp4, 544, 32, exact);
    }
}

TEST_CASE("an expert has the CPU's bits on a GPU at real widths too" * doctest::test_suite("wide")) {
    for (MachineSettings machine : layer_machines()) {
        for (const std::string& kernels : cpu_kernel_names()) {
            machine.cpu_kernels = kernels;
            for (const Format format :
                 {Format::mxfp4, Format::fp8, Format::bf16, Format::q8, Format::q4, Format::mxfp8}) {
                INFO(kernels, ", format ", int(format));
                check_same_bits(machine, format, 7168, 2080, false);
            }
        }
    }
}

TEST_CASE("an expert has the CPU's bits on a GPU in every quant" * doctest::test_suite("wide")) {
    for (MachineSettings machine : layer_machines()) {
        machine.cpu_kernels = cpu_kernel_names()[0];
        for (const GgmlType& type : kQuantTypes) {
            INFO(std::string(type.name));
            for (const bool exact : {false, true}) check_same_bits(machine, type.format, 2304, 768, exact);
        }
    }
}

TEST_CASE("on GPUs, the chunks of a prompt share each expert's upload") {
    for (const MachineSettings& machine : layer_machines())
        check_chunks_share_uploads(on(machine), "qwen3_moe");
}

TEST_CASE("on GPUs, streams in two groups get the bits that they would get alone") {
    for (const MachineSettings& machine : layer_machines())
        check_groups_change_no_bit(on(named_twice(machine)), "deepseek_v4");
}

TEST_CASE("a GPU's kernels read the state that has overflowed into RAM") {
    for (const MachineSettings& machine : layer_machines()) check_state_overflows(on(machine), "qwen3_moe");
}

}  // namespace spillway
