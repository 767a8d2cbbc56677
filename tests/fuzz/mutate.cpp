#include <random>

#include "fuzz/target.h"

namespace spillway::fuzz {

using View = std::string_view;

constexpr View kAwkwardNumbers[] = {"0",     "1",          "2",          "3",
                                    "-1",    "31",         "129",        "0.5",
                                    "65536", "2147483647", "4294967296", "9223372036854775807",
                                    "1e308", "1e-300",     "-1e99",      "18446744073709551616"};
constexpr View kAwkwardValues[] = {"null",   "true",       "false",    "[]",
                                   "{}",     R"("")",      "[[]]",     "[0,1]",
                                   "[null]", R"({"a":1})", R"(["a"])", R"("\u0000\u001b%s")"};

// The strings, numbers, words, arrays and objects of a text, well formed or not. Keys are left out.
static std::vector<View> values_in(View text) {
    constexpr View kEnds = "[]{}\",: \n\f";
    std::vector<View> values;
    std::vector<size_t> opened;
    for (size_t at = 0, end; at < text.size(); at = end) {
        const char c = text[at];
        size_t start = at;
        end = at + 1;
        if (c == '[' || c == '{') opened.push_back(at);
        if (c == '"') {
            while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
            end++;
        } else if ((c == ']' || c == '}') && !opened.empty()) {
            start = opened.back();
            opened.pop_back();
        } else if (kEnds.find(c) == View::npos) {
            end = std::min(text.find_first_of(kEnds, at), text.size());
        } else {
            continue;
        }
        if (end >= text.size() || text[end] != ':') values.push_back(text.substr(start, end - start));
    }
    return values;
}

std::string mutate(View input, uint64_t seed) {
    std::minstd_rand random(seed);
    random.discard(2);
    const auto pick = [&](const auto& list) { return list[random() % std::size(list)]; };
    std::string text(input);
    const std::vector<View> values = values_in(input);
    if (values.empty()) return text + char(random());
    const View value = pick(values);
    const size_t at = value.data() - input.data();
    switch (random() % 8) {
        case 0: return text.replace(at + random() % value.size(), 1, 1, char(random()));
        case 1: return text.erase(at + random() % value.size(), 1 + random() % 16);
        case 2: return text.insert(at, std::string(value) + ',');
        case 3: return text.replace(at, value.size(), pick(values));
        case 4:
        case 5: return text.replace(at, value.size(), pick(kAwkwardValues));
        default: return text.replace(at, value.size(), pick(kAwkwardNumbers));
    }
}

}  // namespace spillway::fuzz
