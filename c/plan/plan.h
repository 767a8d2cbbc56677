// Where every byte will live, decided before anything is loaded. It needs a model's shapes alone.
#pragma once

#include "plan/budget.h"
#include "plan/pass.h"
#include "plan/streaming.h"

namespace spillway {

constexpr int64_t kDefaultContext = 131072;

constexpr int64_t kAutoDrafts = -1, kMaxDrafts = kShortSpanRows - 1;

struct Rates {  // bytes a second; 0 where a tier is not used or could not be measured
    double vram = 0, ram = 0, disk = 0;
};

struct LinkRates {
    double round_trip_seconds = 0;  // of an empty message
    double rate = 0;                // bytes a second
};

// What a rank can do for the routed experts. Rank 0's memory follows from the plan, so it gives only rates.
struct RankOffer {
    std::string name = {}, devices = {};
    int64_t vram_bytes = 0, ram_bytes = 0;  // the RAM is for its calls too
    Rates rates = {};
    LinkRates link = {};  // to rank 0
};

struct PlanSettings {
    bool exact = false;
    int64_t context = 0;      // 0: kDefaultContext or the model's limit, and less only to fit
    int64_t step_rows = 0;    // the most rows in a step; 0: as many as pay
    int64_t sequences = 1;    // unrelated ones that are alive at once
    int64_t snapshots = 0;    // forks of their earlier states
    bool all_logits = false;  // a step may ask for every row's logits, not only one a sequence
    int64_t ram_bytes = 0;    // 0: what is available
    int64_t workspace_factor = 0;
    double indexer_fraction = kDefaultIndexerFraction;
    int64_t max_gpu_layers = INT64_MAX;  // on each GPU
    WeightFormats formats = {};
    int64_t drafts = 0;           // for each sequence in a step; kAutoDrafts: as many as pay
    int64_t front_end_bytes = 0;  // of RAM that the caller needs beside the engine, such as for requests
    int64_t front_end_token_bytes = 0;    // more of it, for each token of the context
    int64_t scored_rows = 0;              // of prompts, whose logits a step may ask for besides
    int64_t max_gpu_experts = INT64_MAX;  // of each layer, on each GPU
    int64_t chunk_rows = 0;               // the most in one part of a step; 0: as many as pay
    int64_t ngram_tokens = 2048;          // whose rows of n-gram tables stay in RAM, at least
    std::vector<RankOffer> ranks = {};    // from rank 0; empty without others
    std::vector<double> shares = {};      // of the routed experts, in proportion; empty: by the offers
};

// Those of a step and of the next must fit.
inline int64_t cached_ngram_tokens(const PlanSettings& s) {
    return std::max(s.ngram_tokens, 2 * s.step_rows);
}

// Every possible draft costs ring and recurrent state a row, and those beyond these gain little.
inline int64_t most_drafts(const PlanSettings& settings) {
    return settings.drafts == kAutoDrafts ? 7 : settings.drafts;
}

// The rows of a step that may ask for logits.
inline int64_t most_output_rows(const PlanSettings& s) {
    return s.all_logits ? s.step_rows
                        : std::min(s.step_rows, s.sequences * (1 + most_drafts(s)) + s.scored_rows);
}

// How a model must be opened for these settings.
inline StateLayout state_for(const PlanSettings& settings) {
    return {.cache_format = settings.exact ? Format::f32 : Format::f16,
            .speculative_rows = settings.drafts ? most_drafts(settings) + 1 : 0,
            .with_draft_head = settings.drafts != 0};
}

struct Placed {  // bytes
    int64_t vram = 0, ram = 0, disk = 0;
};

// Takes room for so many bytes: in VRAM for up to `gpu_bytes`, then in RAM.
Placed fill_tiers(int64_t bytes, int64_t gpu_bytes, Placed& room);

struct RankPlan {
    Placed room;  // for routed experts
    double share = 0;
    Placed experts, token_experts;
};

// One GPU's memory, in the order in which it lies: its layers' weights, the MLPs of the CPU's layers, a
// step's workspace, the slots of routed experts, and state. The slots have whatever the last and the third
// are not using.
struct GpuMemory {
    JobLimits limits;
    int64_t mlp_bytes = 0;
    int64_t workspace_bytes = 0;  // of the largest step
    int64_t state_bytes = 0;      // the most that it gets
    int64_t all_bytes = 0;
    int64_t cache_bytes = 0;  // of slots, while steps and the context are short
    Status is_unusable;       // why it has no work, if that is for lack of room
};

struct Plan {
    PlanSettings given;
    PlanSettings settings;  // with the context, the step and the factor filled in
    Status fits;            // if the minimum does not: the figures, and what would help
    Placed budget;
    int64_t shared_bytes = 0;  // of the RAM's budget, that are the memory of an integrated GPU

    Profile profile;
    Placement placement;
    std::vector<GpuMemory> gpus;
    int64_t chunk_rows = 0;         // a longer step has several parts
    int64_t spilled_row_bytes = 0;  // that cross the bus for each row of such a step, if it waits in RAM

    WorkspaceRows workspace_rows = {};
    int64_t indexer_budget_bytes = 0;
    // The host's. Logits are collected in memory of their own when a step takes several passes.
    int64_t workspace_bytes = 0, logit_bytes = 0, score_bytes = 0, key_bytes = 0;
    int64_t overflow_bytes = 0;    // of the GPUs' state, with the context full
    int64_t draft_mass_bytes = 0;  // what a head's drafts were drawn from

    // With the context full. Until then the weights use the state's memory too.
    Placed trunk, experts, ngram_tables, state, workspace, indexer;
    Placed token_trunk, token_experts;  // the weights that one token reads, while the context is short

    int64_t mapped_bytes = 0;  // the RAM that the weights take if they are mapped
    Streaming streaming;       // used if that is too much

    std::vector<RankPlan> ranks;  // as in the settings. All the figures above are rank 0's
};

Status make_plan(const Model& model, const Machine& machine, const PlanSettings& settings, Plan* plan);
Placed token_bytes(const Plan& plan);
Placed plan_total(const Plan& plan);

inline int64_t gpu_layers(const Plan& plan) {
    return std::ssize(plan.profile.layers) - plan.placement.first_gpu_layer;
}

inline int64_t used_gpus(const Plan& plan) {
    return std::ranges::count_if(plan.placement.gpus, &GpuLayers::is_used);
}

std::vector<double> rank_shares(const Plan& plan);

// Whether other ranks have all that this one's RAM does not hold.
inline bool holds_share(const Plan& plan) {
    return !plan.ranks.empty() && plan.ranks[0].experts.disk == 0 && plan.token_trunk.disk == 0;
}

// Whether other ranks compute a prompt's chunk while this one runs the attention of the next. A GPU's
// attention is too short to hide them. Another rank's experts on a drive, or this one's trunk, would be read
// again for each chunk.
inline bool pipelines_ranks(const Plan& plan) {
    const auto holds_experts = [](const RankPlan& rank) { return rank.experts.disk == 0; };
    return !plan.ranks.empty() && used_gpus(plan) == 0 && plan.token_trunk.disk == 0 &&
           std::all_of(plan.ranks.begin() + 1, plan.ranks.end(), holds_experts);
}

// Whether routed experts lie in more than one tier.
inline bool is_tiered(const Plan& plan) {
    return (plan.streaming.is_used && !holds_share(plan)) ||
           (plan.token_experts.vram > 0 && plan.token_experts.ram > 0);
}

// The most rows in a step whose spans are all short.
inline int64_t most_short_rows(const PlanSettings& s) {
    return std::min(s.step_rows, s.sequences * kShortSpanRows);
}

// The RAM that a process takes beside its weights, state and workspace.
int64_t program_bytes(const Model& model);

// For a GPU's tables of these batches.
int64_t table_bytes(const PassShape& shape, int64_t context);

}  // namespace spillway
