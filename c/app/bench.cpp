#include "bench/bench.h"

#include <nlohmann/json.hpp>

#include "app/ranks.h"
#include "bench/ngram_tables.h"
#include "bench/sweep.h"
#include "bench/tiers.h"

namespace spillway {

struct Report {  // NOLINT(bugprone-exception-escape): Json's destructor may allocate
    Json json;
    std::string text;
    double read_rates[kBackends] = {};
};

static Status report_machine(const App& app, Machine& machine, Report& report) {
    const Device& cpu = machine.devices.back();
    const int threads = pool_threads(machine.pool);
    report.json = {{"cpu", cpu_name()}, {"kernels", cpu.description}, {"threads", threads}};
    for (const Device& device : machine.devices) {
        double& rate = report.read_rates[int(device.backend)];
        if (rate == 0) TRY(device.table->read_rate(device.self(), probe_ram_bytes(app.options.plan), &rate));
        const char* name = backend_name(device.backend);
        if (&device == &cpu) {
            report.json["ram_gb_s"] = rate / 1e9;
            report.text +=
                strf("cpu: %s, %d threads, %s kernels", cpu_name().c_str(), threads, cpu.description.c_str());
        } else {
            report.json[name] = {{"name", device.description}, {"memory_gb_s", rate / 1e9}};
            report.text += strf("%s: %s", name, device.description.c_str());
        }
        report.text += strf("; reads its memory at %.1f GB/s\n", rate / 1e9);
    }
    return {};
}

static void report_timings(const ExpertShape& shape, int64_t experts, std::span<const ExpertTiming> resident,
                           const char* key, Report& report) {
    if (resident.empty()) return;
    report.text += strf("\n%s: %ld of %ld experts a token, synthetic weights, medians\n", shape.title,
                        shape.chosen, experts);
    report.text += "backend  tokens         ms      GB/s  of limit   GFLOP/s\n";
    for (const ExpertTiming& t : resident) {
        const double seconds = t.timing.median_seconds, gb_s = t.bytes / seconds / 1e9,
                     gflop_s = t.flops / seconds / 1e9;
        report.json[key].push_back({{"backend", backend_name(t.backend)},
                                    {"tokens", t.tokens},
                                    {"median_s", seconds},
                                    {"best_s", t.timing.best_seconds},
                                    {"gb_s", gb_s},
                                    {"gflop_s", gflop_s}});
        report.text += strf("%-8s %6ld %10.3f %9.1f %8.0f%% %9.0f\n", backend_name(t.backend), t.tokens,
                            seconds * 1e3, gb_s, 1e11 * gb_s / report.read_rates[int(t.backend)], gflop_s);
    }
}

static Status report_resident(App& app, Machine& machine, const ExpertShape& shape, const char* key,
                              std::vector<UploadTiming>* uploads, Report& report) {
    const auto& named = app.options.backends;
    const bool on_cpu = !named || std::ranges::count(*named, Backend::cpu) > 0 || machine.devices.size() == 1;
    std::vector<ExpertTiming> resident;
    TRY(bench_experts(machine, shape, app.options.plan.exact, on_cpu, app.monitor, &resident, uploads));
    report_timings(shape, 4 * shape.chosen, resident, key, report);
    return {};
}

static Status report_experts(App& app, Report& report) {
    MachineSettings settings = app.options.machine;
    TRY(choose_gpus(app.options, app.environment,
                    app.options.only_family ? app.options.only_family : &kKimiK3, true, &settings.gpus));
    Machine machine;
    TRY(machine_open(settings, app.monitor, &machine));
    TRY(report_machine(app, machine, report));
    std::vector<UploadTiming> uploads;
    TRY(report_resident(app, machine, kKimiExperts, "experts", &uploads, report));
    TRY(report_resident(app, machine, kGlmExperts, "fp8_experts", nullptr, report));
    constexpr int64_t kKimiLayerExperts = 896;
    std::vector<ExpertTiming> layer;
    TRY(bench_expert_layer(machine, kKimiExperts, kKimiLayerExperts, app.options.plan.exact, app.monitor,
                           &layer));
    report_timings(kKimiExperts, kKimiLayerExperts, layer, "all_experts", report);
    if (!uploads.empty())
        report.text += "\nOne Kimi K3 expert that is not in VRAM\nbackend  tokens  upload ms    CPU ms\n";
    for (const UploadTiming& t : uploads) {
        report.json["uploads"].push_back({{"backend", backend_name(t.backend)},
                                          {"tokens", t.tokens},
                                          {"upload_s", t.upload_seconds},
                                          {"cpu_s", t.cpu_seconds}});
        report.text +=
            strf("%-8s %6ld %10.3f %9.3f%s\n", backend_name(t.backend), t.tokens, t.upload_seconds * 1e3,
                 t.cpu_seconds * 1e3, t.upload_seconds < t.cpu_seconds ? "  upload wins" : "");
    }
    for (const Device& device : machine.devices)
        if (device.table->layers && device.table->sample)
            TRY(report_sampler(app, device, report.json, report.text));
    return {};
}

static Json tiers_json(const TierReport& r, const Rates& rates) {
    return {{"vram_hit_rate", r.vram_share},
            {"ram_hit_rate", r.ram_share},
            {"miss_rate", r.drive_share},
            {"misses_read_ahead", r.prefetched_share},
            {"upload_bytes_per_token", r.upload_bytes},
            {"cpu_gb_s", r.cpu_rate / 1e9},
            {"drive_gb_s", r.drive_rate / 1e9},
            {"drive_limit_gb_s", rates.disk / 1e9},
            {"share_of_limit", r.share_of_limit}};
}

// With the rates from before the model was loaded, which may have left no room to measure them.
static Status report_calibrated_machine(const App& app, LoadedModel& loaded, Report& report) {
    report.read_rates[int(loaded.machine.devices.front().backend)] = loaded.rates.vram;
    report.read_rates[int(Backend::cpu)] = loaded.rates.ram;
    return report_machine(app, loaded.machine, report);
}

static Status report_tiered(App& app, LoadedModel& loaded, Report& report) {
    const Options& options = app.options;
    const Rates& rates = loaded.rates;
    const bool replay = options.replay.value_or(loaded.model.is_synthetic);
    TieredTiming t;
    TRY(bench_tiers(loaded.engine, rates, replay, options.prompt_tokens, options.decode_tokens, &t));
    TRY(report_calibrated_machine(app, loaded, report));

    const double prefill_tok_s = double(options.prompt_tokens) / t.prefill_seconds,
                 decode_tok_s = 1 / t.decode_token_seconds;

    const double expected_tok_s = expected_decode_rate(loaded.engine.plan, rates);
    report.json["model"] = {{"synthetic", loaded.model.is_synthetic},
                            {"replayed_routing", replay},
                            {"prefill_tok_s", prefill_tok_s},
                            {"prefill_s", t.prefill_seconds},
                            {"prefill_drive_s", t.drive_seconds},
                            {"prefill_bus_s", t.bus_seconds},
                            {"prefill_gpu_s", t.gpu_seconds},
                            {"warm_prefill_s", t.warm_prefill_seconds},
                            {"warm_prefill_split_s", t.split_seconds},
                            {"streams", loaded.engine.plan.settings.sequences},
                            {"prefill_read_bytes", t.prefill_read_bytes},
                            {"prefill_upload_bytes", t.prefill_upload_bytes},
                            {"decode_tok_s", decode_tok_s},
                            {"expected_decode_tok_s", expected_tok_s},
                            {"tiers", tiers_json(t.decode, rates)}};
    if (replay) report.json["model"]["tiers"]["lru_hit_rate"] = t.lru_share;
    if (rates.disk > 0) report.text += strf("the drive reads at %.2f GB/s\n", rates.disk / 1e9);
    report.text += strf("\n%s with %s weights and %s routing\n", loaded.model.model_type.c_str(),
                        loaded.model.is_synthetic ? "synthetic" : "its own", replay ? "replayed" : "its own");
    report.text +=
        strf("prefill %6ld tokens %9.2f tok/s, cold: %.2f s, with %s read and %s uploaded",
             options.prompt_tokens, prefill_tok_s, t.prefill_seconds,
             human_bytes(t.prefill_read_bytes).c_str(), human_bytes(t.prefill_upload_bytes).c_str());
    for (const auto& [name, seconds] :
         {std::pair("drive", t.drive_seconds), {"bus", t.bus_seconds}, {"GPU", t.gpu_seconds}})
        if (seconds > 0) report.text += strf("; the %s alone %.2f s", name, seconds);
    if (t.split_seconds > 0)
        report.text += strf("\n%31.2f tok/s, warm: %.3f s; its experts alone, shared by CPU and bus, %.3f s",
                            double(options.prompt_tokens) / t.warm_prefill_seconds, t.warm_prefill_seconds,
                            t.split_seconds);
    report.text +=
        strf("\ndecode  %6ld tokens %9.2f tok/s; the plan expects %.2f\n%s\n", options.decode_tokens,
             decode_tok_s, expected_tok_s, tiers_text(loaded.engine, t.decode).c_str());
    return {};
}

static void report_points(const char* work, std::span<const SweepPoint> points, double read_rate,
                          Report& report) {
    for (const SweepPoint& p : points) {
        report.json["sweep"].push_back({{"work", work},
                                        {"rows", p.rows},
                                        {"seconds", p.seconds},
                                        {"memory_s", p.bytes / read_rate},
                                        {"flops", p.flops}});
        report.text += strf("%-8s %5ld %10.3f %10.1f %16.0f%% %9.3g\n", work, p.rows, p.seconds * 1e3,
                            double(p.rows) / p.seconds, 100 * p.bytes / read_rate / p.seconds,
                            p.flops / p.seconds / 1e12);
    }
}

static Status report_sweep(App& app, LoadedModel& loaded, Report& report) {
    std::vector<SweepPoint> prompts, streams;
    TRY(sweep_prompts(loaded.engine, app.options.prompt_tokens, &prompts));
    TRY(sweep_streams(loaded.engine, app.options.decode_tokens, &streams));
    TRY(report_calibrated_machine(app, loaded, report));
    const double read_rate = report.read_rates[int(weights_device(loaded.engine).backend)];
    report.text += "\nwork      rows         ms      tok/s  of the read rate   TFLOP/s\n";
    report_points("prompt", prompts, read_rate, report);
    report_points("streams", streams, read_rate, report);
    return {};
}

static Status report_ngram_tables(const Options& options, Engine& engine, Report& report) {
    NgramTiming t;
    TRY(bench_ngram_tables(engine, options.prompt_tokens, options.decode_tokens, &t));
    const double over_slower = t.prefill_from_drive / std::max(t.prefill_from_ram, t.prompt_reads),
                 decode_share = t.decode_from_ram / t.decode_from_drive,
                 tokens = double(options.decode_tokens);
    report.json["ngram_tables"] = {{"prefill_s", t.prefill_from_drive},
                                   {"prefill_from_ram_s", t.prefill_from_ram},
                                   {"prompt_reads_s", t.prompt_reads},
                                   {"prompt_rows", t.prompt_rows},
                                   {"prefill_over_slower", over_slower},
                                   {"decode_tok_s", tokens / t.decode_from_drive},
                                   {"decode_from_ram_tok_s", tokens / t.decode_from_ram},
                                   {"decode_share", decode_share}};
    report.text += strf(
        "prefill %6ld tokens %9.3f s: %.2f times the slower of reading its %ld rows (%.3f s) and the rest "
        "(%.3f s)\n",
        options.prompt_tokens, t.prefill_from_drive, over_slower, t.prompt_rows, t.prompt_reads,
        t.prefill_from_ram);
    report.text += strf("decode  %6ld tokens %9.2f tok/s: %.1f%% of the %.2f with the rows in RAM",
                        options.decode_tokens, tokens / t.decode_from_drive, 100 * decode_share,
                        tokens / t.decode_from_ram);
    return {};
}

// Round trips are those of the decoding that has just been timed, and each is held against plain MPI messages
// of its own sizes.
static Status report_link(App& app, int rank, Report& report) {
    const Peer& peer = app.cluster.peers[rank];
    if (peer.is_lost) return fail("%s was lost during the benchmark", peer.name.c_str());
    if (peer.trips.empty()) return {};
    std::map<std::pair<int64_t, int64_t>, Timing> timings;
    std::vector<double> trips, plain, ratios;
    for (const RoundTrip& trip : peer.trips) {
        const auto [known, is_new] = timings.try_emplace({trip.out_bytes, trip.back_bytes});
        if (is_new) TRY(time_ping_pong(app, rank, trip.out_bytes, trip.back_bytes, &known->second));
        trips.push_back(trip.seconds);
        plain.push_back(known->second.median_seconds);
        ratios.push_back(trips.back() / plain.back());
    }
    report.json["ranks"].push_back({{"name", peer.name},
                                    {"round_trips", trips.size()},
                                    {"round_trip_s", median(trips)},
                                    {"ping_pong_s", median(plain)},
                                    {"over_ping_pong", median(ratios)}});
    report.text +=
        strf("%s: a layer's round trip takes %.0f us beside its compute, %.2f times MPI's ping-pong\n",
             peer.name.c_str(), 1e6 * median(trips), median(ratios));
    return {};
}

static Status report_ranks(App& app, const LoadedModel& loaded, Report& report) {
    const Plan& plan = loaded.engine.plan;
    if (plan.ranks.empty()) return {};
    Json& model = report.json["model"];
    const double expected = expected_decode_rate(plan, loaded.rates),
                 limit = limit_decode_rate(plan, loaded.rates);
    model["expected_decode_tok_s"] = expected;
    model["share_of_limit"] = model["decode_tok_s"].get<double>() / limit;
    model["shares"] = rank_shares(plan);
    report.text += strf("with %zu ranks the plan expects %.2f tok/s, and their limit is %.2f\n",
                        plan.ranks.size(), expected, limit);
    for (int rank = 1; rank < std::ssize(plan.ranks); rank++) TRY(report_link(app, rank, report));
    return {};
}

static Status report_in_memory(const App& app, LoadedModel& loaded, Report& report) {
    const Options& options = app.options;
    ModelTiming timing;
    TRY(bench_model(loaded.engine, options.prompt_tokens, options.decode_tokens, &timing));
    report.read_rates[int(timing.device->backend)] = timing.read_rate;
    TRY(report_machine(app, loaded.machine, report));

    const double prefill_tok_s = double(options.prompt_tokens) / timing.prefill_seconds,
                 decode_tok_s = 1 / timing.decode_token_seconds;
    const double decode_gb_s = double(timing.token_bytes) * decode_tok_s / 1e9,
                 prefill_tflop_s = timing.token_flops * prefill_tok_s / 1e12;
    report.json["model"] = {
        {"synthetic", loaded.model.is_synthetic}, {"weight_bytes_per_token", timing.token_bytes},
        {"prefill_tok_s", prefill_tok_s},         {"prefill_tflop_s", prefill_tflop_s},
        {"decode_tok_s", decode_tok_s},           {"decode_gb_s", decode_gb_s},
        {"share_of_limit", timing.share_of_limit}};
    report.text +=
        strf("\n%s with %s weights, %s of them read for each token\n", loaded.model.model_type.c_str(),
             loaded.model.is_synthetic ? "synthetic" : "its own", human_bytes(timing.token_bytes).c_str());
    report.text += strf("prefill %6ld tokens %9.2f tok/s, %.3g TFLOP/s\n", options.prompt_tokens,
                        prefill_tok_s, prefill_tflop_s);
    report.text += strf("decode  %6ld tokens %9.2f tok/s, %.1f GB/s, %.0f%% of the %s read rate\n",
                        options.decode_tokens, decode_tok_s, decode_gb_s, 100 * timing.share_of_limit,
                        timing.device->backend == Backend::cpu ? "RAM" : "VRAM");
    return {};
}

static Status report_model(App& app, Report& report) {
    const Options& options = app.options;
    std::string folder;
    ModelConfig config;
    TRY(find_model(app, Fetch::everything, &folder, &config));
    LoadedModel loaded;
    PlanSettings settings = options.plan;
    settings.drafts = 0;
    settings.sequences = options.parallel.value_or(1);
    if (options.ngram_tables) settings.ngram_tokens = std::max(options.prompt_tokens, options.decode_tokens);
    TRY(load_model(app, config, folder, settings, &loaded));
    if (options.ngram_tables) return report_ngram_tables(options, loaded.engine, report);
    if (options.sweep) return report_sweep(app, loaded, report);
    constexpr size_t kRoundTrips = 4096;
    for (Peer& peer : app.cluster.peers) peer.trips.reserve(kRoundTrips);
    TRY(is_tiered(loaded.engine.plan) ? report_tiered(app, loaded, report)
                                      : report_in_memory(app, loaded, report));
    return report_ranks(app, loaded, report);
}

Status bench_command(App& app) {
    if (app.options.generation) return bench_generation(app);
    if (app.options.sweep && app.options.model.empty()) return wrong_usage("--sweep needs a MODEL");
    if (app.options.ngram_tables && app.options.model.empty())
        return wrong_usage("--ngram-tables needs a MODEL");
    Report report;
    TRY(app.options.model.empty() ? report_experts(app, report) : report_model(app, report));
    return print_line(app, app.options.json ? dump_json(report.json) : report.text);
}

}  // namespace spillway
