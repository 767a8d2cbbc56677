#include "jinja/from_json.h"

#include <nlohmann/json.hpp>

namespace spillway::jinja {

Value from_json(Context& c, const Json& json) {
    if (json.is_null()) return kNone;
    if (json.is_boolean()) return boolean_value(json.get<bool>());
    if (json.is_string()) return copy_string(c, json.get_ref<const std::string&>(), kForeignText);
    if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
        return {.kind = Kind::real, .size = 1, .real = json.get<double>(), .digits = json.get<uint64_t>()};
    if (json.is_number())
        return json.is_number_float() ? real_value(json.get<double>()) : integer_value(json.get<int64_t>());
    std::vector<Value> items;
    for (auto member = json.begin(); member != json.end(); ++member) {
        if (json.is_object()) items.push_back(copy_string(c, member.key(), kForeignText));
        items.push_back(from_json(c, *member));
    }
    return json.is_object() ? copy_dict(c, items) : copy_list(c, items);
}

}  // namespace spillway::jinja
