// The weights of a synthetic checkpoint, laid out under a header that llama.cpp's converter wrote for it.
// tools/oracle/gguf_headers.py makes those headers.
#pragma once

#include <map>

#include "blocks/rope.h"
#include "runner.h"
#include "store/gguf_names.h"
#include "store/gguf_writer.h"

namespace spillway {

using FloatList = std::vector<float>;

struct Conversion {
    Json keys, shapes;
    std::string architecture = keys["general.architecture"];
    std::map<std::string, FloatList> tensors = {};

    int64_t key(const char* name) const { return keys.value(architecture + '.' + name, int64_t(0)); }
    GgufName name_of(const std::string& published) const {
        for (const GgufName& name : gguf_names(published, key("block_count") - key("nextn_predict_layers")))
            if (shapes.contains(name.name)) return name;
        return {};
    }
};

// From `first` on, each run of [a, b, inner] values becomes [b, a, inner].
inline void swap_axes(FloatList& values, int64_t a, int64_t b, int64_t inner, int64_t first = 0) {
    const FloatList before = values;
    for (int64_t run = first; run < std::ssize(values); run += a * b * inner)
        for (int64_t i = 0; i < a * b; i++)
            std::copy_n(&before.at(run + i * inner), inner, &values.at(run + (i % b * a + i / b) * inner));
}

// Of each run of `period` values, `count` from `first` on.
inline FloatList part_of_runs(const FloatList& values, int64_t period, int64_t first, int64_t count) {
    FloatList part;
    for (int64_t run = 0; run < std::ssize(values); run += period)
        part.insert(part.end(), values.begin() + run + first, values.begin() + run + first + count);
    return part;
}

inline void put(Conversion& c, const std::string& published, FloatList values) {
    const auto [name, stored] = c.name_of(published);
    REQUIRE_MESSAGE(!name.empty(), published);
    FloatList& tensor = c.tensors[name];
    if (stored == Stored::negative_exp)
        for (float& value : values) value = -std::exp(value);
    if (name.ends_with("ssm_a")) values.resize(c.shapes[name][0]);
    const bool is_product = name.ends_with("_score.weight") || name.ends_with("engram_gate.weight");
    if (is_product && !tensor.empty())
        std::ranges::transform(tensor, values, tensor.begin(), std::multiplies());
    else
        tensor.insert(stored == Stored::first_rows ? tensor.begin() : tensor.end(), values.begin(),
                      values.end());
}

inline void deal_value_heads(const Conversion& c, const ListedTensor& t, FloatList& values) {
    const int64_t keys = c.key("ssm.group_count"), heads = c.key("ssm.time_step_rank"),
                  dim = c.key("ssm.state_size");
    const int64_t cols = std::ssize(values) / t.shape.dims[0];
    if (t.name.ends_with("out_proj.weight"))
        swap_axes(values, keys, heads / keys, dim);
    else if (t.name.ends_with("qkv.weight") || t.name.ends_with("conv1d.weight"))
        swap_axes(values, keys, heads / keys, dim * cols, 2 * keys * dim * cols);
    else if (!t.name.ends_with("norm.weight"))
        swap_axes(values, keys, heads / keys, std::ssize(values) / heads);
}

inline void put_experts(Conversion& c, const ListedTensor& t, const std::string& layer,
                        const FloatList& values) {
    const auto has = [&](const char* part) { return t.name.find(part) != std::string::npos; };
    const bool is_fused = !c.name_of(layer + "experts.gate_up").name.empty();
    const int64_t each = std::ssize(values) / t.shape.dims[0];
    if (has("down_proj") || has(".w2.") || has("output_linear"))
        return put(c, layer + "experts.down", values);
    if (is_fused) return put(c, layer + "experts.gate_up", values);
    if (t.shape.rank == 2)
        return put(c, layer + (has("up_proj") || has(".w3.") ? "experts.up" : "experts.gate"), values);
    put(c, layer + "experts.gate", part_of_runs(values, each, 0, each / 2));
    put(c, layer + "experts.up", part_of_runs(values, each, each / 2, each / 2));
}

inline void convert_tensor(Conversion& c, const ListedTensor& t, FloatList values) {
    const auto has = [&](const char* part) { return t.name.find(part) != std::string::npos; };
    const std::string layer = t.name.substr(0, t.name.find('.', t.name.find("layers.") + 7) + 1);
    const int64_t cols = t.shape.dims[t.shape.rank - 1], size = std::ssize(values);
    if (has("norm") && c.key("ssm.group_count") && !has("linear_attn.norm"))
        for (float& value : values) value += 1;
    if (has("linear_attn.")) deal_value_heads(c, t, values);
    if ((c.architecture == "llama" || c.architecture == "granitemoe") && (has(".q_proj") || has(".k_proj")))
        swap_axes(values, 2, c.key("rope.dimension_count") / 2, cols);
    if (has(".experts.") || has("put_linear")) return put_experts(c, t, layer, values);
    if (has("ngram_embedding") || has("engram.embed")) return put(c, "ngram_tables", values);
    if (has("kv_b_proj")) {
        const int64_t head = size / c.key("attention.head_count"),
                      of_keys = head - c.key("attention.value_length_mla") * cols;
        FloatList keys = part_of_runs(values, head, 0, of_keys);
        swap_axes(keys, of_keys / cols, cols, 1);
        put(c, layer + "self_attn.k_b_proj", keys);
        return put(c, layer + "self_attn.v_b_proj", part_of_runs(values, head, of_keys, head - of_keys));
    }
    if (has("index_qk_proj")) {
        const int64_t of_key = c.key("attention.indexer.key_length") * cols;
        put(c, layer + "self_attn.indexer.q_proj", part_of_runs(values, size, 0, size - of_key));
        return put(c, layer + "self_attn.indexer.k_proj", part_of_runs(values, size, size - of_key, of_key));
    }
    put(c, has("mtp.fc_") ? "mtp.fc" : t.name, values);
    if (has("mtp.fc_hidden")) swap_axes(c.tensors[c.name_of("mtp.fc").name], 2, cols, cols);
}

// Ids are given as the bits of int32.
inline FloatList values_of(Binder& binder, const ListedTensor& t) {
    FloatList values(element_count(t.shape));
    if (t.ids_below) {
        const uint8_t* ids = bind_ids(binder, t.name, t.shape, t.ids_below);
        for (int64_t i = 0; i < std::ssize(values); i++)
            values[i] = std::bit_cast<float>(int32_t(table_entry(ids, i)));
        return values;
    }
    const Weight w = t.packing ? bind_matrix(binder, with_suffix(t.name, ""), t.shape)
                               : bind_float_matrix(binder, t.name, t.shape);
    REQUIRE_OK(binder_status(binder));
    for (int64_t i = 0; i < std::ssize(values); i++) values[i] = weight_at(w, i / w.cols, i % w.cols);
    return values;
}

inline FloatList rope_divisors(const ModelConfig& config, int64_t cols) {
    Status status;
    const Fields f = fields_of(*config.json, "", &status);
    const FloatList scaled = make_rope(cols, rope_theta(f), rope_section(f), f).frequencies;
    FloatList divisors = make_rope(cols, rope_theta(f), section(f, "none"), f).frequencies;
    std::ranges::transform(divisors, scaled, divisors.begin(), std::divides());
    return divisors;
}

inline GgufFile converted(const std::string& folder, const Json& header) {
    Conversion c = {header["keys"], header["tensors"]};
    ModelConfig config;
    Checkpoint checkpoint;
    Binder lister, binder = {&checkpoint};
    StateLayout state = {.with_draft_head = true};
    Network network;
    REQUIRE_OK(config_open(folder, &config));
    REQUIRE_OK(checkpoint_open(folder, &checkpoint));
    REQUIRE_OK(bind_network(config, lister, state, &network));
    for (const ListedTensor& tensor : lister.listing)
        if (tensor.integers.empty()) convert_tensor(c, tensor, values_of(binder, tensor));
    if (c.shapes.contains("rope_freqs.weight"))
        put(c, "rope_freqs", rope_divisors(config, c.key("rope.dimension_count")));

    GgufFile file = {c.keys};
    for (const auto& [name, shape] : c.shapes.items()) {
        const WrittenTensor& tensor = file.tensors.emplace_back(WrittenTensor{
            name, shape, name.ends_with("tid2eid.weight") ? 26u : 0u, float_bytes(c.tensors[name])});
        REQUIRE_MESSAGE(std::ssize(tensor.data) == 4 * row_count(tensor) * tensor.shape.back(), tensor.name);
    }
    return file;
}

}  // namespace spillway
