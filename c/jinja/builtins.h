// The filters, tests, methods and functions that a template may use. Each search gives null for a name
// that it does not know.
#pragma once

#include "jinja/value.h"

namespace spillway::jinja {

struct NamedBuiltin {
    std::string_view name;
    Builtin run;
};

inline Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
    for (const NamedBuiltin& entry : table)
        if (entry.name == name) return entry.run;
    return nullptr;
}

Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);  // a part of the above
Builtin find_test(std::string_view name);
Builtin find_function(std::string_view name);
Builtin find_method(Kind kind, std::string_view name);
Builtin find_string_method(std::string_view name);  // a part of the above

}  // namespace spillway::jinja
