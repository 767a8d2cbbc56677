// The chat formats of the small models: ChatML, Qwen3, Llama 3 and Granite 3.
#include "text/render.h"
#include "text/unicode.h"

namespace spillway {

namespace {

struct Turn {
    std::string_view role;
    std::string text;
    std::string_view reasoning = {};
};

}  // namespace

static void open_chatml(PromptWriter& w, std::string_view role) {
    put_marker(w, "<|im_start|>");
    put_text(w, role);
    put_text(w, "\n");
}

static void close_chatml(PromptWriter& w) {
    put_marker(w, "<|im_end|>");
    put_text(w, "\n");
}

static void render_chatml(PromptWriter& w, const std::vector<Turn>& turns, bool generation_prompt) {
    for (const Turn& turn : turns) {
        open_chatml(w, turn.role);
        put_text(w, turn.text);
        close_chatml(w);
    }
    if (generation_prompt) open_chatml(w, "assistant");
}

static std::string_view skip_newlines(std::string_view text) {
    while (text.starts_with('\n')) text.remove_prefix(1);
    return text;
}

static void open_think(PromptWriter& w) {
    put_marker(w, "<think>");
    put_text(w, "\n");
}

static void put_think(PromptWriter& w, std::string_view reasoning) {
    while (reasoning.ends_with('\n')) reasoning.remove_suffix(1);
    open_think(w);
    put_text(w, skip_newlines(reasoning));
    put_text(w, "\n");
    put_marker(w, "</think>");
    put_text(w, "\n\n");
}

// Qwen3 keeps its reasoning only in the turns after the user's last one.
static void render_qwen3(PromptWriter& w, const std::vector<Turn>& turns, const ChatRequest& request,
                         bool always_thinks) {
    size_t last_query = turns.size();
    for (size_t i = 0; i < turns.size(); i++)
        if (turns[i].role == "user") last_query = i;

    for (size_t i = 0; i < turns.size(); i++) {
        const Turn& turn = turns[i];
        const bool thinks =
            turn.role == "assistant" && i > last_query && (i + 1 == turns.size() || !turn.reasoning.empty());
        open_chatml(w, turn.role);
        if (thinks) put_think(w, turn.reasoning);
        put_text(w, thinks ? skip_newlines(turn.text) : turn.text);
        close_chatml(w);
    }
    if (!request.generation_prompt) return;
    open_chatml(w, "assistant");
    if (always_thinks)
        open_think(w);
    else if (!request.thinking)
        put_think(w, "");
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
    if (!request.tools.empty()) return refuse_field("tools");
    if (request.tool_choice == ToolChoice::required) return refuse_field("tool_choice");
    if (request.response_format != ResponseFormat::text) return refuse_field("response_format");
    if (!request.reasoning_effort.empty()) return refuse_field("reasoning_effort");

    std::vector<Turn> turns;
    const bool needs_system = !format.default_system.empty() || !format.system_header.empty();
    if (needs_system && request.messages[0].role != "system")
        turns.push_back({"system", format.default_system});
    for (const Message& message : request.messages) {
        if (!message.tool_calls.empty()) return refuse_field("tool_calls");
        if (message.role == "tool") return refuse_field("a tool message");
        turns.push_back({message.role, joined_content(message), message.reasoning});
    }
    switch (format.style) {
        case ChatStyle::qwen3: render_qwen3(w, turns, request, false); break;
        case ChatStyle::qwen3_thinking: render_qwen3(w, turns, request, true); break;
        case ChatStyle::llama3:
            render_llama3(w, turns, request.generation_prompt, format.system_header);
            break;
        case ChatStyle::granite: render_granite(w, turns, request.generation_prompt); break;
        default: render_chatml(w, turns, request.generation_prompt);
    }
    return {};
}

}  // namespace spillway
