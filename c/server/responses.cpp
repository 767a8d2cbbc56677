// OpenAI's /v1/responses, without stored state: each request brings the whole conversation.
#include "server/api.h"
#include "text/json_list.h"
#include "text/tool_json.h"

namespace spillway {

// ---- Requests

// A string, or a list of parts.
static std::string read_text(const Fields& f, const char* key) {
    const Json& value = field(f, key);
    if (value.is_object()) return dump_json(value);
    if (!value.is_array()) return text(f, key, "");
    Message message = {.content = {""}};
    for (const Fields& part : objects(f, key)) {
        const char* text_key = has(part, "refusal") ? "refusal" : "text";
        append_text(message,
                    has(part, text_key) ? text(part, text_key) : unseen_content(text(part, "type", "")));
    }
    return std::move(message.content[0]);
}

static std::string function_name(const std::string& space, const std::string& name) {
    return space.empty() ? name : space + (space.ends_with("__") ? "" : "__") + name;
}

// Reasoning, text and calls are items of their own, but one message to the model. Reasoning begins a message.
static Message& assistant_turn(std::vector<Message>& messages, bool is_reasoning = false) {
    const bool goes_on =
        !messages.empty() && messages.back().role == "assistant" &&
        (!is_reasoning || (messages.back().content.empty() && messages.back().tool_calls.empty()));
    return goes_on ? messages.back() : messages.emplace_back(Message{"assistant"});
}

static void read_reasoning_item(const Fields& item, std::vector<Message>& messages) {
    std::string reasoning = unpack_reasoning(text(item, "encrypted_content", ""));
    for (const char* key : {"content", "summary"})
        if (reasoning.empty()) reasoning = read_text(item, key);
    if (!reasoning.empty()) assistant_turn(messages, true).reasoning += reasoning;
}

static ToolCall read_call(const Fields& item, bool is_custom) {
    const std::string name = function_name(text(item, "namespace", ""), text(item, "name"));
    const std::string arguments =
        is_custom ? dump_json({{"input", text(item, "input", "")}}) : read_text(item, "arguments");
    return {text(item, "call_id", ""), name, arguments};
}

static void read_item(const Fields& item, std::vector<Message>& messages) {
    const std::string type = text(item, "type", "message");
    const std::string role = type == "message" ? text(item, "role") : "";
    if (role == "assistant") {
        append_text(assistant_turn(messages), read_text(item, "content"));
    } else if (type == "message") {
        messages.push_back({role == "developer" ? "system" : role, {read_text(item, "content")}});
    } else if (type == "reasoning") {
        read_reasoning_item(item, messages);
    } else if (type == "function_call" || type == "custom_tool_call") {
        assistant_turn(messages).tool_calls.push_back(read_call(item, type == "custom_tool_call"));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
        messages.push_back({.role = "tool",
                            .content = {read_text(item, "output")},
                            .tool_call_id = text(item, "call_id", "")});
    } else {  // what only OpenAI's servers can read or run
        const std::string placeholder = strf("[%.40s left out: this model cannot read it]", type.c_str());
        if (type.ends_with("_call"))
            append_text(assistant_turn(messages), placeholder);
        else
            messages.push_back({"user", {placeholder}});
    }
}

static void read_tool(const Fields& tool, const std::string& space, Json& tools, Query* query) {
    const std::string type = text(tool, "type", "function");
    if (type == "namespace" && space.empty()) {
        for (const Fields& inner : objects(tool, "tools")) read_tool(inner, text(tool, "name"), tools, query);
        return;
    }
    if (type != "function" && type != "custom") return note_ignored(query, "tools of type " + type);
    const WrappedTool wrapped = {text(tool, "name"), space, type == "custom"};
    const std::string name = function_name(space, wrapped.name);
    if (wrapped.is_custom || !space.empty()) query->wrapped_tools[name] = wrapped;
    if (!wrapped.is_custom) return add_function(tool, name, field(tool, "parameters"), tools);
    Json schema =
        Json::parse(R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})");
    const Fields format = section(tool, "format");
    if (has(format, "definition"))
        schema["properties"]["input"]["description"] = "Text in this grammar:\n" + text(format, "definition");
    add_function(tool, name, schema, tools);
}

static void read_tool_choice(const Fields& f, Json& tools, Query* query) {
    const Fields object =
        field(f, "tool_choice").is_object() ? section(f, "tool_choice") : Fields{nullptr, "", f.status};
    std::string mode = object.object ? "required" : text(f, "tool_choice", "auto");
    if (field(object, "type") == "allowed_tools") {
        mode = text(object, "mode", "auto");
        Json allowed;
        for (const Fields& named : objects(object, "tools"))
            for (const Json& tool : tools)
                if (tool["function"]["name"] == field(named, "name")) allowed.push_back(tool);
        tools = std::move(allowed);
    } else if (object.object) {
        query->chat.required_tool = text(object, "name");
        query->max_calls = 1;
    }
    expect(f, mode == "auto" || mode == "required" || mode == "none", "tool_choice",
           "must be auto, required, none or a function");
    query->chat.tool_choice = mode == "required" ? ToolChoice::required
                              : mode == "none"   ? ToolChoice::none
                                                 : ToolChoice::automatic;
}

static void read_text_format(const Fields& f, Query* query) {
    note_unknown(f, {"format"}, query);
    const Fields format = section(f, "format");
    const std::string type = text(format, "type", "text");
    expect(format, type == "text" || type == "json_object" || type == "json_schema", "type",
           "must be text, json_object or json_schema");
    if (type == "json_object") query->chat.response_format = ResponseFormat::json_object;
    if (type == "json_schema") read_schema(format, "schema", query->chat);
}

// Instructions and tools are too large to keep for a request that waits, so they are not repeated.
static std::string repeated_settings(const Fields& f, const Query& query) {
    return dump_json({{"instructions", nullptr},
                      {"tools", Json::array()},
                      {"tool_choice", field(f, "tool_choice").is_string() ? field(f, "tool_choice") : "auto"},
                      {"parallel_tool_calls", boolean(f, "parallel_tool_calls", true)},
                      {"temperature", query.sampling.temperature},
                      {"top_p", query.sampling.top_p},
                      {"max_output_tokens", query.max_tokens < INT64_MAX ? Json(query.max_tokens) : Json()},
                      {"metadata", Json::object()},
                      {"previous_response_id", nullptr},
                      {"store", false}});
}

static void read_request(const Fields& f, Query* query) {
    read_common(f, "stop",
                {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "include",
                 "top_logprobs", "truncation", "stream_options"},
                query);
    for (const char* key : {"previous_response_id", "conversation", "prompt"})
        expect(f, !has(f, key), key,
               "needs stored state, which this server has not; send all of it in input");
    ChatRequest& chat = query->chat;
    if (has(f, "instructions")) chat.messages.push_back({"system", {read_text(f, "instructions")}});
    if (field(f, "input").is_array())
        for (const Fields& item : objects(f, "input")) read_item(item, chat.messages);
    else
        chat.messages.push_back({"user", {text(f, "input")}});

    Json tools;
    for (const Fields& tool : objects(f, "tools")) read_tool(tool, "", tools, query);
    read_tool_choice(f, tools, query);
    if (!tools.empty()) chat.tools = dump_json(tools);
    if (!boolean(f, "parallel_tool_calls", true)) query->max_calls = 1;
    read_text_format(section(f, "text"), query);
    read_reasoning(f, query);
    query->alternatives = integer(f, "top_logprobs", 0, kMaxAlternatives, 0);
    query->logprobs = query->alternatives > 0 ||
                      std::ranges::count(texts(f, "include"), "message.output_text.logprobs") > 0;
    query->settings = repeated_settings(f, *query);
}

// ---- Items

// Null for a plain function, and for a block that is no call.
static const WrappedTool* wrapped_tool(const Reply& reply, const ReplyBlock& block) {
    const auto found = reply.query->wrapped_tools.find(block.name);
    return found == reply.query->wrapped_tools.end() ? nullptr : &found->second;
}

static bool is_custom(const Reply& reply, const ReplyBlock& block) {
    const WrappedTool* tool = wrapped_tool(reply, block);
    return tool && tool->is_custom;
}

static std::string item_id(const Reply& reply, const ReplyBlock& block) {
    const char* prefix = block.kind == PartKind::reasoning ? "rs"
                         : block.kind == PartKind::content ? "msg"
                                                           : "fc";
    return strf("%s_%s%td", prefix, reply.id.c_str(), &block - reply.blocks.data());
}

// Clients display the summary, so a request that asks for one gets all the reasoning as its summary.
static bool is_summary(const Reply& reply, const ReplyBlock& block) {
    return block.kind == PartKind::reasoning && reply.query->summarises_reasoning;
}

static bool is_hidden(const Reply& reply, const ReplyBlock& block) {
    return block.kind == PartKind::reasoning && reply.query->hides_reasoning;
}

static Json part_json(const Reply& reply, const ReplyBlock& block) {
    if (block.kind == PartKind::reasoning)
        return {{"type", is_summary(reply, block) ? "summary_text" : "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", logprobs_json(reply, block.logprobs)}};
}

static Json call_json(const Reply& reply, const ReplyBlock& block) {
    const WrappedTool* tool = wrapped_tool(reply, block);
    Json item = {{"type", is_custom(reply, block) ? "custom_tool_call" : "function_call"},
                 {"call_id", block.call_id},
                 {"name", tool ? tool->name : block.name}};
    if (tool && !tool->space.empty()) item["namespace"] = tool->space;
    std::vector<Argument> arguments;
    if (is_custom(reply, block) && split_arguments(block.text, &arguments) && arguments.size() == 1)
        item["input"] = arguments[0].value;
    else
        item[is_custom(reply, block) ? "input" : "arguments"] = block.text;
    return item;
}

// For an open block, this is the empty form that starts the item in a stream.
static Json item_json(const Reply& reply, const ReplyBlock& block) {
    Json item = {{"id", item_id(reply, block)}, {"status", block.is_open ? "in_progress" : "completed"}};
    if (block.kind == PartKind::call_begin) {
        item.update(call_json(reply, block));
        return item;
    }
    if (block.kind == PartKind::content) {
        item.update({{"type", "message"}, {"role", "assistant"}});
    } else {
        item.update({{"type", "reasoning"}, {"summary", Json::array()}});
        if (!block.is_open) item["encrypted_content"] = pack_reasoning(block.text);
    }
    Json& parts = item[is_summary(reply, block) ? "summary" : "content"];
    parts = Json::array();
    if (!block.is_open && !is_hidden(reply, block)) parts.push_back(part_json(reply, block));
    return item;
}

static Json response_json(const Reply& reply, const std::string& status) {
    Json response = {
        {"id", "resp_" + reply.id},      {"object", "response"},    {"created_at", reply.created},
        {"model", reply.model},          {"status", status},        {"error", nullptr},
        {"incomplete_details", nullptr}, {"output", Json::array()}, {"usage", nullptr}};
    response.update(Json::parse(reply.query->settings));
    if (status == "in_progress" || status == "failed") return response;
    if (status == "incomplete") response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    for (const ReplyBlock& block : reply.blocks)
        if (!block.is_abandoned) response["output"].push_back(item_json(reply, block));
    const Usage u = total_usage(reply);
    response["usage"] = {{"input_tokens", u.prompt},
                         {"input_tokens_details", {{"cached_tokens", u.cached}, {"cache_write_tokens", 0}}},
                         {"output_tokens", u.generated},
                         {"output_tokens_details", {{"reasoning_tokens", u.reasoning}}},
                         {"total_tokens", u.prompt + u.generated}};
    return response;
}

static const char* final_status(const Reply& reply) {
    return is_cut_short(reply.choices[0]) ? "incomplete" : "completed";
}

static std::string whole(Reply& reply, std::span<const Delta> answers) {
    const BlockEvents silent = {"call"};
    write_blocks(reply, answers[0], silent);
    close_block(reply, silent);
    return dump_json(response_json(reply, final_status(reply)));
}

// ---- Events

static std::string event(Reply& reply, const std::string& type, Json fields) {
    fields["sequence_number"] = reply.events++;
    return typed_event("response." + type, fields);
}

static std::string status_event(Reply& reply, const std::string& type, const std::string& status) {
    return event(reply, type, {{"response", response_json(reply, status)}});
}

static std::string item_event(Reply& reply, const std::string& step) {
    return event(
        reply, "output_item." + step,
        {{"output_index", reply.blocks.size() - 1}, {"item", item_json(reply, reply.blocks.back())}});
}

// An event about a part of the last item. Hidden reasoning and custom tools have none.
static std::string inner_event(Reply& reply, const std::string& type, Json fields) {
    const ReplyBlock& block = reply.blocks.back();
    if (is_hidden(reply, block) || is_custom(reply, block)) return {};
    fields.update({{"item_id", item_id(reply, block)}, {"output_index", reply.blocks.size() - 1}});
    if (block.kind != PartKind::call_begin)
        fields[is_summary(reply, block) ? "summary_index" : "content_index"] = 0;
    return event(reply, type, std::move(fields));
}

static std::string part_event(Reply& reply, const std::string& step) {
    const ReplyBlock& block = reply.blocks.back();
    if (block.kind == PartKind::call_begin) return {};
    return inner_event(reply, (is_summary(reply, block) ? "reasoning_summary_part." : "content_part.") + step,
                       {{"part", part_json(reply, block)}});
}

static std::string text_event(Reply& reply, const std::string& step, const std::string& text,
                              std::span<const TokenLogprobs> logprobs) {
    const ReplyBlock& block = reply.blocks.back();
    const bool is_call = block.kind == PartKind::call_begin, is_content = block.kind == PartKind::content;
    const char* stem = is_call                    ? "function_call_arguments."
                       : is_content               ? "output_text."
                       : is_summary(reply, block) ? "reasoning_summary_text."
                                                  : "reasoning_text.";
    Json fields = {{step == "delta" ? "delta" : is_call ? "arguments" : "text", text}};
    if (is_content) fields["logprobs"] = logprobs_json(reply, logprobs);
    if (is_call && step == "done") fields["name"] = call_json(reply, block)["name"];
    return inner_event(reply, stem + step, std::move(fields));
}

static std::string open_item(Reply& reply) {
    const std::string added = item_event(reply, "added");
    return added + part_event(reply, "added");
}

// Clients run a call when its item is done, so an abandoned call gets no "done" events.
static std::string close_item(Reply& reply) {
    const ReplyBlock& block = reply.blocks.back();
    if (block.is_abandoned) return {};
    std::string events = text_event(reply, "done", block.text, block.logprobs);
    events += part_event(reply, "done");
    return events + item_event(reply, "done");
}

constexpr BlockEvents kEvents = {
    .call_prefix = "call",
    .open = open_item,
    .add = [](Reply& reply, const std::string& text,
              std::span<const TokenLogprobs> logprobs) { return text_event(reply, "delta", text, logprobs); },
    .close = close_item,
};

static std::string first_events(Reply& reply) {
    const std::string created = status_event(reply, "created", "in_progress");
    return created + status_event(reply, "in_progress", "in_progress");
}

static std::string last_events(Reply& reply) {
    const std::string closing = close_block(reply, kEvents);
    return closing + status_event(reply, final_status(reply), final_status(reply));
}

static std::string failure(Reply& reply, const Refusal& refusal) {
    Json response = response_json(reply, "failed");
    response["error"] = {{"code", refusal.status >= 500 ? "server_error" : "invalid_prompt"},
                         {"message", refusal.message}};
    return event(reply, "failed", {{"response", std::move(response)}});
}

const Api kOpenAiResponses = {
    .read = read_request,
    .refusal = openai_refusal,
    .whole = whole,
    .begin = first_events,
    .delta = [](Reply& reply, const Delta& delta) { return write_blocks(reply, delta, kEvents); },
    .heartbeat = [](Reply& reply, double) { return status_event(reply, "in_progress", "in_progress"); },
    .end = last_events,
    .failure = failure,
};

}  // namespace spillway
