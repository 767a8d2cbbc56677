// Values as text, spelled as Python spells them. Only the bytes of strings keep their marks: the digits and
// punctuation that stand for other values count as foreign, since a request may have chosen them.
#pragma once

#include "jinja/value.h"

namespace spillway::jinja {

Value to_string(Context& c, const Value& v);
Value to_repr(Context& c, const Value& v);
// The filter, with the arguments of json.dumps that transformers passes on.
Value to_json(Context& c, const Value& v, const Arguments& arguments);

}  // namespace spillway::jinja
