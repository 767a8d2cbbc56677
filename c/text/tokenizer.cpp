#include "text/tokenizer.h"

#include "base/file.h"
#include "store/gguf_files.h"
#include "text/tokenizer_tables.h"

namespace spillway {

void FreeTokenizerTables::operator()(TokenizerTables* tables) const { delete tables; }

bool has_tokenizer(const std::string& folder) {
    if (is_gguf(folder)) return gguf_has_tokenizer(folder);
    return path_exists(folder + "/tiktoken.model") || path_exists(folder + "/tokenizer.json");
}

Status tokenizer_load(const std::string& folder, Tokenizer* tokenizer) {
    if (!is_gguf(folder) && !has_tokenizer(folder))
        return fail("%s has neither tokenizer.json nor tiktoken.model", folder.c_str());
    Tokenizer loaded;
    loaded.tables.reset(new TokenizerTables);
    if (is_gguf(folder))
        TRY(load_tokenizer_gguf(folder, loaded.tables.get()));
    else if (path_exists(folder + "/tiktoken.model"))
        TRY(load_tiktoken(folder, loaded.tables.get()));
    else
        TRY(load_tokenizer_json(folder, loaded.tables.get()));
    *tokenizer = std::move(loaded);
    return {};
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
    auto found = index.find(with_tag_suffix(token_text, tokenizer.tables->tag_suffix));
    if (found == index.end()) found = index.find(token_text);
    return found == index.end() ? kNoToken : found->second;
}

std::string_view control_text(const Tokenizer& tokenizer, std::string_view token_text) {
    const int32_t id = find_control(tokenizer, token_text);
    return id == kNoToken ? token_text : token_bytes(tokenizer, id);
}

}  // namespace spillway
