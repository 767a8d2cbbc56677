#include "server/job.h"

#include <algorithm>

namespace spillway {

// Waking a client's thread takes a core from the engine, so a fast stream is sent a few tokens at a time.
constexpr std::chrono::milliseconds kGatherTime(15);

static void post(Job& job, Delta delta) {
    if (delta.parts.empty() && delta.logprobs.empty() && !delta.is_last) return;
    DeltaQueue& queue = *job.queue;
    delta.choice = job.choice;
    const std::lock_guard lock(queue.mutex);
    queue.has_last |= delta.is_last;
    queue.deltas.push_back(std::move(delta));
    if (queue.has_last || (queue.is_streamed && queue.deltas.size() == 1)) queue.changed.notify_one();
}

static bool is_over(const Job& job) { return job.stops.found || job.calls_left == 0; }

// Passes on what precedes the first stop string and the end of the last call that is allowed. Stop strings
// apply to the content alone.
static void deliver(Job& job, ReplyParts parts, bool is_last) {
    Delta delta = {.is_last = is_last};
    const auto add_content = [&](std::string_view text, bool releases) {
        append_part(delta.parts, {PartKind::content, stop_filter(job.stops, text, releases)});
    };
    for (ReplyPart& part : parts) {
        if (is_over(job)) break;
        if (part.kind == PartKind::content) {
            add_content(part.text, false);
            continue;
        }
        add_content("", true);
        job.calls_left -= part.kind == PartKind::call_end;
        delta.parts.push_back(std::move(part));
    }
    if (is_last) add_content("", true);
    const bool has_content = std::ranges::count(delta.parts, PartKind::content, &ReplyPart::kind) > 0;
    if (has_content || is_last) delta.logprobs = std::exchange(job.logprobs, {});
    post(job, std::move(delta));
}

static TokenLogprobs logprobs_of(const Token& token) {
    return {{token.id, token.logprob}, {token.alternatives.begin(), token.alternatives.end()}};
}

// Evaluation harnesses expect an entry for each generated token, so the stop token has one too.
static ReplyParts take_raw(Job& job, const Token& token, bool stops) {
    if (job.request.logprobs) job.logprobs.push_back(logprobs_of(token));
    if (!stops && !(job.skips_special_tokens && is_control(*job.tokenizer, token.id)))
        job.unfinished += token_bytes(*job.tokenizer, token.id);
    return {{PartKind::content, take_characters(&job.unfinished, false)}};
}

static ReplyParts take_parsed(Job& job, const Token& token, bool stops) {
    ReplyParser& parser = *job.parser;
    if (stops) return reply_stop(parser);
    if (job.budget) budget_spend(*job.budget, parser, token.id);
    const bool was_reasoning = parser.in_reasoning;
    ReplyParts parts = reply_feed(parser, token.id);
    const bool is_reasoning = was_reasoning || parser.in_reasoning;
    job.reasoning_tokens += is_reasoning;
    const bool is_shown = !parts.empty() && parts.back().kind == PartKind::content;
    const bool is_text = reply_is_in_text(parser) || !parser.unfinished.empty();
    const bool is_content =
        !is_reasoning && (is_shown || (is_text && !parser.call && parser.place != CallPlace::after_call &&
                                       !is_control(*job.tokenizer, token.id)));
    if (job.request.logprobs && is_content) job.logprobs.push_back(logprobs_of(token));
    return parts;
}

Status job_blame_grammar(Job& job, const Status& status) {
    job.grammar_failed = !status.ok();
    return status.ok()
               ? status
               : fail("%s cannot be enforced: %s", job.grammar_source.c_str(), status.message.c_str());
}

static Status on_token(void* context, const Token& token, bool* stop) {
    Job& job = *static_cast<Job*>(context);
    const bool stops = std::ranges::count(job.request.stop_ids, token.id) > 0;
    job.has_begun = true;
    job.answer.push_back(token.id);
    if (job.generated_tokens) ++*job.generated_tokens;
    if (job.matcher.state && !stops) TRY(job_blame_grammar(job, matcher_accept(job.matcher, token.id)));
    deliver(job, job.parser ? take_parsed(job, token, stops) : take_raw(job, token, stops), false);
    *stop = is_over(job);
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

void job_echo(Job& job, const std::string& text) {
    Delta delta = {.parts = {{PartKind::content, text}}};
    if (job.request.logprobs) {
        delta.logprobs = {{.chosen = {job.request.prompt[0], 0}, .is_scored = false}};
        job.request.on_prompt_token = [](void* context, const Token& token) {
            post(*static_cast<Job*>(context), {.logprobs = {logprobs_of(token)}});
            return Status{};
        };
    }
    post(job, std::move(delta));
}

void job_finish(Job& job) {
    job.has_begun = true;
    deliver(job,
            job.parser ? reply_finish(*job.parser)
                       : ReplyParts{{PartKind::content, take_characters(&job.unfinished, true)}},
            true);
}

std::vector<Delta> take_queued(DeltaQueue& queue, double seconds) {
    std::unique_lock lock(queue.mutex);
    queue.changed.wait_for(lock, kGatherTime, [&] { return queue.has_last; });
    queue.changed.wait_for(lock, std::chrono::duration<double>(seconds),
                           [&] { return queue.has_last || (queue.is_streamed && !queue.deltas.empty()); });
    queue.has_last = false;
    return std::exchange(queue.deltas, {});
}

}  // namespace spillway
