#include "engine/session.h"

#include <optional>

#include "base/os.h"

namespace spillway {

Status session_open(Engine& engine, Session* session) {
    session->engine = &engine;
    if (engine.plan.settings.checkpoints > 0) TRY(sequence_open(engine.pages, &session->checkpoint));
    return sequence_open(engine.pages, &session->live);
}

static double rate(int64_t count, double seconds) { return seconds > 0 ? double(count) / seconds : 0; }
double prefill_rate(const Statistics& s) {
    return rate(s.prompt_tokens - s.cached_tokens, s.prefill_seconds);
}
double decode_rate(const Statistics& s) { return rate(s.decode_steps, s.decode_seconds); }

static int64_t shared_length(const Sequence& sequence, std::span<const int32_t> tokens) {
    return std::ranges::mismatch(sequence.tokens, tokens).in2 - tokens.begin();
}

// Leaves in `live` as much of `prefix` as the session has.
static void resume(Session& session, std::span<const int32_t> prefix) {
    if (!sequence_rewind(session.live, shared_length(session.live, prefix))) sequence_rewind(session.live, 0);
    const int64_t saved = std::ssize(session.checkpoint.tokens);
    if (shared_length(session.checkpoint, prefix) < saved)
        sequence_rewind(session.checkpoint, 0);  // frees its pages
    else if (saved > std::ssize(session.live.tokens))
        sequence_copy(session.live, session.checkpoint);
}

static Status prefill(Session& session, std::span<const int32_t> prompt, Tensor* logits,
                      Statistics& statistics) {
    Engine& engine = *session.engine;
    if (std::ranges::equal(prompt, session.checkpoint.tokens)) {
        sequence_copy(session.live, session.checkpoint);
        statistics.cached_tokens = std::ssize(prompt);
        *logits = {session.checkpoint_logits.data(), 1, std::ssize(session.checkpoint_logits)};
        return {};
    }
    resume(session, prompt.first(prompt.size() - 1));  // the last token must run, to give logits
    statistics.cached_tokens = std::ssize(session.live.tokens);
    const double start_seconds = now_seconds();
    const int64_t total = std::ssize(prompt) - statistics.cached_tokens;
    for (int64_t done = 0; done < total;) {
        const int64_t rows = std::min(engine.plan.settings.step_rows, total - done);
        const Feed feed = {&session.live, prompt.subspan(statistics.cached_tokens + done, rows),
                           done + rows == total ? Outputs::last : Outputs::none};
        TRY(engine_step(engine, {&feed, 1}, logits, {done, total}));
        progress(engine.monitor, "reading the prompt", done += rows, total, Unit::tokens);
    }
    statistics.prefill_seconds = now_seconds() - start_seconds;
    if (engine.plan.settings.checkpoints == 0) return {};
    sequence_copy(session.checkpoint, session.live);
    session.checkpoint_logits.assign(logits->data, logits->data + logits->cols);
    return {};
}

static std::optional<Finish> reason_to_finish(const Session& session, const Generation& g, int32_t id,
                                              int64_t generated) {
    if (std::ranges::count(g.stop_ids, id) > 0) return Finish::stop;
    if (generated == g.max_tokens) return Finish::length;
    if (std::ssize(session.live.tokens) == session.engine->pages.context) return Finish::context;
    return std::nullopt;
}

Status generate(Session& session, std::span<const int32_t> prompt, const Generation& g,
                Statistics* statistics) {
    Statistics& s = *statistics = {.prompt_tokens = std::ssize(prompt)};
    TRY(check_prompt(*session.engine, prompt));
    if (g.max_tokens == 0) return {};
    Tensor logits;
    TRY(prefill(session, prompt, &logits, s));

    const double start_seconds = now_seconds();
    while (true) {
        const std::span<const float> row(logits.data, std::min(logits.cols, g.vocab));
        const int32_t id = sample(row, g.sampling, session.live.tokens.size(), session.candidates);
        s.generated_tokens++;
        if (g.on_token) TRY(g.on_token(g.context, id));
        if (const std::optional<Finish> finish = reason_to_finish(session, g, id, s.generated_tokens)) {
            s.finish = *finish;
            return {};
        }
        const Feed feed = {&session.live, {&id, 1}};
        TRY(engine_step(*session.engine, {&feed, 1}, &logits));
        s.decode_steps++;
        s.decode_seconds = now_seconds() - start_seconds;
    }
}

}  // namespace spillway
