// Matrix products, split over the threads by rows of the weights.
#include "backend/cpu/cpu.h"

namespace spillway {

constexpr int64_t kUnitRows = 16;  // threads then never share a cache line of y

void run_products(const Cpu& cpu, const MatmulKernel& kernel, std::span<const Product> products) {
    int64_t units = 0;
    for (const Product& p : products) units += ceil_div(p.w.rows, kUnitRows);
    parallel_ranges(cpu.pool, units, [&](int64_t begin, int64_t end) {
        for (const Product& whole : products) {
            const int64_t first = std::max<int64_t>(begin, 0) * kUnitRows;
            const int64_t last = std::min(whole.w.rows, end * kUnitRows);
            if (first < last) {
                Product part = whole;
                part.y += first;
                part.w = weight_rows(whole.w, first, last - first);
                kernel.multiply(part);
            }
            begin -= ceil_div(whole.w.rows, kUnitRows);
            end -= ceil_div(whole.w.rows, kUnitRows);
            if (end <= 0) break;
        }
    });
}

void run(const Cpu& cpu, const Batch&, const MatmulOp& op) {
    const MatmulKernel& kernel = matmul_kernel(cpu, op.w[0].format, op.exact);
    const int64_t input_bytes = kernel.input_bytes(op.x.cols), wave_rows = kScratchBytes / input_bytes;
    uint8_t* inputs = cpu.scratch.get();
    for (int64_t first = 0; first < op.x.rows; first += wave_rows) {
        const int64_t rows = std::min(wave_rows, op.x.rows - first);
        parallel_rows(cpu.pool, rows, op.x.cols, [&](int64_t row) {
            kernel.prepare(inputs + row * input_bytes, row_of(op.x, first + row), op.x.cols);
        });
        Product products[MatmulOp::kMaxMatrices];
        for (int i = 0; i < op.matrices; i++)
            products[i] = {
                row_of(op.y[i], first), op.y[i].stride, op.w[i], inputs, input_bytes, nullptr, rows};
        run_products(cpu, kernel, {products, size_t(op.matrices)});
    }
}

// A head's matrix is small, so one task takes it whole, for a batch of rows.
void run(const Cpu& cpu, const Batch&, const HeadMatmulOp& op) {
    constexpr int64_t kTaskRows = 48;
    const MatmulKernel& kernel = matmul_kernel(cpu, op.w.format, op.exact);
    parallel_for(cpu.pool, op.heads * ceil_div(op.x.rows, kTaskRows), [&](int64_t task) {
        const int64_t head = task % op.heads, first = task / op.heads * kTaskRows;
        const int64_t rows = std::min(kTaskRows, op.x.rows - first);
        const Weight w = weight_rows(op.w, head * (op.w.rows / op.heads) + op.first_row, op.rows);
        const float* x = row_of(op.x, first) + head * (op.x.cols / op.heads);
        float* y = row_of(op.y, first) + head * (op.y.cols / op.heads);
        if (op.transposed)
            return cpu.kernels.blend({y, op.y.stride, nullptr, x, op.x.stride, 1, rows, w, w.cols});

        alignas(64) uint8_t inputs[kTaskRows * kMaxKeyInputBytes];
        const int64_t input_bytes = kernel.input_bytes(w.cols);
        for (int64_t row = 0; row < rows; row++)
            kernel.prepare(inputs + row * input_bytes, x + row * op.x.stride, w.cols);
        kernel.multiply({y, op.y.stride, w, inputs, input_bytes, nullptr, rows});
    });
}

}  // namespace spillway
