// The shape of a pass, which is all that decides its program.
#pragma once

#include <compare>

#include "models/family.h"

namespace spillway {

enum class PassKind { forward, begin_drafts, next_drafts };

constexpr int64_t kAllLayers = INT64_MAX;

struct BatchShape {
    int64_t rows, spans, output_rows;
    int64_t slice_rows = 0;      // of the indexer's scores
    bool follows = false;        // it is an MTP head's, for the rows of the batch before it
    int64_t depth = kAllLayers;  // the layers that run, where nothing wanted depends on those above

    auto operator<=>(const BatchShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

// A forward pass may have several parts, each with a batch of its own: the chunks of a long step, or the two
// groups of a short one. Their logits lie one after another.
struct PassShape {
    PassKind kind = PassKind::forward;
    bool is_short = true;
    bool guesses = false;  // routers also run a layer early
    bool replays = false;  // the experts' service chooses in the routers' place
    std::vector<BatchShape> batches = {};
    int64_t score_bytes = 0;

    auto operator<=>(const PassShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Section {  // the ops of one batch
    size_t first_op, end_op;
};

struct Recording {
    Program program;
    std::vector<Section> sections;
    std::vector<Tensor> carried;  // results of the pass before
    Tensor logits = {}, confidence = {};
};

// The buffers of `carried`, `logits` and `confidence` are marked as results.
Recording record_pass(const Network& network, const PassShape& shape, bool exact,
                      std::span<const Router> early_routers = {});

// The passes of a token, each with one row: forward, and then the draft head's if there is one.
std::vector<PassShape> token_passes(const Network& network, int64_t sequences = 1);

}  // namespace spillway
