#include "text/tool_schema.h"

#include <algorithm>

#include "text/json_list.h"
#include "text/tool_json.h"

namespace spillway {

constexpr int kMaxBranches = 64;  // of one argument's schema, which may refer to itself

Status read_tools(const std::string& json, std::vector<Tool>* tools) {
    if (json.empty()) return {};
    Json request;
    TRY(parse_json(json, "tools", &request["tools"]));
    Status status;
    for (const Fields& tool : objects({&request, "", &status}, "tools")) {
        expect(tool, text(tool, "type", "function") == "function", "type", "must be function");
        const Fields function = section(tool, "function");
        const bool is_strict = boolean(function, "strict", false);
        const bool has_schema =
            has(function, "parameters") && (is_strict || (*function.object)["parameters"].is_object());
        const Fields parameters = has_schema ? section(function, "parameters") : Fields{};
        Json schema = parameters.object ? *parameters.object : Json{{"additionalProperties", false}};
        schema["type"] = "object";
        tools->push_back({text(function, "name"), is_strict, dump_json(schema), read_argument_types(schema)});
        expect(function, !tools->back().name.empty(), "name", "is empty");
    }
    return status;
}

const Tool* find_tool(std::span<const Tool> tools, std::string_view name) {
    const auto found = std::ranges::find(tools, name, &Tool::name);
    return found == tools.end() ? nullptr : &*found;
}

std::string schema_of_types(const Tool& tool) {
    constexpr std::pair<unsigned, const char*> kNames[] = {
        {kStringType, "string"},   {kIntegerType, "integer"}, {kFractionType, "number"},
        {kBooleanType, "boolean"}, {kNullType, "null"},       {kObjectType, "object"},
        {kArrayType, "array"}};
    // Models write arguments in the order of the schema, so that is kept.
    Json properties = Json::parse(tool.schema).value("properties", Json());
    if (!properties.is_object()) properties = Json::object();
    for (const auto& [key, types] : tool.arguments.declared) {
        Json names = Json::array();
        for (const auto& [bit, name] : kNames)
            if (types.bits & bit) names.push_back(name);
        properties[key] = names.empty() ? Json::object() : Json{{"type", names}};
    }
    return dump_json({{"type", "object"},
                      {"properties", properties},
                      {"required", tool.arguments.required},
                      {"additionalProperties", properties.empty()}});
}

static std::string type_name(const Json& value) { return json_type(dump_json(value)); }

// Adds `schema` narrowed to one type, unless its list of values has none of that type. Returns about the
// bytes that this took.
static size_t add_variant(const Json& root, Json schema, const std::string& type, Parameter& parameter) {
    const std::string kind = type == "integer" ? "number" : type;
    if (schema.contains("const")) schema["enum"] = Json::array({schema["const"]});
    if (schema.contains("enum")) {
        Json values = Json::array();
        for (const Json& value : schema["enum"])
            if (type_name(value) == kind) values.push_back(value);
        if (values.empty()) return dump_json(schema).size();
        schema["enum"] = values;
    }
    schema["type"] = type;
    if (dump_json(schema).find("\"$ref\"") != std::string::npos)
        for (const char* key : {"$defs", "definitions"})
            if (root.contains(key)) schema[key] = root[key];
    return parameter.variants.emplace_back(Variant{kind, dump_json(schema)}).schema.size();
}

namespace {

struct Spent {
    int branches = 0;  // on this argument
    size_t bytes = 0;  // on all of the tool's
};

}  // namespace

// Throws what the JSON library does at a schema of the wrong shape.
static void add_variants(const Json& root, Json schema, Spent& spent, Parameter& parameter) {
    spent.branches++;
    if (spent.branches > kMaxBranches) throw std::length_error(strf("it has over %d branches", kMaxBranches));
    if (schema == true) schema = Json::object();
    for (const std::string key : {"$ref", "anyOf", "oneOf", "allOf"}) {
        if (!schema.contains(key) || (key == "allOf" && schema[key].size() != 1)) continue;
        const Json choices =
            key == "$ref"
                ? Json::array({root.at(Json::json_pointer(schema[key].get<std::string>().substr(1)))})
                : schema[key];
        schema.erase(key);
        for (const Json& choice : choices) {
            Json merged = schema;
            merged.update(choice);
            add_variants(root, merged, spent, parameter);
        }
        return;
    }
    const Json types = schema.value("type", Json{"string", "number", "boolean", "null", "object", "array"});
    if (types.size() > kMaxBranches) throw std::length_error("it has too many types");
    for (const Json& type : types) {
        spent.bytes += add_variant(root, schema, type.get<std::string>(), parameter);
        if (spent.bytes > kMaxExpandedBytes) throw std::length_error("its branches are too large");
    }
}

// Schema generators put a type that refers to itself among the definitions, and only a reference at the top.
static Json without_reference(const Json& root) {
    const Json* target = follow_reference(root, root);
    return target && !root.contains("properties") ? *target : root;
}

Status read_parameters(const Tool& tool, std::vector<Parameter>* parameters) {
    try {
        const Json root = Json::parse(tool.schema), top = without_reference(root);
        const Json required = top.value("required", Json::array());
        Json properties = top.value("properties", Json::object());
        if (required.size() > kMaxRequestMembers) throw std::length_error("it requires too many arguments");
        for (const Json& key : required) properties.emplace(key.get<std::string>(), true);
        Spent spent;
        for (const auto& property : properties.items()) {
            Parameter parameter = {property.key(),
                                   std::count(required.begin(), required.end(), property.key()) > 0};
            spent.branches = 0;
            if (property.value() != false) add_variants(root, property.value(), spent, parameter);
            parameters->push_back(std::move(parameter));
        }
        for (const char* key :
             {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "dependentRequired",
              "dependentSchemas", "minProperties", "maxProperties", "patternProperties"})
            if (top.contains(key)) throw std::invalid_argument(strf("it has %s at its top", key));
    } catch (const std::exception& error) {
        return fail("its parameters are beyond the limits: %.200s", error.what());
    }
    return {};
}

}  // namespace spillway
