#include "engine/self_test.h"

#include <map>

#include "base/file.h"
#include "base/random.h"
#include "device/build_id.h"
#include "device/operands.h"
#include "engine/op_trial.h"
#include "plan/recording.h"

namespace spillway {

// What may be found wrong, as the bits of a verdict.
enum Flaw : uint8_t { kFastMatmul, kFastAttention, kFastIndexer, kCpuBits, kLayerOp, kExpertOp, kFlaws };

constexpr const char* kFlawTexts[kFlaws] = {
    "its fast matmuls give way to plain ones",
    "its fast attention gives way to the plain kernel",
    "its fast indexer gives way to the plain kernel",
    "its experts are not the CPU's to the bit, so it always takes the same ones",
    "an op of the layers is wrong, so it runs only experts",
    "its experts are wrong, so it is not used",
};

static bool has(unsigned verdict, Flaw flaw) { return verdict >> flaw & 1; }

static void decline_fast_kernels(const Device& gpu, unsigned verdict) {
    gpu.table->layers->decline(
        gpu.self(), {has(verdict, kFastMatmul), has(verdict, kFastAttention), has(verdict, kFastIndexer)});
}

struct OpToTry {
    Op op;
    TrialShape shape;
};

// A single row, a short span and a long one take different kernels.
static std::map<std::string, OpToTry> list_trials(const Machine& machine, const Network& network,
                                                  bool exact) {
    const Device& cpu = machine.devices.back();
    std::map<std::string, OpToTry> trials;
    for (const int64_t rows : {int64_t(1), int64_t(3), kShortSpanRows + 4}) {
        const PassShape shape = {.is_short = rows <= kShortSpanRows, .batches = {{rows, 1, rows}}};
        for (const Op& op : record_pass(network, shape, exact).program.ops) {
            const std::string key = trial_key(op);
            if (!key.empty()) trials.try_emplace(strf("%ld %s", rows, key.c_str()), OpToTry{op, {rows}});
            const auto* dispatch = std::get_if<DispatchOp>(&op);
            if (!dispatch || !shape.is_short) continue;
            const Expert& e = dispatch->call.experts[0];
            const ExpertArithmetic arithmetic = {cpu.table->arithmetic(cpu.self(), e.up.format, exact),
                                                 cpu.table->arithmetic(cpu.self(), e.down.format, exact)};
            if (gpu_can_follow(arithmetic, e))
                trials.try_emplace(strf("mailbox %ld %s", rows, key.c_str()), OpToTry{op, {rows, true}});
        }
    }
    return trials;
}

static bool can_try(const Device& gpu, Op op) {
    const ExpertsOp* call = operands_of(op).experts;
    return !call || takes_experts(gpu, call->experts.first(1));
}

// What to decline first if this op is wrong, and what if it still is.
static std::pair<Flaw, Flaw> suspects(OpToTry trial) {
    const Operands operands = operands_of(trial.op);
    if (trial.shape.has_mailbox) return {kCpuBits, kCpuBits};
    if (operands.experts) return {kFastMatmul, kExpertOp};
    if (std::holds_alternative<MatmulOp>(trial.op) || std::holds_alternative<HeadMatmulOp>(trial.op))
        return {kFastMatmul, kLayerOp};
    if (std::holds_alternative<AttentionOp>(trial.op) || std::holds_alternative<SparseAttentionOp>(trial.op))
        return {kFastAttention, kLayerOp};
    return {std::holds_alternative<IndexerOp>(trial.op) ? kFastIndexer : kLayerOp, kLayerOp};
}

// Vulkan's driver takes longer to compile the kernels than all the trials take, so it gets them all at once.
static Status compile_kernels(Machine& machine, const Device& gpu,
                              const std::map<std::string, OpToTry>& trials) {
    gpu.table->layers->only_compile(gpu.self(), true);
    Status status;
    for (const auto& [key, trial] : trials) {
        bool unused;
        if (status.ok() && !trial.shape.has_mailbox && can_try(gpu, trial.op))
            status = try_op(machine, gpu, trial.op, trial.shape, &unused);
    }
    gpu.table->layers->only_compile(gpu.self(), false);
    return status;
}

// Whenever fast kernels are declined, the plain ones that take their place have yet to be tried.
static Status find_verdict(Machine& machine, const Device& gpu, const std::map<std::string, OpToTry>& trials,
                           unsigned* verdict) {
    for (auto trial = trials.begin(); trial != trials.end() && !has(*verdict, kExpertOp);) {
        const OpToTry& next = trial->second;
        const auto [first, second] = suspects(next);
        bool agrees = true;
        if (!has(*verdict, second) && can_try(gpu, next.op))
            TRY(try_op(machine, gpu, next.op, next.shape, &agrees));
        const bool retries = !agrees && first != second && !has(*verdict, first);
        if (!agrees) *verdict |= 1U << (retries ? first : second);
        decline_fast_kernels(gpu, *verdict);
        trial = retries ? trials.begin() : std::next(trial);
    }
    return gpu.table->reserve(gpu.self(), {});
}

static Status recall_or_find(Machine& machine, const Device& gpu,
                             const std::map<std::string, OpToTry>& trials, const std::string& folder,
                             unsigned* verdict) {
    std::string subject = strf("%s %s %s %s", spillway_build_id(), backend_name(gpu.backend),
                               gpu.identity.c_str(), machine.devices.back().description.c_str()),
                text;
    for (const auto& [key, trial] : trials) subject += key;
    uint64_t hash = 0;
    for (const char c : subject) hash = random_bits(hash, uint8_t(c));
    const std::string path = strf("%s/%016lx", folder.c_str(), hash);
    if (!folder.empty() && read_file(path, &text).ok() && sscanf(text.c_str(), "flaws %u", verdict) == 1)
        return {};
    if (gpu.backend == Backend::vulkan) TRY(compile_kernels(machine, gpu, trials));
    TRY(find_verdict(machine, gpu, trials, verdict));
    // If it cannot be remembered, it is only found again.
    if (!folder.empty() && make_folders(folder).ok())
        std::ignore = write_file(path, strf("flaws %u\n", *verdict));
    return {};
}

// Whether the GPU stays.
static bool apply_verdict(Device& gpu, unsigned verdict, const Monitor& monitor) {
    decline_fast_kernels(gpu, verdict);
    gpu.follows_cpu = !has(verdict, kCpuBits);
    if (has(verdict, kLayerOp)) gpu.max_layers = 0;
    std::string flaws;
    for (int flaw = has(verdict, kExpertOp) ? kExpertOp : 0; flaw < kFlaws; flaw++)
        if (has(verdict, Flaw(flaw))) flaws += (flaws.empty() ? "" : "; ") + std::string(kFlawTexts[flaw]);
    if (verdict != 0)
        notice(monitor, strf("%s through %s disagrees with the CPU: %s", gpu.description.c_str(),
                             backend_name(gpu.backend), flaws.c_str()));
    return !has(verdict, kExpertOp);
}

void test_gpus(Machine& machine, const Network& network, bool exact, const std::string& folder,
               const Monitor& monitor) {
    if (host_of(machine) == 0) return;
    const std::map<std::string, OpToTry> trials = list_trials(machine, network, exact);
    for (int i = host_of(machine) - 1; i >= 0; i--) {
        Device& gpu = machine.devices[i];
        unsigned verdict = 0;
        const Status status = recall_or_find(machine, gpu, trials, folder, &verdict);
        if (!status.ok())
            notice(monitor, strf("not using %s: %s", backend_name(gpu.backend), status.message.c_str()));
        const bool stays = status.ok() && apply_verdict(gpu, verdict, monitor);
        if (stays) continue;
        machine.devices.erase(machine.devices.begin() + i);
        machine.is_short_handed = true;
    }
}

}  // namespace spillway
