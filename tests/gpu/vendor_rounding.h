// How the vendors' own code multiplies FP8 and MXFP4 weights: with inputs rounded to e4m3, under a scale for
// each 128 columns. This is DeepSeek V4's form, whose scales are powers of two.
#pragma once

#include "runner.h"

namespace spillway {

inline void round_as_vendor(const Tensor& x) {
    for (int64_t row = 0; row < x.rows; row++) {
        for (int64_t first = 0; first < x.cols; first += kBlockSide) {
            const std::span block(row_of(x, row) + first, std::min<int64_t>(kBlockSide, x.cols - first));
            float largest = 1e-30f;
            for (const float value : block) largest = std::max(largest, std::abs(value));
            const int scale_bits = int(std::ceil(std::log2(largest / 448)));
            for (float& value : block) {
                const int step_bits = std::max(std::ilogb(value), scale_bits - 6) - 3;
                value = std::ldexp(std::nearbyint(std::ldexp(value, -step_bits)), step_bits);
            }
        }
    }
}

// A CPU that does so, and is otherwise exact. Its tables of functions have no room for a context.
struct VendorCpu {
    static inline const DeviceTable* exact = nullptr;

    static void multiply(void* cpu, const Tensor& y, const Tensor& x, const Weight& w) {
        std::vector<float> values(x.rows * x.cols);
        const Tensor inputs = {values.data(), x.rows, x.cols, x.cols};
        for (int64_t row = 0; row < x.rows; row++) std::copy_n(row_of(x, row), x.cols, row_of(inputs, row));
        if (w.format == Format::fp8 || w.format == Format::mxfp4) round_as_vendor(inputs);
        REQUIRE_OK(exact->matmul(cpu, y, inputs, w, true));
    }

    static void run(void* cpu, std::span<const Op> ops, const Batch& batch) {
        for (const Op& op : ops) {
            const auto* matmul = std::get_if<MatmulOp>(&op);
            for (int i = 0; matmul && i < matmul->matrices; i++)
                multiply(cpu, matmul->y[i], matmul->x, matmul->w[i]);
            if (!matmul) exact->run(cpu, {&op, 1}, batch);
        }
    }

    static Status submit(void* cpu, const ExpertJob& job) {
        Lab lab(1);
        for (int64_t done = 0; const ExpertTask& task : job.tasks) {
            const Expert& e = *task.expert;
            const Tensor x = lab.poisoned(task.count, job.x.cols),
                         hidden = lab.poisoned(task.count, e.gate.rows),
                         up = lab.poisoned(task.count, e.up.rows);
            for (int64_t i = 0; i < task.count; i++)
                std::copy_n(row_of(job.x, job.pairs[task.first + i] / job.top_k), x.cols, row_of(x, i));
            multiply(cpu, hidden, x, e.gate);
            multiply(cpu, up, x, e.up);
            for (int64_t i = 0; i < task.count; i++)
                for (int64_t col = 0; col < up.cols; col++)
                    row_of(hidden, i)[col] = float(
                        reference_activation(row_of(hidden, i)[col], row_of(up, i)[col], job.activation));
            multiply(cpu, {row_of(job.outputs, done), task.count, x.cols, job.outputs.stride}, hidden,
                     e.down);
            done += task.count;
        }
        return {};
    }
};

inline Logits logits_as_vendor(const std::string& folder, std::span<const int32_t> tokens) {
    DeviceTable table;
    Runner runner(folder, {.exact = true});
    Device& cpu = runner.machine.devices.back();
    VendorCpu::exact = cpu.table;
    table = *cpu.table;
    table.run = VendorCpu::run;
    table.submit = VendorCpu::submit;
    cpu.table = &table;
    return runner.logits(tokens, tokens.size());
}

}  // namespace spillway
