#include "engine/engine.h"

#include <cmath>

#include "base/os.h"

namespace spillway {

// Allocates all that e.plan names, except the page pool.
static Status follow_plan(Engine& e) {
    Runtime& r = e.runtime;
    r.model = e.model;
    r.machine = e.machine;
    r.plan = &e.plan;
    r.pages = &e.pages;
    r.monitor = e.monitor;
    TRY(map_memory(e.plan.logit_bytes, &e.logits));
    TRY(map_memory(e.plan.draft_mass_bytes, &e.draft_masses));
    Status status = runtime_open(r);
    if (r.failed_gpu >= 0) {
        e.lost_gpu = r.failed_gpu;
        e.loss = status;
    }
    return status;
}

// Gives back what follow_plan took, so that the next plan finds it free, and closes the GPU that is lost.
static void give_up_plan(Engine& e) {
    const ExpertCounts counts = e.runtime.experts.counts;
    std::destroy_at(&e.runtime);
    std::construct_at(&e.runtime);
    e.runtime.experts.counts = counts;
    e.logits.reset();
    e.draft_masses.reset();
    page_pool_clear(e.pages);
    if (e.lost_gpu < 0) return;
    std::vector<Device>& devices = e.machine->devices;
    const auto lost = devices.begin() + std::exchange(e.lost_gpu, -1);
    const bool has_others = std::ranges::count(devices, lost->backend, &Device::backend) > 1;
    notice(e.monitor, strf("going on without %s%s: %s", backend_name(lost->backend),
                           has_others ? strf(" GPU %d", lost->card).c_str() : "", e.loss.message.c_str()));
    devices.erase(lost);
    e.machine->is_short_handed = true;
}

static Status plan_again(const Engine& e, const PlanSettings& settings, Plan* plan) {
    TRY(make_plan(*e.model, *e.machine, settings, plan));
    return plan->fits.ok() ? Status{} : fail("without the GPU, %s", plan->fits.message.c_str());
}

Status engine_open(Machine& machine, const Model& model, const Plan& plan, const Monitor& monitor,
                   Engine* engine) {
    TRY(plan.fits);
    const PlanSettings& settings = plan.settings;
    Engine& e = *engine;
    e.model = &model;
    e.machine = &machine;
    e.plan = plan;
    e.monitor = monitor;
    TRY(page_pool_open(model.state, settings.context,
                       page_count(settings.context, settings.sequences, settings.snapshots),
                       settings.sequences + settings.snapshots, &e.pages));
    Status status = follow_plan(e);
    if (e.loss.ok()) return status;
    give_up_plan(e);
    e.pages = {};
    e.loss = {};
    Plan without;
    TRY(plan_again(e, plan.given, &without));
    return engine_open(machine, model, without, monitor, engine);
}

bool engine_has_lost_gpu(Engine& e) {
    if (e.loss.ok()) e.lost_gpu = find_lost_gpu(e.runtime, &e.loss);
    return !e.loss.ok();
}

// One fault may take several GPUs with it, such as those of one driver.
Status engine_recover(Engine& e) {
    Status status;
    do {
        give_up_plan(e);
        PlanSettings settings = e.plan.given;
        settings.context = e.pages.context;
        Plan plan;
        TRY(plan_again(e, settings, &plan));
        // Every open sequence needs a row.
        settings.step_rows = std::min(settings.sequences, e.plan.settings.step_rows);
        if (plan.settings.step_rows < settings.step_rows) TRY(plan_again(e, settings, &plan));
        e.plan = plan;
        status = follow_plan(e);
    } while (e.lost_gpu >= 0);
    if (status.ok()) e.loss = {};
    return status;
}

Status engine_preload(Engine& e) {
    const Plan& plan = e.plan;
    if (plan.streaming.is_used && holds_share(plan))
        return ram_cache_preload(e.runtime.streamer.experts, e.monitor);
    if (plan.streaming.is_used || plan.placement.holds_experts || plan.mapped_bytes > available_ram_bytes())
        return {};
    std::vector<ReadRequest> requests = plan.streaming.trunk;
    for (const Weight& table : plan.profile.tables) requests.push_back(read_request(table));
    for (const ExpertGroup& group : plan.placement.groups)
        for (const Expert& expert : group.experts) requests.push_back(read_request(expert));
    std::ranges::sort(requests, {}, key_of);
    requests.erase(
        std::unique(requests.begin(), requests.end(),
                    [](const ReadRequest& a, const ReadRequest& b) { return key_of(a) == key_of(b); }),
        requests.end());
    TRY(checkpoint_preload(e.model->checkpoint, requests, e.machine->pool, e.monitor));
    if (plan.mapped_bytes <= plan.streaming.room_bytes)
        service_pin_files(e.runtime.experts, e.model->checkpoint);
    return {};
}

// A GPU that fails here is found to be lost by the first step.
Status engine_warm(Engine& e, const std::string& heat_path) {
    ExpertService& experts = e.runtime.experts;
    if (!heat_path.empty()) load_heat(experts.layers, heat_path);
    Status status = service_warm(experts);
    if (experts.streamer) ram_cache_warm(experts.streamer->experts);
    return status.outcome == Outcome::cancelled ? status : Status{};
}

Status engine_save_heat(const Engine& e, const std::string& heat_path) {
    return save_heat(e.runtime.experts.layers, heat_path);
}

std::vector<DeviceUse> engine_devices(const Engine& e) {
    const ExpertService& experts = e.runtime.experts;
    std::vector<DeviceUse> uses;
    for (size_t i = 0; i < experts.gpus.size(); i++)
        if (const ExpertGpu& gpu = experts.gpus[i]; gpu.device)
            uses.push_back({gpu.device, e.plan.placement.gpus[i].layers, gpu.pairs});
    uses.push_back(
        {&engine_cpu(e), e.plan.placement.first_gpu_layer, experts.counts.pairs[int(Backend::cpu)]});
    return uses;
}

Status check_prompt(const Network& network, int64_t context, std::span<const int32_t> tokens) {
    if (tokens.empty()) return fail("the prompt has no tokens");
    if (std::ssize(tokens) > context)
        return fail("the prompt has %zu tokens, but the context holds %ld (--context; this model allows %ld)",
                    tokens.size(), context, network.max_context);
    for (const int32_t id : tokens)
        if (id < 0 || id >= network.vocab)
            return fail("token id %d is outside the model's vocabulary of %ld", id, network.vocab);
    return {};
}

static bool has_indexer(const Engine& e) { return e.plan.profile.indexer_keys.width > 0; }

static int64_t output_count(const Feed& feed) {
    return feed.outputs == Outputs::all ? std::ssize(feed.tokens) : feed.outputs == Outputs::last;
}

static void list_feeds(BatchLists& lists, std::span<const Feed> feeds, std::span<const Span> spans) {
    lists.spans.assign(spans.begin(), spans.end());
    lists.tokens.clear();
    lists.output_rows.clear();
    lists.wanted_positions.clear();
    for (size_t i = 0; i < feeds.size(); i++) {
        const Feed& feed = feeds[i];
        const int64_t end = spans[i].position + spans[i].rows;
        lists.wanted_positions.push_back(feed.outputs == Outputs::none ? end + feed.tokens_ahead - 1
                                                                       : end - output_count(feed));
        lists.spans[i].first_row = std::ssize(lists.tokens);
        lists.tokens.insert(lists.tokens.end(), feed.tokens.begin(), feed.tokens.end());
        for (int64_t row = std::ssize(lists.tokens) - output_count(feed); row < std::ssize(lists.tokens);
             row++)
            lists.output_rows.push_back(int32_t(row));
    }
}

struct PassClock {
    const Engine& engine;
    PrefillProgress prefill;
    double start_seconds;
};

static Status on_progress(void* context, double share) {
    const PassClock& clock = *static_cast<PassClock*>(context);
    const Engine& e = clock.engine;
    const PrefillProgress& prefill = clock.prefill;
    if (prefill.total_tokens > 0)
        progress(e.monitor, "reading the prompt",
                 prefill.done_tokens + int64_t(double(e.lists.tokens.size()) * share), prefill.total_tokens,
                 Unit::tokens);
    const bool is_wanted = !prefill.goes_on || prefill.goes_on(prefill.context);
    // Stopping halfway can cost a sequence its state, so a quick step is left to finish.
    const bool stops = (!is_wanted || is_cancelled(e.monitor)) && now_seconds() - clock.start_seconds > 0.5;
    return stops ? cancelled() : Status{};
}

// Runs the pass that e.lists describes. Prefetching experts uses the drives' idle time, so it is off while
// the trunk streams too.
static Status run_listed(Engine& e, PassKind kind, const PrefillProgress& prefill = {}) {
    Runtime& r = e.runtime;
    assert(std::ssize(e.lists.tokens) <= e.plan.settings.step_rows);
    cut_batches(e.model->network, e.plan, kind, e.lists,
                {r.keys.get(), reinterpret_cast<float*>(r.scores.get())}, e.batches);
    PassShape& shape = e.batches.shape;
    shape.guesses = kind == PassKind::forward && r.experts.streamer && !e.plan.placement.holds_experts &&
                    !is_streaming(r.streamer.trunk);
    shape.replays = r.experts.replay != nullptr;
    e.counts.indexer_slices = e.batches.indexer_slices;
    PassClock clock = {e, prefill, now_seconds()};
    return run_pass(r, shape, e.batches.batches, {kind == PassKind::forward ? on_progress : nullptr, &clock});
}

Status damaged_logits(const Engine& e) {
    return numerical(fail("the logits after layer %ld are not finite; the checkpoint is probably damaged",
                          e.model->network.layers - 1));
}

// The rows of the logits that must be copied to the host: from the first that it reads to the last.
static Tensor rows_to_read(const Engine& e, std::span<const Feed> feeds, Tensor logits) {
    if (&engine_sampler(e) == &engine_cpu(e) || logits.rows == 0) return logits;
    for (; !feeds.empty() && feeds.back().only_sampled; feeds = feeds.first(feeds.size() - 1))
        logits.rows -= output_count(feeds.back());
    for (; !feeds.empty() && feeds[0].only_sampled; feeds = feeds.subspan(1)) {
        logits.data = row_of(logits, output_count(feeds[0]));
        logits.rows -= output_count(feeds[0]);
    }
    return logits;
}

// Rows that are only sampled are left to the sampler, which fails no request but their own.
static Status check_logits(const Engine& e, std::span<const Feed> feeds, const Tensor& logits) {
    int not_finite = 0;
    for (int64_t first = 0; const Feed& feed : feeds) {
        for (int64_t row = first; row < first + output_count(feed) && !feed.only_sampled; row++)
            for (const float logit : std::span(row_of(logits, row), logits.cols))
                not_finite |= !std::isfinite(logit);
        first += output_count(feed);
    }
    return not_finite ? damaged_logits(e) : Status{};
}

static Status run_forward(Engine& e, std::span<const Feed> feeds, Tensor* logits,
                          const PrefillProgress& prefill) {
    Runtime& r = e.runtime;
    e.counts.all++;
    e.counts.prefill += prefill.total_tokens > 0;
    Status status = run_listed(e, PassKind::forward, prefill);
    if (status.ok()) {
        *logits = result_on_host(r, r.last_pass->plan.logits);
        status = fetch_results(r, {bytes_of(rows_to_read(e, feeds, *logits))});
    }
    Status files = checkpoint_check(e.model->checkpoint);
    if (files.ok()) return status.ok() ? check_logits(e, feeds, *logits) : status;
    service_forget(r.experts);
    forget_rows(r.ngram_rows);
    if (!r.experts.streamer) service_unpin(r.experts);
    return files;
}

// A GPU has one arithmetic for short spans and another for long ones, so there they share no pass.
static size_t spans_of_one_kind(const Engine& e, size_t first) {
    const auto is_short = [&](size_t i) { return e.spans[i].rows <= kShortSpanRows; };
    size_t end = first + 1;
    while (end < e.spans.size() && (host_of(*e.machine) == 0 || is_short(end) == is_short(first))) end++;
    return end - first;
}

static Status run_passes(Engine& e, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill) {
    e.requests.clear();
    for (const Span& span : e.spans)  // a short span's keys are not gathered
        e.requests.push_back(
            {span.rows, has_indexer(e) && span.rows > kShortSpanRows ? span.position + span.rows : 0});
    const int64_t vocab = e.model->network.vocab;
    Tensor collected = {reinterpret_cast<float*>(e.logits.get()), 0, vocab, padded_stride(vocab)};
    for (size_t first = 0, count = 0; first < feeds.size(); first += count) {
        TRY(next_pass(std::span(e.requests).subspan(first, spans_of_one_kind(e, first)),
                      e.plan.workspace_rows, &count));
        const std::span<const Feed> fed = feeds.subspan(first, count);
        e.has_collected = count < feeds.size();
        list_feeds(e.lists, fed, std::span(e.spans).subspan(first, count));
        TRY(run_forward(e, fed, logits, prefill));
        if (!e.has_collected) return {};
        for (int64_t row = 0; row < logits->rows; row++)
            std::copy_n(row_of(*logits, row), vocab, row_of(collected, collected.rows++));
    }
    *logits = collected;
    return {};
}

static Status extend_sequences(Engine& e, std::span<const Feed> feeds) {
    for (const Feed& feed : feeds) {
        Span span;
        TRY(sequence_extend(*feed.sequence, feed.tokens, feed.speculative, &span));
        e.spans.push_back(span);
    }
    return {};
}

// The drive reads the next step's rows of n-gram tables while this one runs.
static void request_table_rows(Engine& e, std::span<const Feed> feeds) {
    e.upcoming.clear();
    for (int64_t room = e.plan.settings.step_rows; const Feed& feed : feeds) {
        const int64_t position = std::ssize(feed.sequence->tokens),
                      rows = std::min(room, std::ssize(feed.prompt) - position);
        if (rows <= 0) continue;
        e.upcoming.push_back({.rows = rows, .position = position, .tokens = feed.prompt.data()});
        room -= rows;
    }
    request_rows(e.runtime.ngram_rows, e.spans, e.upcoming);
}

Status engine_step(Engine& e, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill) {
    if (is_cancelled(e.monitor)) return cancelled();
    int64_t rows = 0;
    for (const Feed& feed : feeds) rows += std::ssize(feed.tokens);
    lend_workspace(e.runtime, rows);
    e.spans.clear();
    Status status = extend_sequences(e, feeds);
    if (status.ok()) request_table_rows(e, feeds);
    if (status.ok()) status = run_passes(e, feeds, logits, prefill);
    for (size_t i = 0; i < e.spans.size() && !status.ok(); i++)
        sequence_rewind(*feeds[i].sequence, rewinds_anywhere(e.pages.layout) ? e.spans[i].position : 0);
    return status;
}

// How many positions, from the anchor's on, the head's passes use.
static int64_t drafting_rows(const Engine& e) {
    const DraftHead& head = e.model->network.head;
    return head.block_rows ? head.block_rows : std::min(head.max_drafts, most_drafts(e.plan.settings));
}

bool can_draft(const Engine& e, const Sequence& sequence) {
    return drafting_rows(e) > 0 && std::ssize(sequence.tokens) + drafting_rows(e) <= e.pages.context;
}

int64_t drafting_pages(const Engine& e, const Sequence& sequence) {
    return can_draft(e, sequence) ? sequence_new_pages(sequence, drafting_rows(e)) : 0;
}

Status engine_begin_drafts(Engine& e, std::span<const Anchor> anchors) {
    const Network& network = e.model->network;
    const int64_t rows = std::max<int64_t>(1, network.head.block_rows);
    BatchLists& lists = e.lists = {};
    for (const Anchor& anchor : anchors) {
        Span& span = lists.spans.emplace_back();
        TRY(sequence_reserve(*anchor.sequence, drafting_rows(e), &span));
        span.first_row = std::ssize(lists.tokens);
        span.rows = rows;
        lists.tokens.push_back(anchor.token);
        lists.tokens.insert(lists.tokens.end(), rows - 1, network.head.filler);
    }
    e.depth = 0;
    return run_listed(e, PassKind::begin_drafts);
}

Status engine_next_drafts(Engine& e, std::span<const int32_t> tokens, Drafted* drafted) {
    const int64_t block_rows = e.model->network.head.block_rows;
    BatchLists& lists = e.lists;
    assert(tokens.size() == lists.spans.size() && e.depth < drafting_rows(e));
    lists.tokens.assign(tokens.begin(), tokens.end());
    lists.output_rows.clear();
    for (Span& span : lists.spans) {
        span.first_row = std::ssize(lists.output_rows);
        span.rows = 1;
        span.position += e.depth == 0 ? -1 : 1;
        lists.output_rows.push_back(
            int32_t(block_rows ? span.first_row * block_rows + e.depth : span.first_row));
    }
    e.depth++;
    e.has_collected = false;
    TRY(run_listed(e, PassKind::next_drafts));
    Runtime& r = e.runtime;
    *drafted = {result_on_host(r, r.last_pass->plan.logits), result_on_host(r, r.last_pass->plan.confidence)};
    const bool on_cpu = &engine_sampler(e) == &engine_cpu(e);
    return fetch_results(r, {on_cpu ? bytes_of(drafted->logits) : Bytes(), bytes_of(drafted->confidence)});
}

void engine_end_drafts(std::span<const Anchor> anchors) {
    for (const Anchor& anchor : anchors)
        sequence_rewind(*anchor.sequence, std::ssize(anchor.sequence->tokens));
}

}  // namespace spillway
