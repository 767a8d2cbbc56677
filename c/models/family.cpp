#include "models/family.h"

#include <nlohmann/json.hpp>

namespace spillway {

// The last window's rows run every layer, since a draft head may read them.
int64_t skippable_layers(const Network& network, int64_t distance) {
    const auto [first_layer, look_back] = network.upper;
    if (look_back == 0 || distance <= look_back) return 0;
    return std::min(network.layers - first_layer, ceil_div(distance, look_back));
}

Fields sizes_of(const Fields& config) {
    return has(config, kTextSection) ? section(config, kTextSection) : config;
}

bool ties_head(const Fields& config) {
    constexpr const char* kKey = "tie_word_embeddings";
    return boolean(config, kKey, false) || boolean(sizes_of(config), kKey, false);
}

bool is_block_fp8(const Fields& config, int64_t side) {
    const Fields f = section(config, "quantization_config");
    if (text(f, "quant_method", "") != "fp8") return false;
    integers(f, "weight_block_size", side, side);
    return true;
}

std::vector<bool> layer_kinds(const Fields& f, const char* key, int64_t layers,
                              std::initializer_list<std::string_view> yes,
                              std::initializer_list<std::string_view> no) {
    std::vector<std::string> words = texts(f, key);
    if (words.empty()) return {};
    words.resize(layers);
    std::vector<bool> kinds;
    for (const std::string& word : words) {
        kinds.push_back(std::ranges::count(yes, word) > 0);
        expect(f, kinds.back() || std::ranges::count(no, word) > 0, key,
               strf("must say %s or %s for each of %ld layers", yes.begin()->data(), no.begin()->data(),
                    layers));
    }
    return kinds;
}

std::vector<bool> listed_layers(const Fields& f, const char* key, int64_t layers, int64_t first) {
    std::vector<bool> is_listed(layers);
    for (const int64_t number : integers(f, key, first, kMaxLayers))
        if (number - first < layers) is_listed[number - first] = true;
    return is_listed;
}

void keep_layers(Json& config, int64_t layers, std::initializer_list<const char*> lists) {
    if (layers) config["num_hidden_layers"] = layers;
    const auto count = config["num_hidden_layers"].get<size_t>();
    for (const char* key : lists)
        if (config.contains(key) && config[key].is_array() && config[key].size() > count)
            config[key].get_ref<Json::array_t&>().resize(count);
}

void keep_numbers(Json& config, int64_t end, std::initializer_list<const char*> lists) {
    for (const char* key : lists)
        if (config.contains(key) && config[key].is_array())
            std::erase_if(config[key].get_ref<Json::array_t&>(),
                          [&](const Json& number) { return number >= end; });
}

void set_experts(Json& config, const char* count_key, const char* top_k_key, int64_t experts) {
    config[count_key] = experts;
    if (config[top_k_key] > experts) config[top_k_key] = experts;
}

}  // namespace spillway
