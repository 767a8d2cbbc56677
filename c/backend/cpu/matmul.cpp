// Matmuls, split over the threads by rows of the weights.
#include "backend/cpu/cpu.h"

namespace spillway {

void run_matmuls(const Cpu& cpu, const MatmulKernel& kernel, std::span<const MatmulArgs> matmuls) {
    // With 16 rows threads never share a cache line of y; 4 lets a very short matrix spread at all.
    const int64_t unit_rows = matmuls.size() == 1 && matmuls[0].w.rows < 16 * pool_threads(cpu.pool) ? 4 : 16;
    int64_t units = 0;
    for (const MatmulArgs& p : matmuls) units += ceil_div(p.w.rows, unit_rows);
    parallel_ranges(cpu.pool, units, [&](int64_t begin, int64_t end) {
        for (const MatmulArgs& whole : matmuls) {
            const int64_t first = std::max<int64_t>(begin, 0) * unit_rows;
            const int64_t last = std::min(whole.w.rows, end * unit_rows);
            if (first < last) {
                MatmulArgs part = whole;
                part.y += first;
                part.w = weight_rows(whole.w, first, last - first);
                kernel.multiply(part);
            }
            begin -= ceil_div(whole.w.rows, unit_rows);
            end -= ceil_div(whole.w.rows, unit_rows);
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
        MatmulArgs matmuls[MatmulOp::kMaxMatrices];
        for (int i = 0; i < op.matrices; i++)
            matmuls[i] = {
                row_of(op.y[i], first), op.y[i].stride, op.w[i], inputs, input_bytes, nullptr, rows};
        run_matmuls(cpu, kernel, {matmuls, size_t(op.matrices)});
    }
}

static Weight head_matrix(const HeadMatmulOp& op, int64_t head) {
    return weight_rows(op.w, head * (op.w.rows / op.heads) + op.first_row, op.rows);
}

static float* head_of(const HeadMatmulOp& op, const Tensor& t, int64_t row, int64_t head) {
    return row_of(t, row) + head * (t.cols / op.heads);
}

// These matrices are small, so one task takes one whole, for a batch of rows.
static void run_transposed(const Cpu& cpu, const HeadMatmulOp& op) {
    constexpr int64_t kTaskRows = 64;
    parallel_for(cpu.pool, op.heads * ceil_div(op.x.rows, kTaskRows), [&](int64_t task) {
        const int64_t head = task % op.heads, first = task / op.heads * kTaskRows;
        const Weight w = head_matrix(op, head);
        prefetch(w);
        cpu.kernels.transposed_matmul({head_of(op, op.y, first, head), op.y.stride, nullptr,
                                       head_of(op, op.x, first, head), op.x.stride, 1,
                                       std::min(kTaskRows, op.x.rows - first), w, w.cols});
    });
}

void run(const Cpu& cpu, const Batch&, const HeadMatmulOp& op) {
    if (op.transposed) return run_transposed(cpu, op);
    const MatmulKernel& kernel = matmul_kernel(cpu, op.w.format, op.exact);
    Arena arena = scratch_of(cpu);
    auto* matmuls = take<MatmulArgs>(arena, op.heads);
    uint8_t* inputs = take_bytes(arena, 0);
    const int64_t input_bytes = kernel.input_bytes(op.w.cols);
    const int64_t wave_rows = (kScratchBytes - arena.used_bytes) / (op.heads * input_bytes);
    for (int64_t first = 0; first < op.x.rows; first += wave_rows) {
        const int64_t rows = std::min(wave_rows, op.x.rows - first);
        parallel_rows(cpu.pool, op.heads * rows, op.w.cols, [&](int64_t i) {
            kernel.prepare(inputs + i * input_bytes, head_of(op, op.x, first + i % rows, i / rows),
                           op.w.cols);
        });
        for (int64_t head = 0; head < op.heads; head++)
            matmuls[head] = {head_of(op, op.y, first, head),
                             op.y.stride,
                             head_matrix(op, head),
                             inputs + head * rows * input_bytes,
                             input_bytes,
                             nullptr,
                             rows};
        run_matmuls(cpu, kernel, {matmuls, size_t(op.heads)});
    }
}

}  // namespace spillway
