#include "text/tool_json.h"

#include <nlohmann/json.hpp>

#include <map>

#include "base/json.h"

namespace spillway {

static void append_sorted(const Json& json, std::string* out) {
    if (!json.is_structured() || json.empty()) {
        *out += dump_json(json);
    } else if (json.is_array()) {
        *out += '[';
        for (const Json& item : json) {
            append_sorted(item, out);
            *out += ',';
        }
        out->back() = ']';
    } else {
        std::map<std::string_view, const Json*> members;
        for (auto member = json.begin(); member != json.end(); ++member) members[member.key()] = &*member;
        *out += '{';
        for (const auto& [key, value] : members) {
            *out += dump_json(key) + ':';
            append_sorted(*value, out);
            *out += ',';
        }
        out->back() = '}';
    }
}

Status sort_json(std::string_view json, const std::string& source, std::string* sorted) {
    Json parsed;
    TRY(parse_json(json, source, &parsed));
    sorted->clear();
    append_sorted(parsed, sorted);
    return {};
}

constexpr std::string_view kJsonSpaces = " \t\r\n";

std::string_view trim_json(std::string_view text) {
    const size_t start = text.find_first_not_of(kJsonSpaces);
    if (start == text.npos) return {};
    return text.substr(start, text.find_last_not_of(kJsonSpaces) + 1 - start);
}

// Within a valid object: takes the next key or value, and the punctuation that ends it.
static std::string_view take_item(std::string_view* rest) {
    size_t at = 0;
    bool in_string = false;
    for (int64_t depth = 0;; at++) {
        const char c = (*rest)[at];
        if (c == '\\') at++;
        if (c == '"') in_string = !in_string;
        if (in_string) continue;
        if (depth == 0 && (c == ':' || c == ',' || c == '}')) break;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    }
    const std::string_view item = rest->substr(0, at);
    *rest = (*rest)[at] == '}' ? std::string_view() : rest->substr(at + 1);
    return trim_json(item);
}

static const char* type_of(std::string_view value) {
    switch (value[0]) {
        case '"': return "string";
        case '{': return "object";
        case '[': return "array";
        case 't':
        case 'f': return "boolean";
        case 'n': return "null";
        default: return "number";
    }
}

static std::string unquote(std::string_view valid_string) {
    return Json::parse(valid_string).get<std::string>();
}

bool split_arguments(std::string_view json, std::vector<Argument>* arguments) {
    const size_t start = json.find_first_not_of(kJsonSpaces);
    if (start == json.npos || json[start] != '{' || !Json::accept(json)) return false;
    for (std::string_view rest = json.substr(start + 1); !rest.empty();) {
        const std::string_view key = take_item(&rest);
        if (key.empty()) break;  // {}
        const std::string_view value = take_item(&rest);
        arguments->push_back(
            {unquote(key), type_of(value), value[0] == '"' ? unquote(value) : std::string(value)});
    }
    return true;
}

std::vector<std::string> split_list(std::string_view json) {
    Json parsed;
    if (!parse_json(json, "", &parsed).ok()) return {};
    if (!parsed.is_array()) return {dump_json(parsed)};
    std::vector<std::string> items;
    for (const Json& item : parsed) items.push_back(dump_json(item));
    return items;
}

static std::string dump_spaced(const Json& json) {
    if (!json.is_structured()) return dump_json(json);
    std::string members;
    for (auto member = json.begin(); member != json.end(); ++member) {
        if (!members.empty()) members += ", ";
        if (json.is_object()) members += dump_json(member.key()) + ": ";
        members += dump_spaced(*member);
    }
    return json.is_object() ? '{' + members + '}' : '[' + members + ']';
}

Status space_json(std::string_view json, const std::string& source, std::string* spaced) {
    Json parsed;
    TRY(parse_json(json, source, &parsed, kMaxRequestMembers));
    *spaced = dump_spaced(parsed);
    return {};
}

Status spell_functions(std::string_view json, std::vector<std::string>* tools) {
    Json parsed;
    TRY(parse_json(json, "tools", &parsed));
    if (!parsed.is_array()) return fail("tools must be an array");
    for (Json& tool : parsed) {
        if (!tool.contains("function") || !tool["function"].is_object())
            return fail("tools[%zu] has no function object; only functions are supported", tools->size());
        tools->push_back(dump_spaced(tool["function"]));
    }
    return {};
}

std::vector<Argument> spell_arguments(std::string_view json) {
    std::vector<Argument> arguments;
    std::string spaced;
    const bool is_object = space_json(json, "arguments", &spaced).ok() && split_arguments(spaced, &arguments);
    if (!is_object && json.find_first_not_of(kJsonSpaces) != json.npos)
        arguments.push_back({"arguments", "string", std::string(json)});
    return arguments;
}

const char* json_type(std::string_view text) {
    Json parsed;
    const size_t start = text.find_first_not_of(kJsonSpaces);
    // The parser would skip a byte order mark, and stop at a NUL.
    const bool plain = start != text.npos && uint8_t(text[start]) < 0x80 && text.find('\0') == text.npos;
    return plain && parse_json(text, "", &parsed).ok() ? type_of(text.substr(start)) : nullptr;
}

std::string escape_attribute(std::string_view value) {
    std::string escaped;
    for (const char c : value) escaped += c == '&' ? "&amp;" : c == '"' ? "&quot;" : std::string(1, c);
    return escaped;
}

std::string unescape_attribute(std::string_view value) {
    std::string text;
    while (!value.empty()) {
        const std::string_view entity = value.starts_with("&amp;")    ? "&amp;"
                                        : value.starts_with("&quot;") ? "&quot;"
                                                                      : "";
        text += entity == "&quot;" ? '"' : value[0];
        value.remove_prefix(std::max<size_t>(entity.size(), 1));
    }
    return text;
}

}  // namespace spillway
