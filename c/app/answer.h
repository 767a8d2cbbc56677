// A loaded model that answers in text: what `chat` and `run` share.
#pragma once

#include "app/app.h"
#include "text/chat.h"

namespace spillway {

// The state at the end of the last prompt, for history that comes back changed.
struct LastPrompt {
    Sequence sequence;
    std::vector<float> logits;
};

struct Speaker {
    Tokenizer tokenizer;
    ChatFormat format;
    Sampling sampling;
    LoadedModel loaded;
    LastPrompt last_prompt;
    Scheduler scheduler;
    std::vector<int32_t> last_text;  // the last prompt and its answer
};

enum class Talk { conversation, one_turn, raw_tokens };

Status speaker_open(App& app, Talk talk, Speaker* speaker);

// The options' system prompt and thinking switch, and no turn yet.
ChatRequest new_request(const Options& options);

struct Answer {
    std::string reasoning, content;
    std::vector<int32_t> tokens;
    Statistics statistics;
};

// Generates, and streams to the console unless --json is given. `answer` has what was said even on failure.
Status give_answer(App& app, Speaker& speaker, std::span<const int32_t> prompt, bool thinking,
                   Answer* answer);

}  // namespace spillway
