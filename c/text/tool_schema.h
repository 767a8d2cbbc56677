// What a tool's JSON Schema says about its arguments, for the formats that write them one by one.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "text/argument_types.h"

namespace spillway {

// One of the types that an argument may have.
struct Variant {
    std::string type;    // as json_type names it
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
    ArgumentTypes arguments = {};
};

// `json` is an array in the shape of OpenAI's, or empty.
Status read_tools(const std::string& json, std::vector<Tool>* tools);
// Null if there is none.
const Tool* find_tool(std::span<const Tool> tools, std::string_view name);

// The tool's schema, cut down to the names and types of its arguments and which are required.
std::string schema_of_types(const Tool& tool);

// Fails if the schema says more than can be checked one argument at a time.
Status read_parameters(const Tool& tool, std::vector<Parameter>* parameters);

}  // namespace spillway
