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

}  // namespace spillway
