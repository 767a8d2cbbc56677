#include "models/family.h"

#include <nlohmann/json.hpp>

namespace spillway {

bool is_block_fp8(const Fields& config) {
    const Fields f = section(config, "quantization_config");
    if (text(f, "quant_method", "") != "fp8") return false;
    integers(f, "weight_block_size", kBlockSide, kBlockSide);
    return true;
}

void keep_layers(Json& config, int64_t layers, std::initializer_list<const char*> lists) {
    if (layers) config["num_hidden_layers"] = layers;
    const auto count = config["num_hidden_layers"].get<size_t>();
    for (const char* key : lists)
        if (config.contains(key) && config[key].is_array() && config[key].size() > count)
            config[key].get_ref<Json::array_t&>().resize(count);
}

void set_experts(Json& config, const char* count_key, const char* top_k_key, int64_t experts) {
    config[count_key] = experts;
    if (config[top_k_key] > experts) config[top_k_key] = experts;
}

}  // namespace spillway
