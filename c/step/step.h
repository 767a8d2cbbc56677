// What a forward pass is written in. The calls read as if they computed, but each only takes its result
// from the arena and records an op (device/op.h has the contracts). The list runs on the layer's device
// when a result is needed elsewhere: before the chain's experts, at a change of device, and at the end.
//
// Without a batch nothing runs, and the same pass measures its own memory and traffic.
// A failure sticks: later calls still record, but nothing more runs.
#pragma once

#include <vector>

#include "experts/chain.h"
#include "store/read_request.h"

namespace spillway {

struct TrunkUse {
    ReadRequest request;
    int64_t layer;
    bool is_mlp;
};

struct Router {
    Weight matrix;  // without rows in a layer that has none
    Vector bias;
    Routing routing;
    const uint8_t* table;
};

// What a pass without a batch finds out.
struct DryRun {
    int64_t trunk_bytes = 0;  // matrices that every token reads, dense and shared MLPs included
    int64_t mlp_bytes = 0;    // the part of them that goes through the chain
    int64_t routed_bytes = 0, routed_token_bytes = 0;  // all routed experts; those that one token reads
    int64_t routed_layers = 0, routed_experts = 0, top_k = 0;
    int64_t routed_read_bytes = 0;  // of the largest
    std::vector<TrunkUse> trunk;    // in order
    std::vector<Router> routers;    // for each layer
    std::vector<Weight> tables;     // of which a token reads a row
    Paged indexer_keys = {};        // of width 0 if there is no indexer

    // Only with a GPU.
    std::vector<LayerNeeds> layer_needs;  // if it were each layer's device; the head counts with the last
    int64_t embedding_slot_bytes = 0, routed_slot_bytes = 0;
    bool mixes_formats = false;  // some layer's routed experts cannot all be kept there
    double token_flops = 0;      // of the matmuls with weights
};

struct Placement {
    int64_t first_gpu_layer = INT64_MAX;  // the layers before it have the CPU as their device
    bool embedding = false;               // the GPU keeps the table too
    bool experts = false;                 // and all routed experts, so that a step never waits for the host
};

struct Step {
    const Device *cpu = nullptr, *gpu = nullptr;
    Placement placement;
    Chain* chain = nullptr;
    Arena arena;
    std::vector<Op> ops;

    const Batch* batch = nullptr;
    int64_t rows = 0, output_rows = 0;
    int64_t layer = 0, vocab = 0;
    int64_t prefetched_layers = 0;  // the first so many have their routers run a layer early too
    bool on_gpu = false;            // the present device
    bool loading = false;           // a pass without a batch also gives the GPU its weights
    bool repeats_weights = false;   // a pass without a batch has counted those of these ops already
    Tensor for_head;                // what a forward pass leaves for its draft head's `follow`
    Status status;
    // Called as each layer begins; a failure stops the step.
    Status (*between_layers)(void* context, int64_t layer) = nullptr;
    void* context = nullptr;

    DryRun dry_run;
};

// What is taken from the arena during a Scope's life is freed at its end. Ops run in the order of
// recording, so that is safe even though they have not run yet.
struct Scope {
    Arena& arena;
    int64_t used_bytes;

    explicit Scope(Step& s) : arena(s.arena), used_bytes(s.arena.used_bytes) {}
    Scope(const Scope&) = delete;
    ~Scope() { arena.used_bytes = used_bytes; }
};

// A GPU replays what it has run before, so passes of one `kind` and shape of batch must record the same ops.
void begin_pass(Step& s, const Batch* batch, uint32_t kind = 0);
// A pass of the draft head, whose layers start at `layer`. What is in the arena stays.
void begin_head_pass(Step& s, const Batch* batch, uint32_t kind, int64_t layer);
// If a table chooses the first layer's experts, the drives can start on them before the pass does.
void prefetch_first_layer(Step& s);
void flush(Step& s);
// It comes before any op that uses the layer's state.
void begin_layer(Step& s, int64_t layer);

// For values that the host makes or reads: `to_device` after writing them, and `to_host` before reading.
// Both run what has been recorded; a tensor that the host will write needs a flush first.
void to_device(Step& s, const Tensor& x);
void to_host(Step& s, std::initializer_list<Bytes> values);

// host.cpp
Status run_on_host(const Step& s, std::span<const Op> ops);
bool trunk_is_streaming(const Step& s);

// Uninitialised, with a row for each of the step's.
Tensor blank(Step& s, int64_t cols);

Tensor embed(Step& s, const Weight& table, float scale = 1);
Tensor pick_outputs(Step& s, const Tensor& x);

void assign(Step& s, const Tensor& y, const Tensor& x, float scale = 1);
void add(Step& s, const Tensor& y, const Tensor& x, float scale = 1);
void sigmoid_gate(Step& s, const Tensor& y, const Tensor& gate);
Tensor rmsnorm(Step& s, const Tensor& x, Vector gain, float eps);
// Over each `width` columns, without a gain.
Tensor rms(Step& s, const Tensor& x, int64_t width, float eps);
Tensor layernorm(Step& s, const Tensor& x, Vector gain, Vector bias, float eps);
// Fills in op.y.
Tensor read_streams(Step& s, ReadStreamsOp op, int64_t width);
void write_streams(Step& s, const Tensor& streams, const Tensor& x, const Tensor& mix);
Tensor mix_residuals(Step& s, const Tensor& bank, const Tensor& x, Vector gain, Vector query, float eps);

// Consecutive matmuls of one input become one op.
Tensor linear(Step& s, const Tensor& x, const Weight& w);

// By a matrix that the model has used elsewhere, so that it is planned for once.
Tensor linear_again(Step& s, const Tensor& x, const Weight& w);

// In float32 whatever the settings: for what selects or weighs.
Tensor exact_linear(Step& s, const Tensor& x, const Weight& w);

struct HeadMatrices {  // `rows` rows from `first_row` of each head's part of w
    Weight w;
    int64_t heads, first_row, rows;
};

Tensor head_linear(Step& s, const Tensor& x, const HeadMatrices& m);
// x[h] W for each head, followed by the last `tail_cols` columns of x[h] as they are.
Tensor head_linear_transposed(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols);

void rope(Step& s, const Tensor& x, const Rotation& rotation);
void unrope(Step& s, const Tensor& x, const Rotation& rotation);
void append(Step& s, const Paged& cache, const Tensor& x);
Tensor attend(Step& s, const Tensor& q, const Paged& keys, const Paged& values, int64_t value_width,
              float scale);
// Memory for a selection, which may outlive the layer that makes it.
Selection blank_selection(Step& s, int64_t top_k);
void select_keys(Step& s, const Selection& selection, const Tensor& q, const Tensor& weights,
                 const Paged& keys);

Tensor previous(Step& s, const Recent& recent);
void remember(Step& s, const Recent& recent);

// These fill in op.y, and bring the rings that they read up to date; but rows that see their whole span are
// not kept.
void compress(Step& s, const CompressOp& op);
Tensor attend_sparsely(Step& s, SparseAttentionOp op, int64_t value_width);
Tensor short_conv(Step& s, const Tensor& x, Vector taps, const Ring& history);
Tensor delta_rule(Step& s, DeltaRuleOp op);

struct Choice {
    int64_t top_k;
    const int32_t* ids;
    const float* weights;
    const int32_t* next_ids = nullptr;  // what the next layer's router makes of the same input
};

Choice route(Step& s, const Tensor& x, const Weight& router, Vector bias, const Routing& routing,
             const uint8_t* table = nullptr);
Tensor run_experts(Step& s, const Tensor& x, std::span<const Expert> experts, Activation activation,
                   const Choice& choice);
// A dense MLP: one expert that every row chooses.
Tensor mlp(Step& s, const Tensor& x, const Expert& expert, Activation activation);

}  // namespace spillway
