// The replies that a request allows, as a grammar in the dialect of Lark that llguidance reads.
#pragma once

#include "text/chat.h"
#include "text/grammar.h"
#include "text/tool_schema.h"

namespace spillway {

// The request's tools that its tool_choice leaves.
Status callable_tools(const ChatRequest& request, std::vector<Tool>* tools);

// All of it is borrowed.
struct ReplyRules {
    const ChatFormat& format;
    const Tokenizer& tokenizer;
    const ChatRequest& request;
    const Prompt& prompt;
    std::span<const Tool> tools;  // the callable ones
    bool is_single_call = false;
};

// The request's field that needs a grammar, for messages; null if any reply will do.
const char* grammar_source(const ReplyRules& rules);

// Reasoning stays free. Strict tools are held to their schemas. Where a call is required, other tools are too
// if that is possible, and else to the names and types of their arguments.
Status reply_grammar(const Grammars& grammars, const ReplyRules& rules, std::string* lark);

}  // namespace spillway
