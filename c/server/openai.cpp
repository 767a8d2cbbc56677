// OpenAI's /v1/chat/completions and /v1/completions. Reasoning is `reasoning_content`, as in DeepSeek's API.
#include <nlohmann/json.hpp>

#include <charconv>
#include <cmath>

#include "server/api.h"
#include "text/json_list.h"

namespace spillway {

// ---- Requests

static void read_bias(const Fields& f, Sampling& sampling) {
    const Fields bias = section(f, "logit_bias");
    if (!bias.object) return;
    for (const auto& entry : bias.object->items()) {
        const std::string& key = entry.key();
        int32_t id = -1;
        const char* end = std::from_chars(key.data(), key.data() + key.size(), id).ptr;
        expect(f, id >= 0 && end == key.data() + key.size(), "logit_bias", "must have token ids as its keys");
        if (f.status->ok()) sampling.bias.push_back({id, float(number(bias, key.c_str(), -100, 100))});
    }
}

static void read_shared(const Fields& f, Query* query) {
    read_bias(f, query->sampling);
    integer(f, "n", 1, 1, 1);
    const Fields options = section(f, "stream_options");
    refuse_others(options, {"include_usage", "include_obfuscation"});
    expect(options, !boolean(options, "include_obfuscation", false), "include_obfuscation",
           "is not supported; leave it out");
    query->stream_usage = boolean(options, "include_usage", false);
}

// Each vendor of an open model has given the switch another name.
static void read_thinking_switches(const Fields& f, bool by_default, Query* query) {
    ChatRequest& chat = query->chat;
    const Fields arguments = section(f, "chat_template_kwargs");
    refuse_others(arguments, {"enable_thinking", "thinking"});
    by_default |= !chat.reasoning_effort.empty();
    chat.thinking = boolean(arguments, "enable_thinking", boolean(arguments, "thinking", by_default));
    if (has(f, "thinking") && (*f.object)["thinking"].is_object())
        read_thinking(section(f, "thinking"), query);
    else
        chat.thinking = boolean(f, "thinking", chat.thinking);
    if (chat.reasoning_effort != "none") return;
    chat.thinking = false;
    chat.reasoning_effort.clear();
}

static void read_chat(const Fields& f, Query* query) {
    read_common(f, "stop",
                {"messages", "stop", "tools", "tool_choice", "parallel_tool_calls", "response_format",
                 "reasoning_effort", "thinking", "clear_thinking", "chat_template_kwargs", "max_tokens",
                 "max_completion_tokens", "logprobs", "top_logprobs", "logit_bias", "n", "stream_options",
                 "modalities", "prediction"},
                query);
    read_shared(f, query);
    const bool thinks_by_default = query->chat.thinking;
    ChatRequest& chat = query->chat = chat_request_read(f);
    read_thinking_switches(f, thinks_by_default, query);
    for (const Fields& message : objects(f, "messages"))  // two ways to prefill an answer, and a retired call
        for (const char* key : {"prefix", "partial", "function_call"})
            expect(message, !has(message, key) || (*message.object)[key] == false, key,
                   "is not supported; leave it out");
    for (Message& message : chat.messages)
        if (message.role == "developer") message.role = "system";
    drop_billing_line(chat);

    for (const char* key : {"max_tokens", "max_completion_tokens"})
        query->max_tokens = std::min(query->max_tokens, integer(f, key, 1, INT64_MAX, INT64_MAX));
    if (!boolean(f, "parallel_tool_calls", true) || !chat.required_tool.empty()) query->max_calls = 1;
    query->logprobs = boolean(f, "logprobs", false);
    query->alternatives = integer(f, "top_logprobs", 0, kMaxAlternatives, 0);
    expect(f, query->logprobs || query->alternatives == 0, "top_logprobs", "needs logprobs to be true");
    for (const std::string& kind : texts(f, "modalities"))
        expect(f, kind == "text", "modalities", "must be text");
}

static void read_completion(const Fields& f, Query* query) {
    read_common(
        f, "stop",
        {"prompt", "stop", "max_tokens", "logprobs", "logit_bias", "n", "best_of", "echo", "stream_options"},
        query);
    read_shared(f, query);
    query->is_raw = true;
    query->max_tokens = std::min(query->max_tokens, integer(f, "max_tokens", 1, INT64_MAX, 16));
    query->logprobs = has(f, "logprobs");
    query->alternatives = integer(f, "logprobs", 0, kMaxAlternatives, 0);
    integer(f, "best_of", 1, 1, 1);
    expect(f, !boolean(f, "echo", false), "echo", "is not supported; leave it out");

    Json alone = {{"prompt", f.object->value("prompt", Json())}};
    Json& prompt = alone["prompt"];
    if (prompt.is_array() && !prompt.empty() && !prompt[0].is_number()) {
        expect(f, prompt.size() == 1, "prompt", "holds several prompts; send each in a request of its own");
        prompt = Json(prompt[0]);
    }
    const Fields one = {&alone, f.source, f.status};
    if (!prompt.is_array()) query->raw_text = text(one, "prompt");
    if (prompt.is_array())
        for (const int64_t id : integers(one, "prompt", 0, INT32_MAX)) query->raw_ids.push_back(int32_t(id));
}

// ---- Replies

static std::string refusal(const Refusal& r) {
    const char* type = r.status >= 500   ? "server_error"
                       : r.status == 429 ? "rate_limit_error"
                                         : "invalid_request_error";
    return dump_json({{"error",
                       {{"message", r.message},
                        {"type", type},
                        {"param", nullptr},
                        {"code", r.code ? Json(r.code) : Json()}}}});
}

static Json usage(const Statistics& s) {
    return {{"prompt_tokens", s.prompt_tokens},
            {"completion_tokens", s.generated_tokens},
            {"total_tokens", s.prompt_tokens + s.generated_tokens},
            {"prompt_tokens_details", {{"cached_tokens", s.cached_tokens}}}};
}

static const char* finish_reason(const Reply& reply) {
    if (reply.statistics.finish != Finish::stop && !reply.stop_string) return "length";
    return reply.calls > 0 ? "tool_calls" : "stop";
}

static Json choice(const char* key, Json value, Json logprobs = {}, Json finish = {}) {
    return {{"index", 0},
            {key, std::move(value)},
            {"logprobs", std::move(logprobs)},
            {"finish_reason", std::move(finish)}};
}

constexpr std::string_view kChunk = "chat.completion.chunk", kCompletion = "text_completion";

// With a choice, the usage, or both.
static std::string envelope(const Reply& reply, std::string_view object, Json only_choice, Json used = {}) {
    Json json = {{"id", (object == kCompletion ? "cmpl-" : "chatcmpl-") + reply.id},
                 {"object", object},
                 {"created", reply.created},
                 {"model", reply.model},
                 {"choices", Json::array()}};
    if (!only_choice.is_null()) json["choices"].push_back(std::move(only_choice));
    if (!used.is_null() || reply.stream_usage) json["usage"] = std::move(used);
    return dump_json(json);
}

static std::string event(const std::string& data) { return "data: " + data + "\n\n"; }

static std::string last_events(const Reply& reply, std::string_view object, Json last_choice) {
    return event(envelope(reply, object, std::move(last_choice))) +
           (reply.stream_usage ? event(envelope(reply, object, {}, usage(reply.statistics))) : "") +
           event("[DONE]");
}

static double finite(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

static Json token_json(const Reply& reply, const Logprob& token) {
    const std::string_view bytes = token_bytes(*reply.tokenizer, token.id);
    return {{"token", bytes},
            {"logprob", finite(token.logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

static Json chat_logprobs(const Reply& reply, std::span<const Delta> deltas) {
    if (!reply.logprobs) return {};
    Json tokens = Json::array();
    for (const Delta& delta : deltas) {
        if (!delta.logprobs) continue;
        Json& others = tokens.emplace_back(token_json(reply, delta.logprobs->chosen))["top_logprobs"] =
            Json::array();
        for (const Logprob& other : delta.logprobs->alternatives) others.push_back(token_json(reply, other));
    }
    return {{"content", std::move(tokens)}, {"refusal", nullptr}};
}

// A message, or what a chunk adds to one.
static Json message_json(Reply& reply, std::span<const Delta> deltas, bool is_chunk) {
    std::string reasoning, content;
    Json calls, message = Json::object();
    for (const Delta& delta : deltas) {
        reasoning += delta.piece.reasoning;
        content += delta.piece.content;
        for (const ToolCall& call : delta.piece.calls) {
            calls.push_back({{"id", call_id("call", reply)},
                             {"type", "function"},
                             {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
            if (is_chunk) calls.back()["index"] = reply.calls;
            reply.calls++;
        }
    }
    if (!is_chunk)
        message = {
            {"role", "assistant"}, {"content", calls.empty() ? Json("") : Json()}, {"refusal", nullptr}};
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
    if (!content.empty()) message["content"] = content;
    if (!calls.empty()) message["tool_calls"] = calls;
    return message;
}

static Json completion_logprobs(Reply& reply, std::span<const Delta> deltas) {
    if (!reply.logprobs) return {};
    const Json none = Json::array();
    Json json = {{"tokens", none}, {"token_logprobs", none}, {"top_logprobs", none}, {"text_offset", none}};
    const auto token_text = [&](const Logprob& token) {
        std::string bytes(token_bytes(*reply.tokenizer, token.id));
        return take_characters(&bytes, true);
    };
    for (const Delta& delta : deltas) {
        if (!delta.logprobs) continue;
        const Logprob& chosen = delta.logprobs->chosen;
        Json likeliest = Json::object();
        for (const Logprob& other : delta.logprobs->alternatives)
            likeliest.emplace(token_text(other), finite(other.logprob));
        json["tokens"].push_back(token_text(chosen));
        json["token_logprobs"].push_back(finite(chosen.logprob));
        json["top_logprobs"].push_back(std::move(likeliest));
        json["text_offset"].push_back(reply.text_offset);
        if (is_control(*reply.tokenizer, chosen.id)) continue;
        for (const char byte : token_bytes(*reply.tokenizer, chosen.id))
            reply.text_offset += (byte & 0xC0) != 0x80;
    }
    return json;
}

static std::string whole_chat(Reply& reply, std::span<const Delta> deltas) {
    Json message = message_json(reply, deltas, false);
    return envelope(reply, "chat.completion",
                    choice("message", std::move(message), chat_logprobs(reply, deltas), finish_reason(reply)),
                    usage(reply.statistics));
}

static std::string chat_delta(Reply& reply, const Delta& delta) {
    return event(envelope(reply, kChunk,
                          choice("delta", message_json(reply, {&delta, 1}, true),
                                 delta.logprobs ? chat_logprobs(reply, {&delta, 1}) : Json())));
}

static std::string whole_completion(Reply& reply, std::span<const Delta> deltas) {
    std::string text;
    for (const Delta& delta : deltas) text += delta.piece.content;
    return envelope(reply, kCompletion,
                    choice("text", text, completion_logprobs(reply, deltas), finish_reason(reply)),
                    usage(reply.statistics));
}

static std::string completion_delta(Reply& reply, const Delta& delta) {
    return event(envelope(reply, kCompletion,
                          choice("text", delta.piece.content, completion_logprobs(reply, {&delta, 1}))));
}

const Api kOpenAiChat = {
    .read = read_chat,
    .refusal = refusal,
    .whole = whole_chat,
    .begin =
        [](Reply& r) {
            return event(envelope(r, kChunk, choice("delta", {{"role", "assistant"}, {"content", ""}})));
        },
    .delta = chat_delta,
    .ping = [](Reply& r) { return chat_delta(r, {}); },
    .end =
        [](Reply& r) {
            return last_events(r, kChunk, choice("delta", Json::object(), {}, finish_reason(r)));
        },
    .error_event = "data: ",
};

const Api kOpenAiCompletions = {
    .read = read_completion,
    .refusal = refusal,
    .whole = whole_completion,
    .begin = [](Reply&) { return std::string(); },
    .delta = completion_delta,
    .ping = [](Reply& r) { return completion_delta(r, {}); },
    .end = [](Reply& r) { return last_events(r, kCompletion, choice("text", "", {}, finish_reason(r))); },
    .error_event = "data: ",
};

}  // namespace spillway
