#include "text/render.h"

#include <algorithm>

namespace spillway {

void put_markup(PromptWriter& w, std::span<const char* const> markers, std::string_view markup) {
    while (!markup.empty()) {
        const auto marker = std::find_if(markers.begin(), markers.end(),
                                         [&](const char* m) { return markup.starts_with(m); });
        const std::string_view taken = marker == markers.end() ? markup.substr(0, 1) : *marker;
        if (marker == markers.end())
            put_text(w, taken);
        else
            put_marker(w, *marker);
        markup.remove_prefix(taken.size());
    }
}

std::string joined_content(const Message& message) {
    std::string text;
    for (const std::string& part : message.content) text += part;
    return text;
}

Run take_run(std::span<const Message> messages, int64_t* next,
             std::initializer_list<std::string_view> roles) {
    Run run;
    while (*next < std::ssize(messages) && std::count(roles.begin(), roles.end(), messages[*next].role) > 0)
        run.push_back(&messages[(*next)++]);
    return run;
}

int64_t last_with_role(std::span<const Message> messages, std::string_view role) {
    int64_t i = std::ssize(messages) - 1;
    while (i >= 0 && messages[i].role != role) i--;
    return i;
}

CallPositions call_positions(std::span<const ToolCall> calls) {
    CallPositions positions;
    for (size_t i = 0; i < calls.size(); i++)
        if (!calls[i].id.empty()) positions.emplace(calls[i].id, i);
    return positions;
}

bool sort_results(Run& results, const CallPositions& positions) {
    const auto is_known = [&](const Message* m) { return positions.contains(m->tool_call_id); };
    if (!std::all_of(results.begin(), results.end(), is_known)) return false;
    std::stable_sort(results.begin(), results.end(), [&](const Message* a, const Message* b) {
        return positions.at(a->tool_call_id) < positions.at(b->tool_call_id);
    });
    return true;
}

}  // namespace spillway
