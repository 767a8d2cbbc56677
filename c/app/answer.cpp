#include "app/answer.h"

#include <nlohmann/json.hpp>

#include <random>

#include "app/generation_config.h"
#include "bench/tiers.h"
#include "models/manifest.h"
#include "text/reply.h"

namespace spillway {

// Greedy, unless the model's manifest, then its generation_config.json, then the options say otherwise.
static Status choose_sampling(const Options& options, Speaker* speaker) {
    Status status;
    Sampling& sampling = speaker->sampling;
    Json json;
    if (match_manifest(*speaker->config.json, &json))
        read_sampling(fields_of(json["sampling"], "manifest", &status), sampling);
    TRY(read_generation_config(speaker->folder, &sampling, &speaker->max_new_tokens));
    if (sampling.temperature == 0 && (options.top_k || options.top_p || options.min_p))
        sampling.temperature = 1;
    sampling.temperature = options.temperature.value_or(sampling.temperature);
    sampling.top_k = options.top_k.value_or(sampling.top_k);
    sampling.top_p = options.top_p.value_or(sampling.top_p);
    sampling.min_p = options.min_p.value_or(sampling.min_p);
    sampling.seed = options.seed ? uint64_t(*options.seed) : std::random_device()();
    return status;
}

// A model without a chat format can still continue raw tokens, up to its config's end token.
static Status plain_format(const ModelConfig& config, ChatFormat* format) {
    Status status;
    *format = {};
    for (const int64_t id :
         integers(fields_of(*config.json, config.source, &status), "eos_token_id", 0, kMaxVocab))
        format->stop_ids.push_back(int32_t(id));
    return status;
}

// Hashing the weights would take minutes, and a file cannot change without its stamp doing so.
static PrefixSettings prefix_settings(const App& app, const ModelConfig& config, const LoadedModel& loaded) {
    if (!app.options.save) return {};
    std::string identity = dump_json(*config.json) + stamp_text(file_stamp("/proc/self/exe"));
    for (const Shard& shard : loaded.model.checkpoint.shards)
        if (!shard.rebuild) identity += stamp_text(shard.stamp);  // the others follow from these
    for (const Device& device : loaded.machine.devices) identity += '\n' + device.description;
    const PlanSettings& plan = app.options.plan;
    for (const std::optional<Format>& format : {plan.formats.dense, plan.formats.experts})
        identity += format ? strf("\n%d", int(*format)) : "\nnative";
    identity += plan.exact ? "\nexact" : "";
    return {cache_folder(app.environment) + "/prefixes", app.options.prefix_disk_bytes, identity};
}

HttpLimits server_limits(const Options& options) {
    return http_limits(options.plan.ram_bytes ? options.plan.ram_bytes : INT64_MAX);
}

PlanSettings plan_settings(const Options& options, Talk talk) {
    PlanSettings settings = options.plan;
    // A turn leaves up to three forks, and a system prompt one more.
    if (talk == Talk::conversation) settings.snapshots = kReservedSnapshots + 3;
    if (talk == Talk::serving) {
        settings.sequences = options.parallel.value_or(kDefaultParallel);
        settings.snapshots = kReservedSnapshots + 4 + 2 * settings.sequences;
        settings.scored_rows = 32;
        settings.front_end_bytes += http_bytes(server_limits(options));
        settings.front_end_token_bytes = queue_token_bytes(settings.sequences);
    }
    return settings;
}

Status speaker_read(App& app, Talk talk, Speaker* speaker) {
    std::string& folder = speaker->folder;
    ModelConfig& config = speaker->config;
    TRY(find_model(app, Fetch::everything, &folder, &config));
    if (talk != Talk::raw_tokens || has_tokenizer(folder)) TRY(tokenizer_load(folder, &speaker->tokenizer));
    Status status = chat_format_load(folder, config.model_type, speaker->tokenizer, &speaker->format);
    TRY(!status.ok() && talk == Talk::raw_tokens ? plain_format(config, &speaker->format) : status);
    return choose_sampling(app.options, speaker);
}

Status speaker_load(App& app, Talk talk, std::span<const int32_t> prompt, Speaker* speaker) {
    const ModelConfig& config = speaker->config;
    const PlanSettings settings = plan_settings(app.options, talk);
    TRY(load_model(app, config, speaker->folder, settings, &speaker->loaded, prompt));
    Engine& engine = speaker->loaded.engine;
    if (settings.snapshots == 0) return scheduler_open(engine, {}, &speaker->scheduler);
    TRY(prefixes_open(engine, prefix_settings(app, config, speaker->loaded), &speaker->prefixes));
    return scheduler_open(engine, prefixes_store(speaker->prefixes), &speaker->scheduler);
}

Status speaker_open(App& app, Talk talk, Speaker* speaker) {
    TRY(speaker_read(app, talk, speaker));
    return speaker_load(app, talk, {}, speaker);
}

std::string describe(const Speaker& speaker) {
    const LoadedModel& loaded = speaker.loaded;
    std::vector<const Device*> devices;
    for (const DeviceUse& use : engine_devices(loaded.engine)) devices.push_back(use.device);
    const size_t ranks = loaded.engine.plan.ranks.size();
    const std::string others = ranks ? strf(", and %zu more rank%s", ranks - 1, ranks > 2 ? "s" : "") : "";
    return strf("%s%s, %s, context %ld, on %s%s", loaded.model.is_synthetic ? "synthetic " : "",
                loaded.model.model_type.c_str(),
                human_bytes(checkpoint_bytes(loaded.model.checkpoint)).c_str(), engine_context(loaded.engine),
                describe_devices(devices, loaded.machine.pool).c_str(), others.c_str());
}

ChatRequest new_request(const Options& options) {
    ChatRequest request = {.thinking = options.think, .reasoning_effort = options.effort};
    if (options.system) request.messages.push_back({"system", {*options.system}});
    return request;
}

struct Listener {
    App& app;
    Answer& answer;
    ReplyParser parser;
    Engine& engine;
    TierCounts after_prompt = {};
};

// No tools are offered, so a part is reasoning or content.
static Status hear(Listener& listener, const ReplyParts& parts) {
    for (const ReplyPart& part : parts) {
        const bool is_reasoning = part.kind == PartKind::reasoning;
        (is_reasoning ? listener.answer.reasoning : listener.answer.content) += part.text;
        if (listener.app.options.json) continue;
        if (is_reasoning)
            console_reasoning(listener.app.console, part.text);
        else
            TRY(console_content(listener.app.console, part.text));
    }
    return {};
}

Status give_answer(App& app, Speaker& speaker, const Prompt& prompt, Answer* answer) {
    Listener listener = {app, *answer, reply_begin(speaker.format, speaker.tokenizer, prompt),
                         speaker.loaded.engine};
    Request request = {
        .prompt = prompt.ids,
        .sampling = speaker.sampling,
        .max_tokens = app.options.max_tokens < INT64_MAX ? app.options.max_tokens : speaker.max_new_tokens,
        .vocab = speaker.tokenizer.tables ? token_count(speaker.tokenizer) : INT64_MAX,
        .stop_ids = app.options.ignore_eos ? std::vector<int32_t>() : speaker.format.stop_ids,
        .snapshots = choose_snapshots(speaker.loaded.engine, std::ssize(prompt.ids),
                                      {prompt.system_end, prompt.turns_end}),
        .context = &listener,
        .on_token =
            [](void* context, const Token& token, bool*) {
                Listener& l = *static_cast<Listener*>(context);
                if (l.answer.tokens.empty()) l.after_prompt = tier_counts(l.engine);
                l.answer.tokens.push_back(token.id);
                if (l.parser.tokenizer->tables) return hear(l, reply_feed(l.parser, token.id));
                return hear(l,
                            {{PartKind::content, strf(l.answer.content.empty() ? "%d" : " %d", token.id)}});
            },
    };
    Status status = generate(speaker.scheduler, request);
    answer->statistics = request.statistics;
    console_clear(app.console);
    TRY(hear(listener, reply_finish(listener.parser)));
    TRY(console_end_answer(app.console));
    if (Engine& engine = listener.engine; answer->tokens.size() > 1)
        answer->tiers =
            tiers_text(engine, report_tiers(engine.plan, listener.after_prompt, tier_counts(engine),
                                            answer->statistics.decode_seconds, speaker.loaded.rates));
    if (app.options.stats && !answer->tiers.empty()) console_note(app.console, answer->tiers);
    if (status.ok() && answer->statistics.finish == Finish::context)
        console_note(app.console, strf("the answer was cut: the context of %ld tokens is full",
                                       engine_context(speaker.loaded.engine)));
    return status;
}

}  // namespace spillway
