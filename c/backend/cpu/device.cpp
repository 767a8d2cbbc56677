// The CPU as a device. It works in place on host memory, and a job is finished when `submit` returns.
#include "backend/cpu/cpu.h"
#include "base/numa.h"
#include "base/os.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace spillway {

#ifdef __x86_64__
// Linux lets a process use the tile registers only if it has asked, since they enlarge its signal frames.
static bool request_amx() {
    constexpr unsigned kTileAndBf16 = 1U << 24 | 1U << 22;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    unsigned eax, ebx, ecx, edx = 0;
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    return (edx & kTileAndBf16) == kTileAndBf16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// On Intel's cores a BF16 dot product takes longer than the two fused multiply-adds that it replaces.
static Kernels without_bf16_gemms(Kernels kernels) {
    for (const Format format : {Format::bf16, Format::fp8, Format::mxfp8}) {
        kernels.rounded[int(format)].gemm = kAvx512Kernels.rounded[int(format)].gemm;
        kernels.rounded[int(format)].gemm.break_even_tokens = 8;
    }
    return kernels;
}
#endif

std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#ifdef __x86_64__
    unsigned eax = 0, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16") &&
                      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni");
    if (bf16 && request_amx()) usable.push_back(&amx_kernels());
    static const Kernels intel_bf16 = without_bf16_gemms(kAvx512Bf16Kernels);
    if (bf16) usable.push_back(__builtin_cpu_is("intel") ? &intel_bf16 : &kAvx512Bf16Kernels);
    if (avx512) usable.push_back(&kAvx512Kernels);
    __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
    if (avx2 && (eax & bit_AVXVNNI)) usable.push_back(&avx_vnni_kernels());
    if (avx2) usable.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
    const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)) usable.push_back(&i8mm_kernels());
    if (dotprod) usable.push_back(&kNeonKernels);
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
                  std::is_same_v<SomeOp, CombineOp> || std::is_same_v<SomeOp, LookupOp>);
    assert(!"experts reach the CPU as jobs, and lookups as embeddings");
}

static Arithmetic arithmetic(void* self, Format format, bool exact) {
    return matmul_kernel(cpu_of(self), format, exact).arithmetic;
}

static void run_ops(void* self, std::span<const Op> ops, const Batch& batch) {
    for (const Op& any : ops) std::visit([&](const auto& op) { run(cpu_of(self), batch, op); }, any);
}

static Status matmul(void* self, const Tensor& y, const Tensor& x, const Weight& w, bool exact) {
    const std::vector<int32_t> one_span(x.rows, int32_t(x.rows));
    run(cpu_of(self), {.span_rows = one_span},
        MatmulOp{.x = x, .y = {y}, .w = {w}, .matrices = 1, .exact = exact});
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
    spread_over_nodes(cpu.pool, memory.get(), units * kUnitBytes);
    *rate = 0;
    for (double start = now_seconds(), deadline = start + 0.3; start < deadline; start = now_seconds()) {
        parallel_node_ranges(cpu.pool, cpu.pool.nodes, units, [&](int node, int64_t begin, int64_t end) {
            for_local_runs(
                cpu.pool, node, memory.get(), kUnitBytes, begin, end, [&](int64_t first, int64_t last) {
                    cpu.kernels.stream_read(memory.get() + first * kUnitBytes, (last - first) * kUnitBytes);
                });
        });
        *rate = std::max(*rate, double(units * kUnitBytes) / (now_seconds() - start));
    }
    return {};
}

static Status measure(void*, const JobLimits&, Capacity* capacity) {
    *capacity = {kScratchBytes};
    return {};
}

// The scratch has a fixed size, so this only returns its pages to the system.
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
