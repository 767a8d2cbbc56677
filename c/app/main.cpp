#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <new>

#include "app/ranks.h"

namespace spillway {

static Signals signals;  // a handler can reach nothing else

static void on_signal(int number) {
    if (number != SIGINT) signals.terminate = true;
    signals.cancel = true;
}

static void on_out_of_memory() {
    constexpr std::string_view kMessage = "\nerror: out of memory\n";
    std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    _exit(1);
}

static void handle(int number, void (*handler)(int)) {
    struct sigaction action = {};  // without SA_RESTART, so that a waiting read returns
    action.sa_handler = handler;
    sigaction(number, &action, nullptr);
}

static bool is_ignored(int number) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    return action.sa_handler == SIG_IGN;
}

static Status dispatch(App& app) {
    switch (app.options.command) {
        case Command::none: return print_line(app, app.options.message);
        case Command::chat: return chat_command(app);
        case Command::run: return run_command(app);
        case Command::serve: return serve_command(app);
        case Command::pull: return pull_command(app);
        case Command::list: return list_command(app);
        case Command::rm: return rm_command(app);
        case Command::doctor: return doctor_command(app);
        case Command::plan: return plan_command(app);
        case Command::logits: return logits_command(app);
        case Command::perplexity: return perplexity_command(app);
        case Command::tokenize: return tokenize_command(app);
        case Command::synth: return synth_command(app);
        case Command::bench: return bench_command(app);
    }
    return {};
}

}  // namespace spillway

// NOLINTNEXTLINE(bugprone-exception-escape): Json throws only if we misuse it
int main(int argc, char** argv) {
    using namespace spillway;
    handle(SIGINT, on_signal);
    handle(SIGTERM, on_signal);
    if (!is_ignored(SIGHUP)) handle(SIGHUP, on_signal);  // nohup asks us to go on
    handle(SIGPIPE, SIG_IGN);
    handle(SIGXFSZ, SIG_IGN);
    std::set_new_handler(on_out_of_memory);

    App app = {.environment = [](const char* name) -> const char* { return getenv(name); },
               .signals = signals};
    app.console.colour = !app.environment("NO_COLOR");
    app.console.cancel = &signals.cancel;
    app.monitor = console_monitor(app.console);
    Status status = parse_options({argv, size_t(argc)}, app.environment, &app.options);
    if (status.ok()) status = join_cluster(app);
    if (status.ok()) status = app.cluster.link.rank == 0 ? dispatch(app) : serve_rank_0(app);
    if (!status.ok()) console_error(app.console, status.message);
    const int exit_status = status.ok() ? 0 : status.outcome == Outcome::wrong_usage ? 2 : 1;
    leave_cluster(app, exit_status);
    return exit_status;
}
