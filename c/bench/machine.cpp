#include <cstring>

#include "bench/bench.h"

namespace spillway {

Status measure_ram_rate(Machine& machine, const Monitor& monitor, double* rate) {
    constexpr int64_t kUnitBytes = 1 << 20;
    const int64_t units = std::min<int64_t>(2048, available_ram_bytes() / 2 / kUnitBytes);
    Mapping memory;
    TRY(map_memory(units * kUnitBytes, &memory));
    parallel_for(machine.pool, units,
                 [&](int64_t unit) { memset(memory.get() + unit * kUnitBytes, 1, kUnitBytes); });
    const auto read_all = [&](int64_t) {
        parallel_ranges(machine.pool, units, [&](int64_t begin, int64_t end) {
            cpu_stream_read(machine.devices.back(), memory.get() + begin * kUnitBytes,
                            (end - begin) * kUnitBytes);
        });
        return Status{};
    };
    Timing timing;
    TRY(time_repeatedly(monitor, 0.5, read_all, &timing));
    *rate = double(units * kUnitBytes) / timing.best_seconds;
    return {};
}

}  // namespace spillway
