#include <filesystem>

#include "app/answer.h"
#include "server/server.h"

namespace spillway {

// A folder or a file goes by its own name, so that no reply shows a path.
static std::string served_name(const std::string& model) {
    if (!path_exists(model)) return model;
    const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
    return (path.has_filename() ? path : path.parent_path()).filename();
}

static std::string answer_tokens_path(const App& app, const Speaker& speaker) {
    const size_t model =
        std::hash<std::string>()(std::filesystem::absolute(speaker.folder).lexically_normal() / "");
    return strf("%s/answers/%016zx", cache_folder(app.environment).c_str(), model);
}

Status serve_command(App& app) {
    const Options& options = app.options;
    const bool loopback = is_loopback(options.host);
    if (!loopback && options.api_key.empty())
        return wrong_usage("--host %s lets other machines connect; give --api-key too", options.host.c_str());

    Live live;  // the engine reports to it for as long as it lasts
    Speaker speaker;
    Console log_console = {.colour = app.console.colour};  // the engine's thread has the program's own
    Server server = {speaker.tokenizer,          speaker.format,  speaker.loaded.engine,
                     served_name(options.model), options.api_key, loopback};
    HttpServer http;  // bound first, so that a port in use is not found after minutes of loading
    TRY(http_bind(options.host, options.port, &http));
    const Monitor monitor = std::exchange(app.monitor, live_monitor(live, app.monitor));
    Status opened = speaker_open(app, Talk::serving, &speaker);
    app.monitor = monitor;  // the engine has its own copy
    TRY(opened);

    server.defaults = {.chat = {.thinking = options.think, .reasoning_effort = options.effort},
                       .must_think = speaker.format.must_think,
                       .sampling = speaker.sampling,
                       .max_tokens = options.max_tokens,
                       .default_max_tokens = speaker.max_new_tokens};
    server.origins = options.origins;
    server.log = console_monitor(log_console);
    if (options.save) server.answer_tokens.path = answer_tokens_path(app, speaker);
    answer_tokens_load(server.answer_tokens);
    server.default_system = options.system;
    server.keeps_seed = options.seed.has_value();
    server.started = time(nullptr);
    server.worker.slots = speaker.loaded.engine.plan.settings.sequences;
    live.engine = &speaker.loaded.engine;
    live.rates = speaker.loaded.rates;
    server.live = &live;
    TRY(http_start(http, server_limits(options), server_handlers(server)));

    const std::string host =
        options.host.find(':') == std::string::npos ? options.host : '[' + options.host + ']';
    console_note(app.console, describe(speaker));
    console_note(app.console,
                 strf("serving %s at http://%s:%d", server.model.c_str(), host.c_str(), http.port));
    worker_run(server.worker, speaker.scheduler, speaker.prefixes, live, app.monitor);
    return {};
}

}  // namespace spillway
