// JSON as a template's values.
#pragma once

#include "base/json.h"
#include "jinja/value.h"

namespace spillway::jinja {

// A copy, in which every string and key is foreign text.
Value from_json(Context& c, const Json& json);

}  // namespace spillway::jinja
