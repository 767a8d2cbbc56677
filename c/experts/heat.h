// How much each expert has been used of late. Both caches keep the hottest, and a run starts with the heat of
// the last.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/expert.h"

namespace spillway {

constexpr int kLocal = -1;  // in place of this process's own rank

struct ExpertLayer {
    std::span<const Expert> experts;
    // About how many uses are to be expected in the next 20 tokens. Each use adds a part that fades within a
    // few tokens, and a small one that lasts.
    std::vector<float> heat = {};
    std::vector<float> lasting = {};    // the lasting part of `heat`
    std::vector<int32_t> rank_of = {};  // that owns each expert; empty without other ranks
};

inline int rank_of(const ExpertLayer& layer, int64_t id) {
    return layer.rank_of.empty() ? kLocal : layer.rank_of[id];
}

inline void clear_heat(ExpertLayer& layer) {
    layer.heat.assign(layer.experts.size(), 0);
    layer.lasting.assign(layer.experts.size(), 0);
}

inline bool is_routed(const ExpertLayer& layer) { return layer.experts.size() > 1; }

// `uses` counts each expert's among `rows` tokens. A long step weighs as a sample of a few hundred of its
// tokens.
void add_heat(ExpertLayer& layer, std::span<const int32_t> uses, int64_t rows);

Status save_heat(std::span<const ExpertLayer> layers, const std::string& path);
// False, with nothing changed, if the file is missing or damaged.
bool load_heat(std::span<ExpertLayer> layers, const std::string& path);

}  // namespace spillway
