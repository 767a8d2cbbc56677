// A layer's experts. Every expert is split by rows over all the threads, so that even one token keeps
// every core reading.
#include "backend/cpu/cpu.h"

namespace spillway {

struct Piece {  // some or all of a task's pairs
    const Expert* expert;
    const int32_t* pairs;
    int64_t count;
    float* outputs;  // of its first pair
};

struct Prepared {  // rows of a matmul's input
    const MatmulKernel& kernel;
    int64_t cols, stride_bytes;
    uint8_t* rows = nullptr;
};

// The pairs of a job that take one kind of kernel.
struct JobPart {
    const Cpu& cpu;
    const ExpertJob& job;
    bool is_gemm;
};

static Prepared input_of(const JobPart& part, const Weight& w) {
    const MatmulKernels& both = kernels_for(part.cpu, w.format, part.job.exact);
    const MatmulKernel& kernel = part.is_gemm ? both.gemm : both.ordered;
    return {kernel, w.cols, kernel.input_bytes(w.cols)};
}

static void prepare_row(const Prepared& input, int64_t row, const float* x) {
    input.kernel.prepare(input.rows + row * input.stride_bytes, x, input.cols);
}

constexpr int64_t kMaxWavePieces = 256;

static int64_t max_wave_pairs(const JobPart& part, const Expert& e) {
    int64_t pair_bytes =
        2 * padded_stride(e.gate.rows) * int64_t(sizeof(float)) + 2 * int64_t(sizeof(int32_t));
    for (const Weight& w : {e.gate, e.up, e.down}) pair_bytes += input_of(part, w).stride_bytes;
    return (kScratchBytes - 8 * kCacheLineBytes) / pair_bytes;
}

// Converts the tokens to the kernel's input form. A token is converted once, however many of the wave's
// experts it has chosen.
static Prepared prepare_tokens(const JobPart& part, const Weight& w, std::span<const int32_t> tokens,
                               Arena& arena) {
    Prepared input = input_of(part, w);
    input.rows = take_bytes(arena, std::ssize(tokens) * input.stride_bytes);
    parallel_rows(part.cpu.pool, std::ssize(tokens), w.cols,
                  [&](int64_t i) { prepare_row(input, i, row_of(part.job.x, tokens[i])); });
    return input;
}

static void run_wave(const JobPart& part, std::span<const Piece> pieces, int64_t pairs) {
    const Cpu& cpu = part.cpu;
    const ExpertJob& job = part.job;
    const Expert& shape = *pieces[0].expert;
    const int64_t hidden = shape.gate.rows;
    Arena arena = scratch_of(cpu);
    int32_t *picks = take<int32_t>(arena, pairs), *tokens = take<int32_t>(arena, pairs), *next = picks;
    for (const Piece& piece : pieces)
        next = std::transform(piece.pairs, piece.pairs + piece.count, next,
                              [&](int32_t pair) { return pair / job.top_k; });
    std::sort(tokens, std::copy_n(picks, pairs, tokens));
    const std::span<const int32_t> used(tokens, std::unique(tokens, tokens + pairs));
    for (int64_t i = 0; i < pairs; i++)
        picks[i] = int32_t(std::ranges::lower_bound(used, picks[i]) - used.begin());

    MatmulArgs matmuls[2 * kMaxWavePieces];
    size_t count = 0;
    const auto add_matmuls = [&](Weight Expert::*matrix, const Tensor& y, const Prepared& x, bool picked) {
        for (int64_t first = 0; const Piece& piece : pieces) {
            matmuls[count++] = {picked ? row_of(y, first) : piece.outputs,
                                y.stride,
                                piece.expert->*matrix,
                                x.rows + (picked ? 0 : first * x.stride_bytes),
                                x.stride_bytes,
                                picked ? picks + first : nullptr,
                                piece.count};
            first += piece.count;
        }
    };
    const auto run_added = [&](const Prepared& x) {
        run_matmuls(cpu, x.kernel, {matmuls, std::exchange(count, 0)});
    };

    const Tensor gate = take_tensor(arena, pairs, hidden), up = take_tensor(arena, pairs, hidden);
    const bool one_format = shape.gate.format == shape.up.format;
    const Prepared gate_input = prepare_tokens(part, shape.gate, used, arena);
    const Prepared up_input = one_format ? gate_input : prepare_tokens(part, shape.up, used, arena);
    add_matmuls(&Expert::gate, gate, gate_input, true);
    if (!one_format) run_added(gate_input);
    add_matmuls(&Expert::up, up, up_input, true);
    run_added(up_input);

    Prepared down_input = input_of(part, shape.down);
    down_input.rows = take_bytes(arena, pairs * down_input.stride_bytes);
    parallel_rows(cpu.pool, pairs, 4 * hidden, [&](int64_t i) {
        cpu.kernels.activate(row_of(gate, i), row_of(up, i), hidden, job.activation);
        prepare_row(down_input, i, row_of(gate, i));
    });
    add_matmuls(&Expert::down, job.outputs, down_input, false);
    run_added(down_input);
}

static void run_part(const JobPart& part) {
    const ExpertJob& job = part.job;
    Piece pieces[kMaxWavePieces];
    size_t count = 0;
    int64_t pairs = 0;
    const auto flush = [&] { run_wave(part, {pieces, std::exchange(count, 0)}, std::exchange(pairs, 0)); };
    for (int64_t first_output = 0; const ExpertTask& task : job.tasks) {
        const int32_t* task_pairs = job.pairs + task.first;
        const MatmulKernels& kernels = kernels_for(part.cpu, task.expert->gate.format, job.exact);
        const auto is_ours = [&](int32_t pair) {
            const int64_t span_rows = span_rows_of(job.span_rows, job.x, pair / job.top_k);
            return takes_gemm(kernels, span_rows, job.top_k, job.layer_experts) == part.is_gemm;
        };
        const int64_t wave_pairs = max_wave_pairs(part, *task.expert);
        const int64_t piece_pairs = ceil_div(task.count, ceil_div(task.count, wave_pairs));
        const int32_t *end = task_pairs + task.count, *first = std::find_if(task_pairs, end, is_ours);
        while (first < end) {
            const int32_t* last =
                std::find_if_not(first, first + std::min(piece_pairs, end - first), is_ours);
            const Piece piece = {task.expert, first, last - first,
                                 row_of(job.outputs, first_output + (first - task_pairs))};
            const bool full = count == kMaxWavePieces || pairs + piece.count > wave_pairs;
            if (full || (count > 0 && !same_formats(*pieces[0].expert, *task.expert))) flush();
            pieces[count++] = piece;
            pairs += piece.count;
            first = std::find_if(last, end, is_ours);
        }
        first_output += task.count;
    }
    if (count > 0) flush();
}

void run_job(const Cpu& cpu, const ExpertJob& job) {
    for (const bool is_gemm : {false, true}) run_part({cpu, job, is_gemm});
}

void run(const Cpu& cpu, const Batch&, const SumPairsOp& op) {
    const int64_t width = op.y.cols;
    parallel_rows(cpu.pool, op.y.rows, width * op.top_k, [&](int64_t row) {
        float* sum = row_of(op.y, row);
        if (!op.add) std::fill_n(sum, width, 0.0f);
        for (int64_t pair = row * op.top_k; pair < (row + 1) * op.top_k; pair++) {
            if (op.row_of[pair] < 0) continue;
            const float *y = row_of(op.outputs, op.row_of[pair]), weight = op.weights[pair];
            for (int64_t c = 0; c < width; c++) sum[c] += weight * y[c];
        }
    });
}

}  // namespace spillway
