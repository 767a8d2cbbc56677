#include <filesystem>

#include "app/answer.h"
#include "app/conversations.h"
#include "base/text_file.h"
#include "terminal/editor.h"
#include "text/retokenize.h"

namespace spillway {

constexpr const char* kHelp =
    "/clear starts over, /think on|off switches thinking, /exit or Ctrl-D leaves. Ctrl-C stops an answer.\n"
    "/list shows the saved conversations, and /resume ID goes on with one.\n"
    "End a line with \\ or press Alt-Enter to go on in a new one.";

static std::string conversations_folder(const App& app) {
    const char *data = app.environment("XDG_DATA_HOME"), *home = app.environment("HOME");
    return (data && *data ? expand_home(data, home) : strf("%s/.local/share", home ? home : "")) +
           "/spillway/conversations";
}

namespace {

struct Chat {
    App& app;
    Conversation conversation;
    Speaker speaker = {};
    Status failure = {};  // the last that did not end the chat, which the exit status reports
};

}  // namespace

static void save(Chat& chat) {
    App& app = chat.app;
    Conversation& conversation = chat.conversation;
    if (!app.options.save) return;
    const std::string& model = app.options.model;
    conversation.model = path_exists(model) ? std::filesystem::absolute(model).string() : model;
    const std::string id = conversation.id;
    const Status status = conversation_save(conversations_folder(app), conversation);
    if (!status.ok()) {
        chat.failure = fail("the conversation was not saved: %s", status.message.c_str());
        console_note(app.console, chat.failure.message);
    }
    if (conversation.id != id) console_note(app.console, "saved as " + conversation.id);
}

static Status resume(App& app, const std::string& name, Conversation* conversation) {
    TRY(conversation_load(conversations_folder(app), name, conversation));
    conversation->request.thinking &= app.options.think;
    console_note(app.console, strf("resuming %s: %zu messages, %zu tokens", conversation->id.c_str(),
                                   conversation->request.messages.size(), conversation->tokens.size()));
    return {};
}

static Status list_conversations(App& app) {
    const std::string lines = conversation_list(conversations_folder(app));
    if (!lines.empty()) return print_line(app, lines);
    console_note(app.console, "no conversation has been saved");
    return {};
}

// Spells the earlier answers as the model did, so that their state is reused.
static Status render_turn(const Speaker& speaker, const Conversation& conversation,
                          const ChatRequest& request, Prompt* prompt) {
    TRY(chat_render(speaker.format, speaker.tokenizer, request, prompt));
    const int64_t canonical_tokens = std::ssize(prompt->ids);
    prompt->ids = retokenize(speaker.tokenizer, conversation.tokens, prompt->ids);
    if (prompt->turns_end > 0) prompt->turns_end += std::ssize(prompt->ids) - canonical_tokens;
    return {};
}

// An answer that was interrupted, or could no longer be shown, stays in the history as far as it got. A turn
// that failed leaves none.
static Status take_turn(Chat& chat, const std::string& text) {
    App& app = chat.app;
    Speaker& speaker = chat.speaker;
    Conversation& conversation = chat.conversation;
    ChatRequest request = conversation.request;
    request.messages.push_back({"user", {text}});
    Prompt prompt;
    TRY(render_turn(speaker, conversation, request, &prompt));

    Answer answer;
    Status status = give_answer(app, speaker, prompt, &answer);
    const bool is_over = app.signals.terminate || app.console.out.is_broken;
    if (status.outcome == Outcome::failed && !is_over) return status;
    if (status.outcome == Outcome::cancelled) console_note(app.console, "interrupted");
    if (!answer.tokens.empty() || is_over) {
        request.messages.push_back({"assistant", {answer.content}, answer.reasoning});
        conversation.request = std::move(request);
        conversation.tokens = std::move(prompt.ids);
        conversation.tokens.insert(conversation.tokens.end(), answer.tokens.begin(), answer.tokens.end());
        save(chat);
        console_note(app.console, summarise(answer.statistics));
    }
    prefixes_save_all(speaker.prefixes);
    return is_over ? status : Status{};
}

// Anything else that starts with a slash, such as a path, is a message.
static Status take_line(Chat& chat, const std::string& line) {
    App& app = chat.app;
    Conversation& conversation = chat.conversation;
    if (line == "/list") return list_conversations(app);
    if (line == "/resume") return resume(app, "last", &conversation);
    if (line.starts_with("/resume ")) return resume(app, line.substr(line.rfind(' ') + 1), &conversation);
    if (line == "/help") {
        console_note(app.console, kHelp);
    } else if (line == "/clear") {
        conversation = {.request = {new_request(app.options).messages, conversation.request.thinking}};
        console_note(app.console, "a new conversation");
    } else if (line == "/think on" || line == "/think off") {
        conversation.request.thinking = line == "/think on";
    } else {
        return take_turn(chat, line);
    }
    return {};
}

Status chat_command(App& app) {
    if (app.options.list) return list_conversations(app);
    Chat chat = {app, {.request = new_request(app.options)}};
    if (app.options.resume) TRY(resume(app, *app.options.resume, &chat.conversation));
    if (app.options.model.empty()) app.options.model = chat.conversation.model;

    Speaker& speaker = chat.speaker;
    TRY(speaker_open(app, Talk::conversation, &speaker));
    Editor editor;
    TRY(editor_open(&editor));
    console_note(app.console, describe(speaker) + ". /help lists the commands.");

    const bool interactive = isatty(STDIN_FILENO) == 1 && app.console.out.is_terminal;
    // A launcher passes the lines on through a pipe, so they may or may not be typed.
    const bool is_launched = has_peers(app.cluster);
    for (std::string line; !app.signals.terminate && (interactive || !app.signals.cancel);) {
        if (interactive) console_note(app.console, "");
        if (is_launched && !interactive) console_prompt(app.console, "> ");
        const Input input = editor_read(editor, "> ", &line);
        if (input == Input::end || line == "/exit" || line == "/quit") return chat.failure;
        if (input == Input::interrupted || line.empty()) continue;
        app.signals.cancel = app.signals.terminate.load();
        const Status status = take_line(chat, line);
        if (!(interactive || is_launched) || app.signals.terminate || app.console.out.is_broken) TRY(status);
        if (!status.ok()) console_error(app.console, status.message);
        if (!status.ok() && !interactive) chat.failure = status;
    }
    return cancelled();
}

}  // namespace spillway
