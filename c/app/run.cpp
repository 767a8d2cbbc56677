#include <nlohmann/json.hpp>

#include "app/answer.h"
#include "app/inputs.h"

namespace spillway {

static Status read_turn(App& app, std::string* turn) {
    *turn = app.options.operand.value_or("");
    if (!app.options.operand) {
        if (isatty(STDIN_FILENO)) console_note(app.console, "type the prompt, then Ctrl-D");
        TRY(read_prose({}, turn));
    }
    return turn->empty() ? wrong_usage("the prompt is empty; give it as PROMPT or on standard input")
                         : Status{};
}

Status run_command(App& app) {
    const Options& options = app.options;
    const bool raw = !options.tokens_file.empty();
    if (raw && options.operand) return wrong_usage("--tokens is the whole prompt; give no PROMPT with it");
    Prompt prompt;
    std::string turn;
    TRY(raw ? read_token_file(options.tokens_file, &prompt.ids) : read_turn(app, &turn));

    const Talk talk = raw ? Talk::raw_tokens : Talk::one_turn;
    Speaker speaker;
    TRY(speaker_read(app, talk, &speaker));
    ChatRequest request = new_request(options);
    request.messages.push_back({"user", {turn}});
    if (!raw) TRY(chat_render(speaker.format, speaker.tokenizer, request, &prompt));
    TRY(speaker_load(app, talk, prompt.ids, &speaker));

    Answer answer;
    TRY(give_answer(app, speaker, prompt, &answer));
    if (!options.json) return {};
    Json report = statistics_json(answer.statistics, speaker.loaded.engine);
    report["reasoning"] = answer.reasoning;
    report["text"] = answer.content;
    report["tokens"] = answer.tokens;
    return print_line(app, dump_json(report));
}

}  // namespace spillway
