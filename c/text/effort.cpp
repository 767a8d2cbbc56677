#include "text/effort.h"

#include <algorithm>

namespace spillway {

std::string nearest_effort(std::span<const std::string> levels, std::string_view effort) {
    const auto distance = [&](std::string_view level) {
        return std::abs(std::ranges::find(kEfforts, level) - std::ranges::find(kEfforts, effort));
    };
    std::string nearest;
    for (const std::string& level : levels)
        if (nearest.empty() || distance(level) <= distance(nearest)) nearest = level;
    return nearest;
}

}  // namespace spillway
