// Expressions, from the tightest binding to the loosest.
#include <charconv>

#include "base/unicode.h"
#include "jinja/builtins.h"
#include "jinja/parser.h"

namespace spillway::jinja {

static int add_constant(Parser& p, const Value& value) {
    const int node = add_node(p, NodeKind::constant);
    p.made.nodes[node].constant = value;
    return node;
}

static int add_operation(Parser& p, Operator operation, int left, int right) {
    const int node = add_node(p, NodeKind::operation, {left, right});
    p.made.nodes[node].operation = operation;
    return node;
}

static int parse_number(Parser& p) {
    const Token& token = peek(p);
    const char *begin = token.text.data(), *end = begin + token.text.size();
    Value value = token.kind == TokenKind::integer ? integer_value(0) : real_value(0);
    const auto result = is_whole(value) ? std::from_chars(begin, end, value.integer)
                                        : std::from_chars(begin, end, value.real);
    if (result.ec != std::errc()) complain(p, "a number is too large");
    p.next++;
    return add_constant(p, value);
}

// Follows the opening bracket, and takes the closing one.
static std::vector<int> parse_items(Parser& p, std::string_view closing, bool with_keys) {
    std::vector<int> items;
    while (p.status.ok() && !at_word(p, closing)) {
        if (with_keys) {
            items.push_back(parse_expression(p));
            require(p, ":");
        }
        items.push_back(parse_expression(p));
        if (!at_word(p, closing)) require(p, ",");
    }
    require(p, closing);
    return items;
}

static int parse_bracketed(Parser& p) {
    const std::string opening = peek(p).text;
    p.next++;
    if (opening == "[") return add_node(p, NodeKind::list, parse_items(p, "]", false));
    if (opening == "{") return add_node(p, NodeKind::dict, parse_items(p, "}", true));
    const int inner = at_word(p, ")") ? add_node(p, NodeKind::tuple) : parse_tuple(p);
    require(p, ")");
    return inner;
}

static bool at_bracket(const Parser& p) { return at_word(p, "(") || at_word(p, "[") || at_word(p, "{"); }

static bool at_primary(const Parser& p) {
    const Token& token = peek(p);
    if (token.kind == TokenKind::word)
        return at_bracket(p) || is_word_character(first_character(token.text).code);
    return token.kind == TokenKind::string || token.kind == TokenKind::integer ||
           token.kind == TokenKind::real;
}

static int parse_primary(Parser& p) {
    if (!at_primary(p)) complain_of_next(p, "an expression");
    if (at_bracket(p)) return parse_bracketed(p);
    if (peek(p).kind == TokenKind::integer || peek(p).kind == TokenKind::real) return parse_number(p);
    if (peek(p).kind == TokenKind::string) {
        std::string text;
        for (; peek(p).kind == TokenKind::string; p.next++) text += peek(p).text;
        return add_node(p, NodeKind::string, {}, text);
    }
    const std::string name = take_name(p);
    if (name == "true" || name == "True") return add_constant(p, boolean_value(true));
    if (name == "false" || name == "False") return add_constant(p, boolean_value(false));
    if (name == "none" || name == "None") return add_constant(p, kNone);
    return add_named_node(p, NodeKind::variable, name);
}

// The children of a call or a filter: `first`, and the arguments in brackets if there are any.
static std::vector<int> parse_arguments(Parser& p, int first) {
    std::vector<int> children = {first};
    if (!at_word(p, "(")) return children;
    require(p, "(");
    while (p.status.ok() && !at_word(p, ")")) {
        const bool spreads = at_word(p, "*") || at_word(p, "**");
        if (spreads || at_word(p, "=", 1)) {
            const std::string text = spreads ? peek(p).text : take_name(p);
            p.next++;
            children.push_back(
                add_node(p, spreads ? NodeKind::spread : NodeKind::keyword, {parse_expression(p)}, text));
        } else {
            children.push_back(parse_expression(p));
        }
        if (!at_word(p, ")")) require(p, ",");
    }
    require(p, ")");
    return children;
}

static int parse_subscript(Parser& p, int object) {
    std::vector<int> children = {object};
    require(p, "[");
    for (bool has_more = true; has_more; has_more = children.size() < 4 && accept(p, ":"))
        children.push_back(at_word(p, ":") || (at_word(p, "]") && children.size() > 1) ? kNothing
                                                                                       : parse_expression(p));
    require(p, "]");
    if (children.size() == 2) return add_node(p, NodeKind::item, std::move(children));
    children.resize(4, kNothing);
    return add_node(p, NodeKind::slice, std::move(children));
}

static int parse_postfix(Parser& p, int node) {
    while (true) {
        if (at_word(p, "(")) {
            node = add_node(p, NodeKind::call, parse_arguments(p, node));
        } else if (at_word(p, "[")) {
            node = parse_subscript(p, node);
        } else if (at_word(p, ".")) {
            require(p, ".");
            node = peek(p).kind == TokenKind::integer
                       ? add_node(p, NodeKind::item, {node, parse_number(p)})
                       : add_node(p, NodeKind::attribute, {node}, take_name(p));
        } else {
            return node;
        }
    }
}

static int add_builtin(Parser& p, Builtin builtin, const std::string& title, std::vector<int> children) {
    const int node = add_node(p, NodeKind::filter, std::move(children), title);
    p.made.nodes[node].builtin = builtin;
    return node;
}

int parse_filter(Parser& p, int subject) {
    const std::string name = take_name(p);
    return add_builtin(p, find_filter(name), "filter " + name, parse_arguments(p, subject));
}

// A test may have one argument without brackets, as in `is divisibleby 3`.
static int parse_test(Parser& p, int subject) {
    const bool is_negated = accept(p, "not");
    const std::string name = take_name(p);
    const bool is_bare =
        at_primary(p) && !at_word(p, "(") && !at_word(p, "else") && !at_word(p, "or") && !at_word(p, "and");
    const int test = add_builtin(
        p, find_test(name), "test " + name,
        is_bare ? std::vector{subject, parse_postfix(p, parse_primary(p))} : parse_arguments(p, subject));
    return is_negated ? add_node(p, NodeKind::negation, {test}) : test;
}

// A sign binds more tightly than a filter.
static int parse_unary(Parser& p) {
    int64_t sign = 0;
    for (; at_word(p, "-") || at_word(p, "+"); p.next++)
        sign = (sign == 0 ? 1 : sign) * (at_word(p, "-") ? -1 : 1);
    int node = parse_postfix(p, parse_primary(p));
    if (sign != 0) node = add_operation(p, Operator::subtract, add_constant(p, integer_value(0)), node);
    if (sign > 0) node = add_operation(p, Operator::subtract, add_constant(p, integer_value(0)), node);
    while (at_word(p, "|") || at_word(p, "is")) {
        const bool is_filter = at_word(p, "|");
        p.next++;
        node = is_filter ? parse_filter(p, node) : parse_test(p, node);
    }
    return node;
}

namespace {

struct Infix {
    std::string_view word;
    Operator operation;
    int level;  // the higher binds more tightly
};

}  // namespace

constexpr int kComparing = 0, kUnary = 5;
constexpr Infix kInfixes[] = {
    {"==", Operator::equal, 0},        {"!=", Operator::unequal, 0}, {"<", Operator::less, 0},
    {"<=", Operator::at_most, 0},      {">", Operator::greater, 0},  {">=", Operator::at_least, 0},
    {"in", Operator::contained, 0},    {"+", Operator::add, 1},      {"-", Operator::subtract, 1},
    {"~", Operator::concatenate, 2},   {"*", Operator::multiply, 3}, {"/", Operator::divide, 3},
    {"//", Operator::floor_divide, 3}, {"%", Operator::modulo, 3},   {"**", Operator::power, 4}};

static const Infix* next_infix(const Parser& p, int level, size_t ahead = 0) {
    for (const Infix& infix : kInfixes)
        if (infix.level == level && at_word(p, infix.word, ahead)) return &infix;
    return nullptr;
}

static int parse_arithmetic(Parser& p, int level) {
    if (level == kUnary) return parse_unary(p);
    int left = parse_arithmetic(p, level + 1);
    while (const Infix* infix = next_infix(p, level)) {
        p.next++;
        left = add_operation(p, infix->operation, left, parse_arithmetic(p, level + 1));
    }
    return left;
}

// a < b < c is a < b and b < c.
static int parse_comparison(Parser& p) {
    int left = parse_arithmetic(p, kComparing + 1), chain = kNothing;
    while (true) {
        const bool is_negated = at_word(p, "not") && at_word(p, "in", 1);
        const Infix* infix = next_infix(p, kComparing, is_negated ? 1 : 0);
        if (!infix) return chain == kNothing ? left : chain;
        p.next += is_negated ? 2 : 1;
        const int right = parse_arithmetic(p, kComparing + 1);
        int comparison = add_operation(p, infix->operation, left, right);
        if (is_negated) comparison = add_node(p, NodeKind::negation, {comparison});
        chain = chain == kNothing ? comparison : add_node(p, NodeKind::conjunction, {chain, comparison});
        left = right;
    }
}

static int parse_negation(Parser& p) {
    int64_t negations = 0;
    for (; at_word(p, "not"); p.next++) negations++;
    int node = parse_comparison(p);
    for (; negations > 0; negations--) node = add_node(p, NodeKind::negation, {node});
    return node;
}

static int parse_chain(Parser& p, std::string_view word, NodeKind kind, int (*parse_operand)(Parser&)) {
    int left = parse_operand(p);
    while (at_word(p, word)) {
        p.next++;
        left = add_node(p, kind, {left, parse_operand(p)});
    }
    return left;
}

static int parse_conjunction(Parser& p) {
    return parse_chain(p, "and", NodeKind::conjunction, parse_negation);
}
static int parse_disjunction(Parser& p) {
    return parse_chain(p, "or", NodeKind::disjunction, parse_conjunction);
}

int parse_expression(Parser& p, bool with_choice) {
    p.depth++;
    if (p.depth > kMaxSyntaxDepth) complain(p, "an expression is nested too deep");
    int node = parse_disjunction(p);
    while (with_choice && at_word(p, "if")) {
        p.next++;
        const int condition = parse_disjunction(p);
        const bool has_else = accept(p, "else");
        node = add_node(p, NodeKind::choice, {condition, node, has_else ? parse_expression(p) : kNothing});
    }
    p.depth--;
    return node;
}

int parse_tuple(Parser& p, bool with_choice) {
    std::vector<int> items = {parse_expression(p, with_choice)};
    if (!at_word(p, ",")) return items[0];
    while (at_word(p, ",")) {
        p.next++;
        if (peek(p).kind != TokenKind::close && !at_word(p, ")"))
            items.push_back(parse_expression(p, with_choice));
    }
    return add_node(p, NodeKind::tuple, std::move(items));
}

}  // namespace spillway::jinja
