// A loaded model that answers in text: what `chat`, `run` and `serve` share.
#pragma once

#include "app/app.h"
#include "engine/api.h"
#include "server/limits.h"
#include "text/chat.h"

namespace spillway {

struct Speaker {
    std::string folder;
    ModelConfig config;
    Tokenizer tokenizer;  // raw tokens can do without
    ChatFormat format;
    Sampling sampling;
    int64_t max_new_tokens = INT64_MAX;  // the folder's, for an answer that is given no limit of its own
    LoadedModel loaded;
    Prefixes prefixes;  // for conversations and serving
    Scheduler scheduler;
};

constexpr int64_t kDefaultParallel = 2;

enum class Talk { conversation, serving, one_turn, raw_tokens };

HttpLimits server_limits(const Options& options);
// The options, with the sequences and snapshots that such talk keeps.
PlanSettings plan_settings(const Options& options, Talk talk);
Status speaker_open(App& app, Talk talk, Speaker* speaker);
// Its two halves, the quick and the slow, for a caller whose prompt can be refused between them.
Status speaker_read(App& app, Talk talk, Speaker* speaker);
Status speaker_load(App& app, Talk talk, std::span<const int32_t> prompt, Speaker* speaker);
// The model and what it runs on.
std::string describe(const Speaker& speaker);

// The options' system prompt, thinking switch and effort, and no turn yet.
ChatRequest new_request(const Options& options);

struct Answer {
    std::string reasoning, content;
    std::vector<int32_t> tokens;
    Statistics statistics;
    std::string tiers;  // how well they served it, for people
};

// Generates, and streams to the console unless --json is given. `answer` has what was said even on failure.
Status give_answer(App& app, Speaker& speaker, const Prompt& prompt, Answer* answer);

}  // namespace spillway
