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
    Gpu& gpu = gpu_of(self);
    Memory& mapped = gpu.allocations.emplace_back();
    TRY(allocate(*gpu.driver, Side::host, bytes, &mapped));
    *memory = mapped.get();
    return {};
}

// Fills the image of the tables, and returns its size. The lists of pages come last, for their lengths vary.
static int64_t describe(const Driver& driver, Pass& pass, std::span<const Batch> batches) {
    Arena image = {pass.table_image.data(), std::ssize(pass.table_image)}, lists = image;
    const auto uploaded = [&]<class T>(T* p) {
        return reinterpret_cast<T*>(pass.memory.tables.data() + (reinterpret_cast<uint8_t*>(p) - image.base));
    };
    const auto take_tables = [](Arena& arena, const Batch& batch) {
        auto* score_stride = take<int64_t>(arena, 1);
        auto* spans = take<BatchRow>(arena, std::ssize(batch.spans));
        return std::tuple(score_stride, spans, take<BatchRow>(arena, std::ssize(batch.tokens)));
    };
    for (const Batch& batch : batches) take_tables(lists, batch);
    pass.batches.clear();
    for (const Batch& batch : batches) {
        auto [score_stride, spans, rows] = take_tables(image, batch);
        *score_stride = batch.indexer.row_stride;
        pass.batches.push_back({batch.spans, batch.is_short, batch.tokens.size() == batch.spans.size(),
                                std::ssize(batch.tokens), batch.indexer.slice_rows, batch.indexer.scores,
                                uploaded(score_stride), uploaded(rows), uploaded(spans)});
        for (const Span& span : batch.spans) {
            const int64_t count = ceil_div(span.position + span.rows, kPageRows);
            auto* pages = take<int64_t>(lists, count);
            for (int64_t i = 0; i < count; i++) pages[i] = intptr_t(device_address(driver, span.pages[i]));
            BatchRow about = {uploaded(pages),     device_address(driver, span.fixed),
                              int(span.first_row), int(span.rows),
                              int(span.position),  int(span.committed),
                              span.speculative};
            *spans++ = about;
            for (int64_t row = span.first_row; row < span.first_row + span.rows; row++) {
                about.token = batch.tokens[row];
                about.output_row = row < std::ssize(batch.output_rows) ? batch.output_rows[row] : 0;
                rows[row] = about;
            }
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
                      std::span(pass.table_image).first(describe(*gpu.driver, pass, batches)));
    });
}

static Status launch_segments(Gpu& gpu, std::span<const Segment> segments) {
    for (const Segment& segment : segments) TRY(launch_segment(gpu, segment));
    return {};
}

static Status capture(Gpu& gpu, std::span<const Segment> segments, Launches* launches) {
    TRY(begin_graph(*gpu.driver));
    Status status = launch_segments(gpu, segments);
    TRY(end_graph(*gpu.driver, launches));
    if (!status.ok()) launches->reset();
    return status;
}

static void run(void* self, std::span<const Segment> segments, Launches* launches) {
    queue_work(self, [&](Gpu& gpu) {
        if (launches && !*launches) TRY(capture(gpu, segments, launches));
        TRY(launches ? start_graph(*gpu.driver, *launches) : launch_segments(gpu, segments));
        return flush(*gpu.driver);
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
        const Transfer down = {to, const_cast<uint8_t*>(from), bytes};
        if (!can_copy(*gpu.driver, to)) return fetch(gpu.bus, {&down, 1});
        if (!can_copy(*gpu.driver, from)) return upload(gpu.bus, to, std::span(from, size_t(bytes)));
        return start_copy(*gpu.driver, Lane::kernels, to, from, bytes);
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
    .take_answers = [](void* self) { take_answers(*static_cast<Gpu*>(self)->driver); },
    .check = check,
    .fill = fill_slots,
    .open_fills = open_fills,
    .bus_rate = [](void* self, double* rate) { return measure_bus(gpu_of(self).bus, rate); },
    .decline = [](void* self, FastKernels kernels) { gpu_of(self).choice.declined = kernels; },
    .only_compile = [](void* self, bool is_on) { gpu_of(self).schedule.only_compiles = is_on; },
    .map_files = map_files,
};

}  // namespace spillway
