// What a tool's JSON Schema says about its arguments, for the formats that write them one by one.
#pragma once

#include <string>
#include <vector>

#include "text/tool_json.h"

namespace spillway {

// One of the types that an argument may have.
struct Variant {
    std::string type;    // as in Argument; an integer is a number
    std::string schema;  // JSON that stands alone, and allows only this type
};

struct Parameter {
    std::string key;
    bool required = false;
    std::vector<Variant> variants = {};
};

// Each branch of an argument takes a copy of the definitions, so a small schema could fill the memory.
constexpr size_t kMaxExpandedBytes = 8 << 20;

struct Tool {
    std::string name;
    bool strict = false;
    std::string schema;  // JSON, of the object of all its arguments
};

// `json` is an array in the shape of OpenAI's, or empty.
Status read_tools(const std::string& json, std::vector<Tool>* tools);

// Fails if the schema says more than can be checked one argument at a time.
Status read_parameters(const Tool& tool, std::vector<Parameter>* parameters);

// Makes a string of each value that is JSON of a type that the tool `name` does not allow there.
void settle_types(const std::string& tools, const std::string& name, std::vector<Argument>& arguments);

}  // namespace spillway
