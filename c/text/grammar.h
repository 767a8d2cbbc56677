// Token masks from a grammar, by llguidance. The library is loaded from beside the program, if it is there.
#pragma once

#include <span>

#include "text/tokenizer.h"

namespace spillway {

using Foreign = std::unique_ptr<void, void (*)(void*)>;  // owns an object of the library

struct Llguidance;

// A vocabulary as the library indexes it. Threads may share it.
struct Grammars {
    const Llguidance* library = nullptr;
    Foreign tokenizer = {nullptr, nullptr};
    int64_t mask_words = 0;
};

// `stop_ids` may end a text that is complete. If the library is absent, the failure says how to get it.
Status grammars_open(const Tokenizer& tokenizer, std::span<const int32_t> stop_ids, Grammars* grammars);

// The place of one reply in its grammar. The library bounds the work of compiling it and of each mask.
struct Matcher {
    const Grammars* grammars = nullptr;  // borrowed
    Foreign state = {nullptr, nullptr};
};

Status matcher_open(const Grammars& grammars, const std::string& lark, Matcher* matcher);
// The id is one that the mask allowed, and no stop token.
Status matcher_accept(Matcher& matcher, int32_t id);
// Sets bit i % 32 of allowed[i / 32] if id i may follow what was accepted and then `drafts`, and clears it if
// not.
Status matcher_fill(Matcher& matcher, std::span<const int32_t> drafts, std::span<uint32_t> allowed);

}  // namespace spillway
