#pragma once

#include "runner.h"

namespace spillway {

// Feeds a prompt of so many tokens in two steps, and then single ones. The logits must be those of a CPU that
// runs every layer at every position, and upper layers must have been skipped.
inline void check_skipping(Runner& runner, const Synthetic& model, int64_t length) {
    const Tokens tokens = random_tokens(1, length + 10);
    const std::span<const int32_t> text = tokens;
    Runner whole(model.path, {.exact = true, .context = length + 10});
    const Logits all = whole.logits(tokens, tokens.size());

    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    const int64_t first = length / 3 | 1;  // which ends inside a block
    const Feed early = {.sequence = &sequence,
                        .tokens = text.first(first),
                        .outputs = Outputs::none,
                        .tokens_ahead = length - first};
    CHECK(runner.step({&early, 1}).empty());
    CHECK(runner.engine.batches.shape.batches.back().depth == runner.model.network.upper.first_layer);
    const Feed late = {&sequence, text.subspan(first, length - first)};
    Logits got = runner.step({&late, 1});
    CHECK(runner.engine.batches.shape.batches.front().depth < runner.model.network.layers);
    for (Doubles& row : runner.feed(sequence, text.subspan(length), 1)) got.push_back(std::move(row));
    CHECK(errors(got, {all.begin() + length - 1, all.end()}).back() < 2e-5);
}

}  // namespace spillway
