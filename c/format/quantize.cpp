#include "format/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "format/encode.h"

namespace spillway {

using Group = std::array<float, kGroupCols>;

// The midpoints between q4's levels are multiples of a half, so a value's half-step names its nearest level.
constexpr int kHalfSteps = 128;
constexpr auto kNearestCode = [] {
    std::array<uint8_t, kHalfSteps> codes = {};
    for (int i = 0; i < kHalfSteps; i++)
        while (codes[i] < 15 && i - kHalfSteps / 2 >= q4_level(codes[i]) + q4_level(codes[i] + 1)) codes[i]++;
    return codes;
}();
constexpr auto kNearestLevel = [] {
    std::array<float, kHalfSteps> levels = {};
    for (int i = 0; i < kHalfSteps; i++) levels[i] = float(q4_level(kNearestCode[i]));
    return levels;
}();

static int half_step(float x) {
    return int(std::min(std::max(2 * x + kHalfSteps / 2.0f, 0.0f), kHalfSteps - 1.0f));
}

template <Format F>
static float nearest_level(float x) {
    if constexpr (F == Format::q4) return kNearestLevel[half_step(x)];
    return float(int(std::min(std::max(x + 128.5f, 0.0f), 255.0f)) - 128);
}

static float rounded(float x) { return bf16(to_bf16(x)); }

// Each trial puts the group's extreme value near one end of the levels. q4 then refits the scale to the codes
// that this gave; for q8, rounding the refitted scale would undo more than it gains.
template <Format F>
static float best_scale(const Group& x, float extreme) {
    constexpr int kTrials = F == Format::q4 ? 16 : 8;
    constexpr float kQ4Ends[] = {-26,    -27.5f, -29,   -30, -31,   -32, -33,   -34,
                                 -35.5f, -37,    22.5f, 24,  25.5f, 27,  28.5f, 30};
    float scales[kTrials], inverses[kTrials], products[kTrials] = {}, squares[kTrials] = {};
    for (int t = 0; t < kTrials; t++) {
        scales[t] = rounded(extreme / (F == Format::q4 ? kQ4Ends[t] : float(t - 128)));
        inverses[t] = 1 / scales[t];
    }
    for (const float value : x) {
        for (int t = 0; t < kTrials; t++) {
            const float level = nearest_level<F>(value * inverses[t]);
            products[t] += level * value;
            squares[t] += level * level;
        }
    }
    float best = scales[0];
    double least_error = INFINITY;  // short of the sum of x squared, which all share
    for (int t = 0; t < kTrials; t++) {
        const double scale = F == Format::q4 ? rounded(products[t] / squares[t]) : scales[t];
        const double error = scale * (scale * squares[t] - 2.0 * products[t]);
        if (error < least_error) {
            least_error = error;
            best = float(scale);
        }
    }
    return best;
}

template <Format F>
static float quantize_group(const Group& x, uint8_t* codes) {
    constexpr float kLeastMagnitude = 1e-30f;
    const float extreme = *std::ranges::max_element(x, {}, [](float value) { return std::abs(value); });
    const bool finite = std::ranges::all_of(x, [](float value) { return std::isfinite(value); });
    const bool usable = finite && std::abs(extreme) > kLeastMagnitude;
    const float scale = usable ? best_scale<F>(x, extreme) : finite ? 0 : NAN;
    const auto scaled = [&](int i) { return usable ? x[i] / scale : 0; };
    for (int i = 0; i < code_bytes(F, kGroupCols); i++)
        codes[i] = F == Format::q8 ? uint8_t(int(nearest_level<F>(scaled(i))))
                                   : kNearestCode[half_step(scaled(2 * i))] |
                                         kNearestCode[half_step(scaled(2 * i + 1))] << 4;
    return scale;
}

void quantize_row(const Weight& from, int64_t row, Format to, uint8_t* codes, uint8_t* scales) {
    const Weight values = weight_rows(from, row, 1);
    for (int64_t first = 0; first < from.cols; first += kGroupCols) {
        const int64_t cols = std::min<int64_t>(kGroupCols, from.cols - first);
        Group x = {};
        if (is_quant(from.format))
            dequantize_group(values, 0, first / kGroupCols, x.data());
        else
            for (int64_t i = 0; i < cols; i++) x[i] = weight_at(values, 0, first + i);
        uint8_t group[kGroupCols];
        const uint16_t scale = to_bf16(to == Format::q8 ? quantize_group<Format::q8>(x, group)
                                                        : quantize_group<Format::q4>(x, group));
        memcpy(codes + code_bytes(to, first), group, size_t(code_bytes(to, cols)));
        memcpy(scales + scale_bytes(to, first), &scale, sizeof scale);
    }
}

}  // namespace spillway
