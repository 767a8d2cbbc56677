#include "blocks/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace spillway {

constexpr double kTurn = 2 * std::numbers::pi;

Fields rope_section(const Fields& config) {
    const Fields scaling = section(config, "rope_scaling");
    return has(scaling, "rope_type") || has(scaling, "type") ? scaling : section(config, "rope_parameters");
}

double rope_theta(const Fields& config) {
    const Fields scaling = rope_section(config);
    // transformers would fall back on its default without a word, which ruins the model.
    expect(config,
           has(scaling, "rope_theta") || has(config, "rope_theta") ||
               !has(section(config, "rope_parameters"), "rope_theta"),
           "rope_scaling", "hides rope_parameters and its rope_theta; move its fields into rope_parameters");
    return number(has(scaling, "rope_theta") ? scaling : config, "rope_theta", 1.001, 1e12, 1e4);
}

// Llama 3 and YaRN slow the waves that are long against the original context, leave the short ones, and blend
// those between. Each gives the share of every frequency that is slowed.
static std::vector<double> llama3_shares(const Fields& f, const std::vector<double>& frequencies,
                                         double original) {
    const double low = number(f, "low_freq_factor", 1e-3, 1e6),
                 high = number(f, "high_freq_factor", low + 1e-3, 1e7);
    std::vector<double> shares(frequencies.size());
    for (size_t i = 0; i < shares.size(); i++)
        shares[i] = (high - original * frequencies[i] / kTurn) / (high - low);
    return shares;
}

static std::vector<double> yarn_shares(const Fields& f, int64_t cols, double theta, double original) {
    const auto pair_with = [&](double turns) {
        return double(cols) * std::log(original / (kTurn * turns)) / (2 * std::log(theta));
    };
    const bool truncates = boolean(f, "truncate", true);
    const double first = pair_with(number(f, "beta_fast", 1e-3, 1e6, 32)),
                 last = pair_with(number(f, "beta_slow", 1e-3, 1e6, 1));
    const double low = std::max(truncates ? std::floor(first) : first, 0.0);
    const double high = std::min(truncates ? std::ceil(last) : last, double(cols - 1));
    std::vector<double> shares(cols / 2);
    for (size_t i = 0; i < shares.size(); i++)
        shares[i] = (double(i) - low) / (high == low ? 1e-3 : high - low);
    return shares;
}

static double yarn_gain(double factor, double weight) { return 1 + 0.1 * weight * std::log(factor); }

static float yarn_magnitude(const Fields& f, double factor) {
    const double own = number(f, "mscale", 0, 100, 0), common = number(f, "mscale_all_dim", 0, 100, 0);
    const double implied =
        own > 0 && common > 0 ? yarn_gain(factor, own) / yarn_gain(factor, common) : yarn_gain(factor, 1);
    return float(number(f, "attention_factor", 1e-3, 1e3, implied));
}

Rope make_rope(int64_t cols, double theta, const Fields& scaling, const Fields& config) {
    std::vector<double> frequencies(cols / 2);
    for (size_t i = 0; i < frequencies.size(); i++)
        frequencies[i] = std::pow(theta, -2.0 * double(i) / double(cols));
    const std::string type = text(scaling, has(scaling, "rope_type") ? "rope_type" : "type", "default");
    const bool stretches = type == "linear" || type == "llama3" || type == "yarn";
    expect(scaling, stretches || type == "default" || type == "dynamic", "rope_type",
           strf("is %.40s, which is not supported", type.c_str()));
    if (type == "default") return {{frequencies.begin(), frequencies.end()}};

    constexpr const char* kOriginal = "original_max_position_embeddings";
    const double longest = number(config, "max_position_embeddings", 1, 1e9);
    const double original = number(has(config, kOriginal) ? config : scaling, kOriginal, 1, 1e9, longest);
    const double factor =
        number(scaling, "factor", 1, 1e6,
               type == "yarn" ? std::optional(std::max(longest / original, 1.0)) : std::nullopt);
    const std::vector<double> shares = type == "yarn" ? yarn_shares(scaling, cols, theta, original)
                                       : type == "llama3"
                                           ? llama3_shares(scaling, frequencies, original)
                                           : std::vector<double>(frequencies.size(), stretches ? 1 : 0);
    for (size_t i = 0; i < frequencies.size(); i++)
        frequencies[i] *= std::lerp(1.0, 1 / factor, std::clamp(shares[i], 0.0, 1.0));
    const double gain = yarn_gain(factor, number(scaling, "mscale_all_dim", 0, 100, 0));
    return {.frequencies = {frequencies.begin(), frequencies.end()},
            .magnitude = type == "yarn" ? yarn_magnitude(scaling, factor) : 1,
            .softmax_factor = float(gain * gain),
            .context = type == "yarn" ? int64_t(factor * original) : 0};
}

}  // namespace spillway
