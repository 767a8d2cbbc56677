// The chat formats of the small models: ChatML, Qwen3, Llama 3 and Granite 3.
#include "text/render.h"
#include "text/unicode.h"

namespace spillway {

namespace {

struct Turn {
    std::string_view role;
    std::string text;
    std::string_view reasoning = {};
    std::span<const ToolCall> calls = {};
};

}  // namespace

// Qwen's wording, which every ChatML model gets.
constexpr std::string_view kBeforeTools =
    "# Tools\n\n"
    "You may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n"
    "<tools>\n";

// A token where the tokenizer has one, and else text.
static void put_tag(PromptWriter& w, const char* tag) {
    if (find_control(w.tokenizer, tag) == kNoToken)
        put_text(w, tag);
    else
        put_marker(w, tag);
}

static void put_block(PromptWriter& w, const char* open, std::string_view text, const char* close) {
    put_tag(w, open);
    put_text(w, "\n" + std::string(text) + "\n");
    put_tag(w, close);
}

static void put_tools(PromptWriter& w, std::span<const std::string> tools) {
    put_text(w, kBeforeTools);
    for (const std::string& tool : tools) put_text(w, tool + '\n');
    put_text(
        w,
        "</tools>\n\nFor each function call, return a json object with function name and arguments within ");
    put_tag(w, "<tool_call>");
    put_tag(w, "</tool_call>");
    put_text(w, " XML tags:\n");
    put_block(w, "<tool_call>", R"({"name": <function-name>, "arguments": <args-json-object>})",
              "</tool_call>");
}

static void put_calls(PromptWriter& w, const Turn& turn) {
    for (const ToolCall& call : turn.calls) {
        if (!turn.text.empty() || &call != turn.calls.data()) put_text(w, "\n");
        put_block(w, "<tool_call>", spell_call(call.name, call.arguments), "</tool_call>");
    }
}

static void open_chatml(PromptWriter& w, std::string_view role) {
    if (role == "user") begin_user_turn(w);
    put_marker(w, "<|im_start|>");
    put_text(w, role);
    put_text(w, "\n");
}

static std::string_view skip_newlines(std::string_view text) {
    while (text.starts_with('\n')) text.remove_prefix(1);
    return text;
}

static void put_think(PromptWriter& w, std::string_view reasoning) {
    while (reasoning.ends_with('\n')) reasoning.remove_suffix(1);
    put_marker(w, "<think>");
    put_text(w, "\n" + std::string(skip_newlines(reasoning)) + "\n");
    put_marker(w, "</think>");
    put_text(w, "\n\n");
}

// Results that follow each other share a user turn. Qwen3 keeps its reasoning only after the user's last one.
static void put_chatml_turns(PromptWriter& w, const std::vector<Turn>& turns, bool is_qwen3,
                             std::span<const std::string> tools) {
    size_t last_query = turns.size();
    for (size_t i = 0; i < turns.size() && is_qwen3; i++)
        if (turns[i].role == "user") last_query = i;
    const auto is_result = [&](size_t i) { return i < turns.size() && turns[i].role == "tool"; };

    for (size_t i = 0; i < turns.size(); i++) {
        const Turn& turn = turns[i];
        const bool thinks =
            turn.role == "assistant" && i > last_query && (i + 1 == turns.size() || !turn.reasoning.empty());
        if (!is_result(i) || !is_result(i - 1)) open_chatml(w, is_result(i) ? "user" : turn.role);
        if (thinks) put_think(w, turn.reasoning);
        if (is_result(i))
            put_block(w, "<tool_response>", turn.text, "</tool_response>");
        else
            put_text(w, thinks ? skip_newlines(turn.text) : turn.text);
        put_calls(w, turn);
        if (i == 0 && !tools.empty()) {
            put_text(w, turn.text.empty() ? "" : "\n\n");
            put_tools(w, tools);
        }
        if (!is_result(i) || !is_result(i + 1)) put_marker(w, "<|im_end|>");
        put_text(w, "\n");
    }
}

static Status render_chatml(PromptWriter& w, ChatStyle style, std::vector<Turn> turns,
                            const ChatRequest& request) {
    std::vector<std::string> tools;
    TRY(offered_tools(request, ToolEncoding::whole, &tools));
    if (!tools.empty() && turns[0].role != "system") turns.insert(turns.begin(), {"system", ""});
    put_chatml_turns(w, turns, style != ChatStyle::chatml, tools);
    end_turns(w);
    if (!request.generation_prompt) return {};
    open_chatml(w, "assistant");
    if (style == ChatStyle::qwen3 && !request.thinking) put_think(w, "");
    if (style != ChatStyle::qwen3_thinking) return {};
    put_marker(w, "<think>");
    put_text(w, "\n");
    return {};
}

static void open_llama3(PromptWriter& w, std::string_view role) {
    put_marker(w, "<|start_header_id|>");
    put_text(w, role);
    put_marker(w, "<|end_header_id|>");
    put_text(w, "\n\n");
}

static void render_llama3(PromptWriter& w, const std::vector<Turn>& turns, bool generation_prompt,
                          std::string_view system_header) {
    put_marker(w, "<|begin_of_text|>");
    for (const Turn& turn : turns) {
        open_llama3(w, turn.role);
        if (&turn == &turns.front()) put_text(w, system_header);
        put_text(w, trim_spaces(turn.text));
        put_marker(w, "<|eot_id|>");
    }
    if (generation_prompt) open_llama3(w, "assistant");
}

static void open_granite(PromptWriter& w, std::string_view role) {
    put_marker(w, "<|start_of_role|>");
    put_text(w, role);
    put_marker(w, "<|end_of_role|>");
}

static void render_granite(PromptWriter& w, const std::vector<Turn>& turns, bool generation_prompt) {
    for (const Turn& turn : turns) {
        open_granite(w, turn.role);
        put_text(w, turn.text);
        put_marker(w, "<|end_of_text|>");
        put_text(w, "\n");
    }
    if (generation_prompt) open_granite(w, "assistant");
}

Status render_small(PromptWriter& w, const ChatFormat& format, const ChatRequest& request) {
    if (!request.reasoning_effort.empty()) return refuse_field("reasoning_effort");
    std::vector<Turn> turns;
    const bool needs_system = !format.default_system.empty() || !format.system_header.empty();
    if (needs_system && request.messages[0].role != "system")
        turns.push_back({"system", format.default_system});
    for (const Message& message : request.messages)
        turns.push_back({message.role, joined_content(message), message.reasoning, message.tool_calls});
    if (is_chatml(format.style)) return render_chatml(w, format.style, std::move(turns), request);

    if (!request.tools.empty()) return refuse_field("tools");
    for (const Turn& turn : turns) {
        if (!turn.calls.empty()) return refuse_field("tool_calls");
        if (turn.role == "tool") return refuse_field("a tool message");
    }
    if (format.style == ChatStyle::llama3)
        render_llama3(w, turns, request.generation_prompt, format.system_header);
    else
        render_granite(w, turns, request.generation_prompt);
    return {};
}

}  // namespace spillway
