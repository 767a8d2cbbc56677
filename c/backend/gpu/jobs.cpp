// Jobs of the expert service. A job's experts are uploaded and multiplied in waves, so that the bus and the
// kernels work at once, and its pairs pass through a window of rows, so that its memory is bounded.
//
// A job whose x is the host's comes and goes through pinned memory, and its last kernel writes a word there.
// So if its experts are resident, it needs no copy or sync call.
#include "backend/gpu/gpu.h"

namespace spillway {

constexpr int64_t kWaveBytes = 64 << 20;     // of experts that only pass through; at least one fits
constexpr int64_t kWindowBytes = 256 << 20;  // of the pairs' hidden values and outputs
constexpr int64_t kMostWindowPairs = 32768;  // a grid has room for as many tiles
constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kHiddenBytes = 6;  // of a value: a float, and for fragments an F16 too

struct Tables {
    PairTables pairs;  // a token's numbers are in rising order
    float* weights;    // in that order too
};

static Tables take_tables(Arena& arena, int64_t tiles, int64_t pairs) {
    return {take_pair_tables(arena, tiles, pairs), take<float>(arena, pairs)};
}

static int64_t table_bytes(int64_t pairs) {
    Arena tables;
    take_tables(tables, pairs, pairs);
    return round_up(tables.peak_bytes, kSlotAlignBytes);
}

static int64_t transit_half_bytes(const JobLimits& limits) {
    return limits.slot_bytes * std::clamp<int64_t>(kWaveBytes / std::max<int64_t>(limits.slot_bytes, 1), 1,
                                                   std::max<int64_t>(limits.tasks, 1));
}

void lay_out_staging(Jobs& jobs, Arena& host) {
    const int64_t values = jobs.limits.has_host_jobs ? jobs.limits.row_values : 0;
    jobs.host_tables = take_bytes(host, table_bytes(kMostCarriedTiles));
    jobs.host_x = take<float>(host, values);
    jobs.host_sum = take<float>(host, values);
}

// A job's workspace: the transit memory, its tables, its window, and x in 16 bits. If x is in host memory,
// also float32 copies of x and of the sum.
int64_t job_bytes(const JobLimits& limits) {
    const int64_t window_bytes =
        limits.hidden_values * kHiddenBytes + (limits.pair_values + 16 * limits.pairs) * kFloatBytes;
    return 2 * transit_half_bytes(limits) + table_bytes(limits.pairs) +
           limits.row_values * (limits.has_host_jobs ? 10 : 2) + 32 * limits.pairs +
           std::min(window_bytes, limits.is_frugal ? kWindowBytes / 4 : kWindowBytes) + 4096;
}

struct Running {  // a job
    Gpu& gpu;
    const ExpertJob& job;
    Builder b;
    uint8_t* transit;
    int tile_tokens = 0;
    Tensor x = {}, sum = {};  // on the device
    Tables tables = {};
    Access table_access = {};
    ExpertWork work = {};      // of a job with a sum
    OrderedWork ordered = {};  // of one with outputs

    bool has_outputs() const { return job.outputs.data != nullptr; }
};

static Tensor take_plain_rows(Builder& b, const Tensor& like) {
    return {take<float>(b.scratch, like.rows * like.cols), like.rows, like.cols, like.cols};
}

// Most forms of staging read x only once, so a job that no other continues can read it straight from pinned
// memory.
static void add_host_input(Running& r) {
    const ExpertJob& job = r.job;
    const int64_t rows = job.x.rows, cols = job.x.cols;
    float* const host_x = r.gpu.jobs.host_x;
    r.sum = take_plain_rows(r.b, job.x);
    r.x = take_plain_rows(r.b, job.x);
    if (job.continues) return;
    parallel_rows(*r.gpu.bus.pool, rows, cols,
                  [&](int64_t row) { std::copy_n(row_of(job.x, row), cols, host_x + row * cols); });
    auto* const mapped_x = Floats(device_address(*r.gpu.driver, host_x));
    const int form = expert_input_form(r.b, *job.tasks[0].expert, job.exact);
    if (job.is_last && form != kAsFloats && !has_unit(form)) {
        r.x.data = mapped_x;
        return;
    }
    Footprint footprint;
    note(footprint, r.x, true);
    add_launch(r.gpu.schedule, footprint,
               move_words({.moves = {move_of(r.x.data, mapped_x, rows * cols * kFloatBytes)}, .count = 1}));
}

// Experts that pass through fill one half of the transit memory while the other's are multiplied.
static void cut_pieces(Running& r, int64_t window_pairs) {
    Jobs& jobs = r.gpu.jobs;
    const int64_t half_bytes = transit_half_bytes(jobs.limits);
    int64_t number = 0, window_end = 0, transit_bytes = half_bytes;
    int half = jobs.transit_half;
    jobs.pieces.clear();
    for (const ExpertTask& task : r.job.tasks) {
        const bool switches = !task.slot && transit_bytes + slot_bytes(*task.expert) > half_bytes;
        if (switches) {
            half = 1 - half;
            transit_bytes = 0;
        }
        uint8_t* slot = task.slot ? task.slot : r.transit + half * half_bytes + transit_bytes;
        if (!task.slot) transit_bytes += slot_bytes(*task.expert);
        for (int64_t done = 0; done < task.count; done += window_pairs) {
            const int64_t count = std::min(window_pairs, task.count - done);
            const bool starts_window = number + count > window_end;
            if (starts_window) window_end = number + window_pairs;
            jobs.pieces.push_back({&task, slot, number, count, starts_window, switches && done == 0});
            number += count;
        }
    }
}

// A tile's `first` counts from the start of its window.
static void fill_tables(const Running& r, const Tables& tables) {
    const ExpertJob& job = r.job;
    std::fill_n(tables.pairs.number_of, job.x.rows * job.top_k, -1);
    Tile* tile = tables.pairs.tiles;
    for (int64_t window_first = 0; const JobPiece& piece : r.gpu.jobs.pieces) {
        if (piece.starts_window) window_first = piece.first;
        for (int64_t done = 0; done < piece.count; done += r.tile_tokens)
            *tile++ = {intptr_t(piece.slot), int32_t(piece.first - window_first + done),
                       int32_t(std::min<int64_t>(r.tile_tokens, piece.count - done))};
    }
    for (int32_t number = 0; const ExpertTask& task : job.tasks) {
        for (const int32_t pair : std::span(job.pairs + task.first, task.count)) {
            const int64_t token = pair / job.top_k;
            int64_t term = token * job.top_k;
            while (tables.pairs.number_of[term] >= 0) term++;
            tables.pairs.token_of[number] = int32_t(token);
            tables.pairs.number_of[term] = number++;
            tables.weights[term] = job.weights[pair];
        }
    }
}

static bool carries_tiles(const Running& r) { return r.job.x.rows == 1 && r.job.top_k <= kMostCarriedTiles; }

// Uploads the job's tables. For a single token the first kernel copies them, which saves a call.
static Status add_tables(Running& r, uint8_t* memory) {
    Jobs& jobs = r.gpu.jobs;
    const int64_t pairs = r.job.x.rows * r.job.top_k;
    int64_t tiles = 0;
    for (const JobPiece& piece : jobs.pieces) tiles += ceil_div(piece.count, r.tile_tokens);
    jobs.table_image.resize(std::max<size_t>(jobs.table_image.size(), table_bytes(pairs)));
    Arena image = {jobs.table_image.data()}, device = {memory};
    fill_tables(r, take_tables(image, tiles, pairs));
    r.tables = take_tables(device, tiles, pairs);
    r.table_access = access_of(memory, image.used_bytes, false);
    if (r.job.is_on_device || !carries_tiles(r))
        return upload(r.gpu.bus, memory, std::span(jobs.table_image).first(image.used_bytes));
    std::copy_n(image.base, image.used_bytes, jobs.host_tables);
    const Move words = move_of(memory, device_address(*r.gpu.driver, jobs.host_tables), image.used_bytes);
    Footprint footprint;
    note(footprint, access_of(memory, image.used_bytes, true));
    add_row_op(r.gpu.schedule, footprint, 1, WordsRow{words.to, words.from, int(words.words)});
    return {};
}

// Takes the buffers for as many pairs as the rest of the scratch holds, and returns that number.
static int64_t begin_window(Running& r) {
    const ExpertJob& job = r.job;
    const Expert shape = in_slot(*job.tasks[0].expert, nullptr);
    const int64_t staged_bytes = job.x.rows * (round_up(2 * job.x.cols, 16) + kUnitBytes),
                  pair_bytes = round_up(shape.gate.rows, 8) * kHiddenBytes + kUnitBytes +
                               padded_stride(job.x.cols) * kFloatBytes,
                  free_bytes = r.b.scratch.capacity_bytes - r.b.scratch.used_bytes - staged_bytes - 1024;
    const int64_t pairs = std::min({job.x.rows * job.top_k, free_bytes / pair_bytes, kMostWindowPairs});
    assert(pairs > 0);
    if (r.has_outputs()) {
        r.ordered = begin_ordered_experts(r.b, shape, job.activation, job.arithmetic, pairs, 1);
        r.ordered.tile_tokens = r.tile_tokens;
    } else {
        r.work = begin_experts(r.b, r.x, shape, job.activation, job.exact, r.tile_tokens, {nullptr, pairs});
    }
    return pairs;
}

struct Wave {
    int64_t window_first = 0, first = 0, end = 0;  // numbers
    int64_t first_tile = 0, tiles = 0, largest_count = 0;
};

static void add_wave(Running& r, const Wave& wave) {
    Tile* tiles = r.tables.pairs.tiles + wave.first_tile;
    int32_t* token_of = r.tables.pairs.token_of;
    const TileRun run = {wave.tiles, wave.largest_count, wave.first - wave.window_first,
                         wave.end - wave.first};
    if (r.has_outputs()) {
        StagedResults staged = r.ordered.x;
        staged.rows.data = row_of(staged.rows, int(run.first_pair));
        Footprint footprint;
        note(footprint, access_of(staged.rows, run.pairs, true));
        note(footprint, r.x, false, false);
        add_row_op(r.gpu.schedule, footprint, run.pairs,
                   StageRow{staged, on_gpu(r.x), 1, token_of + wave.first});
        const Tensor& all = r.job.outputs;
        const Tensor outputs = {row_of(all, wave.window_first), wave.end - wave.window_first, all.cols,
                                all.stride};
        return add_ordered_experts(r.b, r.ordered, outputs, tiles, wave.tiles, wave.largest_count);
    }
    ExpertTiles experts = {tiles, token_of + wave.window_first};
    if (carries_tiles(r)) {
        std::copy_n(reinterpret_cast<const Tile*>(r.gpu.jobs.table_image.data()) + wave.first_tile,
                    wave.tiles, experts.carried);
        experts.are_carried = true;
        experts.token_of = nullptr;
        experts.pairs_per_input = kMostCarriedTiles;
    }
    add_expert_gemms(r.b, r.work, experts, r.table_access, run);
}

static void add_window_sum(Running& r, const Wave& wave, const Tensor& y) {
    const bool adds = r.job.continues || wave.window_first > 0;
    add_expert_sum(r.b,
                   {.y = on_gpu(y),
                    .outputs = on_gpu(r.work.outputs),
                    .number_of = r.tables.pairs.number_of,
                    .weights = r.tables.weights,
                    .top_k = int(r.job.top_k),
                    .first_number = int32_t(wave.window_first),
                    .end_number = int32_t(wave.end),
                    .start = adds ? on_gpu(r.sum) : GpuTensor{}},
                   r.table_access);
}

static Status launch_wave(Running& r, const Wave& wave, bool ends_window, bool ends_job) {
    Gpu& gpu = r.gpu;
    const Tensor& x = r.job.x;
    const bool signals = ends_job && !r.job.is_on_device;
    const Tensor host_sum = {Floats(device_address(*gpu.driver, gpu.jobs.host_sum)), x.rows, x.cols, x.cols};
    const Tensor y = signals && r.job.is_last ? host_sum : r.sum;
    add_wave(r, wave);
    if (ends_window && !r.has_outputs()) add_window_sum(r, wave, y);
    TRY(await_experts(gpu.bus));
    TRY(launch_all(gpu.schedule, *gpu.driver, {}, signals ? next_signal(gpu.bus) : Signal{}));
    if (!signals) TRY(mark_freed(gpu.bus, gpu.jobs.transit_half));
    return flush(*gpu.driver);
}

static Status launch_waves(Running& r) {
    Gpu& gpu = r.gpu;
    Wave wave;
    for (const JobPiece& piece : gpu.jobs.pieces) {
        if (wave.tiles > 0 && (piece.starts_window || piece.switches_half)) {
            TRY(launch_wave(r, wave, piece.starts_window, false));
            wave = {piece.starts_window ? piece.first : wave.window_first, piece.first, piece.first,
                    wave.first_tile + wave.tiles};
        }
        if (piece.switches_half) {
            gpu.jobs.transit_half = 1 - gpu.jobs.transit_half;
            TRY(await_freed(gpu.bus, gpu.jobs.transit_half));
        }
        const ExpertTask& task = *piece.task;
        const bool is_first = &piece == gpu.jobs.pieces.data() || (&piece)[-1].task != &task;
        if (is_first && (!task.slot || task.upload)) TRY(upload_expert(gpu.bus, piece.slot, *task.expert));
        wave.end += piece.count;
        wave.tiles += ceil_div(piece.count, r.tile_tokens);
        wave.largest_count = std::max(wave.largest_count, piece.count);
    }
    return launch_wave(r, wave, true, true);
}

static Status enqueue(Gpu& gpu, const ExpertJob& job) {
    Running r = {
        gpu,
        job,
        {&gpu.schedule, {job.workspace.data(), std::ssize(job.workspace)}, !job.short_spans, gpu.choice},
        job.workspace.data()};
    take_bytes(r.b.scratch, 2 * transit_half_bytes(gpu.jobs.limits));
    int64_t pairs = 0;
    for (const ExpertTask& task : job.tasks) pairs += task.count;
    const Expert& first = *job.tasks[0].expert;
    const int64_t experts = std::ssize(job.tasks);
    r.tile_tokens = r.has_outputs() ? std::min(ordered_tile_tokens(first.up.format, pairs / experts),
                                               ordered_tile_tokens(first.down.format, pairs / experts))
                                    : expert_tile_tokens(r.b, first, job.exact, pairs, experts);
    r.x = job.x;
    r.sum = job.y;
    if (!job.is_on_device) add_host_input(r);
    uint8_t* tables = take_bytes(r.b.scratch, table_bytes(job.x.rows * job.top_k));
    cut_pieces(r, begin_window(r));
    TRY(add_tables(r, tables));
    return launch_waves(r);
}

Status submit_job(void* self, const ExpertJob& job) {
    Gpu& gpu = gpu_of(self);
    TRY(gpu.failure);
    gpu.bus.has_long_work |= !job.short_spans;
    Status status = enqueue(gpu, job);
    if (!status.ok()) {
        gpu.schedule = {};
        const Status drained = drain(gpu.bus, "running experts");  // the next job reuses the pinned memory
        if (job.is_on_device || !drained.ok()) gpu.failure = status;
    }
    gpu.jobs.signals = !job.is_on_device;
    return status;
}

Status await_job(void* self, const float** sum) {
    Gpu& gpu = gpu_of(self);
    *sum = gpu.jobs.host_sum;
    TRY(gpu.failure);
    gpu.failure =
        gpu.jobs.signals ? await_signal(gpu.bus, gpu.bus.last_fence) : drain(gpu.bus, "running experts");
    return gpu.failure;
}

}  // namespace spillway
