// Measured rates, remembered by name in the user's cache folder.
#pragma once

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/os.h"
#include "bench/calibration.h"

namespace spillway {

struct RateCache {
    std::string folder;
    Recall recall;
    Json known = Json::object();
    bool has_changed = false;
};

inline std::string rates_path(const std::string& folder) { return folder + "/rates-2.json"; }

inline RateCache rate_cache_open(const std::string& folder, Recall recall) {
    RateCache cache = {folder, recall};
    const Status read = read_json(rates_path(folder), &cache.known);
    if (!read.ok() || !cache.known.is_object()) cache.known = Json::object();
    return cache;
}

// If the rate is not known, `measure` must set it.
Status recall_rate(RateCache& cache, const std::string& key, double* rate, const auto& measure) {
    const Json known = cache.known.value(key, Json());
    if (cache.recall == Recall::remembered && known.is_number() && known > 0) {
        *rate = known.get<double>();
        return {};
    }
    TRY(measure());
    cache.known[key] = *rate;
    cache.has_changed = true;
    return {};
}

inline void rate_cache_save(const RateCache& cache, const Monitor& monitor) {
    if (!cache.has_changed) return;
    Status saved = make_folders(cache.folder);
    if (saved.ok()) saved = write_file(rates_path(cache.folder), dump_json(cache.known, 2) + "\n");
    if (!saved.ok()) notice(monitor, "the rates will be measured again next time: " + saved.message);
}

// What a device's rates are remembered under.
inline std::string rate_key(const Machine& machine, const Device& device) {
    if (device.backend != Backend::cpu) return device.description;
    return strf("%s, %s, %d threads", cpu_name().c_str(), device.description.c_str(),
                pool_threads(machine.pool));
}

}  // namespace spillway
