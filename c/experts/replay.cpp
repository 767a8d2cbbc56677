#include "experts/replay.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"

namespace spillway {

constexpr int64_t kHistoryTokens = 64;
constexpr double kRepeatShare = 0.45;
constexpr double kAgeTail = 1.5;                // a repeat is over n tokens old with chance n^-kAgeTail
constexpr double kSkew = 1.1, kPlateau = 0.01;  // at share x of the ids, popularity is (x + kPlateau)^-kSkew
constexpr double kGuessedShare = 0.65;

static double draw(RoutingWalk& r) { return random_unit(r.seed, r.draws++); }

static int32_t likely_expert(RoutingWalk& r) {
    const double age = std::pow(1 - draw(r), -1 / kAgeTail);
    if (draw(r) < kRepeatShare && age < double(std::min(r.tokens, kHistoryTokens) + 1))
        return r.history[(r.tokens - int64_t(age)) % kHistoryTokens * r.top_k +
                         int64_t(draw(r) * double(r.top_k))];
    const double first = std::pow(kPlateau, 1 - kSkew), last = std::pow(1 + kPlateau, 1 - kSkew);
    const double x = std::pow(first + draw(r) * (last - first), 1 / (1 - kSkew)) - kPlateau;
    return int32_t(std::clamp<int64_t>(int64_t(x * double(r.experts)), 0, r.experts - 1));
}

static bool has(std::span<const int32_t> ids, int32_t id) { return std::ranges::find(ids, id) != ids.end(); }

void walk(RoutingWalk& r, std::span<int32_t> ids) {
    for (int64_t rank = 0; rank < r.top_k; rank++) {
        do ids[rank] = likely_expert(r);
        while (has(ids.first(rank), ids[rank]));
    }
    r.history.resize(kHistoryTokens * r.top_k);
    std::ranges::copy(ids, &r.history[r.tokens++ % kHistoryTokens * r.top_k]);
}

double lru_hit_rate(RoutingWalk routing, int64_t warm_tokens, int64_t tokens, double slots) {
    std::vector<int32_t> ids(routing.top_k), recent;  // the latest first
    double hits = 0;
    while (routing.tokens < warm_tokens + tokens) {
        walk(routing, ids);
        for (const int32_t id : ids) {
            const auto found = std::ranges::find(recent, id);
            if (found != recent.end() && routing.tokens > warm_tokens)
                hits += std::clamp(slots - double(found - recent.begin()), 0.0, 1.0);
        }
        std::erase_if(recent, [&](int32_t id) { return has(ids, id); });
        recent.insert(recent.begin(), ids.begin(), ids.end());
    }
    return hits / double(tokens * routing.top_k);
}

double expected_hit_rate(int64_t experts, int64_t top_k, double slots) {
    return slots >= double(experts) ? 1 : lru_hit_rate({experts, top_k}, 256, 1024, slots);
}

static Replay::Layer& coming_choice(Replay& replay, int64_t layer, int64_t experts, int64_t top_k,
                                    int64_t rows) {
    while (std::ssize(replay.layers) <= layer) replay.layers.emplace_back();
    Replay::Layer& l = replay.layers[layer];
    while (std::ssize(l.streams) < replay.streams)
        l.streams.push_back(
            {replay.is_narrow ? top_k : experts, top_k, uint64_t(layer) + 1 + (l.streams.size() << 32)});
    if (l.prefetched && std::ssize(l.ids) == rows * top_k) return l;
    l.prefetched = false;
    l.ids.resize(rows * top_k);
    for (int64_t row = 0; row < rows; row++)
        walk(l.streams[row % replay.streams], std::span(l.ids).subspan(row * top_k, top_k));
    return l;
}

const int32_t* replay_choice(Replay& replay, int64_t layer, int64_t experts, int64_t top_k, int64_t rows) {
    Replay::Layer& l = coming_choice(replay, layer, experts, top_k, rows);
    l.prefetched = false;
    return l.ids.data();
}

const int32_t* replay_guess(Replay& replay, int64_t layer, int64_t experts, int64_t top_k, int64_t rows) {
    Replay::Layer& l = coming_choice(replay, layer, experts, top_k, rows);
    if (l.prefetched) return l.guesses.data();
    l.prefetched = true;
    RoutingWalk guessing = l.streams[0];  // so that guessing changes no choice
    guessing.seed = ~guessing.seed;
    l.guesses = l.ids;
    for (int64_t pair = 0; pair < rows * top_k; pair++) {
        if (draw(guessing) < kGuessedShare || top_k == guessing.experts) continue;
        while (has(std::span(l.ids).subspan(pair / top_k * top_k, top_k), l.guesses[pair]))
            l.guesses[pair] = likely_expert(guessing);
    }
    return l.guesses.data();
}

}  // namespace spillway
