#include "engine/engine.h"

#include <bit>
#include <cmath>

#include "base/os.h"

namespace spillway {

// Records the largest step without running it, which sizes the workspace and the expert jobs.
static void measure(Engine& e, const EngineSettings& settings, int64_t rows) {
    e.chain = {.exact = settings.exact, .monitor = e.monitor};
    e.step = {.chain = &e.chain,
              .rows = rows,
              .output_rows = settings.all_logits ? rows : std::min(rows, settings.sequences)};
    e.model->network.forward(e.step, e.model->network.weights.get());
    flush(e.step);
}

// Each expert that a step touches is read once, so a step should give an expert many tokens: about 64,
// as far as a quarter of the memory allows.
static int64_t choose_step_rows(Engine& e, const EngineSettings& settings) {
    measure(e, settings, 1);
    const JobLimits& one = e.chain.limits;
    const int64_t row_bytes =
        e.step.arena.peak_bytes + (one.pair_values + one.row_values) * int64_t(sizeof(float));
    const int64_t paying = std::clamp<int64_t>(64 * one.tasks / one.pairs, 512, 4096);
    const int64_t fitting = std::max<int64_t>(available_ram_bytes() / 4 / row_bytes, kShortSpanRows);
    return int64_t(std::min(std::bit_ceil(uint64_t(paying)), std::bit_floor(uint64_t(fitting))));
}

Status engine_open(Machine& machine, const Model& model, const EngineSettings& settings,
                   const Monitor& monitor, Engine* engine) {
    Engine& e = *engine;
    e.model = &model;
    e.monitor = monitor;
    const int64_t limit = model.network.max_context;
    if (settings.context > limit)
        return fail("--context %ld is more than this model's limit of %ld", settings.context, limit);
    const int64_t context = settings.context ? settings.context : std::min(kDefaultContext, limit);
    e.step_rows = std::min(settings.step_rows ? settings.step_rows : choose_step_rows(e, settings),
                           context * settings.sequences);

    measure(e, settings, e.step_rows);
    e.weight_bytes_per_token = e.step.weight_bytes_per_row;
    const int64_t workspace_bytes = e.step.arena.peak_bytes;
    if (workspace_bytes > available_ram_bytes())
        return fail("a step of %ld tokens needs %s, but %s of memory is available; lower --step", e.step_rows,
                    human_bytes(workspace_bytes).c_str(), human_bytes(available_ram_bytes()).c_str());
    TRY(map_memory(workspace_bytes, &e.workspace));
    e.step.arena = {e.workspace.get(), workspace_bytes};
    e.step.home = &machine.devices.back();
    e.tokens.reserve(e.step_rows);
    e.output_rows.reserve(e.step_rows);
    e.spans.reserve(settings.sequences);
    TRY(page_pool_open(model.state, context, settings.sequences, &e.pages));

    e.chain.short_handed = machine.lacks_named_backend;
    return chain_reserve(e.chain, machine.devices);
}

Status check_prompt(const Engine& engine, std::span<const int32_t> tokens) {
    const Network& network = engine.model->network;
    if (tokens.empty()) return fail("the prompt has no tokens");
    if (std::ssize(tokens) > engine.pages.context)
        return fail("the prompt has %zu tokens, but the context holds %ld (--context; this model allows %ld)",
                    tokens.size(), engine.pages.context, network.max_context);
    for (const int32_t id : tokens)
        if (id < 0 || id >= network.vocab)
            return fail("token id %d is outside the model's vocabulary of %ld", id, network.vocab);
    return {};
}

static Status add_feed(Engine& e, const Feed& feed) {
    assert(!feed.tokens.empty() && std::ssize(e.tokens) + std::ssize(feed.tokens) <= e.step_rows);
    Span span;
    TRY(sequence_extend(*feed.sequence, feed.tokens, feed.tentative, &span));
    span.first_row = std::ssize(e.tokens);
    e.spans.push_back(span);
    e.tokens.insert(e.tokens.end(), feed.tokens.begin(), feed.tokens.end());
    const int64_t wanted = feed.outputs == Outputs::all ? span.rows : feed.outputs == Outputs::last ? 1 : 0;
    for (int64_t row = std::ssize(e.tokens) - wanted; row < std::ssize(e.tokens); row++)
        e.output_rows.push_back(int32_t(row));
    return {};
}

struct Running {
    const Engine& engine;
    PrefillProgress prefill;
    double start_seconds;
};

static Status between_layers(void* context, int64_t layer) {
    const Running& running = *static_cast<Running*>(context);
    const Engine& e = running.engine;
    if (running.prefill.total_tokens > 0) {
        const int64_t done = running.prefill.done_tokens + e.step.rows * layer / e.model->network.layers;
        progress(e.monitor, "reading the prompt", done, running.prefill.total_tokens, Unit::tokens);
    }
    // Stopping halfway can cost a sequence its state, so a quick step is left to finish.
    return is_cancelled(e.monitor) && now_seconds() - running.start_seconds > 0.5 ? cancelled() : Status{};
}

static Status run_batch(Engine& e, Tensor* logits, PrefillProgress prefill) {
    const Batch batch = {e.spans, e.tokens, e.output_rows};
    Running running = {e, prefill, now_seconds()};
    Step& s = e.step;
    s.batch = &batch;
    s.rows = std::ssize(e.tokens);
    s.output_rows = std::ssize(e.output_rows);
    s.arena.used_bytes = 0;
    s.between_layers = between_layers;
    s.context = &running;
    *logits = e.model->network.forward(s, e.model->network.weights.get());
    flush(s);
    s.batch = nullptr;
    s.context = nullptr;
    TRY(std::exchange(s.status, {}));
    int not_finite = 0;
    for (int64_t row = 0; row < logits->rows; row++)
        for (const float logit : std::span(row_of(*logits, row), logits->cols))
            not_finite |= !std::isfinite(logit);
    if (not_finite)
        return fail("the logits after layer %ld are not finite; the checkpoint is probably damaged", s.layer);
    return {};
}

Status engine_step(Engine& e, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill) {
    if (is_cancelled(e.monitor)) return cancelled();
    e.spans.clear();
    e.tokens.clear();
    e.output_rows.clear();
    Status status;
    for (const Feed& feed : feeds)
        if (status.ok()) status = add_feed(e, feed);
    if (status.ok()) status = run_batch(e, logits, prefill);
    if (status.ok()) return {};
    for (size_t i = 0; i < e.spans.size(); i++)
        sequence_rewind(*feeds[i].sequence, e.pages.layout.fixed_bytes > 0 ? 0 : e.spans[i].position);
    return status;
}

}  // namespace spillway
