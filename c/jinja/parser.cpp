#include "jinja/parser.h"

#include <algorithm>
#include <utility>

#include "base/unicode.h"

namespace spillway::jinja {

const Token& peek(const Parser& p, size_t ahead) {
    return p.status.ok() && p.next + ahead < p.tokens.size() ? p.tokens[p.next + ahead] : p.tokens.back();
}

bool at_word(const Parser& p, std::string_view word, size_t ahead) {
    return peek(p, ahead).kind == TokenKind::word && peek(p, ahead).text == word;
}

bool accept(Parser& p, std::string_view word) {
    const bool found = at_word(p, word);
    p.next += found;
    return found;
}

void complain(Parser& p, const std::string& complaint) {
    if (p.status.ok()) p.status = fail("line %d: %s", peek(p).line, complaint.c_str());
}

void complain_of_next(Parser& p, std::string_view wanted) {
    std::string found = peek(p).text.substr(0, 40);
    complain(p, std::string(wanted) + " should come here, not " + take_characters(&found, true));
}

void require(Parser& p, std::string_view word) {
    if (!at_word(p, word)) complain_of_next(p, word);
    p.next++;
}

std::string take_name(Parser& p) {
    const Token& token = peek(p);
    if (token.kind != TokenKind::word || !is_word_character(first_character(token.text).code))
        complain_of_next(p, "a name");
    p.next++;
    return token.text;
}

int add_node(Parser& p, NodeKind kind, std::vector<int> children, std::string text) {
    const int line = p.tokens[std::clamp<size_t>(p.next, 1, p.tokens.size()) - 1].line;
    p.made.nodes.push_back({kind, line, std::move(children), std::move(text)});
    return int(p.made.nodes.size()) - 1;
}

static int symbol_of(Parser& p, const std::string& name) {
    const auto [entry, is_new] = p.symbols.emplace(name, p.symbols.size());
    if (is_new) p.made.symbols.push_back(name);
    return entry->second;
}

int add_named_node(Parser& p, NodeKind kind, const std::string& name, std::vector<int> children) {
    const int node = add_node(p, kind, std::move(children), name);
    p.made.nodes[node].symbol = symbol_of(p, name);
    return node;
}

// ---- Statements

static int parse_statement(Parser& p);

static void close_tag(Parser& p) {
    accept(p, ":");
    if (peek(p).kind != TokenKind::close) complain_of_next(p, "the end of the tag");
    p.next++;
}

// Statements, up to the word of the first block tag that has one of `ends`, or else to the template's end.
static int parse_sequence(Parser& p, std::initializer_list<std::string_view> ends) {
    p.depth++;
    if (p.depth > kMaxSyntaxDepth) complain(p, "blocks are nested too deep");
    std::vector<int> statements;
    while (true) {
        const Token& token = peek(p);
        if (token.kind == TokenKind::end) {
            if (ends.size() > 0) complain_of_next(p, std::data(ends)[0]);
            break;
        }
        p.next++;
        if (token.kind == TokenKind::text) {
            statements.push_back(add_node(p, NodeKind::string, {}, token.text));
            continue;
        }
        const bool is_block = token.kind == TokenKind::open_block;
        if (is_block && std::ranges::any_of(ends, [&](std::string_view end) { return at_word(p, end); }))
            break;
        statements.push_back(is_block ? parse_statement(p) : parse_tuple(p));
        close_tag(p);
    }
    p.depth--;
    return add_node(p, NodeKind::sequence, std::move(statements));
}

// The end of this tag, a body, and the word that ends it.
static int parse_body(Parser& p, std::string_view end) {
    close_tag(p);
    const int body = parse_sequence(p, {end});
    require(p, end);
    return body;
}

// A body whose output is a value, which `break` cannot leave.
static int parse_closed_body(Parser& p, std::string_view end) {
    const int open_loops = std::exchange(p.open_loops, 0);
    const int body = parse_body(p, end);
    p.open_loops = open_loops;
    return body;
}

static int parse_else(Parser& p, std::string_view end) {
    const bool has_else = accept(p, "else");
    if (has_else) return parse_body(p, end);
    require(p, end);
    return kNothing;
}

static int parse_if(Parser& p) {
    std::vector<int> children;
    for (bool has_more = true; has_more; has_more = accept(p, "elif")) {
        children.push_back(parse_tuple(p, false));
        close_tag(p);
        children.push_back(parse_sequence(p, {"endif", "elif", "else"}));
    }
    children.push_back(parse_else(p, "endif"));
    return add_node(p, NodeKind::branch, std::move(children));
}

// A variable, an attribute of a namespace, or a tuple of them.
static int parse_target(Parser& p, int depth = 0) {
    if (depth > kMaxSyntaxDepth) complain(p, "brackets are nested too deep");
    std::vector<int> targets;
    bool is_tuple = false;
    for (bool has_more = true; has_more; is_tuple |= has_more) {
        if (at_word(p, "(")) {
            require(p, "(");
            targets.push_back(parse_target(p, depth + 1));
            require(p, ")");
        } else {
            targets.push_back(add_named_node(p, NodeKind::variable, take_name(p)));
        }
        if (at_word(p, ".")) {
            require(p, ".");
            targets.back() = add_node(p, NodeKind::attribute, {targets.back()}, take_name(p));
        }
        has_more = accept(p, ",");
    }
    return is_tuple ? add_node(p, NodeKind::tuple, std::move(targets)) : targets[0];
}

static int parse_for(Parser& p) {
    const int target = parse_target(p);
    require(p, "in");
    const int sequence = parse_tuple(p, false);
    const bool is_filtered = accept(p, "if");
    const int condition = is_filtered ? parse_expression(p) : kNothing;
    if (at_word(p, "recursive")) complain(p, "recursive loops are not supported");
    close_tag(p);
    p.open_loops++;
    const int body = parse_sequence(p, {"endfor", "else"});
    p.open_loops--;
    return add_node(p, NodeKind::loop, {target, sequence, condition, body, parse_else(p, "endfor")});
}

// Filters, each after a bar unless `starts_with_name`, and the body that they apply to.
static int parse_filtered_body(Parser& p, bool starts_with_name, std::string_view end) {
    const int capture = add_node(p, NodeKind::capture);
    int value = starts_with_name ? parse_filter(p, capture) : capture;
    while (at_word(p, "|")) {
        require(p, "|");
        value = parse_filter(p, value);
    }
    const int body = parse_closed_body(p, end);
    p.made.nodes[capture].children = {body};
    return value;
}

static int parse_set(Parser& p) {
    const int target = parse_target(p);
    const bool is_inline = accept(p, "=");
    return add_node(p, NodeKind::assignment,
                    {target, is_inline ? parse_tuple(p) : parse_filtered_body(p, false, "endset")});
}

static int parse_with(Parser& p) {
    std::vector<int> statements;
    while (peek(p).kind == TokenKind::word) {
        if (!statements.empty()) require(p, ",");
        const int target = parse_target(p);
        require(p, "=");
        statements.push_back(add_node(p, NodeKind::assignment, {target, parse_expression(p)}));
    }
    statements.push_back(parse_body(p, "endwith"));
    return add_node(p, NodeKind::scope, {add_node(p, NodeKind::sequence, std::move(statements))});
}

// The children of a macro, with the place of its body left open.
static std::vector<int> parse_parameters(Parser& p) {
    std::vector<int> children = {kNothing};
    require(p, "(");
    while (p.status.ok() && !at_word(p, ")")) {
        const std::string name = take_name(p);
        const bool has_default = accept(p, "=");
        children.push_back(
            add_named_node(p, NodeKind::parameter, name, {has_default ? parse_expression(p) : kNothing}));
        if (!at_word(p, ")")) require(p, ",");
    }
    require(p, ")");
    return children;
}

static int parse_macro(Parser& p) {
    const int target = add_named_node(p, NodeKind::variable, take_name(p));
    std::vector<int> children = parse_parameters(p);
    children[0] = parse_closed_body(p, "endmacro");
    return add_node(p, NodeKind::assignment, {target, add_node(p, NodeKind::macro, std::move(children))});
}

// The body becomes a macro, which the call passes as `caller`.
static int parse_call_block(Parser& p) {
    std::vector<int> children = at_word(p, "(") ? parse_parameters(p) : std::vector{kNothing};
    const int call = parse_expression(p);
    if (p.made.nodes[call].kind != NodeKind::call) complain(p, "a call block needs a call");
    children[0] = parse_closed_body(p, "endcall");
    const int caller =
        add_node(p, NodeKind::keyword, {add_node(p, NodeKind::macro, std::move(children))}, "caller");
    p.made.nodes[call].children.push_back(caller);
    return call;
}

static int parse_statement(Parser& p) {
    const std::string word = take_name(p);
    if (word == "if") return parse_if(p);
    if (word == "for") return parse_for(p);
    if (word == "set") return parse_set(p);
    if (word == "with") return parse_with(p);
    if (word == "macro") return parse_macro(p);
    if (word == "call") return parse_call_block(p);
    if (word == "filter") return parse_filtered_body(p, true, "endfilter");
    // transformers' own tag, which marks the assistant's text for training.
    if (word == "generation") return add_node(p, NodeKind::scope, {parse_closed_body(p, "endgeneration")});
    if ((word == "break" || word == "continue") && p.open_loops > 0)
        return add_node(p, word == "break" ? NodeKind::leave_loop : NodeKind::next_item);
    complain(p, "the tag " + word + " is unknown or out of place");
    return kNothing;
}

Status parse(std::string_view source, Template* parsed) {
    constexpr size_t kMaxSourceBytes = 1 << 20;
    if (source.size() > kMaxSourceBytes) return fail("line 1: it is longer than %zu bytes", kMaxSourceBytes);
    Parser p;
    TRY(tokenize(source, &p.tokens));
    for (const char* name : kFixedSymbols) symbol_of(p, name);
    add_node(p, NodeKind::nothing);
    parse_sequence(p, {});
    TRY(p.status);
    *parsed = std::move(p.made);
    return {};
}

}  // namespace spillway::jinja
