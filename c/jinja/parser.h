// What the parsers of expressions and of statements share. Each function that reads a node returns its
// position. The first failure is kept, and every token after it reads as the end.
#pragma once

#include <unordered_map>

#include "jinja/lexer.h"
#include "jinja/template.h"

namespace spillway::jinja {

constexpr int kNothing = 0;
constexpr int kMaxSyntaxDepth = 100;

struct Parser {
    std::vector<Token> tokens = {};
    size_t next = 0;
    Template made = {};
    std::unordered_map<std::string, int> symbols = {};
    int depth = 0, open_loops = 0;
    Status status = {};
};

const Token& peek(const Parser& p, size_t ahead = 0);
bool at_word(const Parser& p, std::string_view word, size_t ahead = 0);
// Takes the word if it is next.
bool accept(Parser& p, std::string_view word);
void require(Parser& p, std::string_view word);
std::string take_name(Parser& p);
void complain(Parser& p, const std::string& complaint);
// "<wanted> should come here, not <the next token>"
void complain_of_next(Parser& p, std::string_view wanted);

int add_node(Parser& p, NodeKind kind, std::vector<int> children = {}, std::string text = {});
// A node whose text is the name of a variable.
int add_named_node(Parser& p, NodeKind kind, const std::string& name, std::vector<int> children = {});

// With `with_choice` false, a following `if` is left alone.
int parse_expression(Parser& p, bool with_choice = true);
// An expression, or several that commas make a tuple of.
int parse_tuple(Parser& p, bool with_choice = true);
// A filter's name and arguments.
int parse_filter(Parser& p, int subject);

}  // namespace spillway::jinja
