#include "text/chat.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/file.h"
#include "base/json.h"
#include "text/chat_template.h"
#include "text/markers.h"
#include "text/render.h"

namespace spillway {

static std::vector<const char*> end_tokens(ChatStyle style) {
    if (is_glm(style)) return {kGlmMarkers, kGlmMarkers + 3};
    if (is_deepseek(style)) return {kDeepseekMarkers[0]};
    switch (style) {
        case ChatStyle::kimi_k3: return {"<|end_of_msg|>", "[EOS]"};
        case ChatStyle::llama3: return {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"};
        case ChatStyle::granite: return {"<|end_of_text|>"};
        default: return {"<|im_end|>", "<|endoftext|>"};
    }
}

static Status load_stop_ids(const std::string& folder, const Tokenizer& tokenizer, ChatFormat* format) {
    // Some checkpoints name an ordinary token as their end; stopping there would cut answers short.
    const auto add = [&](int32_t id) {
        if (is_control(tokenizer, id) && !is_stop(*format, id)) format->stop_ids.push_back(id);
    };
    for (const char* token_text : end_tokens(format->style)) add(find_control(tokenizer, token_text));

    const std::string path = folder + "/generation_config.json";
    if (!path_exists(path)) return {};
    Json config;
    TRY(read_json(path, &config));
    Status status;
    for (const int64_t id : integers(fields_of(config, path, &status), "eos_token_id", 0, INT32_MAX))
        add(int32_t(id));
    return status;
}

// An exchange uses the markers of every turn, so a tokenizer that lacks one is found before the chat begins.
static Status check_markers(const std::string& folder, const ChatFormat& format, const Tokenizer& tokenizer) {
    Prompt prompt;
    const ChatRequest exchange = {.messages = {{.role = "user"}, {.role = "assistant"}}};
    const Status status = chat_render(format, tokenizer, exchange, &prompt);
    return status.ok() ? status : fail("%s: %s", folder.c_str(), status.message.c_str());
}

// V4 ships no template. The release that reworded its efforts is the one that brought the DSpark draft head.
static Status recognise_deepseek_v4(const std::string& folder, ChatFormat* format) {
    Json config;
    TRY(read_json(folder + "/config.json", &config));
    const bool is_0731 = config.contains("dspark_block_size");
    *format = {.style = is_0731 ? ChatStyle::deepseek_v4_0731 : ChatStyle::deepseek_v4, .can_think = true};
    return {};
}

Status chat_format_load(const std::string& folder, std::string_view model_type, const Tokenizer& tokenizer,
                        ChatFormat* format) {
    ChatFormat loaded;
    if (model_type == "kimi_k3")
        loaded = {.style = ChatStyle::kimi_k3, .can_think = true};
    else if (model_type == "deepseek_v32")
        loaded = {.style = ChatStyle::deepseek_v32, .can_think = true};
    else if (model_type == "deepseek_v4")
        TRY(recognise_deepseek_v4(folder, &loaded));
    else if (speaks_glm(model_type))
        TRY(recognise_glm_template(folder, &loaded));
    else
        TRY(recognise_chat_template(folder, &loaded));
    const ChatStyle style = loaded.style;
    loaded.calls = style == ChatStyle::kimi_k3        ? CallFormat::kimi_k3
                   : style == ChatStyle::deepseek_v32 ? CallFormat::deepseek_v32
                   : is_deepseek(style)               ? CallFormat::deepseek_v4
                   : is_glm(style)                    ? CallFormat::glm
                   : is_chatml(style)                 ? CallFormat::hermes
                   : style == ChatStyle::llama3       ? CallFormat::llama3
                                                      : CallFormat::granite;
    loaded.must_think = must_think(style);
    loaded.pads_think = is_chatml(style);
    TRY(check_markers(folder, loaded, tokenizer));
    TRY(load_stop_ids(folder, tokenizer, &loaded));
    *format = std::move(loaded);
    return {};
}

bool is_stop(const ChatFormat& format, int32_t id) {
    return std::find(format.stop_ids.begin(), format.stop_ids.end(), id) != format.stop_ids.end();
}

static Status render(PromptWriter& w, const ChatFormat& format, const ChatRequest& request) {
    if (format.style == ChatStyle::kimi_k3) return render_kimi_k3(w, request);
    if (is_glm(format.style)) return render_glm(w, format.style, request);
    if (is_deepseek(format.style)) return render_deepseek(w, format.style, request);
    return render_small(w, format, request);
}

Status chat_render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                   Prompt* prompt) {
    if (request.messages.empty()) return fail("the request has no messages");
    for (const Message& m : request.messages)
        if (m.role != "system" && m.role != "user" && m.role != "assistant" && m.role != "tool")
            return fail("a message has the role \"%.40s\"; use system, user, assistant or tool",
                        m.role.c_str());

    PromptWriter w = {.tokenizer = tokenizer};
    TRY(render(w, format, request));
    end_run(w);
    TRY(w.status);
    if (format.must_think || (format.can_think && request.thinking))
        w.prompt.reply_start =
            format.style == ChatStyle::qwen3 ? ReplyStart::undecided : ReplyStart::reasoning;
    *prompt = std::move(w.prompt);
    return {};
}

}  // namespace spillway
