// A chat request, from the JSON of OpenAI's chat completions.
#include "text/chat.h"
#include "text/json_list.h"

namespace spillway {

static std::vector<std::string> read_content(const Fields& message) {
    if (!has(message, "content")) return {};
    if (!(*message.object)["content"].is_array()) return {text(message, "content")};
    std::vector<std::string> parts;
    for (const Fields& part : objects(message, "content")) {
        const std::string type = text(part, "type");
        expect(part, type == "text", "type", strf("is %.40s; only text is supported", type.c_str()));
        parts.push_back(text(part, "text"));
    }
    return parts;
}

static ToolCall read_call(const Fields& call) {
    const Fields function = section(call, "function");
    const bool parsed = has(function, "arguments") && (*function.object)["arguments"].is_object();
    return {
        .id = text(call, "id", ""),
        .name = text(function, "name"),
        .arguments = parsed ? dump_json((*function.object)["arguments"]) : text(function, "arguments", "")};
}

static Message read_message(const Fields& f) {
    Message message = {
        .role = text(f, "role"),
        .content = read_content(f),
        .reasoning = text(f, has(f, "reasoning_content") ? "reasoning_content" : "reasoning", ""),
        .name = text(f, "name", ""),
        .tool_call_id = text(f, "tool_call_id", "")};
    for (const Fields& call : objects(f, "tool_calls")) message.tool_calls.push_back(read_call(call));
    return message;
}

static ToolChoice read_tool_choice(const Fields& f) {
    if (has(f, "tool_choice") && (*f.object)["tool_choice"].is_object()) return ToolChoice::required;
    const std::string choice = text(f, "tool_choice", "auto");
    if (choice == "required") return ToolChoice::required;
    if (choice == "none") return ToolChoice::none;
    expect(f, choice == "auto", "tool_choice", "must be auto, required, none or a function");
    return ToolChoice::automatic;
}

static void read_response_format(const Fields& f, ChatRequest* request) {
    const std::string type = text(f, "type");
    if (type == "json_object") {
        request->response_format = ResponseFormat::json_object;
    } else if (type == "json_schema") {
        const Fields wrapper = section(f, "json_schema"), schema = section(wrapper, "schema");
        expect(wrapper, schema.object != nullptr, "schema", "is missing");
        request->response_format = ResponseFormat::json_schema;
        if (schema.object) request->response_schema = dump_json(*schema.object);
    } else {
        expect(f, type == "text", "type", "must be text, json_object or json_schema");
    }
}

ChatRequest chat_request_read(const Fields& f) {
    ChatRequest request = {.reasoning_effort = text(f, "reasoning_effort", ""),
                           .tool_choice = read_tool_choice(f),
                           .generation_prompt = boolean(f, "add_generation_prompt", true)};
    if (request.tool_choice == ToolChoice::required && (*f.object)["tool_choice"].is_object())
        request.required_tool = text(section(section(f, "tool_choice"), "function"), "name");
    expect(f, has(f, "messages"), "messages", "is missing");
    for (const Fields& message : objects(f, "messages")) request.messages.push_back(read_message(message));
    if (!objects(f, "tools").empty()) request.tools = dump_json((*f.object)["tools"]);
    if (has(f, "clear_thinking")) request.clear_thinking = boolean(f, "clear_thinking", false);
    if (has(f, "response_format")) read_response_format(section(f, "response_format"), &request);
    return request;
}

Status chat_request_parse(std::string_view json_line, ChatRequest* request) {
    Json json;
    TRY(parse_json(json_line, "the request", &json));
    Status status;
    const Fields f = fields_of(json, "the request", &status);
    *request = chat_request_read(f);
    request->thinking = boolean(f, "thinking", true);
    return status;
}

}  // namespace spillway
