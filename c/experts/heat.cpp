#include "experts/heat.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace spillway {

constexpr float kHalfLifeTokens = 16;  // the best on a real trace; docs/performance.md
constexpr int64_t kMaxSampleTokens = 32;
constexpr float kLeastHeat = 1e-30f, kMostHeat = 1e6f;
constexpr std::string_view kSignature = "spillway heat 1\n";

void add_heat(ExpertLayer& layer, std::span<const int32_t> uses, int64_t rows) {
    const auto tokens = float(std::min(rows, kMaxSampleTokens));
    const float kept = std::exp2(-tokens / kHalfLifeTokens), share = tokens / float(rows);
    for (size_t id = 0; id < uses.size(); id++) {
        float& heat = layer.heat[id];
        heat = (heat < kLeastHeat ? 0 : heat * kept) + float(uses[id]) * share;  // denormals are slow
    }
}

// After the signature come the routed layers' heats, as float32.
Status save_heat(std::span<const ExpertLayer> layers, const std::string& path) {
    std::string data(kSignature);
    for (const ExpertLayer& layer : layers)
        if (is_routed(layer))
            data.append(reinterpret_cast<const char*>(layer.heat.data()), layer.heat.size() * sizeof(float));
    TRY(make_folders(path.substr(0, path.rfind('/'))));
    return write_file(path, data);
}

// A run with a draft head has more layers than one without; they share the first.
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
        left = left.subspan(layer.heat.size());
    }
    return true;
}

}  // namespace spillway
