#include "backend/gpu/cuda/sample.h"
#include "backend/gpu/kernels/device.h"

DEVICE_CODE_BEGIN
using Mass = long long;
#define Value Mass
#include "backend/gpu/kernels/sums.h"
DEVICE_CODE_END

namespace spillway {

using Row = SampleJob::Row;
using Search = SampleWork::Search;

constexpr int kSampleThreads = 256, kBlockRuns = kSampleThreads / kWarpSize,
              kShare = kChoices / kSampleThreads;
constexpr uint kTopWeight = (127 + kTopWeightBits) << 23;
constexpr uint kRankSlack = 64;  // far more than rounding lets a lower logit outrank a higher one by

template <int kTerm>
constexpr float kSeriesTerm = kHalvingSeries[kTerm];  // kernels cannot address the array

DEVICE float depth_of(const Row& row, float best, float logit) {
    return fminf((best - logit) * row.scale, kMaxDepth);
}

// A quick test that spares most logits the series: each whole step of depth is 2^23 ranks.
DEVICE bool is_too_deep(const Row& row, const Search& search, float logit) {
    return depth_of(row, search.best, logit) >= float((search.last >> 23) + 1);
}

// A logit's *rank*: how many representable floats its weight lies below the top weight. It is under 2^29.
DEVICE uint rank_of(const Row& row, float best, float logit) {
    const float depth = depth_of(row, best, logit);
    const int whole = int(depth);
    const float f = depth - float(whole);
    const float head = (kSeriesTerm<0> * f + kSeriesTerm<1>)*f + kSeriesTerm<2>;
    const float series = ((head * f + kSeriesTerm<3>)*f + kSeriesTerm<4>)*f + kSeriesTerm<5>;
    return (uint(127 + whole) << 23) - __float_as_uint(series);
}

DEVICE float weight_of(uint rank) { return uintBitsToFloat(kTopWeight - rank); }
DEVICE int32_t mass_of(float weight) { return int32_t(weight + 0.5f); }

DEVICE int32_t kept_mass(const Row& row, const Search& search, float logit) {
    if (is_too_deep(row, search, logit)) return 0;
    const uint rank = rank_of(row, search.best, logit);
    return rank <= search.last && weight_of(rank) >= row.least_weight ? mass_of(weight_of(rank)) : 0;
}

SHARED_FUNCTION bool searches_in(const Row& row, int stage) {
    return row.scale != 0 && (stage < kTopPStage ? row.top_k > 0 : stage < kDraftStage && row.top_p < 1);
}

DEVICE int own_run() { return blockIdx.x * kBlockRuns + threadIdx.x / kWarpSize; }
DEVICE int runs_of(const Row& row) { return (row.count + kChoices - 1) / kChoices; }
DEVICE bool leads_warp() { return threadIdx.x % kWarpSize == 0; }

// use(id, values[id]) over the warp's run.
template <class T, class Use>
DEVICE void for_run(const Row& row, const T* values, const Use& use) {
    constexpr int kBatch = 16;
    const int first = own_run() * kChoices + threadIdx.x % kWarpSize;
    if ((own_run() + 1) * kChoices > row.count) {
        UNROLLED_TWICE for (int id = first; id < row.count; id += kWarpSize) use(id, values[id]);
        return;
    }
    ROLLED for (int id = first; id < first + kChoices; id += kBatch * kWarpSize) {
        T batch[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; b++) batch[b] = values[id + b * kWarpSize];
#pragma unroll
        for (int b = 0; b < kBatch; b++) use(id + b * kWarpSize, batch[b]);
    }
}

// The row's total of a value that each run has.
DEVICE int64_t sum_of_runs(const Row& row, const int64_t* of_run) {
    long long sum = 0;
    for (int run = threadIdx.x; run < runs_of(row); run += kSampleThreads) sum += of_run[run];
    return block_sum(sum);
}

struct Place {
    int index;     // -1 if the amounts never exceed the mark
    int64_t left;  // of the mark, after the amounts before that one
};

// The first of kChoices amounts at which their running sum exceeds mark(their total).
template <class Amount, class Mark>
DEVICE Place find_place(const Amount& amount, const Mark& mark) {
    __shared__ Place found;
    __shared__ int64_t total;
    long long amounts[kShare], sum = 0;
#pragma unroll
    for (int i = 0; i < kShare; i++) sum += amounts[i] = amount(threadIdx.x * kShare + i);
    const int64_t before = block_exclusive_scan(sum);
    if (threadIdx.x == kSampleThreads - 1) {
        total = before + sum;
        found = {-1, 0};
    }
    __syncthreads();
    int64_t left = mark(total) - before;
#pragma unroll
    for (int i = 0; i < kShare; left -= amounts[i++])
        if (left >= 0 && left < amounts[i]) found = {int(threadIdx.x) * kShare + i, left};
    __syncthreads();
    return found;
}

// ---- The first pass over the logits

// Writes the block's part of the row's logits, and returns whether this thread met one that is not finite.
DEVICE bool edit(const Row& row, const SampleExtras extras) {
    bool is_damaged = false;
    for_run(row, extras.unedited, [&](int id, float logit) {
        is_damaged |= !(fabsf(logit) < INFINITY);
        row.logits[id] = !extras.allowed || extras.allowed[id / 32] >> id % 32 & 1 ? logit : -INFINITY;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < extras.adjustment_count; i += kSampleThreads) {
        const Adjustment a = extras.adjustments[i];
        if (a.id / (kBlockRuns * kChoices) != int(blockIdx.x)) continue;
        const float logit = row.logits[a.id];
        row.logits[a.id] = (logit > 0 ? logit / a.penalty : logit * a.penalty) + a.offset;
    }
    __syncthreads();
    return is_damaged;
}

// Finds each run's range, whose top is infinite if the run is damaged, and clears what later stages add to.
static __global__ __launch_bounds__(kSampleThreads) void dry_run(const IN_PLACE SampleJob a) {
    const DependentLaunch dependency(a.order);
    const Row& row = a.rows[blockIdx.y];
    SampleWork& work = a.work[blockIdx.y];
    dependency.await();
    const bool is_edited = row.extras && row.extras->unedited;
    float low = INFINITY, high = is_edited && edit(row, *row.extras) ? INFINITY : -INFINITY;
    for_run(row, row.logits, [&](int, float logit) {
        low = fminf(low, logit);
        high = fmaxf(high, is_edited || fabsf(logit) < INFINITY ? logit : INFINITY);
    });
    low = -warp_max(-low, kWarpSize);
    high = warp_max(high, kWarpSize);
    if (leads_warp()) {
        work.lowest[own_run()] = low;
        work.highest[own_run()] = high;
    }

    const int thread = blockIdx.x * kSampleThreads + threadIdx.x;
    if (thread == 0) work.finished_blocks = 0;
    for (int stage = 0; stage < kDraftStage; stage++)
        for (int bin = thread; bin < kChoices && searches_in(row, stage); bin += gridDim.x * kSampleThreads)
            work.histograms[stage][bin] = 0;
}

// ---- Thresholds. Every block reads the last stage's result for itself, which is quicker than being told.

DEVICE bool has_weights(const Row& row, const Search& search) {
    return row.scale != 0 && fabsf(search.best) < INFINITY;
}

DEVICE Search open_search(const Row& row, const SampleWork& work) {
    float low = INFINITY, high = -INFINITY;
    for (int run = threadIdx.x; run < runs_of(row); run += kSampleThreads) {
        low = fminf(low, work.lowest[run]);
        high = fmaxf(high, work.highest[run]);
    }
    low = -block_max(-low);
    high = block_max(high);
    return {high, 0, rank_of(row, high, low) + kRankSlack, -1};
}

DEVICE int bin_shift(const Search& search) {
    return max(0, 32 - __clz(int(search.last - search.first)) - kChoiceBits);
}

DEVICE Search narrow_search(const Row& row, const SampleWork& work, int stage) {
    const Search search = work.searches[stage];
    if (!searches_in(row, stage)) return search;
    const Place bin = find_place([&](int i) { return work.histograms[stage][i]; },
                                 [&](int64_t total) -> int64_t {
                                     if (search.left >= 0) return search.left;
                                     if (stage < kTopPStage) return row.top_k - 1;
                                     return int64_t(fmax(1.0, ceil(row.top_p * double(total)))) - 1;
                                 });
    if (bin.index < 0) return search;
    const int shift = bin_shift(search);
    const uint first = search.first + (uint(bin.index) << shift);
    return {search.best, first, min(search.last, first + (1U << shift) - 1), bin.left};
}

DEVICE Search begin_stage(const SampleJob& a, const Row& row, SampleWork& work) {
    Search search =
        a.previous_stage < 0 ? open_search(row, work) : narrow_search(row, work, a.previous_stage);
    if (a.stage == kTopPStage) {
        search.first = 0;
        search.left = -1;
    }  // among what top-k has kept
    if (a.stage < kDrawStage && blockIdx.x + threadIdx.x == 0) work.searches[a.stage] = search;
    return search;
}

// Whether a run with this highest logit can hold a rank that is still in question. In a peaked row, most
// cannot.
DEVICE bool is_in_reach(const Row& row, const Search& search, float highest) {
    return rank_of(row, search.best, highest) <= search.last + kRankSlack;
}

// A histogram of the ranks in question: their number for top-k, their mass for top-p.
static __global__ __launch_bounds__(kSampleThreads) void tally(const IN_PLACE SampleJob a) {
    __shared__ uint low_words[kChoices], high_words[kChoices];  // 64-bit atomics would be loops here
    const DependentLaunch dependency(a.order);
    const Row& row = a.rows[blockIdx.y];
    SampleWork& work = a.work[blockIdx.y];
    for (int bin = threadIdx.x; bin < kChoices; bin += kSampleThreads) low_words[bin] = high_words[bin] = 0;
    __syncthreads();
    dependency.await();
    const float highest = work.highest[own_run()];
    const Search search = begin_stage(a, row, work);
    if (!searches_in(row, a.stage) || !has_weights(row, search) || search.first == search.last) return;

    const int shift = bin_shift(search);
    uint held_bin = 0;
    uint64_t held = 0;  // equal weights in a row cost one atomic
    const auto release = [&] {
        if (held == 0) return;
        const uint carry = uint((held + atomicAdd(low_words + held_bin, uint(held))) >> 32);
        if (carry) atomicAdd(high_words + held_bin, carry);
        held = 0;
    };
    if (is_in_reach(row, search, highest))
        for_run(row, row.logits, [&](int, float logit) {
            if (is_too_deep(row, search, logit)) return;
            const uint rank = rank_of(row, search.best, logit), offset = rank - search.first;
            const uint amount = a.stage < kTopPStage ? 1 : mass_of(weight_of(rank));
            if (offset > search.last - search.first || amount == 0) return;
            if (offset >> shift != held_bin) release();
            held_bin = offset >> shift;
            held += amount;
        });
    release();
    __syncthreads();
    for (int bin = threadIdx.x; bin < kChoices; bin += kSampleThreads)
        if (const auto sum = static_cast<unsigned long long>(high_words[bin]) << 32 | low_words[bin])
            atomicAdd(&work.histograms[a.stage][bin], sum);
}

// ---- The draw

static __global__ __launch_bounds__(kSampleThreads) void weigh_drafts(const IN_PLACE SampleJob a) {
    const DependentLaunch dependency(a.order);
    const Row& row = a.rows[blockIdx.y];
    SampleWork& work = a.work[blockIdx.y];
    dependency.await();
    const Search search = begin_stage(a, row, work);
    if (!has_weights(row, search) || !row.extras || !row.extras->draft_masses) return;
    long long own = 0, drafted = 0;
    for_run(row, row.logits, [&](int, float logit) { own += kept_mass(row, search, logit); });
    for_run(row, row.extras->draft_masses, [&](int, int32_t mass) { drafted += mass; });
    own = warp_sum(own, kWarpSize);
    drafted = warp_sum(drafted, kWarpSize);
    if (leads_warp()) {
        work.masses[own_run()] = own;
        work.draft_masses[own_run()] = drafted;
    }
}

DEVICE int32_t first_best(const Row& row, const SampleWork& work, float best) {
    if (!(fabsf(best) < INFINITY)) return best < 0 ? kNothingAllowed : kNotFinite;
    const auto first_among = [&](const float* values, int count) {
        return find_place([&](int i) { return i < count && values[i] == best; }, [](int64_t) { return 0; })
            .index;
    };
    const int first = first_among(work.highest, runs_of(row)) * kChoices;
    return first + first_among(row.logits + first, row.count - first);
}

struct Judgement {
    bool accepts = false;
    float ratio = 0;  // P / Q
};

DEVICE Judgement judge(const Row& row, const SampleWork& work, const Search& search) {
    const SampleExtras& e = *row.extras;
    const auto total = double(sum_of_runs(row, work.masses)),
               draft_total = double(sum_of_runs(row, work.draft_masses));
    return {e.acceptance * e.draft_masses[e.draft] * total <
                kept_mass(row, search, row.logits[e.draft]) * draft_total,
            float(total / draft_total)};
}

// Whether all the row's other blocks have come here, and what they wrote can be read.
DEVICE bool is_last_block(SampleWork& work) {
    __threadfence();
    __syncthreads();
    const bool is_last =
        __syncthreads_or(threadIdx.x == 0 && atomicAdd(&work.finished_blocks, 1U) == gridDim.x - 1);
    if (is_last) __threadfence();
    return is_last;
}

// Each warp adds up its run's chances, and the last block finds the run and then the token.
static __global__ __launch_bounds__(kSampleThreads) void draw(const IN_PLACE SampleJob a) {
    const DependentLaunch dependency(a.order);
    const Row& row = a.rows[blockIdx.y];
    SampleWork& work = a.work[blockIdx.y];
    const auto give = [&](int32_t token) {
        if (threadIdx.x == 0) a.tokens[blockIdx.y] = uint(token);
    };
    dependency.await();
    const float highest = work.highest[own_run()];
    const Search search = begin_stage(a, row, work);
    if (!has_weights(row, search)) {
        if (blockIdx.x == 0) give(first_best(row, work, search.best));
        return;
    }
    const int32_t* const q = row.extras ? row.extras->draft_masses : nullptr;
    if (int32_t* const masses = row.extras ? row.extras->masses : nullptr)
        for_run(row, row.logits, [&](int id, float logit) { masses[id] = kept_mass(row, search, logit); });
    const Judgement judgement = q ? judge(row, work, search) : Judgement{};
    const auto chance = [&](int id, float logit) {
        const int32_t mass = kept_mass(row, search, logit);
        return q ? mass_of(fmaxf(0, float(mass) - float(q[id]) * judgement.ratio)) : mass;
    };
    long long sum = 0;
    if (!judgement.accepts && is_in_reach(row, search, highest))
        for_run(row, row.logits, [&](int id, float logit) { sum += chance(id, logit); });
    sum = warp_sum(sum, kWarpSize);
    if (leads_warp()) work.chances[own_run()] = sum;
    if (!is_last_block(work)) return;

    const volatile int64_t* chances = work.chances;
    const Place run = find_place([&](int i) { return i < runs_of(row) ? chances[i] : 0; },
                                 [&](int64_t total) { return int64_t(__umul64hi(row.random, total)); });
    if (run.index < 0) return give(row.extras->draft);
    const int first = run.index * kChoices;
    const auto chance_in_run = [&](int i) {
        const int id = min(first + i, row.count - 1);  // what repeats the last is never reached
        return chance(id, row.logits[id]);
    };
    give(first + find_place(chance_in_run, [&](int64_t) { return run.left; }).index);
}

Status start_sampling(Driver& driver, SampleJob job) {
    const std::span<const Row> rows(job.rows, job.count);
    int64_t longest = 0;
    for (const Row& row : rows) longest = std::max<int64_t>(longest, row.count);
    const Grid grid = {{ceil_div(longest, kBlockRuns * kChoices), job.count}, kSampleThreads};
    job.order.waits = true;
    TRY(start_kernel(driver, handle_of(dry_run), grid, &job));
    job.previous_stage = -1;
    for (job.stage = 0; job.stage <= kDrawStage; job.stage++) {
        bool is_needed = job.stage == kDrawStage || (job.stage == kDraftStage && job.judges_drafts);
        for (const Row& row : rows) is_needed |= searches_in(row, job.stage);
        if (!is_needed) continue;
        const auto kernel = job.stage == kDrawStage ? draw : job.stage == kDraftStage ? weigh_drafts : tally;
        TRY(start_kernel(driver, handle_of(kernel), grid, &job));
        job.previous_stage = job.stage;
    }
    return {};
}

}  // namespace spillway
