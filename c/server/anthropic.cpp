// Anthropic's /v1/messages.
#include "server/api.h"
#include "text/json_list.h"

namespace spillway {

// ---- Requests

static void append_text(Message& message, const std::string& more) {
    if (message.content.empty())
        message.content.push_back(more);
    else
        message.content[0] += "\n\n" + more;
}

static void refuse_block(const Fields& block) {
    expect(block, false, "type", strf("is %.40s, which is not supported here", text(block, "type").c_str()));
}

// A string, or a list of text blocks.
static Message read_text(const Fields& f, const char* key, const char* role) {
    if (!has(f, key) || !(*f.object)[key].is_array()) return {role, {text(f, key, "")}};
    Message message = {role};
    for (const Fields& block : objects(f, key)) {
        if (text(block, "type") != "text") refuse_block(block);
        append_text(message, text(block, "text"));
    }
    return message;
}

// Each result of a tool becomes a message, ahead of the text that came with it.
static void read_message(const Fields& f, std::vector<Message>& messages) {
    Message message = {text(f, "role")};
    const bool is_assistant = message.role == "assistant";
    expect(f, is_assistant || message.role == "user" || message.role == "system", "role",
           "must be user or assistant");
    if (!has(f, "content") || !(*f.object)["content"].is_array())
        return messages.push_back({message.role, {text(f, "content")}});
    for (const Fields& block : objects(f, "content")) {
        const std::string type = text(block, "type");
        if (type == "text") {
            append_text(message, text(block, "text"));
        } else if (type == "thinking" && is_assistant) {
            message.reasoning += text(block, "thinking");
        } else if (type == "tool_use" && is_assistant) {
            const Json* input = section(block, "input").object;
            message.tool_calls.push_back(
                {text(block, "id"), text(block, "name"), input ? dump_json(*input) : "{}"});
        } else if (type == "tool_result" && !is_assistant) {
            messages.push_back(read_text(block, "content", "tool"));
            Message& result = messages.back();
            result.tool_call_id = text(block, "tool_use_id");
            if (boolean(block, "is_error", false)) result.content.insert(result.content.begin(), "Error: ");
        } else if (type != "redacted_thinking") {  // which only its maker can read
            refuse_block(block);
        }
    }
    if (is_assistant || !message.content.empty()) messages.push_back(std::move(message));
}

// The formats were trained on tools in OpenAI's shape.
static std::string read_tools(const Fields& f) {
    Json tools;
    for (const Fields& tool : objects(f, "tools")) {
        if (text(tool, "type", "custom") != "custom") refuse_block(tool);
        refuse_others(tool, {"type", "name", "description", "input_schema", "input_examples", "strict",
                             "cache_control", "eager_input_streaming", "defer_loading"});
        expect(tool, !boolean(tool, "defer_loading", false), "defer_loading",
               "is not supported; leave it out");
        Json function = {{"name", text(tool, "name")}};
        if (has(tool, "description")) function["description"] = text(tool, "description");
        if (const Json* schema = section(tool, "input_schema").object) function["parameters"] = *schema;
        if (has(tool, "input_examples")) function["input_examples"] = (*tool.object)["input_examples"];
        if (boolean(tool, "strict", false)) function["strict"] = true;
        tools.push_back({{"type", "function"}, {"function", std::move(function)}});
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

static void read_output_config(const Fields& f, ChatRequest& chat) {
    refuse_others(f, {"effort", "format"});
    const std::string effort = text(f, "effort", "high");
    if (effort != "high") chat.reasoning_effort = effort;  // the API defines high as what is done unasked
    if (!has(f, "format")) return;
    const Fields format = section(f, "format");
    const Json* schema = section(format, "schema").object;
    expect(format, text(format, "type") == "json_schema" && schema, "type",
           "must be json_schema, with a schema");
    chat.response_format = ResponseFormat::json_schema;
    if (schema) chat.response_schema = dump_json(*schema);
}

// Drops the reasoning of all but the last `turns` answers. An answer goes on through the results of its
// calls.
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
    refuse_others(f, {"edits"});
    for (const Fields& edit : objects(f, "edits")) {
        if (text(edit, "type") != "clear_thinking_20251015") refuse_block(edit);
        if (is_glm(query->style)) query->chat.clear_thinking = false;  // this edit decides instead
        if (!has(edit, "keep"))
            clear_reasoning(query->chat.messages, 1);
        else if ((*edit.object)["keep"] != "all" && text(section(edit, "keep"), "type") != "all")
            clear_reasoning(query->chat.messages, integer(section(edit, "keep"), "value", 1, INT32_MAX));
    }
}

static void read_request(const Fields& f, Query* query) {
    read_common(f, "stop_sequences",
                {"messages", "stop_sequences", "system", "tools", "tool_choice", "thinking", "output_config",
                 "max_tokens", "context_management"},
                query);
    ChatRequest& chat = query->chat;
    if (has(f, "system")) chat.messages = {read_text(f, "system", "system")};
    drop_billing_line(chat);
    expect(f, has(f, "messages"), "messages", "is missing");
    for (const Fields& message : objects(f, "messages")) read_message(message, chat.messages);
    expect(f, chat.messages.empty() || chat.messages.back().role != "assistant", "messages",
           "must end with a user message: an answer cannot be prefilled");
    chat.tools = read_tools(f);
    read_tool_choice(section(f, "tool_choice"), query);
    read_output_config(section(f, "output_config"), chat);
    read_context_management(section(f, "context_management"), query);
    chat.thinking = must_think(query->style);
    if (has(f, "thinking")) read_thinking(section(f, "thinking"), query);
    query->max_tokens = std::min(query->max_tokens, integer(f, "max_tokens", 1, INT64_MAX, INT64_MAX));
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

static Json usage(const Statistics& s) {
    return {{"input_tokens", s.prompt_tokens - s.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", s.cached_tokens},
            {"output_tokens", s.generated_tokens}};
}

static Json ending(const Reply& reply) {
    const Finish finish = reply.statistics.finish;
    const char* reason = reply.stop_string           ? "stop_sequence"
                         : finish == Finish::length  ? "max_tokens"
                         : finish == Finish::context ? "model_context_window_exceeded"
                         : reply.calls > 0           ? "tool_use"
                                                     : "end_turn";
    return {{"stop_reason", reason},
            {"stop_sequence", reply.stop_string ? Json(*reply.stop_string) : Json()}};
}

static Json empty_message(const Reply& reply) {
    return {{"id", "msg_" + reply.id},  {"type", "message"},
            {"role", "assistant"},      {"model", reply.model},
            {"content", Json::array()}, {"stop_reason", nullptr},
            {"stop_sequence", nullptr}, {"usage", usage(reply.statistics)}};
}

// Clients drop a thinking block that has no signature. It is not checked when it comes back.
constexpr const char* kSignature = "unsigned";

// Calls `add(empty block, text)` for each part of a piece. The block is null if the last one goes on.
static void for_each_part(Reply& reply, const ReplyPiece& piece,
                          const std::function<void(Json, const std::string&)>& add) {
    const auto part = [&](Block kind, Json block, const std::string& text) {
        const bool is_new = std::exchange(reply.block, kind) != kind || kind == Block::call;
        add(is_new ? std::move(block) : Json(), text);
    };
    if (!piece.reasoning.empty())
        part(Block::reasoning, {{"type", "thinking"}, {"thinking", ""}, {"signature", kSignature}},
             piece.reasoning);
    if (!piece.content.empty()) part(Block::content, {{"type", "text"}, {"text", ""}}, piece.content);
    for (const ToolCall& call : piece.calls) {
        part(Block::call,
             {{"type", "tool_use"},
              {"id", call_id("toolu", reply)},
              {"name", call.name},
              {"input", Json::object()}},
             call.arguments);
        reply.calls++;
    }
}

static const char* text_key(Block block) { return block == Block::reasoning ? "thinking" : "text"; }

static std::string whole(Reply& reply, std::span<const Delta> deltas) {
    Json message = empty_message(reply), &blocks = message["content"];
    for (const Delta& delta : deltas)
        for_each_part(reply, delta.piece, [&](Json block, const std::string& text) {
            if (!block.is_null()) blocks.push_back(std::move(block));
            if (reply.block == Block::call)
                blocks.back()["input"] = Json::parse(text);
            else
                blocks.back()[text_key(reply.block)].get_ref<std::string&>() += text;
        });
    message.update(ending(reply));
    return dump_json(message);
}

static std::string event(const std::string& type, const Json& fields = Json::object()) {
    Json data = {{"type", type}};
    data.update(fields);
    return "event: " + type + "\ndata: " + dump_json(data) + "\n\n";
}

static std::string stop_block(const Reply& reply) {
    return reply.blocks > 0 ? event("content_block_stop", {{"index", reply.blocks - 1}}) : "";
}

static std::string delta_events(Reply& reply, const Delta& delta) {
    std::string events;
    const auto add = [&](const std::string& type, const char* key, const std::string& text) {
        events += event("content_block_delta",
                        {{"index", reply.blocks - 1}, {"delta", {{"type", type + "_delta"}, {key, text}}}});
    };
    for_each_part(reply, delta.piece, [&](Json block, const std::string& text) {
        if (!block.is_null()) {
            events += stop_block(reply);
            events += event("content_block_start",
                            {{"index", reply.blocks++}, {"content_block", std::move(block)}});
        }
        if (reply.block == Block::call)
            add("input_json", "partial_json", text);
        else
            add(text_key(reply.block), text_key(reply.block), text);
    });
    return events;
}

static std::string last_events(Reply& reply) {
    return stop_block(reply) +
           event("message_delta", {{"delta", ending(reply)}, {"usage", usage(reply.statistics)}}) +
           event("message_stop");
}

const Api kAnthropicMessages = {
    .read = read_request,
    .refusal = refusal,
    .whole = whole,
    .begin =
        [](Reply& reply) {
            return event("message_start", {{"message", empty_message(reply)}});
        },
    .delta = delta_events,
    .ping = [](Reply&) { return event("ping"); },
    .end = last_events,
    .error_event = "event: error\ndata: ",
};

}  // namespace spillway
