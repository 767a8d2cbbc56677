#include "text/synthetic.h"

#include <nlohmann/json.hpp>

#include <span>

#include "base/file.h"
#include "base/json.h"
#include "text/encoding.h"
#include "text/markers.h"
#include "text/tokenizer_tables.h"

namespace spillway {

constexpr const char* kKimiControls[] = {"[BOS]",    "[EOS]",     "<|end_of_msg|>",
                                         "<|open|>", "<|close|>", "<|sep|>"};
constexpr const char* kChatmlControls[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"};

constexpr const char* kChatmlTemplate =
    R"({% for message in messages %})"
    R"({{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }})"
    R"({% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

// GLM-5's format. The wording around the tools is the vendor's.
constexpr const char* kGlmTemplate = R"([gMASK]<sop>
{%- if tools %}<|system|>
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</tools>

For each function call, output the function name and arguments within the following XML format:
<tool_call>{function-name}
{%- for n in '12' %}<arg_key>{arg-key-{{ n }}}</arg_key><arg_value>{arg-value-{{ n }}}</arg_value>
{%- endfor %}...</tool_call>
{%- endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|observation|>' if loop.first or loop.previtem.role != 'tool' -}}
    <tool_response>{{ m.content }}</tool_response>
  {%- elif m.role == 'assistant' %}<|assistant|>
    {%- if m.reasoning_content and (loop.index0 > last.question or clear_thinking is false) -%}
      <think>{{ m.reasoning_content | trim }}
    {%- endif %}</think>{{ m.content | trim }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
      {%- for key, value in call.function.arguments | items -%}
        <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor %}
  {%- else %}<|{{ m.role }}|>{{ m.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %})";

namespace {

struct Dialect {
    std::span<const char* const> controls;
    std::vector<int64_t> stops;  // positions in `controls`
    const char* chat_template = nullptr;
};

}  // namespace

static Dialect dialect_of(std::string_view model_type) {
    if (model_type == "kimi_k3") return {kKimiControls, {2}};
    if (speaks_glm(model_type)) return {kGlmMarkers, {0, 1, 2}, kGlmTemplate};
    if (speaks_deepseek(model_type)) return {kDeepseekMarkers, {0}};
    return {kChatmlControls, {2}, kChatmlTemplate};
}

// The bytes, then " a" to " z", " aa" and so on: each filler is an earlier token and one letter.
static std::string text_token(int64_t id) {
    if (id < 256) return {char(id)};
    std::string letters;
    for (int64_t n = id - 255; n > 0; n = (n - 1) / 26)
        letters.insert(letters.begin(), char('a' + (n - 1) % 26));
    return ' ' + letters;
}

static Json added_token(const char* token_text) {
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
    for (const char* token_text : dialect.controls) {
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
    if (dialect.chat_template) config["chat_template"] = dialect.chat_template;
    return write_file(folder + "/tokenizer_config.json", dump_json(config, 2));
}

static int64_t control_count(std::string_view model_type) {
    return model_type == "kimi_k3" ? kTiktokenControls : std::ssize(dialect_of(model_type).controls);
}

Status check_synthetic_vocab(std::string_view model_type, int64_t vocab_size) {
    const int64_t fewest = 256 + control_count(model_type);
    if (vocab_size >= fewest && vocab_size <= kMaxTokens) return {};
    return fail("vocab_size is %ld; a synthetic %s tokenizer needs from %ld to %ld", vocab_size,
                std::string(model_type).c_str(), fewest, kMaxTokens);
}

Status write_synthetic_tokenizer(const std::string& folder, std::string_view model_type, int64_t vocab_size) {
    TRY(check_synthetic_vocab(model_type, vocab_size));
    const bool kimi = model_type == "kimi_k3";
    const Dialect dialect = dialect_of(model_type);
    const int64_t text_tokens = vocab_size - control_count(model_type);
    TRY(kimi ? write_kimi(folder, text_tokens) : write_bpe(folder, dialect, text_tokens));
    Json stops = Json::array();
    for (const int64_t stop : dialect.stops) stops.push_back(text_tokens + stop);
    return write_file(folder + "/generation_config.json",
                      dump_json({{"eos_token_id", stops.size() == 1 ? stops[0] : stops}}, 2));
}

}  // namespace spillway
