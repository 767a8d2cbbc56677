#include "text/argument_types.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "text/tool_json.h"

namespace spillway {

using View = std::string_view;

constexpr int kMaxSchemaDepth = 32;

namespace {

// References may form cycles and fan out, so a walk's depth and its total work are bounded.
struct SchemaWalk {
    const Json& root;
    int64_t steps_left;
};

}  // namespace

const Json* follow_reference(const Json& root, const Json& schema) {
    const auto reference = schema.find("$ref");
    if (reference == schema.end() || !reference->is_string()) return nullptr;
    const std::string& path = reference->get_ref<const std::string&>();
    if (!path.starts_with('#')) return nullptr;
    try {
        return &root.at(Json::json_pointer(path.substr(1)));
    } catch (const Json::exception&) {
        return nullptr;
    }
}

// Null if absent.
static const Json& member(const Json& schema, const char* key) {
    static const Json absent;
    const auto found = schema.find(key);
    return found == schema.end() ? absent : *found;
}

// The schemas that must hold as well as `schema`.
static std::vector<const Json*> conjuncts(const Json& root, const Json& schema) {
    std::vector<const Json*> all;
    if (const Json* target = follow_reference(root, schema)) all.push_back(target);
    for (const Json& part : member(schema, "allOf")) all.push_back(&part);
    return all;
}

// One list for each of anyOf, oneOf and if/then/else. A value must match one schema of every list.
static std::vector<std::vector<const Json*>> alternatives(const Json& schema) {
    std::vector<std::vector<const Json*>> lists;
    for (const char* key : {"anyOf", "oneOf"}) {
        if (member(schema, key).empty()) continue;
        lists.emplace_back();
        for (const Json& choice : member(schema, key)) lists.back().push_back(&choice);
    }
    if (schema.contains("if")) lists.push_back({&member(schema, "then"), &member(schema, "else")});
    return lists;
}

static unsigned bit_of(const Json& value) {
    if (value.is_number()) return value.is_number_float() ? kFractionType : kIntegerType;
    if (value.is_structured()) return value.is_object() ? kObjectType : kArrayType;
    return value.is_string() ? kStringType : value.is_boolean() ? kBooleanType : kNullType;
}

// Tools written for other APIs name their types in capitals, or as Python does.
static unsigned bits_named(const Json& type) {
    constexpr unsigned kNumber = kIntegerType | kFractionType;
    constexpr std::pair<View, unsigned> kNames[] = {
        {"str", kStringType},   {"int", kIntegerType}, {"number", kNumber},     {"float", kNumber},
        {"bool", kBooleanType}, {"null", kNullType},   {"object", kObjectType}, {"dict", kObjectType},
        {"array", kArrayType},  {"list", kArrayType}};
    std::string name = type.is_string() ? type.get<std::string>() : "";
    for (char& c : name) c = char(tolower(uint8_t(c)));
    for (const auto& [stem, bits] : kNames)
        if (name.starts_with(stem)) return bits;
    return kAnyType;
}

enum class Join { both, either };

static void join(SchemaWalk& walk, Join how, ValueTypes& types, const ValueTypes& more) {
    types.bits = how == Join::both ? types.bits & more.bits : types.bits | more.bits;
    walk.steps_left -= 1 + std::ssize(more.strings);
    if (walk.steps_left > 0)
        types.strings.insert(types.strings.end(), more.strings.begin(), more.strings.end());
}

static ValueTypes listed_types(SchemaWalk& walk, const Json& values) {
    ValueTypes types = {0};
    for (const Json& value : values) {
        walk.steps_left--;
        types.bits |= bit_of(value);
        // Only a string that reads as another type needs telling apart, and those are short.
        if (value.is_string() && value.get_ref<const std::string&>().size() <= 64)
            types.strings.push_back(value.get<std::string>());
    }
    return types;
}

static ValueTypes value_types(SchemaWalk& walk, const Json& schema, int depth) {
    ValueTypes types;
    walk.steps_left--;
    if (!schema.is_object() || depth > kMaxSchemaDepth || walk.steps_left < 0) return types;
    if (!member(schema, "type").empty()) types.bits = 0;
    for (const Json& type : member(schema, "type")) {
        walk.steps_left--;
        types.bits |= bits_named(type);
    }
    if (!member(schema, "enum").empty()) join(walk, Join::both, types, listed_types(walk, schema["enum"]));
    if (schema.contains("const")) {
        const Json& value = schema["const"];
        join(walk, Join::both, types,
             value.is_string() ? listed_types(walk, value) : ValueTypes{bit_of(value)});
    }
    for (const Json* part : conjuncts(walk.root, schema))
        join(walk, Join::both, types, value_types(walk, *part, depth + 1));
    for (const std::vector<const Json*>& choices : alternatives(schema)) {
        ValueTypes any = {0};
        for (const Json* choice : choices)
            join(walk, Join::either, any, value_types(walk, *choice, depth + 1));
        join(walk, Join::both, types, any);
    }
    if (member(schema, "nullable") == true) types.bits |= kNullType;
    if (types.bits == 0) types.bits = kAnyType;
    return types;
}

// An argument that only some of the schemas declare has the types that those give it.
static void join(SchemaWalk& walk, Join how, ArgumentTypes& arguments, const ArgumentTypes& more) {
    for (const auto& [key, types] : more.declared)
        join(walk, how, arguments.declared.try_emplace(key, ValueTypes{types.bits}).first->second, types);
    join(walk, how, arguments.others, more.others);
    if (how == Join::both)
        arguments.required.insert(arguments.required.end(), more.required.begin(), more.required.end());
}

// The arguments that a schema describes by itself. Patterns are not matched, so they all apply to any name.
static ArgumentTypes own_arguments(SchemaWalk& walk, const Json& schema, int depth) {
    ArgumentTypes arguments;
    if (member(schema, "properties").is_object())
        for (const auto& property : schema["properties"].items())
            arguments.declared[property.key()] = value_types(walk, property.value(), depth + 1);
    for (const Json& key : member(schema, "required")) {
        walk.steps_left--;
        if (key.is_string()) arguments.required.push_back(key.get<std::string>());
    }
    ValueTypes others = {0};
    for (const Json& pattern : member(schema, "patternProperties"))
        join(walk, Join::either, others, value_types(walk, pattern, depth + 1));
    if (member(schema, "additionalProperties").is_object())
        join(walk, Join::either, others, value_types(walk, schema["additionalProperties"], depth + 1));
    if (others.bits != 0) arguments.others = std::move(others);
    return arguments;
}

static ArgumentTypes argument_types(SchemaWalk& walk, const Json& schema, int depth) {
    walk.steps_left--;
    if (!schema.is_object() || depth > kMaxSchemaDepth || walk.steps_left < 0) return {};
    ArgumentTypes arguments = own_arguments(walk, schema, depth);
    for (const Json* part : conjuncts(walk.root, schema))
        join(walk, Join::both, arguments, argument_types(walk, *part, depth + 1));
    std::vector<std::vector<const Json*>> lists = alternatives(schema);
    for (const Json& dependent : member(schema, "dependentSchemas")) lists.push_back({&dependent});
    for (const std::vector<const Json*>& choices : lists) {
        ArgumentTypes any = {.others = {0}};
        for (const Json* choice : choices)
            join(walk, Join::either, any, argument_types(walk, *choice, depth + 1));
        join(walk, Join::both, arguments, any);
    }
    return arguments;
}

ArgumentTypes read_argument_types(const Json& schema) {
    SchemaWalk walk = {schema, 4 * std::ssize(dump_json(schema))};
    return argument_types(walk, schema, 0);
}

const ValueTypes& types_of(const ArgumentTypes& arguments, const std::string& key) {
    const auto found = arguments.declared.find(key);
    return found == arguments.declared.end() ? arguments.others : found->second;
}

// ---- Values

std::string typed_value(View text, Notation notation, const ValueTypes& types) {
    const bool allows_string = types.bits & kStringType;
    const bool is_listed = notation == Notation::untyped && std::ranges::count(types.strings, text) > 0;
    if (allows_string && (notation == Notation::string || is_listed)) return dump_json(text);

    View json = trim_json(text);
    if (!allows_string || notation == Notation::json)  // Python's spellings
        json = json == "True" ? "true" : json == "False" ? "false" : json == "None" ? "null" : json;
    if (!json_type(json)) return dump_json(text);
    const Json value = Json::parse(json);
    if (value.is_string() && notation != Notation::string && (notation == Notation::json || !allows_string))
        return typed_value(value.get_ref<const std::string&>(), Notation::string, types);
    if (value.is_string()) return dump_json(text);
    const bool fits = types.bits & bit_of(value);
    const bool stands =
        allows_string ? notation == Notation::json && value.is_null() : notation != Notation::string;
    return fits || stands ? std::string(json) : dump_json(text);
}

static bool may_be_scalar(View start) {
    const auto begins = [&](View word) { return word.starts_with(start); };
    return start.find_first_not_of("0123456789+-.eE") == View::npos || begins("true") || begins("false") ||
           begins("null");
}

ValueKind foresee_value(View start, Notation notation, const ValueTypes& types) {
    const bool allows_string = types.bits & kStringType;
    if (allows_string && notation == Notation::string) return ValueKind::string;
    if (notation == Notation::untyped && types.bits == kStringType) return ValueKind::string;
    start = trim_json(start);
    if (start.empty()) return ValueKind::undecided;
    const unsigned structure = start[0] == '{' ? kObjectType : start[0] == '[' ? kArrayType : 0U;
    if (types.bits & structure)
        return !allows_string || notation == Notation::json ? ValueKind::structure : ValueKind::undecided;
    const bool is_text = allows_string && notation == Notation::untyped && !may_be_scalar(start);
    return is_text ? ValueKind::string : ValueKind::undecided;
}

}  // namespace spillway
