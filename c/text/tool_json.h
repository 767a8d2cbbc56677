// JSON as prompts spell it: tool declarations, schemas and the arguments of calls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace spillway {

// Compact, with keys sorted at every depth. `source` names the text in a message.
Status sort_json(std::string_view json, const std::string& source, std::string* sorted);

struct Argument {
    std::string key;
    const char* type;   // string, number, boolean, null, object or array
    std::string value;  // a string's characters; for other types the source text, spacing and all
};

// The members of an object, in their order. False if `json` is not a JSON object.
bool split_arguments(std::string_view json, std::vector<Argument>* arguments);

// The items of an array, or any other value alone; nothing if `json` is not valid.
std::vector<std::string> split_list(std::string_view json);

// DeepSeek writes JSON as Python does: keys in the order given, a space after each , and :.
Status space_json(std::string_view json, const std::string& source, std::string* spaced);

// Appends the spaced JSON of the `function` of each tool in an array.
Status spell_functions(std::string_view json, std::vector<std::string>* tools);

// As split_arguments, but with values as spaced JSON. Blank text has no arguments, and any other that is
// not an object is one string, named "arguments".
std::vector<Argument> spell_arguments(std::string_view json);

// `text` without the white space that JSON allows around a value.
std::string_view trim_json(std::string_view text);
// The type of valid JSON; null for any other text.
const char* json_type(std::string_view text);

// The value of an attribute in Kimi K3's tags.
std::string escape_attribute(std::string_view value);
std::string unescape_attribute(std::string_view value);

}  // namespace spillway
