// The replies that a request allows, as a grammar in the dialect of Lark that llguidance reads.
#pragma once

#include "text/chat.h"

namespace spillway {

struct ReplyGrammar {
    std::string lark;    // empty if any reply will do
    std::string source;  // the request's fields that it enforces, for messages
};

// A response format, a required call and strict tools each need one. Reasoning stays free.
Status reply_grammar(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                     ReplyGrammar* grammar);

}  // namespace spillway
