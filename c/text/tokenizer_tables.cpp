#include "text/tokenizer_tables.h"

#include <set>

#include "text/encoding.h"
#include "text/template_files.h"

namespace spillway {

Status add_byte_level_token(Vocabulary* vocabulary, int64_t id, std::string_view token_text,
                            const std::string& source) {
    KnownToken token;
    if (!from_byte_level(token_text, &token.bytes))
        return fail("%s: token %ld is not spelled in the byte-level alphabet", source.c_str(), id);
    return add_token(vocabulary, id, std::move(token), source);
}

Status add_controls(const std::string& folder, const std::string& source, AddedById& added,
                    TokenizerTables* tables) {
    TemplateFiles files;
    TRY(read_template_files(folder, &files));
    const std::string templates = files.standard.source + files.tool_use.source;
    std::set<std::string_view> special, seen;
    for (const auto& named : files.special_tokens) special.insert(named.second);
    for (const auto& [id, token] : added)
        if (tables->tag_suffix.empty()) tables->tag_suffix = tag_suffix_from(token.text);
    for (auto& [id, token] : added) {
        if (seen.contains(token.text))
            return fail("%s has two ids for the added token %.60s", folder.c_str(), token.text.c_str());
        seen.insert(token.text);
        token.control = token.control || special.contains(token.text) ||
                        is_marker(token.text, templates, tables->tag_suffix);
        if (token.control) TRY(add_token(&tables->vocabulary, id, {token.text, true}, source));
    }
    return {};
}

void add_words(const AddedById& added, TokenizerTables* tables) {
    std::vector<AddedToken> as_given, normalized;
    std::deque<KnownToken>& tokens = tables->vocabulary.tokens;
    for (const auto& [id, token] : added) {
        if (id >= std::ssize(tokens)) tokens.resize(id + 1);
        if (tokens[id].bytes.empty()) tokens[id].bytes = token.text;
        (token.normalized && !token.control ? normalized : as_given).push_back(token);
    }
    tables->added = index_added_tokens(std::move(as_given));
    tables->normalized_words = index_added_tokens(std::move(normalized));
}

bool split_merge(std::string_view both, std::string_view* left, std::string_view* right) {
    const size_t space = both.find(' ');
    if (space == both.npos) return false;
    *left = both.substr(0, space);
    *right = both.substr(space + 1);
    return true;
}

bool add_merge(Vocabulary* vocabulary, int32_t rank, std::string_view left, std::string_view right) {
    std::string bytes;
    if (!from_byte_level(left, &bytes)) return false;
    const size_t left_bytes = bytes.size();
    if (!from_byte_level(right, &bytes)) return false;

    const std::string_view joined = bytes;
    const std::string_view parts[3] = {joined.substr(0, left_bytes), joined.substr(left_bytes), joined};
    int32_t ids[3];
    for (int i = 0; i < 3; i++) {
        ids[i] = find_text_token(*vocabulary, parts[i]);
        if (ids[i] == kNoToken) return vocabulary->control_ids.contains(parts[i]);
    }
    vocabulary->merges[pair_key(ids[0], ids[1])] = {.rank = rank, .id = ids[2]};
    return true;
}

}  // namespace spillway
