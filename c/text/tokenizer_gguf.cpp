// The tokenizer in a GGUF file's metadata. That lists the tokens and the merges, but only names the splits.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "store/gguf.h"
#include "text/tokenizer_tables.h"

namespace spillway {

namespace {

// What the tokenizer.json of the models with this name says.
struct PreTokenizer {
    std::array<std::string_view, 3> names, patterns;
    bool whole_pieces = false, nfc = false, adds_bos = false;
};

enum TokenType { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

}  // namespace

constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kDeepseekPattern =
    R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kKimiName = "kimi-k2";  // its splits are those of tiktoken.cpp

constexpr PreTokenizer kPreTokenizers[] = {
    {{"gpt-2", "refact"}, {kGpt2Pattern}},  // Granite 3 gets the second name, but does not isolate digits
    {{"smollm", "starcoder"}, {R"(\p{N})", kGpt2Pattern}},
    {.names = {"llama-bpe", "llama3", "llama-v3"},
     .patterns = {kLlama3Pattern},
     .whole_pieces = true,
     .adds_bos = true},
    {.names = {"glm4", "glm5"}, .patterns = {kLlama3Pattern}, .whole_pieces = true},
    {{"dbrx", "smaug-bpe"}, {kLlama3Pattern}},
    {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {kQwen2Pattern}, .nfc = true},
    {.names = {"qwen35"}, .patterns = {kQwen35Pattern}, .nfc = true},
    {{"deepseek-v3", "joyai-llm", "hy_v4"},
     {R"(\p{N}{1,3})", "[\u4e00-\u9fa5\u3040-\u30ff]+", kDeepseekPattern}},
    {{kKimiName}, {}},
};

constexpr const char *kTokensKey = "tokenizer.ggml.tokens", *kTypesKey = "tokenizer.ggml.token_type",
                     *kMergesKey = "tokenizer.ggml.merges";

static const PreTokenizer* find_pre_tokenizer(const Fields& f) {
    constexpr const char *kModelKey = "tokenizer.ggml.model", *kKey = "tokenizer.ggml.pre";
    const std::string model = text(f, kModelKey);
    expect(f, model == "gpt2", kModelKey,
           strf("is %.40s, which is not supported (only gpt2, which is byte-level BPE)", model.c_str()));
    const std::string name = text(f, kKey);
    std::string supported;
    for (const PreTokenizer& pre : kPreTokenizers) {
        for (const std::string_view known : pre.names) {
            if (known.empty()) continue;
            if (known == name) return &pre;
            supported.append(supported.empty() ? "" : ", ").append(known);
        }
    }
    expect(f, false, kKey,
           strf("is %.40s, which is not supported (only %s)", name.c_str(), supported.c_str()));
    return nullptr;
}

static Status read_splits(const PreTokenizer& pre, const std::string& path, TokenizerTables* tables) {
    if (pre.names[0] == kKimiName) return use_kimi_splits(tables);
    tables->nfc = pre.nfc;
    tables->vocabulary.listed_merges = true;
    tables->vocabulary.whole_pieces = pre.whole_pieces;
    for (const std::string_view pattern : pre.patterns)
        if (!pattern.empty()) TRY(pattern_compile(pattern, path, &tables->patterns.emplace_back()));
    return {};
}

// Added tokens are spelled as they are, and the others in the byte-level alphabet.
static Status read_tokens(const Fields& f, const std::string& path, TokenizerTables* tables,
                          AddedById* added) {
    const std::vector<std::string> tokens = texts(f, kTokensKey);
    const std::vector<int64_t> types = integers(f, kTypesKey, kNormal, kByte);
    expect(f, !tokens.empty() && std::ssize(tokens) <= kMaxTokens, kTokensKey,
           strf("must list 1 to %ld tokens", kMaxTokens));
    expect(f, types.size() == tokens.size(), kTypesKey, "must have an entry for each token");
    expect(f, std::ranges::count(tokens, "") == 0, kTokensKey, "holds an empty token");
    TRY(*f.status);
    tables->vocabulary.text_ids.reserve(tokens.size());
    for (int32_t id = 0; id < std::ssize(tokens); id++) {
        if (types[id] == kNormal || types[id] == kByte)
            TRY(add_byte_level_token(&tables->vocabulary, id, tokens[id], path));
        else if (types[id] != kUnused)
            (*added)[id] = {.text = tokens[id], .id = id, .control = types[id] != kUserDefined};
    }
    TRY(add_controls(path, path, *added, tables));
    add_words(*added, tables);
    return {};
}

// An added word is found before any merging, so a merge that takes or makes one has no use.
static Status read_merges(const Fields& f, const AddedById& added, Vocabulary* vocabulary) {
    const std::vector<std::string> merges = texts(f, kMergesKey);
    vocabulary->merges.reserve(merges.size());
    for (int32_t rank = 0; rank < std::ssize(merges) && f.status->ok(); rank++) {
        std::string_view left, right;
        const bool is_pair = split_merge(merges[rank], &left, &right);
        if (is_pair && add_merge(vocabulary, rank, left, right)) continue;
        const auto is_named = [&](const auto& entry) {
            const std::string& word = entry.second.text;
            return word == left || word == right || word == std::string(left).append(right);
        };
        expect(f, is_pair && std::ranges::any_of(added, is_named), kMergesKey,
               strf("holds \"%.60s\"; each must be two tokens that join into a third", merges[rank].c_str()));
    }
    return *f.status;
}

static void read_frame(const Fields& f, const char* end, bool is_usual, int64_t tokens,
                       std::vector<int32_t>* ids) {
    if (boolean(f, strf("tokenizer.ggml.add_%s_token", end).c_str(), is_usual))
        ids->push_back(int32_t(integer(f, strf("tokenizer.ggml.%s_token_id", end).c_str(), 0, tokens - 1)));
}

bool gguf_has_tokenizer(const std::string& path) {
    Json metadata;
    if (!read_gguf_metadata(path, GgufLists::no_vocabulary, &metadata).ok()) return false;
    Status status;
    return find_pre_tokenizer(fields_of(metadata, path, &status)) && status.ok();
}

Status load_tokenizer_gguf(const std::string& path, TokenizerTables* tables) {
    Json metadata;
    TRY(read_gguf_metadata(path, GgufLists::all, &metadata));
    Status status;
    const Fields f = fields_of(metadata, path, &status);
    const PreTokenizer* pre = find_pre_tokenizer(f);
    TRY(status);
    TRY(read_splits(*pre, path, tables));
    AddedById added;
    TRY(read_tokens(f, path, tables, &added));
    const int64_t tokens = std::ssize(tables->vocabulary.tokens);
    read_frame(f, "bos", pre->adds_bos, tokens, &tables->first_ids);
    read_frame(f, "eos", false, tokens, &tables->last_ids);
    return tables->vocabulary.listed_merges ? read_merges(f, added, &tables->vocabulary) : status;
}

}  // namespace spillway
