#include "app/app.h"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "app/inputs.h"
#include "app/ranks.h"
#include "base/os.h"
#include "base/random.h"
#include "base/spelling.h"
#include "base/text_file.h"
#include "bench/tiers.h"
#include "models/manifest.h"
#include "models/preflight.h"
#include "server/limits.h"
#include "store/gguf_files.h"
#include "text/chat.h"

namespace spillway {

// Before a terabyte is fetched in vain.
static Status vet(const Options& options, const std::string& folder, const std::vector<std::string>& shards) {
    TRY(preflight(folder, shards));
    const bool is_chat = options.command == Command::chat || options.command == Command::serve ||
                         (options.command == Command::run && options.tokens_file.empty());
    if (!is_chat) return {};
    ModelConfig config;
    Tokenizer tokenizer;
    ChatFormat format;
    TRY(config_open(folder, &config));
    TRY(tokenizer_load(folder, &tokenizer));
    return chat_format_load(folder, config.model_type, tokenizer, &format);
}

Status ask_first(const App& app, const std::string& question) {
    if (app.options.yes) return {};
    Console console = app.console;
    console_prompt(console, question + " [y/N] ");
    char answer[64];
    const ssize_t got = read(STDIN_FILENO, answer, sizeof answer);
    return got > 0 && is_yes({answer, size_t(got)}) ? Status{} : cancelled();
}

HubSettings hub_of(const App& app) {
    constexpr int64_t kLargeBytes = 20'000'000'000;
    HubSettings hub = hub_settings(app.environment);
    hub.confirm = [&app](int64_t bytes) {
        const bool can_ask = isatty(STDIN_FILENO) && app.console.err.is_terminal;
        return bytes > kLargeBytes && can_ask ? ask_first(app, "Download " + human_bytes(bytes) + "?")
                                              : Status{};
    };
    hub.drives = app.options.drives;
    hub.vet = std::bind_front(vet, std::cref(app.options));
    return hub;
}

std::string expand_name(const std::string& model) {
    const std::string name = model.substr(0, model.find_first_of("@:"));
    Json manifest;
    const bool is_known = !path_exists(model) && find_manifest(name, &manifest);
    return is_known ? manifest["hub_id"].get<std::string>() + model.substr(name.size()) : model;
}

Status with_suggestion(const std::string& model, Status status) {
    Json manifest;
    const std::string name = model.substr(0, model.find_first_of("@:"));
    if (status.ok() || status.outcome == Outcome::cancelled || path_exists(model) ||
        find_manifest(name, &manifest))
        return status;
    std::vector<std::string> names;
    for (const KnownModel& known : known_models())
        names.push_back(name.find('/') == name.npos ? known.name : known.hub_id);
    status.message += suggestion(name, names);
    return status;
}

bool is_cached(const App& app) {
    HubSettings hub = hub_of(app);
    hub.offline = true;
    std::string folder;
    return resolve_model(hub, expand_name(app.options.model), Fetch::no_weights, {}, &folder).ok();
}

Status check_family(const App& app, const ModelConfig& config) {
    const Family* only = app.options.only_family;
    if (!only || config.family == only) return {};
    return fail("%s is a %s model, and this is %s; run it with spillway", app.options.model.c_str(),
                config.model_type.c_str(), only->name);
}

Status find_model(App& app, Fetch fetch, std::string* folder, ModelConfig* config) {
    const Family* only = app.options.only_family;
    const std::string& model = app.options.model;
    if (model.empty() && only) return wrong_usage("name a model: %s MODEL", only->name);
    const std::string name = expand_name(model.empty() ? kStarterModel : model);
    TRY(with_suggestion(
        name, resolve_model(hub_of(app), name, only ? Fetch::no_weights : fetch, app.monitor, folder)));
    TRY(config_open(*folder, config));
    TRY(check_family(app, *config));
    return only ? resolve_model(hub_of(app), name, fetch, app.monitor, folder) : Status{};
}

// A known model that is not on this machine is planned from its manifest, with no network.
Status find_shapes(App& app, std::string* folder, ModelConfig* config) {
    const std::string& name = app.options.model;
    const bool is_file = path_exists(name) && !is_folder(name) && !is_gguf(name);
    Json manifest;
    if (is_file || (!path_exists(name) && find_manifest(name, &manifest) && !is_cached(app))) {
        TRY(shape_open(name, config));
        return check_family(app, *config);
    }
    TRY(find_model(app, Fetch::no_weights, folder, config));
    if (!has_shards(*folder)) folder->clear();
    return {};
}

// A head takes memory from the weights even while it rests. It stays if that costs little, or if two drafts
// at the published acceptance would earn it back, as they do where the trunk is much of a token's time. Only
// the rates' proportions matter here, and fixed ones give the same choice in every run.
static bool head_pays(const Plan& with, const Plan& without) {
    constexpr Rates kUsualRates = {.vram = 1000e9, .ram = 50e9, .disk = 6e9};
    constexpr double kTokens = 1 + kPublishedAcceptance[0] + kPublishedAcceptance[1], kDraftingShare = 0.15;
    const double rate = expected_decode_rate(without, kUsualRates),
                 least_speed_kept = token_bytes(with).disk > 0 ? 0.98 : 0.9;
    return expected_decode_rate(with, kUsualRates) >= least_speed_kept * rate ||
           kTokens * (1 - kDraftingShare) * expected_decode_rate(with, kUsualRates, 3) > rate;
}

Status plan_with_head(const Machine& machine, const ModelConfig& config, const std::string& folder,
                      const PlanSettings& settings, const Monitor& monitor, Model& model, Plan* plan) {
    TRY(make_plan(model, machine, settings, plan));
    const bool may_leave_head = settings.drafts == kAutoDrafts && model.network.head.max_drafts > 0;
    if (!may_leave_head || (plan->fits.ok() && !is_tiered(*plan))) return {};
    StateLayout state = state_for(settings);
    state.with_draft_head = false;
    Model headless;
    Plan without;
    TRY(model_open(config, folder, state, &headless, settings.formats));
    TRY(make_plan(headless, machine, settings, &without));
    if (!without.fits.ok() || (plan->fits.ok() && head_pays(*plan, without))) return {};
    notice(monitor, "the draft head is left out, as the weights need its memory; --draft N would use it");
    model = std::move(headless);
    *plan = std::move(without);
    return {};
}

Status open_machine(const App& app, const Model& model, bool exact, const std::string& cpu_kernels,
                    Machine* machine) {
    // A job's round trip to a GPU takes as long as the CPU needs for a megabyte or two of weights.
    const bool gpu_is_worthwhile = model.weight_bytes / model.network.layers > (4 << 20);
    MachineSettings settings = app.options.machine;
    settings.cpu_kernels = cpu_kernels;
    TRY(choose_gpus(app.options, app.environment, model.family, gpu_is_worthwhile, &settings.gpus));
    TRY(machine_open(settings, app.monitor, machine));
    if (host_of(*machine) == 0 && !settings.vram_bytes.empty())
        notice(app.monitor,
               app.options.command == Command::plan
                   ? "--vram has no effect, as no GPU is in use; to plan for a machine that has one, give "
                     "--rig, such as --rig ram=64G@60,gpu=24G@1000"
                   : "--vram has no effect, as no GPU is in use");
    if (!model.checkpoint.shards.empty())  // a mere shape is only planned
        test_gpus(*machine, model.network, exact, cache_folder(app.environment) + "/gpus", app.monitor);
    return {};
}

std::string describe_devices(std::span<const Device* const> devices, const Pool& pool) {
    std::string text;
    for (const Device* device : devices)
        text += strf("%s (%s), ", backend_name(device->backend), device->description.c_str());
    return text + strf("%d threads", pool_threads(pool));
}

std::string describe_machine(const Machine& machine) {
    std::vector<const Device*> devices(machine.devices.size());
    std::ranges::transform(machine.devices, devices.begin(), [](const Device& device) { return &device; });
    return describe_devices(devices, machine.pool);
}

// The draft head is weighed without the other ranks, whose measured rates must not decide an answer.
Status plan_model(App& app, const ModelConfig& config, const std::string& folder,
                  const PlanSettings& settings, LoadedModel* loaded, Plan* plan) {
    Model& model = loaded->model;
    const bool has_ranks = has_peers(app.cluster) && std::ranges::none_of(app.cluster.peers, &Peer::is_lost);
    std::string cpu_kernels = app.options.machine.cpu_kernels;
    if (has_ranks) TRY(have_ranks_open(app, settings));
    TRY(model_open(config, folder, state_for(settings), &model, settings.formats));
    if (!model.draft_head.ok())
        notice(app.monitor, "going on without the draft head: " + model.draft_head.message);
    if (has_ranks) TRY(compare_ranks(app, config, model, &cpu_kernels));
    TRY(open_machine(app, model, settings.exact, cpu_kernels, &loaded->machine));
    TRY(plan_with_head(loaded->machine, config, folder, settings, app.monitor, model, plan));
    return has_ranks ? plan_with_ranks(app, *loaded, plan) : Status{};
}

std::string cache_folder(Environment environment) {
    const char *cache = environment("XDG_CACHE_HOME"), *home = environment("HOME");
    return (cache && *cache ? expand_home(cache, home) : strf("%s/.cache", home ? home : "")) + "/spillway";
}

std::string model_cache(const App& app, const std::string& model_type, const std::string& folder) {
    std::error_code ignored;
    uint64_t key = 0;
    for (const char c : std::filesystem::weakly_canonical(folder, ignored).string())
        key = random_bits(key, uint8_t(c));
    return strf("%s/models/%s-%016lx", cache_folder(app.environment).c_str(), model_type.c_str(), key);
}

// A cache that made the machine page would be many times slower than a smaller one.
static Status keep_to_free_ram(const App& app, const LoadedModel& loaded, Plan* plan) {
    PlanSettings settings = plan->given;
    const int64_t free_bytes =
        available_ram_bytes() + plan->workspace.ram / 4;  // some of that is in use by now
    if (!plan->streaming.is_used || !settings.ram_bytes || plan_total(*plan).ram <= free_bytes) return {};
    notice(app.monitor, strf("--ram is more than the %s that is free; using that",
                             human_bytes(available_ram_bytes()).c_str()));
    settings.ram_bytes = 0;
    return make_plan(loaded.model, loaded.machine, settings, plan);
}

static Status open_formats(const App& app, const std::string& cache, LoadedModel& loaded) {
    Recoding& recoding = loaded.model.recoding;
    if (recoding.formats.dense && recoding.dense.empty())
        notice(app.monitor, "--dense-format changes nothing: the weights are no larger than that already");
    if (recoding.formats.experts && recoding.experts.empty())
        notice(app.monitor,
               "--expert-format changes nothing: the model has no routed experts that are larger than that");
    return open_recoded(recoding, cache, loaded.machine.pool, app.monitor, loaded.model.checkpoint);
}

// The caches start with the hot experts of the last run. A benchmark starts cold.
static Status start_warm(const App& app, const std::string& cache, LoadedModel& loaded) {
    Engine& engine = loaded.engine;
    if (engine_reads_buffered(engine))
        notice(app.monitor,
               "the model's filesystem refuses direct reads; buffered ones may be slower (--stats shows "
               "their rate)");
    if (!is_tiered(engine.plan)) return engine_warm(engine);
    if (app.options.command == Command::bench) return {};
    loaded.heat_path = cache + "/heat";
    return engine_warm(engine, loaded.heat_path);
}

// They are measured while there is still memory to do it in. /stats and the web page show the share of the
// limit too, but that is not worth a second's wait for a model that fits the processor's cache.
static bool wants_rates(const Options& options, const Model& model, const Plan& plan) {
    constexpr int64_t kTinyBytes = 100'000'000;
    if (options.command == Command::bench) return is_tiered(plan) || options.sweep || !plan.ranks.empty();
    const bool may_show = options.command == Command::chat || options.command == Command::serve;
    return options.stats || (may_show && model.weight_bytes > kTinyBytes);
}

LoadedModel::~LoadedModel() {
    if (!heat_path.empty()) std::ignore = engine_save_heat(engine, heat_path);  // it is only a head start
}

Status load_model(App& app, const ModelConfig& config, const std::string& folder,
                  const PlanSettings& settings, LoadedModel* loaded, std::span<const int32_t> prompt) {
    Plan plan;
    TRY(plan_model(app, config, folder, settings, loaded, &plan));
    TRY(keep_to_free_ram(app, *loaded, &plan));
    TRY(plan.fits);
    release_freed_memory();  // the names of tensors, and a model that was opened only to be compared
    if (!prompt.empty()) TRY(check_prompt(loaded->model.network, plan.settings.context, prompt));
    const std::string cache = model_cache(app, loaded->model.model_type, folder);
    TRY(open_formats(app, cache, *loaded));
    if (wants_rates(app.options, loaded->model, plan))
        TRY(calibrate(loaded->machine, loaded->model, plan, cache_folder(app.environment),
                      app.options.command == Command::bench ? Recall::afresh : Recall::remembered,
                      app.monitor, &loaded->rates));
    if (!plan.ranks.empty()) {
        plan.given.shares = rank_shares(plan);  // for a new plan, should a GPU be lost
        TRY(have_ranks_load(app, plan));
    }
    TRY(engine_open(loaded->machine, loaded->model, plan, app.monitor, &loaded->engine));
    TRY(engine_preload(loaded->engine));
    TRY(start_warm(app, cache, *loaded));
    return plan.ranks.empty() ? Status{} : await_ranks(app);
}

Json statistics_json(const Statistics& s, const Engine& engine) {
    const ExpertCounts& counts = engine_expert_counts(engine);
    Json experts, devices;
    for (const DeviceUse& use : engine_devices(engine))
        devices.push_back({{"backend", backend_name(use.device->backend)},
                           {"name", use.device->description},
                           {"layers", use.layers},
                           {"experts", use.pairs}});
    for (int i = 0; i < kBackends; i++) experts[kBackendNames[i]] = counts.pairs[i];
    int64_t remote_pairs = 0;
    for (size_t rank = 1; rank < engine.plan.ranks.size(); rank++) {
        const Peer& peer = engine.machine->cluster->peers[rank];
        devices.push_back({{"backend", "mpi"}, {"name", peer.name}, {"layers", 0}, {"experts", peer.pairs}});
        remote_pairs += peer.pairs;
    }
    experts["remote"] = remote_pairs;
    return {{"prompt_tokens", s.prompt_tokens},
            {"cached_tokens", s.cached_tokens},
            {"generated_tokens", s.generated_tokens},
            {"prefill_tok_s", prefill_rate(s)},
            {"decode_tok_s", decode_rate(s)},
            {"experts", experts},
            {"devices", devices},
            {"fallbacks", counts.fallbacks},
            {"disk_bytes", disk_read_bytes()},
            {"prefill_passes", engine.counts.prefill},
            {"indexer_chunks", engine.counts.indexer_slices},
            {"drafted", s.drafted},
            {"accepted", s.accepted}};
}

Status print_line(App& app, std::string_view text) { return console_line(app.console, text); }

}  // namespace spillway
