// One text has many tokenisations, and a model does not always generate the one that encode gives.
#pragma once

#include <span>

#include "text/tokenizer.h"

namespace spillway {

// `prompt`, with as much of its start as says the same as `known` written in the tokens of `known`. A chat
// then keeps the state of its earlier answers. Control tokens match only themselves.
std::vector<int32_t> retokenize(const Tokenizer& tokenizer, std::span<const int32_t> known,
                                std::span<const int32_t> prompt);

}  // namespace spillway
