#include "base/spelling.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace spillway {

// The Levenshtein distance, ignoring case.
static size_t edit_distance(std::string_view a, std::string_view b) {
    std::vector<size_t> row(b.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char c : a) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b.size(); j++) {
            const size_t replaced = diagonal + (tolower(uint8_t(c)) != tolower(uint8_t(b[j - 1])));
            diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
        }
    }
    return row.back();
}

std::string suggestion(const std::string& typed, std::span<const std::string> names) {
    constexpr size_t kLeastPrefix = 4;
    const auto distance = [&](const std::string& name) { return edit_distance(typed, name); };
    auto best = std::ranges::min_element(names, {}, distance);
    if (best == names.end() || distance(*best) > std::max<size_t>(2, typed.size() / 4))
        best = std::ranges::find_if(names, [&](const std::string& name) {
            return typed.size() >= kLeastPrefix && edit_distance(typed, name.substr(0, typed.size())) == 0;
        });
    return best == names.end() ? "" : " (did you mean " + *best + "?)";
}

}  // namespace spillway
