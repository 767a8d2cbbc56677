#include "server/job.h"

#include <algorithm>

namespace spillway {

// Each waking takes a core from the engine, so a fast stream is sent a few tokens at a time.
constexpr std::chrono::milliseconds kGatherTime(15);

static ReplyPiece parse(Job& job, int32_t id) {
    if (job.parser) return reply_feed(*job.parser, id);
    if (!is_control(*job.tokenizer, id)) job.unfinished += token_bytes(*job.tokenizer, id);
    return {.content = take_characters(&job.unfinished, false)};
}

// True if the answer is to end here. Stop strings apply to the content alone.
static bool deliver(Job& job, Delta delta, bool last) {
    ReplyPiece& piece = delta.piece;
    if (job.hides_reasoning) piece.reasoning.clear();
    piece.content = stop_filter(job.stops, piece.content, last || !piece.calls.empty());
    piece.calls.resize(job.stops.found ? 0 : std::min(std::ssize(piece.calls), job.calls_left));
    job.calls_left -= std::ssize(piece.calls);
    const bool ends = job.stops.found || (!piece.calls.empty() && job.calls_left == 0);
    if (piece.reasoning.empty() && piece.content.empty() && piece.calls.empty() && !delta.logprobs)
        return ends;

    const std::lock_guard lock(job.mutex);
    job.deltas.push_back(std::move(delta));
    if (job.is_streamed && job.deltas.size() == 1) job.changed.notify_one();
    return ends;
}

Status job_blame_grammar(Job& job, const Status& status) {
    job.grammar_failed = !status.ok();
    return status.ok()
               ? status
               : fail("%s cannot be enforced: %s", job.grammar_source.c_str(), status.message.c_str());
}

static Status on_token(void* context, const Token& token, bool* stop) {
    Job& job = *static_cast<Job*>(context);
    if (std::ranges::count(job.request.stop_ids, token.id) > 0) return {};
    if (job.matcher.state) TRY(job_blame_grammar(job, matcher_accept(job.matcher, token.id)));
    if (job.budget) budget_spend(*job.budget, *job.parser, token.id);
    Delta delta = {parse(job, token.id)};
    const bool is_content =
        !job.parser || (job.parser->channel == ReplyChannel::content &&
                        job.parser->tag_state == TagState::outside && !is_control(*job.tokenizer, token.id));
    if (job.request.logprobs && is_content)
        delta.logprobs = {{token.id, token.logprob}, {token.alternatives.begin(), token.alternatives.end()}};
    *stop = deliver(job, std::move(delta), false);
    return {};
}

static Status fill_mask(void* context, std::span<const int32_t> drafts, std::span<uint32_t> allowed) {
    Job& job = *static_cast<Job*>(context);
    const int32_t demanded = job.budget ? budget_demand(*job.budget, *job.parser, drafts) : kNoToken;
    if (demanded != kNoToken) {  // every grammar lets the reasoning end
        std::ranges::fill(allowed, 0);
        allowed[demanded / 32] = 1U << demanded % 32;
        return {};
    }
    return job.matcher.state ? job_blame_grammar(job, matcher_fill(job.matcher, drafts, allowed)) : Status{};
}

void job_connect(Job& job) {
    job.request.context = &job;
    job.request.on_token = on_token;
    job.request.on_finish = [](void* context) { std::exchange(static_cast<Job*>(context)->on_finish, {})(); };
    if (job.matcher.state || job.budget) job.request.fill_mask = fill_mask;
}

void job_finish(Job& job) {
    deliver(job,
            {job.parser ? reply_finish(*job.parser)
                        : ReplyPiece{.content = take_characters(&job.unfinished, true)}},
            true);
    const std::lock_guard lock(job.mutex);
    job.is_finished = true;
    job.changed.notify_one();
}

bool job_take(Job& job, double seconds, std::vector<Delta>* deltas) {
    std::unique_lock lock(job.mutex);
    job.changed.wait_for(lock, kGatherTime, [&] { return job.is_finished; });
    job.changed.wait_for(lock, std::chrono::duration<double>(seconds),
                         [&] { return job.is_finished || (job.is_streamed && !job.deltas.empty()); });
    std::ranges::move(job.deltas, std::back_inserter(*deltas));
    job.deltas.clear();
    return job.is_finished;
}

}  // namespace spillway
