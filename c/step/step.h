// The functions that a forward pass is written in. They read as if they computed, but each only reserves a
// buffer for its result and records an op (device/op.h has the contracts). A pass knows nothing of its batch
// but the number of rows, so its program serves every batch of that shape.
#pragma once

#include "step/program.h"

namespace spillway {

struct Step {
    Program& program;
    bool exact = false;
    int64_t vocab = 0;
    std::span<const Router> early_routers = {};  // by layer; each also runs a layer early, for prefetching
    int64_t rows = 0, output_rows = 0;
    int64_t skipped_layers = 0;  // the last layers, which these rows need not run; see UpperLayers
    int64_t layer = 0;
    Tensor for_head = {};  // what a forward pass leaves for its draft head's `follow`
};

// Where memory allows, a buffer that is made during a Scope keeps its memory until the Scope ends, so that a
// GPU can run independent ops side by side. A buffer that is used after that lasts until its last use.
struct Scope {
    Program& program;
    size_t first_buffer;

    explicit Scope(Step& s) : program(s.program), first_buffer(s.program.buffers.size()) {}
    Scope(const Scope&) = delete;
    ~Scope() {
        for (Buffer& buffer : std::span(program.buffers).subspan(first_buffer))
            buffer.scope_end = std::min(buffer.scope_end, std::ssize(program.ops));
    }
};

// Call it before any op that uses the layer's state.
inline void begin_layer(Step& s, int64_t layer) { s.layer = layer; }

// Uninitialised, with a row for each of the step's.
Tensor blank(Step& s, int64_t cols);

Tensor embed(Step& s, const Weight& table, float scale = 1);
// Call it in the layer that uses the rows, and never in a draft head. `cols` is lookup_cols(table).
Tensor look_up(Step& s, const NgramTable& table, int64_t cols);
Tensor pick_outputs(Step& s, const Tensor& x);

void assign(Step& s, const Tensor& y, const Tensor& x, float scale = 1);
void add(Step& s, const Tensor& y, const Tensor& x, float scale = 1);
void sigmoid_gate(Step& s, const Tensor& y, const Tensor& gate, int64_t heads = 1);
void silu_gate(Step& s, const Tensor& y, const Tensor& gate);
Tensor rmsnorm(Step& s, const Tensor& x, Vector gain, float eps);
// Over each `width` columns, with a gain for the whole row or none.
Tensor rms(Step& s, const Tensor& x, int64_t width, float eps, Vector gain = {});
// Of the first `width` columns of each head.
Tensor rmsnorm_heads(Step& s, const Tensor& x, int64_t heads, int64_t width, Vector gain, float eps);
Tensor layernorm(Step& s, const Tensor& x, Vector gain, Vector bias, float eps);
// Fills in op.y, unless only the mix is wanted.
Tensor read_streams(Step& s, ReadStreamsOp op, int64_t width, bool only_mix = false);
void write_streams(Step& s, const Tensor& streams, const Tensor& x, const Tensor& mix);
Tensor sum_streams(Step& s, const Tensor& streams, int64_t width, const Tensor& weights = {});
// Fills in op.y. If op.add is set, that is op.streams itself.
Tensor gate_streams(Step& s, GateStreamsOp op);
Tensor mix_residuals(Step& s, const Tensor& bank, const Tensor& x, Vector gain, Vector query, float eps);

// Consecutive matmuls of one input become one op.
Tensor linear(Step& s, const Tensor& x, const Weight& w);

// In float32 whatever the settings, for results that select or weigh, such as a router's.
Tensor exact_linear(Step& s, const Tensor& x, const Weight& w);

struct HeadMatrices {  // `rows` rows from `first_row` of each head's part of w
    Weight w;
    int64_t heads, first_row, rows;
};

// x[h] W^T, or else x[h] W, for each head, followed by the last `tail_cols` columns of x[h] as they are.
Tensor head_linear(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols = 0);
Tensor head_linear_transposed(Step& s, const Tensor& x, const HeadMatrices& m, int64_t tail_cols);

// Without frequencies it does nothing.
void rope(Step& s, const Tensor& x, const Rotation& rotation);
void append(Step& s, const Paged& cache, const Tensor& x);
Tensor attend(Step& s, const Tensor& q, const Paged& keys, const Paged& values, int64_t value_width,
              float scale, const Selection& selection = {});
// Memory for a selection, which may outlive the layer that makes it.
Selection blank_selection(Step& s, int64_t top_k, int64_t pool = 1, int64_t least_tail = 0);
void select_keys(Step& s, const IndexerOp& op);

Tensor previous(Step& s, const Recent& recent);
void remember(Step& s, const Recent& recent);

// These also record the updates of the rings that they read, except for attention with `sees_span`. Those
// that return a tensor fill in op.y.
void compress(Step& s, const CompressOp& op);
Tensor attend_sparsely(Step& s, SparseAttentionOp op, int64_t value_width);
Tensor short_conv(Step& s, const Tensor& x, Vector taps, const Ring& history, int64_t dilation = 1);
Tensor delta_rule(Step& s, DeltaRuleOp op);

struct Choice {
    int64_t top_k;
    const int32_t* ids;
    const float* weights;
    const int32_t* next_ids = nullptr;  // the next layer's router on the same input, for prefetching
};

Choice route(Step& s, const Tensor& x, const Weight& router, Vector bias, const Routing& routing,
             const uint8_t* table = nullptr);
// Ops that are recorded between dispatch_experts and combine_experts run while the experts are being fetched
// or computed elsewhere. They must not change x or dispatch other experts.
using Ticket = ExpertsOp;
Ticket dispatch_experts(Step& s, const Tensor& x, std::span<const Expert> experts, Activation activation,
                        const Choice& choice);
Tensor combine_experts(Step& s, const Ticket& ticket);

// A dense MLP: one expert that every row chooses.
Tensor mlp(Step& s, const Tensor& x, const Expert& expert, Activation activation);

}  // namespace spillway
