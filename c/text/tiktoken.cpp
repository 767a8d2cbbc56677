// Kimi's tokenizer: ranks in tiktoken.model, names of control tokens in tokenizer_config.json.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

#include "base/json.h"
#include "base/text_file.h"
#include "text/encoding.h"
#include "text/tokenizer_tables.h"

namespace spillway {

// The vendor keeps this in code, not in a data file. Words break at a change of case, and Han stands apart.
static std::string kimi_pattern() {
    const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
    const auto word = [](const std::string& letters) {
        return R"(|[^\r\n\p{L}\p{N}]?)" + letters + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    };
    return R"(\p{Han}+)" + word(upper + "*" + lower + "+") + word(upper + "+" + lower + "*") +
           R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

static bool parse_id(std::string_view digits, int64_t* id) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), *id);
    return error == std::errc() && end == digits.data() + digits.size();
}

static Status load_ranks(const std::string& path, Vocabulary* vocabulary) {
    std::string data;
    TRY(read_text_file(path, &data));
    vocabulary->text_ids.reserve(std::min<int64_t>(std::count(data.begin(), data.end(), '\n'), kMaxTokens));
    std::string_view rest = data;
    for (int64_t number = 1; !rest.empty(); number++) {
        std::string_view line = rest.substr(0, rest.find('\n'));
        rest.remove_prefix(std::min(line.size() + 1, rest.size()));
        line = line.substr(0, line.find_last_not_of(' ') + 1);
        if (line.empty()) continue;

        const size_t space = line.find(' ');
        KnownToken token;
        int64_t rank = 0;
        if (space == line.npos || !from_base64(line.substr(0, space), &token.bytes) ||
            !parse_id(line.substr(space + 1), &rank))
            return fail("%s: line %ld is not a base64 token and its rank; download it again", path.c_str(),
                        number);
        TRY(add_token(vocabulary, rank, std::move(token), path));
    }
    if (vocabulary->text_ids.size() != vocabulary->tokens.size())
        return fail("%s has only %zu of its %zu ranks; download it again", path.c_str(),
                    vocabulary->text_ids.size(), vocabulary->tokens.size());
    if (std::count(vocabulary->byte_ids.begin(), vocabulary->byte_ids.end(), kNoToken) > 0)
        return fail("%s lacks some of the 256 bytes; download it again", path.c_str());
    return {};
}

static Status load_controls(const std::string& path, Vocabulary* vocabulary) {
    Json config;
    TRY(read_json(path, &config));
    Status status;
    const Fields named = section(fields_of(config, path, &status), "added_tokens_decoder");
    TRY(status);
    if (!named.object) return fail("%s: added_tokens_decoder is missing", path.c_str());

    const auto first = int64_t(vocabulary->tokens.size()), end = first + kTiktokenControls;
    for (const auto& entry : named.object->items())
        if (int64_t id = 0; !parse_id(entry.key(), &id) || id < first || id >= end)
            return fail("%s names token %.20s, but tiktoken.model leaves ids %ld to %ld; download both again",
                        path.c_str(), entry.key().c_str(), first, end - 1);
    for (int64_t id = first; id < end; id++) {
        const Fields entry = section(named, std::to_string(id).c_str());
        std::string token_text = entry.object ? text(entry, "content") : strf("<|reserved_token_%ld|>", id);
        TRY(status);
        TRY(add_token(vocabulary, id, {.bytes = std::move(token_text), .control = true}, path));
    }
    return {};
}

Status use_kimi_splits(TokenizerTables* tables) {
    tables->cuts_long_runs = true;
    tables->vocabulary.whole_pieces = true;
    return pattern_compile(kimi_pattern(), "Kimi's split pattern", &tables->patterns.emplace_back());
}

Status load_tiktoken(const std::string& folder, TokenizerTables* tables) {
    TRY(load_ranks(folder + "/tiktoken.model", &tables->vocabulary));
    TRY(load_controls(folder + "/tokenizer_config.json", &tables->vocabulary));
    std::vector<AddedToken> controls;
    for (const auto& [token_text, id] : tables->vocabulary.control_ids)
        controls.push_back({std::string(token_text), id});
    tables->added = index_added_tokens(std::move(controls));
    return use_kimi_splits(tables);
}

}  // namespace spillway
