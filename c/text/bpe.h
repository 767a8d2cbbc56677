// A byte-pair vocabulary, and the merging of pieces of text into its tokens.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "text/tokenizer.h"

namespace spillway {

constexpr int64_t kMaxTokens = 1 << 21;  // bounds what a file can make us allocate

struct KnownToken {
    std::string bytes;  // empty for an unused id
    bool control = false;
    // Merging its bytes has been seen to give the token itself, so that need not be done again. Threads
    // reach it through std::atomic_ref.
    mutable bool merges_whole = false;
};

struct Merge {
    int32_t rank;  // the lowest goes first
    int32_t id;
};

// Control tokens have an index of their own, which merging never reads: that is why text cannot forge one.
struct Vocabulary {
    // By id. Growing a deque moves nothing, so the indexes below can borrow its bytes.
    std::deque<KnownToken> tokens;
    std::unordered_map<std::string_view, int32_t> text_ids, control_ids;
    std::array<int32_t, 256> byte_ids;  // kNoToken where the byte has none

    // Hugging Face lists the pairs that join. In tiktoken any pair whose bytes make a token joins, and
    // that token's id is the rank.
    bool listed_merges = false;
    std::unordered_map<uint64_t, Merge> merges;  // by pair_key
    bool whole_pieces = false;                   // a piece that is a token is taken without merging

    Vocabulary() { byte_ids.fill(kNoToken); }
    Vocabulary(const Vocabulary&) = delete;
};

inline uint64_t pair_key(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint32_t(right); }

// `source` names the file in a message.
Status add_token(Vocabulary* vocabulary, int64_t id, KnownToken token, const std::string& source);
// kNoToken if there is none.
int32_t find_text_token(const Vocabulary& vocabulary, std::string_view bytes);

// Appends each piece's ids, in time linear in its bytes. Fails on a byte that has no token.
Status bpe_encode(const Vocabulary& vocabulary, std::span<const std::string_view> pieces,
                  std::vector<int32_t>* ids);

}  // namespace spillway
