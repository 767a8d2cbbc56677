// Opening a GPU, and the entries that keep nothing on it.
#include "backend/gpu/gpu.h"
#include "base/file.h"
#include "base/os.h"
#include "format/codebooks.h"

namespace spillway {

constexpr int64_t kSpareBytes = 512 << 20;  // of free VRAM, left to the runtime and the desktop
constexpr int64_t kRuntimeBytes = 768
                                  << 20;  // of --vram: the context, the kernels and their stacks, and graphs

constexpr int64_t kRuntimeHostBytes = 256 << 20;  // an allowance for the driver's own use of RAM

static Status measure(void* self, const JobLimits& limits, Capacity* capacity) {
    Jobs unplaced = {limits};
    Arena host;
    lay_out_staging(unplaced, host);
    *capacity = {host.peak_bytes + Bus::kAllBufferBytes + kRuntimeHostBytes,
                 round_up(limits.sample_bytes, kSlotAlignBytes), static_cast<Gpu*>(self)->budget_bytes};
    return {};
}

static Status allocate_own(void* self, int64_t bytes, Bytes* memory) {
    Gpu& gpu = gpu_of(self);
    if (bytes > gpu.piece_bytes)
        return fail("%s must lie together, but the driver allows only %s", human_bytes(bytes).c_str(),
                    human_bytes(gpu.piece_bytes).c_str());
    if (gpu.allocated_bytes + bytes > gpu.budget_bytes)
        return fail("it needs %s of VRAM, but only %s may be used",
                    human_bytes(gpu.allocated_bytes + bytes).c_str(), human_bytes(gpu.budget_bytes).c_str());
    Memory& taken = gpu.allocations.emplace_back();
    if (bytes > 0) TRY(allocate(*gpu.driver, Side::device, bytes, &taken));
    gpu.allocated_bytes += bytes;
    *memory = {taken.get(), size_t(bytes)};
    return {};
}

static Status reserve(void* self, const JobLimits& limits) {
    Gpu& gpu = gpu_of(self);
    TRY(kGpuLayers.check(self));
    gpu.allocations.clear();
    gpu.allocated_bytes = 0;
    gpu.pass = {};
    gpu.jobs = {limits};
    Arena measured;
    lay_out_staging(gpu.jobs, measured);
    TRY(allocate(*gpu.driver, Side::host, measured.peak_bytes, &gpu.jobs.staging));
    Arena host = {gpu.jobs.staging.get()};
    lay_out_staging(gpu.jobs, host);
    return allocate_own(self, round_up(limits.sample_bytes, kSlotAlignBytes), &gpu.sample_scratch);
}

template <bool kAreFiles>
static Status pin_ranges(void* self, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) {
    Bus& bus = gpu_of(self).bus;
    Status status = pin(bus, ranges, kAreFiles);
    *pinned = bus.pinned;
    return status;
}

// Bytes a second, in the best of several rounds of so many passes.
static Status time_reads(Gpu& gpu, const uint8_t* address, int64_t bytes, int passes, double* rate) {
    const Launch launch = read_all(address, bytes, gpu.bus.finished_blocks.get());
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        const double start = now_seconds();
        for (int pass = 0; pass < passes; pass++) TRY(start_launch(*gpu.driver, launch, {true}));
        TRY(drain(gpu.bus, "reading memory"));
        *rate = std::max(*rate, double(passes * bytes) / (now_seconds() - start));
    }
    return {};
}

static Status time_own_reads(Gpu& gpu, int64_t bytes, int passes, double* rate) {
    Memory memory;
    TRY(allocate(*gpu.driver, Side::device, bytes, &memory));
    TRY(start_clear(*gpu.driver, memory.get(), 1, bytes));
    return time_reads(gpu, memory.get(), bytes, passes, rate);
}

static Status read_rate(void* self, int64_t, double* rate) {
    Gpu& gpu = gpu_of(self);
    int64_t free_bytes, total_bytes;
    TRY(ask_free_memory(*gpu.driver, &free_bytes, &total_bytes));
    const int64_t bytes =
        std::clamp<int64_t>(std::min(free_bytes - kSpareBytes, gpu.budget_bytes - gpu.allocated_bytes),
                            1 << 20, std::min(int64_t(2) << 30, gpu.piece_bytes / 2)) >>
        20 << 20;
    return time_own_reads(gpu, bytes, 8, rate);
}

static void unmap_files(Gpu& gpu) {
    if (!gpu.mapped_files.empty()) std::ignore = drain(gpu.bus, "running kernels");
    for (uint8_t* run : std::exchange(gpu.mapped_files, {}))
        if (!gpu.bus.is_hung) unpin_piece(*gpu.driver, run);
}

// A GPU may read a file mapping's small pages more slowly than its own memory, and a copy is then better.
// Only a run far larger than the caches shows the difference, so the first such run is timed.
static Status map_quick_files(Gpu& gpu, std::span<const Bytes> runs, std::vector<const uint8_t*>* addresses) {
    constexpr int64_t kTimedBytes = 256 << 20;
    constexpr double kLeastShare = 0.95;
    bool is_timed = false;
    for (const Bytes run : runs) {
        TRY(map_file(*gpu.driver, run, &addresses->emplace_back()));
        gpu.mapped_files.push_back(run.data());
        if (is_timed || std::ssize(run) < kTimedBytes) continue;
        is_timed = true;
        double file_rate = 0, own_rate = 0;
        TRY(time_reads(gpu, addresses->back(), kTimedBytes, 2, &file_rate));
        TRY(time_own_reads(gpu, kTimedBytes, 2, &own_rate));
        if (file_rate < kLeastShare * own_rate) return fail("the GPU reads its own memory faster");
    }
    return {};
}

Status map_files(void* self, std::span<const Bytes> runs, std::vector<const uint8_t*>* addresses) {
    Gpu& gpu = gpu_of(self);
    unmap_files(gpu);
    addresses->clear();
    Status status = map_quick_files(gpu, runs, addresses);
    if (!status.ok()) unmap_files(gpu);
    return status;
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
    Builder measured = {.many_tokens = x.rows > kShortSpanRows, .choice = gpu.choice};
    build(measured);
    Memory memory;
    TRY(allocate(*gpu.driver, Side::device, measured.scratch.peak_bytes, &memory));
    Schedule schedule;
    Builder b = {&schedule, {memory.get()}, measured.many_tokens, gpu.choice};
    const MatmulOp op = build(b);

    std::vector<float> image(size_t(x.rows * std::max(op.x.stride, op.y[0].stride)));
    const Tensor x_image = {image.data(), x.rows, x.cols, op.x.stride},
                 y_image = {image.data(), y.rows, y.cols, op.y[0].stride};
    for (int64_t row = 0; row < x.rows; row++) std::copy_n(row_of(x, row), x.cols, row_of(x_image, row));
    TRY(upload(gpu.bus, bytes_of(op.x).data(), bytes_of(x_image)));
    TRY(upload(gpu.bus, const_cast<uint8_t*>(op.w[0].codes), std::span(&w, 1)));
    TRY(launch_all(schedule, *gpu.driver, {}));
    Transfer result = {bytes_of(y_image).data(), bytes_of(op.y[0]).data(), std::ssize(bytes_of(y_image))};
    TRY(fetch(gpu.bus, {&result, 1}));
    for (int64_t row = 0; row < y.rows; row++) std::copy_n(row_of(y_image, row), y.cols, row_of(y, row));
    return {};
}

// Queued kernels may still use the GPU's memory, so a GPU that hangs is leaked instead of freed.
static void close(void* self) {
    Gpu& gpu = gpu_of(self);
    if (gpu.bus.driver) std::ignore = drain(gpu.bus, "closing");
    if (!gpu.bus.is_hung) delete &gpu;
}

// A GPU that shares the RAM reports the page cache as used. So its budget starts from the total, and the plan
// limits it by the RAM's budget.
static Status find_budget(Driver& driver, const DeviceSettings& settings, bool shares_ram, int64_t* bytes) {
    int64_t free_bytes, total_bytes;
    TRY(ask_free_memory(driver, &free_bytes, &total_bytes));
    *bytes = ((shares_ram ? total_bytes : free_bytes) - kSpareBytes) / settings.sharers;
    if (settings.vram_bytes)
        *bytes = std::min(*bytes, settings.vram_bytes - kRuntimeBytes / settings.sharers);
    *bytes = std::max<int64_t>(0, *bytes);
    return {};
}

static DeviceTable table_for(const Card& card) {
    return {
        .close = close,
        .run = nullptr,
        .matmul = matmul,
        .read_rate = read_rate,
        .measure = measure,
        .reserve = reserve,
        .allocate = allocate_own,
        .job_bytes = job_bytes,
        .accepts = [](void*, const Expert& expert) { return has_joint_gate(expert); },
        .submit = submit_job,
        .wait = await_job,
        .layers = &kGpuLayers,
        .pin = card.pins ? pin_ranges<false> : nullptr,
        .pin_files = card.pins_files ? pin_ranges<true> : nullptr,
        .sample = card.sample,
    };
}

static Status upload_codebooks(Gpu& gpu) {
    TRY(allocate(*gpu.driver, Side::device, sizeof kCodebooks, &gpu.codebooks));
    gpu.choice.codebooks = Halves(gpu.codebooks.get());
    return upload(gpu.bus, gpu.codebooks.get(),
                  {reinterpret_cast<const uint8_t*>(kCodebooks), sizeof kCodebooks});
}

static Status gpu_open(const DeviceSettings& settings, Device* device) {
    OwnedDriver driver;
    Card card;
    TRY(driver_open(settings, &driver, &card));
    Gpu& gpu =
        *new Gpu{table_for(card), std::move(driver), {card.shared_bytes, card.cores}, 0, card.piece_bytes};
    *device = make_device(card.backend, card.name, gpu.table, &gpu);
    device->identity = card.identity;
    device->cards = card.cards;
    device->shares_ram = card.shares_ram;
    device->piece_bytes = card.piece_bytes;
    TRY(find_budget(*gpu.driver, settings, card.shares_ram, &gpu.budget_bytes));
    constexpr double kSoftwareFactor = 20;
    gpu.bus.timeout_seconds = settings.timeout_seconds * (card.is_software ? kSoftwareFactor : 1);
    TRY(bus_open(settings.pool, *gpu.driver, &gpu.bus));
    return upload_codebooks(gpu);
}

__attribute__((visibility("default"))) void spillway_open_backend(const DeviceSettings& settings,
                                                                  Device* device, Status* status) {
    *status = gpu_open(settings, device);
}

}  // namespace spillway
