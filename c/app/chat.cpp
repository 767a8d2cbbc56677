#include "app/answer.h"
#include "terminal/editor.h"
#include "text/respell.h"

namespace spillway {

constexpr const char* kHelp =
    "/clear starts over, /think on|off switches thinking, /exit or Ctrl-D leaves. Ctrl-C stops an answer.\n"
    "End a line with \\ or press Alt-Enter to go on in a new one.";

static std::string describe(const Speaker& speaker) {
    const LoadedModel& loaded = speaker.loaded;
    std::string devices;
    for (const Tier& tier : loaded.engine.chain.tiers)
        devices += strf("%s%s (%s)", devices.empty() ? "" : ", ", backend_name(tier.device->backend),
                        tier.device->description.c_str());
    return strf("%s%s, %s, context %ld, on %s, %d threads. /help lists the commands.",
                loaded.model.is_synthetic ? "synthetic " : "", loaded.model.model_type.c_str(),
                human_bytes(checkpoint_bytes(loaded.model.checkpoint)).c_str(), loaded.engine.pages.context,
                devices.c_str(), pool_threads(loaded.machine.pool));
}

static std::string summary(const Statistics& s) {
    return strf("%ld tokens at %.1f tok/s; prompt: %ld new at %.1f tok/s, %ld cached", s.generated_tokens,
                decode_rate(s), s.prompt_tokens - s.cached_tokens, prefill_rate(s), s.cached_tokens);
}

// An answer that was interrupted stays in the history as far as it got; a turn that failed leaves none.
static Status take_turn(App& app, Speaker& speaker, ChatRequest& history, const std::string& text) {
    ChatRequest request = history;
    request.messages.push_back({"user", {text}});
    Prompt prompt;
    TRY(chat_render(speaker.format, speaker.tokenizer, request, &prompt));

    Answer answer;
    Status status = give_answer(app, speaker, respell(speaker.tokenizer, speaker.last_text, prompt.ids),
                                request.thinking, &answer);
    const bool interrupted = status.outcome == Outcome::cancelled && !app.signals.terminate;
    if (!status.ok() && !interrupted) return status;
    if (interrupted) console_note(app.console, "interrupted");
    if (answer.tokens.empty()) return {};
    console_note(app.console, summary(answer.statistics));
    request.messages.push_back({"assistant", {answer.content}, answer.reasoning});
    history = std::move(request);
    return {};
}

// Anything else that starts with a slash, such as a path, is a message.
static bool obey(App& app, ChatRequest& history, const std::string& line) {
    if (line == "/help") {
        console_note(app.console, kHelp);
    } else if (line == "/clear") {
        history.messages = new_request(app.options).messages;
        console_note(app.console, "a new conversation");
    } else if (line == "/think on" || line == "/think off") {
        history.thinking = line == "/think on";
    } else {
        return false;
    }
    return true;
}

Status chat_command(App& app) {
    Speaker speaker;
    TRY(speaker_open(app, Talk::conversation, &speaker));
    Editor editor;
    TRY(editor_open(&editor));
    console_note(app.console, describe(speaker));

    const bool interactive = isatty(STDIN_FILENO) == 1 && app.console.out.is_terminal;
    ChatRequest history = new_request(app.options);
    for (std::string line; !app.signals.terminate && (interactive || !app.signals.cancel);) {
        if (interactive) console_note(app.console, "");
        const Input input = editor_read(editor, "> ", &line);
        if (input == Input::end || line == "/exit" || line == "/quit") return {};
        if (input == Input::interrupted || line.empty() || obey(app, history, line)) continue;
        app.signals.cancel = app.signals.terminate.load();
        const Status status = take_turn(app, speaker, history, line);
        if (!interactive || app.signals.terminate) TRY(status);
        if (!status.ok()) console_error(app.console, status.message);
    }
    return cancelled();
}

}  // namespace spillway
