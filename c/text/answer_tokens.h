// The tokens in which a model wrote its answers, where encoding their text would give others. A server gets
// only the text back, and must use those tokens again to reuse the state that they left.
#pragma once

#include <mutex>
#include <unordered_map>

#include "text/chat.h"

namespace spillway {

// The unit is a run: the text between two control tokens. Its ids are found by a hash of the conversation up
// to its end, and masked by that hash, so only who has the text can read them. Threads may share it.
struct AnswerTokens {
    std::string path = {};  // empty keeps nothing on disk

    std::mutex mutex = {};  // guards the rest
    // When `recent` is full it replaces `older`. An entry that is used moves back to it.
    std::unordered_map<uint64_t, std::vector<uint32_t>> recent = {}, older = {};
    int64_t recent_words = 0;
    bool is_saved = true;
};

// A file that is absent or damaged costs only the reuse.
void answer_tokens_load(AnswerTokens& store);
// Does nothing if nothing has changed.
Status answer_tokens_save(AnswerTokens& store);

void remember_answer(AnswerTokens& store, const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                     std::span<const int32_t> answer);

// Writes the earlier answers in `prompt` in their own tokens. Its text stays the same.
void recall_answers(AnswerTokens& store, const Tokenizer& tokenizer, Prompt& prompt);

}  // namespace spillway
