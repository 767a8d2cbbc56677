// Opening a GPU, and the entries that keep nothing on it.
#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/move.h"
#include "base/os.h"

namespace spillway {

constexpr int64_t kSpareBytes = 512 << 20;  // of free VRAM, left to the runtime and the desktop
constexpr int64_t kRuntimeBytes = 768
                                  << 20;  // of --vram: the context, the kernels and their stacks, and graphs

constexpr int64_t kRuntimeHostBytes = 256 << 20;  // an allowance for the driver's own use of RAM

static Status measure(void* self, const JobLimits& limits, Capacity* capacity) {
    Jobs unplaced = {limits};
    Arena host;
    lay_out_staging(unplaced, host);
    *capacity = {host.peak_bytes + Bus::kBuffers * Bus::kBufferBytes + kRuntimeHostBytes,
                 round_up(limits.sample_bytes, kSlotAlignBytes), static_cast<Gpu*>(self)->budget_bytes};
    return {};
}

// It takes all that is wanted, which a plan has counted, or fails.
static Status reserve(void* self, const JobLimits& limits, int64_t wanted_bytes, Bytes* memory) {
    Gpu& gpu = gpu_of(self);
    TRY(kGpuLayers.check(self));
    gpu.memory.reset();
    gpu.mapped.clear();
    gpu.pass = {};
    gpu.jobs = {limits};
    const int64_t sample_bytes = round_up(limits.sample_bytes, kSlotAlignBytes),
                  bytes = std::clamp<int64_t>(gpu.budget_bytes - sample_bytes, 0, wanted_bytes);
    Arena measured;
    lay_out_staging(gpu.jobs, measured);
    TRY(allocate(measured.peak_bytes, &gpu.jobs.staging));
    Arena host = {gpu.jobs.staging.get()};
    lay_out_staging(gpu.jobs, host);
    TRY(allocate(std::max<int64_t>(1, sample_bytes + bytes), &gpu.memory));
    gpu.reserved_bytes = sample_bytes + bytes;
    gpu.sample_scratch = {gpu.memory.get(), size_t(sample_bytes)};
    *memory = {gpu.memory.get() + sample_bytes, size_t(bytes)};
    return {};
}

static Status pin_ranges(void* self, std::span<const Bytes> ranges, unsigned flags,
                         std::vector<Bytes>* pinned) {
    Bus& bus = gpu_of(self).bus;
    Status status = pin(bus, ranges, flags);
    *pinned = bus.pinned;
    return status;
}

static Status read_rate(void* self, int64_t, double* rate) {
    constexpr int kPasses = 8;
    Gpu& gpu = gpu_of(self);
    const Queue& queue = gpu.bus.queue;
    size_t free_bytes, total_bytes;
    TRY(checked(GPU(MemGetInfo)(&free_bytes, &total_bytes), "asking for the free VRAM"));
    const int64_t bytes = std::clamp<int64_t>(
        std::min(int64_t(free_bytes) - kSpareBytes, gpu.budget_bytes - gpu.reserved_bytes), 1 << 20,
        int64_t(2) << 30);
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
    TRY(upload(gpu.bus, const_cast<uint8_t*>(op.w[0].codes), std::span(&w, 1)));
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

// Memory that is the RAM counts the page cache as used, so the plan limits that by the RAM's own budget.
static Status find_budget(const DeviceSettings& settings, bool shares_ram, int64_t* bytes) {
    size_t free_bytes, total_bytes;
    TRY(checked(GPU(MemGetInfo)(&free_bytes, &total_bytes), "asking for the free VRAM"));
    *bytes = (int64_t(shares_ram ? total_bytes : free_bytes) - kSpareBytes) / settings.sharers;
    if (settings.vram_bytes)
        *bytes = std::min(*bytes, settings.vram_bytes - kRuntimeBytes / settings.sharers);
    *bytes = std::max<int64_t>(0, *bytes);
    return {};
}

static Status gpu_open(const DeviceSettings& settings, Device* device) {
    static const DeviceTable table = {
        .close = close,
        .run = nullptr,
        .matmul = matmul,
        .read_rate = read_rate,
        .measure = measure,
        .reserve = reserve,
        .job_bytes = job_bytes,
        .accepts = [](void*, const Expert& expert) { return expert.gate.format == expert.up.format; },
        .submit = submit_job,
        .wait = await_job,
        .layers = &kGpuLayers,
        .pin = [](void* self, std::span<const Bytes> ranges,
                  std::vector<Bytes>* pinned) { return pin_ranges(self, ranges, 0, pinned); },
#ifndef SPILLWAY_HIP
        .pin_files =
            [](void* self, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) {
                return pin_ranges(self, ranges, cudaHostRegisterReadOnly, pinned);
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

    device->cards = count;
    device->shares_ram = properties.integrated != 0;
    TRY(find_budget(settings, device->shares_ram, &gpu.budget_bytes));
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
