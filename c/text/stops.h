// Stop strings, for a text that arrives in pieces.
#pragma once

#include <optional>
#include <vector>

#include "base/unicode.h"

namespace spillway {

struct StopFilter {
    std::vector<std::string> stops;  // none is empty
    std::string held = {};           // may be the start of one
    std::optional<std::string> found = {};
};

// Gives the text that is known to precede every stop. The stop that ends first counts, so that the result
// does not depend on where the pieces end. `last` releases what is held.
inline std::string stop_filter(StopFilter& filter, std::string_view piece, bool last) {
    if (filter.found) return {};
    std::string text = filter.held.append(piece);
    size_t end = text.npos, doubtful = 0;
    for (const std::string& stop : filter.stops) {
        if (const size_t at = text.find(stop); at != text.npos && at + stop.size() < end) {
            end = at + stop.size();
            filter.found = stop;
        }
        if (!last) doubtful = std::max(doubtful, overlap_bytes(text, stop));
    }
    filter.held = text.substr(text.size() - doubtful);
    text.resize(filter.found ? end - filter.found->size() : text.size() - doubtful);
    return text;
}

}  // namespace spillway
