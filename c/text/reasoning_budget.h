// Ending a reply's reasoning after so many tokens, by allowing only the tokens that close it.
#pragma once

#include <span>

#include "text/reply.h"

namespace spillway {

struct ReasoningBudget {
    int64_t tokens_left = 0;
    std::vector<int32_t> ending = {};  // the tokens that close the reasoning and open the content
    size_t ending_done = 0;            // how many of those have been generated
};

// For a format that can think.
Status budget_open(const ChatFormat& format, const Tokenizer& tokenizer, int64_t tokens,
                   ReasoningBudget* budget);

// Call it with each token of the reply, before the parser is fed that.
void budget_spend(ReasoningBudget& budget, const ReplyParser& parser, int32_t id);

// The token that must follow what was spent and then `drafts`, or kNoToken if any may. A character or a tag
// that has begun is left to finish first.
int32_t budget_demand(const ReasoningBudget& budget, const ReplyParser& parser,
                      std::span<const int32_t> drafts = {});

}  // namespace spillway
