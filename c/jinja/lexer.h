// A template's source as tokens, with its comments gone and its white-space control applied.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace spillway::jinja {

enum class TokenKind { text, open_output, open_block, close, word, string, integer, real, end };

struct Token {
    TokenKind kind;
    std::string text;  // a word is a name or an operator; a string is unescaped
    int line;
};

// The last token is `end`.
Status tokenize(std::string_view source, std::vector<Token>* tokens);

}  // namespace spillway::jinja
