#include "text/generation_file.h"

#include <nlohmann/json.hpp>

#include "store/gguf.h"
#include "store/gguf_files.h"

namespace spillway {

Json gguf_generation_config(const Json& metadata) {
    Json json = {{"eos_token_id", Json::array()}};
    for (const char* end : {"eos", "eot", "eom"})
        if (const std::string key = strf("tokenizer.ggml.%s_token_id", end); metadata.contains(key))
            json["eos_token_id"].push_back(metadata[key]);
    for (const auto& [gguf, ours] : {std::pair("temp", "temperature"),
                                     {"top_k", "top_k"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"},
                                     {"penalty_repeat", "repetition_penalty"}})
        if (const std::string key = strf("general.sampling.%s", gguf); metadata.contains(key))
            json[ours] = metadata[key];
    return json;
}

Status read_generation_file(const std::string& folder, std::string* path, Json* json, bool* is_own) {
    if (is_gguf(folder)) {
        *path = folder;
        *is_own = true;
        TRY(read_gguf_metadata(folder, GgufLists::no_vocabulary, json));
        *json = gguf_generation_config(*json);
        return {};
    }
    *is_own = path_exists(folder + "/generation_config.json");
    *path = folder + (*is_own ? "/generation_config.json" : "/config.json");
    *json = Json::object();
    return path_exists(*path) ? read_json(*path, json) : Status{};
}

}  // namespace spillway
