#include "text/tokenizer.h"

#include "base/file.h"
#include "text/tokenizer_tables.h"
#include "text/unicode.h"

namespace spillway {

static_assert(3 * kMaxReadBytes < INT32_MAX);  // offsets are 32-bit, and NFC can triple a text

void FreeTokenizerTables::operator()(TokenizerTables* tables) const { delete tables; }

bool has_tokenizer(const std::string& folder) {
    return path_exists(folder + "/tiktoken.model") || path_exists(folder + "/tokenizer.json");
}

Status tokenizer_load(const std::string& folder, Tokenizer* tokenizer) {
    if (!has_tokenizer(folder))
        return fail("%s has neither tokenizer.json nor tiktoken.model", folder.c_str());
    Tokenizer loaded;
    loaded.tables.reset(new TokenizerTables);
    if (path_exists(folder + "/tiktoken.model"))
        TRY(load_tiktoken(folder, loaded.tables.get()));
    else
        TRY(load_tokenizer_json(folder + "/tokenizer.json", loaded.tables.get()));
    *tokenizer = std::move(loaded);
    return {};
}

Status encode(const Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>* ids) {
    if (!tokenizer.tables) return fail("no tokenizer is loaded");
    const TokenizerTables& tables = *tokenizer.tables;
    if (std::ssize(text) > kMaxReadBytes)
        return fail("the text is over the limit of %s", human_bytes(kMaxReadBytes).c_str());
    if (const size_t valid = valid_utf8_bytes(text); valid < text.size())
        return fail("the text is not UTF-8: byte 0x%02X at offset %zu", uint8_t(text[valid]), valid);

    const std::string normalised = tables.nfc ? to_nfc(text) : "";
    if (tables.nfc) text = normalised;
    std::vector<std::string_view> pieces = tables.cuts_long_runs ? cut_long_runs(text) : std::vector{text};
    for (const Pattern& pattern : tables.patterns) {
        std::vector<std::string_view> finer;
        for (const std::string_view piece : pieces) TRY(pattern_split(pattern, piece, &finer));
        pieces = std::move(finer);
    }
    const size_t before = ids->size();
    Status status = bpe_encode(tables.vocabulary, pieces, ids);
    if (!status.ok()) ids->resize(before);
    return status;
}

int32_t token_count(const Tokenizer& tokenizer) {
    return tokenizer.tables ? int32_t(tokenizer.tables->vocabulary.tokens.size()) : 0;
}

static const KnownToken* find_token(const Tokenizer& tokenizer, int32_t id) {
    return id >= 0 && id < token_count(tokenizer) ? &tokenizer.tables->vocabulary.tokens[id] : nullptr;
}

std::string_view token_bytes(const Tokenizer& tokenizer, int32_t id) {
    const KnownToken* token = find_token(tokenizer, id);
    return token ? token->bytes : std::string_view();
}

bool is_control(const Tokenizer& tokenizer, int32_t id) {
    const KnownToken* token = find_token(tokenizer, id);
    return token && token->control;
}

int32_t find_control(const Tokenizer& tokenizer, std::string_view token_text) {
    if (!tokenizer.tables) return kNoToken;
    const auto& index = tokenizer.tables->vocabulary.control_ids;
    const auto found = index.find(token_text);
    return found == index.end() ? kNoToken : found->second;
}

}  // namespace spillway
