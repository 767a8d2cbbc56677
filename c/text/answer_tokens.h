// Remembers the ids that a model generated, where encoding their text would give other ids. A client sends
// only the text back, and the server needs the original ids to reuse the cached prefix.
#pragma once

#include <mutex>
#include <unordered_map>

#include "text/chat.h"

namespace spillway {

// An entry is a run: the text between two control tokens. Its ids are keyed and masked by a hash of the
// conversation up to the run's end, so reading them requires that text. Threads may share the store.
struct AnswerTokens {
    std::string path = {};  // empty keeps nothing on disk

    std::mutex mutex = {};  // guards the rest
    // When `recent` is full it replaces `older`. An entry that is used moves back to it.
    std::unordered_map<uint64_t, std::vector<uint32_t>> recent = {}, older = {};
    int64_t recent_words = 0;
    bool is_saved = true;
};

// An absent or damaged file is no error: the answers in it are just not reused.
void answer_tokens_load(AnswerTokens& store);
// Does nothing if nothing has changed.
Status answer_tokens_save(AnswerTokens& store);

void remember_answer(AnswerTokens& store, const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                     std::span<const int32_t> answer);

// Replaces the ids of earlier answers in `prompt` with those that were generated. Its text stays the same.
void recall_answers(AnswerTokens& store, const Tokenizer& tokenizer, Prompt& prompt);

}  // namespace spillway
