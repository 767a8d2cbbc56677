// Checked access to an array of objects, in the manner of base/json.h.
#pragma once

#include <nlohmann/json.hpp>

#include <vector>

#include "base/json.h"

namespace spillway {

// Empty if the field is absent.
inline std::vector<Fields> objects(const Fields& f, const char* key) {
    std::vector<Fields> list;
    if (!has(f, key)) return list;
    const Json& array = (*f.object)[key];
    for (const Json& item : array)
        if (item.is_object())
            list.push_back({&item, f.source + strf("%s[%zu].", key, list.size()), f.status});
    expect(f, array.is_array() && list.size() == array.size(), key, "must be an array of objects");
    return list;
}

}  // namespace spillway
