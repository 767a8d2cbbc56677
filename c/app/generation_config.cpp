#include "app/generation_config.h"

#include <nlohmann/json.hpp>

#include "models/family.h"
#include "text/generation_file.h"

namespace spillway {

namespace {

struct Unsupported {
    const char* key;
    double neutral = 0;  // the value that changes nothing, as do false and an empty list
};

}  // namespace

constexpr Unsupported kUnsupported[] = {{"num_beams", 1},
                                        {"encoder_repetition_penalty", 1},
                                        {"guidance_scale", 1},
                                        {"penalty_alpha"},
                                        {"no_repeat_ngram_size"},
                                        {"encoder_no_repeat_ngram_size"},
                                        {"min_length"},
                                        {"min_new_tokens"},
                                        {"forced_bos_token_id", -1},
                                        {"forced_eos_token_id", -1},
                                        {"begin_suppress_tokens"},
                                        {"force_words_ids"},
                                        {"sequence_bias"},
                                        {"exponential_decay_length_penalty"},
                                        {"stop_strings"},
                                        {"token_healing"},
                                        {"dola_layers"},
                                        {"watermarking_config"}};
constexpr Unsupported kUnsupportedInSampling[] = {
    {"typical_p", 1}, {"epsilon_cutoff"}, {"eta_cutoff"}, {"top_h"}};

static void refuse_unless_neutral(const Fields& f, std::span<const Unsupported> settings) {
    for (const auto& [key, neutral] : settings) {
        if (!has(f, key)) continue;
        const Json& value = (*f.object)[key];
        expect(f, value == neutral || value == false || value.empty(), key,
               strf("is %.60s, which is not supported; remove it from the file", dump_json(value).c_str()));
    }
}

static void read_banned_tokens(const Fields& f, Sampling& sampling) {
    constexpr float kNever = -1e6;
    for (const int64_t id : integers(f, "suppress_tokens", 0, kMaxVocab))
        sampling.bias.push_back({int32_t(id), kNever});
    if (!has(f, "bad_words_ids")) return;
    const std::vector<int64_t> ends =
        integers(f, "eos_token_id", 0, INT32_MAX);  // which transformers never bans
    for (const Json& word : (*f.object)["bad_words_ids"]) {
        const bool is_token =
            word.is_array() && word.size() == 1 && word[0].is_number_unsigned() && word[0] <= kMaxVocab;
        expect(f, is_token, "bad_words_ids",
               "is supported only for words of one token; remove the others from the file");
        if (is_token && std::ranges::count(ends, word[0].get<int64_t>()) == 0)
            sampling.bias.push_back({word[0].get<int32_t>(), kNever});
    }
}

void read_sampling(const Fields& f, Sampling& sampling) {
    sampling.temperature = number(f, "temperature", 0, 100, sampling.temperature);
    sampling.top_k = std::max<int64_t>(0, integer(f, "top_k", -1, kMaxVocab, sampling.top_k));
    sampling.top_p = number(f, "top_p", 0, 1, sampling.top_p);
    sampling.min_p = number(f, "min_p", 0, 1, sampling.min_p);
}

Status read_generation_config(const std::string& folder, Sampling* sampling, int64_t* max_new_tokens) {
    std::string path;
    Json json;
    bool has_own_file = false;
    TRY(read_generation_file(folder, &path, &json, &has_own_file));
    Status status;
    const Fields f = fields_of(json, path, &status);
    if (boolean(f, "do_sample", false)) sampling->temperature = 1;
    if (boolean(f, "do_sample", has_own_file)) {
        read_sampling(f, *sampling);
        refuse_unless_neutral(f, kUnsupportedInSampling);
    } else if (has_own_file) {
        sampling->temperature = 0;
    }
    sampling->repetition_penalty = number(f, "repetition_penalty", 0.01, 100, sampling->repetition_penalty);
    read_banned_tokens(f, *sampling);
    *max_new_tokens = integer(f, "max_new_tokens", 1, INT64_MAX, INT64_MAX);
    refuse_unless_neutral(f, kUnsupported);
    return status;
}

}  // namespace spillway
