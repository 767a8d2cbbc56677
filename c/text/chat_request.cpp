// A chat request, from the JSON of OpenAI's chat completions.
#include <set>

#include "text/chat.h"
#include "text/json_list.h"

namespace spillway {

std::string unseen_content(std::string_view type) {
    const char* what = "attachment";
    for (const char* kind : {"file", "document", "image", "audio", "video"})
        if (type.find(kind) != type.npos) what = kind;
    return strf("[%s left out: this model reads only text]", what);
}

// Null if the field is absent.
static const Json& member(const Fields& f, const char* key) {
    static const Json kNull;
    return has(f, key) ? (*f.object)[key] : kNull;
}

// Mistral's clients send reasoning as a part, which holds a text or parts of its own.
static void read_thinking_part(const Fields& part, Message* message) {
    if (!message->reasoning.empty()) return;
    if (!member(part, "thinking").is_array()) {
        message->reasoning = text(part, has(part, "thinking") ? "thinking" : "text", "");
        return;
    }
    for (const Fields& inner : objects(part, "thinking")) message->reasoning += text(inner, "text", "");
}

static void read_part(const Fields& part, Message* message) {
    const std::string type = text(part, "type", has(part, "text") ? "text" : nullptr);
    if (type == "text" || type == "input_text" || type == "output_text")
        message->content.push_back(text(part, "text", ""));
    else if (type == "refusal")
        message->content.push_back(text(part, "refusal", ""));
    else if (type == "thinking" || type == "reasoning")
        read_thinking_part(part, message);
    else if (type != "redacted_thinking")
        message->content.push_back(unseen_content(type));
}

static void read_content(const Fields& f, Message* message) {
    const Json& content = member(f, "content");
    if (content.is_array()) {
        for (size_t i = 0; i < content.size(); i++) {
            if (content[i].is_string()) {
                message->content.push_back(content[i]);
                continue;
            }
            expect(f, content[i].is_object(), "content", "must hold texts or objects");
            if (content[i].is_object())
                read_part({&content[i], f.source + strf("content[%zu].", i), f.status}, message);
        }
    } else if (message->role == "tool" && !content.is_null() && !content.is_string()) {
        message->content = {dump_json(content)};
    } else if (content.is_object()) {
        read_part(section(f, "content"), message);
    } else if (has(f, "content") || has(f, "refusal")) {
        message->content.push_back(text(f, has(f, "content") ? "content" : "refusal"));
    }
}

static ToolCall read_call(const std::string& id, const Fields& function) {
    const char* key = has(function, "input") ? "input" : "arguments";  // the former in a custom tool's call
    const Json& arguments = member(function, key);
    const bool is_text = arguments.is_string() || arguments.is_null();
    return {id, text(function, "name"), is_text ? text(function, key, "") : dump_json(arguments)};
}

// Keeps only the tools of type "function". Other types would be run by a vendor's servers.
static Json read_functions(const Fields& f) {
    Json functions = Json::array();
    for (const Fields& tool : objects(f, "tools"))
        if (text(tool, "type", "function") == "function") functions.push_back(*tool.object);
    return functions;
}

static Message read_message(const Fields& f, Json* all_tools) {
    const std::string role = text(f, "role");
    Message message = {
        .role = role == "developer"  ? "system"
                : role == "function" ? "tool"
                                     : role,
        .reasoning = text(f, has(f, "reasoning_content") ? "reasoning_content" : "reasoning", ""),
        .name = text(f, "name", ""),
        .tool_call_id = text(f, "tool_call_id", "")};
    read_content(f, &message);
    for (const Fields& call : objects(f, "tool_calls"))
        message.tool_calls.push_back(
            read_call(text(call, "id", ""), section(call, has(call, "custom") ? "custom" : "function")));
    if (has(f, "function_call")) message.tool_calls.push_back(read_call("", section(f, "function_call")));
    if (const Json tools = read_functions(f); !tools.empty()) {
        message.tools = dump_json(tools);
        all_tools->insert(all_tools->end(), tools.begin(), tools.end());
    }
    return message;
}

static std::string function_name(const Fields& f) {
    return text(has(f, "function") ? section(f, "function") : f, "name", "");
}

static void keep_allowed_tools(const Fields& allowed, Json* tools) {
    std::set<std::string> names;
    for (const Fields& tool : objects(allowed, "tools")) names.insert(function_name(tool));
    std::erase_if(tools->get_ref<Json::array_t&>(), [&](const Json& tool) {
        return !names.contains(function_name({&tool, "tools[].", allowed.status}));
    });
}

// tool_choice is a mode such as "auto", an object whose type is that mode, one function, or allowed_tools: a
// subset of the tools with a mode.
static void read_tool_choice(const Fields& f, ChatRequest* request, Json* tools) {
    const bool is_object = member(f, "tool_choice").is_object();
    std::string word =
        is_object ? text(section(f, "tool_choice"), "type", "function") : text(f, "tool_choice", "auto");
    if (is_object && word == "allowed_tools") {
        const Fields allowed = section(section(f, "tool_choice"), "allowed_tools");
        expect(f, allowed.object != nullptr, "tool_choice", "has no allowed_tools");
        keep_allowed_tools(allowed, tools);
        word = text(allowed, "mode", "auto");
    } else if (is_object && word == "function") {
        request->required_tool = function_name(section(f, "tool_choice"));
        expect(f, !request->required_tool.empty(), "tool_choice", "names no function");
        word = "required";
    }
    request->tool_choice = word == "required" || word == "any" ? ToolChoice::required
                           : word == "none"                    ? ToolChoice::none
                                                               : ToolChoice::automatic;
    expect(f, word == "auto" || request->tool_choice != ToolChoice::automatic, "tool_choice",
           "must be auto, required, none or a function");
}

// OpenAI wraps the schema in json_schema, and llama.cpp takes it beside either type.
static void read_response_format(const Fields& f, ChatRequest* request) {
    const std::string type = text(f, "type");
    if (type == "text") return;
    expect(f, type == "json_object" || type == "json_schema", "type",
           "must be text, json_object or json_schema");
    const Fields wrapper = has(f, "schema") ? f : section(f, "json_schema");
    const bool is_bare = has(wrapper, "type") && !has(wrapper, "schema");
    const Fields schema = is_bare ? wrapper : section(wrapper, "schema");
    expect(wrapper, schema.object || type == "json_object", "schema", "is missing");
    request->response_format = schema.object ? ResponseFormat::json_schema : ResponseFormat::json_object;
    if (schema.object) request->response_schema = dump_json(*schema.object);
}

// These may stand at the top of a request or among the template's variables.
static void read_switches(const Fields& f, ChatRequest* request) {
    for (const char* key : {"thinking_effort", "reasoning_effort"})
        if (has(f, key)) request->reasoning_effort = text(f, key);
    if (has(f, "clear_thinking")) request->clear_thinking = boolean(f, "clear_thinking", false);
    request->continue_final_message = boolean(f, "continue_final_message", request->continue_final_message);
    request->generation_prompt = boolean(f, "add_generation_prompt", request->generation_prompt);
}

ChatRequest chat_request_read(const Fields& f) {
    ChatRequest request;
    expect(f, has(f, "messages"), "messages", "is missing");
    Json tools = read_functions(f);
    for (const Fields& message : objects(f, "messages")) {
        request.messages.push_back(read_message(message, &tools));
        // DeepSeek's and Moonshot's ways to ask for a prefill.
        request.continue_final_message =
            boolean(message, "prefix", false) || boolean(message, "partial", false);
    }
    read_tool_choice(f, &request, &tools);
    if (!tools.empty()) request.tools = dump_json(tools);
    if (has(f, "response_format")) read_response_format(section(f, "response_format"), &request);

    const Fields kwargs = section(f, "chat_template_kwargs");
    read_switches(kwargs, &request);
    read_switches(f, &request);
    if (kwargs.object) {
        Json others = *kwargs.object;
        others.erase("reasoning_effort");
        request.template_kwargs = dump_json(others);
    }
    return request;
}

Status chat_request_parse(std::string_view json_line, ChatRequest* request) {
    Json json;
    TRY(parse_json(json_line, "the request", &json));
    Status status;
    const Fields f = fields_of(json, "the request", &status);
    *request = chat_request_read(f);
    const Fields kwargs = section(f, "chat_template_kwargs");
    for (const Fields& where : {kwargs, f})
        for (const char* key : {"enable_thinking", "thinking"})
            request->thinking = boolean(where, key, request->thinking);
    TRY(status);

    Json variables = kwargs.object ? *kwargs.object : Json::object();
    for (const char* key : {"messages", "tools", "chat_template_kwargs"}) json.erase(key);
    variables.update(json);
    request->template_kwargs = dump_json(variables);
    return {};
}

}  // namespace spillway
