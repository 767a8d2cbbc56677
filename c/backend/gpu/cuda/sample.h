// The sampler of device/sample.h, for rows that lie on the device. A warp takes each run of a row's logits.
#pragma once

#include "backend/gpu/cuda/driver.h"
#include "device/sample.h"
#include "device/sample_scratch.h"

namespace spillway {

// Each search chooses among this many items: a row's runs, a run's logits, or a histogram's bins.
constexpr int kChoiceBits = 10, kChoices = 1 << kChoiceBits;

// After a first pass over the logits (dry_run), one kernel runs for each stage that some row needs. The top-k
// search takes the first three stages, and the top-p search the next three.
constexpr int kSearchRounds = 3;
constexpr int kTopPStage = kSearchRounds, kDraftStage = 2 * kSearchRounds, kDrawStage = kDraftStage + 1;

struct SampleWork {  // a row's scratch
    struct Search {
        float best;            // of the logits; infinite if the row gives no token
        uint32_t first, last;  // the ranks in question; none beyond `last` keeps its mass
        int64_t left;          // the amount that comes before the threshold, from `first` on; -1 until known
    };

    Search searches[kDrawStage];  // as each stage began
    unsigned finished_blocks;
    unsigned long long histograms[kDraftStage][kChoices];
    float lowest[kChoices], highest[kChoices];  // these five for each run
    int64_t masses[kChoices], draft_masses[kChoices], chances[kChoices];
};
static_assert(sizeof(SampleWork) <= kSampleWorkBytes);

struct SampleExtras {       // what few rows have
    const float* unedited;  // if not null, the row's logits are first made from these
    const Adjustment* adjustments;
    const uint32_t* allowed;
    int32_t* masses;
    const int32_t* draft_masses;
    int32_t adjustment_count, draft;
    double acceptance;
};

struct SampleJob {
    struct Row {
        float* logits;
        const SampleExtras* extras;  // or null
        int32_t count, top_k;        // top_k is below count
        float scale, least_weight;
        double top_p;
        uint64_t random;
    };

    LaunchOrder order;
    int stage, previous_stage;  // the latter is -1 after the dry run
    SampleWork* work;
    volatile uint32_t* tokens;  // in pinned memory
    int count = 0;
    bool judges_drafts = false;
    Row rows[kSampledTogether];
};

// Its rows travel as arguments, which saves an upload but is too much for a Launch.
Status start_sampling(Driver& driver, SampleJob job);

}  // namespace spillway
