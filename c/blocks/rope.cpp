#include "blocks/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace spillway {

constexpr double kTurn = 2 * std::numbers::pi;

Fields rope_section(const Fields& config) {
    return section(config, has(config, "rope_parameters") ? "rope_parameters" : "rope_scaling");
}

double rope_theta(const Fields& config) {
    const Fields scaling = rope_section(config);
    return number(has(scaling, "rope_theta") ? scaling : config, "rope_theta", 1.001, 1e12, 1e4);
}

// Both kinds slow the waves that are long against the original context, leave the short ones, and blend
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
    const double low = std::max(std::floor(pair_with(number(f, "beta_fast", 1e-3, 1e6, 32))), 0.0);
    const double high =
        std::min(std::ceil(pair_with(number(f, "beta_slow", 1e-3, 1e6, 1))), double(cols - 1));
    expect(f, boolean(f, "truncate", true), "truncate", "must be true");
    number(f, "attention_factor", 1, 1, 1);  // would scale sine and cosine
    std::vector<double> shares(cols / 2);
    for (size_t i = 0; i < shares.size(); i++)
        shares[i] = (double(i) - low) / (high == low ? 1e-3 : high - low);
    return shares;
}

Rope make_rope(int64_t cols, double theta, const Fields& scaling, std::string_view supported) {
    std::vector<double> frequencies(cols / 2);
    for (size_t i = 0; i < frequencies.size(); i++)
        frequencies[i] = std::pow(theta, -2.0 * double(i) / double(cols));
    const std::string type = text(scaling, has(scaling, "rope_type") ? "rope_type" : "type", "default");
    expect(scaling, type == "default" || type == supported, "rope_type",
           "is " + type + ", which is not supported");
    if (type != supported) return {{frequencies.begin(), frequencies.end()}};

    const double factor = number(scaling, "factor", 1, 1e6),
                 original = number(scaling, "original_max_position_embeddings", 1, 1e9);
    const std::vector<double> shares = type == "yarn" ? yarn_shares(scaling, cols, theta, original)
                                                      : llama3_shares(scaling, frequencies, original);
    for (size_t i = 0; i < frequencies.size(); i++)
        frequencies[i] *= std::lerp(1.0, 1 / factor, std::clamp(shares[i], 0.0, 1.0));
    const double magnitude = 1 + 0.1 * number(scaling, "mscale_all_dim", 0, 100, 0) * std::log(factor);
    return {{frequencies.begin(), frequencies.end()}, float(magnitude * magnitude)};
}

}  // namespace spillway
