// A layer's experts. Every expert is split by rows over all the threads, so that even one token keeps
// every core reading.
#include "backend/cpu/cpu.h"

namespace spillway {

struct Piece {  // some or all of a task's pairs
    const Expert* expert;
    const int32_t* pairs;
    int64_t count;
};

struct Prepared {  // rows of a matmul's input
    const MatmulKernel& kernel;
    int64_t cols, stride_bytes;
    uint8_t* rows = nullptr;
};

static Prepared input_of(const Cpu& cpu, const Weight& w, bool exact) {
    const MatmulKernel& kernel = matmul_kernel(cpu, w.format, exact);
    return {kernel, w.cols, kernel.input_bytes(w.cols)};
}

static void prepare_row(const Prepared& input, int64_t row, const float* x) {
    input.kernel.prepare(input.rows + row * input.stride_bytes, x, input.cols);
}

constexpr int64_t kMaxWavePieces = 256;

static int64_t max_wave_pairs(const Cpu& cpu, const Expert& e, bool exact) {
    int64_t pair_bytes =
        2 * padded_stride(e.gate.rows) * int64_t(sizeof(float)) + 2 * int64_t(sizeof(int32_t));
    for (const Weight& w : {e.gate, e.up, e.down}) pair_bytes += input_of(cpu, w, exact).stride_bytes;
    return (kScratchBytes - 8 * kCacheLineBytes) / pair_bytes;
}

// A token is prepared once, however many experts of the wave it has chosen.
static Prepared prepare_tokens(const Cpu& cpu, const ExpertJob& job, const Weight& w,
                               std::span<const int32_t> tokens, Arena& arena) {
    Prepared input = input_of(cpu, w, job.exact);
    input.rows = take_bytes(arena, std::ssize(tokens) * input.stride_bytes);
    parallel_rows(cpu.pool, std::ssize(tokens), w.cols,
                  [&](int64_t i) { prepare_row(input, i, row_of(job.x, tokens[i])); });
    return input;
}

// Writes one row of `outputs` for each pair of the pieces, in their order.
static void run_wave(const Cpu& cpu, const ExpertJob& job, std::span<const Piece> pieces,
                     const Tensor& outputs) {
    const Expert& shape = *pieces[0].expert;
    const int64_t pairs = outputs.rows, hidden = shape.gate.rows;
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
            matmuls[count++] = {row_of(y, first),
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
    const Prepared gate_input = prepare_tokens(cpu, job, shape.gate, used, arena);
    const Prepared up_input = one_format ? gate_input : prepare_tokens(cpu, job, shape.up, used, arena);
    add_matmuls(&Expert::gate, gate, gate_input, true);
    if (!one_format) run_added(gate_input);
    add_matmuls(&Expert::up, up, up_input, true);
    run_added(up_input);

    Prepared down_input = input_of(cpu, shape.down, job.exact);
    down_input.rows = take_bytes(arena, pairs * down_input.stride_bytes);
    parallel_rows(cpu.pool, pairs, 4 * hidden, [&](int64_t i) {
        cpu.kernels.activate(row_of(gate, i), row_of(up, i), hidden, job.activation.gate_cap,
                             job.activation.up_cap, job.activation.limit);
        prepare_row(down_input, i, row_of(gate, i));
    });
    add_matmuls(&Expert::down, outputs, down_input, false);
    run_added(down_input);
}

void sum_in_rank_order(const Cpu& cpu) {
    const ExpertJob& job = cpu.job;
    const auto* output_of_pair = reinterpret_cast<const float* const*>(cpu.output_of_pair.get());
    const int64_t width = job.x.cols;
    parallel_rows(cpu.pool, job.x.rows, width * job.top_k, [&](int64_t row) {
        float* sum = reinterpret_cast<float*>(cpu.sum.get()) + row * width;
        std::fill_n(sum, width, 0.0f);
        for (int64_t pair = row * job.top_k; pair < (row + 1) * job.top_k; pair++) {
            const float *y = output_of_pair[pair], weight = job.weights[pair];
            for (int64_t c = 0; y && c < width; c++) sum[c] += weight * y[c];
        }
    });
}

void run_job(Cpu& cpu, const ExpertJob& job) {
    const int64_t width = job.x.cols;
    auto* output_of_pair = reinterpret_cast<const float**>(cpu.output_of_pair.get());
    cpu.job = job;
    if (!job.continues) {
        std::fill_n(output_of_pair, job.x.rows * job.top_k, nullptr);
        cpu.staged_pairs = 0;
    }

    Tensor outputs = {reinterpret_cast<float*>(cpu.outputs.get()), 0, width, padded_stride(width)};
    outputs.data = row_of(outputs, cpu.staged_pairs);
    Piece pieces[kMaxWavePieces];
    size_t count = 0;
    const auto flush = [&] {
        run_wave(cpu, job, {pieces, std::exchange(count, 0)}, outputs);
        cpu.staged_pairs += outputs.rows;
        outputs.data = row_of(outputs, std::exchange(outputs.rows, 0));
    };
    for (const ExpertTask& task : job.tasks) {
        const int64_t wave_pairs = max_wave_pairs(cpu, *task.expert, job.exact);
        const int64_t piece_pairs = ceil_div(task.count, ceil_div(task.count, wave_pairs));
        for (int64_t done = 0; done < task.count; done += piece_pairs) {
            const Piece piece = {task.expert, job.pairs + task.first + done,
                                 std::min(piece_pairs, task.count - done)};
            const bool full = count == kMaxWavePieces || outputs.rows + piece.count > wave_pairs;
            if (full || (count > 0 && !same_formats(*pieces[0].expert, *task.expert))) flush();
            pieces[count++] = piece;
            for (int64_t i = 0; i < piece.count; i++)
                output_of_pair[piece.pairs[i]] = row_of(outputs, outputs.rows++);
        }
    }
    flush();
}

}  // namespace spillway
