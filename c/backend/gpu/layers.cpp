// A GPU that holds layers. Kernels find positions and pages in tables that each pass uploads, so the launches
// of a short pass never change, and are replayed as a graph.
#include "backend/gpu/gpu.h"

namespace spillway {

// Queued work runs only while none has failed.
template <class Work>
static void queue_work(void* self, const Work& work) {
    Gpu& gpu = gpu_of(self);
    if (gpu.failure.ok()) gpu.failure = work(gpu);
}

static Status allocate_mapped(void* self, int64_t bytes, uint8_t** memory) {
    PinnedMemory& mapped = gpu_of(self).mapped.emplace_back();
    TRY(allocate(bytes, &mapped));
    *memory = mapped.get();
    return {};
}

// Fills the image of the tables, and returns its size. The lists of pages come last, for their lengths vary.
static int64_t describe(Pass& pass, std::span<const Batch> batches) {
    Arena image = {pass.table_image.data(), std::ssize(pass.table_image)}, lists = image;
    const auto uploaded = [&]<class T>(T* p) {
        return reinterpret_cast<T*>(pass.memory.tables.data() + (reinterpret_cast<uint8_t*>(p) - image.base));
    };
    const auto take_tables = [](Arena& arena, const Batch& batch) {
        auto* score_stride = take<int64_t>(arena, 1);
        auto* spans = take<Span>(arena, std::ssize(batch.spans));
        return std::tuple(score_stride, spans, take<BatchRow>(arena, std::ssize(batch.tokens)));
    };
    for (const Batch& batch : batches) take_tables(lists, batch);
    pass.batches.clear();
    for (const Batch& batch : batches) {
        auto [score_stride, spans, rows] = take_tables(image, batch);
        *score_stride = batch.indexer.row_stride;
        pass.batches.push_back({batch.spans, batch.is_short, batch.tokens.size() == batch.spans.size(),
                                batch.indexer.slice_rows, batch.indexer.scores, uploaded(score_stride),
                                uploaded(rows), uploaded(spans)});
        for (Span span : batch.spans) {
            const int64_t count = ceil_div(span.position + span.rows, kPageRows);
            auto* pages = take<uint8_t*>(lists, count);
            std::copy_n(span.pages, count, pages);
            span.pages = uploaded(pages);
            *spans++ = span;
            for (int64_t row = span.first_row; row < span.first_row + span.rows; row++)
                rows[row] = {span, batch.tokens[row],
                             row < std::ssize(batch.output_rows) ? batch.output_rows[row] : 0};
        }
    }
    return lists.used_bytes;
}

static void begin(void* self, std::span<const Batch> batches, const PassMemory& memory) {
    queue_work(self, [&](Gpu& gpu) {
        Pass& pass = gpu.pass;
        pass.memory = memory;
        pass.table_image.resize(std::max(pass.table_image.size(), memory.tables.size()));
        return upload(gpu.bus, memory.tables.data(),
                      std::span(pass.table_image).first(describe(pass, batches)));
    });
}

static Status launch_segments(Gpu& gpu, std::span<const Segment> segments) {
    for (const Segment& segment : segments) TRY(launch_segment(gpu, segment));
    return {};
}

static Status capture(Gpu& gpu, std::span<const Segment> segments, Launches* launches) {
    const auto stream = gpu.bus.queue.stream;
    TRY(checked(GPU(StreamBeginCapture)(stream, GPU(StreamCaptureModeThreadLocal)), "recording a graph"));
    Status status = launch_segments(gpu, segments);
    GPU(Graph_t) recorded;
    TRY(checked(GPU(StreamEndCapture)(stream, &recorded), "recording a graph"));
    GPU(GraphExec_t) executable = nullptr;
    if (status.ok()) status = checked(gpu_instantiate(&executable, recorded), "recording a graph");
    (void)GPU(GraphDestroy)(recorded);
    *launches = {executable, {[](void* graph) { (void)GPU(GraphExecDestroy)(GPU(GraphExec_t)(graph)); }}};
    return status;
}

static void run(void* self, std::span<const Segment> segments, Launches* launches) {
    queue_work(self, [&](Gpu& gpu) {
        if (!launches) return launch_segments(gpu, segments);
        if (!*launches) TRY(capture(gpu, segments, launches));
        return checked(GPU(GraphLaunch)(GPU(GraphExec_t)(launches->get()), gpu.bus.queue.stream),
                       "replaying a graph");
    });
}

static Status fetch_values(void* self, std::span<const Transfer> transfers) {
    queue_work(self, [&](Gpu& gpu) { return fetch(gpu.bus, transfers); });
    Gpu& gpu = *static_cast<Gpu*>(self);
    TRY(gpu.failure);
    const int32_t layer = std::exchange(gpu.bus.words->damaged_layer, -1);
    return layer < 0 ? Status{} : damaged_router(layer);
}

static void copy(void* self, uint8_t* to, const uint8_t* from, int64_t bytes) {
    queue_work(self, [&](Gpu& gpu) {
        return checked(GPU(MemcpyAsync)(to, from, size_t(bytes), GPU(MemcpyDefault), gpu.bus.queue.stream),
                       "copying");
    });
}

static Status await_post(void* self, const volatile uint32_t& posted) {
    queue_work(self, [&](Gpu& gpu) { return await_word(gpu.bus, posted, 1); });
    return static_cast<Gpu*>(self)->failure;
}

static Status check(void* self) {
    queue_work(self, [](Gpu& gpu) { return drain(gpu.bus, "running kernels"); });
    Gpu& gpu = *static_cast<Gpu*>(self);
    gpu.bus.words->damaged_layer = -1;
    return gpu.failure;
}

static void fill_slots(void* self, std::span<const ExpertTask> tasks, bool after_ops) {
    queue_work(self, [&](Gpu& gpu) {
        if (after_ops) TRY(await_kernels(gpu.bus));
        for (const ExpertTask& task : tasks) TRY(upload_expert(gpu.bus, task.slot, *task.expert));
        return mark_filled(gpu.bus);
    });
}

static Status open_fills(void* self, int64_t most, int64_t* count) {
    queue_work(self, [&](Gpu& gpu) { return count_open_fills(gpu.bus, most, count); });
    return static_cast<Gpu*>(self)->failure;
}

const LayerTable kGpuLayers = {
    .scratch_bytes = measure_scratch,
    .allocate_mapped = allocate_mapped,
    .upload = [](void* self, uint8_t* slot,
                 std::span<const Weight> matrices) { return upload(gpu_of(self).bus, slot, matrices); },
    .begin = begin,
    .run = run,
    .send =
        [](void* self, const Transfer& transfer) {
            queue_work(self, [&](Gpu& gpu) { return send(gpu.bus, transfer); });
        },
    .fetch = fetch_values,
    .copy = copy,
    .await_post = await_post,
    .check = check,
    .fill = fill_slots,
    .open_fills = open_fills,
    .bus_rate = [](void* self, double* rate) { return measure_bus(gpu_of(self).bus, rate); },
};

}  // namespace spillway
