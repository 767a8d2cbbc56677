// Jobs of the expert service whose x is the host's, on every GPU that works here.
#include "numeric.h"

namespace spillway {

static std::vector<Device> gpus_of(Lab& lab) {
    std::vector<Device> devices = lab.devices();
    std::erase_if(devices, [](const Device& device) { return device.backend == Backend::cpu; });
    return devices;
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

    void reserve(const Device& gpu) {
        REQUIRE_OK(gpu.table->reserve(gpu.self(), limits));
        REQUIRE_OK(gpu.table->allocate(gpu.self(), gpu.table->job_bytes(limits), &job.workspace));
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

TEST_CASE("a software Vulkan device is used only when named") {
    Lab lab(1);
    Device named, unnamed;
    if (!open_for_tests(Backend::vulkan, {.pool = &lab.pool, .named = true}, &named)) return;
    const Status status = device_open(Backend::vulkan, {&lab.pool}, &unnamed);
    if (named.description.starts_with("llvmpipe")) CHECK_FAILS(status, "only when named");
    if (!named.shares_ram) CHECK(status.ok());
    CHECK_FAILS(device_open(Backend::vulkan, {.pool = &lab.pool, .gpu_index = 99}, &unnamed), "no GPU 99");
}

TEST_CASE("a job runs in waves when its experts do not fit at once") {
    Lab lab;
    for (const Device& gpu : gpus_of(lab)) {
        PlainJob p(lab, Format::f32, 2048, 1400, {1, 1, 1});
        p.reserve(gpu);
        CHECK(p.matches(p.run(gpu)));
    }
}

TEST_CASE("a job takes busy experts and idle ones, and gives short spans the bits of single steps") {
    Lab lab;
    for (const Device& gpu : gpus_of(lab)) {
        for (const Format format : {Format::mxfp4, Format::fp8, Format::q4_k}) {
            PlainJob p(lab, format, 256, 256, {70, 9, 5, 1});
            p.job.exact = false;
            p.reserve(gpu);
            CHECK(p.matches(p.run(gpu), 1.5e-2));

            p.job.short_spans = true;
            const float* last_row = p.run(gpu) + 84 * 256;
            const std::vector<float> among_others(last_row, last_row + 256);
            p.tasks[0].count = 1;
            p.job.tasks = p.job.tasks.first(1);
            CHECK(same_bits(p.run(gpu) + 84 * 256, among_others.data(), 256));
        }
    }
}

TEST_CASE("experts cross from pinned memory at any alignment, with scales that lie elsewhere") {
    constexpr int64_t kPinnedBytes = 40 << 20;
    Lab lab;
    Mapping memory;
    REQUIRE_OK(map_memory(kPinnedBytes, &memory));
    for (const Device& gpu : gpus_of(lab)) {
        if (!gpu.table->pin) continue;
        const Bytes range = {memory.get(), kPinnedBytes};
        std::vector<Bytes> pinned;
        REQUIRE_OK(gpu.table->pin(gpu.self(), {&range, 1}, &pinned));
        for (const int64_t misaligned_bytes : {8, 1, 0}) {
            // The last job's scales fill the buffers that they pass through more than twice.
            PlainJob p = misaligned_bytes > 0 ? PlainJob(lab, Format::mxfp4, 256, 64, {2, 1})
                                              : PlainJob(lab, Format::mxfp4, 2048, 1024, std::vector(12, 1));
            Arena arena = {memory.get(), kPinnedBytes};
            for (Expert& e : p.experts) {
                for (Weight* w : {&e.gate, &e.up, &e.down}) {
                    uint8_t* moved = take_bytes(arena, code_bytes(*w) + 8) + misaligned_bytes;
                    std::copy_n(std::exchange(w->codes, moved), code_bytes(*w), moved);
                }
            }
            p.reserve(gpu);
            CHECK(p.matches(p.run(gpu)));
        }
        REQUIRE_OK(gpu.table->pin(gpu.self(), {}, &pinned));
    }
}

}  // namespace spillway
