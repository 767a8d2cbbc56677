// A GPU that holds layers. Kernels find positions and pages in tables that each pass uploads, so the
// launches of a short pass never change, and are replayed as a graph.
#include "backend/gpu/gpu.h"

namespace spillway {

constexpr size_t kMaxGraphs = 4096;

// Queued work runs only while none has failed.
template <class Work>
static void queue_work(void* self, const Work& work) {
    Gpu& gpu = gpu_of(self);
    if (gpu.failure.ok()) gpu.failure = work(gpu);
}

static void lay_out(Layers& layers, const DeviceLayout& layout, Arena& arena) {
    const auto take_aligned = [&](int64_t bytes) {
        return take_bytes(arena, round_up(bytes, kSlotAlignBytes));
    };
    layers.weights = {take_aligned(layout.weight_bytes), layout.weight_bytes};
    layers.arena = {layout.arena, take_aligned(mirrored_bytes(layout.arena))};
    layers.pages = {layout.pages, take_aligned(mirrored_bytes(layout.pages))};
    layers.fixed_blocks = {layout.fixed_blocks, take_aligned(mirrored_bytes(layout.fixed_blocks))};
    layers.scores = reinterpret_cast<float*>(take_aligned(layout.score_bytes));
    layers.batch_tables = {take_aligned(batch_table_bytes(layout)), size_t(batch_table_bytes(layout))};
}

static Status allocate_layers(void* self, const DeviceLayout& layout) {
    Gpu& gpu = gpu_of(self);
    gpu.layers = {};
    gpu.work = {};
    gpu.slots.reset();
    Arena measured;
    lay_out(gpu.layers, layout, measured);
    TRY(allocate(measured.peak_bytes, &gpu.layers.memory));
    gpu.layers.bytes = measured.peak_bytes;
    Arena arena = {gpu.layers.memory.get()};
    lay_out(gpu.layers, layout, arena);
    gpu.layers.batch_image.resize(gpu.layers.batch_tables.size());
    return {};
}

// Fills the tables' image, and returns its size.
static int64_t describe(Layers& layers, const Batch& batch) {
    Arena image = {layers.batch_image.data(), std::ssize(layers.batch_image)};
    const auto uploaded = [&]<class T>(T* p) {
        return reinterpret_cast<T*>(&layers.batch_tables[reinterpret_cast<uint8_t*>(p) - image.base]);
    };
    auto* score_stride = take<int64_t>(image, 1);
    auto* spans = take<Span>(image, std::ssize(batch.spans));
    auto* rows = take<BatchRow>(image, std::ssize(batch.tokens));
    *score_stride = batch.indexer.row_stride;
    layers.pass.score_stride = uploaded(score_stride);
    layers.pass.device_spans = uploaded(spans);
    layers.pass.rows = uploaded(rows);
    for (Span span : batch.spans) {
        const int64_t count = ceil_div(span.position + span.rows, kPageRows);
        auto* pages = take<uint8_t*>(image, count);
        for (int64_t i = 0; i < count; i++) pages[i] = on_device(layers.pages, span.pages[i]);
        span.pages = uploaded(pages);
        span.fixed = on_device(layers.fixed_blocks, span.fixed);
        *spans++ = span;
        for (int64_t row = span.first_row; row < span.first_row + span.rows; row++)
            rows[row] = {span, batch.tokens[row],
                         row < std::ssize(batch.output_rows) ? batch.output_rows[row] : 0};
    }
    return image.used_bytes;
}

static void begin(void* self, const Batch& batch, uint32_t kind) {
    queue_work(self, [&](Gpu& gpu) {
        Layers& layers = gpu.layers;
        const int64_t rows = std::ssize(batch.tokens), spans = std::ssize(batch.spans),
                      slice_rows = batch.indexer.slice_rows;
        layers.pass = {batch.spans,
                       has_only_short_spans(batch),
                       rows == spans,
                       slice_rows,
                       {0, kind, rows, spans, std::ssize(batch.output_rows), slice_rows}};
        return upload(gpu.bus, layers.batch_tables.data(),
                      std::span(layers.batch_image).first(describe(layers, batch)));
    });
}

static Status capture(Gpu& gpu, std::span<const Op> ops, Graph* graph) {
    const auto stream = gpu.bus.queue.stream;
    TRY(checked(GPU(StreamBeginCapture)(stream, GPU(StreamCaptureModeThreadLocal)), "recording a graph"));
    Status status = launch_ops(gpu, ops);
    GPU(Graph_t) recorded;
    TRY(checked(GPU(StreamEndCapture)(stream, &recorded), "recording a graph"));
    GPU(GraphExec_t) executable = nullptr;
    if (status.ok()) status = checked(gpu_instantiate(&executable, recorded), "recording a graph");
    (void)GPU(GraphDestroy)(recorded);
    graph->reset(executable);
    return status;
}

// A list is recorded when it comes a second time.
static Status run_ops(Gpu& gpu, std::span<const Op> ops) {
    Layers& layers = gpu.layers;
    layers.pass.key.index++;
    gpu.bus.has_long_work |= !layers.pass.is_short;
    if (!layers.pass.is_short) return launch_ops(gpu, ops);
    if (layers.graphs.size() > kMaxGraphs) layers.graphs.clear();
    const auto [entry, is_new] = layers.graphs.try_emplace(layers.pass.key);
    if (is_new) return launch_ops(gpu, ops);
    if (!entry->second) TRY(capture(gpu, ops, &entry->second));
    return checked(GPU(GraphLaunch)(entry->second.get(), gpu.bus.queue.stream), "replaying a graph");
}

static Transfer transfer_of(const Gpu& gpu, Bytes values) {
    return {values.data(), on_device(gpu.layers.arena, values.data()), std::ssize(values)};
}

static Status fetch_values(void* self, std::initializer_list<Bytes> values) {
    queue_work(self, [&](Gpu& gpu) {
        std::array<Transfer, 8> transfers;
        assert(values.size() <= transfers.size());
        std::ranges::transform(values, transfers.begin(),
                               [&](Bytes bytes) { return transfer_of(gpu, bytes); });
        return fetch(gpu.bus, std::span(transfers).first(values.size()));
    });
    Gpu& gpu = *static_cast<Gpu*>(self);
    TRY(gpu.failure);
    const int32_t layer = std::exchange(gpu.bus.words->damaged_layer, -1);
    return layer < 0 ? Status{} : damaged_router(layer);
}

static void copy(void* self, uint8_t* to, const uint8_t* from, int64_t bytes) {
    queue_work(self, [&](Gpu& gpu) {
        const auto located = [&](const uint8_t* p) {
            for (const Mirrored* m : {&gpu.layers.pages, &gpu.layers.fixed_blocks})
                if (holds(*m, p)) return on_device(*m, p);
            return const_cast<uint8_t*>(p);
        };
        return checked(GPU(MemcpyAsync)(located(to), located(from), size_t(bytes), GPU(MemcpyDefault),
                                        gpu.bus.queue.stream),
                       "copying state");
    });
}

static void fill_slots(void* self, std::span<const ExpertTask> tasks) {
    queue_work(self, [&](Gpu& gpu) {
        gpu.work.job_signals = false;  // so that a `wait` covers these
        TRY(mark_freed(gpu.bus, 0));
        TRY(await_freed(gpu.bus, 0));
        for (const ExpertTask& task : tasks) TRY(upload_expert(gpu.bus, task.slot, *task.expert));
        return Status{};
    });
}

static double upload_seconds(void* self) {
    const ExpertLane& lane = gpu_of(self).bus.lane;
    float milliseconds = 0;
    const Status status =
        checked(GPU(EventElapsedTime)(&milliseconds, lane.began.get(), lane.arrived.get()), "timing");
    return status.ok() ? milliseconds / 1e3 : 0;
}

const LayerTable kGpuLayers = {
    .measure = [](void* self, std::span<const Op> ops,
                  LayerNeeds* needs) { measure_ops(gpu_of(self), ops, needs); },
    .allocate = allocate_layers,
    .upload = [](void* self, std::span<const Op> ops) { return upload_weights(gpu_of(self), ops); },
    .begin = begin,
    .run = [](void* self,
              std::span<const Op> ops) { queue_work(self, [&](Gpu& gpu) { return run_ops(gpu, ops); }); },
    .send =
        [](void* self, Bytes values, bool add) {
            queue_work(self, [&](Gpu& gpu) { return send(gpu.bus, transfer_of(gpu, values), add); });
        },
    .fetch = fetch_values,
    .copy = copy,
    .fill = fill_slots,
    .upload_seconds = upload_seconds,
    .bus_rate = [](void* self, double* rate) { return measure_bus(gpu_of(self).bus, rate); },
};

}  // namespace spillway
