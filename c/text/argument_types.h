// The types that a tool's JSON Schema allows its arguments, and values converted to them.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace spillway {

enum TypeBit : unsigned {
    kStringType = 1,
    kIntegerType = 2,
    kFractionType = 4,
    kBooleanType = 8,
    kNullType = 16,
    kObjectType = 32,
    kArrayType = 64,
    kAnyType = 127,
};

struct ValueTypes {
    unsigned bits = kAnyType;
    std::vector<std::string> strings = {};  // those that an enum or a const names
};

struct ArgumentTypes {
    std::map<std::string, ValueTypes> declared = {};
    ValueTypes others = {};
    std::vector<std::string> required = {};
};

// Follows references and combinations. A part that cannot be read allows any type.
ArgumentTypes read_argument_types(const Json& schema);
const ValueTypes& types_of(const ArgumentTypes& arguments, const std::string& key);

// The schema that the `$ref` of `schema` points to within `root`, or null.
const Json* follow_reference(const Json& root, const Json& schema);

// What a call's markup says that a value is.
enum class Notation { untyped, string, json };

// The JSON of a value as the model wrote it. The schema decides the type, and the notation where the schema
// allows several. A value that fits no allowed type keeps the type that it looks like.
std::string typed_value(std::string_view text, Notation notation, const ValueTypes& types);

enum class ValueKind { undecided, string, structure };

// Predicts what typed_value will make of any value that begins with `start`, so that the value can be
// streamed. A structure is an object or an array.
ValueKind foresee_value(std::string_view start, Notation notation, const ValueTypes& types);

}  // namespace spillway
