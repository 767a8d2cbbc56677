#include <nlohmann/json.hpp>

#include "app/answer.h"

namespace spillway {

Status run_command(App& app) {
    const Options& options = app.options;
    const bool raw = !options.tokens_file.empty();
    if (raw && options.operand) return wrong_usage("--tokens is the whole prompt; give no PROMPT with it");
    std::string turn = options.operand.value_or("");
    if (!raw && !options.operand) {
        if (isatty(STDIN_FILENO)) console_note(app.console, "type the prompt, then Ctrl-D");
        TRY(file_read_to_end(STDIN_FILENO, "standard input", &turn));
    }
    if (!raw && turn.empty())
        return wrong_usage("the prompt is empty; give it as PROMPT or on standard input");

    Speaker speaker;
    TRY(speaker_open(app, raw ? Talk::raw_tokens : Talk::one_turn, &speaker));
    Prompt prompt;
    ChatRequest request = new_request(options);
    request.messages.push_back({"user", {turn}});
    TRY(raw ? read_token_file(options.tokens_file, &prompt.ids)
            : chat_render(speaker.format, speaker.tokenizer, request, &prompt));

    Answer answer;
    TRY(give_answer(app, speaker, prompt, request.thinking && !raw, &answer));
    if (!options.json) return {};
    Json report = statistics_json(answer.statistics, speaker.loaded.engine);
    report["reasoning"] = answer.reasoning;
    report["text"] = answer.content;
    report["tokens"] = answer.tokens;
    return print_line(app, dump_json(report));
}

}  // namespace spillway
