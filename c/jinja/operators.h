// Python's operators and subscripts, and Jinja's attributes.
#pragma once

#include "jinja/template.h"

namespace spillway::jinja {

Value operate(Context& c, Operator operation, const Value& a, const Value& b);

// object.name prefers a method, and object[key] an entry. What is not there is undefined.
Value get_attribute(Context& c, const Value& object, const Value& name);
Value get_item(Context& c, const Value& object, const Value& key);
// A bound that is absent is none.
Value get_slice(Context& c, const Value& object, const Value& start, const Value& stop, const Value& step);
Value reversed(Context& c, const Value& sequence);

}  // namespace spillway::jinja
