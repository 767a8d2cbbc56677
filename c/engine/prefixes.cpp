#include "engine/prefixes.h"

#include <deque>

#include "base/os.h"
#include "engine/prefix_disk.h"

namespace spillway {

constexpr int64_t kMinSavedTokens = 64;  // fewer are quicker to compute than their state is to write
constexpr double kMomentSeconds = 0.002;

using Ids = std::span<const int32_t>;

namespace {

struct Fork {
    Sequence sequence;          // empty while unused
    std::vector<float> logits;  // those that follow it, if known
    int64_t used = 0;           // the store's clock at its last use; 0 while unused
    bool is_unsaved = false;    // or the disk may have lost some of it
    SnapshotFiles files;
};

}  // namespace

struct PrefixState {
    Engine& engine;
    std::deque<Fork> forks = {};
    int64_t clock = 0;
    Fork* saving = nullptr;
    // The scheduler's sequence, until `restore` has reported the load's end.
    const Sequence* loading = nullptr;
    std::vector<float> loaded_logits = {};
    bool has_complained = false;
    PrefixDisk disk = {};
};

using Store = PrefixState;

static const StateLayout& layout_of(const Store& s) { return s.engine.pages.layout; }

// ---- Matching

// How much of a prompt a snapshot saves that shares `shared` tokens with it.
static int64_t usable(const Store& s, int64_t shared, int64_t length, bool has_logits, Ids prompt) {
    const int64_t matched = matched_tokens(shared, length, has_logits, std::ssize(prompt));
    return matched == length || rewinds_anywhere(layout_of(s)) ? matched : 0;
}

static int64_t usable(const Store& s, const Fork& fork, Ids prompt) {
    const std::vector<int32_t>& tokens = fork.sequence.tokens;
    const int64_t shared = std::ranges::mismatch(tokens, prompt).in1 - tokens.begin();
    return usable(s, shared, std::ssize(tokens), !fork.logits.empty(), prompt);
}

// After index_match.
static int64_t usable(const Store& s, const IndexedRecord& entry, Ids prompt) {
    return usable(s, entry.shared, entry.record.length, entry.record.logits != Digest{}, prompt);
}

static Fork& best_fork(Store& s, Ids prompt) {
    return *std::ranges::max_element(s.forks, {}, [&](const Fork& fork) { return usable(s, fork, prompt); });
}

// The latest of equals; null if none is of use.
static const IndexedRecord* best_record(Store& s, Ids prompt) {
    index_match(s.disk.index, prompt);
    const IndexedRecord* best = nullptr;
    for (const IndexedRecord& entry : s.disk.index.records)
        if (usable(s, entry, prompt) >= (best ? usable(s, *best, prompt) : 1)) best = &entry;
    return best;
}

// ---- Saving

static void mark_unsaved(const Store& s, Fork& fork) {
    fork.is_unsaved = !s.disk.folder.path.empty() && std::ssize(fork.sequence.tokens) >= kMinSavedTokens;
}

// A full page that another fork shares cannot have changed since it was written for that one.
static SnapshotFiles known_files(const Store& s, const Fork& fork) {
    SnapshotFiles files = fork.files;
    for (const Fork& other : s.forks) {
        const size_t full_pages =
            std::min(fork.sequence.tokens.size(), other.sequence.tokens.size()) / kPageRows;
        size_t shared = 0;
        while (shared < std::min(full_pages, other.files.pages.size()) &&
               other.sequence.pages[shared] == fork.sequence.pages[shared])
            shared++;
        if (shared > files.pages.size())
            files.pages.assign(other.files.pages.begin(), other.files.pages.begin() + int64_t(shared));
    }
    return files;
}

static void end_save(Store& s) {
    const Status& status = s.disk.save.status;
    if (status.ok()) {
        s.saving->files = std::move(s.disk.save.files);
    } else if (!s.has_complained && page_pool_check(s.engine.pages).ok()) {
        s.has_complained = true;
        notice(s.engine.monitor, "a prompt's state was not saved: " + status.message);
    }
    s.saving->is_unsaved = false;
    s.saving = nullptr;
}

// Waits for the disk for `seconds` at most. False if nothing is left to do.
static bool advance(Store& s, double seconds) {
    if (!s.saving) {
        for (Fork& fork : s.forks)
            if (fork.is_unsaved && (!s.saving || fork.used < s.saving->used)) s.saving = &fork;
        if (Fork* fork = s.saving)
            disk_start_save(s.disk, fork->sequence, fork->logits, known_files(s, *fork));
    }
    const bool was_busy = disk_advance(s.disk, seconds);
    if (s.saving && !s.disk.save.sequence) end_save(s);
    return was_busy;
}

bool prefixes_save_some(Prefixes& prefixes) { return advance(*prefixes.state, 0); }
void prefixes_wait(Prefixes& prefixes) { advance(*prefixes.state, kMomentSeconds); }

void prefixes_save_all(Prefixes& prefixes) {
    for (bool is_busy = true; is_busy;) is_busy = advance(*prefixes.state, 1);
}

// ---- Forks

// An unsaved fork is written first. The oldest is emptied, so this waits only if the disk is far behind.
static void empty_fork(Store& s, Fork& fork) {
    while (fork.is_unsaved) advance(s, 1);
    sequence_rewind(fork.sequence, 0);
    fork.logits.clear();
    fork.files = {};
    fork.used = 0;
}

static Fork& add_fork(Store& s, const Sequence& sequence, std::span<const float> logits) {
    Fork& fork = *std::ranges::min_element(s.forks, {}, &Fork::used);
    empty_fork(s, fork);
    sequence_copy(fork.sequence, sequence);
    fork.logits.assign(logits.begin(), logits.end());
    fork.used = ++s.clock;
    return fork;
}

static bool release(void* context) {
    Store& s = *static_cast<Store*>(context);
    Fork* oldest = nullptr;
    for (Fork& fork : s.forks)
        if (fork.used > 0 && (!oldest || fork.used < oldest->used)) oldest = &fork;
    if (oldest) empty_fork(s, *oldest);
    return oldest != nullptr;
}

static void offer(void* context, const Request&, const Sequence& sequence, std::span<const float> logits) {
    Store& s = *static_cast<Store*>(context);
    const auto is_same = [&](const Fork& fork) {
        return fork.sequence.tokens == sequence.tokens && fork.logits.size() >= logits.size();
    };
    const auto same = std::ranges::find_if(s.forks, is_same);
    Fork& fork = same == s.forks.end() ? add_fork(s, sequence, logits) : *same;
    fork.used = ++s.clock;
    mark_unsaved(s, fork);
}

// ---- Restoring

// Reads into the scheduler's own sequence, for which a whole context of pages is planned.
static bool start_load(Store& s, const IndexedRecord& entry, Ids prompt, Sequence& sequence) {
    const int64_t length = usable(s, entry, prompt), committed = std::min(entry.record.committed, length);
    const bool has_logits = length == entry.record.length && entry.record.logits != Digest{};
    SnapshotFiles files = files_of(entry);
    if (length < entry.record.length) files.logits = {};
    disk_note_use(s.disk, entry);
    sequence_rewind(sequence, 0);
    for (bool can_release = true;
         can_release && std::ssize(s.engine.pages.free_pages) < ceil_div(length, kPageRows);)
        can_release = release(&s);
    Span span;
    const Status extended = sequence_extend(sequence, prompt.first(length), false, &span);
    if (!extended.ok()) return false;
    sequence.committed = committed;
    s.loaded_logits.resize(has_logits ? s.engine.model->network.vocab : 0);
    s.loading = &sequence;
    disk_start_load(s.disk, sequence, s.loaded_logits, std::move(files));
    return true;
}

// What was read becomes a fork. A record that fails has left the index, unless the GPU was at fault.
static void end_load(Store& s, Sequence& sequence) {
    s.loading = nullptr;
    if (s.disk.load.status.ok()) add_fork(s, sequence, s.loaded_logits).files = std::move(s.disk.load.files);
    sequence_rewind(sequence, 0);
}

static void stop_restoring(void* context, Sequence& sequence) {
    Store& s = *static_cast<Store*>(context);
    if (s.loading != &sequence) return;
    disk_stop_load(s.disk);
    end_load(s, sequence);
}

// Loads the best record if it beats what is in memory, and the next best if that fails. False at the
// deadline, or while another sequence is being loaded.
static bool load_best(Store& s, Ids prompt, Sequence& sequence, double deadline) {
    while (true) {
        if (s.loading == &sequence) {
            while (s.disk.load.sequence && now_seconds() < deadline) advance(s, deadline - now_seconds());
            if (s.disk.load.sequence) return false;
            end_load(s, sequence);
            if (!page_pool_check(s.engine.pages).ok()) return true;
        }
        const IndexedRecord* best = best_record(s, prompt);
        const int64_t in_memory =
            std::max(std::ssize(sequence.tokens), usable(s, best_fork(s, prompt), prompt));
        if (!best || usable(s, *best, prompt) <= in_memory) {
            if (best) disk_note_use(s.disk, *best);
            return true;
        }
        if (s.loading) return false;
        const bool has_started = start_load(s, *best, prompt, sequence);
        if (!has_started) return true;
    }
}

static bool restore(void* context, const Request& request, Sequence& sequence, std::vector<float>* logits,
                    double seconds) {
    Store& s = *static_cast<Store*>(context);
    const bool is_loaded = load_best(s, request.prompt, sequence, now_seconds() + seconds);
    if (!is_loaded) return false;
    Fork& fork = best_fork(s, request.prompt);
    const int64_t length = usable(s, fork, request.prompt);
    if (length == 0 || length < std::ssize(sequence.tokens)) return true;
    fork.used = ++s.clock;
    mark_unsaved(s, fork);  // which writes again whatever the disk has lost of it
    if (length == std::ssize(sequence.tokens)) return true;
    sequence_copy(sequence, fork.sequence);
    sequence_rewind(sequence, length);
    if (length == std::ssize(request.prompt)) *logits = fork.logits;
    return true;
}

// Drops the snapshots that the request may have resumed from, and those that were built on them.
static void forget(void* context, const Request& request, int64_t cached_tokens) {
    Store& s = *static_cast<Store*>(context);
    const int64_t suspect_tokens =
        std::max<int64_t>(1, cached_tokens / kMatchBlockTokens * kMatchBlockTokens);
    for (Fork& fork : s.forks)
        if (usable(s, fork, request.prompt) >= suspect_tokens) empty_fork(s, fork);
    index_match(s.disk.index, request.prompt);
    std::vector<Digest> suspects;
    for (const IndexedRecord& entry : s.disk.index.records)
        if (usable(s, entry, request.prompt) >= suspect_tokens) suspects.push_back(entry.name);
    for (const Digest& name : suspects) drop_record(s.disk.folder, name);
    index_remove(s.disk.index, suspects);
}

// ---- Opening

static Status open_disk(Store& s, const PrefixSettings& settings) {
    const StateLayout& layout = layout_of(s);
    const std::string identity =
        settings.identity + strf("\nstate %d %ld %ld %ld", int(layout.cache_format), layout.speculative_rows,
                                 layout.page_bytes, layout.fixed_bytes);
    const int64_t logit_bytes = s.engine.model->network.vocab * int64_t(sizeof(float));
    return disk_open(settings.folder, settings.max_disk_bytes, identity,
                     std::max({layout.page_bytes, layout.fixed_bytes, logit_bytes}), &s.disk);
}

Status prefixes_open(Engine& engine, const PrefixSettings& settings, Prefixes* prefixes) {
    assert(engine.plan.settings.snapshots > kReservedSnapshots);
    prefixes->state = {new Store{engine}, [](Store* store) { delete store; }};
    Store& s = *prefixes->state;
    s.forks.resize(engine.plan.settings.snapshots - kReservedSnapshots);
    for (Fork& fork : s.forks) TRY(sequence_open(engine.pages, &fork.sequence));
    if (settings.folder.empty()) return {};
    const Status status = open_disk(s, settings);
    if (!status.ok()) {
        notice(engine.monitor, "prompts will not be kept on disk: " + status.message);
        s.disk.folder = {};
    }
    return {};
}

PrefixStore prefixes_store(Prefixes& prefixes) {
    return {prefixes.state.get(), restore, stop_restoring, offer, release, forget};
}

// Paged state can go back to any position. Other state needs a snapshot there, which ends a step and so costs
// another pass over the weights.
std::vector<int64_t> choose_snapshots(const Engine& engine, int64_t prompt_tokens,
                                      std::initializer_list<int64_t> shared) {
    std::vector<int64_t> lengths;
    for (const int64_t length : shared)
        if (!rewinds_anywhere(engine.pages.layout) && length >= kShortSpanRows && length < prompt_tokens)
            lengths.push_back(length);
    lengths.push_back(prompt_tokens);
    return lengths;
}

}  // namespace spillway
