#include "engine/drafter.h"

#include <cmath>

#include "base/os.h"
#include "base/random.h"

namespace spillway {

void look_up(std::span<const int32_t> text, int64_t count, Proposal* proposal) {
    constexpr int64_t kLongEnough = 32;
    const int64_t last = std::ssize(text) - 1;
    int64_t longest = 0, source = 0;
    for (int64_t end = last - 1; end >= longest && longest < kLongEnough; end--) {
        int64_t length = 0;
        while (length <= end && length < kLongEnough && text[end - length] == text[last - length]) length++;
        if (length > longest) {
            longest = length;
            source = end + 1;
        }
    }
    std::vector<int32_t>& tokens = proposal->tokens;
    tokens.clear();
    proposal->classes.clear();
    for (int64_t i = 0; i < count && longest > 0; i++) {  // a copy that reaches the end goes on from itself
        tokens.push_back(source + i <= last ? text[source + i] : tokens[source + i - last - 1]);
        proposal->classes.push_back(int(std::min<int64_t>(longest + i, AcceptanceRates::kClasses)) - 1);
    }
}

static bool is_auto(const Engine& engine) { return engine.plan.settings.drafts == kAutoDrafts; }
static const DraftHead& head_of(const Engine& engine) { return engine.model->network.head; }

// The head's first runs wait for its experts, so an estimate falls at once, and rises slowly.
static void update(double& estimate, double seconds) {
    estimate = estimate == 0 || seconds < estimate ? seconds : std::lerp(estimate, seconds, 0.1);
}

static int confidence_class(float confidence) {
    constexpr int kLevels = 8;
    return std::isnan(confidence) ? 0 : std::min(int(kLevels / (1 + std::exp(-confidence))), kLevels - 1);
}

// The head's next draft for each request. Under `--draft N` it is drawn, which is accepted more often; `auto`
// takes the likeliest, or a seeded answer would depend on the timings.
static Status predict_next(Drafter& d, Engine& engine, int64_t depth) {
    const int64_t vocab = engine.model->network.vocab, most = most_drafts(engine.plan.settings);
    Drafted drafted;
    TRY(engine_next_drafts(engine, d.tokens, &drafted));
    d.rows.clear();
    for (int64_t i = 0; i < std::ssize(d.by_head); i++) {
        Draft& draft = *d.by_head[i];
        const bool draws = engine.plan.draft_mass_bytes > 0 && draft.of.sampling->temperature > 0;
        int32_t* masses =
            draws ? reinterpret_cast<int32_t*>(engine.draft_masses.get()) + i * most * vocab : nullptr;
        draft.masses = masses;
        d.rows.push_back(draft_row(*draft.of.sampling, std::ssize(draft.of.text) + depth,
                                   {row_of(drafted.logits, i), size_t(draft.of.vocab)},
                                   draws ? masses + depth * vocab : nullptr));
    }
    const Device& device = engine_sampler(engine);
    TRY(device.table->sample(device.self(), d.rows, d.tokens.data()));
    for (int64_t i = 0; i < std::ssize(d.by_head); i++) {
        Proposal& predicted = d.by_head[i]->predicted;
        // A damaged head gives no token, which only ends its drafts.
        if (d.tokens[i] >= 0 && std::ssize(predicted.tokens) == depth) {
            predicted.tokens.push_back(d.tokens[i]);
            predicted.classes.push_back(
                drafted.confidence.data ? confidence_class(*row_of(drafted.confidence, i)) : int(depth));
        }
        d.tokens[i] = std::max(d.tokens[i], 0);
    }
    return {};
}

static Status predict(Drafter& d, Engine& engine, int64_t count) {
    d.anchors.clear();
    d.tokens.clear();
    for (const Draft* draft : d.by_head) {
        d.anchors.push_back({draft->of.sequence, draft->of.text.back()});
        d.tokens.push_back(draft->of.text.back());
    }
    const double start_seconds = now_seconds();
    Status status = engine_begin_drafts(engine, d.anchors);  // which a GPU has only queued
    if (status.ok()) status = predict_next(d, engine, 0);
    const double first_end_seconds = now_seconds();
    for (int64_t depth = 1; depth < count && status.ok(); depth++) status = predict_next(d, engine, depth);
    engine_end_drafts(d.anchors);
    update(d.first_seconds, first_end_seconds - start_seconds);
    if (count > 1) update(d.next_seconds, (now_seconds() - first_end_seconds) / double(count - 1));
    return status;
}

// How many drafts the head should make for each request, by the acceptance rates at each depth. A paused head
// is rarely measured, so the first rate is biased upwards.
static int64_t paying_depth(Drafter& d, int64_t requests, int64_t most) {
    constexpr double kHopedHits = 3;
    AcceptanceRates rates = d.depths;
    for (double* count : {rates.hits, rates.trials}) *count += kHopedHits;
    int64_t best_depth = 0;
    double best_rate = choose_draft_count(d.costs, requests, {}, 0).tokens_per_second, survival = 1;
    d.survivals.clear();
    for (int64_t depth = 1; depth <= most; depth++) {
        survival *= chance(rates, int(depth - 1));
        d.survivals.insert(d.survivals.end(), d.by_head.size(), survival);
        const double seconds = d.first_seconds + double(depth - 1) * d.next_seconds;
        const double rate = choose_draft_count(d.costs, requests, d.survivals, seconds).tokens_per_second;
        if (rate > best_rate) {
            best_depth = depth;
            best_rate = rate;
        }
    }
    return best_depth;
}

static bool takes_probe(Drafter& d) {
    if (d.free_probes > 0) {
        d.free_probes--;
        return true;
    }
    if (d.probe_seconds <= d.first_seconds) return false;
    d.probe_seconds = 0;
    return true;
}

// The layers share the RAM cache evenly, so a paused head's layers would keep their slots without using them.
// They are the last routed layers.
static void give_up_head_experts(Engine& engine) {
    if (!engine.plan.streaming.is_used) return;
    std::vector<ExpertLayer>& layers = engine.runtime.experts.layers;
    RamCache& cache = engine.runtime.streamer.experts;
    for (int64_t l = std::ssize(layers) - 1, left = head_of(engine).layers; l >= 0 && left > 0; l--) {
        if (!is_routed(layers[l])) continue;
        left--;
        clear_heat(layers[l]);
        for (RamSlot* slot : cache.held[l].slot_of)
            if (slot) set_spare(cache, *slot, true);
    }
}

// Runs the head, if it pays, for the requests whose lookups promise less.
static Status consult_head(Drafter& d, Engine& engine, std::span<Draft* const> drafts) {
    const DraftHead& head = head_of(engine);
    const int64_t most_requests = engine.plan.settings.step_rows / std::max<int64_t>(1, head.block_rows);
    d.by_head.clear();
    for (Draft* draft : drafts) {
        const Proposal& looked_up = draft->looked_up;
        const bool is_copying = is_auto(engine) && !looked_up.tokens.empty() &&
                                chance(d.lookups, looked_up.classes[0]) > std::max(0.5, chance(d.depths, 0));
        if (!is_copying && draft->of.room > 0 && can_draft(engine, *draft->of.sequence) &&
            std::ssize(d.by_head) < most_requests)
            d.by_head.push_back(draft);
    }
    if (d.by_head.empty()) return {};
    int64_t count = std::min(head.max_drafts, most_drafts(engine.plan.settings));
    if (is_auto(engine)) {
        const int64_t depth = paying_depth(d, std::ssize(drafts), count);
        const bool was_resting = std::exchange(d.head_rests, depth == 0 && !takes_probe(d));
        if (d.head_rests && !was_resting) give_up_head_experts(engine);
        if (d.head_rests) return {};
        // A block head computes all its drafts at once, so it keeps them all, and their confidences choose.
        if (depth == 0 || head.block_rows == 0) count = std::max<int64_t>(depth, 1);
    }
    Status status = predict(d, engine, count);
    if (status.outcome != Outcome::failed || engine_has_lost_gpu(engine)) return status;
    // The answers can go on without the head. If one request's state caused the failure, its next step fails
    // too.
    for (Draft* draft : d.by_head) draft->predicted = {};
    if (!d.head_has_failed) notice(engine.monitor, "the draft head failed: " + status.message);
    d.head_has_failed = true;
    return {};
}

// The likeliest drafts of all the requests get rows, as many as pay.
static void share_rows(Drafter& d, const Engine& engine, std::span<Draft* const> drafts, int64_t spare_rows,
                       double drafting_seconds) {
    d.ranked.clear();
    for (Draft* draft : drafts) {
        const bool by_head = !draft->predicted.tokens.empty();
        const Proposal& proposal = by_head ? draft->predicted : draft->looked_up;
        const auto chance_of = [&](int i) {
            if (!is_auto(engine)) return 0.5;
            return by_head ? corrected_chance(chance(d.depths, i), d.confidences, proposal.classes[i])
                           : chance(d.lookups, proposal.classes[i]);
        };
        draft->tokens = proposal.tokens;
        if (!by_head) draft->masses = nullptr;
        double survival = 1;
        for (int i = 0; i < std::min(draft->of.room, std::ssize(proposal.tokens)); i++) {
            survival *= chance_of(i);
            d.ranked.emplace_back(survival, draft);
        }
    }
    std::ranges::stable_sort(d.ranked, std::greater(), [](const auto& entry) { return entry.first; });
    int64_t rows = std::min(spare_rows, std::ssize(d.ranked));
    d.survivals.clear();
    for (int64_t i = 0; i < rows; i++) d.survivals.push_back(d.ranked[i].first);
    if (is_auto(engine))
        rows = choose_draft_count(d.costs, std::ssize(drafts), d.survivals, drafting_seconds).drafts;
    for (int64_t i = 0; i < rows; i++) d.ranked[i].second->verified++;
}

Status drafter_propose(Drafter& d, Engine& engine, std::span<Draft* const> drafts, int64_t spare_rows) {
    const int64_t most = most_drafts(engine.plan.settings);
    if (most == 0 || drafts.empty()) return {};
    const double start_seconds = now_seconds();
    for (Draft* draft : drafts) {
        look_up(draft->of.text, most, &draft->looked_up);
        draft->predicted.tokens.clear();
        draft->predicted.classes.clear();
        draft->verified = 0;
    }
    if (head_of(engine).max_drafts > 0 && spare_rows > 0) TRY(consult_head(d, engine, drafts));
    share_rows(d, engine, drafts, spare_rows, now_seconds() - start_seconds);
    return {};
}

Verdict replay_verdict(const Draft& draft, std::span<const double> acceptance, Verdict verdict) {
    const std::vector<int32_t>& predicted = draft.predicted.tokens;
    if (acceptance.empty() || predicted.empty() || verdict.bonus < 0) return verdict;
    const double draw = random_unit(0, draft.of.text.size());
    const int64_t right = std::min(
        std::ranges::count_if(acceptance, [&](double kept) { return draw < kept; }), std::ssize(predicted));
    verdict.correct_len = std::min(right, draft.verified);
    if (right > draft.verified) verdict.bonus = predicted[draft.verified];
    return verdict;
}

// on(i, hit) up to the first miss.
template <class On>
static void compare(const Proposal& proposal, std::span<const int32_t> emitted, const On& on) {
    for (size_t i = 0; i < std::min(proposal.tokens.size(), emitted.size()); i++) {
        on(i, proposal.tokens[i] == emitted[i]);
        if (proposal.tokens[i] != emitted[i]) return;
    }
}

void drafter_learn(Drafter& d, const Draft& draft, std::span<const int32_t> emitted) {
    constexpr double kEnoughTrials = 8;
    compare(draft.looked_up, emitted,
            [&](size_t i, bool hit) { tally(d.lookups, draft.looked_up.classes[i], hit); });
    compare(draft.predicted, emitted, [&](size_t i, bool hit) {
        tally(d.depths, int(i), hit);
        tally(d.confidences, draft.predicted.classes[i], hit, chance(d.depths, int(i)));
        if (hit && d.depths.trials[0] < kEnoughTrials) d.free_probes = 2;
    });
}

void drafter_note_step(Drafter& d, int64_t rows, double seconds) {
    constexpr double kProbeShare = 0.01;
    note_step(d.costs, rows, seconds);
    d.probe_seconds += kProbeShare * seconds;
}

}  // namespace spillway
