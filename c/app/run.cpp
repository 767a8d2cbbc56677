#include <fcntl.h>
#include <sys/ioctl.h>
#include <nlohmann/json.hpp>

#include "app/answer.h"
#include "app/inputs.h"

namespace spillway {

// A script may leave a pipe open that it never writes to. So beside a PROMPT, standard input must begin
// within this time, or while the model loads.
constexpr double kInputSeconds = 3;

namespace {

struct Turn {
    std::string files, piped;
    bool awaits_input = false;
};

}  // namespace

static Status read_arrived_input(double seconds, Turn& turn) {
    if (!turn.awaits_input || !input_arrives(seconds)) return {};
    turn.awaits_input = false;
    return read_prose({}, &turn.piped);
}

static Status read_turn(App& app, Turn* turn) {
    const Options& options = app.options;
    for (const std::string& path : options.files) TRY(attach_file(path, &turn->files));
    if (std::ranges::count(options.files, "-") > 0) return {};
    if (options.operand) {
        turn->awaits_input = !isatty(STDIN_FILENO) && (fcntl(STDIN_FILENO, F_GETFL) & O_WRONLY) == 0;
        TRY(read_arrived_input(0, *turn));
    } else {
        if (isatty(STDIN_FILENO)) console_note(app.console, "type the prompt, then Ctrl-D");
        TRY(read_prose({}, &turn->piped));
    }
    if (turn->awaits_input || !(turn->files + turn->piped + options.operand.value_or("")).empty()) return {};
    return wrong_usage("the prompt is empty; give it as PROMPT or on standard input");
}

static Status render_turn(const Options& options, const Speaker& speaker, const Turn& turn, Prompt* prompt) {
    const std::string question = options.operand.value_or("");
    ChatRequest request = new_request(options);
    request.messages.push_back(
        {"user",
         {turn.files + turn.piped + (turn.piped.empty() || question.empty() ? "" : "\n\n") + question}});
    *prompt = {};
    return chat_render(speaker.format, speaker.tokenizer, request, prompt);
}

static Status add_late_input(App& app, const Speaker& speaker, double seconds, Turn& turn, Prompt* prompt) {
    if (!turn.awaits_input) return {};
    TRY(read_arrived_input(seconds, turn));
    if (!turn.awaits_input) return render_turn(app.options, speaker, turn, prompt);
    console_note(app.console,
                 "nothing has come on standard input, so it is not used; `--file -` waits for it");
    return {};
}

static Status refuse_missed_input(const Turn& turn) {
    int bytes = 0;
    if (!turn.awaits_input || ioctl(STDIN_FILENO, FIONREAD, &bytes) != 0 || bytes == 0) return {};
    return fail(
        "standard input came after the answer had begun, and the model has not seen it; give `--file -`");
}

Status run_command(App& app) {
    const Options& options = app.options;
    const double start_seconds = now_seconds();
    const bool raw = !options.tokens_file.empty();
    if (raw && (options.operand || !options.files.empty()))
        return wrong_usage("--tokens is the whole prompt; give no PROMPT or --file with it");
    Prompt prompt;
    Turn turn;
    TRY(raw ? read_token_file(options.tokens_file, &prompt.ids) : read_turn(app, &turn));

    const Talk talk = raw ? Talk::raw_tokens : Talk::one_turn;
    Speaker speaker;
    TRY(speaker_read(app, talk, &speaker));
    if (!raw) TRY(render_turn(options, speaker, turn, &prompt));
    TRY(speaker_load(app, talk, prompt.ids, &speaker));
    TRY(add_late_input(app, speaker, start_seconds + kInputSeconds - now_seconds(), turn, &prompt));

    Answer answer;
    TRY(give_answer(app, speaker, prompt, &answer));
    TRY(refuse_missed_input(turn));
    if (!options.json) return {};
    Json report = statistics_json(answer.statistics, speaker.loaded.engine);
    report["reasoning"] = answer.reasoning;
    report["text"] = answer.content;
    report["tokens"] = answer.tokens;
    return print_line(app, dump_json(report));
}

}  // namespace spillway
