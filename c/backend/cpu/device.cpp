// The CPU as a device. It works in place on host memory, and a job has done with its experts when submit
// returns.
#include "backend/cpu/cpu.h"
#include "base/os.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace spillway {

static std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#ifdef __x86_64__
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"))
        usable.push_back(&kAvx512Bf16Kernels);
    if (avx512) usable.push_back(&kAvx512Kernels);
    if (avx2) usable.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&kNeonKernels);
#endif
    usable.push_back(&kPortableKernels);
    return usable;
}

std::vector<std::string> cpu_kernel_names() {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
}

static Cpu& cpu_of(void* self) { return *static_cast<Cpu*>(self); }

template <class SomeOp>
static void run(const Cpu&, const Batch&, const SomeOp&) {
    static_assert(std::is_same_v<SomeOp, ExpertsOp> || std::is_same_v<SomeOp, DispatchOp> ||
                  std::is_same_v<SomeOp, CombineOp>);
    assert(!"experts reach the CPU as jobs");
}

static Arithmetic arithmetic(void* self, Format format, bool exact) {
    return matmul_kernel(cpu_of(self), format, exact).arithmetic;
}

static void run_ops(void* self, std::span<const Op> ops, const Batch& batch) {
    for (const Op& any : ops) std::visit([&](const auto& op) { run(cpu_of(self), batch, op); }, any);
}

static Status matmul(void* self, const Tensor& y, const Tensor& x, const Weight& w, bool exact) {
    run(cpu_of(self), {}, MatmulOp{.x = x, .y = {y}, .w = {w}, .matrices = 1, .exact = exact});
    return {};
}

static Status read_rate(void* self, int64_t ram_bytes, double* rate) {
    constexpr int64_t kUnitBytes = 1 << 20;
    const Cpu& cpu = cpu_of(self);
    const int64_t units = ceil_div(ram_bytes, kUnitBytes);
    Mapping memory;
    TRY(map_memory(units * kUnitBytes, &memory));
    parallel_for(cpu.pool, units,
                 [&](int64_t unit) { std::fill_n(memory.get() + unit * kUnitBytes, kUnitBytes, 1); });
    *rate = 0;
    for (double start = now_seconds(), end = start + 0.3; start < end; start = now_seconds()) {
        parallel_ranges(cpu.pool, units, [&](int64_t first, int64_t last) {
            cpu.kernels.stream_read(memory.get() + first * kUnitBytes, (last - first) * kUnitBytes);
        });
        *rate = std::max(*rate, double(units * kUnitBytes) / (now_seconds() - start));
    }
    return {};
}

static Status measure(void*, const JobLimits&, Capacity* capacity) {
    *capacity = {kScratchBytes};
    return {};
}

// Its scratch gives its pages back.
static Status reserve(void* self, const JobLimits&) {
    release_from(cpu_of(self).scratch, 0);
    return {};
}

static bool accepts(void*, const Expert&) { return true; }

static Status submit(void* self, const ExpertJob& job) {
    run_job(cpu_of(self), job);
    return {};
}

static Status sample(void* self, std::span<const SampleRow> rows, int32_t* tokens) {
    run_sampler(cpu_of(self), rows, tokens);
    return {};
}

constexpr DeviceTable kCpuTable = {
    .close = [](void* self) { delete &cpu_of(self); },
    .run = run_ops,
    .arithmetic = arithmetic,
    .matmul = matmul,
    .read_rate = read_rate,
    .measure = measure,
    .reserve = reserve,
    .accepts = accepts,
    .submit = submit,

    .sample = sample,
};

Status cpu_open(const DeviceSettings& settings, Device* device) {
    std::string names;
    for (const Kernels* kernels : usable_kernels()) {
        names += (names.empty() ? "" : ", ") + std::string(kernels->name);
        if (!settings.cpu_kernels.empty() && settings.cpu_kernels != kernels->name) continue;
        *device = make_device(Backend::cpu, kernels->name, kCpuTable, new Cpu{*settings.pool, *kernels});
        return map_memory(kScratchBytes, &cpu_of(device->self()).scratch);
    }
    return wrong_usage("--cpu-kernels %s: this processor runs %s", settings.cpu_kernels.c_str(),
                       names.c_str());
}

}  // namespace spillway
