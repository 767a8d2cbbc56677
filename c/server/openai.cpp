// OpenAI's /v1/chat/completions and /v1/completions. Reasoning is `reasoning_content`, as in DeepSeek's API.
#include <nlohmann/json.hpp>

#include <charconv>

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
    query->choices = integer(f, "n", 1, kMaxChoices, 1);
    expect(f, integer(f, "best_of", 1, INT64_MAX, 1) <= query->choices, "best_of",
           "above n is not supported");
    const Fields options = section(f, "stream_options");
    note_unknown(options, {"include_usage", "include_obfuscation"}, query);
    query->stream_usage = boolean(options, "include_usage", false);
}

static void read_chat(const Fields& f, Query* query) {
    read_common(f, "stop",
                {"messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "json_schema",
                 "guided_json", "logprobs", "top_logprobs", "logit_bias", "n", "best_of", "stream_options",
                 "modalities", "prediction", "continue_final_message", "add_generation_prompt"},
                query);
    read_shared(f, query);
    const bool thinks_by_default = query->chat.thinking;
    const std::string default_effort = query->chat.reasoning_effort;
    ChatRequest& chat = query->chat;
    chat = chat_request_read(f);
    chat.thinking = thinks_by_default;
    chat.reasoning_effort = default_effort;
    read_reasoning(f, query);
    drop_billing_line(chat);
    for (const char* key : {"json_schema", "guided_json"})  // llama.cpp's and vLLM's
        if (has(f, key)) read_schema(f, key, chat);
    for (const Fields& tool : objects(f, "tools")) {
        const std::string type = text(tool, "type", "function");
        if (type != "function") note_ignored(query, "tools of type " + type);
    }

    if (!boolean(f, "parallel_tool_calls", true) || !chat.required_tool.empty()) query->max_calls = 1;
    query->logprobs = boolean(f, "logprobs", false);
    query->alternatives = integer(f, "top_logprobs", 0, kMaxAlternatives, 0);
    expect(f, query->logprobs || query->alternatives == 0, "top_logprobs", "needs logprobs to be true");
    for (const std::string& kind : texts(f, "modalities"))
        expect(f, kind == "text", "modalities", "must be text");
}

static RawPrompt read_raw_prompt(const Fields& f, const Json& value) {
    if (value.is_string()) return {value.get<std::string>()};
    const auto is_id = [](const Json& id) { return id.is_number_integer() && id >= 0 && id <= INT32_MAX; };
    const bool is_ids = value.is_array() && std::all_of(value.begin(), value.end(), is_id);
    expect(f, is_ids, "prompt", "must be a text, a list of token ids, or a list of either");
    return {.ids = is_ids ? value.get<std::vector<int32_t>>() : std::vector<int32_t>()};
}

static void read_completion(const Fields& f, Query* query) {
    const Json& prompt = field(f, "prompt");
    const bool is_batch = prompt.is_array() && !prompt.empty() && !prompt[0].is_number();
    if (!is_batch) query->raw_prompts = {read_raw_prompt(f, prompt)};
    for (size_t i = 0; is_batch && i < std::min<size_t>(prompt.size(), kMaxChoices + 1); i++)
        query->raw_prompts.push_back(read_raw_prompt(f, prompt[i]));
    read_common(f, "stop",
                {"prompt", "logprobs", "logit_bias", "n", "best_of", "echo", "stream_options",
                 "add_special_tokens", "skip_special_tokens"},
                query);
    read_shared(f, query);
    expect(f, std::ssize(query->raw_prompts) * query->choices <= kMaxChoices, "prompt",
           strf("and n ask for more than %ld answers", kMaxChoices));
    const Json& logprobs = field(f, "logprobs");
    query->logprobs = !logprobs.is_null() && logprobs != false;
    if (!logprobs.is_boolean()) query->alternatives = integer(f, "logprobs", 0, kMaxAlternatives, 0);
    query->echo = boolean(f, "echo", false);
    query->adds_special_tokens = boolean(f, "add_special_tokens", true);
    query->skips_special_tokens = boolean(f, "skip_special_tokens", false);
}

// ---- Replies

constexpr std::string_view kChunk = "chat.completion.chunk", kCompletion = "text_completion";

static Json usage(const Reply& reply) {
    const Usage u = total_usage(reply);
    return {{"prompt_tokens", u.prompt},
            {"completion_tokens", u.generated},
            {"total_tokens", u.prompt + u.generated},
            {"prompt_tokens_details", {{"cached_tokens", u.cached}}},
            {"completion_tokens_details", {{"reasoning_tokens", u.reasoning}}}};
}

static Json finish_reason(const ChoiceState& choice) {
    return is_cut_short(choice) ? "length" : choice.calls > 0 ? "tool_calls" : "stop";
}

static Json choice_json(int64_t index, const char* key, Json value, Json logprobs = {}, Json finish = {}) {
    return {{"index", index},
            {key, std::move(value)},
            {"logprobs", std::move(logprobs)},
            {"finish_reason", std::move(finish)}};
}

static std::string envelope(const Reply& reply, std::string_view object, Json choices, Json used = {}) {
    Json json = {{"id", (object == kCompletion ? "cmpl-" : "chatcmpl-") + reply.id},
                 {"object", object},
                 {"created", reply.created},
                 {"model", reply.model},
                 {"choices", std::move(choices)}};
    if (!used.is_null() || reply.query->stream_usage) json["usage"] = std::move(used);
    return dump_json(json);
}

static std::string event(const std::string& data) { return "data: " + data + "\n\n"; }

static std::string chunk(const Reply& reply, std::string_view object, Json choice) {
    return event(envelope(reply, object, Json::array({std::move(choice)})));
}

static std::string last_events(const Reply& reply, std::string_view object) {
    return (reply.query->stream_usage ? event(envelope(reply, object, Json::array(), usage(reply))) : "") +
           event("[DONE]");
}

static int64_t first_unfinished(const Reply& reply) {
    return std::ranges::find(reply.choices, false, &ChoiceState::has_ended) - reply.choices.begin();
}

static std::string failure(Reply&, const Refusal& refusal) { return event(openai_refusal(refusal)); }

// ---- Chat completions

static Json chat_logprobs(const Reply& reply, const Delta& delta) {
    return {{"content", logprobs_json(reply, delta.logprobs)}, {"refusal", nullptr}};
}

// What a delta adds to its message.
static Json message_json(Reply& reply, const Delta& delta) {
    ChoiceState& choice = reply.choices[delta.choice];
    std::string reasoning, content;
    Json calls;
    for (const ReplyPart& part : delta.parts) {
        if (part.kind == PartKind::reasoning && !reply.query->hides_reasoning) reasoning += part.text;
        if (part.kind == PartKind::content) content += part.text;
        if (part.kind == PartKind::call_abandoned) choice.has_abandoned_call = true;
        if (part.kind == PartKind::call_begin) {
            calls.push_back({{"id", call_id("call", reply, delta.choice)},
                             {"type", "function"},
                             {"function", {{"name", part.text}}}});
            if (reply.query->stream) calls.back()["index"] = choice.calls;
            choice.calls++;
        }
        if (part.kind == PartKind::arguments && calls.empty()) calls.push_back({{"index", choice.calls - 1}});
        if (part.kind == PartKind::arguments) calls.back()["function"]["arguments"] = part.text;
    }
    Json message = Json::object();
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
    if (!content.empty()) message["content"] = content;
    if (!calls.empty()) message["tool_calls"] = calls;
    return message;
}

static std::string whole_chat(Reply& reply, std::span<const Delta> answers) {
    Json choices;
    for (const Delta& answer : answers) {
        const Json said = message_json(reply, answer);
        Json message = {{"role", "assistant"},
                        {"content", said.contains("tool_calls") ? Json() : Json("")},
                        {"refusal", nullptr}};
        message.update(said);
        choices.push_back(choice_json(answer.choice, "message", std::move(message),
                                      reply.query->logprobs ? chat_logprobs(reply, answer) : Json(),
                                      finish_reason(reply.choices[answer.choice])));
    }
    return envelope(reply, "chat.completion", std::move(choices), usage(reply));
}

static std::string begin_chat(Reply& reply) {
    std::string events;
    for (int64_t i = 0; i < std::ssize(reply.choices); i++)
        events += chunk(reply, kChunk, choice_json(i, "delta", {{"role", "assistant"}, {"content", ""}}));
    return events;
}

static std::string chat_delta(Reply& reply, const Delta& delta) {
    Json said = message_json(reply, delta);
    std::string events;
    if (!said.empty() || !delta.logprobs.empty())
        events = chunk(reply, kChunk,
                       choice_json(delta.choice, "delta", std::move(said),
                                   delta.logprobs.empty() ? Json() : chat_logprobs(reply, delta)));
    if (!delta.is_last) return events;
    return events + chunk(reply, kChunk,
                          choice_json(delta.choice, "delta", Json::object(), {},
                                      finish_reason(reply.choices[delta.choice])));
}

const Api kOpenAiChat = {
    .read = read_chat,
    .refusal = openai_refusal,
    .whole = whole_chat,
    .begin = begin_chat,
    .delta = chat_delta,
    .heartbeat =
        [](Reply& r, double) {
            return chunk(r, kChunk, choice_json(first_unfinished(r), "delta", {{"content", ""}}));
        },
    .end = [](Reply& r) { return last_events(r, kChunk); },
    .failure = failure,
};

// ---- Completions

static Json completion_logprobs(Reply& reply, const Delta& delta) {
    if (!reply.query->logprobs) return {};
    const Json none = Json::array();
    Json json = {{"tokens", none}, {"token_logprobs", none}, {"top_logprobs", none}, {"text_offset", none}};
    const auto token_text = [&](const Logprob& token) {
        std::string bytes(token_bytes(*reply.tokenizer, token.id));
        return take_characters(&bytes, true);
    };
    int64_t& offset = reply.choices[delta.choice].text_offset;
    for (const TokenLogprobs& token : delta.logprobs) {
        Json likeliest = token.is_scored ? Json::object() : Json();
        for (const Logprob& other : token.alternatives)
            likeliest.emplace(token_text(other), finite_logprob(other.logprob));
        json["tokens"].push_back(token_text(token.chosen));
        json["token_logprobs"].push_back(token.is_scored ? Json(finite_logprob(token.chosen.logprob))
                                                         : Json());
        json["top_logprobs"].push_back(std::move(likeliest));
        json["text_offset"].push_back(std::max<int64_t>(offset, 0));
        if (!reply.query->skips_special_tokens || !is_control(*reply.tokenizer, token.chosen.id))
            offset += count_characters(token_bytes(*reply.tokenizer, token.chosen.id));
    }
    return json;
}

static Json completion_choice(Reply& reply, const Delta& delta) {
    return choice_json(delta.choice, "text", reply_message(delta.parts).content[0],
                       completion_logprobs(reply, delta),
                       delta.is_last ? finish_reason(reply.choices[delta.choice]) : Json());
}

static std::string whole_completion(Reply& reply, std::span<const Delta> answers) {
    Json choices;
    for (const Delta& answer : answers) choices.push_back(completion_choice(reply, answer));
    return envelope(reply, kCompletion, std::move(choices), usage(reply));
}

const Api kOpenAiCompletions = {
    .read = read_completion,
    .refusal = openai_refusal,
    .whole = whole_completion,
    .begin = [](Reply&) { return std::string(); },
    .delta = [](Reply& r, const Delta& delta) { return chunk(r, kCompletion, completion_choice(r, delta)); },
    .heartbeat = [](Reply& r,
                    double) { return chunk(r, kCompletion, completion_choice(r, {first_unfinished(r)})); },
    .end = [](Reply& r) { return last_events(r, kCompletion); },
    .failure = failure,
};

}  // namespace spillway
