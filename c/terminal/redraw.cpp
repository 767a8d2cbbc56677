#include "terminal/redraw.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace spillway {

static int rows_of(const ScreenLine& line, int columns) {
    return std::max(1, (line.width + columns - 1) / columns);
}

// A line that has scrolled out of reach keeps its old style. If its words have changed too, the answer is
// written again from there, so that none is lost.
std::string redraw(DrawnAnswer& answer, int columns, int rows) {
    const std::vector<ScreenLine> old = std::exchange(answer.lines, lay_out(answer.text, columns));
    const std::vector<ScreenLine>& lines = answer.lines;
    size_t reachable = old.size();
    for (int height = 0; reachable > answer.fixed_lines; reachable--) {
        height += rows_of(old[reachable - 1], columns);
        if (height > rows) break;
    }
    size_t first = 0;  // that differs
    while (first < std::min(old.size(), lines.size()) &&
           (first < reachable ? old[first].letters == lines[first].letters
                              : old[first].styled == lines[first].styled))
        first++;

    std::string out;
    const bool has_line = old.size() > answer.fixed_lines;
    if (has_line && first + 1 == old.size() && first < lines.size() &&
        lines[first].styled.starts_with(old[first].styled)) {
        out = lines[first].styled.substr(old[first].styled.size());
        first++;
    } else if (first < old.size() && reachable < old.size()) {
        int up = -1;
        for (size_t i = std::max(first, reachable); i < old.size(); i++) up += rows_of(old[i], columns);
        out = up > 0 ? strf("\r\033[%dA\033[J", up) : "\r\033[J";
        if (first == lines.size()) answer.lines.emplace_back();  // where the cursor now is
        out += lines[first++].styled;
    } else if (!has_line && first < lines.size()) {
        out = lines[first++].styled;
    }
    for (; first < lines.size(); first++) out.append("\n").append(lines[first].styled);
    answer.fixed_lines = std::min(answer.fixed_lines, lines.size());
    return out;
}

void interrupt(DrawnAnswer& answer) {
    if (answer.lines.size() > answer.fixed_lines) answer.lines.pop_back();
    answer.fixed_lines = answer.lines.size();
}

}  // namespace spillway
