// The parsers, as entry points that take any bytes. libFuzzer runs them for minutes, and the tests briefly.
#pragma once

#include <cassert>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace spillway::fuzz {

struct Target {
    const char* name;
    // Fills an empty folder with what `run` needs, and gives inputs that it accepts.
    std::vector<std::string> (*prepare)(const std::string& folder);
    // Gives the parser's verdict, and asserts what must hold of anything that it accepts.
    Status (*run)(const std::string& folder, std::string_view input);
};

extern const Target kShards, kGguf, kConfig, kTokenizer, kState, kReply, kRequest, kTemplate;
constexpr const Target* kTargets[] = {&kShards, &kGguf,  &kConfig,  &kTokenizer,
                                      &kReply,  &kState, &kRequest, &kTemplate};

// One random edit. Most keep JSON well formed, so that they reach the code behind the JSON parser.
std::string mutate(std::string_view input, uint64_t seed);

// An input of several parts has this between them.
constexpr char kBetween = '\f';

inline std::string_view take_part(std::string_view* input) {
    const std::string_view part = input->substr(0, input->find(kBetween));
    input->remove_prefix(std::min(part.size() + 1, input->size()));
    return part;
}

inline void must(const Status& status) { assert(status.ok()); }

}  // namespace spillway::fuzz
