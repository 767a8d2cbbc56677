// Opening a GPU, and the entries that keep nothing on it.
#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/move.h"
#include "base/os.h"

namespace spillway {

constexpr int64_t kSpareBytes = 512 << 20;  // of free VRAM, left to the runtime and the desktop
constexpr int64_t kRuntimeBytes = 768
                                  << 20;  // of --vram: the context, the kernels and their stacks, and graphs

Status usable_bytes(const Gpu& gpu, int64_t* bytes) {
    size_t free_bytes, total_bytes;
    TRY(checked(GPU(MemGetInfo)(&free_bytes, &total_bytes), "asking for the free VRAM"));
    *bytes = std::max<int64_t>(
        0, std::min(int64_t(free_bytes) - kSpareBytes, gpu.budget_bytes - gpu.layers.bytes));
    return {};
}

static Status read_rate(void* self, int64_t, double* rate) {
    constexpr int kPasses = 8;
    Gpu& gpu = gpu_of(self);
    const Queue& queue = gpu.bus.queue;
    int64_t bytes;
    TRY(usable_bytes(gpu, &bytes));
    bytes = std::clamp<int64_t>(bytes, 1 << 20, int64_t(2) << 30);
    DeviceMemory memory;
    TRY(allocate(bytes, &memory));
    TRY(checked(GPU(MemsetAsync)(memory.get(), 1, size_t(bytes), queue.stream), "filling memory"));
    const Launch launch = read_all(memory.get(), bytes);
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        const double start = now_seconds();
        for (int pass = 0; pass < kPasses; pass++)
            TRY(checked(launch.start(queue, launch, {}), "reading memory"));
        TRY(drain(gpu.bus, "reading memory"));
        *rate = std::max(*rate, double(kPasses * bytes) / (now_seconds() - start));
    }
    return {};
}

static Status matmul(void* self, const Tensor& y, const Tensor& x, const Weight& w, bool exact) {
    Gpu& gpu = gpu_of(self);
    const auto build = [&](Builder& b) {
        const MatmulOp op = {.x = take_tensor(b.scratch, x.rows, x.cols),
                             .y = {take_tensor(b.scratch, y.rows, y.cols)},
                             .w = {in_slot(w, take_bytes(b.scratch, slot_bytes(w)))},
                             .matrices = 1,
                             .exact = exact};
        add_matmul(b, op);
        return op;
    };
    Builder measured = {.many_tokens = x.rows > kShortSpanRows};
    build(measured);
    DeviceMemory memory;
    TRY(allocate(measured.scratch.peak_bytes, &memory));
    Schedule schedule;
    Builder b = {&schedule, {memory.get()}, measured.many_tokens};
    const MatmulOp op = build(b);

    std::vector<float> image(size_t(x.rows * std::max(op.x.stride, op.y[0].stride)));
    const Tensor x_image = {image.data(), x.rows, x.cols, op.x.stride},
                 y_image = {image.data(), y.rows, y.cols, op.y[0].stride};
    for (int64_t row = 0; row < x.rows; row++) std::copy_n(row_of(x, row), x.cols, row_of(x_image, row));
    TRY(upload(gpu.bus, bytes_of(op.x).data(), bytes_of(x_image)));
    TRY(upload(gpu.bus, const_cast<uint8_t*>(op.w[0].codes), {w}));
    TRY(checked(launch_all(schedule, gpu.bus.queue, nullptr), "launching a matmul"));
    Transfer result = {bytes_of(y_image).data(), bytes_of(op.y[0]).data(), std::ssize(bytes_of(y_image))};
    TRY(fetch(gpu.bus, {&result, 1}));
    for (int64_t row = 0; row < y.rows; row++) std::copy_n(row_of(y_image, row), y.cols, row_of(y, row));
    return {};
}

// Queued kernels may still use its memory, so a GPU that hangs keeps that.
static void close(void* self) {
    Gpu& gpu = gpu_of(self);
    if (gpu.bus.queue.stream) std::ignore = drain(gpu.bus, "closing");
    if (!gpu.bus.is_hung) delete &gpu;
}

static Status gpu_open(const DeviceSettings& settings, Device* device) {
    static const DeviceTable table = {
        .close = close,
        .run = nullptr,
        .matmul = matmul,
        .read_rate = read_rate,
        .measure = measure_jobs,
        .reserve = reserve_jobs,
        .accepts = [](void*, const Expert& expert) { return expert.gate.format == expert.up.format; },
        .submit = submit_job,
        .wait = await_job,
        .layers = &kGpuLayers,
        .share =
            [](void* self, Bytes memory) {
                return share(gpu_of(self).bus, {&memory, !memory.empty()}, 0);
            },
#ifndef SPILLWAY_HIP
        .share_files =
            [](void* self, std::span<const Bytes> ranges) {
                return share(gpu_of(self).bus, ranges, cudaHostRegisterReadOnly);
            },
#endif
        .sample = sample_rows,
    };
    int count = 0;
    TRY(checked(GPU(GetDeviceCount)(&count), "no usable GPU"));
    if (settings.gpu_index >= count)
        return fail("there is no GPU %d among these %d; --gpu counts from 0", settings.gpu_index, count);
    GpuProperties properties;
    TRY(checked(GPU(GetDeviceProperties)(&properties, settings.gpu_index), "no usable GPU"));
    *device = make_device(GPU_BACKEND, properties.name, table, new Gpu{settings.gpu_index});
    Gpu& gpu = gpu_of(device->self());
    Queue queue;
    TRY(checked(probe_kernels(&queue), properties.name));

    gpu.budget_bytes = settings.vram_bytes ? settings.vram_bytes - kRuntimeBytes : INT64_MAX;
    TRY(checked(GPU(StreamCreateWithFlags)(&queue.stream, GPU(StreamNonBlocking)), "creating a stream"));
    gpu.stream.reset(queue.stream);
    gpu.bus.timeout_seconds = settings.timeout_seconds;
    return bus_open(settings.pool, queue, &gpu.bus);
}

__attribute__((visibility("default"))) void spillway_open_backend(const DeviceSettings& settings,
                                                                  Device* device, Status* status) {
    *status = gpu_open(settings, device);
}

}  // namespace spillway
