// Matmuls, split over the threads by rows of the weights, and for a GEMM by tokens too.
#include "backend/cpu/cpu.h"
#include "base/numa.h"

namespace spillway {

struct WorkUnit {  // the smallest part of a matmul that a thread takes
    int64_t rows, tokens;
};

static int64_t count_units(std::span<const MatmulArgs> matmuls, WorkUnit unit) {
    int64_t units = 0;
    for (const MatmulArgs& p : matmuls)
        units += ceil_div(p.w.rows, unit.rows) * ceil_div(p.tokens, unit.tokens);
    return units;
}

// With 16 rows threads never share a cache line of y, but a matrix of very few rows needs smaller units to
// reach all threads.
static WorkUnit ordered_unit(std::span<const MatmulArgs> matmuls, int64_t threads) {
    const MatmulArgs& p = matmuls[0];
    const int64_t rows = matmuls.size() == 1 ? ceil_div(p.w.rows, threads) : 16;
    return {rows >= 16 ? 16 : p.tokens == 1 ? rows : 4, INT32_MAX};
}

// A GEMM fetches a unit's inputs and decodes its weights once, so this is the largest unit that still gives
// each thread several.
static WorkUnit gemm_unit(std::span<const MatmulArgs> matmuls, int64_t threads) {
    constexpr WorkUnit kUnits[] = {
        {256, kMaxGemmTokens}, {128, kMaxGemmTokens}, {128, 128}, {64, 128}, {64, 64}};
    for (const WorkUnit unit : kUnits)
        if (count_units(matmuls, unit) >= 4 * (threads - 1)) return unit;
    return {64, 32};
}

// Rows [first, last) of the weights, for the i-th of so many even batches of the tokens.
static MatmulArgs part_of(const MatmulArgs& whole, int64_t first, int64_t last, int64_t i, int64_t batches) {
    const int64_t batch_tokens = round_up(ceil_div(whole.tokens, batches), 16), token = i * batch_tokens;
    MatmulArgs part = whole;
    part.y += token * whole.y_stride + first;
    part.w = weight_rows(whole.w, first, std::min(last, whole.w.rows) - first);
    part.tokens = std::min(batch_tokens, whole.tokens - token);
    if (whole.picks)
        part.picks += token;
    else
        part.inputs += token * whole.input_stride_bytes;
    return part;
}

// Each NUMA node's threads start with the rows that lie in that node's memory.
void run_matmuls(const Cpu& cpu, const MatmulKernel& kernel, std::span<const MatmulArgs> matmuls) {
    Pool& pool = cpu.pool;
    const WorkUnit unit =
        (kernel.break_even_tokens > 0 ? gemm_unit : ordered_unit)(matmuls, pool_threads(pool));
    // The units are numbered by matmul, then by batch of tokens, and then by rows.
    const auto run_units = [&](int node, int64_t begin, int64_t end) {
        for (const MatmulArgs& p : matmuls) {
            const int64_t units = ceil_div(p.w.rows, unit.rows), batches = ceil_div(p.tokens, unit.tokens);
            const int64_t unit_bytes = unit.rows * code_bytes(p.w.format, p.w.cols);
            for (int64_t batch = 0; batch < batches; batch++) {
                if (end <= 0) return;
                const auto multiply = [&](int64_t first, int64_t last) {
                    kernel.multiply(part_of(p, first * unit.rows, last * unit.rows, batch, batches));
                };
                for_local_runs(pool, node, p.w.codes, unit_bytes, std::max<int64_t>(begin, 0),
                               std::min(end, units), multiply);
                begin -= units;
                end -= units;
            }
        }
    };
    parallel_node_ranges(pool, pool.nodes, count_units(matmuls, unit), run_units);
}

// body(kernel, first, rows) for runs of x's rows that take one kernel, and whose `slices` inputs each fit in
// `room_bytes` once prepared.
template <class Body>
static void for_waves(const Cpu& cpu, const Batch& batch, const Tensor& x, const Weight& w, bool exact,
                      int64_t slices, int64_t room_bytes, const Body& body) {
    const auto kernel_of = [&](int64_t row) -> const MatmulKernel& {
        const MatmulKernels& both = kernels_for(cpu, w.format, exact);
        return takes_gemm(both, span_rows_of(batch.span_rows, x, row)) ? both.gemm : both.ordered;
    };
    for (int64_t first = 0, rows = 0; first < x.rows; first += rows) {
        const MatmulKernel& kernel = kernel_of(first);
        const int64_t most = std::min(x.rows - first, room_bytes / (slices * kernel.input_bytes(w.cols)));
        for (rows = 1; rows < most && &kernel_of(first + rows) == &kernel;) rows++;
        body(kernel, first, rows);
    }
}

void run(const Cpu& cpu, const Batch& batch, const MatmulOp& op) {
    uint8_t* inputs = cpu.scratch.get();
    const auto run_wave = [&](const MatmulKernel& kernel, int64_t first, int64_t rows) {
        const int64_t input_bytes = kernel.input_bytes(op.x.cols);
        parallel_rows(cpu.pool, rows, op.x.cols, [&](int64_t row) {
            kernel.prepare(inputs + row * input_bytes, row_of(op.x, first + row), op.x.cols);
        });
        MatmulArgs matmuls[MatmulOp::kMaxMatrices];
        for (int i = 0; i < op.matrices; i++)
            matmuls[i] = {
                row_of(op.y[i], first), op.y[i].stride, op.w[i], inputs, input_bytes, nullptr, rows};
        run_matmuls(cpu, kernel, {matmuls, size_t(op.matrices)});
    };
    for_waves(cpu, batch, op.x, op.w[0], op.exact, 1, kScratchBytes, run_wave);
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

void run(const Cpu& cpu, const Batch& batch, const HeadMatmulOp& op) {
    if (op.transposed) return run_transposed(cpu, op);
    Arena arena = scratch_of(cpu);
    auto* matmuls = take<MatmulArgs>(arena, op.heads);
    uint8_t* inputs = take_bytes(arena, 0);
    const auto run_wave = [&](const MatmulKernel& kernel, int64_t first, int64_t rows) {
        const int64_t input_bytes = kernel.input_bytes(op.w.cols);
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
    };
    for_waves(cpu, batch, op.x, op.w, op.exact, op.heads, kScratchBytes - arena.used_bytes, run_wave);
}

}  // namespace spillway
