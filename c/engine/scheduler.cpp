#include "engine/scheduler.h"

#include <deque>
#include <optional>

#include "base/os.h"
#include "engine/drafter.h"

namespace spillway {

struct SequenceSlot {
    Sequence sequence;                   // an idle slot keeps it, for a prompt that begins alike
    Request* request = nullptr;          // null while idle
    std::vector<int32_t> text;           // the prompt and the answer so far, whose last token is not yet fed
    int64_t read_from = 0, read_to = 0;  // the part of it that prefill has to compute
    double start_seconds = 0;            // of the prefill, and then of the decoding
    int64_t turn = 0;                    // when it was last admitted to

    int64_t alone_until = 0;  // a length: up to it, a step that failed is tried again without company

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
    Sequence undo = {};  // the state before a long step, if that could not be gone back to
    Drafter drafter = {};
    Sampler sampler = {};
    int64_t turns = 0;
    double decode_step_seconds = 0;
    int64_t shared_rows = 4 * kShortSpanRows;  // of prompts, in a step that streams are waiting for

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

static void finish(State& s, SequenceSlot& slot, Status status) {
    Request& request = *std::exchange(slot.request, nullptr);
    if (s.store.offer && length(slot) > 0) s.store.offer(s.store.context, request, slot.sequence, {});
    finish(request, std::move(status));
}

// For a failure that the state may have caused. After the loss of a GPU the request waits for `recover`.
static void abandon(State& s, SequenceSlot& slot, Status status) {
    if (engine_has_lost_gpu(s.engine)) return;
    sequence_rewind(slot.sequence, 0);
    if (s.store.forget && slot.request->statistics.cached_tokens > 0)
        s.store.forget(s.store.context, *slot.request);
    finish(s, slot, std::move(status));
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
            settle(s, *s.choosers[i], s.candidates[i].logits, s.sampler.verdicts[i]);
        else
            abandon(s, *s.choosers[i], status);
    }
    s.choosers.clear();
    s.candidates.clear();
}

// The prompt has been read, and these logits follow it.
static void begin_answer(State& s, SequenceSlot& slot, const Tensor& logits) {
    Status status = prepare_rows(s, slot);
    if (status.ok())
        add_chooser(s, slot, logits);
    else
        finish(s, slot, std::move(status));
}

// ---- Admission

// The last token must run, to give logits.
static int64_t reusable_tokens(const SequenceSlot& slot, std::span<const int32_t> prompt) {
    const std::span<const int32_t> prefix = prompt.first(prompt.size() - 1);
    const int64_t shared = std::ranges::mismatch(slot.sequence.tokens, prefix).in2 - prefix.begin();
    return sequence_can_rewind(slot.sequence, shared) ? shared : 0;
}

static bool has_pages(const State& s, int64_t pages) {
    return std::ssize(s.engine.pages.free_pages) >= pages;
}

static void empty_idle_slots(State& s, int64_t wanted_pages) {
    for (SequenceSlot& slot : s.slots)
        if (!slot.request && !has_pages(s, wanted_pages)) sequence_rewind(slot.sequence, 0);
}

// Takes what the store has of the prompt. An answer in progress is then read as a prompt is, up to the token
// that it was about to feed.
static void start_reading(State& s, SequenceSlot& slot) {
    Request& request = *slot.request;
    slot.draft = {};
    slot.read_to = std::ssize(slot.text) - has_answered(slot);
    if (s.store.restore) {
        empty_idle_slots(s, sequence_new_pages(slot.sequence, unread(slot)));
        s.store.restore(s.store.context, request, slot.sequence, &s.restored_logits);
    }
    slot.read_from = length(slot);
    if (has_answered(slot)) return;
    request.statistics.cached_tokens = length(slot);
    slot.start_seconds = now_seconds();
    if (unread(slot) > 0) return;
    assert(std::ssize(s.restored_logits) == s.engine.model->network.vocab);
    begin_answer(s, slot, {s.restored_logits.data(), 1, std::ssize(s.restored_logits)});
    choose_tokens(s, *s.engine.step.cpu);
}

static void admit(State& s, SequenceSlot& slot, Request& request) {
    slot.request = &request;
    slot.turn = ++s.turns;
    slot.alone_until = 0;
    slot.text = request.prompt;
    sequence_rewind(slot.sequence, reusable_tokens(slot, request.prompt));
    start_reading(s, slot);
}

// All state in memory went with the GPU. Without a plan that fits, every request fails.
static void recover(State& s) {
    for (SequenceSlot& slot : s.slots) sequence_rewind(slot.sequence, 0);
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
        const std::pair merit(reusable_tokens(slot, request.prompt), -slot.turn);
        if (!best || merit > best_merit) {
            best = &slot;
            best_merit = merit;
        }
    }
    return best;
}

static void admit_requests(State& s) {
    for (SequenceSlot& slot : s.slots)
        if (slot.request && is_cancelled(s, *slot.request)) finish(s, slot, cancelled());
    for (size_t i = 0; i < s.waiting.size();) {
        Request& request = *s.waiting[i];
        const bool needs_slot = !is_cancelled(s, request) && request.max_tokens > 0;
        SequenceSlot* slot = needs_slot ? best_slot(s, request) : nullptr;
        if (needs_slot && !slot) {
            i++;
            continue;
        }
        s.waiting.erase(s.waiting.begin() + int64_t(i));
        if (slot)
            admit(s, *slot, request);
        else
            finish(request, request.max_tokens > 0 ? cancelled() : Status{});
    }
}

// ---- A step

// Idle slots and the store may use the pages that the running requests have a claim to, until those need
// them.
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

// The prompts that are nearest their end go first. One joins another only with the whole chunk that it would
// get alone, so that company changes neither's rounding.
static PrefillProgress add_prefills(State& s, std::vector<SequenceSlot*>& readers, int64_t most_rows) {
    std::ranges::sort(readers, {},
                      [](const SequenceSlot* slot) { return std::pair(unread(*slot), slot->turn); });
    PrefillProgress prefill;
    int64_t free_rows = most_rows;
    for (SequenceSlot* slot : readers) {
        const Request& request = *slot->request;
        int64_t end = length(*slot) + std::min(unread(*slot), most_rows);
        const auto mark = std::ranges::upper_bound(request.snapshots, length(*slot));
        if (s.store.offer && mark != request.snapshots.end()) end = std::min(end, *mark);
        const int64_t rows = end - length(*slot);
        if (rows > free_rows) continue;
        free_rows -= rows;
        const bool wants_logits =
            (rows == unread(*slot) && !has_answered(*slot)) || is_snapshot(s, request, end);
        add_member(s, *slot,
                   {&slot->sequence, std::span(slot->text).subspan(length(*slot), rows),
                    wants_logits ? Outputs::last : Outputs::none, false,
                    !request.logprobs && !is_snapshot(s, request, end)});
        prefill.done_tokens += slot->position - slot->read_from;
        prefill.total_tokens += slot->read_to - slot->read_from;
    }
    return prefill;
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

static void take_outputs(State& s, Tensor logits) {
    for (size_t i = 0; i < s.members.size(); i++) {
        SequenceSlot& slot = *s.members[i];
        Request& request = *slot.request;
        logits.rows = s.feeds[i].outputs == Outputs::all ? slot.rows : s.feeds[i].outputs == Outputs::last;
        if (reads_prompt(slot)) {
            if (!has_answered(slot)) request.statistics.prefill_seconds = now_seconds() - slot.start_seconds;
            if (is_snapshot(s, request, length(slot)))
                s.store.offer(s.store.context, request, slot.sequence, {logits.data, size_t(logits.cols)});
            if (unread(slot) == 0 && !has_answered(slot)) begin_answer(s, slot, logits);
        } else {
            add_chooser(s, slot, logits);
        }
        logits.data = row_of(logits, logits.rows);
    }
    choose_tokens(s, engine_sampler(s.engine));
}

// Prompts may slow the streams beside them to a quarter of their pace, or to five tokens a second.
static void adapt_prefill_rows(State& s, int64_t prompt_rows, double seconds) {
    const double allowed_seconds = std::max(0.2, 4 * s.decode_step_seconds);
    if (seconds > allowed_seconds) s.shared_rows = std::max(kShortSpanRows, s.shared_rows / 2);
    if (seconds < allowed_seconds / 2 && prompt_rows == s.shared_rows) s.shared_rows *= 2;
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
            abandon(s, *slot, status);
        } else {
            slot->alone_until = slot->position + (reads_prompt(*slot) ? slot->rows : 1);
            start_reading(s, *slot);
        }
    }
}

static void take_step(State& s) {
    s.members.clear();
    s.feeds.clear();
    const auto suspect = std::ranges::find_if(
        s.slots, [](const SequenceSlot& slot) { return slot.request && length(slot) < slot.alone_until; });
    std::vector<SequenceSlot*> decoders, readers;
    for (SequenceSlot& slot : s.slots)
        if (slot.request && (suspect == s.slots.end() || &slot == &*suspect))
            (unread(slot) > 0 ? readers : decoders).push_back(&slot);
    const int64_t step_rows = s.engine.plan.settings.step_rows;
    const int64_t spare_rows = step_rows - std::ssize(decoders) - std::ssize(readers);
    add_decodes(s, decoders, spare_rows / (readers.empty() ? 1 : 2));
    const int64_t decode_rows = member_rows(s);
    const PrefillProgress prefill =
        add_prefills(s, readers, decode_rows ? std::min(s.shared_rows, step_rows - decode_rows) : step_rows);
    if (s.members.empty()) return;
    const int64_t prompt_rows = member_rows(s) - decode_rows;

    const double start_seconds = now_seconds();
    Tensor logits;
    const Status status = run_step(s, prefill, &logits);
    if (!status.ok()) return fail_step(s, status);
    if (prompt_rows > 0)
        progress(s.engine.monitor, "reading the prompt", prefill.done_tokens + prompt_rows,
                 prefill.total_tokens, Unit::tokens);
    const double seconds = now_seconds() - start_seconds;
    take_outputs(s, logits);
    if (prompt_rows == 0) drafter_note_step(s.drafter, decode_rows, s.decode_step_seconds = seconds);
    if (prompt_rows > 0 && decode_rows > 0) adapt_prefill_rows(s, prompt_rows, seconds);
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
