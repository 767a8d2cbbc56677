#include "plan/shares.h"

#include <numeric>

#include "experts/replay.h"

namespace spillway {

int64_t expert_row_bytes(std::span<const ExpertGroup> groups) {
    int64_t cols = 0;
    for (const ExpertGroup& group : groups)
        if (group.is_routed) cols = std::max(cols, group.experts[0].gate.cols);
    return padded_stride(cols) * int64_t(sizeof(float));
}

// Outputs are sent a few experts at a time, so they need no more rows than one expert may have.
CallSizes size_rank_calls(std::span<const ExpertGroup> groups, int64_t step_rows, int64_t short_rows) {
    constexpr int64_t kListBytesPerPair = 5 * sizeof(int32_t);
    int64_t top_k = 0;
    for (const ExpertGroup& group : groups) top_k = std::max(top_k, group.top_k);
    const int64_t rows = std::max(step_rows, short_rows), output_rows = std::max(rows, short_rows * top_k);
    return {rows, output_rows,
            (rows + output_rows) * expert_row_bytes(groups) + rows * top_k * kListBytesPerPair};
}

int64_t overlapped_bytes(const Plan& plan) {
    int64_t bytes = 0;
    for (const ExpertGroup& group : plan.profile.groups)
        if (!group.is_routed && !group.is_drafting && group.layer < plan.placement.first_gpu_layer &&
            plan.profile.layers[group.layer].expert_bytes > 0)
            bytes += expert_bytes(group.experts[0]);
    return bytes;
}

namespace {

// One rank while the experts are dealt. Counts are of one layer's experts, and times are a whole token's.
struct Taker {
    double vram_experts, room_experts;                // that it can keep: in VRAM, and in all
    double vram_seconds, ram_seconds, drive_seconds;  // for each that it owns, by where it lies
    double seconds;                                   // so far
    int64_t experts = 0;
};

}  // namespace

static bool has_room(const Taker& t) { return double(t.experts + 1) <= t.room_experts + 1e-6; }

static double next_seconds(const Taker& t) {
    return double(t.experts + 1) <= t.vram_experts ? t.vram_seconds
           : has_room(t)                           ? t.ram_seconds
                                                   : t.drive_seconds;
}

static Taker taker_of(const Plan& plan, size_t rank, int64_t experts) {
    constexpr double kUnknownRate = 1e9;
    const Profile& profile = plan.profile;
    const RankOffer& offer = plan.settings.ranks[rank];
    const Placed& room = plan.ranks[rank].room;
    const double bytes = double(profile.routed_token_bytes) / double(experts),
                 pairs = bytes * double(profile.routed_experts) / double(profile.routed_bytes),
                 link_seconds =
                     rank == 0 ? 0 : pairs * double(expert_row_bytes(profile.groups)) / offer.link.rate,
                 experts_per_byte = double(experts) / double(profile.routed_bytes);
    const auto seconds = [&](double rate) { return bytes / (rate > 0 ? rate : kUnknownRate); };
    const double ram_seconds = seconds(offer.rates.ram) + link_seconds;
    return {double(room.vram) * experts_per_byte,
            double(room.vram + room.ram) * experts_per_byte,
            seconds(offer.rates.vram) + link_seconds,
            ram_seconds,
            ram_seconds + seconds(offer.rates.disk),
            rank == 0 ? double(overlapped_bytes(plan)) / offer.rates.ram : 0};
}

// Each expert goes to the rank that would end soonest with it. A read from a drive holds up all ranks, so
// those that have room come first, unless they are slower even than a drive. A rank that was launched is
// used, so each starts with one.
static std::vector<double> balance(const Plan& plan) {
    const int64_t experts = plan.profile.routed_experts / plan.profile.routed_layers;
    std::vector<Taker> takers;
    for (size_t rank = 0; rank < plan.ranks.size(); rank++) takers.push_back(taker_of(plan, rank, experts));
    const double drive_seconds = std::ranges::min(takers, {}, &Taker::drive_seconds).drive_seconds;
    for (int64_t dealt = 0; dealt < experts; dealt++) {
        Taker& taker = *std::ranges::min_element(takers, {}, [&](const Taker& t) {
            return std::tuple(t.experts > 0, !has_room(t) || next_seconds(t) > drive_seconds,
                              t.seconds + next_seconds(t));
        });
        taker.seconds += next_seconds(taker);
        taker.experts++;
    }
    std::vector<double> shares(takers.size());
    std::ranges::transform(takers, shares.begin(), [](const Taker& t) { return double(t.experts); });
    return shares;
}

// By the hit rates of real routing, for caches that hold so many bytes of that share of the experts.
static Placed token_experts(const Profile& profile, double share, int64_t vram_bytes, int64_t ram_bytes) {
    if (profile.routed_layers == 0 || share == 0) return {};
    const int64_t experts = profile.routed_experts / profile.routed_layers;
    const double token_bytes = share * double(profile.routed_token_bytes);
    const auto served = [&](int64_t bytes) {
        const double slots = double(experts) * (double(bytes) / (share * double(profile.routed_bytes)));
        return int64_t(token_bytes * expected_hit_rate(experts, profile.top_k, slots));
    };
    const int64_t in_vram = served(vram_bytes), in_either = served(vram_bytes + ram_bytes);
    return {in_vram, in_either - in_vram, int64_t(token_bytes) - in_either};
}

static void find_rank_room(Plan& plan, size_t rank) {
    const Profile& profile = plan.profile;
    const RankOffer& offer = plan.settings.ranks[rank];
    const int64_t call_bytes =
                      size_rank_calls(profile.groups, plan.settings.step_rows, most_short_rows(plan.settings))
                          .bytes,
                  slots = slots_within(profile.slots, offer.ram_bytes - call_bytes);
    plan.ranks[rank].room = {offer.vram_bytes, held_bytes(profile, slots)};
    if (slots >= profile.slots.least_slots || !plan.fits.ok()) return;
    const int64_t lacking_bytes =
        call_bytes + profile.slots.starts[profile.slots.least_slots] - offer.ram_bytes;
    plan.fits = fail("%s needs %s more of RAM; raise its --ram, or lower --step", offer.name.c_str(),
                     human_bytes(lacking_bytes).c_str());
}

// A share is a whole number of experts, so a few bytes that are left over come from rounding.
static void place_share(const Profile& profile, double share, RankPlan& rank) {
    const int64_t bytes = std::llround(share * double(profile.routed_bytes));
    Placed room = rank.room;
    if (room.vram + room.ram + profile.routed_experts >= bytes) room.ram = std::max(room.ram, bytes + 1);
    rank.share = share;
    rank.token_experts = token_experts(profile, share, room.vram, room.ram);
    rank.experts = fill_tiers(bytes, bytes, room);
}

void share_experts(Plan& plan, int64_t vram_bytes, int64_t ram_bytes) {
    const Profile& profile = plan.profile;
    const PlanSettings& s = plan.settings;
    plan.token_experts = token_experts(profile, 1, vram_bytes, ram_bytes);
    if (s.ranks.empty()) return;
    plan.ranks.assign(s.ranks.size(), {});
    plan.ranks[0].room = {vram_bytes, ram_bytes};
    std::vector<double> shares(s.ranks.size());
    shares[0] = 1;
    if (profile.routed_layers > 0 && !plan.placement.holds_experts) {
        for (size_t rank = 1; rank < s.ranks.size(); rank++) find_rank_room(plan, rank);
        shares = s.shares.empty() ? balance(plan) : s.shares;
    }
    const double all = std::accumulate(shares.begin(), shares.end(), 0.0);
    for (size_t rank = 0; rank < shares.size(); rank++)
        place_share(profile, shares[rank] / all, plan.ranks[rank]);
    plan.token_experts = plan.ranks[0].token_experts;
}

}  // namespace spillway
