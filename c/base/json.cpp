#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/text_file.h"

namespace spillway {

// The cap on any caller's max_members. A tokenizer_config.json may name thousands of added tokens.
constexpr int64_t kMaxMembers = 32768;

// Copying and printing a document recurse, so its depth is bounded. The parser's own hook for that would
// take time quadratic in the length of an array of objects.
static Status check_shape(std::string_view text, const std::string& source, int64_t max_members) {
    std::vector<int64_t> members;  // of each open object or array
    bool in_string = false;
    for (size_t at = 0; at < text.size(); at++) {
        const char c = text[at];
        if (c == '\\') at++;
        if (c == '"') in_string = !in_string;
        if (in_string) continue;
        if (c == '{' || c == '[') members.push_back(0);
        if (members.empty()) continue;
        if (members.size() > kMaxJsonDepth)
            return fail("%s is nested over %d deep", source.c_str(), kMaxJsonDepth);
        if (c == ':') members.back()++;
        if (c == ':' && members.back() > max_members)
            return fail("%s has an object of over %ld members", source.c_str(), max_members);
        if (c == '}' || c == ']') members.pop_back();
    }
    return {};
}

Status parse_json(std::string_view text, const std::string& source, Json* json, int64_t max_members) {
    TRY(check_shape(text, source, std::min(max_members, kMaxMembers)));
    try {
        *json = Json::parse(text);
    } catch (const std::exception& error) {
        const std::string_view why = error.what();  // "[json.exception.parse_error.101] parse error at..."
        const size_t start = why.starts_with('[') ? why.find("] ") + 2 : 0;
        return fail("%s is not valid JSON: %.200s", source.c_str(), error.what() + start);
    }
    return {};
}

Status read_json(const std::string& path, Json* json) {
    std::string data;
    TRY(read_text_file(path, &data));
    return parse_json(data, path, json);
}

std::string dump_json(const Json& json, int indent) {
    return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Fields fields_of(const Json& json, const std::string& source, Status* status) {
    if (!json.is_object() && status->ok()) *status = fail("%s must hold a JSON object", source.c_str());
    return {json.is_object() ? &json : nullptr, source + ": ", status};
}

void expect(const Fields& f, bool condition, const char* key, const std::string& complaint) {
    if (!condition && f.status->ok()) *f.status = fail("%s%s %s", f.source.c_str(), key, complaint.c_str());
}

static const Json* find(const Fields& f, const char* key, bool required) {
    if (f.object) {
        const auto found = f.object->find(key);
        if (found != f.object->end() && !found->is_null()) return &*found;
    }
    expect(f, !required, key, "is missing");
    return nullptr;
}

static void reject(const Fields& f, const char* key, const Json& value, const std::string& wanted) {
    if (!f.status->ok()) return;  // spelling out each item of a long list would be slow
    expect(f, false, key, strf("is %.60s; it must be %s", dump_json(value).c_str(), wanted.c_str()));
}

bool has(const Fields& f, const char* key) { return find(f, key, false) != nullptr; }

Fields section(const Fields& f, const char* key) {
    const Json* value = find(f, key, false);
    if (value && !value->is_object()) reject(f, key, *value, "an object");
    return {value && value->is_object() ? value : nullptr, f.source + key + ".", f.status};
}

static int64_t checked_integer(const Fields& f, const char* key, const Json& value, int64_t low,
                               int64_t high) {
    const bool fits =
        value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX : value.is_number_integer();
    if (fits && value.get<int64_t>() >= low && value.get<int64_t>() <= high) return value.get<int64_t>();
    reject(f, key, value,
           low == high ? std::to_string(low) : strf("a whole number from %ld to %ld", low, high));
    return low;
}

int64_t integer(const Fields& f, const char* key, int64_t low, int64_t high,
                std::optional<int64_t> fallback) {
    const Json* value = find(f, key, !fallback);
    return value ? checked_integer(f, key, *value, low, high) : fallback.value_or(low);
}

double number(const Fields& f, const char* key, double low, double high, std::optional<double> fallback) {
    const Json* value = find(f, key, !fallback);
    if (!value) return fallback.value_or(low);
    if (value->is_number() && value->get<double>() >= low && value->get<double>() <= high)
        return value->get<double>();
    reject(f, key, *value, strf("a number from %g to %g", low, high));
    return low;
}

bool boolean(const Fields& f, const char* key, bool fallback) {
    const Json* value = find(f, key, false);
    if (value && !value->is_boolean()) reject(f, key, *value, "true or false");
    return value && value->is_boolean() ? value->get<bool>() : fallback;
}

std::string text(const Fields& f, const char* key, const char* fallback) {
    const Json* value = find(f, key, !fallback);
    if (value && value->is_string()) return value->get<std::string>();
    if (value) reject(f, key, *value, "a string");
    return fallback ? fallback : "";
}

// Iterating a lone number or string yields that value.
static const Json* find_list(const Fields& f, const char* key) {
    const Json* value = find(f, key, false);
    if (value && value->is_object()) reject(f, key, *value, "a list");
    return value;
}

std::vector<int64_t> integers(const Fields& f, const char* key, int64_t low, int64_t high) {
    std::vector<int64_t> list;
    if (const Json* value = find_list(f, key))
        for (const Json& item : *value) list.push_back(checked_integer(f, key, item, low, high));
    return list;
}

std::vector<std::string> texts(const Fields& f, const char* key) {
    std::vector<std::string> list;
    const Json* value = find_list(f, key);
    if (!value) return list;
    for (const Json& item : *value) {
        if (item.is_string())
            list.push_back(item.get<std::string>());
        else
            reject(f, key, item, "a string");
    }
    return list;
}

}  // namespace spillway
