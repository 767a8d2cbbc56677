// Multi-head latent attention. Only the latent c and the key part that all heads share are cached; kv_b
// is folded into the query and the output, so no head's keys or values are ever formed.
#pragma once

#include "base/json.h"
#include "blocks/rope.h"
#include "state/layout.h"
#include "step/step.h"
#include "store/binder.h"

namespace spillway {

struct MlaConfig {
    int64_t heads;                      // M
    int64_t q_rank;                     // 0: one full-rank q_proj
    int64_t kv_rank;                    // R
    int64_t nope_dim;                   // n
    int64_t shared_dim;                 // r, the part of a key that all heads share
    int64_t value_dim;                  // v
    const char* output_gate = nullptr;  // the name of its matrix, if there is one
    const char* sinks = nullptr;        // likewise; they need a selection
    bool lists_plain_kv_b = false;      // synth leaves kv_b unquantised
    float eps = 0;                      // of the two latent norms
    Rope rope;                          // rotates the shared part; Kimi K3 has none
    bool rope_interleaves = true;
};

struct Mla {
    Weight q_a;   // [q_rank, D]
    Weight q_b;   // [M (n + r), q_rank], or [M (n + r), D]
    Weight kv_a;  // [R + r, D]
    Weight kv_b;  // [M (n + v), R]; or its two parts:
    Weight k_b;   // [M R, n], each head transposed
    Weight v_b;   // [M v, R]
    Weight gate;  // [M v, D]
    Weight out;   // [D, M v]
    Vector q_norm, kv_norm, sinks;
    Paged cache;  // [c, shared key part]
};

// The sizes, which every family spells alike.
MlaConfig mla_config(const Fields& f);
Mla bind_mla(Binder& b, StateLayout& state, const std::string& prefix, const MlaConfig& c, int64_t hidden,
             Listed listed = {});

struct MlaLatents {
    Tensor query;  // the input of q_b, which an indexer reads too
    Tensor gate;
};

// For a layer whose output is not wanted.
void mla_cache(Step& s, const Tensor& x, const Mla& w, const MlaConfig& c);

// The first half caches the step's rows; the second attends, to the selected positions or to all.
MlaLatents mla_latents(Step& s, const Tensor& x, const Mla& w, const MlaConfig& c);
Tensor mla_attend(Step& s, const MlaLatents& latents, const Mla& w, const MlaConfig& c,
                  const Selection& selection = {});

}  // namespace spillway
