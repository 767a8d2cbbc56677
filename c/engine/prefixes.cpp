#include "engine/prefixes.h"

#include <cstring>
#include <deque>
#include <future>

#include "base/random.h"
#include "engine/prefix_files.h"

namespace spillway {

constexpr int64_t kMinSavedTokens = 64;  // fewer are quicker to compute than their state is to write
constexpr int64_t kHashStride = 16;
constexpr size_t kMaxRecords = 4096;
constexpr int64_t kMinBatchBytes = 4 << 20;

using Ids = std::span<const int32_t>;

namespace {

struct Fork {
    Sequence sequence;          // empty while unused
    std::vector<float> logits;  // those that follow it, if known
    int64_t used = 0;           // when
    bool is_unsaved = false;
    std::vector<std::string> page_names;  // once they are on disk
};

// Enough of a record on disk to tell what a prompt shares with it.
struct Summary {
    std::string name;
    int64_t length = 0;
    bool has_logits = false;
    std::vector<uint64_t> hashes = {};  // of every kHashStride-th prefix, and last of the whole
};

// A fork on its way to the disk, a batch of blocks at a time. Until `done` is ready, the writer owns the
// rest.
struct Save {
    Fork* fork = nullptr;
    int64_t next_block = 0;
    std::string bytes;
    std::vector<std::pair<int64_t, std::string*>>
        blocks;  // the end of each in `bytes`, and where its name goes
    Record record;
    std::string record_name;
    std::future<Status> done;
};

}  // namespace

struct PrefixState {
    Engine& engine;
    std::deque<Fork> forks = {};
    int64_t clock = 0;
    PrefixFolder folder = {};            // without a path if the disk is not used
    std::deque<Summary> summaries = {};  // the oldest first
    bool has_complained = false;
    Save save = {};  // last, as its destructor waits for the writer
};

using Store = PrefixState;

static const StateLayout& layout_of(const Store& s) { return s.engine.pages.layout; }

// ---- What is on disk

// Element n is the hash of the first n tokens.
static std::vector<uint64_t> prefix_hashes(Ids tokens) {
    std::vector<uint64_t> hashes = {0};
    for (const int32_t id : tokens) hashes.push_back(random_bits(hashes.back(), uint64_t(id)));
    return hashes;
}

static Summary summary_of(const std::string& name, Ids tokens, bool has_logits) {
    const std::vector<uint64_t> hashes = prefix_hashes(tokens);
    Summary summary = {name, std::ssize(tokens), has_logits};
    for (int64_t n = kHashStride; n < summary.length; n += kHashStride) summary.hashes.push_back(hashes[n]);
    summary.hashes.push_back(hashes.back());
    return summary;
}

static void add_summary(Store& s, const std::string& name, const Record& record) {
    std::erase_if(s.summaries, [&](const Summary& summary) { return summary.name == name; });
    s.summaries.push_back(summary_of(name, record.tokens, !record.logits.empty()));
    if (s.summaries.size() <= kMaxRecords) return;
    drop_file(s.folder, s.summaries.front().name);
    s.summaries.pop_front();
}

// How much of a prompt a snapshot saves that shares `shared` tokens with it. Without the logits, the last
// token must run.
static int64_t usable(const Store& s, int64_t shared, int64_t length, bool has_logits,
                      int64_t prompt_tokens) {
    if (shared == length && shared == prompt_tokens && has_logits) return shared;
    shared = std::min(shared, prompt_tokens - 1);
    return shared == length || rewinds_anywhere(layout_of(s)) ? shared : 0;
}

static int64_t usable(const Store& s, Ids tokens, bool has_logits, Ids prompt) {
    const int64_t shared = std::ranges::mismatch(tokens, prompt).in1 - tokens.begin();
    return usable(s, shared, std::ssize(tokens), has_logits, std::ssize(prompt));
}

static int64_t usable(const Store& s, const Summary& summary, std::span<const uint64_t> prompt_hashes) {
    int64_t shared = 0;
    for (const uint64_t hash : summary.hashes) {
        const int64_t next = std::min(shared + kHashStride, summary.length);
        if (next >= std::ssize(prompt_hashes) || prompt_hashes[next] != hash) break;
        shared = next;
    }
    return usable(s, shared, summary.length, summary.has_logits, std::ssize(prompt_hashes) - 1);
}

// ---- Saving

// A page that another fork shares cannot have changed since it was written for that one.
static std::string known_page(const Store& s, const Fork& fork, size_t page) {
    for (const Fork& other : s.forks)
        if (page < other.page_names.size() && other.sequence.pages[page] == fork.sequence.pages[page] &&
            touch_file(s.folder, other.page_names[page]))
            return other.page_names[page];
    return {};
}

static uint8_t* add_block(Save& b, int64_t bytes, std::string* name) {
    b.bytes.resize(b.bytes.size() + bytes);
    b.blocks.emplace_back(b.bytes.size(), name);
    return reinterpret_cast<uint8_t*>(b.bytes.data() + b.bytes.size() - bytes);
}

// The pages, then the logits with the fixed block.
static Status fill_batch(Store& s) {
    Save& b = s.save;
    const Fork& fork = *b.fork;
    const StateLayout& layout = layout_of(s);
    b.bytes.clear();
    b.blocks.clear();
    for (; b.next_block < std::ssize(b.record.pages); b.next_block++) {
        std::string& name = b.record.pages[b.next_block];
        name = known_page(s, fork, b.next_block);
        if (!name.empty()) continue;
        if (std::ssize(b.bytes) >= kMinBatchBytes) return {};
        TRY(copy_page(s.engine.pages, add_block(b, layout.page_bytes, &name),
                      fork.sequence.pages[b.next_block]));
    }
    b.next_block++;
    if (const size_t bytes = fork.logits.size() * sizeof(float); bytes > 0)
        memcpy(add_block(b, int64_t(bytes), &b.record.logits), fork.logits.data(), bytes);
    if (layout.fixed_bytes == 0) return {};
    return copy_fixed_block(s.engine.pages, add_block(b, layout.fixed_bytes, &b.record.fixed),
                            fork.sequence.fixed);
}

static bool is_last(const Save& b) { return b.next_block > std::ssize(b.record.pages); }

// On the writer's thread. The record goes last, so that it never names a block that is yet to come.
static Status write_batch(PrefixFolder& folder, Save& b) {
    int64_t start = 0;
    for (const auto& [end, name] : b.blocks) {
        TRY(write_block(folder, std::string_view(b.bytes).substr(start, end - start), name));
        start = end;
    }
    return is_last(b) ? write_record(folder, b.record, &b.record_name) : Status{};
}

static void end_save(Store& s, const Status& status) {
    Save& b = s.save;
    if (status.ok()) {
        add_summary(s, b.record_name, b.record);
        b.fork->page_names = b.record.pages;
    } else if (page_pool_check(s.engine.pages).ok() && !s.has_complained) {
        s.has_complained = true;
        notice(s.engine.monitor, "a prompt's state was not saved: " + status.message);
    }
    std::exchange(b.fork, nullptr)->is_unsaved = false;
}

// Ends the write in progress, waiting if need be, and starts the next. False if nothing is left.
static bool advance(Store& s) {
    Save& b = s.save;
    if (b.done.valid()) {
        const Status written = b.done.get();
        if (!written.ok() || is_last(b)) end_save(s, written);
    }
    if (!b.fork) {
        for (Fork& fork : s.forks)
            if (fork.is_unsaved && (!b.fork || fork.used < b.fork->used)) b.fork = &fork;
        if (!b.fork) return false;
        const Sequence& sequence = b.fork->sequence;
        b.record = {sequence.tokens, sequence.committed, std::vector<std::string>(sequence.pages.size())};
        b.next_block = 0;
    }
    const Status status = fill_batch(s);
    if (status.ok())
        b.done = std::async(std::launch::async, write_batch, std::ref(s.folder), std::ref(b));
    else
        end_save(s, status);
    return true;
}

bool prefixes_save_some(Prefixes& prefixes) {
    const std::future<Status>& done = prefixes.state->save.done;
    const bool is_writing =
        done.valid() && done.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
    return is_writing || advance(*prefixes.state);
}

void prefixes_wait(Prefixes& prefixes) {
    if (const std::future<Status>& done = prefixes.state->save.done; done.valid())
        done.wait_for(std::chrono::milliseconds(2));
}

void prefixes_save_all(Prefixes& prefixes) {
    while (advance(*prefixes.state)) {
    }
}

// ---- Forks

// Only if the disk has fallen behind by every fork does the engine wait for it.
static void empty_fork(Store& s, Fork& fork) {
    while (fork.is_unsaved) advance(s);
    sequence_rewind(fork.sequence, 0);
    fork.logits.clear();
    fork.page_names.clear();
    fork.used = 0;
}

static Fork& take_fork(Store& s) {
    Fork& oldest = *std::ranges::min_element(s.forks, {}, &Fork::used);
    empty_fork(s, oldest);
    return oldest;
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
    for (Fork& fork : s.forks) {
        if (fork.sequence.tokens != sequence.tokens || fork.logits.size() < logits.size()) continue;
        fork.used = ++s.clock;
        return;
    }
    Fork& fork = take_fork(s);
    sequence_copy(fork.sequence, sequence);
    fork.logits.assign(logits.begin(), logits.end());
    fork.used = ++s.clock;
    const int64_t bytes = std::ssize(sequence.pages) * layout_of(s).page_bytes + layout_of(s).fixed_bytes;
    fork.is_unsaved = !s.folder.path.empty() && std::ssize(sequence.tokens) >= kMinSavedTokens &&
                      bytes < s.folder.max_bytes / 10 * 9;
}

// ---- Restoring

// The first `length` tokens of a record.
static Status read_fork(Store& s, const Record& record, int64_t length, Fork& fork) {
    const PagePool& pool = s.engine.pages;
    Span span;
    TRY(sequence_extend(fork.sequence, Ids(record.tokens).first(length), false, &span));
    fork.sequence.committed = std::min(record.committed, length);
    if (s.save.done.valid()) s.save.done.wait();  // for its buffer
    std::string& data = s.save.bytes;
    const auto bytes = [&] { return reinterpret_cast<const uint8_t*>(data.data()); };
    for (uint8_t* page : fork.sequence.pages) {
        if (is_cancelled(s.engine.monitor)) return cancelled();
        fork.page_names.push_back(record.pages[fork.page_names.size()]);
        TRY(read_block(s.folder, fork.page_names.back(), pool.layout.page_bytes, &data));
        TRY(copy_page(pool, page, bytes()));
    }
    if (pool.layout.fixed_bytes > 0) {
        TRY(read_block(s.folder, record.fixed, pool.layout.fixed_bytes, &data));
        TRY(copy_fixed_block(pool, fork.sequence.fixed, bytes()));
    }
    if (record.logits.empty() || length < std::ssize(record.tokens)) return {};
    fork.logits.resize(s.engine.model->network.vocab);
    TRY(read_block(s.folder, record.logits, std::ssize(fork.logits) * int64_t(sizeof(float)), &data));
    memcpy(fork.logits.data(), bytes(), data.size());
    return {};
}

// Makes a fork of what a record shares with the prompt. `sequence` gives up its pages if they are needed.
static Status load(Store& s, const std::string& name, Ids prompt, Sequence& sequence) {
    Record record;
    TRY(read_record(s.folder, name, &record));
    const int64_t length = usable(s, record.tokens, !record.logits.empty(), prompt);
    if (length == 0) return fail("%s is not what it was", name.c_str());
    Fork& fork = take_fork(s);
    const auto has_room = [&] {
        return std::ssize(s.engine.pages.free_pages) >= ceil_div(length, kPageRows);
    };
    if (!has_room()) sequence_rewind(sequence, 0);
    while (!has_room())
        if (!release(&s)) return cancelled();
    Status status = read_fork(s, record, length, fork);
    if (!status.ok()) {
        empty_fork(s, fork);
        return status;
    }
    fork.used = ++s.clock;
    touch_file(s.folder, name);
    add_summary(s, name, record);
    return {};
}

static int64_t usable(const Store& s, const Fork& fork, Ids prompt) {
    return usable(s, fork.sequence.tokens, !fork.logits.empty(), prompt);
}

static Fork& best_fork(Store& s, Ids prompt) {
    return *std::ranges::max_element(s.forks, {}, [&](const Fork& fork) { return usable(s, fork, prompt); });
}

// Loads the best record, if it beats what is in memory. One that fails is dropped, unless the GPU was at
// fault, and the next best is tried.
static void load_best(Store& s, Ids prompt, Sequence& sequence) {
    const std::vector<uint64_t> hashes = prefix_hashes(prompt);
    const auto merit = [&](const Summary& summary) { return usable(s, summary, hashes); };
    while (!s.summaries.empty()) {
        const Summary& best = *std::ranges::max_element(s.summaries, {}, merit);
        if (merit(best) <= std::max(std::ssize(sequence.tokens), usable(s, best_fork(s, prompt), prompt)))
            return;
        const std::string name = best.name;
        const Status status = load(s, name, prompt, sequence);
        if (status.outcome != Outcome::failed || !page_pool_check(s.engine.pages).ok()) return;
        drop_file(s.folder, name);
        std::erase_if(s.summaries, [&](const Summary& summary) { return summary.name == name; });
    }
}

static void restore(void* context, const Request& request, Sequence& sequence, std::vector<float>* logits) {
    Store& s = *static_cast<Store*>(context);
    load_best(s, request.prompt, sequence);
    Fork& fork = best_fork(s, request.prompt);
    const int64_t length = usable(s, fork, request.prompt);
    if (length <= std::ssize(sequence.tokens)) return;
    fork.used = ++s.clock;
    sequence_copy(sequence, fork.sequence);
    sequence_rewind(sequence, length);
    if (length == std::ssize(request.prompt)) *logits = fork.logits;
}

// Drops the snapshots that the request may have resumed from, and those that it added. A summary can
// understate what it shares by up to a stride.
static void forget(void* context, const Request& request) {
    Store& s = *static_cast<Store*>(context);
    const int64_t harmless_tokens = std::max<int64_t>(0, request.statistics.cached_tokens - kHashStride);
    for (Fork& fork : s.forks)
        if (usable(s, fork, request.prompt) > harmless_tokens) empty_fork(s, fork);
    const std::vector<uint64_t> hashes = prefix_hashes(request.prompt);
    const auto is_suspect = [&](const Summary& summary) {
        return usable(s, summary, hashes) > harmless_tokens;
    };
    for (const Summary& summary : s.summaries)
        if (is_suspect(summary)) drop_file(s.folder, summary.name);
    std::erase_if(s.summaries, is_suspect);
}

// ---- Opening

static Status open_folder(Store& s, const PrefixSettings& settings) {
    const StateLayout& layout = layout_of(s);
    const std::string identity =
        settings.identity + strf("\nstate %d %ld %ld %ld", int(layout.cache_format), layout.speculative_rows,
                                 layout.page_bytes, layout.fixed_bytes);
    std::vector<std::string> names;
    TRY(prefix_folder_open(settings.folder, settings.max_disk_bytes, identity, &s.folder, &names));
    for (const std::string& name : names)
        if (Record record; read_record(s.folder, name, &record).ok()) add_summary(s, name, record);
    const int64_t logit_bytes = s.engine.model->network.vocab * int64_t(sizeof(float));
    s.save.bytes.reserve(kMinBatchBytes + layout.page_bytes + logit_bytes + layout.fixed_bytes);
    return {};
}

Status prefixes_open(Engine& engine, const PrefixSettings& settings, Prefixes* prefixes) {
    assert(engine.plan.settings.snapshots > kReservedSnapshots);
    prefixes->state = {new Store{engine}, [](Store* store) { delete store; }};
    Store& s = *prefixes->state;
    s.forks.resize(engine.plan.settings.snapshots - kReservedSnapshots);
    for (Fork& fork : s.forks) TRY(sequence_open(engine.pages, &fork.sequence));
    if (settings.folder.empty()) return {};
    const Status status = open_folder(s, settings);
    if (!status.ok()) {
        notice(engine.monitor, "prompts will not be kept on disk: " + status.message);
        s.folder = {};
    }
    return {};
}

PrefixStore prefixes_store(Prefixes& prefixes) {
    return {prefixes.state.get(), restore, offer, release, forget};
}

// Paged state can go back to any position. Other state needs a snapshot, which costs a pass over the
// weights.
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
