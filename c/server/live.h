// What the engine is doing just now, for the web page. The engine's thread writes it between steps.
#pragma once

#include <deque>
#include <mutex>

#include "bench/tiers.h"

namespace spillway {

struct LiveStep {  // a step that only decoded
    double seconds;
    int64_t tokens;
    TierCounts before, after;
};

struct Live {
    Engine* engine = nullptr;  // borrowed
    Rates rates;
    Monitor shown;  // live_monitor forwards to it

    // For the engine's thread alone.
    std::deque<LiveStep> steps;  // the latest last
    double step_start_seconds = 0, published_seconds = 0;
    TierCounts step_start_counts;
    int64_t step_start_prefills = 0;
    int64_t step_tokens = 0;  // generated in this step; the jobs increment it

    std::mutex mutex;  // guards the rest
    double asked_seconds = -1e9;
    std::string decoding = "null";  // JSON
    int64_t prompt_start = 0, prompt_done = 0, prompt_total = 0;
    double prompt_start_seconds = 0, prompt_seconds = 0;
};

// A monitor that records the progress of prefill, and forwards everything to `shown`.
Monitor live_monitor(Live& live, const Monitor& shown);

void live_begin_step(Live& live);
// Updates `decoding` only if live_state was called in the last few seconds.
void live_end_step(Live& live, bool is_busy);

// JSON, on any thread.
std::string live_state(Live& live);

}  // namespace spillway
