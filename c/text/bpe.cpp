#include "text/bpe.h"

#include <atomic>
#include <functional>
#include <queue>

namespace spillway {

Status add_token(Vocabulary* vocabulary, int64_t id, KnownToken token, const std::string& source) {
    if (id < 0 || id >= kMaxTokens)
        return fail("%s has token id %ld; ids must be from 0 to %ld", source.c_str(), id, kMaxTokens - 1);
    if (token.bytes.empty()) return fail("%s: token %ld is empty", source.c_str(), id);
    if (size_t(id) >= vocabulary->tokens.size()) vocabulary->tokens.resize(id + 1);
    KnownToken& slot = vocabulary->tokens[id];
    if (!slot.bytes.empty()) return fail("%s gives id %ld to two tokens", source.c_str(), id);

    slot = std::move(token);
    auto& index = slot.control ? vocabulary->control_ids : vocabulary->text_ids;
    if (const auto [entry, added] = index.emplace(slot.bytes, id); !added)
        return fail("%s: tokens %d and %ld are the same", source.c_str(), entry->second, id);
    if (!slot.control && slot.bytes.size() == 1) vocabulary->byte_ids[uint8_t(slot.bytes[0])] = int32_t(id);
    return {};
}

int32_t find_text_token(const Vocabulary& vocabulary, std::string_view bytes) {
    const auto found = vocabulary.text_ids.find(bytes);
    return found == vocabulary.text_ids.end() ? kNoToken : found->second;
}

namespace {

constexpr Merge kNoMerge = {.rank = -1, .id = kNoToken};

struct Symbol {  // a token so far, stored at the offset of its first byte
    int32_t id;
    int32_t previous, next;
    Merge merge;  // with the next symbol
};

using Candidate = uint64_t;  // pair_key(rank, offset): the leftmost wins a tie

struct Merger {
    const Vocabulary& vocabulary;
    std::string_view window = {};
    std::vector<Symbol> symbols = {};
    // A candidate that a neighbouring merge has made stale stays queued. It is skipped when its rank no
    // longer matches its symbol's.
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue = {};
};

}  // namespace

static Merge find_merge(const Merger& m, int32_t at) {
    const Symbol& left = m.symbols[at];
    if (size_t(left.next) == m.window.size()) return kNoMerge;
    const Symbol& right = m.symbols[left.next];
    if (m.vocabulary.listed_merges) {
        const auto found = m.vocabulary.merges.find(pair_key(left.id, right.id));
        return found == m.vocabulary.merges.end() ? kNoMerge : found->second;
    }
    const int32_t id = find_text_token(m.vocabulary, m.window.substr(at, right.next - at));
    return id == kNoToken ? kNoMerge : Merge{.rank = id, .id = id};
}

static void propose(Merger& m, int32_t at) {
    const Merge merge = m.symbols[at].merge = find_merge(m, at);
    if (merge.id != kNoToken) m.queue.push(pair_key(merge.rank, at));
}

static Status merge_window(Merger& m, std::string_view window, std::vector<int32_t>* ids) {
    m.window = window;
    const auto end = int32_t(window.size());
    m.symbols.clear();
    for (int32_t at = 0; at < end; at++) {
        const auto byte = uint8_t(window[at]);
        const int32_t id = m.vocabulary.byte_ids[byte];
        if (id == kNoToken)
            return fail("the text holds byte 0x%02X, for which this model has no token; remove it", byte);
        m.symbols.push_back({.id = id, .previous = at - 1, .next = at + 1, .merge = kNoMerge});
    }
    for (int32_t at = 0; at < end; at++) propose(m, at);

    while (!m.queue.empty()) {
        const auto rank = int32_t(m.queue.top() >> 32), at = int32_t(m.queue.top());
        m.queue.pop();
        Symbol& left = m.symbols[at];
        if (left.merge.rank != rank) continue;
        Symbol& right = m.symbols[left.next];
        left.id = left.merge.id;
        left.next = right.next;
        right.merge = kNoMerge;
        if (left.next < end) m.symbols[left.next].previous = at;
        propose(m, at);
        if (left.previous >= 0) propose(m, left.previous);
    }
    for (int32_t at = 0; at < end; at = m.symbols[at].next) ids->push_back(m.symbols[at].id);
    return {};
}

// A list of tokens is the BPE encoding of its text exactly if every adjacent pair is the encoding of that
// pair's text, since the first merge across a boundary would also happen to the pair alone. So a long piece
// can be merged one window at a time, which keeps the queue short. Each window merges the last tokens of the
// previous one again, and is accepted if it reproduces the first of them. Otherwise the overlap doubles.
static Status merge_piece(Merger& m, std::string_view piece, std::vector<int32_t>* ids) {
    constexpr size_t kOverlapsInWindow = 16;
    size_t overlap_bytes = 128, start = 0, end = 0;  // *ids spell the piece up to `start`
    while (start < piece.size()) {
        int32_t taken_back = kNoToken;
        for (const size_t from = start; start > 0 && from - start < overlap_bytes; ids->pop_back())
            start -= m.vocabulary.tokens[taken_back = ids->back()].bytes.size();
        end = std::min(piece.size(), end + kOverlapsInWindow * overlap_bytes);
        const size_t seam = ids->size();
        TRY(merge_window(m, piece.substr(start, end - start), ids));
        if (start == 0 || (*ids)[seam] == taken_back) {
            start = end;
        } else {
            ids->resize(seam);
            overlap_bytes *= 2;
        }
    }
    return {};
}

// Most words are one token.
static Status encode_piece(Merger& m, std::string_view piece, std::vector<int32_t>* ids) {
    const int32_t whole = find_text_token(m.vocabulary, piece);
    if (whole == kNoToken) return merge_piece(m, piece, ids);
    const std::atomic_ref<bool> merges_whole(m.vocabulary.tokens[whole].merges_whole);
    if (m.vocabulary.whole_pieces || merges_whole.load(std::memory_order_relaxed)) {
        ids->push_back(whole);
        return {};
    }
    TRY(merge_piece(m, piece, ids));
    if (ids->back() == whole) merges_whole.store(true, std::memory_order_relaxed);
    return {};
}

Status bpe_encode(const Vocabulary& vocabulary, std::span<const std::string_view> pieces,
                  std::vector<int32_t>* ids) {
    Merger merger = {.vocabulary = vocabulary};
    for (const std::string_view piece : pieces) TRY(encode_piece(merger, piece, ids));
    return {};
}

}  // namespace spillway
