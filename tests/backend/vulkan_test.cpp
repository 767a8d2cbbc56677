// What is particular to the Vulkan backend. These run on any Vulkan device, software too, if there is one.
#include "base/os.h"
#include "numeric.h"

namespace spillway {

static bool open_vulkan(Lab& lab, DeviceSettings settings, Device* device) {
    settings.pool = &lab.pool;
    settings.named = true;
    return open_for_tests(Backend::vulkan, settings, device);
}

// Each row chooses one expert, and expert i has counts[i] rows. The CPU gives the expected outputs.
struct PlainJob {
    std::vector<Expert> experts;
    std::vector<int32_t> pairs;
    std::vector<ExpertTask> tasks;
    ExpertJob job;
    JobLimits limits;
    std::vector<Doubles> want;

    PlainJob(Lab& lab, Format format, int64_t width, int64_t hidden, const std::vector<int32_t>& counts) {
        experts.reserve(counts.size());
        for (const int32_t count : counts) {
            tasks.push_back(
                {&experts.emplace_back(lab.expert(format, width, hidden)), int32_t(pairs.size()), count});
            for (int32_t i = 0; i < count; i++) pairs.push_back(int32_t(pairs.size()));
        }
        std::ranges::reverse(pairs);
        const int64_t rows = std::ssize(pairs);
        job = {lab.random(rows, width, 6), 1, lab.vector(rows).data(), pairs.data(), tasks, {4, 25, 5}, true};
        limits = {rows,          std::ssize(tasks),           rows * width,
                  rows * hidden, rows * padded_stride(width), slot_bytes(experts[0])};
        const Device cpu = std::move(lab.cpus().front());
        ExpertJob on_cpu = job;
        on_cpu.outputs = lab.poisoned(rows, width);
        REQUIRE_OK(cpu.table->submit(cpu.self(), on_cpu));
        for (int64_t row = 0; row < rows; row++)
            for (double& value : want.emplace_back(doubles(on_cpu.outputs, pairs[row])))
                value *= job.weights[row];
    }

    std::span<uint8_t> reserve(const Device& device, int64_t wanted_bytes) const {
        std::span<uint8_t> slots;
        REQUIRE_OK(device.table->reserve(device.self(), limits, wanted_bytes, &slots));
        return slots;
    }

    const float* run(const Device& device) const {
        const float* sum;
        REQUIRE_OK(device.table->submit(device.self(), job));
        REQUIRE_OK(device.table->wait(device.self(), &sum));
        return sum;
    }

    bool matches(const float* sum, double tolerance = 1e-5) const {
        for (int64_t row = 0; row < job.x.rows; row++)
            if (!(error(sum + row * job.x.cols, want[row]) < tolerance)) return false;
        return true;
    }
};

TEST_CASE("only a discrete Vulkan GPU is used without being named") {
    Lab lab(1);
    Device named, unnamed;
    if (!open_vulkan(lab, {}, &named)) return;
    const Status status = device_open(Backend::vulkan, {&lab.pool}, &unnamed);
    CHECK(status.ok() == !named.reads_ram);
    CHECK((status.ok() || status.message.ends_with("only when named")));
    CHECK_FAILS(device_open(Backend::vulkan, {.pool = &lab.pool, .gpu_index = 99}, &unnamed), "no GPU 99");
}

TEST_CASE("a Vulkan slot may straddle two buffers anywhere") {
    constexpr int64_t kPageBytes = 512 << 20;
    Lab lab;
    Device device;
    if (!open_vulkan(lab, {.vram_bytes = 600 << 20}, &device)) return;
    PlainJob p(lab, Format::mxfp4, 2080, 1504, {1});  // larger than the overlap of two pages
    const std::span<uint8_t> slots = p.reserve(device, INT64_MAX);
    REQUIRE(std::ssize(slots) > kPageBytes);
    CHECK(std::ssize(slots) < 596 << 20);
    const int64_t boundary = kPageBytes - int64_t(uintptr_t(slots.data()) % kPageBytes);
    const int64_t matrix_bytes = slot_bytes(p.experts[0].gate);
    for (const int64_t bytes_before : {kSlotAlignBytes, matrix_bytes - 4096, 2 * matrix_bytes + 4096}) {
        p.tasks[0].slot = &slots[boundary - bytes_before];
        p.tasks[0].upload = true;
        CHECK(p.matches(p.run(device)));
    }
}

TEST_CASE("a Vulkan job runs in waves when its experts or its hidden values do not fit at once") {
    Lab lab;
    Device device;
    if (!open_vulkan(lab, {}, &device)) return;
    const PlainJob large_experts(lab, Format::f32, 2048, 1400, {1, 1, 1});
    large_experts.reserve(device, 0);
    const double start = now_seconds();
    CHECK(large_experts.matches(large_experts.run(device)));
    const double seconds = device.table->job_seconds(device.self());
    CHECK((seconds > 0 && seconds < now_seconds() - start));

    PlainJob wide_hidden(lab, Format::f32, 8, 65536, {260, 12});
    wide_hidden.job.exact = false;
    wide_hidden.reserve(device, 0);
    CHECK(wide_hidden.matches(wide_hidden.run(device), 1e-4));
}

TEST_CASE("Vulkan gives busy experts panels and the others tiles, but short spans the bits of single steps") {
    Lab lab;
    Device device;
    if (!open_vulkan(lab, {}, &device)) return;
    for (const Format format : {Format::mxfp4, Format::fp8}) {
        PlainJob p(lab, format, 288, 160, {70, 9, 5, 1});
        p.job.exact = false;
        p.reserve(device, 0);
        CHECK(p.matches(p.run(device), format == Format::fp8 ? 1e-5 : 4e-2));

        p.job.short_spans = true;
        const float* last_row = p.run(device) + 84 * 288;
        const std::vector<float> among_others(last_row, last_row + 288);
        p.tasks[0].count = 1;
        p.job.tasks = p.job.tasks.first(1);
        CHECK(same_bits(p.run(device) + 84 * 288, among_others.data(), 288));
    }
}

TEST_CASE("Vulkan reads shared memory in place if its memory is the RAM, and otherwise copies from it") {
    constexpr int64_t kSharedBytes = 1 << 20;
    Lab lab;
    Mapping memory;
    REQUIRE_OK(map_memory(kSharedBytes, &memory));
    for (const int64_t vram_bytes : {0, 64 << 20}) {
        Device device;
        if (!open_vulkan(lab, {.vram_bytes = vram_bytes}, &device)) return;
        for (const int64_t misaligned_bytes : {0, 8, 1}) {
            PlainJob p(lab, Format::mxfp4, 256, 64, {2, 1});
            Arena arena = {memory.get(), kSharedBytes};
            const auto move = [&](const uint8_t*& plane, int64_t bytes) {
                plane = std::copy_n(plane, bytes, take_bytes(arena, bytes + 8) + misaligned_bytes) - bytes;
            };
            for (Expert& e : p.experts)
                for (Weight* w : {&e.gate, &e.up, &e.down}) {
                    move(w->codes, code_bytes(*w));
                    move(w->scales, scale_bytes(*w));
                }
            const Bytes range = {memory.get(), kSharedBytes};
            std::vector<Bytes> pinned;
            const bool shares = device.table->pin(device.self(), {&range, 1}, &pinned).ok();
            if (shares && device.reads_ram && misaligned_bytes != 1)
                p.limits.slot_bytes = 0;  // no room for a copy
            CHECK(p.reserve(device, 1 << 20).empty() == device.reads_ram);
            CHECK(p.matches(p.run(device)));
        }
    }
}

TEST_CASE("a Vulkan job that times out gives no sum, and nothing disturbs it while it runs on") {
    Lab lab;
    Device device;
    if (!open_vulkan(lab, {.timeout_seconds = 0}, &device)) return;
    PlainJob p(lab, Format::f32, 512, 512, {64});
    p.reserve(device, 0);
    const float* sum = nullptr;
    REQUIRE_OK(device.table->submit(device.self(), p.job));
    Status status = device.table->wait(device.self(), &sum);
    if (!status.ok()) {  // a quick GPU may have finished all the same
        CHECK((sum == nullptr && status.message.ends_with("did not finish in time")));
        std::ignore = device.table->submit(device.self(), p.job);
    }
    for (const double start = now_seconds(); !status.ok() && now_seconds() - start < 60;)
        status = device.table->wait(device.self(), &sum);
    REQUIRE_OK(status);
    CHECK(p.matches(sum));
}

}  // namespace spillway
