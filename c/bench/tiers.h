// How well the tiers served a stretch of decoding.
#pragma once

#include "bench/calibration.h"
#include "engine/engine.h"

namespace spillway {

struct TierCounts {  // since the engine opened
    int64_t passes = 0;
    Traffic traffic;
    ReadCounts reads;
};

TierCounts tier_counts(Engine& engine);

struct TierReport {
    double vram_share, ram_share, drive_share;  // of the chosen experts, by where they lay
    double prefetched_share;                    // of those on a drive: the ones that were read ahead
    Placed token;                               // their bytes, for each step
    double cpu_rate, drive_rate;                // bytes a second, while at work
    double upload_bytes;                        // for each step
    double share_of_limit;
};

// For the decode steps that took `seconds`, between two counts.
TierReport report_tiers(const Plan& plan, const TierCounts& before, const TierCounts& after, double seconds,
                        Rates rates);
std::string tiers_text(const Engine& engine, const TierReport& report);

// For each routed layer, a letter for each expert: the nearest tier that holds it now. That is v for VRAM, r
// for RAM, d for the drive, or o for another rank.
std::vector<std::string> expert_tiers(const Engine& engine);

struct TieredTiming {
    double prefill_seconds;  // with empty caches
    int64_t prefill_read_bytes, prefill_upload_bytes;
    // The prompt's time for each alone, or 0: the drives and the bus for its experts, and a GPU that had
    // them.
    double drive_seconds, bus_seconds, gpu_seconds;
    // Where the weights are mapped: another prompt, with the caches as decoding has left them; and the least
    // time for its experts that any split between the CPU and the bus would take, at this run's rates.
    double warm_prefill_seconds, split_seconds;
    double decode_token_seconds;
    TierReport decode;
    double lru_share;  // what an LRU for each layer, as large as the caches, would serve of replayed decoding
};

// A cold prompt, and then decoding with the caches as they have become, in a stream for each of the plan's
// sequences. With `replay`, the routing is that of experts/replay.h instead of the model's own.
Status bench_tiers(Engine& engine, const Rates& rates, bool replay, int64_t prompt_tokens,
                   int64_t decode_tokens, TieredTiming* timing);

}  // namespace spillway
