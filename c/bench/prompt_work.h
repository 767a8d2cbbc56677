// The work that a prompt gives each kind of kernel, counted from the model's recorded ops.
#pragma once

#include <optional>

#include "models/family.h"

namespace spillway {

// The kinds of op that arithmetic bounds. The others are bound by moving their activations.
enum class Kernel { matmul, head_matmul, attention, indexer, recurrence };

struct KernelKey {  // ops of one key are taken to run at one rate
    Kernel kernel;
    Format format = Format::f32;  // of the weights, if there are any
    bool exact = false;

    auto operator<=>(const KernelKey&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct OpWork {
    int64_t layer;
    std::optional<KernelKey> key;
    Op op;                    // to time. For experts it is the matmul with one of their matrices
    double repeats = 1;       // of `op`, for each of its rows
    double row_bytes = 0;     // of activations that an op without a key moves for each row of the prompt
    double weight_bytes = 0;  // that it reads, or for routed experts could read
    int64_t experts = 0, top_k = 0;  // 0 unless it stands for routed experts
};

struct PromptWork {
    int64_t rows;  // that the ops were recorded for
    std::vector<OpWork> ops;
};

// The ops that every row of a prompt runs, the MTP head's too. `rows` must be more than kShortSpanRows.
PromptWork list_prompt_work(const Network& network, bool exact, int64_t rows);

// The floating-point operations of an op with a key, if all its rows lay at this position.
double op_flops(const Op& op, int64_t position);

}  // namespace spillway
