#include "experts/heat.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace spillway {

// These gave the best hit rate on a real routing trace; see docs/performance.md.
constexpr float kFadingHalfLifeTokens = 2, kLastingHalfLifeTokens = 128, kLastingWeight = 0.1f;
constexpr int64_t kMaxSampleTokens = 256;
constexpr float kLeastHeat = 1e-30f, kMostHeat = 1e6f;
constexpr std::string_view kSignature = "spillway heat 1\n";

void add_heat(ExpertLayer& layer, std::span<const int32_t> uses, int64_t rows) {
    const auto tokens = float(std::min(rows, kMaxSampleTokens));
    const float fades = std::exp2(-tokens / kFadingHalfLifeTokens),
                lasts = std::exp2(-tokens / kLastingHalfLifeTokens);
    const float fading_share = (1 - fades) / (1 - std::exp2(-1 / kFadingHalfLifeTokens)) / float(rows),
                lasting_share = kLastingWeight * tokens / float(rows);
    for (size_t id = 0; id < uses.size(); id++) {
        float& lasting = layer.lasting[id];
        const float fading = (layer.heat[id] - lasting) * fades + float(uses[id]) * fading_share;
        lasting = (lasting < kLeastHeat ? 0 : lasting * lasts) +
                  float(uses[id]) * lasting_share;  // denormals are slow
        layer.heat[id] = lasting + (fading < kLeastHeat ? 0 : fading);
    }
}

// After the signature come the routed layers' lasting heats, as float32.
Status save_heat(std::span<const ExpertLayer> layers, const std::string& path) {
    std::string data(kSignature);
    for (const ExpertLayer& layer : layers)
        if (is_routed(layer))
            data.append(reinterpret_cast<const char*>(layer.lasting.data()),
                        layer.lasting.size() * sizeof(float));
    TRY(make_folders(path.substr(0, path.rfind('/'))));
    return write_file(path, data);
}

// A draft head's layers come last, so a file serves runs with and without the head.
bool load_heat(std::span<ExpertLayer> layers, const std::string& path) {
    std::string data;
    if (!read_file(path, &data).ok() || !data.starts_with(kSignature)) return false;
    std::vector<float> values((data.size() - kSignature.size()) / sizeof(float));
    if (values.empty()) return false;
    memcpy(values.data(), data.data() + kSignature.size(), values.size() * sizeof(float));
    if (!std::ranges::all_of(values, [](float heat) { return heat >= 0 && heat < kMostHeat; })) return false;
    std::span<const float> left = values;
    for (ExpertLayer& layer : layers) {
        if (!is_routed(layer) || left.size() < layer.heat.size()) continue;
        std::ranges::copy(left.first(layer.heat.size()), layer.heat.begin());
        layer.lasting = layer.heat;
        left = left.subspan(layer.heat.size());
    }
    return true;
}

}  // namespace spillway
