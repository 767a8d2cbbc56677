#include "blocks/mla.h"

#include <cmath>

namespace spillway {

MlaConfig mla_config(const Fields& f) {
    MlaConfig c = {
        .heads = integer(f, "num_attention_heads", 1, 512),
        .q_rank = integer(f, "q_lora_rank", 1, kMaxWidth, 0),
        .kv_rank = integer(f, "kv_lora_rank", 1, kMaxKeyWidth),
        .nope_dim = integer(f, "qk_nope_head_dim", 1, 1024),
        .shared_dim = integer(f, "qk_rope_head_dim", 0, 1024),
        .value_dim = integer(f, "v_head_dim", 1, 1024),
    };
    expect(f, c.kv_rank + c.shared_dim <= kMaxKeyWidth, "kv_lora_rank",
           strf("plus qk_rope_head_dim must not exceed %ld", kMaxKeyWidth));
    return c;
}

Mla bind_mla(Binder& b, StateLayout& state, const std::string& prefix, const MlaConfig& c, int64_t hidden,
             Listed listed) {
    const int64_t q_cols = c.heads * (c.nope_dim + c.shared_dim), out_cols = c.heads * c.value_dim;
    Mla w = {};
    if (c.q_rank) {
        w.q_a = bind_matrix(b, prefix + "q_a_proj", {c.q_rank, hidden}, listed);
        w.q_norm = bind_gain(b, prefix + "q_a_layernorm", c.q_rank);
        w.q_b = bind_matrix(b, prefix + "q_b_proj", {q_cols, c.q_rank}, listed);
    } else {
        w.q_b = bind_matrix(b, prefix + "q_proj", {q_cols, hidden}, listed);
    }
    w.kv_a = bind_matrix(b, prefix + "kv_a_proj_with_mqa", {c.kv_rank + c.shared_dim, hidden}, listed);
    w.kv_norm = bind_gain(b, prefix + "kv_a_layernorm", c.kv_rank);
    if (has_tensor(b, prefix + "k_b_proj.weight")) {
        w.k_b = bind_matrix(b, prefix + "k_b_proj", {c.heads * c.kv_rank, c.nope_dim});
        w.v_b = bind_matrix(b, prefix + "v_b_proj", {out_cols, c.kv_rank});
    } else {
        w.kv_b = bind_matrix(b, prefix + "kv_b_proj", {c.heads * (c.nope_dim + c.value_dim), c.kv_rank},
                             c.lists_plain_kv_b ? Listed{} : listed);
    }
    if (c.output_gate) w.gate = bind_matrix(b, prefix + c.output_gate, {out_cols, hidden});
    if (c.sinks) w.sinks = bind_vector(b, prefix + c.sinks, {c.heads}, {0, 1}, true);
    w.out = bind_matrix(b, prefix + "o_proj", {hidden, out_cols}, listed);
    w.cache = declare_paged(state, 1, c.kv_rank + c.shared_dim);
    return w;
}

// The shared part is the last columns, of a query's heads and of a cached row alike.
static void turn_shared_part(Step& s, const Tensor& x, int64_t first_col, const MlaConfig& c) {
    rope(s, x, {c.rope.frequencies, first_col + c.shared_dim, first_col, c.rope_interleaves});
}

static void cache_latent(Step& s, const Tensor& kv, const Mla& w, const MlaConfig& c) {
    const Tensor latent = columns(kv, 0, c.kv_rank);
    assign(s, latent, rmsnorm(s, latent, w.kv_norm, c.eps));
    turn_shared_part(s, kv, c.kv_rank, c);
    append(s, w.cache, kv);
}

void mla_cache(Step& s, const Tensor& x, const Mla& w, const MlaConfig& c) {
    cache_latent(s, linear(s, x, w.kv_a), w, c);
}

MlaLatents mla_latents(Step& s, const Tensor& x, const Mla& w, const MlaConfig& c) {
    const Tensor kv = linear(s, x, w.kv_a), raw_query = c.q_rank ? linear(s, x, w.q_a) : x;
    const Tensor gate = c.output_gate ? linear(s, x, w.gate) : Tensor{};
    const Tensor query = c.q_rank ? rmsnorm(s, raw_query, w.q_norm, c.eps) : x;
    cache_latent(s, kv, w, c);
    return {query, gate};
}

Tensor mla_attend(Step& s, const MlaLatents& latents, const Mla& w, const MlaConfig& c,
                  const Selection& selection) {
    const Tensor q = linear(s, latents.query, w.q_b);
    turn_shared_part(s, q, c.nope_dim, c);
    const bool is_split = w.k_b.rows > 0;
    const Tensor latent_q =
        is_split ? head_linear(s, q, {w.k_b, c.heads, 0, c.kv_rank}, c.shared_dim)
                 : head_linear_transposed(s, q, {w.kv_b, c.heads, 0, c.nope_dim}, c.shared_dim);
    const float scale = c.rope.softmax_factor / std::sqrt(float(c.nope_dim + c.shared_dim));
    const SparseAttentionOp sparse = {.q = latent_q,
                                      .heads = c.heads,
                                      .cache = w.cache,
                                      .selection = selection,
                                      .sinks = w.sinks,
                                      .scale = scale};
    const Tensor mixed = selection.rows ? attend_sparsely(s, sparse, c.kv_rank)
                                        : attend(s, latent_q, w.cache, w.cache, c.kv_rank, scale);
    const Tensor heads =
        head_linear(s, mixed, {is_split ? w.v_b : w.kv_b, c.heads, is_split ? 0 : c.nope_dim, c.value_dim});
    if (c.output_gate) sigmoid_gate(s, heads, latents.gate);
    return linear(s, heads, w.out);
}

}  // namespace spillway
