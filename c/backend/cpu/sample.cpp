// The sampler. Nothing is sorted: a threshold is found by narrowing histograms of the weights' bits.
#include <bit>
#include <numeric>

#include "backend/cpu/cpu.h"

namespace spillway {

static int32_t mass_of(float weight, float threshold = 0) {
    return weight >= threshold ? int32_t(weight + 0.5f) : 0;  // NOLINT(bugprone-incorrect-roundings)
}

static int64_t total_mass(const Kernels& kernels, std::span<const float> weights, float threshold) {
    int64_t total = 0;
    for (int64_t first = 0, n = std::ssize(weights); first < n; first += kMassBlock)
        total += kernels.mass(&weights[first], std::min(kMassBlock, n - first), threshold);
    return total;
}

// The highest threshold at which the sum of amount(weight), over the weights at or above it, reaches `need`.
// Each round narrows the range of bit patterns at least 256-fold, and the search ends when all remaining
// weights are equal.
template <class Amount>
static float find_threshold(const Kernels& kernels, std::span<const float> open, float* spare, int64_t need,
                            const Amount& amount) {
    // Each bucket has several counters, so that consecutive increments are independent.
    constexpr int kBucketBits = 9, kCopies = 4;
    while (true) {
        const int64_t n = std::ssize(open);
        const ValueRange range = kernels.range(open.data(), n);
        if (range.low == range.high) return range.low;
        const auto low = std::bit_cast<uint32_t>(range.low),
                   width = std::bit_cast<uint32_t>(range.high) - low;
        const int shift = std::max(0, int(std::bit_width(width)) - kBucketBits);
        int64_t buckets[1 << kBucketBits][kCopies] = {};
        const auto count = [&](float weight, int copy) {
            buckets[(std::bit_cast<uint32_t>(weight) - low) >> shift][copy] += amount(weight);
        };
        int64_t i = 0;
        for (; i + kCopies <= n; i += kCopies) {
            count(open[i], 0);
            count(open[i + 1], 1);
            count(open[i + 2], 2);
            count(open[i + 3], 3);
        }
        for (; i < n; i++) count(open[i], 0);

        uint32_t bucket = width >> shift;
        for (;; bucket--) {
            const int64_t within = std::accumulate(buckets[bucket], buckets[bucket] + kCopies, int64_t(0));
            if (within >= need) break;
            need -= within;
        }
        const uint32_t first = low + (bucket << shift), last = first + (1U << shift) - 1;
        open = {spare, size_t(kernels.keep_between(spare, open.data(), n, std::bit_cast<float>(first),
                                                   std::bit_cast<float>(last)))};
    }
}

static float filter(const Kernels& kernels, const SampleRow& row, std::span<const float> weights,
                    float* spare) {
    float threshold = 0;
    if (row.top_k > 0 && row.top_k < std::ssize(weights))
        threshold = find_threshold(kernels, weights, spare, row.top_k, [](float) { return 1; });
    if (row.top_p < 1) {
        const double need = std::ceil(row.top_p * double(total_mass(kernels, weights, threshold)));
        threshold = find_threshold(kernels, weights, spare, std::max<int64_t>(1, int64_t(need)),
                                   [](float weight) { return int32_t(weight + 0.5f); });  // NOLINT: mass_of
    }
    return std::max(threshold, row.min_p * (1 << kTopWeightBits));
}

static int32_t draw(const Kernels& kernels, std::span<const float> weights, float threshold, int64_t total,
                    uint64_t random) {
    auto left = int64_t(__uint128_t(random) * uint64_t(total) >> 64);
    int64_t id = 0;
    for (; id + kMassBlock < std::ssize(weights); id += kMassBlock) {
        const int64_t mass = kernels.mass(&weights[id], kMassBlock, threshold);
        if (mass > left) break;
        left -= mass;
    }
    for (; left >= mass_of(weights[id], threshold); id++) left -= mass_of(weights[id], threshold);
    return int32_t(id);
}

static int32_t judge_draft(const Kernels& kernels, const SampleRow& row, std::span<float> weights,
                           float threshold, int64_t total) {
    const int32_t* q = row.draft_masses;
    const auto draft_total = double(std::accumulate(q, q + weights.size(), int64_t(0)));
    if (row.acceptance * q[row.draft] * double(total) < mass_of(weights[row.draft], threshold) * draft_total)
        return row.draft;
    const auto ratio = float(double(total) / draft_total);
    for (size_t id = 0; id < weights.size(); id++)
        weights[id] = std::max(0.0f, float(mass_of(weights[id], threshold)) - float(q[id]) * ratio);
    const int64_t residue = total_mass(kernels, weights, 0);
    return residue > 0 ? draw(kernels, weights, 0, residue, row.random) : row.draft;
}

// `scratch` has room for two rows.
static int32_t sample_row(const Kernels& kernels, const SampleRow& row, float* scratch) {
    const int64_t n = std::ssize(row.logits);
    const float* logits = row.logits.data();
    ValueRange range = kernels.range(logits, n);
    if (!range.is_finite) return kNotFinite;
    if (row.allowed || !row.adjustments.empty()) {
        logits = std::copy_n(logits, n, scratch) - n;
        for (const Adjustment& a : row.adjustments)
            scratch[a.id] =
                (scratch[a.id] > 0 ? scratch[a.id] / a.penalty : scratch[a.id] * a.penalty) + a.offset;
        if (row.allowed) kernels.forbid(scratch, row.allowed, n);
        range = kernels.range(scratch, n);
        if (!std::isfinite(range.high)) return range.high < 0 ? kNothingAllowed : kNotFinite;
    }
    if (row.scale == 0) return int32_t(std::find(logits, logits + n, range.high) - logits);

    const std::span<float> weights(scratch, n);
    kernels.weigh(scratch, logits, n, range.high, row.scale);
    const float threshold = filter(kernels, row, weights, scratch + n);
    const int64_t total = total_mass(kernels, weights, threshold);
    if (row.masses)
        std::ranges::transform(weights, row.masses, [&](float w) { return mass_of(w, threshold); });
    return row.draft_masses ? judge_draft(kernels, row, weights, threshold, total)
                            : draw(kernels, weights, threshold, total, row.random);
}

void run_sampler(const Cpu& cpu, std::span<const SampleRow> rows, int32_t* tokens) {
    int64_t row_floats = 1;
    for (const SampleRow& row : rows)
        row_floats = std::max(row_floats, 2 * padded_stride(std::ssize(row.logits)));
    const int64_t lanes = std::min({std::ssize(rows), int64_t(pool_threads(cpu.pool)),
                                    kScratchBytes / (row_floats * int64_t(sizeof(float)))});
    parallel_for(cpu.pool, lanes, [&](int64_t lane) {
        float* scratch = reinterpret_cast<float*>(cpu.scratch.get()) + lane * row_floats;
        for (int64_t i = lane; i < std::ssize(rows); i += lanes)
            tokens[i] = sample_row(cpu.kernels, rows[i], scratch);
    });
}

}  // namespace spillway
