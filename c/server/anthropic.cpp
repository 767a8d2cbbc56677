// Anthropic's /v1/messages.
#include "server/api.h"
#include "text/json_list.h"

namespace spillway {

// ---- Requests

static std::string read_text(const Fields& f, const char* key);

// The text that the model is given for a block of any type.
static std::string block_text(const Fields& block) {
    const std::string type = text(block, "type", "text");
    if (type == "text") return text(block, "text", "");
    if (type == "search_result") return read_text(block, "content");
    if (type == "tool_reference") return "The tool " + text(block, "tool_name", "") + " is available.";
    if (type == "document" && field(block, "source").is_object()) {
        const Fields source = section(block, "source");
        if (field(source, "type") == "text") return text(source, "data", "");
        if (field(source, "type") == "content") return read_text(source, "content");
    }
    return unseen_content(type);
}

// A string, or a list of blocks.
static std::string read_text(const Fields& f, const char* key) {
    if (!field(f, key).is_array()) return text(f, key, "");
    Message message = {.content = {""}};
    for (const Fields& block : objects(f, key)) append_text(message, block_text(block));
    return std::move(message.content[0]);
}

static Message read_result(const Fields& block) {
    Message result = {.role = "tool",
                      .content = {read_text(block, "content")},
                      .tool_call_id = text(block, "tool_use_id", "")};
    if (boolean(block, "is_error", false)) result.content.insert(result.content.begin(), "Error: ");
    return result;
}

// Each result of a tool becomes a message, ahead of the text that came with it.
static void read_message(const Fields& f, std::vector<Message>& messages) {
    Message message = {text(f, "role")};
    const bool is_assistant = message.role == "assistant";
    expect(f, is_assistant || message.role == "user" || message.role == "system", "role",
           "must be user, assistant or system");
    if (!field(f, "content").is_array()) return messages.push_back({message.role, {text(f, "content", "")}});
    const size_t earlier = messages.size();
    for (const Fields& block : objects(f, "content")) {
        const std::string type = text(block, "type", "text");
        if (type == "thinking") {
            const std::string shown = text(block, "thinking", "");
            message.reasoning += shown.empty() ? unpack_reasoning(text(block, "signature", "")) : shown;
        } else if (type == "tool_use" && is_assistant) {
            const Json& input = field(block, "input");
            message.tool_calls.push_back(
                {text(block, "id", ""), text(block, "name"), input.is_null() ? "{}" : dump_json(input)});
        } else if (type == "tool_result" && !is_assistant) {
            messages.push_back(read_result(block));
        } else if (type != "redacted_thinking") {  // only Anthropic can read that
            append_text(message, block_text(block));
        }
    }
    const bool is_needless =
        message.content.empty() && (messages.size() > earlier || message.role == "system");
    if (!is_needless) messages.push_back(std::move(message));
}

// A tool that has a type of its own is run by Anthropic, or has a schema that only its models know. A
// deferred tool is declared from the start, which keeps the prompt's beginning the same.
static std::string read_tools(const Fields& f, Query* query) {
    Json tools;
    for (const Fields& tool : objects(f, "tools")) {
        const std::string type = text(tool, "type", "custom");
        if (type != "custom" && !has(tool, "input_schema")) {
            note_ignored(query, "tools of type " + type);
            continue;
        }
        note_unknown(tool,
                     {"type", "name", "description", "input_schema", "input_examples", "strict",
                      "cache_control", "eager_input_streaming", "defer_loading"},
                     query);
        add_function(tool, text(tool, "name"), field(tool, "input_schema"), tools);
    }
    return tools.empty() ? "" : dump_json(tools);
}

static void read_tool_choice(const Fields& f, Query* query) {
    const std::string type = text(f, "type", "auto");
    if (type == "any" || type == "tool")
        query->chat.tool_choice = ToolChoice::required;
    else if (type == "none")
        query->chat.tool_choice = ToolChoice::none;
    else
        expect(f, type == "auto", "type", "must be auto, any, tool or none");
    if (type == "tool") query->chat.required_tool = text(f, "name");
    if (type == "tool" || boolean(f, "disable_parallel_tool_use", false)) query->max_calls = 1;
}

static void read_format(const Fields& format, ChatRequest& chat) {
    if (!format.object) return;
    expect(format, text(format, "type") == "json_schema", "type", "must be json_schema");
    read_schema(format, "schema", chat);
}

// Drops the reasoning of all but the last `turns` answers. Assistant messages with only tool results between
// them count as one answer.
static void clear_reasoning(std::vector<Message>& messages, int64_t turns) {
    bool is_counted = false;
    for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
        if (message->role == "user") is_counted = false;
        if (message->role != "assistant") continue;
        if (!is_counted) turns--;
        is_counted = true;
        if (turns < 0) message->reasoning.clear();
    }
}

static void read_context_management(const Fields& f, Query* query) {
    note_unknown(f, {"edits"}, query);
    for (const Fields& edit : objects(f, "edits")) {
        const std::string type = text(edit, "type");
        expect(edit, type.starts_with("clear_thinking_"), "type",
               strf("is %.40s, which is not supported; leave it out", type.c_str()));
        query->chat.clear_thinking = false;  // this edit decides instead
        if (!has(edit, "keep"))
            clear_reasoning(query->chat.messages, 1);
        else if ((*edit.object)["keep"] != "all" && text(section(edit, "keep"), "type") != "all")
            clear_reasoning(query->chat.messages, integer(section(edit, "keep"), "value", 1, INT32_MAX));
    }
}

// An assistant's message at the end is the beginning of the answer, unless it calls a tool.
static void read_prefill(ChatRequest& chat) {
    if (chat.messages.empty()) return;
    const Message& last = chat.messages.back();
    if (last.role != "assistant" || !last.tool_calls.empty()) return;
    const bool is_empty = last.reasoning.empty() && (last.content.empty() || last.content[0].empty());
    chat.continue_final_message = !is_empty;
    if (is_empty) chat.messages.pop_back();
}

static void read_request(const Fields& f, Query* query) {
    read_common(f, "stop_sequences",
                {"messages", "system", "tools", "tool_choice", "output_format", "context_management"}, query);
    ChatRequest& chat = query->chat;
    if (has(f, "system")) chat.messages.push_back({"system", {read_text(f, "system")}});
    drop_billing_line(chat);
    expect(f, has(f, "messages"), "messages", "is missing");
    const std::vector<Fields> messages = objects(f, "messages");
    for (const Fields& message : messages) read_message(message, chat.messages);
    read_prefill(chat);
    chat.tools = read_tools(f, query);
    read_tool_choice(section(f, "tool_choice"), query);
    const Fields config = section(f, "output_config");
    note_unknown(config, {"effort", "format"}, query);
    read_format(has(config, "format") ? section(config, "format") : section(f, "output_format"), chat);
    read_context_management(section(f, "context_management"), query);

    chat.thinking = query->must_think;  // in this API, reasoning is off unless requested
    read_reasoning(f, query);
    if (has(f, "thinking") && !chat.thinking) return;
    for (const Fields& message : messages) read_effort(section(message, "output_config"), "effort", query);
}

// ---- Replies

static std::string refusal(const Refusal& r) {
    const char* type = r.status == 401   ? "authentication_error"
                       : r.status == 403 ? "permission_error"
                       : r.status == 404 ? "not_found_error"
                       : r.status == 413 ? "request_too_large"
                       : r.status == 429 ? "rate_limit_error"
                       : r.status >= 500 ? "api_error"
                                         : "invalid_request_error";
    return dump_json({{"type", "error"}, {"error", {{"type", type}, {"message", r.message}}}});
}

static Json usage(const Reply& reply) {
    const Usage u = total_usage(reply);
    return {{"input_tokens", u.prompt - u.cached},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", u.cached},
            {"output_tokens", u.generated},
            {"output_tokens_details", {{"thinking_tokens", u.reasoning}}}};
}

static Json ending(const Reply& reply) {
    const ChoiceState& choice = reply.choices[0];
    const bool is_cut = is_cut_short(choice), is_stopped = choice.stop_string && !is_cut;
    const char* reason = is_stopped                                    ? "stop_sequence"
                         : choice.statistics.finish == Finish::context ? "model_context_window_exceeded"
                         : is_cut                                      ? "max_tokens"
                         : choice.calls > 0                            ? "tool_use"
                                                                       : "end_turn";
    return {{"stop_reason", reason}, {"stop_sequence", is_stopped ? Json(*choice.stop_string) : Json()}};
}

static Json empty_message(const Reply& reply) {
    return {{"id", "msg_" + reply.id},  {"type", "message"},        {"role", "assistant"},
            {"model", reply.model},     {"content", Json::array()}, {"stop_reason", nullptr},
            {"stop_sequence", nullptr}, {"usage", usage(reply)}};
}

// Clients drop a thinking block that has no signature. Reasoning that is hidden travels in it.
static std::string signature(const Reply& reply, const ReplyBlock& block) {
    return pack_reasoning(reply.query->hides_reasoning ? block.text : "");
}

// For an open block, this is the empty form that starts it in a stream.
static Json block_json(const Reply& reply, const ReplyBlock& block) {
    if (block.kind == PartKind::content) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == PartKind::reasoning)
        return {{"type", "thinking"},
                {"thinking", reply.query->hides_reasoning ? "" : block.text},
                {"signature", block.is_open ? "" : signature(reply, block)}};
    return {{"type", "tool_use"},
            {"id", block.call_id},
            {"name", block.name},
            {"input", block.is_open ? Json::object() : Json::parse(block.text)}};
}

static std::string whole(Reply& reply, std::span<const Delta> answers) {
    const BlockEvents silent = {"toolu"};
    write_blocks(reply, answers[0], silent);
    close_block(reply, silent);
    Json message = empty_message(reply);
    for (const ReplyBlock& block : reply.blocks) message["content"].push_back(block_json(reply, block));
    message.update(ending(reply));
    return dump_json(message);
}

static std::string block_event(const Reply& reply, const std::string& type, Json fields = Json::object()) {
    fields["index"] = reply.blocks.size() - 1;
    return typed_event("content_block_" + type, fields);
}

static std::string block_delta(const Reply& reply, const char* type, const char* key,
                               const std::string& text) {
    return block_event(reply, "delta", {{"delta", {{"type", type}, {key, text}}}});
}

static std::string add_to_block(Reply& reply, const std::string& text, std::span<const TokenLogprobs> = {}) {
    const PartKind kind = reply.blocks.back().kind;
    if (kind == PartKind::content) return block_delta(reply, "text_delta", "text", text);
    if (kind == PartKind::call_begin) return block_delta(reply, "input_json_delta", "partial_json", text);
    const bool is_hidden = reply.query->hides_reasoning && !text.empty();
    return is_hidden ? "" : block_delta(reply, "thinking_delta", "thinking", text);
}

static std::string stop_block(Reply& reply) {
    const ReplyBlock& block = reply.blocks.back();
    const bool is_signed = block.kind == PartKind::reasoning;
    return (is_signed ? block_delta(reply, "signature_delta", "signature", signature(reply, block)) : "") +
           block_event(reply, "stop");
}

constexpr BlockEvents kEvents = {
    .call_prefix = "toolu",
    .open =
        [](Reply& r) {
            return block_event(r, "start", {{"content_block", block_json(r, r.blocks.back())}});
        },
    .add = add_to_block,
    .close = stop_block,
};

// Claude Code counts an empty delta as progress, but not a ping. A delta needs an open block, so after a long
// wait this opens the kind of block that most likely comes next.
static std::string heartbeat(Reply& reply, double silent_seconds) {
    constexpr double kPingsOnlySeconds = 3;
    std::string events = typed_event("ping", Json::object());
    if (reply.blocks.empty() || !reply.blocks.back().is_open) {
        if (silent_seconds < kPingsOnlySeconds) return events;
        const bool reasons = reply.blocks.empty() && reply.starts_in_reasoning;
        events += open_block(reply, {reasons ? PartKind::reasoning : PartKind::content}, kEvents);
    }
    return events + add_to_block(reply, "");
}

static std::string last_events(Reply& reply) {
    const std::string closing = close_block(reply, kEvents);
    return closing + typed_event("message_delta", {{"delta", ending(reply)}, {"usage", usage(reply)}}) +
           typed_event("message_stop", Json::object());
}

const Api kAnthropicMessages = {
    .read = read_request,
    .refusal = refusal,
    .whole = whole,
    .begin =
        [](Reply& reply) {
            return typed_event("message_start", {{"message", empty_message(reply)}});
        },
    .delta = [](Reply& reply, const Delta& delta) { return write_blocks(reply, delta, kEvents); },
    .heartbeat = heartbeat,
    .end = last_events,
    .failure = [](Reply&, const Refusal& r) { return "event: error\ndata: " + refusal(r) + "\n\n"; },
};

}  // namespace spillway
