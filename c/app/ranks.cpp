// Rank 0's orders to the others.
#include "app/ranks.h"

#include <nlohmann/json.hpp>

namespace spillway {

static std::span<Peer> other_ranks(App& app) { return std::span(app.cluster.peers).subspan(1); }

// Of the link to it, which is then of no more use.
static Status link_failure(Peer& peer, const Status& status) {
    peer.is_lost |= !status.ok();
    if (status.outcome != Outcome::failed) return status;
    return fail("%s was lost: %s", peer.name.c_str(), status.message.c_str());
}

static Status give_order(Peer& peer, const Json& order) {
    const Order kind = Order::text;
    TRY(link_failure(peer, channel_write(peer.channel, bytes_of(&kind, 1))));
    return link_failure(peer, channel_write_text(peer.channel, dump_json(order)));
}

static Status order_all(App& app, const Json& order) {
    for (Peer& peer : other_ranks(app)) TRY(give_order(peer, order));
    return {};
}

static Status read_answer(Peer& peer, Json* answer) {
    std::string text;
    TRY(link_failure(peer, channel_read_text(peer.channel, &text)));
    return parse_json(text, peer.name, answer);
}

// A rank may have a model to download or to encode first, so this wait has no limit.
static Status await_answer(App& app, Peer& peer, Json* answer) {
    constexpr double kQuietSeconds = 30;
    Status arrived = channel_await(peer.channel, {kQuietSeconds, &app.signals.cancel});
    if (arrived.outcome == Outcome::failed) {
        notice(app.monitor, "waiting for " + peer.name);
        arrived = channel_await(peer.channel, {INFINITY, &app.signals.cancel});
    }
    TRY(link_failure(peer, arrived));
    TRY(read_answer(peer, answer));
    if (!answer->contains("error")) return {};
    return fail("%s: %s", peer.name.c_str(), (*answer)["error"].get<std::string>().c_str());
}

Status have_ranks_open(App& app, const PlanSettings& settings) {
    return order_all(app,
                     {{"do", "open"},
                      {"model", app.options.model},
                      {"exact", settings.exact},
                      {"drafts", settings.drafts},
                      {"expert_format", settings.formats.experts ? int(*settings.formats.experts) : -1}});
}

// `plan` may have no shards on either side.
static Status compare_weights(const Json& own, const Json& other, const Peer& peer, const Peer& first) {
    const auto differs = [&](const std::string& how) {
        return fail("%s has other weights than %s: %s; give every rank the same checkpoint",
                    peer.name.c_str(), first.name.c_str(), how.c_str());
    };
    if (other["config"] != own["config"]) return differs(other["source"].get<std::string>() + " differs");
    const Json &digests = other["digests"], &own_digests = own["digests"];
    if (digests.empty() || own_digests.empty()) return {};
    if (digests.size() != own_digests.size())
        return differs(strf("it has %zu shards, not %zu", digests.size(), own_digests.size()));
    for (size_t i = 0; i < digests.size(); i++)
        if (digests[i] != own_digests[i]) return differs(other["shards"][i].get<std::string>() + " differs");
    return {};
}

// Other kernels round differently, and an answer would then depend on the shares. But the portable ones are
// too slow to be forced on any rank.
static std::string common_kernels(const App& app, std::span<const Json> descriptions) {
    const Json& own = descriptions[0]["kernels"];
    for (const auto& [name, digest] : own.items()) {
        const auto runs_them = [&, &name = name, &digest = digest](const Json& description) {
            const Json& kernels = description["kernels"];
            return kernels.contains(name) && kernels[name] == digest;
        };
        const auto has_no_others = [](const Json& description) { return description["kernels"].size() == 1; };
        if (!std::ranges::all_of(descriptions, runs_them)) continue;
        if (name == "portable" && std::ranges::none_of(descriptions, has_no_others)) continue;
        if (name != own.begin().key())
            notice(app.monitor,
                   "using the " + name + " kernels, the best that give the same bits on every rank");
        return name;
    }
    notice(app.monitor,
           "the ranks have no fast CPU kernels in common, so answers may differ by rounding if "
           "their shares change; --shares keeps those fixed");
    return "";
}

Status compare_ranks(App& app, const ModelConfig& config, const Model& model, std::string* cpu_kernels) {
    std::vector<Json> descriptions(1);
    TRY(describe_model(app, config, model, &descriptions[0]));
    for (Peer& peer : other_ranks(app)) {
        TRY(await_answer(app, peer, &descriptions.emplace_back()));
        TRY(compare_weights(descriptions[0], descriptions.back(), peer, app.cluster.peers[0]));
    }
    const std::string common = common_kernels(app, descriptions);
    if (!common.empty()) *cpu_kernels = common;
    return order_all(app, {{"do", "start"}, {"kernels", common}});
}

Status time_ping_pong(App& app, int rank, int64_t out_bytes, int64_t back_bytes, Timing* timing) {
    constexpr int kTrips = 31;
    const Link& link = app.cluster.link;
    Peer& peer = app.cluster.peers[rank];
    std::vector<double> times(kTrips);
    Json answer;
    TRY(give_order(
        peer, {{"do", "ping"}, {"out_bytes", out_bytes}, {"back_bytes", back_bytes}, {"trips", kTrips}}));
    const PingPong trip = {out_bytes, back_bytes, std::max(peer.channel.patience.seconds, 5.0)};
    TRY(link_failure(peer, link.table->ping_pong(link.self, rank, trip, times)));
    *timing = {median(times), std::ranges::min(times)};
    return await_answer(app, peer, &answer);
}

// The rate comes from a difference, which only the best times keep free of other programs' noise.
static Status measure_link(App& app, int rank, LinkRates* link) {
    constexpr double kLeastSeconds = 5e-6;
    Timing empty, full;
    TRY(time_ping_pong(app, rank, 1, 1, &empty));
    TRY(time_ping_pong(app, rank, kMessageBytes, kMessageBytes, &full));
    *link = {empty.median_seconds,
             2 * kMessageBytes / std::max(full.best_seconds - empty.best_seconds, kLeastSeconds)};
    return {};
}

// Rates are needed to choose the shares, and to tell a speed.
Status plan_with_ranks(App& app, LoadedModel& loaded, Plan* plan) {
    const Command command = app.options.command;
    PlanSettings settings = plan->given;
    const bool measures = settings.shares.empty() || command == Command::plan || command == Command::bench;
    const Recall recall = command == Command::bench ? Recall::afresh : Recall::remembered;
    TRY(await_ranks(app));
    TRY(order_all(app, {{"do", "offer"},
                        {"layers", plan->profile.routed_layers},
                        {"short_rows", most_short_rows(plan->settings)},
                        {"measures", measures},
                        {"afresh", recall == Recall::afresh}}));
    RankOffer own = {app.cluster.peers[0].name, describe_machine(loaded.machine)};
    if (measures)
        TRY(calibrate(loaded.machine, loaded.model, *plan, cache_folder(app.environment), recall, app.monitor,
                      &own.rates));
    settings.ranks = {own};
    for (Peer& peer : other_ranks(app)) {
        Json offer;
        TRY(await_answer(app, peer, &offer));
        settings.ranks.push_back({peer.name,
                                  offer["devices"],
                                  offer["vram_bytes"],
                                  offer["ram_bytes"],
                                  {offer["vram_rate"], offer["ram_rate"], offer["disk_rate"]}});
    }
    for (int rank = 1; rank < std::ssize(settings.ranks) && measures; rank++)
        TRY(measure_link(app, rank, &settings.ranks[rank].link));
    TRY(make_plan(loaded.model, loaded.machine, settings, plan));
    loaded.machine.cluster = &app.cluster;
    if (plan->profile.routed_layers == 0 || plan->placement.holds_experts)
        notice(app.monitor, plan->placement.holds_experts
                                ? "the other ranks are idle: rank 0's GPUs hold the whole model"
                                : "the other ranks are idle: the model has no routed experts");
    return {};
}

Status have_ranks_load(App& app, const Plan& plan) {
    return order_all(app, {{"do", "load"},
                           {"shares", rank_shares(plan)},
                           {"step_rows", plan.settings.step_rows},
                           {"is_idle", plan.profile.routed_layers == 0 || plan.placement.holds_experts}});
}

Status await_ranks(App& app) {
    for (Peer& peer : other_ranks(app)) {
        Json answer;
        TRY(await_answer(app, peer, &answer));
    }
    return {};
}

// After a failure, answers to earlier orders may come first.
static bool all_confirm(App& app, const char* order) {
    for (Peer& peer : other_ranks(app))
        if (!peer.is_lost) std::ignore = give_order(peer, {{"do", order}});
    for (Peer& peer : other_ranks(app))
        for (Json answer; !peer.is_lost && !answer.contains(order);) std::ignore = read_answer(peer, &answer);
    return std::ranges::none_of(other_ranks(app), &Peer::is_lost);
}

// No rank enters MPI_Finalize until all have stopped: Open MPI 4's mpirun may crash if the job is aborted
// while one waits there.
bool stop_ranks(App& app) { return all_confirm(app, "stop") && all_confirm(app, "finish"); }

}  // namespace spillway
