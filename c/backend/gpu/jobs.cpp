// The chain's expert jobs. They come and go through pinned memory, and the fence is a word there that the
// last kernel writes, so a job whose experts are resident needs no copy or sync call.
#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/move.h"

namespace spillway {

constexpr int64_t kWaveBytes = 64 << 20;          // of experts that only pass through; at least one fits
constexpr int64_t kRuntimeHostBytes = 256 << 20;  // an allowance for the driver's own use of RAM
constexpr int64_t kFloatBytes = sizeof(float);

// A job's tables lie in pinned memory, and again on the device.
struct Tables {
    PairTables pairs;
    float* weights;
};

static Tables take_tables(Arena& arena, int64_t tiles, int64_t pairs) {
    return {take_pair_tables(arena, tiles, pairs), take<float>(arena, pairs)};
}

static void lay_out(Workspace& w, const JobLimits& limits, Arena& host, Arena& device) {
    Arena tables;
    take_tables(tables, limits.tasks + limits.pairs / kFewestTileTokens, limits.pairs);
    w.host_tables = take_bytes(host, tables.peak_bytes);
    w.host_x = take<float>(host, limits.row_values);
    w.host_sum = take<float>(host, limits.row_values);

    // x twice, the hidden values and the outputs, with what aligns their rows. An ExpertsOp needs no more.
    const int64_t floats =
        limits.row_values * 3 / 2 + limits.hidden_values + limits.pair_values + 8 * limits.pairs;
    const int64_t scratch_bytes = round_up(
        std::max(limits.scratch_bytes, tables.peak_bytes + floats * kFloatBytes + 1024), kSlotAlignBytes);
    const int64_t transit_bytes =
        2 * limits.slot_bytes *
        std::min(std::max<int64_t>(kWaveBytes / std::max<int64_t>(limits.slot_bytes, 1), 1), limits.tasks);
    w.scratch = {take_bytes(device, scratch_bytes), size_t(scratch_bytes)};
    w.transit = {take_bytes(device, transit_bytes), size_t(transit_bytes)};
}

Status measure_jobs(void* self, const JobLimits& limits, Capacity* capacity) {
    Workspace unplaced;
    Arena host, device;
    lay_out(unplaced, limits, host, device);
    capacity->host_bytes = host.peak_bytes + Bus::kBuffers * Bus::kBufferBytes + kRuntimeHostBytes;
    capacity->workspace_bytes = device.peak_bytes;
    return usable_bytes(gpu_of(self), &capacity->usable_bytes);
}

Status reserve_jobs(void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots) {
    Gpu& gpu = gpu_of(self);
    Workspace& w = gpu.work = {};
    gpu.slots.reset();
    gpu.layers.graphs.clear();  // they have the scratch's addresses
    int64_t left_bytes;
    TRY(usable_bytes(gpu, &left_bytes));
    Arena host, device;
    lay_out(w, limits, host, device);
    if (device.peak_bytes > left_bytes && !gpu.layers.memory)  // a layer's GPU's plan has counted it
        return fail("its workspace takes %s of VRAM, but only %s may be used; raise --vram or lower --step",
                    human_bytes(device.peak_bytes).c_str(), human_bytes(left_bytes).c_str());
    const int64_t bytes = std::clamp<int64_t>(left_bytes - device.peak_bytes, 0, wanted_bytes);
    TRY(allocate(host.peak_bytes, &w.pinned));
    TRY(allocate(device.peak_bytes, &w.memory));
    host = {w.pinned.get()};
    device = {w.memory.get()};
    lay_out(w, limits, host, device);
    if (bytes > 0) TRY(allocate(bytes, &gpu.slots));
    *slots = {gpu.slots.get(), size_t(bytes)};
    return {};
}

// Experts that pass through take the slots of one half in turn. A wave ends when those run out, and the next
// fills the other half while this one is multiplied.
struct Transit {
    std::span<uint8_t> memory;
    int half = 0;
    int64_t used_bytes = 0;
};

static bool starts_wave(const Transit& transit, const ExpertTask& task) {
    return !task.slot && transit.used_bytes + slot_bytes(*task.expert) > std::ssize(transit.memory) / 2;
}

static uint8_t* slot_for(Transit& transit, const ExpertTask& task) {
    if (task.slot) return task.slot;
    if (starts_wave(transit, task)) transit = {transit.memory, 1 - transit.half};
    return &transit.memory[transit.half * transit.memory.size() / 2 +
                           std::exchange(transit.used_bytes, transit.used_bytes + slot_bytes(*task.expert))];
}

static void fill_tables(const Tables& tables, const ExpertJob& job, int32_t tile_tokens, Transit transit) {
    std::copy_n(job.weights, job.x.rows * job.top_k, tables.weights);
    std::fill_n(tables.pairs.number_of, job.x.rows * job.top_k, -1);
    Tile* tile = tables.pairs.tiles;
    for (int32_t number = 0; const ExpertTask& task : job.tasks) {
        const uint8_t* slot = slot_for(transit, task);
        for (int32_t done = 0; done < task.count; done += tile_tokens)
            *tile++ = {slot, number + done, std::min(tile_tokens, task.count - done)};
        for (const int32_t pair : std::span(job.pairs + task.first, task.count)) {
            tables.pairs.token_of[number] = pair / int32_t(job.top_k);
            tables.pairs.number_of[pair] = number++;
        }
    }
}

struct Inputs {  // on the device
    Tables tables;
    Access table_access;
    Tensor x, y;
};

static Tensor in_device_arena(const Gpu& gpu, const Tensor& t) {
    return {reinterpret_cast<float*>(on_device(gpu.layers.arena, t.data)), t.rows, t.cols, t.stride};
}

static Inputs add_inputs(Gpu& gpu, Builder& b, const ExpertJob& job, int32_t tile_tokens) {
    const Workspace& w = gpu.work;
    const int64_t rows = job.x.rows, cols = job.x.cols, pairs = rows * job.top_k;
    int64_t tiles = 0;
    for (const ExpertTask& task : job.tasks) tiles += ceil_div(task.count, tile_tokens);
    Arena host = {w.host_tables};
    fill_tables(take_tables(host, tiles, pairs), job, tile_tokens, {w.transit});
    Inputs in = {take_tables(b.scratch, tiles, pairs), access_of(b.scratch.base, host.used_bytes, false)};
    Moves moves = {.moves = {move_of(b.scratch.base, w.host_tables, host.used_bytes)}, .count = 1};
    Footprint footprint;
    note(footprint, access_of(b.scratch.base, host.used_bytes, true));
    if (job.device_y.data) {
        in.x = in_device_arena(gpu, job.x);
        in.y = in_device_arena(gpu, job.device_y);
        if (job.continues) in.y = {take<float>(b.scratch, rows * cols), rows, cols, cols};  // in x's room
    } else {
        parallel_rows(*gpu.bus.pool, rows, cols,
                      [&](int64_t row) { std::copy_n(row_of(job.x, row), cols, w.host_x + row * cols); });
        in.x = {w.host_x, rows, cols, cols};
        in.y = {w.host_sum, rows, cols, cols};
    }
    if (in.x.data == w.host_x &&
        !uses_tensor_cores(b, *job.tasks[0].expert, job.exact)) {  // staging reads it only once
        in.x.data = take<float>(b.scratch, rows * cols);
        moves.moves[moves.count++] = move_of(in.x.data, w.host_x, rows * cols * kFloatBytes);
        note(footprint, in.x, true);
    }
    if (const Moves::Move& tables = moves.moves[0]; rows == 1 && moves.count == 1)
        add_row_op(gpu.schedule, footprint, 1, WordsOp{tables.to, tables.from, int(tables.words)});
    else
        add_launch(gpu.schedule, footprint, move_words(moves));
    return in;
}

static void add_to_earlier_sum(Gpu& gpu, const ExpertJob& job, const Tensor& sum) {
    const ScaleOp op = {in_device_arena(gpu, job.device_y), sum, 1, true};
    Footprint footprint;
    note(footprint, op.y, true);
    note(footprint, op.x, false);
    add_row_op(gpu.schedule, footprint, op.y.rows, op);
}

static bool needs_upload(const ExpertTask& task) { return !task.slot || task.upload; }

// Uploads the experts and launches their matmuls, but for the last wave's, which stay in the schedule.
static Status add_waves(Gpu& gpu, Builder& b, const ExpertJob& job, const Inputs& in,
                        const ExpertWork& work) {
    const Workspace& w = gpu.work;
    ExpertTiles wave = {in.tables.pairs.tiles, in.tables.pairs.token_of};
    int64_t tiles = 0, largest_count = 0;
    const auto end_wave = [&] {
        const Tile* on_host =
            reinterpret_cast<const Tile*>(w.host_tables) + (wave.tiles - in.tables.pairs.tiles);
        wave.are_carried = job.x.rows == 1 && job.top_k <= ExpertTiles::kMostCarried;
        if (wave.are_carried) {
            std::copy_n(on_host, tiles, wave.carried);
            wave.token_of = nullptr;
        }
        add_expert_gemms(b, work, wave, in.table_access, tiles, std::exchange(largest_count, 0));
        wave.tiles += std::exchange(tiles, 0);
        return await_experts(gpu.bus);
    };
    Transit transit = {w.transit};
    for (const ExpertTask& task : job.tasks) {
        if (starts_wave(transit, task)) {
            TRY(end_wave());
            TRY(checked(launch_all(gpu.schedule, gpu.bus.queue, nullptr), "launching experts"));
            TRY(mark_freed(gpu.bus, transit.half));
            TRY(await_freed(gpu.bus, 1 - transit.half));
        }
        uint8_t* slot = slot_for(transit, task);
        if (needs_upload(task)) TRY(upload_expert(gpu.bus, slot, *task.expert));
        tiles += ceil_div(task.count, work.tile_tokens);
        largest_count = std::max<int64_t>(largest_count, task.count);
    }
    return end_wave();
}

static Status enqueue(Gpu& gpu, const ExpertJob& job) {
    const Workspace& w = gpu.work;
    const Expert& first = *job.tasks[0].expert;
    if (std::ranges::any_of(job.tasks, needs_upload))
        TRY(checked(GPU(EventRecord)(gpu.bus.lane.began.get(), gpu.bus.lane.stream.get()), "uploading"));
    Builder b = {&gpu.schedule,
                 {w.scratch.data(), std::ssize(w.scratch)},
                 !job.short_spans && job.x.rows > kShortSpanRows};
    const int tile_tokens = expert_tile_tokens(b, first, job.exact, job.tasks[job.tasks.size() / 2].count);
    const Inputs in = add_inputs(gpu, b, job, tile_tokens);
    const ExpertWork work = begin_experts(b, in.x, in_slot(first, nullptr), job.activation, job.exact,
                                          tile_tokens, {nullptr, job.x.rows * job.top_k});
    TRY(add_waves(gpu, b, job, in, work));
    add_expert_sum(b, {in.y, work.outputs, in.tables.pairs.number_of, in.tables.weights, int(job.top_k)},
                   in.table_access);
    if (job.device_y.data && job.continues) add_to_earlier_sum(gpu, job, in.y);
    return checked(
        launch_all(gpu.schedule, gpu.bus.queue, nullptr, job.device_y.data ? Signal{} : next_signal(gpu.bus)),
        "launching experts");
}

Status submit_job(void* self, const ExpertJob& job, Fence* fence) {
    Gpu& gpu = gpu_of(self);
    TRY(gpu.failure);
    gpu.bus.has_long_work |= !job.short_spans;
    Status status = enqueue(gpu, job);
    if (!status.ok()) {
        gpu.schedule = {};
        const Status drained = drain(gpu.bus, "running experts");  // the next job reuses the pinned memory
        if (gpu.layers.memory || !drained.ok()) gpu.failure = status;
    }
    gpu.work.job_signals = !job.device_y.data;
    *fence = gpu.bus.last_fence;
    return status;
}

Status await_job(void* self, Fence fence, const float** sum) {
    Gpu& gpu = gpu_of(self);
    *sum = gpu.work.host_sum;
    TRY(gpu.failure);
    return gpu.failure =
               gpu.work.job_signals ? await_signal(gpu.bus, fence) : drain(gpu.bus, "running experts");
}

}  // namespace spillway
