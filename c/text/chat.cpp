#include "text/chat.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/json.h"
#include "store/gguf_files.h"
#include "text/deepseek_release.h"
#include "text/effort.h"
#include "text/generation_file.h"
#include "text/markers.h"
#include "text/render.h"
#include "text/template_probes.h"

namespace spillway {

static std::vector<const char*> end_tokens(CallFormat calls) {
    switch (calls) {
        case CallFormat::kimi_k3: return {"<|end_of_msg|>", "[EOS]"};
        case CallFormat::glm: return {kGlmMarkers, kGlmMarkers + 3};
        default:
            return {kDeepseekMarkers[0], "<|im_end|>", "<|endoftext|>",
                    "<|eot_id|>",        "<|eom_id|>", "<|end_of_text|>"};
    }
}

static Status load_stop_ids(const std::string& folder, const Tokenizer& tokenizer, const TemplateFiles& files,
                            ChatFormat* format) {
    const auto add = [&](int32_t id) {
        if (!token_bytes(tokenizer, id).empty() && !is_stop(*format, id)) format->stop_ids.push_back(id);
    };
    for (const char* token_text : end_tokens(format->calls)) add(find_control(tokenizer, token_text));
    if (files.special_tokens.contains("eos_token"))
        add(find_control(tokenizer, files.special_tokens.at("eos_token")));

    std::string path;
    Json config;
    bool is_stated = false;
    TRY(read_generation_file(folder, &path, &config, &is_stated));
    Status status;
    const Fields f = fields_of(config, path, &status);
    // Some checkpoints keep a library's default of 0, 1 or 2, which in their vocabulary is a character.
    for (const int64_t id : integers(f, "eos_token_id", 0, INT32_MAX))
        if ((is_stated && id > 2) || is_control(tokenizer, int32_t(id))) add(int32_t(id));
    return status;
}

static Status load_own_format(const std::string& folder, std::string_view model_type,
                              const Tokenizer& tokenizer, ChatFormat* format) {
    *format = {.calls = speaks_kimi(model_type) ? CallFormat::kimi_k3 : CallFormat::deepseek_v4,
               .can_think = true,
               .efforts = {"low", "high", "max"}};
    if (model_type == "deepseek_v32") *format = {.calls = CallFormat::deepseek_v32, .can_think = true};
    if (model_type == "deepseek_v41")
        *format = {
            .calls = CallFormat::deepseek_v41, .can_think = true, .efforts = {"low", "high", "xhigh", "max"}};
    if (model_type == "deepseek_v4") TRY(has_revised_efforts(folder, &format->has_revised_efforts));
    // Rendering one exchange uses every turn's markers, so a tokenizer that lacks one fails at load.
    Prompt prompt;
    const ChatRequest exchange = {.messages = {{.role = "user"}, {.role = "assistant"}}};
    const Status status = chat_render(*format, tokenizer, exchange, &prompt);
    return status.ok() ? status : fail("%s: %s", folder.c_str(), status.message.c_str());
}

Status chat_format_load(const std::string& folder, std::string_view model_type, const Tokenizer& tokenizer,
                        ChatFormat* format) {
    TemplateFiles files;
    TRY(read_template_files(folder, &files));
    const bool has_template = !files.standard.source.empty();
    // The templates that GGUF's converter supplies for DeepSeek differ from the vendor's encoder.
    const bool has_own_template = has_template && !is_gguf(folder);
    ChatFormat loaded;
    if (speaks_kimi(model_type) || (speaks_deepseek(model_type) && !has_own_template))
        TRY(load_own_format(folder, model_type, tokenizer, &loaded));
    else if (has_template)
        TRY(learn_template(files, tokenizer, &loaded));
    else
        return fail("%s has no chat template in %s; use the model's instruction-tuned release",
                    folder.c_str(),
                    is_gguf(folder) ? "its metadata" : "chat_template.jinja or tokenizer_config.json");
    TRY(load_stop_ids(folder, tokenizer, files, &loaded));
    *format = std::move(loaded);
    return {};
}

bool is_stop(const ChatFormat& format, int32_t id) {
    return std::find(format.stop_ids.begin(), format.stop_ids.end(), id) != format.stop_ids.end();
}

static Status choose_effort(Rendering& r) {
    const std::string& asked = r.request.reasoning_effort;
    if (!asked.empty() && asked != "none" && std::ranges::count(kEfforts, asked) == 0)
        return fail("the reasoning effort is \"%.40s\"; use none, minimal, low, medium, high, xhigh or max",
                    asked.c_str());
    const bool is_wanted = r.request.thinking && asked != "none";
    r.thinking = is_wanted || r.format.must_think;
    if (is_wanted && !asked.empty()) r.effort = nearest_effort(r.format.efforts, asked);
    if (!is_wanted && r.format.must_think) r.effort = nearest_effort(r.format.efforts, kEfforts[0]);
    return {};
}

// Chooses which part of the last message the model continues: its content, or else its reasoning. An empty
// message is dropped, and a new turn is opened.
static Status choose_prefill(Rendering& r) {
    if (!r.request.continue_final_message) return {};
    const Message& last = r.messages.back();
    if (last.role != "assistant" || !last.tool_calls.empty())
        return fail(
            "continue_final_message needs the last message to be the assistant's, without tool calls");
    if (!std::ranges::all_of(last.content, &std::string::empty))
        r.prefill = Prefill::content;
    else if (!last.reasoning.empty() && r.thinking && r.format.can_think)
        r.prefill = Prefill::reasoning;
    else if (r.messages.size() > 1)
        r.messages = r.messages.first(r.messages.size() - 1);
    r.opens_turn = r.prefill == Prefill::none;
    return {};
}

Status chat_render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                   Prompt* prompt) {
    if (request.messages.empty()) return fail("the request has no messages");
    for (const Message& m : request.messages)
        if (m.role != "system" && m.role != "user" && m.role != "assistant" && m.role != "tool")
            return fail("a message has the role \"%.40s\"; use system, user, assistant or tool",
                        m.role.c_str());
    Rendering r = {.format = format,
                   .request = request,
                   .messages = request.messages,
                   .opens_turn = request.generation_prompt};
    TRY(choose_effort(r));
    TRY(choose_prefill(r));

    PromptWriter w = {.tokenizer = tokenizer, .max_tokens = request.max_prompt_tokens};
    if (format.templates) {
        TRY(render_template(w, r));
    } else {
        TRY(format.calls == CallFormat::kimi_k3 ? render_kimi_k3(w, r) : render_deepseek(w, r));
        if (r.thinking && r.opens_turn) w.prompt.reply_start = ReplyStart::reasoning;
    }
    end_run(w);
    TRY(w.status);
    if (r.prefill == Prefill::reasoning) w.prompt.reply_start = ReplyStart::reasoning;
    w.prompt.continues = r.prefill != Prefill::none;
    *prompt = std::move(w.prompt);
    return {};
}

}  // namespace spillway
