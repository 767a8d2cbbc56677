// What Python does with strings. Positions count characters, and every byte keeps its mark.
#pragma once

#include "jinja/value.h"

namespace spillway::jinja {

int64_t count_characters(Context& c, std::string_view text);
// The offset of `part` in bytes, or npos; in linear time.
size_t find_text(Context& c, std::string_view text, std::string_view part);
// string[start:stop]
Value slice_string(Context& c, const Value& string, int64_t start, int64_t stop);
// Items that are not strings are printed.
Value join(Context& c, const Value& items, const Value& separator);
// At most `count` times, unless that is negative.
Value replace(Context& c, const Value& string, const Value& from, const Value& to, int64_t count);
Value split_lines(Context& c, const Value& string, bool keeps_ends);
Value escape_html(Context& c, const Value& string);

enum class Casing {
    lower,
    upper,
    first_capital,
    after_non_letters,  // capitals as in str.title
    after_separators,   // as in Jinja's filter `title`
};
Value change_case(Context& c, const Value& string, Casing casing);

// string % values, for %s, %r, %d and %%.
Value percent_format(Context& c, const Value& string, std::span<const Value> values);

}  // namespace spillway::jinja
