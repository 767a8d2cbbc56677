// Writing GGUF files, for tests and for the fuzzer's seeds.
#pragma once

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/random.h"
#include "format/quants.h"
#include "store/shard.h"
#include "text/encoding.h"

namespace spillway {

struct WrittenTensor {
    std::string name;
    std::vector<int64_t> shape;  // columns last
    uint32_t type = 0;           // F32
    std::string data = {};
};

struct GgufFile {
    Json keys = Json::object();
    std::vector<WrittenTensor> tensors = {};
};

template <class T>
std::string raw_bytes(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string float_bytes(const std::vector<float>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

inline std::string gguf_string(const std::string& text) { return raw_bytes(uint64_t(text.size())) + text; }

inline uint32_t gguf_value_type(const Json& value) {
    return value.is_number_float() ? 6
           : value.is_boolean()    ? 7
           : value.is_string()     ? 8
           : value.is_array()      ? 9
                                   : 11;
}

inline std::string gguf_value(const Json& value) {
    if (value.is_number_float()) return raw_bytes(value.get<float>());
    if (value.is_boolean()) return raw_bytes(value.get<bool>());
    if (value.is_string()) return gguf_string(value);
    if (value.is_number()) return raw_bytes(value.get<int64_t>());
    std::string list =
        raw_bytes(value.empty() ? 0u : gguf_value_type(value[0])) + raw_bytes(uint64_t(value.size()));
    for (const Json& item : value) list += gguf_value(item);
    return list;
}

inline std::string gguf_bytes(const GgufFile& file) {
    const int64_t alignment = file.keys.value("general.alignment", 32);
    std::string header = "GGUF" + raw_bytes(3) + raw_bytes(uint64_t(file.tensors.size())) +
                         raw_bytes(uint64_t(file.keys.size())),
                data;
    for (const auto& [key, value] : file.keys.items())
        header.append(gguf_string(key)).append(raw_bytes(gguf_value_type(value))).append(gguf_value(value));
    for (const WrittenTensor& tensor : file.tensors) {
        data.resize(round_up(std::ssize(data), alignment));
        header += gguf_string(tensor.name) + raw_bytes(uint32_t(tensor.shape.size()));
        for (size_t i = tensor.shape.size(); i-- > 0;) header += raw_bytes(tensor.shape[i]);
        header += raw_bytes(tensor.type) + raw_bytes(uint64_t(data.size()));
        data += tensor.data;
    }
    if (!data.empty()) header.resize(round_up(std::ssize(header), alignment));
    return header + data;
}

// As llama-gguf-split's --no-tensor-first-split has it.
inline std::vector<GgufFile> split_in_three(const GgufFile& whole) {
    std::vector<GgufFile> files = {{whole.keys}, {}, {}};
    for (size_t i = 0; i < whole.tensors.size(); i++) files[1 + i % 2].tensors.push_back(whole.tensors[i]);
    for (int i = 0; i < 3; i++)
        files[i].keys.update(
            {{"split.no", i}, {"split.count", 3}, {"split.tensors.count", whole.tensors.size()}});
    return files;
}

inline int64_t row_count(const WrittenTensor& tensor) {
    int64_t rows = 1;
    for (size_t i = 0; i + 1 < tensor.shape.size(); i++) rows *= tensor.shape[i];
    return rows;
}

inline WrittenTensor random_quant(const std::string& name, const std::vector<int64_t>& shape,
                                  const GgmlType& type, uint64_t seed) {
    WrittenTensor tensor = {name, shape, uint32_t(type.id)};
    const int64_t rows = row_count(tensor), cols = shape.back();
    tensor.data.resize(rows * code_bytes(type.format, cols));
    for (size_t i = 0; i < tensor.data.size(); i++) tensor.data[i] = char(random_bits(seed, i));
    scale_random_quant(type.format, rows, cols, 1 / std::sqrt(float(cols)),
                       reinterpret_cast<uint8_t*>(tensor.data.data()));
    return tensor;
}

inline const GgmlType& quant_type(Format format) {
    return *std::ranges::find(kQuantTypes, format, &GgmlType::format);
}

// The 256 bytes, "ab", " ab", two control tokens, an added word, and an unused id.
inline Json tiny_tokenizer() {
    Json tokens, types;
    for (int byte = 0; byte < 256; byte++) tokens.push_back(to_byte_level(std::string(1, char(byte))));
    for (const char* token : {"ab", "Ġab", "<|im_start|>", "<|im_end|>", "new word", "[PAD261]"})
        tokens.push_back(token);
    types = std::vector<int>(258, 1);
    for (const int type : {3, 3, 4, 5}) types.push_back(type);
    return {
        {"tokenizer.ggml.model", "gpt2"},
        {"tokenizer.ggml.pre", "qwen2"},
        {"tokenizer.ggml.tokens", tokens},
        {"tokenizer.ggml.token_type", types},
        {"tokenizer.ggml.merges", Json::array({"a b", "Ġ ab"})},
        {"tokenizer.ggml.bos_token_id", 258},
        {"tokenizer.ggml.eos_token_id", 259},
        {"tokenizer.chat_template",
         "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
         "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"}};
}

// A Qwen3 MoE whose matrices take the types in turn. `width` must suit their blocks.
inline GgufFile tiny_moe(std::span<const GgmlType> types, int64_t width, int64_t layers, int64_t experts) {
    GgufFile file = {tiny_tokenizer()};
    file.keys.update({{"general.architecture", "qwen3moe"},
                      {"qwen3moe.block_count", layers},
                      {"qwen3moe.context_length", 4096},
                      {"qwen3moe.embedding_length", width},
                      {"qwen3moe.attention.head_count", 2},
                      {"qwen3moe.attention.layer_norm_rms_epsilon", 1e-5},
                      {"qwen3moe.expert_count", experts},
                      {"qwen3moe.expert_used_count", 2},
                      {"qwen3moe.expert_feed_forward_length", width}});
    size_t matrices = 0;
    const auto matrix = [&](const std::string& name, const std::vector<int64_t>& shape) {
        file.tensors.push_back(
            random_quant(name + ".weight", shape, types[matrices % types.size()], matrices));
        matrices++;
    };
    const auto gain = [&](const std::string& name, int64_t size) {
        file.tensors.push_back({name + ".weight", {size}, 0, float_bytes(std::vector<float>(size, 1))});
    };
    matrix("token_embd", {262, width});
    gain("output_norm", width);
    for (int64_t l = 0; l < layers; l++) {
        const std::string block = strf("blk.%ld.", l);
        for (const char* name : {"attn_norm", "ffn_norm"}) gain(block + name, width);
        for (const char* name : {"attn_q_norm", "attn_k_norm"}) gain(block + name, width / 2);
        for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output"})
            matrix(block + name, {width, width});
        matrix(block + "ffn_gate_inp", {experts, width});
        for (const char* name : {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"})
            matrix(block + name, {experts, width, width});
    }
    return file;
}

inline GgufFile tiny_moe(Format format = Format::q8_0) {
    return tiny_moe({&quant_type(format), 1}, 32, 1, 3);
}

}  // namespace spillway
