// A rank other than 0. Its own options say where its model lies and what it may use of its machine; whatever
// decides an answer comes from rank 0.
#include <nlohmann/json.hpp>

#include "app/ranks.h"
#include "base/random.h"
#include "server/limits.h"
#include "store/digest.h"
#include "store/synthetic.h"

namespace spillway {

// Kernels of one name may differ between processors, so they are told apart by their results.
static Status digest_kernels(const std::string& name, uint64_t* digest) {
    constexpr int64_t kTokens = 64, kRows = 32, kCols = 256;
    Pool pool;
    Device cpu;
    Mapping memory;
    TRY(cpu_open({.pool = &pool, .cpu_kernels = name}, &cpu));
    TRY(map_memory(kRows * kCols * int64_t(sizeof(float)), &memory));
    std::vector<float> x(kTokens * kCols), y(kTokens * kRows);
    for (size_t i = 0; i < x.size(); i++) x[i] = float(random_unit(0, i));
    *digest = 0;
    for (const Format format : {Format::bf16, Format::fp8, Format::mxfp4}) {
        TRY(cpu.table->matmul(cpu.self(), {y.data(), kTokens, kRows, kRows},
                              {x.data(), kTokens, kCols, kCols},
                              synthesize(pool, format, kRows, kCols, 0, memory.get()), false));
        *digest = digest_bytes(*digest, bytes_of(y.data(), std::ssize(y)));
    }
    return {};
}

Status describe_model(const App& app, const ModelConfig& config, const Model& model, Json* description) {
    const std::string &named = app.options.machine.cpu_kernels, text = dump_json(*config.json);
    std::vector<uint64_t> digests;
    TRY(digest_shards(model.checkpoint, &digests));
    *description = {{"config", digest_bytes(0, bytes_of(text.data(), std::ssize(text)))},
                    {"source", config.source},
                    {"digests", digests}};
    for (const Shard& shard : model.checkpoint.shards) (*description)["shards"].push_back(shard.file.path);
    for (const std::string& name : named.empty() ? cpu_kernel_names() : std::vector{named}) {
        uint64_t digest = 0;
        TRY(digest_kernels(name, &digest));
        (*description)["kernels"][name] = digest;
    }
    return {};
}

namespace {

struct OtherRank {  // members are listed so that each outlives those that borrow it
    std::string folder;
    Model model;
    Machine machine;
    std::vector<ExpertGroup> groups;
    ExpertServerSettings settings;
    ExpertServer server;

    ~OtherRank() { keep_heat(); }

    void keep_heat() {  // once
        const std::string path = std::exchange(settings.heat_path, {});
        if (!path.empty() && server.service.streamer)
            std::ignore = save_heat(server.service.layers, path);  // it is only a head start
    }
};

}  // namespace

static Status open_model(App& app, const Json& order, OtherRank& rank, Json* answer) {
    if (app.options.model.empty()) app.options.model = order["model"];
    ModelConfig config;
    TRY(app.options.command == Command::plan ? find_shapes(app, &rank.folder, &config)
                                             : find_model(app, Fetch::everything, &rank.folder, &config));
    PlanSettings settings = {.exact = order["exact"], .drafts = order["drafts"]};
    if (order["expert_format"] >= 0) settings.formats.experts = Format(order["expert_format"].get<int>());
    rank.settings = {.exact = settings.exact, .rank = app.cluster.link.rank};
    TRY(model_open(config, rank.folder, state_for(settings), &rank.model, settings.formats));
    return describe_model(app, config, rank.model, answer);
}

static Status start_machine(const App& app, const Json& order, OtherRank& rank) {
    const std::string kernels = order["kernels"];
    return open_machine(app, rank.model, rank.settings.exact,
                        kernels.empty() ? app.options.machine.cpu_kernels : kernels, &rank.machine);
}

// As on rank 0, a sixteenth of what is free is left to the rest of the machine. A plan may be for more.
static int64_t ram_budget_bytes(const Options& options) {
    const int64_t free_bytes = available_ram_bytes(), given_bytes = options.plan.ram_bytes;
    const bool is_given = given_bytes > 0 && (given_bytes <= free_bytes || options.command == Command::plan);
    return (is_given ? given_bytes : free_bytes - free_bytes / 16) - options.plan.front_end_bytes;
}

static Status make_offer(const App& app, const Json& order, OtherRank& rank, Json* answer) {
    ExpertServerSettings& settings = rank.settings;
    rank.groups = routed_groups(rank.model, settings.exact, order["layers"]);
    settings.short_rows = order["short_rows"];
    RankOffer offer;
    TRY(offer_memory(rank.machine, rank.model, rank.groups, settings, ram_budget_bytes(app.options), &offer));
    settings.ram_bytes = offer.ram_bytes;
    TierUse use = {probe_ram_bytes(app.options.plan), std::vector<int64_t>(host_of(rank.machine)),
                   offer.ram_bytes < 2 * rank.model.weight_bytes};
    if (offer.vram_bytes > 0)
        use.gpu_bytes[expert_server_gpu(rank.machine, rank.groups, settings.exact)] = offer.vram_bytes;
    if (order["measures"])
        TRY(measure_rates(rank.machine, rank.model, use, cache_folder(app.environment),
                          order["afresh"] ? Recall::afresh : Recall::remembered, app.monitor, &offer.rates));
    *answer = {{"devices", describe_machine(rank.machine)},
               {"vram_bytes", offer.vram_bytes},
               {"ram_bytes", offer.ram_bytes},
               {"vram_rate", offer.rates.vram},
               {"ram_rate", offer.rates.ram},
               {"disk_rate", offer.rates.disk}};
    return {};
}

// A benchmark starts cold.
static Status load_share(const App& app, const Json& order, OtherRank& rank) {
    if (order["is_idle"]) return {};
    Model& model = rank.model;
    ExpertServerSettings& settings = rank.settings;
    const std::string cache = model_cache(app, model.model_type, rank.folder);
    settings.shares = order["shares"].get<std::vector<double>>();
    settings.step_rows = order["step_rows"];
    if (app.options.command != Command::bench)
        settings.heat_path = strf("%s/heat-%d", cache.c_str(), settings.rank);
    release_freed_memory();
    TRY(open_recoded(model.recoding, cache, rank.machine.pool, app.monitor, model.checkpoint));
    return expert_server_open(rank.machine, model, rank.groups, settings, app.monitor, &rank.server);
}

static Status answer_pings(const Link& link, const Json& order) {
    constexpr double kTimeoutSeconds = 60;  // rank 0 gives up first
    std::vector<double> seconds(order["trips"].get<size_t>());
    return link.table->ping_pong(link.self, 0, {order["out_bytes"], order["back_bytes"], kTimeoutSeconds},
                                 seconds);
}

static Status follow_order(App& app, const Json& order, std::optional<OtherRank>& rank, Json* answer) {
    const std::string name = order["do"];
    if (name == "open") return open_model(app, order, rank.emplace(), answer);
    if (name == "start") return start_machine(app, order, *rank);
    if (name == "offer") return make_offer(app, order, *rank, answer);
    if (name == "ping") return answer_pings(app.cluster.link, order);
    if (name == "load") return load_share(app, order, *rank);
    if (name == "stop" && rank) rank->keep_heat();  // the job may be aborted in place of "finish"
    *answer = {{name, true}};
    return {};
}

static Status follow_orders(App& app, RankChannel& channel) {
    std::optional<OtherRank> rank;
    for (Json answer; !answer.contains("finish");) {
        Order kind = Order::text;
        TRY(channel_read(channel, bytes_of(&kind, 1)));
        if (kind == Order::call) {
            TRY(answer_call(rank->server, channel));
            continue;
        }
        std::string text;
        Json order;
        TRY(channel_read_text(channel, &text));
        TRY(parse_json(text, "rank 0's order", &order));
        answer = Json::object();
        const Status followed = follow_order(app, order, rank, &answer);
        if (!followed.ok()) answer = {{"error", followed.message}};
        TRY(channel_write_text(channel, dump_json(answer)));
    }
    return {};
}

// All ranks write to one terminal, so this one's lines begin with its name.
static Monitor named_monitor(App& app) {
    const auto on_progress = [](void* context, std::string_view task, int64_t done, int64_t total,
                                Unit unit) {
        App& own = *static_cast<App*>(context);
        const std::string& name = own.cluster.peers[own.cluster.link.rank].name;
        progress(console_monitor(own.console), name + ": " + std::string(task), done, total, unit);
    };
    const auto on_notice = [](void* context, std::string_view line) {
        App& own = *static_cast<App*>(context);
        notice(console_monitor(own.console),
               own.cluster.peers[own.cluster.link.rank].name + ": " + std::string(line));
    };
    return {app.monitor.cancel, &app, on_progress, on_notice};
}

Status serve_rank_0(App& app) {
    Peer& first = app.cluster.peers[0];
    if (first.is_lost) return {};  // it is of another build, and says so
    app.monitor = named_monitor(app);
    // mpirun signals all ranks, and kills the rest as soon as one exits. Rank 0 has state to save first.
    constexpr double kLingerSeconds = 5;
    first.channel.patience = {INFINITY, &app.signals.cancel, kLingerSeconds};
    const Status status = follow_orders(app, first.channel);
    if (status.ok()) return {};
    return fail("%s: %s", app.cluster.peers[app.cluster.link.rank].name.c_str(), status.message.c_str());
}

}  // namespace spillway
