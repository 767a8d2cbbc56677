#pragma once

#include <algorithm>
#include <vector>

#include "base/monitor.h"
#include "base/os.h"
#include "base/status.h"

namespace spillway {

inline double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

struct Timing {
    double median_seconds = 0, best_seconds = 0;
};

// Times work(0), work(1), ... at least three times and for at least `seconds`.
template <class Work>
Status time_repeatedly(const Monitor& monitor, double seconds, const Work& work, Timing* timing) {
    std::vector<double> times;
    for (const double start = now_seconds(); times.size() < 3 || now_seconds() - start < seconds;) {
        if (is_cancelled(monitor)) return cancelled();
        const double before = now_seconds();
        TRY(work(std::ssize(times)));
        times.push_back(now_seconds() - before);
    }
    *timing = {median(times), std::ranges::min(times)};
    return {};
}

}  // namespace spillway
