#include "engine/engine.h"

#include <cmath>

#include "base/os.h"

namespace spillway {

static Status report_loading(void* context, int64_t layer) {
    const Engine& e = *static_cast<Engine*>(context);
    const int64_t first = e.plan.placement.first_gpu_layer, total_bytes = e.plan.gpu_needs.weight_bytes;
    const int64_t layers = e.model->network.layers;
    if (layer < first || layer >= layers) return {};
    checkpoint_unmap_pages(e.model->checkpoint);  // what has been uploaded is not read again
    progress(e.monitor, "loading the GPU", total_bytes * (layer - first) / (layers - first), total_bytes,
             Unit::bytes);
    return is_cancelled(e.monitor) ? cancelled() : Status{};
}

// Gives the GPU its share of the arena and the state. The weights follow with the first pass.
static Status allocate_gpu(Engine& e, const Device& gpu) {
    e.pages.gpu = &gpu;
    e.pages.page_mirror.first_byte = e.plan.gpu_needs.first_page_byte;
    e.pages.fixed_mirror.first_byte = e.plan.gpu_needs.first_fixed_byte;
    DeviceLayout layout = device_layout(e.model->state, e.plan);
    layout.arena.base = e.activations.get();
    layout.pages = e.pages.page_mirror;
    layout.fixed_blocks = e.pages.fixed_mirror;
    e.step.gpu = &gpu;
    e.step.loading = true;
    e.step.between_layers = report_loading;
    e.step.context = &e;
    return gpu.table->layers->allocate(gpu.self(), layout);
}

constexpr int64_t kStepsBeforeLending =
    4;  // so that prompts in quick succession do not empty the slab each time

// Until the context fills, the weights have the state's memory, and between long steps most of the workspace.
static int64_t lent_bytes(const Engine& e) {
    return e.pages.untouched_pages * e.pages.page_mirror.first_byte +
           (e.short_steps >= kStepsBeforeLending ? e.plan.streaming.step_bytes : 0);
}

static void resize_streamer(void* engine) {
    Engine& e = *static_cast<Engine*>(engine);
    streamer_resize(e.plan.streaming, lent_bytes(e), e.streamer);
}

static Status lend_workspace(Engine& e, std::span<const Feed> feeds) {
    int64_t rows = 0;
    for (const Feed& feed : feeds) rows += std::ssize(feed.tokens);
    e.short_steps = rows > e.plan.streaming.short_rows ? 0 : e.short_steps + 1;
    if (e.short_steps == kStepsBeforeLending) {
        release_from(e.activations, e.plan.streaming.short_arena_bytes);
        std::span<uint8_t> no_slots;
        TRY(e.step.cpu->table->reserve(e.step.cpu->self(), e.chain.limits, 0,
                                       &no_slots));  // anew, so untouched
    }
    if (e.short_steps == 0 || e.short_steps == kStepsBeforeLending) resize_streamer(&e);
    return {};
}

static Status start_streaming(Engine& e) {
    e.short_steps = kStepsBeforeLending;
    e.pages.owner = &e;
    e.pages.on_growth = resize_streamer;
    return streamer_open(e.plan.streaming, lent_bytes(e), e.model->checkpoint, e.chain, &e.streamer);
}

static Status blame_gpu(Engine& e, Status status) {
    if (status.outcome == Outcome::failed) e.loss = status;
    return status;
}

// Takes all that e.plan names, but for the page pool.
static Status follow_plan(Engine& e) {
    Machine& machine = *e.machine;
    const Model& model = *e.model;
    const Plan& plan = e.plan;
    const PlanSettings& settings = plan.settings;
    TRY(map_memory(plan.activation_bytes, &e.activations));
    TRY(map_memory(plan.logit_bytes, &e.logits));
    TRY(map_memory(plan.score_bytes, &e.scores));
    TRY(map_memory(plan.key_bytes, &e.keys));
    TRY(map_memory(plan.draft_mass_bytes, &e.draft_masses));
    e.tokens.reserve(settings.step_rows);
    e.output_rows.reserve(settings.step_rows);
    e.spans.reserve(settings.sequences);
    e.requests.reserve(settings.sequences);

    e.step = {.cpu = &machine.devices.back(), .placement = plan.placement};
    e.step.arena = {e.activations.get(), plan.activation_bytes};
    if (gpu_layers(model, plan) > 0) TRY(blame_gpu(e, allocate_gpu(e, *layer_gpu(machine))));
    record_largest_step(model.network, settings, e.chain, e.step);
    TRY(blame_gpu(e, std::exchange(e.step.status, {})));
    if (std::exchange(e.step.loading, false))
        progress(e.monitor, "loading the GPU", plan.gpu_needs.weight_bytes, plan.gpu_needs.weight_bytes,
                 Unit::bytes);
    e.chain.limits.scratch_bytes = plan.gpu_needs.scratch_bytes;
    e.chain.max_resident_bytes = plan.slot_bytes;
    e.chain.monitor = e.monitor;
    e.chain.owner = e.step.gpu;
    e.chain.pool = &machine.pool;
    e.step.prefetched_layers = plan.placement.experts ? 0 : model.network.layers;
    e.chain.short_handed = machine.is_short_handed;
    TRY(checkpoint_check(model.checkpoint));
    if (Status status = chain_reserve(e.chain, machine.devices); !status.ok()) {
        const auto is_owner = [&](const Tier& tier) { return tier.device == e.step.gpu; };
        return e.step.gpu && std::ranges::none_of(e.chain.tiers, is_owner) ? blame_gpu(e, status) : status;
    }
    return plan.streaming.is_used ? start_streaming(e) : Status{};
}

// Gives back what follow_plan took, so that the next plan finds it free, and closes the GPU that is lost.
static void give_up_plan(Engine& e) {
    e.chain = {.counts = e.chain.counts};
    std::destroy_at(&e.streamer);
    std::construct_at(&e.streamer);
    for (Mapping* memory : {&e.activations, &e.logits, &e.scores, &e.keys, &e.draft_masses}) memory->reset();
    page_pool_clear(e.pages);
    const Device* gpu = std::exchange(e.step, {}).gpu;
    if (!gpu) return;
    notice(e.monitor, strf("going on without %s: %s", backend_name(gpu->backend), e.loss.message.c_str()));
    e.machine->devices.erase(e.machine->devices.begin() + (gpu - e.machine->devices.data()));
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
    if (e.loss.ok()) e.loss = page_pool_check(e.pages);
    return !e.loss.ok();
}

Status engine_recover(Engine& e) {
    give_up_plan(e);
    PlanSettings settings = e.plan.given;
    settings.context = e.pages.context;
    settings.max_gpu_layers = 0;
    Plan plan;
    TRY(plan_again(e, settings, &plan));
    settings.step_rows =
        std::min(settings.sequences, e.plan.settings.step_rows);  // each has been promised a row
    if (plan.settings.step_rows < settings.step_rows) TRY(plan_again(e, settings, &plan));
    e.plan = plan;
    const ExpertCounts counts = e.chain.counts;
    Status status = follow_plan(e);
    e.chain.counts = counts;
    if (status.ok()) e.loss = {};
    return status;
}

Status engine_preload(Engine& e) {
    if (e.plan.streaming.is_used || e.plan.placement.experts || e.plan.mapped_bytes > available_ram_bytes())
        return {};
    std::vector<ReadRequest> requests = e.plan.streaming.trunk;
    for (const Weight& table : e.step.dry_run.tables) requests.push_back(read_request(table));
    for (const ExpertLayer& layer : e.chain.layers)
        for (const Expert& expert : layer.experts) requests.push_back(read_request(expert));
    std::ranges::sort(requests, {}, key_of);
    requests.erase(
        std::unique(requests.begin(), requests.end(),
                    [](const ReadRequest& a, const ReadRequest& b) { return key_of(a) == key_of(b); }),
        requests.end());
    TRY(checkpoint_preload(e.model->checkpoint, requests, e.monitor));
    if (e.plan.mapped_bytes <= e.plan.streaming.room_bytes) chain_share_files(e.chain, e.model->checkpoint);
    return {};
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

static bool has_indexer(const Engine& e) { return e.step.dry_run.indexer_keys.width > 0; }

// Of e.tokens and e.output_rows, with the slicing that all the pass's indexers share.
static Batch batch_of(Engine& e, std::span<const Span> spans) {
    assert(std::ssize(e.tokens) <= e.plan.settings.step_rows);
    Batch batch = {spans, e.tokens, e.output_rows};
    if (!has_indexer(e)) return batch;
    int64_t longest = 0;
    for (const Span& span : spans) longest = std::max(longest, span.position + span.rows);
    const Slicing slicing = slice_scores(std::ssize(e.tokens), longest / e.step.dry_run.indexer_keys.ratio,
                                         e.plan.indexer_budget_bytes);
    assert(slicing.slice_rows * slicing.row_bytes <= e.plan.score_bytes);
    batch.indexer = {e.keys.get(), reinterpret_cast<float*>(e.scores.get()), slicing.slice_rows,
                     slicing.row_bytes / int64_t(sizeof(float))};
    e.counts.indexer_slices = std::max(e.counts.indexer_slices, slicing.slices);
    return batch;
}

static int64_t output_count(const Feed& feed) {
    return feed.outputs == Outputs::all ? std::ssize(feed.tokens) : feed.outputs == Outputs::last;
}

static Batch make_batch(Engine& e, std::span<const Feed> feeds, std::span<Span> spans) {
    e.tokens.clear();
    e.output_rows.clear();
    for (size_t i = 0; i < feeds.size(); i++) {
        const Feed& feed = feeds[i];
        spans[i].first_row = std::ssize(e.tokens);
        e.tokens.insert(e.tokens.end(), feed.tokens.begin(), feed.tokens.end());
        for (int64_t row = std::ssize(e.tokens) - output_count(feed); row < std::ssize(e.tokens); row++)
            e.output_rows.push_back(int32_t(row));
    }
    return batch_of(e, spans);
}

struct Running {
    const Engine& engine;
    PrefillProgress prefill;
    double start_seconds;
};

static Status between_layers(void* context, int64_t layer) {
    const Running& running = *static_cast<Running*>(context);
    const Engine& e = running.engine;
    const PrefillProgress& prefill = running.prefill;
    const int64_t layers = e.model->network.layers;
    if (layer >= layers) return {};
    if (prefill.total_tokens > 0)
        progress(e.monitor, "reading the prompt", prefill.done_tokens + e.step.rows * layer / layers,
                 prefill.total_tokens, Unit::tokens);
    const bool is_wanted = !prefill.goes_on || prefill.goes_on(prefill.context);
    // Stopping halfway can cost a sequence its state, so a quick step is left to finish.
    const bool stops = (!is_wanted || is_cancelled(e.monitor)) && now_seconds() - running.start_seconds > 0.5;
    return stops ? cancelled() : Status{};
}

// `record` begins a pass of the batch, and records it.
template <class Record>
static Status run_recorded(Engine& e, const Batch& batch, PrefillProgress prefill, const Record& record) {
    Running running = {e, prefill, now_seconds()};
    Step& s = e.step;
    s.rows = std::ssize(batch.tokens);
    s.output_rows = std::ssize(batch.output_rows);
    s.between_layers = between_layers;
    s.context = &running;
    record(s, e.model->network.weights.get());
    flush(s);
    s.batch = nullptr;
    s.context = nullptr;
    return std::exchange(s.status, {});
}

enum PassKind : uint32_t { kForward, kFollow, kBeginDrafts, kNextDrafts };

// An MTP head takes in the rows that were just fed, each one position earlier; position 0 has no such row.
// The pass's own output rows pick them.
static Status follow_with_head(Engine& e, std::span<const Span> spans) {
    const Network& network = e.model->network;
    // Where its tensors lie depends on the shape of the pass before.
    const auto kind = uint32_t(kFollow | e.tokens.size() << 2 | e.output_rows.size() << 17);
    e.head_spans.clear();
    e.output_rows.clear();
    for (Span span : spans) {
        const int64_t skipped = span.position == 0, first_row = span.first_row + skipped;
        span.first_row = std::ssize(e.output_rows);
        span.position += skipped - 1;
        span.rows -= skipped;
        for (int64_t row = 0; row < span.rows; row++) {
            e.tokens[e.output_rows.size()] = e.tokens[first_row + row];
            e.output_rows.push_back(int32_t(first_row + row));
        }
        if (span.rows > 0) e.head_spans.push_back(span);
    }
    if (e.head_spans.empty()) return {};
    e.tokens.resize(e.output_rows.size());
    const Batch batch = batch_of(e, e.head_spans);
    return run_recorded(e, batch, {}, [&](Step& s, const void* weights) {
        begin_head_pass(s, &batch, kind, network.layers);
        network.head.follow(s, weights, pick_outputs(s, s.for_head));
    });
}

Status damaged_logits(const Engine& e) {
    return fail("the logits after layer %ld are not finite; the checkpoint is probably damaged",
                e.model->network.layers - 1);
}

// From the first row that the host reads to the last.
static Tensor rows_to_read(const Engine& e, std::span<const Feed> feeds, Tensor logits) {
    if (&engine_sampler(e) == e.step.cpu || logits.rows == 0) return logits;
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

static Status run_pass(Engine& e, std::span<const Feed> feeds, const Batch& batch, Tensor* logits,
                       PrefillProgress prefill) {
    const Network& network = e.model->network;
    e.counts.all++;
    e.counts.prefill += prefill.total_tokens > 0;
    TRY(run_recorded(e, batch, prefill, [&](Step& s, const void* weights) {
        begin_pass(s, &batch, kForward);
        prefetch_first_layer(s);
        *logits = network.forward(s, weights);
        to_host(s, {bytes_of(rows_to_read(e, feeds, *logits))});
        Status files = checkpoint_check(e.model->checkpoint);
        if (!files.ok()) {
            chain_forget(e.chain);
            if (!e.chain.streamer) chain_unshare(e.chain);
            s.status = std::move(files);
        }
    }));
    TRY(check_logits(e, feeds, *logits));
    return network.head.follow ? follow_with_head(e, batch.spans) : Status{};
}

// A GPU has one arithmetic for short spans and another for long ones, so there they share no pass.
static size_t spans_of_one_kind(const Engine& e, size_t first) {
    const auto is_short = [&](size_t i) { return e.spans[i].rows <= kShortSpanRows; };
    size_t end = first + 1;
    while (end < e.spans.size() && (!e.step.gpu || is_short(end) == is_short(first))) end++;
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
        TRY(run_pass(e, fed, make_batch(e, fed, std::span(e.spans).subspan(first, count)), logits, prefill));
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

Status engine_step(Engine& e, std::span<const Feed> feeds, Tensor* logits, PrefillProgress prefill) {
    if (is_cancelled(e.monitor)) return cancelled();
    if (e.plan.streaming.is_used) TRY(lend_workspace(e, feeds));
    e.spans.clear();
    Status status = extend_sequences(e, feeds);
    if (status.ok()) status = run_passes(e, feeds, logits, prefill);
    for (size_t i = 0; i < e.spans.size() && !status.ok(); i++)
        sequence_rewind(*feeds[i].sequence, rewinds_anywhere(e.pages.layout) ? e.spans[i].position : 0);
    return status;
}

// The positions from the anchor's on that the head's passes name.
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
    e.head_spans.clear();
    e.tokens.clear();
    e.output_rows.clear();
    for (const Anchor& anchor : anchors) {
        Span& span = e.head_spans.emplace_back();
        TRY(sequence_reserve(*anchor.sequence, drafting_rows(e), &span));
        span.first_row = std::ssize(e.tokens);
        span.rows = rows;
        e.tokens.push_back(anchor.token);
        e.tokens.insert(e.tokens.end(), rows - 1, network.head.filler);
    }
    e.depth = 0;
    const Batch batch = batch_of(e, e.head_spans);
    return run_recorded(e, batch, {}, [&](Step& s, const void* weights) {
        s.arena.used_bytes = 0;
        begin_head_pass(s, &batch, kBeginDrafts, network.layers);
        e.carried = network.head.begin(s, weights);
        e.carried_bytes = s.arena.used_bytes;
    });
}

Status engine_next_drafts(Engine& e, std::span<const int32_t> tokens, Drafted* drafted) {
    const Network& network = e.model->network;
    const int64_t block_rows = network.head.block_rows;
    assert(tokens.size() == e.head_spans.size() && e.depth < drafting_rows(e));
    e.tokens.assign(tokens.begin(), tokens.end());
    e.output_rows.clear();
    for (Span& span : e.head_spans) {
        span.first_row = std::ssize(e.output_rows);
        span.rows = 1;
        span.position += e.depth == 0 ? -1 : 1;
        e.output_rows.push_back(int32_t(block_rows ? span.first_row * block_rows + e.depth : span.first_row));
    }
    e.depth++;
    e.has_collected = false;
    const Batch batch = batch_of(e, e.head_spans);
    return run_recorded(e, batch, {}, [&](Step& s, const void* weights) {
        s.arena.used_bytes = e.carried_bytes;
        begin_head_pass(s, &batch, kNextDrafts, network.layers);
        *drafted = network.head.next(s, weights, e.carried);
        const bool on_cpu = &engine_sampler(e) == s.cpu;
        to_host(s, {on_cpu ? bytes_of(drafted->logits) : Bytes(), bytes_of(drafted->confidence)});
    });
}

void engine_end_drafts(std::span<const Anchor> anchors) {
    for (const Anchor& anchor : anchors)
        sequence_rewind(*anchor.sequence, std::ssize(anchor.sequence->tokens));
}

}  // namespace spillway
