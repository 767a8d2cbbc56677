#include "text/synthetic.h"

#include <nlohmann/json.hpp>

#include <span>

#include "base/file.h"
#include "base/json.h"
#include "text/encoding.h"
#include "text/markers.h"
#include "text/synthetic_templates.h"
#include "text/tokenizer_tables.h"

namespace spillway {

constexpr const char* kKimiControls[] = {"[BOS]",    "[EOS]",     "<|end_of_msg|>",
                                         "<|open|>", "<|close|>", "<|sep|>"};
constexpr const char* kChatmlControls[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"};

namespace {

struct Dialect {
    std::vector<std::string> controls;
    std::vector<int64_t> stops;  // positions in `controls`
    std::string chat_template = {};
};

}  // namespace

static std::vector<std::string> joined(std::span<const char* const> first,
                                       std::initializer_list<const char*> more = {}) {
    std::vector<std::string> all(first.begin(), first.end());
    all.insert(all.end(), more.begin(), more.end());
    return all;
}

static Dialect hy4_dialect() {
    Dialect dialect = {{}, {0}, kHy4Template};
    for (const char* name : {"hy_end", "hy_start", "hy_middle", "reasoning_mode"})
        dialect.controls.push_back(strf("<｜%s:opensource｜>", name));
    for (const char* name : {"think", "tool_calls", "tool_call", "tool_response", "arg_key", "arg_value"})
        for (const char* slash : {"", "/"})
            dialect.controls.push_back(strf("<%s%s:opensource>", slash, name));
    return dialect;
}

static Dialect qwen_dialect(const std::string& settings) {
    return {joined(kChatmlControls, {"<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>",
                                     "</tool_response>"}),
            {2, 0},
            settings + kQwenTemplate};
}

static Dialect dialect_of(std::string_view model_type) {
    if (speaks_kimi(model_type)) return {joined(kKimiControls), {2}};
    if (model_type == "glm5_next")
        return {joined(kGlmMarkers), {0, 1, 2}, std::string(kGlmEfforts) + kGlmTemplate};
    if (speaks_glm(model_type)) return {joined(kGlmMarkers), {0, 1, 2}, kGlmTemplate};
    if (model_type == "deepseek_v41") return {joined(kDeepseekMarkers, {kDeepseekSystem}), {0}};
    if (speaks_deepseek(model_type)) return {joined(kDeepseekMarkers), {0}};
    if (model_type == "qwen4_exp") return qwen_dialect(kQwenEfforts);
    if (model_type.starts_with("qwen3_5")) return qwen_dialect("");
    if (model_type.starts_with("hy_v4")) return hy4_dialect();
    return {joined(kChatmlControls), {2}, kChatmlTemplate};
}

// The bytes, then " a" to " z", " aa" and so on: each filler is an earlier token and one letter.
static std::string text_token(int64_t id) {
    if (id < 256) return {char(id)};
    std::string letters;
    for (int64_t n = id - 255; n > 0; n = (n - 1) / 26)
        letters.insert(letters.begin(), char('a' + (n - 1) % 26));
    return ' ' + letters;
}

static Json added_token(const std::string& token_text) {
    return {{"content", token_text}, {"single_word", false}, {"lstrip", false},
            {"rstrip", false},       {"normalized", false},  {"special", true}};
}

static Status write_kimi(const std::string& folder, int64_t text_tokens) {
    std::string ranks;
    for (int64_t id = 0; id < text_tokens; id++) ranks += to_base64(text_token(id)) + strf(" %ld\n", id);
    TRY(write_file(folder + "/tiktoken.model", ranks));

    Json config = {{"tokenizer_class", "TikTokenTokenizer"}, {"bos_token", "[BOS]"}, {"eos_token", "[EOS]"}};
    int64_t id = text_tokens;
    for (const char* token_text : kKimiControls)
        config["added_tokens_decoder"][std::to_string(id++)] = added_token(token_text);
    return write_file(folder + "/tokenizer_config.json", dump_json(config, 2));
}

// Written as text, because an ordered Json object takes quadratic time to fill.
static std::string bpe_model(int64_t text_tokens) {
    std::string vocab, merges;
    for (int64_t id = 0; id < text_tokens; id++) {
        std::string token_text = to_byte_level(text_token(id));
        vocab += strf("%s%s:%ld", id > 0 ? "," : "", dump_json(token_text).c_str(), id);
        if (id < 256) continue;
        token_text.insert(token_text.size() - 1, 1, ' ');
        merges += strf("%s\"%s\"", id > 256 ? "," : "", token_text.c_str());
    }
    return R"({"type":"BPE","vocab":{)" + vocab + R"(},"merges":[)" + merges + "]}";
}

static Status write_bpe(const std::string& folder, const Dialect& dialect, int64_t text_tokens) {
    Json added = Json::array();
    for (const std::string& token_text : dialect.controls) {
        Json token = added_token(token_text);
        token["id"] = text_tokens + added.size();
        added.push_back(token);
    }
    const char* byte_level =
        R"({"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":true})";
    TRY(write_file(folder + "/tokenizer.json",
                   strf(R"({"version":"1.0","added_tokens":%s,"pre_tokenizer":%s,"decoder":%s,"model":%s})",
                        dump_json(added).c_str(), byte_level, byte_level, bpe_model(text_tokens).c_str())));

    Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                   {"eos_token", dialect.controls[dialect.stops[0]]}};
    if (!dialect.chat_template.empty()) config["chat_template"] = dialect.chat_template;
    return write_file(folder + "/tokenizer_config.json", dump_json(config, 2));
}

static int64_t control_count(std::string_view model_type) {
    return speaks_kimi(model_type) ? kTiktokenControls : std::ssize(dialect_of(model_type).controls);
}

Status check_synthetic_vocab(std::string_view model_type, int64_t vocab_size) {
    const int64_t fewest = 256 + control_count(model_type);
    if (vocab_size >= fewest && vocab_size <= kMaxTokens) return {};
    return fail("vocab_size is %ld; a synthetic %s tokenizer needs from %ld to %ld", vocab_size,
                std::string(model_type).c_str(), fewest, kMaxTokens);
}

Status write_synthetic_tokenizer(const std::string& folder, std::string_view model_type, int64_t vocab_size) {
    TRY(check_synthetic_vocab(model_type, vocab_size));
    const bool kimi = speaks_kimi(model_type);
    const Dialect dialect = dialect_of(model_type);
    const int64_t text_tokens = vocab_size - control_count(model_type);
    TRY(kimi ? write_kimi(folder, text_tokens) : write_bpe(folder, dialect, text_tokens));
    Json stops = Json::array();
    for (const int64_t stop : dialect.stops) stops.push_back(text_tokens + stop);
    return write_file(folder + "/generation_config.json",
                      dump_json({{"eos_token_id", stops.size() == 1 ? stops[0] : stops}}, 2));
}

}  // namespace spillway
