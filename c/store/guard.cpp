#include "store/guard.h"

#include <sys/mman.h>

#include <csignal>

namespace spillway {

constexpr size_t kMaxGuards = 4096;

static GuardedRange ranges[kMaxGuards];  // a handler can reach nothing else

static void on_bus_error(int number, siginfo_t* info, void*) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    for (GuardedRange& range : ranges) {
        uint8_t* base = range.base;
        if (!base || address - reinterpret_cast<uintptr_t>(base) >= uint64_t(range.bytes)) continue;
        range.tripped = true;
        constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        if (mmap(base, size_t(range.bytes), PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
    }
    signal(number, SIG_DFL);  // not ours; the access is about to be repeated
}

Status guard_mapping(const Mapping& mapping, Guard* guard) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, nullptr);
    for (GuardedRange& range : ranges) {
        if (uint8_t* unused = nullptr; !range.base.compare_exchange_strong(unused, mapping.get())) continue;
        range.bytes = mapping.get_deleter().bytes;
        guard->reset(&range);
        return {};
    }
    return fail("more than %zu files of weights are open", kMaxGuards);
}

void Unguard::operator()(GuardedRange* range) const {
    range->bytes = 0;
    range->tripped = false;
    range->base = nullptr;
}

bool rearm(const Guard& guard, const File& file) {
    if (!guard || !guard->tripped) return false;
    guard->tripped = !map_file_over(file, guard->base, guard->bytes).ok();
    return true;
}

}  // namespace spillway
