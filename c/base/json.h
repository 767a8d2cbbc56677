// JSON documents with their key order kept, and checked access to their fields.
// Include <nlohmann/json.hpp> only where a document is built or walked: it is slow to compile.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace spillway {

using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 128;
// For text from the network, since an object takes time quadratic in its members to fill.
constexpr int64_t kMaxRequestMembers = 1024;

// `source` names the text in a message. `max_members` bounds each object.
Status parse_json(std::string_view text, const std::string& source, Json* json,
                  int64_t max_members = INT64_MAX);
Status read_json(const std::string& path, Json* json);
// Bytes that are not UTF-8 become U+FFFD. A negative indent gives one compact line.
std::string dump_json(const Json& json, int indent = -1);

// Reads the fields of one object. A null counts as absent. The first field that is missing, of the
// wrong type or out of range is recorded in *status, and the read returns a harmless value (the lower
// bound, for numbers), so a caller reads everything and checks once.
struct Fields {
    const Json* object;  // borrowed; null for an absent section
    std::string source;  // "DIR/config.json: text_config."
    Status* status;
};

Fields fields_of(const Json& json, const std::string& source, Status* status);
Fields section(const Fields& f, const char* key);
bool has(const Fields& f, const char* key);

// Without a fallback, the field must be there.
int64_t integer(const Fields& f, const char* key, int64_t low, int64_t high,
                std::optional<int64_t> fallback = {});
double number(const Fields& f, const char* key, double low, double high, std::optional<double> fallback = {});
bool boolean(const Fields& f, const char* key, bool fallback);
std::string text(const Fields& f, const char* key, const char* fallback = nullptr);
// An array of integers, or one alone; empty if absent.
std::vector<int64_t> integers(const Fields& f, const char* key, int64_t low, int64_t high);
// An array of strings, or one alone; empty if absent.
std::vector<std::string> texts(const Fields& f, const char* key);
// Records "<source><key> <complaint>" unless the condition holds.
void expect(const Fields& f, bool condition, const char* key, const std::string& complaint);

}  // namespace spillway
