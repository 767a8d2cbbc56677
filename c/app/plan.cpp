#include <nlohmann/json.hpp>

#include "app/answer.h"
#include "app/forecast.h"
#include "models/manifest.h"
#include "store/gguf_files.h"

namespace spillway {

struct PlanPart {
    const char *title, *key;
    char mark;  // in the bars
    Placed Plan::*placed;
};

constexpr PlanPart kParts[] = {
    {"weights for every token", "trunk", 'W', &Plan::trunk},
    {"routed experts", "experts", 'E', &Plan::experts},
    {"n-gram tables", "ngram_tables", 'N', &Plan::ngram_tables},
    {"sequence state", "state", 'S', &Plan::state},
    {"workspace", "workspace", 'w', &Plan::workspace},
    {"indexer keys and scores", "indexer", 'i', &Plan::indexer},
};

static int64_t all_weight_bytes(const Model& model) { return model.weight_bytes + model.ngram_bytes; }

static std::string table_row(const std::string& title, const Placed& placed) {
    const auto cell = [](int64_t bytes) { return bytes ? human_bytes(bytes) : "-"; };
    return strf("%-26s %10s %10s %10s\n", title.c_str(), cell(placed.vram).c_str(), cell(placed.ram).c_str(),
                cell(placed.disk).c_str());
}

static std::string bar(const Plan& plan, const char* name, int64_t Placed::*tier, int64_t capacity_bytes) {
    constexpr int64_t kCells = 48;
    const int64_t used_bytes = plan_total(plan).*tier;
    if (capacity_bytes == 0) return "";
    std::string cells;
    for (int64_t bytes = 0; const PlanPart& part : kParts) {
        bytes += plan.*part.placed.*tier;
        cells.resize(std::lround(kCells * double(bytes) / double(std::max(capacity_bytes, used_bytes))),
                     part.mark);
    }
    cells.resize(kCells, '.');
    return strf("%-4s [%s] %s of %s\n", name, cells.c_str(), human_bytes(used_bytes).c_str(),
                human_bytes(capacity_bytes).c_str());
}

static std::string gpus_text(const Machine& machine, const Plan& plan) {
    std::string text;
    for (size_t i = 0; i < plan.gpus.size(); i++) {
        const GpuLayers& gpu = plan.placement.gpus[i];
        const Device& device = machine.devices[i];
        text += strf("\n%s GPU %d ", backend_name(device.backend), device.card);
        text += gpu.is_used ? strf("holds %ld of %zu layers", gpu.layers, plan.profile.layers.size())
                            : "is not used";
        if (plan.gpus[i].cache_bytes > 0)
            text += strf(", and %s of experts while the context is short",
                         human_bytes(plan.gpus[i].cache_bytes).c_str());
        text += device.shares_ram ? "; its memory is part of the RAM." : ".";
    }
    return text;
}

static std::string ranks_text(const Plan& plan) {
    if (plan.ranks.empty()) return "";
    std::string text = strf("\nThat is rank 0. The ranks share the routed experts:\n\n%-26s %10s %10s %10s\n",
                            "", "VRAM", "RAM", "disk only");
    for (size_t rank = 0; rank < plan.ranks.size(); rank++) {
        const RankOffer& offer = plan.settings.ranks[rank];
        text += table_row(strf("%3.0f%% %s", 100 * plan.ranks[rank].share, offer.name.c_str()),
                          plan.ranks[rank].experts);
        text += strf("     %s%sRAM at %s/s", offer.devices.c_str(), offer.devices.empty() ? "" : "; ",
                     human_bytes(int64_t(offer.rates.ram)).c_str());
        if (rank > 0)
            text += strf("; link %s/s, %.3f ms a round trip", human_bytes(int64_t(offer.link.rate)).c_str(),
                         1e3 * offer.link.round_trip_seconds);
        text += '\n';
    }
    return text;
}

static std::string forecast_text(const Forecast& forecast) {
    const Rates& rates = forecast.rates;
    std::string text = strf("Expected decode speed: %.2f tok/s, reading", forecast.decode_rate);
    for (const auto& [name, rate] :
         {std::pair(" VRAM", rates.vram), {" RAM", rates.ram}, {" the drive", rates.disk}})
        if (rate > 0) text += strf("%s at %s/s,", name, human_bytes(int64_t(rate)).c_str());
    text += " with the hit rates of real routing.";
    if (forecast.prompt_seconds == 0) return text;
    return text + strf("\nExpected prefill speed: %.1f tok/s, so a prompt of %ld tokens takes %s.",
                       prefill_rate(forecast), forecast.prompt_tokens,
                       human_seconds(forecast.prompt_seconds).c_str());
}

static std::string plan_text(const Model& model, const Machine& machine, const Plan& plan,
                             const Forecast& forecast) {
    const PlanSettings& s = plan.settings;
    std::string text = strf("%s: %s of weights (%s); context %ld, %ld prompt tokens a step\n\n",
                            model.model_type.c_str(), human_bytes(all_weight_bytes(model)).c_str(),
                            model.checkpoint.shards.empty() ? "from its config" : "every tensor checked",
                            s.context, s.step_rows);
    text += strf("%-26s %10s %10s %10s\n", "", "VRAM", "RAM", "disk only");
    for (const PlanPart& part : kParts)
        if (part.placed != &Plan::ngram_tables || model.ngram_bytes > 0)
            text += table_row(strf("%c %s", part.mark, part.title), plan.*part.placed);
    text += table_row("  read for each token", token_bytes(plan)) + "\n";
    text += bar(plan, "VRAM", &Placed::vram, plan.budget.vram) +
            bar(plan, "RAM", &Placed::ram, plan.budget.ram) +
            bar(plan, "disk", &Placed::disk, all_weight_bytes(model));
    text += ranks_text(plan);
    if (!plan.fits.ok()) return text + "\nIt does not fit: " + plan.fits.message + ".";
    text += gpus_text(machine, plan);
    text +=
        "\nThe experts in VRAM and RAM are a cache. It also has what the state and the workspace "
        "are not using.\n";
    return text + forecast_text(forecast);
}

static Json placed_json(const Placed& p) {
    return {{"vram_bytes", p.vram}, {"ram_bytes", p.ram}, {"disk_bytes", p.disk}};
}

static Json rank_json(const RankOffer& offer, const RankPlan& rank) {
    return {{"name", offer.name},
            {"devices", offer.devices},
            {"share", rank.share},
            {"experts", placed_json(rank.experts)},
            {"ram_gb_s", offer.rates.ram / 1e9},
            {"link_gb_s", offer.link.rate / 1e9},
            {"round_trip_s", offer.link.round_trip_seconds}};
}

static Json plan_json(const Model& model, const Machine& machine, const Plan& plan,
                      const Forecast& forecast) {
    Json json = {{"fits", plan.fits.ok()},
                 {"model_type", model.model_type},
                 {"weight_bytes", all_weight_bytes(model)},
                 {"ram_bytes", plan_total(plan).ram},
                 {"vram_bytes", plan_total(plan).vram},
                 {"ram_budget_bytes", plan.budget.ram},
                 {"vram_budget_bytes", plan.budget.vram},
                 {"context", plan.settings.context},
                 {"step", plan.settings.step_rows},
                 {"sequences", plan.settings.sequences},
                 {"checkpoints", plan.settings.snapshots},
                 {"gpu_layers", gpu_layers(plan)},
                 {"gpus", Json::array()},
                 {"prefill_workspace_factor", plan.settings.workspace_factor},
                 {"prefill_workspace_rows", plan.workspace_rows.attention},
                 {"indexer_buffer_rows", plan.workspace_rows.indexer},
                 {"indexer_budget_bytes", plan.indexer_budget_bytes},
                 {"expected_decode_tok_s", forecast.decode_rate},
                 {"expected_prefill_tok_s", prefill_rate(forecast)},
                 {"prompt_tokens", forecast.prompt_tokens},
                 {"expected_prompt_s", forecast.prompt_seconds},
                 {"read_per_token", placed_json(token_bytes(plan))},
                 {"streams", plan.streaming.is_used}};
    for (const PlanPart& part : kParts) json[part.key] = placed_json(plan.*part.placed);
    for (size_t i = 0; i < plan.gpus.size(); i++)
        json["gpus"].push_back({{"backend", backend_name(machine.devices[i].backend)},
                                {"name", machine.devices[i].description},
                                {"layers", plan.placement.gpus[i].layers},
                                {"bytes", plan.gpus[i].all_bytes},
                                {"expert_cache_bytes", plan.gpus[i].cache_bytes}});
    for (size_t rank = 0; rank < plan.ranks.size(); rank++)
        json["ranks"].push_back(rank_json(plan.settings.ranks[rank], plan.ranks[rank]));
    if (!plan.fits.ok()) json["reason"] = plan.fits.message;
    return json;
}

struct Suggestion {
    std::string flag;
    double rate;  // tokens a second
};

// The re-encodings that were not asked for, and would each gain a fifth over the one before. A config
// tells the formats of safetensors, but not of GGUF.
static Status suggest_formats(const ModelConfig& config, const std::string& folder, const Machine& machine,
                              const PlanSettings& given, double rate, const Rates& rates,
                              std::vector<Suggestion>* suggestions) {
    for (const auto& [option, member] :
         {std::pair("dense", &WeightFormats::dense), {"expert", &WeightFormats::experts}}) {
        double to_beat = rate;
        for (const auto& [name, format] : {std::pair("q8", Format::q8), {"q4", Format::q4}}) {
            if (given.formats.*member) break;
            PlanSettings settings = given;
            settings.formats.*member = format;
            Model model;
            Plan plan;
            TRY(model_open(config, is_gguf(folder) ? folder : "", state_for(settings), &model,
                           settings.formats));
            TRY(make_plan(model, machine, settings, &plan));
            const double gained = plan.fits.ok() ? expected_decode_rate(plan, rates) : 0;
            if (gained > 1.2 * to_beat)
                suggestions->push_back({strf("--%s-format %s", option, name), to_beat = gained});
        }
    }
    return {};
}

// Backends that are not in the chain are tried as if they had been named.
static Json backends_json(Machine& machine, const MachineSettings& settings) {
    Json json;
    for (int i = 0; i < kBackends; i++) {
        const auto used = std::ranges::find(machine.devices, Backend(i), &Device::backend);
        const bool is_used = used != machine.devices.end();
        const DeviceSettings named = {.pool = &machine.pool,
                                      .gpu_index = settings.cards.empty() ? 0 : settings.cards[0],
                                      .named = true};
        Device tried;
        const Status status = is_used ? Status{} : device_open(Backend(i), named, &tried);
        Json& backend = json[kBackendNames[i]] = {{"usable", status.ok()}, {"used", is_used}};
        if (status.ok())
            backend["device"] = (is_used ? *used : tried).description;
        else
            backend["reason"] = status.message;
    }
    return json;
}

static std::string backends_text(const Json& backends) {
    std::string text = "\n";
    for (const char* name : kBackendNames) {
        const Json& backend = backends[name];
        const char* state = backend["used"] ? "used" : backend["usable"] ? "usable if named" : "not usable";
        text += strf("\n%-7s %s: %s", name, state,
                     backend[backend["usable"] ? "device" : "reason"].get<std::string>().c_str());
    }
    return text;
}

static Status report_here(App& app, const ModelConfig& config, const std::string& folder,
                          const PlanSettings& settings, Json& json, std::string& text) {
    LoadedModel loaded;
    Plan plan;
    Forecast forecast;
    std::vector<Suggestion> suggestions;
    TRY(plan_model(app, config, folder, settings, &loaded, &plan));
    TRY(forecast_here(app, loaded.machine, loaded.model, plan, &forecast));
    if (plan.fits.ok())
        TRY(suggest_formats(config, folder, loaded.machine, plan.given, forecast.decode_rate, forecast.rates,
                            &suggestions));
    json = plan_json(loaded.model, loaded.machine, plan, forecast);
    text = plan_text(loaded.model, loaded.machine, plan, forecast);
    for (const Suggestion& s : suggestions) {
        json["suggestions"].push_back({{"option", s.flag}, {"expected_decode_tok_s", s.rate}});
        text += strf("\nWith %s: %.2f tok/s, at a loss that `spillway perplexity` measures.", s.flag.c_str(),
                     s.rate);
    }
    json["backends"] = backends_json(loaded.machine, app.options.machine);
    text += backends_text(json["backends"]);
    return {};
}

static Status report_rig(const App& app, const ModelConfig& config, const std::string& folder,
                         const PlanSettings& settings, Json& json, std::string& text) {
    const Rig rig = within_options(*app.options.rig, app.options);
    Model model;
    Machine machine;
    Plan plan;
    Forecast forecast;
    TRY(model_open(config, folder, state_for(settings), &model, settings.formats));
    TRY(open_rig(rig.machines[0], &machine));
    TRY(forecast_rig(rig, machine, config, folder, settings, app.monitor, model, &plan, &forecast));
    json = plan_json(model, machine, plan, forecast);
    text = plan_text(model, machine, plan, forecast);
    return {};
}

// ---- Every known model

// The machine is opened for the first model, and stays for the others.
static Status plan_known(App& app, const std::optional<Rig>& rig, const ModelConfig& config, Machine& machine,
                         PlanSettings settings, Json* json) {
    Model model;
    Plan plan;
    Forecast forecast;
    TRY(model_open(config, "", state_for(settings), &model, settings.formats));
    settings.context = std::min(settings.context, model.network.max_context);
    if (machine.devices.empty())
        TRY(rig ? open_rig(rig->machines[0], &machine)
                : open_machine(app, model, settings.exact, app.options.machine.cpu_kernels, &machine));
    if (rig) {
        TRY(forecast_rig(*rig, machine, config, "", settings, {}, model, &plan, &forecast));
    } else {
        TRY(plan_with_head(machine, config, "", settings, {}, model, &plan));
        TRY(forecast_here(app, machine, model, plan, &forecast));
    }
    json->update(plan_json(model, machine, plan, forecast));
    return {};
}

static std::string ranking_text(const std::vector<Json>& plans) {
    std::string text = strf("%-24s %8s %13s %14s   %s", "model", "weights", "decode tok/s", "prefill tok/s",
                            "wait for a prompt");
    for (const Json& plan : plans) {
        text += strf("\n%-24s %8s", plan["name"].get<std::string>().c_str(),
                     human_bytes(plan["weight_bytes"]).c_str());
        text += plan["fits"]
                    ? strf(" %13.2f %14.1f   %s for %ld tokens", double(plan["expected_decode_tok_s"]),
                           double(plan["expected_prefill_tok_s"]),
                           human_seconds(plan["expected_prompt_s"]).c_str(), int64_t(plan["prompt_tokens"]))
                    : "  does not fit";
    }
    return text;
}

// The quickest to decode comes first.
static Status rank_known_models(App& app, const PlanSettings& settings) {
    const Options& options = app.options;
    std::optional<Rig> rig;
    if (options.rig) rig = within_options(*options.rig, options);
    Machine machine;
    std::vector<Json> plans;
    for (const KnownModel& known : known_models()) {
        if (is_cancelled(app.monitor)) return cancelled();
        ModelConfig config;
        TRY(shape_open(known.name, &config));
        if (options.only_family && config.family != options.only_family) continue;
        plans.push_back({{"name", known.name}});
        TRY(plan_known(app, rig, config, machine, settings, &plans.back()));
    }
    std::ranges::stable_sort(plans, std::greater(),
                             [](const Json& plan) { return double(plan["expected_decode_tok_s"]); });
    return print_line(app, options.json ? dump_json({{"models", plans}}) : ranking_text(plans));
}

Status plan_command(App& app) {
    const Options& options = app.options;
    const PlanSettings settings =
        plan_settings(options, options.parallel ? Talk::serving : Talk::conversation);
    if (options.model.empty()) return rank_known_models(app, settings);
    std::string folder, text;
    ModelConfig config;
    Json json;
    TRY(find_shapes(app, &folder, &config));
    TRY(options.rig ? report_rig(app, config, folder, settings, json, text)
                    : report_here(app, config, folder, settings, json, text));
    return print_line(app, options.json ? dump_json(json) : text);
}

}  // namespace spillway
