// The rates behind a plan's expected speed, and behind the limit that a run is held against. Each takes under
// a second or two to measure, and is then remembered in the user's cache folder.
#pragma once

#include "plan/plan.h"

namespace spillway {

// How much RAM a measurement reads, if the settings leave room: as much as the work that it is the limit of,
// from 1 to 4 GiB, so that a large L3 cache helps both alike.
int64_t probe_ram_bytes(const PlanSettings& settings, int64_t work_bytes = 0);

enum class Recall { remembered, afresh };

struct TierUse {
    int64_t probe_ram_bytes;
    std::vector<int64_t> gpu_bytes;  // for each of the machine's; 0 if it is not used
    bool reads_drive;
};

// Measuring takes memory, so it comes before the engine opens.
Status measure_rates(Machine& machine, const Model& model, const TierUse& use,
                     const std::string& cache_folder, Recall recall, const Monitor& monitor, Rates* rates);
// Only the tiers that a token reads from.
Status calibrate(Machine& machine, const Model& model, const Plan& plan, const std::string& cache_folder,
                 Recall recall, const Monitor& monitor, Rates* rates);

// The least time for a token: the trunk's, plus that of the slowest tier for the experts that it must
// supply.
double limit_seconds(const Placed& trunk, const Placed& experts, const Rates& rates);

// The distinct experts that so many rows choose, independently and evenly, over those of one row.
double expert_growth(const Profile& profile, int64_t rows);

// The weights that such a step reads.
inline double step_bytes(const Profile& profile, int64_t rows) {
    return double(profile.trunk_bytes) + double(profile.routed_token_bytes) * expert_growth(profile, rows);
}

// Steps of so many rows a second, at a short context; 0 if a rate is missing. `rates` are rank 0's.
double expected_decode_rate(const Plan& plan, const Rates& rates, int64_t rows = 1);
// Tokens a second if every tier gave its whole rate.
double limit_decode_rate(const Plan& plan, const Rates& rates);

}  // namespace spillway
