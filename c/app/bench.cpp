#include "bench/bench.h"

#include <nlohmann/json.hpp>

#include "app/app.h"

namespace spillway {

struct Report {
    Json json;
    std::string text;
    double ram_rate = 0;
};

static Status report_machine(App& app, Machine& machine, Report& report) {
    TRY(measure_ram_rate(machine, app.monitor, &report.ram_rate));
    const std::string& kernels = machine.devices.back().description;
    const int threads = pool_threads(machine.pool);
    report.json = {
        {"cpu", cpu_name()}, {"kernels", kernels}, {"threads", threads}, {"ram_gb_s", report.ram_rate / 1e9}};
    report.text = strf("%s, %d threads, %s kernels: reads RAM at %.1f GB/s\n", cpu_name().c_str(), threads,
                       kernels.c_str(), report.ram_rate / 1e9);
    for (const Device& gpu : std::span(machine.devices).first(machine.devices.size() - 1)) {
        report.json[backend_name(gpu.backend)] = gpu.description;
        report.text += strf("%s: %s\n", backend_name(gpu.backend), gpu.description.c_str());
    }
    return {};
}

static Status report_experts(App& app, Report& report) {
    MachineSettings settings = app.options.machine;
    TRY(choose_gpus(app.options, app.environment, &kKimiK3, true, &settings.gpus));
    Machine machine;
    TRY(machine_open(settings, app.monitor, &machine));
    TRY(report_machine(app, machine, report));
    std::vector<ExpertTiming> resident;
    std::vector<UploadTiming> uploads;
    TRY(bench_experts(machine, app.options.engine.exact, app.monitor, &resident, &uploads));

    report.text +=
        "\nKimi K3 experts with synthetic weights, 16 of 64 a token (medians)\nbackend  tokens         ms    "
        "  GB/s   GFLOP/s\n";
    for (const ExpertTiming& t : resident) {
        const double seconds = t.timing.median_seconds, gb_s = t.bytes / seconds / 1e9,
                     gflop_s = t.flops / seconds / 1e9;
        report.json["experts"].push_back({{"backend", backend_name(t.backend)},
                                          {"tokens", t.tokens},
                                          {"median_s", seconds},
                                          {"best_s", t.timing.best_seconds},
                                          {"gb_s", gb_s},
                                          {"gflop_s", gflop_s}});
        report.text += strf("%-8s %6ld %10.3f %9.1f %9.0f\n", backend_name(t.backend), t.tokens,
                            seconds * 1e3, gb_s, gflop_s);
    }
    if (!uploads.empty())
        report.text += "\nOne expert that is not in VRAM\nbackend  tokens  upload ms    CPU ms\n";
    for (const UploadTiming& t : uploads) {
        report.json["uploads"].push_back({{"backend", backend_name(t.backend)},
                                          {"tokens", t.tokens},
                                          {"upload_s", t.upload_seconds},
                                          {"cpu_s", t.cpu_seconds}});
        report.text +=
            strf("%-8s %6ld %10.3f %9.3f%s\n", backend_name(t.backend), t.tokens, t.upload_seconds * 1e3,
                 t.cpu_seconds * 1e3, t.upload_seconds < t.cpu_seconds ? "  upload wins" : "");
    }
    return {};
}

static Status report_model(App& app, Report& report) {
    const Options& options = app.options;
    std::string folder;
    ModelConfig config;
    TRY(find_model(app, Fetch::everything, &folder, &config));
    LoadedModel loaded;
    TRY(load_model(app, folder, options.engine, &loaded));
    ModelTiming timing;
    TRY(bench_model(loaded.engine, options.prompt_tokens, options.decode_tokens, &timing));
    TRY(report_machine(app, loaded.machine, report));

    const int64_t token_bytes = loaded.engine.weight_bytes_per_token;
    const double prefill_tok_s = double(options.prompt_tokens) / timing.prefill_seconds,
                 decode_tok_s = 1 / timing.decode_token_seconds;
    const double decode_rate = double(token_bytes) * decode_tok_s;
    report.json["model"] = {
        {"synthetic", loaded.model.is_synthetic}, {"weight_bytes_per_token", token_bytes},
        {"prefill_tok_s", prefill_tok_s},         {"decode_tok_s", decode_tok_s},
        {"decode_gb_s", decode_rate / 1e9},       {"share_of_ram_rate", decode_rate / report.ram_rate}};
    report.text +=
        strf("\n%s with %s weights, %s of them read for each token\n", config.model_type.c_str(),
             loaded.model.is_synthetic ? "synthetic" : "its own", human_bytes(token_bytes).c_str());
    report.text += strf("prefill %6ld tokens %9.2f tok/s\n", options.prompt_tokens, prefill_tok_s);
    report.text +=
        strf("decode  %6ld tokens %9.2f tok/s, %.1f GB/s, %.0f%% of the RAM read rate\n",
             options.decode_tokens, decode_tok_s, decode_rate / 1e9, 100 * decode_rate / report.ram_rate);
    return {};
}

Status bench_command(App& app) {
    Report report;
    TRY(app.options.model.empty() ? report_experts(app, report) : report_model(app, report));
    return print_line(app, app.options.json ? dump_json(report.json) : report.text);
}

}  // namespace spillway
