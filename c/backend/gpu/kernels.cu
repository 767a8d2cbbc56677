#include "backend/gpu/kernels.h"

#include "backend/gpu/codecs.h"

namespace spillway {

// A team of threads walks kTeamRows rows of weights together, each thread taking every 16th unit.
constexpr int kTeam = 16;
constexpr int kTeamRows = 4;
constexpr int kBlockRows = 2 * kGroupCols;  // one group of hidden values, from gate and from up
constexpr int kThreads = kBlockRows / kTeamRows * kTeam;

// Stores one value a thread; 32 neighbouring threads hold a group. Comparing magnitudes as integers keeps
// a NaN.
DEVICE void store_input(const Inputs& to, int64_t offset, float value, bool wanted) {
    int top = __float_as_int(value) & INT32_MAX;
    for (int mask = kGroupCols / 2; mask > 0; mask /= 2) top = max(top, exchange(top, mask));
    const float largest = __int_as_float(top), inverse = largest > 1e-30f ? 127 / largest : 0;
    if (!wanted) return;
    to.values[offset] = value;
    to.codes[offset] = int8_t(__float2int_rn(value * inverse));
    if (offset % kGroupCols == 0) to.steps[offset / kGroupCols] = largest / 127;
}

static __global__ void stage(StageArguments a) {
    const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    await_previous_kernel();
    const int64_t row = i / a.inputs.stride, col = i % a.inputs.stride;
    const float value = row < a.rows && col < a.cols ? a.x[row * a.cols + col] : 0;
    if (i < a.table_words) a.device_tables[i] = a.tables[i];
    store_input(a.inputs, i, value, row < a.rows);
}

// Row `row` of the matrix in a slot; past the end, the last row again.
DEVICE Weight slot_row(const Weight& w, const uint8_t* slot, int64_t row) {
    Weight r = weight_rows(w, row < w.rows ? row : w.rows - 1, 1);
    r.codes = slot + reinterpret_cast<uintptr_t>(r.codes);
    r.scales = slot + reinterpret_cast<uintptr_t>(r.scales);
    return r;
}

// results[t][first_result + r] = rows[r] . x[tokens[t]], for the whole block once this returns.
template <class Codec, int T>
DEVICE void multiply_rows(float (&results)[T][kBlockRows], int first_result, const Weight (&rows)[kTeamRows],
                          const Inputs& x, const int32_t (&tokens)[T]) {
    float sums[T][kTeamRows] = {};
    const int units = int(rows[0].cols / Codec::kCols);
    constexpr int kUnrolled = T == 1 ? Codec::kUnitsInFlight : 1;
#pragma unroll kUnrolled
    for (int unit = threadIdx.x % kTeam; unit < units; unit += kTeam) {
        typename Codec::Weights w[kTeamRows];
#pragma unroll
        for (int r = 0; r < kTeamRows; r++) w[r] = Codec::decode(rows[r], unit);
#pragma unroll
        for (int t = 0; t < T; t++) {
            const typename Codec::Values values = Codec::fetch(x, tokens[t] * x.stride + unit * Codec::kCols);
#pragma unroll
            for (int r = 0; r < kTeamRows; r++) sums[t][r] = Codec::accumulate(sums[t][r], w[r], values);
        }
    }
#pragma unroll
    for (int t = 0; t < T; t++) {
#pragma unroll
        for (int r = 0; r < kTeamRows; r++) {
            for (int mask = kTeam / 2; mask > 0; mask /= 2) sums[t][r] += exchange(sums[t][r], mask);
            if (threadIdx.x % kTeam == 0) results[t][first_result + r] = sums[t][r];
        }
    }
    __syncthreads();
}

DEVICE float soft_cap(float x, float cap) { return cap == 0 ? x : cap * tanhf(x / cap); }

DEVICE float activate(float g, float u, const Activation& activation) {
    const float bound = activation.limit == 0 ? INFINITY : activation.limit;
    g = g > bound ? bound : g;
    u = u > bound ? bound : u < -bound ? -bound : u;
    return soft_cap(g, activation.gate_cap) / (1 + expf(-g)) * soft_cap(u, activation.up_cap);
}

// Blocks are numbered along a matrix first, and then by tile.
template <class Codec, int T>
static __global__ __launch_bounds__(kThreads) void gate_up(GateUpArguments a) {
    __shared__ float results[T][kBlockRows];  // gate, then up
    await_previous_kernel();
    const unsigned groups = unsigned(a.hidden.stride / kGroupCols);
    const Tile tile = a.tiles[blockIdx.x / groups];
    const int first_row = blockIdx.x % groups * kGroupCols, first_result = threadIdx.x / kTeam * kTeamRows;
    Weight rows[kTeamRows];
    int32_t tokens[T];
#pragma unroll
    for (int r = 0; r < kTeamRows; r++)
        rows[r] = slot_row(first_result < kGroupCols ? a.gate : a.up, tile.slot,
                           first_row + first_result % kGroupCols + r);
#pragma unroll
    for (int t = 0; t < T; t++) tokens[t] = a.token_of[tile.first + min(t, tile.count - 1)];
    multiply_rows<Codec, T>(results, first_result, rows, a.x, tokens);

    static_assert(kThreads >= T * kGroupCols);
    const int t = threadIdx.x / kGroupCols, i = threadIdx.x % kGroupCols;
    if (t < tile.count) {
        const float h = first_row + i < a.gate.rows
                            ? activate(results[t][i], results[t][kGroupCols + i], a.activation)
                            : 0;
        store_input(a.hidden, (tile.first + t) * a.hidden.stride + first_row + i, h, true);
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence();
    atomicAdd(&a.tiles[blockIdx.x / groups].finished_blocks, 1);
}

// It waits for its own tile's hidden values rather than for all of gate_up, so memory stays busy across
// the two launches. That cannot deadlock: no block of it starts before every block of gate_up has.
template <class Codec, int T>
static __global__ __launch_bounds__(kThreads) void down(DownArguments a) {
    __shared__ float results[T][kBlockRows];
    const unsigned blocks = unsigned((a.w.rows + kBlockRows - 1) / kBlockRows);
    let_next_kernel_start();
    Tile* const shared_tile = a.tiles + blockIdx.x / blocks;
    if (threadIdx.x == 0) {
        while (*static_cast<volatile int32_t*>(&shared_tile->finished_blocks) < a.awaited_blocks) {
        }
        __threadfence();
    }
    __syncthreads();
    const Tile tile = *shared_tile;
    const int first_row = blockIdx.x % blocks * kBlockRows, first_result = threadIdx.x / kTeam * kTeamRows;
    Weight rows[kTeamRows];
    int32_t tokens[T];
#pragma unroll
    for (int r = 0; r < kTeamRows; r++) rows[r] = slot_row(a.w, tile.slot, first_row + first_result + r);
#pragma unroll
    for (int t = 0; t < T; t++) tokens[t] = tile.first + min(t, tile.count - 1);
    multiply_rows<Codec, T>(results, first_result, rows, a.x, tokens);

    for (int i = threadIdx.x; i < tile.count * kBlockRows; i += kThreads) {
        const int t = i / kBlockRows, row = first_row + i % kBlockRows;
        if (row < a.w.rows) a.y[(tile.first + t) * a.w.rows + row] = results[t][i % kBlockRows];
    }
}

// Blocks are numbered along a row first.
static __global__ void sum(SumArguments a) {
    constexpr int kBatch = 16;  // loads that are in flight together
    const unsigned blocks = unsigned((a.cols + kThreads - 1) / kThreads);
    const int64_t row = blockIdx.x / blocks, col = blockIdx.x % blocks * kThreads + threadIdx.x;
    const int64_t end = (row + 1) * a.top_k;
    await_previous_kernel();
    float total = 0;
    for (int64_t first = row * a.top_k; first < end && col < a.cols; first += kBatch) {
        int32_t numbers[kBatch];
        float weights[kBatch], outputs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            numbers[i] = first + i < end ? a.number_of[first + i] : -1;
            weights[i] = first + i < end ? a.weights[first + i] : 0;
        }
#pragma unroll
        for (int i = 0; i < kBatch; i++)
            outputs[i] = numbers[i] < 0 ? 0 : a.outputs[numbers[i] * a.cols + col];
#pragma unroll
        for (int i = 0; i < kBatch; i++) total = fmaf(weights[i], outputs[i], total);
    }
    if (col < a.cols) a.sum[row * a.cols + col] = total;
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();  // this block's sums reach the host before it counts as finished
    if (atomicInc(a.finished_blocks, gridDim.x - 1) < gridDim.x - 1) return;
    __threadfence();
    *a.fence = a.fence_value;
}

constexpr int kReadWords = 8;  // for each thread

static __global__ void read_all(ReadArguments a) {
    await_previous_kernel();
    uint seen = 0;
#pragma unroll
    for (int i = 0; i < kReadWords; i++) {
        const uint4 word = load_once(
            a.memory + ((int64_t(blockIdx.x) * kReadWords + i) * kThreads + threadIdx.x) * sizeof(uint4));
        seen |= word.x | word.y | word.z | word.w;
    }
    if (seen == 0) *a.memory = 1;  // never, but the compiler cannot know
}

GPU(Error_t) launch_read(const Queue& queue, const ReadArguments& a) {
    return launch(queue, read_all, dim3(a.bytes / (kReadWords * kThreads * sizeof(uint4))), kThreads, a);
}

GPU(Error_t) probe_kernels(Queue* queue) {
    GPU(FuncAttributes) attributes = {};
    const GPU(Error_t) error = GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(stage));
    queue->overlaps = kernels_can_overlap(attributes.ptxVersion);

    return error;
}

GPU(Error_t) launch_stage(const Queue& queue, const StageArguments& a) {
    return launch(queue, stage, dim3(ceil_div(std::max(a.rows * a.inputs.stride, a.table_words), kThreads)),
                  kThreads, a);
}

GPU(Error_t) launch_sum(const Queue& queue, const SumArguments& a) {
    return launch(queue, sum, dim3(a.rows * ceil_div(a.cols, kThreads)), kThreads, a);
}

struct MatmulKernels {
    void (*gate_up)(GateUpArguments);
    void (*down)(DownArguments);
};

template <class Codec>
static MatmulKernels kernels_for(const TileRun& run) {
    if (run.largest_count == 1) return {gate_up<Codec, 1>, down<Codec, 1>};
    if (run.largest_count == 2) return {gate_up<Codec, 2>, down<Codec, 2>};
    return {gate_up<Codec, kMaxTileTokens>, down<Codec, kMaxTileTokens>};
}

static MatmulKernels kernels_for(const Weight& w, const TileRun& run) {
    if (w.format == Format::q8 || w.format == Format::q4) return kernels_for<ScalarCodec>(run);
    if (w.cols % (w.format == Format::fp8 ? 16 : 8) != 0) return kernels_for<ScalarCodec>(run);
    if (w.format == Format::fp8) return kernels_for<Fp8Codec>(run);
    if (w.format == Format::f32) return kernels_for<FloatCodec<Format::f32>>(run);
    if (w.format == Format::f16) return kernels_for<FloatCodec<Format::f16>>(run);
    if (w.format == Format::bf16) return kernels_for<FloatCodec<Format::bf16>>(run);
    if (run.exact || w.cols % kGroupCols != 0) return kernels_for<FloatCodec<Format::mxfp4>>(run);
    return kernels_for<Mxfp4Codec>(run);
}

GPU(Error_t) launch_gate_up(const Queue& queue, const GateUpArguments& a, const TileRun& run) {
    return launch(queue, kernels_for(a.gate, run).gate_up, dim3(run.tiles * (a.hidden.stride / kGroupCols)),
                  kThreads, a);
}

GPU(Error_t) launch_down(const Queue& queue, const DownArguments& a, const TileRun& run) {
    return launch(queue, kernels_for(a.w, run).down, dim3(run.tiles * ceil_div(a.w.rows, kBlockRows)),
                  kThreads, a);
}

}  // namespace spillway
