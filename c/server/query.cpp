#include "server/query.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/unicode.h"
#include "text/encoding.h"

namespace spillway {

using View = std::string_view;

constexpr size_t kMaxStops = 64, kMaxStopBytes = 256, kMaxIgnored = 64;
constexpr View kPackedReasoning = "spillway1:";

// ---- The body

// The code unit of the escape \uXXXX at `at`; 0 if there is none.
static unsigned escaped_unit(View json, size_t at) {
    unsigned unit = 0;
    if (at + 6 <= json.size() && json.substr(at, 2) == "\\u")
        std::from_chars(json.data() + at + 2, json.data() + at + 6, unit, 16);
    return unit;
}

// A client that cuts a UTF-16 string may leave half of a pair.
static std::vector<size_t> lone_surrogates(View json) {
    std::vector<size_t> places;
    for (size_t at = json.find('\\'); at != View::npos; at = json.find('\\', at + 2)) {
        const unsigned unit = escaped_unit(json, at);
        if ((unit & 0xFC00) == 0xD800 && (escaped_unit(json, at + 6) & 0xFC00) == 0xDC00)
            at += 6;
        else if ((unit & 0xF800) == 0xD800)
            places.push_back(at);
    }
    return places;
}

Status parse_body(View body, Json* json) {
    const std::vector<size_t> halves = lone_surrogates(body);
    std::string repaired;
    if (!halves.empty() || valid_utf8_bytes(body) < body.size()) {
        repaired = body;
        for (const size_t at : halves) repaired.replace(at + 2, 4, "fffd");
        repaired = take_characters(&repaired, true);
        body = repaired;
    }
    TRY(parse_json(body, "the request", json, kMaxRequestMembers));
    return json->is_object() ? Status{} : fail("the request must hold a JSON object");
}

// ---- Fields that have no effect

constexpr View kCommonFields[] = {
    "model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "repeat_penalty", "ignore_eos", "stop_token_ids",
    // About accounts and the vendor's own caches.
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt",
    // For read_reasoning.
    "thinking", "enable_thinking", "think", "reasoning", "reasoning_effort", "thinking_effort",
    "clear_thinking", "include_reasoning", "chat_template_kwargs", "output_config"};

constexpr const char* kLimitFields[] = {"max_tokens", "max_completion_tokens", "max_output_tokens",
                                        "max_new_tokens", "n_predict"};
constexpr const char* kBudgetFields[] = {"thinking_budget", "thinking_token_budget", "thinking_budget_tokens",
                                         "reasoning_budget"};

struct Unsupported {
    const char* key;
    double off = 0;  // the number that switches it off; so do false, "" and []
};

constexpr Unsupported kUnsupported[] = {{"mirostat"},
                                        {"typical_p", 1},
                                        {"tfs_z", 1},
                                        {"top_a"},
                                        {"dry_multiplier"},
                                        {"xtc_probability"},
                                        {"dynatemp_range"},
                                        {"top_n_sigma", -1},
                                        {"length_penalty", 1},
                                        {"no_repeat_ngram_size"},
                                        {"min_tokens"},
                                        {"use_beam_search"},
                                        {"bad_words"},
                                        {"allowed_token_ids"},
                                        {"grammar"},
                                        {"guided_regex"},
                                        {"guided_choice"},
                                        {"guided_grammar"},
                                        {"structured_outputs"},
                                        {"include_stop_str_in_output"},
                                        {"truncate_prompt_tokens"},
                                        {"chat_template"},
                                        {"lora"},
                                        {"suffix"},
                                        {"audio"},
                                        {"functions"},
                                        {"background"}};

const Json& field(const Fields& f, const char* key) {
    static const Json absent;
    return has(f, key) ? (*f.object)[key] : absent;
}

void note_ignored(Query* query, const std::string& name) {
    if (query->ignored.size() < kMaxIgnored) query->ignored.push_back(name.substr(0, 80));
}

static void note_unknown(const Fields& f, const std::vector<View>& known, Query* query) {
    if (!f.object) return;
    std::string place = f.source;  // without digits, so that "tools[7]." and "tools[8]." are logged once
    std::erase_if(place, [](char c) { return c >= '0' && c <= '9'; });
    for (const auto& member : f.object->items())
        if (!member.value().is_null() && std::ranges::count(known, member.key()) == 0)
            note_ignored(query, place + member.key());
}

void note_unknown(const Fields& f, Keys known, Query* query) { note_unknown(f, std::vector(known), query); }

static void refuse_unsupported(const Fields& f) {
    for (const auto& [key, off] : kUnsupported) {
        const Json& value = field(f, key);
        const bool is_off = value.empty() || value == false || value == "" || value == off;
        expect(f, is_off, key, "is not supported; leave it out");
    }
}

// ---- Sampling and limits

// A field that is absent or -1 means no limit. A whole number may be written as a float.
static int64_t read_limit(const Fields& f, const char* key, int64_t least) {
    const Json& value = field(f, key);
    if (value == -1) return INT64_MAX;
    const double real = value.is_number_float() ? value.get<double>() : -1;
    if (real >= double(least) && real < 1e18 && real == std::floor(real)) return int64_t(real);
    return integer(f, key, least, INT64_MAX, INT64_MAX);
}

static void read_sampling(const Fields& f, Sampling& s) {
    s.temperature = number(f, "temperature", 0, 100, s.temperature);
    s.top_p = number(f, "top_p", 0, 1, s.top_p);
    s.top_k = std::max<int64_t>(integer(f, "top_k", -1, INT32_MAX, s.top_k), 0);
    s.min_p = number(f, "min_p", 0, 1, s.min_p);
    if (field(f, "seed") != -1) s.seed = uint64_t(integer(f, "seed", INT64_MIN, INT64_MAX, int64_t(s.seed)));
    s.presence_penalty = number(f, "presence_penalty", -2, 2, s.presence_penalty);
    s.frequency_penalty = number(f, "frequency_penalty", -2, 2, s.frequency_penalty);
    for (const char* key : {"repeat_penalty", "repetition_penalty"})
        s.repetition_penalty = number(f, key, 0.01, 100, s.repetition_penalty);
}

// A raw completion defaults to 16 tokens, as at OpenAI. Its limit may be 0, which only scores the prompt.
static void read_max_tokens(const Fields& f, Query* query) {
    const bool is_raw = !query->raw_prompts.empty();
    for (const char* key : kLimitFields)
        query->max_tokens = std::min(query->max_tokens, read_limit(f, key, is_raw ? 0 : 1));
    if (std::ranges::none_of(kLimitFields, [&](const char* key) { return has(f, key); }))
        query->max_tokens = std::min(query->max_tokens, is_raw ? 16 : query->default_max_tokens);
}

void read_common(const Fields& f, const char* stop_key, Keys own, Query* query) {
    read_sampling(f, query->sampling);
    read_max_tokens(f, query);
    query->stream = boolean(f, "stream", false);
    query->ignore_eos = boolean(f, "ignore_eos", false);
    query->stops = texts(f, stop_key);
    const auto fits = [](const std::string& stop) { return !stop.empty() && stop.size() <= kMaxStopBytes; };
    expect(f, query->stops.size() <= kMaxStops && std::ranges::all_of(query->stops, fits), stop_key,
           strf("must be at most %zu strings of 1 to %zu bytes", kMaxStops, kMaxStopBytes));
    for (const int64_t id : integers(f, "stop_token_ids", 0, INT32_MAX))
        query->stop_ids.push_back(int32_t(id));
    expect(f, query->stop_ids.size() <= kMaxStops, "stop_token_ids",
           strf("must be at most %zu ids", kMaxStops));
    refuse_unsupported(f);

    std::vector<View> known = own;
    known.emplace_back(stop_key);
    std::ranges::copy(kCommonFields, std::back_inserter(known));
    std::ranges::copy(kLimitFields, std::back_inserter(known));
    std::ranges::copy(kBudgetFields, std::back_inserter(known));
    for (const Unsupported& option : kUnsupported) known.emplace_back(option.key);
    note_unknown(f, known, query);
}

// ---- Reasoning

void read_effort(const Fields& f, const char* key, Query* query) {
    constexpr View kWords[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    std::string effort(trim_spaces(text(f, key, "")));
    for (char& c : effort) c = char(tolower(uint8_t(c)));
    if (effort.empty() || effort == "auto" || effort == "default") return;
    if (effort == "off") effort = "none";
    expect(f, std::ranges::count(kWords, effort) > 0, key,
           "must be none, minimal, low, medium, high, xhigh or max");
    query->chat.thinking = effort != "none";
    query->chat.reasoning_effort = effort == "none" ? "" : effort;
}

static void read_budget(const Fields& f, const char* key, Query* query) {
    const int64_t tokens = read_limit(f, key, 0);
    if (tokens < INT64_MAX) query->reasoning_budget = tokens;
}

// The object of Anthropic, Moonshot, Z.ai and DeepSeek.
static void read_thinking(const Fields& f, Query* query) {
    note_unknown(f, {"type", "budget_tokens", "display", "clear_thinking", "keep", "effort"}, query);
    read_effort(f, "effort", query);
    const std::string type = text(f, "type", "enabled");
    expect(f, type == "enabled" || type == "adaptive" || type == "auto" || type == "disabled", "type",
           "must be enabled, adaptive or disabled");
    query->chat.thinking = type != "disabled";
    query->hides_reasoning = text(f, "display", "") == "omitted";
    read_budget(f, "budget_tokens", query);
    if (field(f, "keep") == "all") query->chat.clear_thinking = false;
    if (has(f, "clear_thinking")) query->chat.clear_thinking = boolean(f, "clear_thinking", false);
}

// The object of OpenAI and OpenRouter.
static void read_reasoning_object(const Fields& f, Query* query) {
    note_unknown(f, {"effort", "enabled", "exclude", "max_tokens", "summary", "generate_summary"}, query);
    read_effort(f, "effort", query);
    read_budget(f, "max_tokens", query);
    query->chat.thinking = boolean(f, "enabled", query->chat.thinking || has(f, "max_tokens"));
    query->hides_reasoning |= boolean(f, "exclude", false);
    query->summarises_reasoning = text(f, "summary", "none") != "none" || has(f, "generate_summary");
}

// An effort switches reasoning on, unless a switch says otherwise.
void read_reasoning(const Fields& f, Query* query) {
    ChatRequest& chat = query->chat;
    const Fields kwargs = section(f, "chat_template_kwargs");
    if (kwargs.object && chat.template_kwargs.empty()) {
        Json variables = *kwargs.object;
        variables.erase("reasoning_effort");
        chat.template_kwargs = dump_json(variables);
    }
    read_effort(section(f, "output_config"), "effort", query);
    for (const Fields& place : {kwargs, f}) {
        for (const char* key : {"thinking_effort", "reasoning_effort"}) read_effort(place, key, query);
        for (const char* key : kBudgetFields) read_budget(place, key, query);
        if (has(place, "clear_thinking")) chat.clear_thinking = boolean(place, "clear_thinking", false);
    }
    const bool is_off = field(f, "reasoning_effort") == "none";
    for (const Fields& place : {kwargs, f}) {
        for (const char* key : {"think", "reasoning", "thinking", "enable_thinking"}) {
            const Json& value = field(place, key);
            if (value.is_object())
                (View(key) == "reasoning" ? read_reasoning_object : read_thinking)(section(place, key),
                                                                                   query);
            else if (value == "true" || value == "on" || value == "enabled" || value == 1)
                chat.thinking = true;
            else if (value == "false" || value == "disabled" || value == 0)
                chat.thinking = false;
            else if (value.is_string())
                read_effort(place, key, query);
            else
                chat.thinking = boolean(place, key, chat.thinking);
        }
    }
    if (is_off) chat.thinking = false;
    if (!chat.thinking) chat.reasoning_effort.clear();
    query->hides_reasoning |= !boolean(f, "include_reasoning", true);
}

std::string pack_reasoning(View reasoning) {
    return to_base64(std::string(kPackedReasoning).append(reasoning));
}

std::string unpack_reasoning(View packed) {
    std::string bytes;
    if (!from_base64(packed, &bytes) || !bytes.starts_with(kPackedReasoning)) return {};
    bytes.erase(0, kPackedReasoning.size());
    return take_characters(&bytes, true);
}

// ---- Messages and tools

void read_schema(const Fields& f, const char* key, ChatRequest& chat) {
    const Json* schema = section(f, key).object;
    expect(f, schema != nullptr, key, "is missing");
    chat.response_format = ResponseFormat::json_schema;
    if (schema) chat.response_schema = dump_json(*schema);
}

void add_function(const Fields& tool, const std::string& name, const Json& schema, Json& tools) {
    Json function = {{"name", name}};
    if (has(tool, "description")) function["description"] = text(tool, "description");
    if (!schema.is_null()) function["parameters"] = schema;
    if (has(tool, "input_examples")) function["input_examples"] = field(tool, "input_examples");
    if (boolean(tool, "strict", false)) function["strict"] = true;
    tools.push_back({{"type", "function"}, {"function", std::move(function)}});
}

void append_text(Message& message, std::string more) {
    if (message.content.empty())
        message.content.push_back(std::move(more));
    else if (!more.empty())
        message.content[0] += (message.content[0].empty() ? "" : "\n\n") + more;
}

void drop_billing_line(ChatRequest& chat) {
    if (chat.messages.empty() || chat.messages[0].role != "system" || chat.messages[0].content.empty())
        return;
    std::string& text = chat.messages[0].content[0];
    if (text.starts_with("x-anthropic-billing-header:"))
        text.erase(0, text.find_first_not_of('\n', text.find('\n')));
}

}  // namespace spillway
