#include "text/reasoning_budget.h"

#include "text/render.h"

namespace spillway {

Status budget_open(const ChatFormat& format, const Tokenizer& tokenizer, int64_t tokens,
                   ReasoningBudget* budget) {
    constexpr const char* kMarkers[] = {"<|open|>", "<|close|>", "<|sep|>", "</think>"};
    PromptWriter w = {.tokenizer = tokenizer};
    put_markup(
        w, kMarkers,
        format.calls == CallFormat::kimi_k3 ? "<|close|>think<|sep|><|open|>response<|sep|>" : "</think>");
    *budget = {tokens, std::move(w.prompt.ids)};
    return w.status;
}

static int32_t next_demand(const ReasoningBudget& budget, const ReplyParser& parser) {
    const bool must_end = budget.tokens_left <= 0 && parser.in_reasoning && reply_is_in_text(parser);
    return must_end || budget.ending_done > 0 ? budget.ending[budget.ending_done] : kNoToken;
}

void budget_spend(ReasoningBudget& budget, const ReplyParser& parser, int32_t id) {
    if (id == next_demand(budget, parser))
        budget.ending_done = (budget.ending_done + 1) % budget.ending.size();
    else if (parser.in_reasoning)
        budget.tokens_left--;
}

int32_t budget_demand(const ReasoningBudget& budget, const ReplyParser& parser,
                      std::span<const int32_t> drafts) {
    const bool is_over = !parser.in_reasoning && !parser.may_open_reasoning && budget.ending_done == 0;
    if (is_over || drafts.empty() || std::ssize(drafts) < budget.tokens_left)
        return next_demand(budget, parser);
    ReasoningBudget later_budget = budget;
    ReplyParser later_parser = parser;
    for (const int32_t id : drafts) {
        budget_spend(later_budget, later_parser, id);
        reply_feed(later_parser, id);
    }
    return next_demand(later_budget, later_parser);
}

}  // namespace spillway
