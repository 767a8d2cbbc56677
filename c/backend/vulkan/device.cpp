// A Vulkan GPU as an expert device.
#include "backend/vulkan/jobs.h"
#include "base/os.h"

namespace spillway {

constexpr int64_t kDriverHostBytes = 256 << 20;  // an allowance for the driver's own use of RAM
constexpr int64_t kSpareBytes = 512 << 20;       // of free VRAM, left to the driver and the desktop

static Vulkan& vulkan_of(void* self) { return *static_cast<Vulkan*>(self); }

// A job that timed out may still be running, and its memory cannot be reused until it has ended.
static Status await_jobs(Vulkan& v) {
    v.uploader.commands = nullptr;
    v.uploader.last_reader = v.compute.submitted;
    TRY(lane_wait(v.uploader.lane, v.uploader.lane.submitted));
    return lane_wait(v.compute, v.compute.submitted);
}

// Before memory is freed. It has no limit, but the kernel resets a GPU that hangs.
static void drain(const Vulkan& v) {
    if (v.context.owner) vkDeviceWaitIdle(v.context.device);
}

static int64_t usable_bytes(const Vulkan& v) {
    return space_within(std::clamp<int64_t>((v.free_bytes - kSpareBytes) / v.sharers, 0,
                                            v.budget_bytes ? v.budget_bytes : INT64_MAX));
}

static Status measure(void* self, const JobLimits& limits, Capacity* capacity) {
    Workspace unplaced;
    lay_out(unplaced, limits);
    const Vulkan& v = vulkan_of(self);
    const int64_t host_bytes = unplaced.host_bytes + Uploader::kRingBytes + kDriverHostBytes;
    *capacity = v.reads_ram ? Capacity{host_bytes + unplaced.device_bytes}
                            : Capacity{host_bytes, unplaced.device_bytes, usable_bytes(v)};
    return {};
}

static Status open_within_budget(Vulkan& v, const JobLimits& limits, int64_t wanted_bytes, Workspace* w,
                                 std::span<uint8_t>* slots) {
    lay_out(*w, limits);
    const int64_t usable = usable_bytes(v);
    if (w->device_bytes > usable)
        return fail("its workspace takes %s of VRAM, but only %s may be used; raise --vram or lower --step",
                    human_bytes(w->device_bytes).c_str(), human_bytes(usable).c_str());
    *slots = {placed_at(w->device_bytes), size_t(std::min(wanted_bytes, usable - w->device_bytes))};
    TRY(await_jobs(v));
    return workspace_open(v, limits, std::ssize(*slots), w);
}

static Status reserve(void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots) {
    Vulkan& v = vulkan_of(self);
    drain(v);
    v.work = {};
    Status status = open_within_budget(v, limits, v.reads_ram ? 0 : wanted_bytes, &v.work, slots);
    drain(v);
    if (!status.ok()) v.work = {};
    return status;
}

// Only one range can be imported.
static Status pin(void* self, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) {
    Vulkan& v = vulkan_of(self);
    drain(v);
    v.shared = {};
    pinned->clear();
    if (ranges.empty()) return {};
    const Bytes memory = ranges[0];
    TRY(await_jobs(v));
    TRY(shared_open(v.context, memory, v.reads_ram, &v.shared));
    Status status = v.work.space.pages.empty() ? Status{} : upload_page_table(v, v.work.space);
    drain(v);
    if (status.ok())
        pinned->push_back(memory);
    else
        v.shared = {};
    return status;
}

static bool accepts(void*, const Expert& expert) { return expert.gate.format == expert.up.format; }

static Status submit(void* self, const ExpertJob& job) {
    Vulkan& v = vulkan_of(self);
    TRY(await_jobs(v));
    return submit_job(v, job);
}

static Status wait(void* self, const float** sum) {
    const Vulkan& v = vulkan_of(self);
    TRY(lane_wait(v.compute, v.compute.submitted));
    *sum = v.work.host_sum;
    return {};
}

static double job_seconds(void* self) {
    const Vulkan& v = vulkan_of(self);
    uint64_t ticks[2];
    if (!v.timestamps || vkGetQueryPoolResults(v.context.device, v.timestamps.get(), 0, 2, sizeof ticks,
                                               ticks, sizeof ticks[0], VK_QUERY_RESULT_64_BIT) != VK_SUCCESS)
        return 0;
    return double(ticks[1] - ticks[0]) * v.context.properties.limits.timestampPeriod * 1e-9;
}

static Status matmul(void* self, const Tensor& y, const Tensor& x, const Weight& weight, bool exact) {
    Vulkan& v = vulkan_of(self);
    Workspace w;
    std::span<uint8_t> none;
    Status status = open_within_budget(
        v, {x.rows, 1, x.rows * std::max(x.cols, y.cols), 0, 0, slot_bytes(weight)}, 0, &w, &none);
    if (status.ok()) status = submit_matmul(v, w, x, weight, exact);
    if (status.ok()) status = lane_wait(v.compute, v.compute.submitted);
    drain(v);
    for (int64_t row = 0; status.ok() && row < y.rows; row++)
        std::copy_n(w.host_sum + row * y.cols, y.cols, row_of(y, row));
    return status;
}

static Status time_reads(Vulkan& v, const Buffer& buffer, double* rate) {
    constexpr int kPasses = 8;
    VkCommandBuffer commands;
    TRY(lane_begin(v.uploader.lane, &commands));
    vkCmdFillBuffer(commands, buffer.handle.get(), 0, VK_WHOLE_SIZE, 1);
    TRY(lane_submit(v.uploader.lane, v.compute, 0));
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        TRY(lane_begin(v.compute, &commands));
        const ReadArguments a = {buffer.address};
        for (int pass = 0; pass < kPasses; pass++)
            TRY(dispatch(v.kernels, commands, {Kernel::read}, bytes_of(&a, 1), buffer.bytes / kReadBytes));
        const double start = now_seconds();
        TRY(lane_submit(v.compute, v.uploader.lane, v.uploader.lane.submitted));
        TRY(lane_wait(v.compute, v.compute.submitted));
        *rate = std::max(*rate, double(kPasses * buffer.bytes) / (now_seconds() - start));
    }
    return {};
}

static Status read_rate(void* self, int64_t, double* rate) {
    Vulkan& v = vulkan_of(self);
    const bool is_software = v.context.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    const int64_t groups =
        std::clamp<int64_t>(usable_bytes(v) / kReadBytes, 1, is_software ? 1024 : kMaxGroups);
    Buffer buffer;
    TRY(await_jobs(v));
    TRY(allocate(v.context, Side::device, groups * kReadBytes, &buffer));
    Status status = time_reads(v, buffer, rate);
    drain(v);
    return status;
}

static void vulkan_close(void* self) {
    drain(vulkan_of(self));
    delete &vulkan_of(self);
}

static Status vulkan_open(const DeviceSettings& settings, Device* device) {
    static const DeviceTable table = {
        .close = vulkan_close,
        .run = nullptr,
        .matmul = matmul,
        .read_rate = read_rate,
        .measure = measure,
        .reserve = reserve,
        .accepts = accepts,
        .submit = submit,
        .wait = wait,
        .pin = pin,
        .job_seconds = job_seconds,
    };
    *device = make_device(
        Backend::vulkan, "", table,
        new Vulkan{.pool = settings.pool, .budget_bytes = settings.vram_bytes, .sharers = settings.sharers});
    Vulkan& v = vulkan_of(device->self());
    TRY(context_open(settings, &v.context));
    device->description = v.context.properties.deviceName;
    device->cards = v.context.cards;
    device->reads_ram = v.reads_ram =
        v.context.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU && settings.vram_bytes == 0;
    v.free_bytes = free_device_bytes(v.context);
    TRY(lane_open(v.context, v.context.families[0], &v.compute));
    TRY(uploader_open(v.context, v.pool, v.compute, v.shared, &v.uploader));
    TRY(kernels_open(v.context, &v.kernels));
    const VkQueryPoolCreateInfo queries = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0,
                                           VK_QUERY_TYPE_TIMESTAMP, 2};
    if (!v.context.has_timestamps) return {};
    return create(v.context, vkCreateQueryPool, queries, "opening a queue", &v.timestamps);
}

__attribute__((visibility("default"))) void spillway_open_backend(const DeviceSettings& settings,
                                                                  Device* device, Status* status) {
    *status = vulkan_open(settings, device);
}

}  // namespace spillway
