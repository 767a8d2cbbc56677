// An interpreter for chat templates: Jinja as transformers sets it up, with trim_blocks, lstrip_blocks, loop
// controls and an immutable sandbox. A parsed Template is never changed, so threads may share it.
#pragma once

#include <string>
#include <vector>

#include "jinja/value.h"

namespace spillway::jinja {

// Each comment lists the node's children; those in brackets may be absent, and are then `nothing`.
enum class NodeKind : uint8_t {
    nothing,
    // Expressions.
    string,       // in `text`
    constant,     // any other literal
    variable,     // by `symbol`
    list,         // items
    tuple,        // items
    dict,         // key, value, key, value
    attribute,    // object; the name is in `text`
    item,         // object, key
    slice,        // object, [start], [stop], [step]
    call,         // callee, arguments
    filter,       // subject, arguments. For a test too
    keyword,      // value: an argument, with its name in `text`
    spread,       // value: *arguments, or **arguments if `text` is that
    operation,    // left, right
    negation,     // operand of `not`
    conjunction,  // left, right
    disjunction,  // left, right
    choice,       // condition, value, [other value]
    capture,      // body: its output as a string
    macro,        // body, parameters
    parameter,    // [default]
    // Statements. An expression is one too, and is printed.
    sequence,    // statements
    scope,       // body
    branch,      // condition, body, condition, body, ..., [else]
    loop,        // target, sequence, [condition], body, [else]
    assignment,  // target, value
    next_item,   // `continue`
    leave_loop,  // `break`
};

enum class Operator : uint8_t {
    add,
    subtract,
    multiply,
    divide,
    floor_divide,
    modulo,
    power,
    concatenate,
    equal,
    unequal,
    less,
    at_most,
    greater,
    at_least,
    contained,
};

struct Node {
    NodeKind kind = NodeKind::nothing;
    int line = 0;
    std::vector<int> children = {};  // positions in Template::nodes
    std::string text = {};
    int symbol = 0;  // the position of `text` in Template::symbols
    Operator operation = {};
    Value constant = {};
    Builtin builtin = nullptr;  // null for an unknown filter or test, which fails only if it is reached
};

// Every template has these symbols, at these positions.
constexpr const char* kFixedSymbols[] = {"loop", "caller", "varargs", "kwargs"};
constexpr int kLoopSymbol = 0, kCallerSymbol = 1, kVarargsSymbol = 2, kKwargsSymbol = 3;

struct Template {
    std::vector<Node> nodes;           // the first is `nothing`, and the last is the whole
    std::vector<std::string> symbols;  // the names of variables
};

// A message starts with the number of the line.
Status parse(std::string_view source, Template* parsed);

// The output, as a string that lives as long as the context, whose status says whether it is whole.
Value render(Context& c, const Template& t, const Value& variables);

}  // namespace spillway::jinja
