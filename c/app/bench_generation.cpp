// bench --generation
#include <nlohmann/json.hpp>

#include "app/answer.h"
#include "bench/calibration.h"
#include "bench/generation.h"
#include "engine/api.h"

namespace spillway {

constexpr const char* kRewriting =
    "Repeat this text exactly, but replace Tuesday with Friday and Marsh Lane with Hill Road.\n\n"
    "The library on Marsh Lane will be closed on Tuesday while the roof is repaired. Books that are due on "
    "that day "
    "may be returned until the end of the following week without a fine. The reading group, which usually "
    "meets in "
    "the upstairs room, will meet in the school hall instead. Members who have reserved a book will get a "
    "message as "
    "soon as it can be collected. The box for returns stays open day and night, and is emptied every "
    "morning. We "
    "expect the work to be noisy, and we are sorry for any trouble that it causes to our neighbours on Marsh "
    "Lane.";

Status report_sampler(const App& app, const Device& device, Json& json, std::string& text) {
    std::vector<SamplerTiming> timings;
    TRY(bench_sampler(device, app.monitor, &timings));
    const char* backend = backend_name(device.backend);
    text += strf("\nTop-p 0.95 of %ld logits on %s (%s), medians\n", kSampledVocab, backend,
                 device.description.c_str());
    text += "logits                     rows        us\n";
    for (const SamplerTiming& t : timings) {
        json["sampler"].push_back(
            {{"backend", backend}, {"logits", t.logits}, {"rows", t.rows}, {"median_s", t.seconds}});
        text += strf("%-26s %4ld %9.1f\n", t.logits, t.rows, t.seconds * 1e6);
    }
    return {};
}

static Status report_samplers(App& app, Json& json, std::string& text) {
    MachineSettings settings = app.options.machine;
    TRY(choose_gpus(app.options, app.environment, &kKimiK3, true, &settings.gpus));
    Machine machine;
    TRY(machine_open(settings, app.monitor, &machine));
    text = strf("The CPU has a thread for each row, up to %d\n", pool_threads(machine.pool));
    for (const Device& device : machine.devices)
        if (device.table->sample) TRY(report_sampler(app, device, json, text));
    return {};
}

// At replayed rates, `auto` is timed beside each fixed number of the head's drafts.
static Status report_drafts(Engine& engine, const char* work, Request& request, Json& json,
                            std::string& text) {
    const PlanSettings& settings = engine.plan.settings;
    std::vector<DraftTiming> timings = {{settings.drafts}};
    if (settings.drafts == kAutoDrafts && !request.replayed_acceptance.empty())
        for (int64_t n = 1; n <= std::min(engine.model->network.head.max_drafts, most_drafts(settings)); n++)
            timings.push_back({n});
    TRY(bench_drafts(engine, request, timings));
    for (const DraftTiming& t : timings) {
        const std::string drafts = t.drafts == kAutoDrafts ? "auto" : std::to_string(t.drafts);
        json["drafts"].push_back({{"work", work},
                                  {"draft", drafts},
                                  {"off_tok_s", t.off_tok_s},
                                  {"tok_s", t.draft_tok_s},
                                  {"speedup", t.speedup},
                                  {"drafted", t.drafted},
                                  {"accepted", t.accepted},
                                  {"drafting_share", t.drafting_share}});
        text += strf("%-16s %8.2f tok/s without drafts, %8.2f with %s: ", work, t.off_tok_s, t.draft_tok_s,
                     drafts.c_str());
        text += strf("%.2fx, %ld of %ld accepted, %.1f%% drafting\n", t.speedup, t.accepted, t.drafted,
                     100 * t.drafting_share);
    }
    return {};
}

static Status report_batch(App& app, Engine& engine, Json& json, std::string& text) {
    const int64_t streams = engine.plan.settings.sequences;
    double tok_s;
    TRY(bench_batch(engine, streams, app.options.decode_tokens, &tok_s));
    const Device& device = *std::ranges::max(engine_devices(engine), {}, &DeviceUse::layers).device;
    double limit = 0;
    TRY(device.table->read_rate(device.self(), probe_ram_bytes(engine.plan.settings), &limit));
    const double rate = step_bytes(engine.plan.profile, streams) * tok_s / double(streams);
    json["batch"] = {
        {"streams", streams}, {"tok_s", tok_s}, {"gb_s", rate / 1e9}, {"share_of_read_rate", rate / limit}};
    text += strf(
        "%ld streams        %8.2f tok/s, %.1f GB/s if experts are chosen evenly, %.0f%% of the %s read "
        "rate\n",
        streams, tok_s, rate / 1e9, 100 * rate / limit, backend_name(device.backend));
    return {};
}

static Status report_model(App& app, Json& json, std::string& text) {
    constexpr int64_t kStreams = 8, kContext = 1024;
    Options& options = app.options;
    options.plan.sequences = options.parallel.value_or(kStreams);
    if (!options.plan.context) options.plan.context = kContext;
    Speaker speaker;
    TRY(speaker_open(app, Talk::one_turn, &speaker));
    Engine& engine = speaker.loaded.engine;
    speaker.scheduler = {};  // each measurement opens its own
    json["synthetic"] = speaker.loaded.model.is_synthetic;
    if (!speaker.loaded.model.is_synthetic) {
        ChatRequest chat = {.thinking = speaker.format.must_think};
        chat.messages.push_back({"user", {kRewriting}});
        Prompt prompt;
        TRY(chat_render(speaker.format, speaker.tokenizer, chat, &prompt));
        Request rewriting = {.prompt = prompt.ids,
                             .max_tokens = 2 * std::ssize(prompt.ids),
                             .stop_ids = speaker.format.stop_ids};
        TRY(report_drafts(engine, "rewriting a text", rewriting, json, text));
    }
    // From so few ids lookups find matches, and at this temperature hardly any is right.
    Request noise = {.prompt = random_prompt(1, 128, 256),
                     .sampling = {.temperature = 100},
                     .max_tokens = 1 + options.decode_tokens,
                     .vocab = 256};
    TRY(report_drafts(engine, "random tokens", noise, json, text));
    if (speaker.loaded.model.is_synthetic && engine.model->network.head.max_drafts > 0) {
        Request replayed = {.prompt = random_prompt(2, 16, engine.model->network.vocab),
                            .sampling = {.temperature = 1},
                            .max_tokens = 1 + options.decode_tokens,
                            .replayed_acceptance = kPublishedAcceptance};
        TRY(report_drafts(engine, "published rates", replayed, json, text));
    }
    return report_batch(app, engine, json, text);
}

Status bench_generation(App& app) {
    Json json;
    std::string text;
    TRY(app.options.model.empty() ? report_samplers(app, json, text) : report_model(app, json, text));
    return print_line(app, app.options.json ? dump_json(json) : text);
}

}  // namespace spillway
