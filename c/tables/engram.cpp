#include "tables/engram.h"

#include <array>
#include <bit>
#include <unordered_map>

#include "base/unicode.h"
#include "text/encoding.h"
#include "text/tokenizer.h"

namespace spillway {

// ---- Classes

static std::string with_single_blanks(std::string_view text) {
    std::string single;
    for (const char c : text) {
        const bool is_blank = c == ' ' || c == '\t' || c == '\r' || c == '\n';
        if (!is_blank || !single.ends_with(' ')) single += is_blank ? ' ' : c;
    }
    return single;
}

// Python also counts four separators among the control codes, and Unicode does not.
static bool is_white_space(Character c) { return is_space(c.code) && (c.code < 0x1c || c.code > 0x1f); }

static std::string class_key(std::string_view bytes) {
    const bool is_text = valid_utf8_bytes(bytes) == bytes.size() && bytes.find("\uFFFD") == bytes.npos;
    if (!is_text) return to_byte_level(bytes);
    std::string folded = with_single_blanks(fold_case_and_marks(bytes));
    if (folded == " ") return folded;
    std::string_view key = folded;
    while (!key.empty() && is_white_space(first_character(key)))
        key.remove_prefix(first_character(key).bytes);
    while (!key.empty() && is_white_space(last_character(key))) key.remove_suffix(last_character(key).bytes);
    return std::string(key.empty() ? bytes : key);
}

Status token_classes(const std::string& folder, std::vector<int32_t>* classes, int64_t* count) {
    Tokenizer tokenizer;
    TRY(tokenizer_load(folder, &tokenizer));
    std::unordered_map<std::string, int32_t> class_of_key(token_count(tokenizer));
    classes->clear();
    for (int32_t id = 0; id < token_count(tokenizer); id++) {
        const auto next = int32_t(class_of_key.size());
        classes->push_back(
            class_of_key.try_emplace(class_key(token_bytes(tokenizer, id)), next).first->second);
    }
    *count = std::ssize(class_of_key);
    return {};
}

// ---- Multipliers

using Wide = unsigned __int128;

struct SeedHash {
    uint32_t state, factor;
};

static uint32_t fold(uint32_t word) { return word ^ word >> 16; }

static uint32_t hash_word(SeedHash& hash, uint32_t word) {
    word ^= hash.state;
    hash.state *= hash.factor;
    return fold(word * hash.state);
}

// NumPy's SeedSequence: a state and a stream for PCG64.
static std::array<Wide, 2> expand_seed(uint32_t seed) {
    std::array<uint32_t, 4> pool = {seed};
    SeedHash mixing = {0x43b0d7e5, 0x931e8875}, drawing = {0x8b51f9dd, 0x58f38ded};
    for (uint32_t& word : pool) word = hash_word(mixing, word);
    for (const uint32_t& from : pool)
        for (uint32_t& to : pool)
            if (&to != &from) to = fold(0xca01f9dd * to - 0x4973f715 * hash_word(mixing, from));
    std::array<Wide, 2> wide = {};
    for (Wide& value : wide)
        for (int i = 0; i < 4; i++) value |= Wide(hash_word(drawing, pool[i])) << (32 * i + 64) % 128;
    return wide;
}

struct Pcg64 {
    Wide state, increment;
};

static uint64_t draw(Pcg64& g) {
    constexpr Wide kFactor = Wide(0x2360ed051fc65da4) << 64 | 0x4385df649fccf645;
    g.state = g.state * kFactor + g.increment;
    return std::rotr(uint64_t(g.state >> 64) ^ uint64_t(g.state), int(g.state >> 122));
}

// Lemire's method.
static uint64_t draw_below(Pcg64& g, uint64_t bound) {
    while (true) {
        const Wide product = Wide(draw(g)) * bound;
        if (uint64_t(product) >= -bound % bound) return uint64_t(product >> 64);
    }
}

void engram_multipliers(int64_t layer, int64_t class_count, std::span<uint64_t> multipliers) {
    const auto [start, stream] = expand_seed(uint32_t(10007 * layer));
    Pcg64 generator = {start + 2 * stream + 1, 2 * stream + 1};
    draw(generator);
    for (uint64_t& multiplier : multipliers)
        multiplier = 2 * draw_below(generator, INT64_MAX / class_count / 2) + 1;
}

}  // namespace spillway
