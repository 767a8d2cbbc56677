// A GPU as an expert device. Jobs come and go through pinned memory, and the fence is a word there that the
// last kernel writes, so a job whose experts are resident costs four launches and no copy or sync call.
#include <cstring>

#include "backend/gpu/kernels.h"
#include "backend/gpu/upload.h"
#include "base/os.h"
#include "device/device.h"

namespace spillway {

constexpr int64_t kTransitBytes = 128 << 20;      // for experts that only pass through; at least one fits
constexpr int64_t kRuntimeHostBytes = 256 << 20;  // an allowance for the driver's own use of RAM
constexpr int64_t kSpareBytes = 512 << 20;        // of free VRAM, left to the runtime and the desktop

// Where a job's tables lie, in pinned memory and again on the device.
struct Tables {
    Tile* tiles;
    int32_t *token_of, *number_of;
    float* weights;
};

struct Workspace {
    PinnedMemory pinned;
    uint8_t* host_tables;
    float *host_x, *host_sum;
    volatile uint32_t* fence;

    DeviceMemory memory;
    uint8_t* tables;
    Inputs x, hidden;
    float* outputs;
    unsigned* finished_blocks;
    std::span<uint8_t> transit;
};

struct Gpu {
    Pool* pool;
    int64_t budget_bytes;
    Stream stream;
    Queue queue;
    Uploader uploader;
    Workspace work;
    DeviceMemory slots;
    Fence last_fence;
};

static Gpu& gpu_of(void* self) { return *static_cast<Gpu*>(self); }

static Tables take_tables(Arena& arena, int64_t tiles, int64_t pairs) {
    return {take<Tile>(arena, tiles), take<int32_t>(arena, pairs), take<int32_t>(arena, pairs),
            take<float>(arena, pairs)};
}

// Room for `values` in `rows` rows, each padded to whole groups.
static Inputs take_inputs(Arena& arena, int64_t values, int64_t rows) {
    const int64_t padded = round_up(values + rows * kGroupCols, kGroupCols);
    return {take<float>(arena, padded), take<int8_t>(arena, padded), take<float>(arena, padded / kGroupCols),
            0};
}

static Inputs with_cols(Inputs inputs, int64_t cols) {
    inputs.stride = round_up(cols, kGroupCols);
    return inputs;
}

static void lay_out(Workspace& w, const JobLimits& limits, Arena& host, Arena& device) {
    Arena tables;
    take_tables(tables, limits.tasks + limits.pairs / kMaxTileTokens, limits.pairs);
    const int64_t table_bytes = round_up(tables.peak_bytes, sizeof(uint4));
    w.host_tables = take_bytes(host, table_bytes);
    w.host_x = take<float>(host, limits.row_values);
    w.host_sum = take<float>(host, limits.row_values);
    w.fence = take<uint32_t>(host, 1);

    const int64_t transit_bytes =
        limits.slot_bytes *
        std::clamp<int64_t>(kTransitBytes / std::max<int64_t>(limits.slot_bytes, 1), 1, limits.tasks);
    w.transit = {take_bytes(device, transit_bytes), size_t(transit_bytes)};
    w.tables = take_bytes(device, table_bytes);
    w.x = take_inputs(device, limits.row_values, limits.pairs);
    w.hidden = take_inputs(device, limits.hidden_values, limits.pairs);
    w.outputs = take<float>(device, limits.pair_values);
    w.finished_blocks = take<unsigned>(device, 1);
}

// `left_bytes` is what may be used, and afterwards what remains.
static Status workspace_open(const Gpu& gpu, const JobLimits& limits, int64_t* left_bytes, Workspace* w) {
    Arena host, device;
    lay_out(*w, limits, host, device);
    if (device.peak_bytes > *left_bytes)
        return fail("its workspace takes %s of VRAM, but only %s may be used; raise --vram or lower --step",
                    human_bytes(device.peak_bytes).c_str(), human_bytes(*left_bytes).c_str());
    *left_bytes -= device.peak_bytes;
    TRY(allocate(host.peak_bytes, &w->pinned));
    TRY(allocate(device.peak_bytes, &w->memory));
    host = {w->pinned.get()}, device = {w->memory.get()};
    lay_out(*w, limits, host, device);
    *w->fence = gpu.last_fence;
    return checked(GPU(MemsetAsync)(w->finished_blocks, 0, sizeof(unsigned), gpu.queue.stream),
                   "clearing memory");
}

static Status usable_bytes(const Gpu& gpu, int64_t* bytes) {
    size_t free_bytes, total_bytes;
    TRY(checked(GPU(MemGetInfo)(&free_bytes, &total_bytes), "asking for the free VRAM"));
    *bytes = std::clamp<int64_t>(int64_t(free_bytes) - kSpareBytes, 0,
                                 gpu.budget_bytes ? gpu.budget_bytes : INT64_MAX);
    return {};
}

static Status read_rate(void* self, int64_t, double* rate) {
    constexpr int kPasses = 8;
    const Gpu& gpu = gpu_of(self);
    int64_t bytes;
    TRY(usable_bytes(gpu, &bytes));
    bytes = std::clamp<int64_t>(bytes, 1 << 20, int64_t(2) << 30);
    DeviceMemory memory;
    TRY(allocate(bytes, &memory));
    TRY(checked(GPU(MemsetAsync)(memory.get(), 1, size_t(bytes), gpu.queue.stream), "filling memory"));
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        const double start = now_seconds();
        for (int pass = 0; pass < kPasses; pass++)
            TRY(checked(launch_read(gpu.queue, {memory.get(), bytes}), "reading memory"));
        TRY(checked(GPU(StreamSynchronize)(gpu.queue.stream), "reading memory"));
        *rate = std::max(*rate, double(kPasses * bytes) / (now_seconds() - start));
    }
    return {};
}

static Status survey(void* self, const JobLimits& limits, Capacity* capacity) {
    Workspace unplaced;
    Arena host, device;
    lay_out(unplaced, limits, host, device);
    capacity->host_bytes = host.peak_bytes + Uploader::kBuffers * Uploader::kBufferBytes + kRuntimeHostBytes;
    capacity->workspace_bytes = device.peak_bytes;
    return usable_bytes(gpu_of(self), &capacity->usable_bytes);
}

static Status reserve(void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots) {
    Gpu& gpu = gpu_of(self);
    gpu.work = {};
    gpu.slots.reset();
    int64_t left_bytes;
    TRY(usable_bytes(gpu, &left_bytes));
    TRY(workspace_open(gpu, limits, &left_bytes, &gpu.work));
    const int64_t bytes = std::min(wanted_bytes, left_bytes);
    if (bytes > 0) TRY(allocate(bytes, &gpu.slots));
    *slots = {gpu.slots.get(), size_t(bytes)};
    return {};
}

static Status stage_inputs(Gpu& gpu, const Workspace& w, const Tensor& x, int64_t table_bytes) {
    parallel_rows(*gpu.pool, x.rows, x.cols,
                  [&](int64_t row) { std::copy_n(row_of(x, row), x.cols, w.host_x + row * x.cols); });
    const StageArguments arguments = {w.host_x,
                                      x.rows,
                                      x.cols,
                                      with_cols(w.x, x.cols),
                                      reinterpret_cast<uint4*>(w.host_tables),
                                      reinterpret_cast<uint4*>(w.tables),
                                      ceil_div(table_bytes, sizeof(uint4))};
    return checked(launch_stage(gpu.queue, arguments), "staging the inputs");
}

static Tile* add_tiles(Tile* next, const uint8_t* slot, int32_t first, int32_t count) {
    for (int32_t done = 0; done < count; done += kMaxTileTokens)
        *next++ = {slot, first + done, std::min(kMaxTileTokens, count - done)};
    return next;
}

// Experts that pass through take the transit slots in turn; a wave ends when those run out.
struct Transit {
    std::span<uint8_t> memory;
    int64_t used_bytes = 0;
};

static bool starts_wave(const Transit& transit, const ExpertTask& task) {
    return !task.slot && transit.used_bytes + slot_bytes(*task.expert) > std::ssize(transit.memory);
}

static uint8_t* slot_for(Transit& transit, const ExpertTask& task) {
    if (task.slot) return task.slot;
    if (starts_wave(transit, task)) transit.used_bytes = 0;
    return &transit.memory[std::exchange(transit.used_bytes, transit.used_bytes + slot_bytes(*task.expert))];
}

static void fill_tables(const Tables& tables, const ExpertJob& job, Transit transit) {
    std::copy_n(job.weights, job.x.rows * job.top_k, tables.weights);
    std::fill_n(tables.number_of, job.x.rows * job.top_k, -1);
    Tile* tile = tables.tiles;
    for (int32_t number = 0; const ExpertTask& task : job.tasks) {
        tile = add_tiles(tile, slot_for(transit, task), number, task.count);
        for (const int32_t pair : std::span(job.pairs + task.first, task.count)) {
            tables.token_of[number] = pair / int32_t(job.top_k);
            tables.number_of[pair] = number++;
        }
    }
}

static Status launch_wave(const Gpu& gpu, const ExpertJob& job, Tile* tiles, const int32_t* token_of,
                          const TileRun& run) {
    const Workspace& w = gpu.work;
    const Expert offsets = in_slot(*job.tasks[0].expert, nullptr);
    const Inputs x = with_cols(w.x, job.x.cols), hidden = with_cols(w.hidden, offsets.gate.rows);
    TRY(checked(launch_gate_up(gpu.queue,
                               {tiles, token_of, offsets.gate, offsets.up, job.activation, x, hidden}, run),
                "launching gate and up"));
    return checked(
        launch_down(gpu.queue, {tiles, offsets.down, hidden, w.outputs, int32_t(hidden.stride / kGroupCols)},
                    run),
        "launching down");
}

static Status enqueue(Gpu& gpu, const ExpertJob& job) {
    const Workspace& w = gpu.work;
    int64_t tile_count = 0;
    for (const ExpertTask& task : job.tasks) tile_count += ceil_div(task.count, kMaxTileTokens);
    Arena host = {w.host_tables}, device = {w.tables};
    fill_tables(take_tables(host, tile_count, job.x.rows * job.top_k), job, {w.transit});
    const Tables tables = take_tables(device, tile_count, job.x.rows * job.top_k);
    TRY(stage_inputs(gpu, w, job.x, host.used_bytes));

    Transit transit = {w.transit};
    Tile* wave = tables.tiles;
    TileRun run = {0, 0, job.exact};
    for (const ExpertTask& task : job.tasks) {
        if (starts_wave(transit, task)) {
            TRY(launch_wave(gpu, job, wave, tables.token_of, run));
            wave += std::exchange(run, {0, 0, job.exact}).tiles;
        }
        uint8_t* slot = slot_for(transit, task);
        if (!task.slot || task.upload)
            TRY(upload(gpu.uploader, slot, {task.expert->gate, task.expert->up, task.expert->down}));
        run.tiles += ceil_div(task.count, kMaxTileTokens);
        run.largest_count = std::max(run.largest_count, task.count);
    }
    TRY(launch_wave(gpu, job, wave, tables.token_of, run));
    return checked(
        launch_sum(gpu.queue, {w.outputs, tables.number_of, tables.weights, job.x.rows, job.x.cols, job.top_k,
                               w.host_sum, w.finished_blocks, w.fence, ++gpu.last_fence}),
        "launching the sum");
}

static Status submit(void* self, const ExpertJob& job, Fence* fence) {
    Gpu& gpu = gpu_of(self);
    Status status = enqueue(gpu, job);
    if (!status.ok())
        (void)GPU(StreamSynchronize)(gpu.queue.stream);  // the next job reuses the pinned memory
    *fence = gpu.last_fence;
    return status;
}

static Status wait(void* self, Fence fence, const float** sum) {
    const Gpu& gpu = gpu_of(self);
    const auto passed = [&] { return *gpu.work.fence == fence; };
    while (!spin_until(passed, 1e-3)) {
        const GPU(Error_t) state = GPU(StreamQuery)(gpu.queue.stream);
        if (state != GPU(ErrorNotReady)) TRY(checked(state, "running experts"));
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    *sum = gpu.work.host_sum;
    return {};
}

static bool accepts(void*, const Expert& expert) { return expert.gate.format == expert.up.format; }

static Status matmul(void* self, const Tensor& y, const Tensor& x, const Weight& weight, bool exact) {
    Gpu& gpu = gpu_of(self);
    const int64_t rows = x.rows;
    const JobLimits limits = {rows, 1, rows * std::max(x.cols, y.cols), 0, rows * y.cols, slot_bytes(weight)};
    Workspace w;
    int64_t left_bytes;
    TRY(usable_bytes(gpu, &left_bytes));
    TRY(workspace_open(gpu, limits, &left_bytes, &w));

    const int64_t tiles =
        add_tiles(reinterpret_cast<Tile*>(w.host_tables), w.transit.data(), 0, int32_t(rows)) -
        reinterpret_cast<Tile*>(w.host_tables);
    TRY(stage_inputs(gpu, w, x, tiles * sizeof(Tile)));
    TRY(upload(gpu.uploader, w.transit.data(), {weight}));  // a copy between them keeps `down` behind `stage`
    const DownArguments arguments = {reinterpret_cast<Tile*>(w.tables), in_slot(weight, nullptr),
                                     with_cols(w.x, x.cols), w.outputs};
    TRY(checked(launch_down(gpu.queue, arguments, {tiles, int32_t(rows), exact}), "launching a matmul"));
    TRY(checked(GPU(MemcpyAsync)(w.host_sum, w.outputs, rows * y.cols * sizeof(float),
                                 GPU(MemcpyDeviceToHost), gpu.queue.stream),
                "reading a result"));
    TRY(checked(GPU(StreamSynchronize)(gpu.queue.stream), "running a matmul"));
    for (int64_t row = 0; row < rows; row++) std::copy_n(w.host_sum + row * y.cols, y.cols, row_of(y, row));
    return {};
}

static Status gpu_open(const DeviceSettings& settings, Device* device) {
    static const DeviceTable table = {
        .close = [](void* self) { delete &gpu_of(self); },
        .run = nullptr,
        .matmul = matmul,
        .read_rate = read_rate,
        .survey = survey,
        .reserve = reserve,
        .accepts = accepts,
        .submit = submit,
        .wait = wait,
    };
    GpuProperties properties;
    TRY(checked(GPU(GetDeviceProperties)(&properties, 0), "no usable GPU"));
    *device = make_device(GPU_BACKEND, properties.name, table, new Gpu{settings.pool, settings.vram_bytes});
    Gpu& gpu = gpu_of(device->self());
    TRY(checked(probe_kernels(&gpu.queue), properties.name));
    TRY(checked(GPU(StreamCreateWithFlags)(&gpu.queue.stream, GPU(StreamNonBlocking)), "creating a stream"));
    gpu.stream.reset(gpu.queue.stream);
    return uploader_open(gpu.pool, gpu.queue.stream, &gpu.uploader);
}

__attribute__((visibility("default"))) void spillway_open_backend(const DeviceSettings& settings,
                                                                  Device* device, Status* status) {
    *status = gpu_open(settings, device);
}

}  // namespace spillway
