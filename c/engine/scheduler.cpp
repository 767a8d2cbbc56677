#include "engine/scheduler.h"

#include <deque>
#include <optional>

#include "base/os.h"
#include "engine/chunk_size.h"
#include "engine/drafter.h"

namespace spillway {

struct SequenceSlot {
    Sequence sequence;                   // an idle slot keeps it, for a later prompt with the same prefix
    Request* request = nullptr;          // null while idle
    std::vector<int32_t> text;           // the prompt and the answer so far, whose last token is not yet fed
    int64_t read_from = 0, read_to = 0;  // the part of it that prefill has to compute
    double start_seconds = 0;            // of the prefill, and then of the decoding
    int64_t turn = 0;                    // when it was last admitted to, or given rows of its prompt
    int64_t scored = 0;                  // the next token of the prompt that needs a log-probability
    bool is_restoring = false;           // the store has the sequence

    int64_t alone_until = 0;     // after a failed step, the slot runs alone up to this length
    int64_t suspect_tokens = 0;  // cached tokens that may have caused a failure, and are being recomputed
    // Below this length, skipped layers have left state that no other prompt can resume from.
    int64_t complete_at = 0;

    // Its part in the step in progress.
    int64_t position = 0, rows = 0;
    Draft draft;
    std::vector<int32_t> fed;
    std::vector<uint32_t> allowed;
};

struct SchedulerState {
    Engine& engine;
    PrefixStore store;
    std::deque<SequenceSlot> slots = {};
    std::deque<Request*> waiting = {};
    Sequence undo = {};  // a fork from before a long step, for state that cannot be rewound
    Drafter drafter = {};
    Sampler sampler = {};
    int64_t turns = 0;
    ChunkSize chunk_size = {};

    // The step in progress: first the slots that decode, then those that read their prompts.
    std::vector<SequenceSlot*> members = {}, choosers = {};
    std::vector<Feed> feeds = {};
    std::vector<Draft*> drafts = {};
    std::vector<Candidates> candidates = {};
    std::vector<float> restored_logits = {};
};

using State = SchedulerState;

static double rate(int64_t count, double seconds) { return seconds > 0 ? double(count) / seconds : 0; }
double prefill_rate(const Statistics& s) {
    return rate(s.prompt_tokens - s.cached_tokens, s.prefill_seconds);
}
double decode_rate(const Statistics& s) { return rate(s.generated_tokens - 1, s.decode_seconds); }

std::string summarise(const Statistics& s) {
    return strf("%ld tokens at %.1f tok/s; prompt: %ld new at %.1f tok/s, %ld cached", s.generated_tokens,
                decode_rate(s), s.prompt_tokens - s.cached_tokens, prefill_rate(s), s.cached_tokens);
}

static int64_t length(const SequenceSlot& slot) { return std::ssize(slot.sequence.tokens); }
static int64_t unread(const SequenceSlot& slot) { return slot.read_to - length(slot); }
static bool has_answered(const SequenceSlot& slot) { return slot.request->statistics.generated_tokens > 0; }

static bool is_scoring(const SequenceSlot& slot) { return slot.scored < std::ssize(slot.request->prompt); }

static int64_t usable_vocab(const State& s, const Request& request) {
    return std::min(request.vocab, s.engine.model->network.vocab);
}

static bool is_cancelled(const State& s, const Request& request) {
    return request.cancel || is_cancelled(s.engine.monitor);
}

static void finish(Request& request, Status status) {
    request.status = std::move(status);
    if (request.on_finish) request.on_finish(request.context);
}

static void stop_restoring(State& s, SequenceSlot& slot) {
    if (slot.is_restoring) s.store.stop_restoring(s.store.context, slot.sequence);
    slot.is_restoring = false;
}

static void finish(State& s, SequenceSlot& slot, Status status) {
    stop_restoring(s, slot);
    Request& request = *std::exchange(slot.request, nullptr);
    if (s.store.forget && slot.suspect_tokens > 0 && status.ok())
        s.store.forget(s.store.context, request, slot.suspect_tokens);
    if (length(slot) < slot.complete_at) sequence_rewind(slot.sequence, 0);
    if (s.store.offer && length(slot) > 0) s.store.offer(s.store.context, request, slot.sequence, {});
    finish(request, std::move(status));
}

static void start_reading(State& s, SequenceSlot& slot);

// Handles a request's failure. If numbers were not finite, cached state may be at fault: the request is then
// computed from the start, and if that succeeds the store forgets the state. After the loss of a GPU, the
// request waits for `recover`.
static void abandon(State& s, SequenceSlot& slot, Status status, bool keeps_state = false) {
    if (engine_has_lost_gpu(s.engine)) return;
    if (status.is_numerical || !keeps_state) sequence_rewind(slot.sequence, 0);
    const int64_t cached_tokens = slot.request->statistics.cached_tokens;
    if (!status.is_numerical || cached_tokens == 0 || slot.suspect_tokens > 0)
        return finish(s, slot, std::move(status));
    slot.suspect_tokens = cached_tokens;
    start_reading(s, slot);
}

// ---- Choosing tokens

// Asks for the mask of each row, and gives no row to a draft that is forbidden or would end the answer.
static Status prepare_rows(const State& s, SequenceSlot& slot) {
    const Request& request = *slot.request;
    Draft& draft = slot.draft;
    const int64_t vocab = usable_vocab(s, request), words = mask_words(vocab);
    slot.allowed.assign(request.fill_mask ? (draft.verified + 1) * words : 0, UINT32_MAX);
    for (int64_t row = 0; row <= draft.verified; row++) {
        uint32_t* allowed = request.fill_mask ? &slot.allowed[row * words] : nullptr;
        if (allowed)
            TRY(request.fill_mask(request.context, draft.tokens.first(row), {allowed, size_t(words)}));
        if (row == draft.verified) break;
        const int32_t id = draft.tokens[row];
        if (id >= vocab || (allowed && !(allowed[id / 32] >> id % 32 & 1)) ||
            std::ranges::count(request.stop_ids, id) > 0)
            draft.verified = row;
    }
    return {};
}

static void add_chooser(State& s, SequenceSlot& slot, Tensor logits) {
    const Request& request = *slot.request;
    logits.cols = usable_vocab(s, request);
    s.choosers.push_back(&slot);
    s.candidates.push_back({&request.sampling, slot.text, std::ssize(request.prompt), logits,
                            slot.draft.tokens, request.fill_mask ? slot.allowed.data() : nullptr,
                            slot.draft.masses, s.engine.model->network.vocab});
}

static Status emit(const State& s, SequenceSlot& slot, int32_t id, std::span<const float> logits,
                   std::optional<Finish>* end) {
    Request& request = *slot.request;
    if (id == kNotFinite) return damaged_logits(s.engine);
    if (id == kNothingAllowed) return fail("the token mask allows no token");
    Statistics& statistics = request.statistics;
    if (statistics.generated_tokens == 0) slot.start_seconds = now_seconds();
    statistics.generated_tokens++;
    statistics.decode_seconds = now_seconds() - slot.start_seconds;
    slot.text.push_back(id);

    Logprob likeliest[kMaxAlternatives];
    const std::span alternatives(likeliest,
                                 request.logprobs ? std::min(request.alternatives, std::ssize(logits)) : 0);
    const Token token = {id, request.logprobs ? log_probabilities(logits, id, alternatives) : 0,
                         alternatives};
    bool stop = false;
    if (request.on_token) TRY(request.on_token(request.context, token, &stop));
    if (stop || std::ranges::count(request.stop_ids, id) > 0)
        *end = Finish::stop;
    else if (statistics.generated_tokens == request.max_tokens)
        *end = Finish::length;
    else if (std::ssize(slot.text) > s.engine.pages.context)
        *end = Finish::context;
    return {};
}

// Emits the kept drafts and the bonus, and takes back the rows beyond them.
static void settle(State& s, SequenceSlot& slot, const Tensor& logits, const Verdict& verdict) {
    Statistics& statistics = slot.request->statistics;
    const size_t before = slot.text.size();
    std::optional<Finish> end;
    Status status;
    int64_t row = 0;
    for (; row <= verdict.correct_len && status.ok() && !end; row++)
        status = emit(s, slot, row < verdict.correct_len ? slot.draft.tokens[row] : verdict.bonus,
                      {row_of(logits, row), size_t(logits.cols)}, &end);
    sequence_rewind(slot.sequence, int64_t(before) + row - 1);
    statistics.drafted += logits.rows - 1;
    statistics.accepted += std::min(row, verdict.correct_len);
    drafter_learn(s.drafter, slot.draft, std::span(slot.text).subspan(before));
    if (end) statistics.finish = *end;
    if (verdict.bonus == kNotFinite && !end) return abandon(s, slot, std::move(status));
    if (end || !status.ok()) finish(s, slot, std::move(status));
}

static void choose_tokens(State& s, const Device& device) {
    const Status status = verify(device, s.sampler, s.candidates);
    for (size_t i = 0; i < s.choosers.size(); i++) {
        if (status.ok())
            settle(s, *s.choosers[i], s.candidates[i].logits,
                   replay_verdict(s.choosers[i]->draft, s.choosers[i]->request->replayed_acceptance,
                                  s.sampler.verdicts[i]));
        else
            abandon(s, *s.choosers[i], status);
    }
    s.choosers.clear();
    s.candidates.clear();
}

// Row i of the logits follows the token at slot.position + i.
static Status score_prompt(const State& s, SequenceSlot& slot, const Tensor& logits) {
    const Request& request = *slot.request;
    for (; is_scoring(slot) && slot.scored <= length(slot); slot.scored++) {
        const int32_t id = request.prompt[slot.scored];
        const std::span<const float> row(row_of(logits, slot.scored - 1 - slot.position),
                                         std::max<int64_t>(usable_vocab(s, request), id + 1));
        Logprob likeliest[kMaxAlternatives];
        const std::span alternatives(likeliest, std::min(request.alternatives, std::ssize(row)));
        TRY(request.on_prompt_token(request.context,
                                    {id, log_probabilities(row, id, alternatives), alternatives}));
    }
    return {};
}

// The prompt has been read, and these logits follow it.
static void begin_answer(State& s, SequenceSlot& slot, const Tensor& logits) {
    if (slot.request->max_tokens == 0) return finish(s, slot, {});
    Status status = prepare_rows(s, slot);
    if (status.ok())
        add_chooser(s, slot, logits);
    else
        finish(s, slot, std::move(status));
}

// ---- Admission

static int64_t reusable_tokens(const SequenceSlot& slot, const Request& request) {
    if (request.on_prompt_token) return 0;
    const std::vector<int32_t>& prompt = request.prompt;
    const int64_t shared = std::ranges::mismatch(slot.sequence.tokens, prompt).in2 - prompt.begin();
    const int64_t matched = matched_tokens(shared, length(slot), false, std::ssize(prompt));
    return sequence_can_rewind(slot.sequence, matched) ? matched : 0;
}

static bool has_pages(const State& s, int64_t pages) {
    return std::ssize(s.engine.pages.free_pages) >= pages;
}

static void empty_idle_slots(State& s, int64_t wanted_pages) {
    for (SequenceSlot& slot : s.slots)
        if (!slot.request && !has_pages(s, wanted_pages)) sequence_rewind(slot.sequence, 0);
}

// Restores what the store has of the prompt, and sets the range that prefill must compute. If an answer is in
// progress, that range includes it, except for its last token. This is called again in each step while the
// store is reading its disk.
static void start_reading(State& s, SequenceSlot& slot) {
    Request& request = *slot.request;
    slot.draft = {};
    slot.read_to = std::ssize(slot.text) - has_answered(slot);
    if (s.store.restore && !is_scoring(slot) && slot.suspect_tokens == 0) {
        // A snapshot from the disk shares no pages.
        empty_idle_slots(s, ceil_div(slot.read_to, kPageRows) + 1);
        slot.is_restoring = !s.store.restore(s.store.context, request, slot.sequence, &s.restored_logits,
                                             allowed_step_seconds(s.chunk_size) / 4);
        if (slot.is_restoring) return;
    }
    slot.read_from = length(slot);
    if (has_answered(slot)) return;
    request.statistics.cached_tokens = length(slot);
    slot.start_seconds = now_seconds();
    if (unread(slot) > 0) return;
    assert(std::ssize(s.restored_logits) == s.engine.model->network.vocab);
    begin_answer(s, slot, {s.restored_logits.data(), 1, std::ssize(s.restored_logits)});
    choose_tokens(s, engine_cpu(s.engine));
}

static void admit(State& s, SequenceSlot& slot, Request& request) {
    slot.request = &request;
    slot.turn = ++s.turns;
    slot.alone_until = 0;
    slot.suspect_tokens = 0;
    slot.complete_at = 0;
    slot.scored = request.on_prompt_token ? 1 : std::ssize(request.prompt);
    slot.text = request.prompt;
    Status repaired = checkpoint_repair(s.engine.model->checkpoint);
    if (!repaired.ok()) return finish(s, slot, std::move(repaired));
    sequence_rewind(slot.sequence, reusable_tokens(slot, request));
    start_reading(s, slot);
}

// All state in memory went with the GPU. Without a plan that fits, every request fails.
static void recover(State& s) {
    for (SequenceSlot& slot : s.slots) {
        stop_restoring(s, slot);
        sequence_rewind(slot.sequence, 0);
    }
    while (s.store.release && s.store.release(s.store.context)) {
    }
    s.drafter = {};
    const Status status = engine_recover(s.engine);
    for (SequenceSlot& slot : s.slots)
        if (slot.request) status.ok() ? start_reading(s, slot) : finish(s, slot, status);
    if (status.ok()) return;
    for (Request* request : std::exchange(s.waiting, {})) finish(*request, status);
}

// The idle slot that saves the most, or else has been idle longest.
static SequenceSlot* best_slot(State& s, const Request& request) {
    SequenceSlot* best = nullptr;
    std::pair<int64_t, int64_t> best_merit;
    for (SequenceSlot& slot : s.slots) {
        if (slot.request) continue;
        const std::pair merit(reusable_tokens(slot, request), -slot.turn);
        if (!best || merit > best_merit) {
            best = &slot;
            best_merit = merit;
        }
    }
    return best;
}

static void admit_requests(State& s) {
    for (SequenceSlot& slot : s.slots) {
        if (slot.request && is_cancelled(s, *slot.request)) finish(s, slot, cancelled());
        if (slot.is_restoring) start_reading(s, slot);
    }
    for (size_t i = 0; i < s.waiting.size();) {
        Request& request = *s.waiting[i];
        const bool has_work = request.max_tokens > 0 || request.on_prompt_token;
        const bool needs_slot = has_work && !is_cancelled(s, request);
        SequenceSlot* slot = needs_slot ? best_slot(s, request) : nullptr;
        if (needs_slot && !slot) {
            i++;
            continue;
        }
        s.waiting.erase(s.waiting.begin() + int64_t(i));
        if (slot)
            admit(s, *slot, request);
        else
            finish(request, has_work ? cancelled() : Status{});
    }
}

// ---- A step

// Idle slots and the store borrow pages that are planned for the running requests. This takes them back.
static void make_room(State& s, int64_t pages) {
    empty_idle_slots(s, pages);
    while (!has_pages(s, pages) && s.store.release && s.store.release(s.store.context)) {
    }
}

static void add_member(State& s, SequenceSlot& slot, const Feed& feed) {
    slot.position = length(slot);
    slot.rows = std::ssize(feed.tokens);
    s.members.push_back(&slot);
    s.feeds.push_back(feed);
}

static void add_decodes(State& s, std::span<SequenceSlot* const> decoders, int64_t spare_rows) {
    s.drafts.clear();
    int64_t pages = 0;
    for (SequenceSlot* decoder : decoders) {
        SequenceSlot& slot = *decoder;
        const Request& request = *slot.request;
        const int64_t room = std::min(request.max_tokens - request.statistics.generated_tokens,
                                      s.engine.pages.context - length(slot));
        slot.draft.of = {&slot.sequence, slot.text, &request.sampling, usable_vocab(s, request), room - 1};
        s.drafts.push_back(&slot.draft);
        pages += drafting_pages(s.engine, slot.sequence);
    }
    make_room(s, pages);
    const double start_seconds = now_seconds();
    const Status drafted = drafter_propose(s.drafter, s.engine, s.drafts, spare_rows);
    const double seconds = now_seconds() - start_seconds;
    for (SequenceSlot* decoder : decoders) {
        SequenceSlot& slot = *decoder;
        slot.request->statistics.draft_seconds += seconds;
        if (!drafted.ok()) {
            abandon(s, slot, drafted);
            continue;
        }
        Status status = prepare_rows(s, slot);
        if (!status.ok()) {
            finish(s, slot, std::move(status));
        } else {
            slot.fed.assign(1, slot.text.back());
            slot.fed.insert(slot.fed.end(), slot.draft.tokens.begin(),
                            slot.draft.tokens.begin() + slot.draft.verified);
            add_member(
                s, slot,
                {&slot.sequence, slot.fed, Outputs::all, slot.draft.verified > 0, !slot.request->logprobs});
        }
    }
}

static bool is_snapshot(const State& s, const Request& request, int64_t position) {
    return s.store.offer && std::ranges::binary_search(request.snapshots, position);
}

// The tokens up to the prompt's end, or to its next snapshot.
static int64_t unread_before_stop(const State& s, const SequenceSlot& slot) {
    const std::vector<int64_t>& snapshots = slot.request->snapshots;
    const auto mark = std::ranges::upper_bound(snapshots, length(slot));
    return s.store.offer && mark != snapshots.end() ? std::min(unread(slot), *mark - length(slot))
                                                    : unread(slot);
}

static void add_prefill(State& s, SequenceSlot& slot, int64_t rows) {
    const Request& request = *slot.request;
    const int64_t to_stop = unread_before_stop(s, slot);
    if (!is_scoring(slot) && skippable_layers(s.engine.model->network, to_stop - 1) > 0)
        slot.complete_at = length(slot) + to_stop;
    const bool ends_snapshot = is_snapshot(s, request, length(slot) + rows);
    const bool wants_last = (rows == unread(slot) && !has_answered(slot)) || ends_snapshot;
    const Outputs outputs = is_scoring(slot) ? Outputs::all : wants_last ? Outputs::last : Outputs::none;
    add_member(s, slot,
               {&slot.sequence, std::span(slot.text).subspan(length(slot), rows), outputs, false,
                !request.logprobs && !ends_snapshot && !is_scoring(slot), slot.text, to_stop - rows});
    slot.turn = ++s.turns;
}

struct Prefills {
    PrefillProgress progress = {};
    int64_t rows = 0;
    double share = 0;                             // of the step's room for prompts
    int64_t deepest = 0, deepest_limit_rows = 0;  // the highest position, and the limit on rows there
};

// Prompts take turns, so each makes progress. A prompt shares a step with another only if it gets the same
// chunk as it would alone, so that sharing changes neither's rounding.
static Prefills add_prefills(State& s, std::vector<SequenceSlot*>& readers, int64_t decode_rows) {
    const PlanSettings& settings = s.engine.plan.settings;
    const int64_t scored_rows = most_output_rows(settings) - decode_rows - std::ssize(readers) + 1;
    std::ranges::sort(readers, {}, &SequenceSlot::turn);
    Prefills prefills;
    for (SequenceSlot* slot : readers) {
        int64_t limit_rows = settings.step_rows - decode_rows;
        if (decode_rows > 0) limit_rows = std::min(limit_rows, chunk_rows(s.chunk_size, length(*slot)));
        if (is_scoring(*slot)) limit_rows = std::min(limit_rows, scored_rows);
        const int64_t rows = std::min(unread_before_stop(s, *slot), limit_rows);
        const double share = double(rows) / double(limit_rows);
        if (prefills.share + share > 1) continue;
        add_prefill(s, *slot, rows);
        prefills.rows += rows;
        prefills.share += share;
        prefills.deepest = std::max(prefills.deepest, slot->position);
        if (prefills.deepest == slot->position) prefills.deepest_limit_rows = limit_rows;
        prefills.progress.done_tokens += slot->position - slot->read_from;
        prefills.progress.total_tokens += slot->read_to - slot->read_from;
    }
    return prefills;
}

static bool reads_prompt(const SequenceSlot& slot) { return slot.position < slot.read_to; }

static bool is_wanted(void* context) {
    const State& s = *static_cast<State*>(context);
    return std::ranges::any_of(s.members, [](const SequenceSlot* slot) { return !slot->request->cancel; });
}

// A step that is stopped halfway empties ring and recurrent state, so a fork keeps what a prompt had before
// it.
static Status run_step(State& s, PrefillProgress prefill, Tensor* logits) {
    SequenceSlot& last = *s.members.back();
    const bool keeps_undo = s.undo.pool && last.position > 0 && last.rows > kShortSpanRows;
    if (keeps_undo) sequence_copy(s.undo, last.sequence);
    int64_t pages = 0;
    for (const SequenceSlot* slot : s.members) pages += sequence_new_pages(slot->sequence, slot->rows);
    make_room(s, pages);

    prefill.context = &s;
    prefill.goes_on = is_wanted;
    Status status = engine_step(s.engine, s.feeds, logits, prefill);
    if (keeps_undo && status.outcome == Outcome::cancelled) sequence_copy(last.sequence, s.undo);
    if (keeps_undo) sequence_rewind(s.undo, 0);
    return status;
}

static void take_prompt_outputs(State& s, SequenceSlot& slot, Tensor logits) {
    Request& request = *slot.request;
    if (!has_answered(slot)) request.statistics.prefill_seconds = now_seconds() - slot.start_seconds;
    Status scored = score_prompt(s, slot, logits);
    if (!scored.ok()) return finish(s, slot, std::move(scored));
    if (logits.rows == 0) return;
    logits.data = row_of(logits, logits.rows - 1);
    logits.rows = 1;
    if (is_snapshot(s, request, length(slot)))
        s.store.offer(s.store.context, request, slot.sequence, {logits.data, size_t(logits.cols)});
    if (unread(slot) == 0 && !has_answered(slot)) begin_answer(s, slot, logits);
}

static void take_outputs(State& s, Tensor logits) {
    for (size_t i = 0; i < s.members.size(); i++) {
        SequenceSlot& slot = *s.members[i];
        logits.rows = s.feeds[i].outputs == Outputs::all ? slot.rows : s.feeds[i].outputs == Outputs::last;
        if (reads_prompt(slot))
            take_prompt_outputs(s, slot, logits);
        else
            add_chooser(s, slot, logits);
        logits.data = row_of(logits, logits.rows);
    }
    choose_tokens(s, engine_sampler(s.engine));
}

static int64_t member_rows(const State& s) {
    int64_t rows = 0;
    for (const SequenceSlot* slot : s.members) rows += slot->rows;
    return rows;
}

// One request's rows can fail a whole step, for instance with router scores that are not finite. So each
// member of a shared step runs it again alone, after recomputing what its state has lost.
static void fail_step(State& s, const Status& status) {
    if (status.outcome != Outcome::cancelled && engine_has_lost_gpu(s.engine)) return;
    for (SequenceSlot* slot : s.members) {
        if (status.outcome == Outcome::cancelled) {
            finish(s, *slot, status);
        } else if (s.members.size() == 1) {
            abandon(s, *slot, status, true);  // the engine has taken the failed rows back
        } else {
            slot->alone_until = slot->position + (reads_prompt(*slot) ? slot->rows : 1);
            start_reading(s, *slot);
        }
    }
}

static void take_step(State& s) {
    s.members.clear();
    s.feeds.clear();
    const auto is_ready = [](const SequenceSlot& slot) { return slot.request && !slot.is_restoring; };
    const auto suspect = std::ranges::find_if(
        s.slots, [&](const SequenceSlot& slot) { return is_ready(slot) && length(slot) < slot.alone_until; });
    std::vector<SequenceSlot*> decoders, readers;
    for (SequenceSlot& slot : s.slots)
        if (is_ready(slot) && (suspect == s.slots.end() || &slot == &*suspect))
            (unread(slot) > 0 ? readers : decoders).push_back(&slot);
    const int64_t step_rows = s.engine.plan.settings.step_rows;
    const int64_t spare_rows = step_rows - std::ssize(decoders) - std::ssize(readers);
    add_decodes(s, decoders, spare_rows / (readers.empty() ? 1 : 2));
    const int64_t decode_rows = member_rows(s);
    const Prefills prefills = add_prefills(s, readers, decode_rows);
    if (s.members.empty()) return;

    const double start_seconds = now_seconds();
    Tensor logits;
    const Status status = run_step(s, prefills.progress, &logits);
    if (!status.ok()) return fail_step(s, status);
    if (prefills.rows > 0)
        progress(s.engine.monitor, "reading the prompt", prefills.progress.done_tokens + prefills.rows,
                 prefills.progress.total_tokens, Unit::tokens);
    const double seconds = now_seconds() - start_seconds;
    take_outputs(s, logits);
    if (prefills.rows == 0) {
        s.chunk_size.decode_step_seconds = seconds;
        drafter_note_step(s.drafter, decode_rows, seconds);
    } else if (decode_rows > 0) {
        note_chunk(s.chunk_size, prefills.deepest, prefills.share * double(prefills.deepest_limit_rows),
                   prefills.share == 1, seconds);
    }
}

Status scheduler_open(Engine& engine, const PrefixStore& store, Scheduler* scheduler) {
    scheduler->state = {new State{engine, store}, [](State* state) { delete state; }};
    State& s = *scheduler->state;
    const PlanSettings& settings = engine.plan.settings;
    s.slots.resize(std::min(settings.sequences, settings.step_rows));  // a step has a row for each
    for (SequenceSlot& slot : s.slots) TRY(sequence_open(engine.pages, &slot.sequence));
    return keeps_undo_fork(engine.pages.layout, settings) ? sequence_open(engine.pages, &s.undo) : Status{};
}

Status scheduler_submit(Scheduler& scheduler, Request& request) {
    State& s = *scheduler.state;
    assert(request.max_tokens >= 0 && request.vocab > 0 && std::ranges::is_sorted(request.snapshots));
    request.statistics = {.prompt_tokens = std::ssize(request.prompt)};
    TRY(check_prompt(s.engine, request.prompt));
    TRY(check_sampling(request.sampling, usable_vocab(s, request)));
    if (request.alternatives < 0 || request.alternatives > kMaxAlternatives)
        return fail("at most %ld alternatives can be given for a token", kMaxAlternatives);
    s.waiting.push_back(&request);
    return {};
}

Load scheduler_load(const Scheduler& scheduler) {
    const State& s = *scheduler.state;
    return {std::ranges::count_if(s.slots, [](const SequenceSlot& slot) { return slot.request != nullptr; }),
            std::ssize(s.waiting)};
}

bool scheduler_step(Scheduler& scheduler) {
    const Load load = scheduler_load(scheduler);
    if (load.running + load.waiting == 0) return false;
    State& s = *scheduler.state;
    if (!s.engine.loss.ok()) {
        recover(s);
    } else {
        admit_requests(s);
        take_step(s);
    }
    return true;
}

Status generate(Scheduler& scheduler, Request& request) {
    TRY(scheduler_submit(scheduler, request));
    while (scheduler_step(scheduler)) {
    }
    return request.status;
}

}  // namespace spillway
