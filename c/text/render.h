// What the renderers of the chat formats share.
#pragma once

#include <string_view>

#include "text/chat.h"

namespace spillway {

// Builds a prompt from markers and text. Adjacent text is encoded as one run, as if the whole prompt had
// been tokenised at once. The first failure is kept, so a renderer writes everything and checks once.
struct PromptWriter {
    const Tokenizer& tokenizer;
    Prompt prompt = {};
    size_t encoded_bytes = 0;  // of prompt.text
    Status status = {};
};

inline void put_text(PromptWriter& w, std::string_view text) { w.prompt.text += text; }

inline void end_run(PromptWriter& w) {
    const std::string_view run = std::string_view(w.prompt.text).substr(w.encoded_bytes);
    if (w.status.ok() && !run.empty()) w.status = encode(w.tokenizer, run, &w.prompt.ids);
    w.encoded_bytes = w.prompt.text.size();
}

inline void put_marker(PromptWriter& w, const char* spelling) {
    end_run(w);
    const int32_t id = find_control(w.tokenizer, spelling);
    if (id == kNoToken && w.status.ok())
        w.status = fail("the tokenizer has no %s token, which its chat format needs", spelling);
    w.prompt.ids.push_back(id);
    w.prompt.text += spelling;
    w.encoded_bytes = w.prompt.text.size();
}

// The request has a message, and its roles are known.
Status render_kimi_k3(PromptWriter& w, const ChatRequest& request);
Status render_small(PromptWriter& w, const ChatFormat& format, const ChatRequest& request);

}  // namespace spillway
