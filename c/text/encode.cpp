// Text to ids: added tokens, then the normalizer, the patterns and the merges.
#include <algorithm>

#include "base/file.h"
#include "base/unicode.h"
#include "text/recent_characters.h"
#include "text/tokenizer_tables.h"

namespace spillway {

static_assert(3 * kMaxReadBytes < INT32_MAX);  // offsets are 32-bit, and NFC can triple a text

// With max_ids, a longer text is first counted in chunks of this size, so that one far over the limit is
// never encoded whole.
constexpr size_t kChunkBytes = 1 << 18;
// Cutting a text in two can add a few tokens, so the count allows for this many at each cut.
constexpr int64_t kTokensLostAtCut = 16;
// Matching a word takes 32 bytes for each of its characters.
constexpr unsigned kLongestWordUnderLimit = 1 << 20;

namespace {

struct Encoder {
    const TokenizerTables& tables;
    const EncodeOptions& options;
    std::vector<int32_t>& ids;
    Splitter splitter;
};

}  // namespace

static Status encode_ordinary(Encoder& e, std::string_view text) {
    const std::string replaced = without_recent_characters(text);
    const std::string_view matched = replaced.empty() ? text : replaced;
    std::vector<std::string_view> pieces =
        e.tables.cuts_long_runs ? cut_long_runs(matched) : std::vector{matched};
    for (const Pattern& pattern : e.tables.patterns) {
        std::vector<std::string_view> finer;
        for (const std::string_view piece : pieces) TRY(pattern_split(e.splitter, pattern, piece, &finer));
        pieces = std::move(finer);
    }
    for (std::string_view& piece : pieces) piece = text.substr(piece.data() - matched.data(), piece.size());
    return bpe_encode(e.tables.vocabulary, pieces, &e.ids);
}

// Encodes the added tokens in `text`, and has `between` encode the rest.
static Status encode_added(Encoder& e, const AddedTokens& tokens, std::string_view text,
                           std::span<const uint8_t> text_only,
                           Status (*between)(Encoder&, std::string_view)) {
    for (size_t at = 0; at < text.size();) {
        const AddedMatch match = find_added_token(tokens, text, at, e.options.controls, text_only);
        if (match.begin > at) TRY(between(e, text.substr(at, match.begin - at)));
        if (match.id != kNoToken) e.ids.push_back(match.id);
        at = match.end;
    }
    return {};
}

static std::string without_unknown_bytes(const Vocabulary& vocabulary, std::string_view text) {
    const auto is_known = [&](char byte) { return vocabulary.byte_ids[uint8_t(byte)] != kNoToken; };
    if (std::ranges::all_of(text, is_known)) return {};
    std::string replaced;
    while (!text.empty()) {
        const std::string_view character = text.substr(0, first_character(text).bytes);
        replaced += std::ranges::all_of(character, is_known) ? character : "\uFFFD";
        text.remove_prefix(character.size());
    }
    return replaced;
}

static Status encode_normalized(Encoder& e, std::string_view text) {
    const std::string normalized = e.tables.nfc ? to_nfc_of_unicode_9(text) : "";
    if (e.tables.nfc) text = normalized;
    const std::string replaced =
        e.options.replace_unknown ? without_unknown_bytes(e.tables.vocabulary, text) : "";
    return encode_added(e, e.tables.normalized_words, replaced.empty() ? text : replaced, {},
                        encode_ordinary);
}

static Status encode_part(Encoder& e, std::string_view text, size_t begin, size_t end) {
    const std::span<const uint8_t> mask = e.options.text_only;
    return encode_added(e, e.tables.added, text.substr(begin, end - begin),
                        mask.empty() ? mask : mask.subspan(begin, end - begin), encode_normalized);
}

// If the text is sure to exceed max_ids, leaves more than that many ids in e.ids. Otherwise adds none.
static Status count_in_chunks(Encoder& e, std::string_view text) {
    const size_t before = e.ids.size();
    int64_t doubtful = 0;
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
        end = std::min(begin + kChunkBytes, text.size());
        while (end < text.size() && (text[end] & 0xC0) == 0x80) end--;
        TRY(encode_part(e, text, begin, end));
        doubtful += kTokensLostAtCut;
        if (std::ssize(e.ids) - doubtful > e.options.max_ids) return {};
    }
    e.ids.resize(before);
    return {};
}

static Status encode_framed(Encoder& e, std::string_view text) {
    if (e.options.max_ids < std::ssize(text) && text.size() > kChunkBytes) TRY(count_in_chunks(e, text));
    if (std::ssize(e.ids) > e.options.max_ids) return {};
    const int64_t start = std::ssize(e.ids);
    TRY(encode_part(e, text, 0, text.size()));
    if (!e.options.frame) return {};
    const std::vector<int32_t>& first = e.tables.first_ids;
    if (std::ranges::mismatch(first, std::span(e.ids).subspan(start)).in1 != first.end())
        e.ids.insert(e.ids.begin() + start, first.begin(), first.end());
    e.ids.insert(e.ids.end(), e.tables.last_ids.begin(), e.tables.last_ids.end());
    return {};
}

Status encode(const Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>* ids,
              const EncodeOptions& options) {
    if (!tokenizer.tables) return fail("no tokenizer is loaded");
    if (std::ssize(text) > kMaxReadBytes)
        return fail("the text is over the limit of %s", human_bytes(kMaxReadBytes).c_str());
    if (const size_t valid = valid_utf8_bytes(text); valid < text.size())
        return fail("the text is not UTF-8: byte 0x%02X at offset %zu", uint8_t(text[valid]), valid);

    const unsigned longest = options.max_ids == INT64_MAX ? kLongestWord : kLongestWordUnderLimit;
    Encoder encoder = {*tokenizer.tables, options, *ids, make_splitter(longest)};
    const size_t before = ids->size();
    Status status = encode_framed(encoder, text);
    if (!status.ok()) ids->resize(before);
    return status;
}

}  // namespace spillway
