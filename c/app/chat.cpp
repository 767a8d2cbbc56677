#include "app/chat.h"

#include <filesystem>

#include "app/inputs.h"
#include "base/text_file.h"
#include "text/retokenize.h"

namespace spillway {

std::string conversations_folder(const App& app) {
    const char *data = app.environment("XDG_DATA_HOME"), *home = app.environment("HOME");
    return (data && *data ? expand_home(data, home) : strf("%s/.local/share", home ? home : "")) +
           "/spillway/conversations";
}

void save_conversation(Chat& chat) {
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

static Status show_last_turns(Chat& chat) {
    constexpr size_t kShownMessages = 4;
    Console& console = chat.app.console;
    const std::span<const Message> messages = chat.conversation.request.messages;
    for (const Message& message : messages.last(std::min(kShownMessages, messages.size()))) {
        if (message.role == "user") console_note(console, "\n> " + opening_words(message_text(message)));
        if (message.role != "assistant") continue;
        TRY(console_content(console, message_text(message)));
        TRY(console_end_answer(console));
    }
    return {};
}

Status resume_conversation(Chat& chat, const std::string& name) {
    const Options& options = chat.app.options;
    Conversation& conversation = chat.conversation;
    TRY(conversation_load(conversations_folder(chat.app), name, &conversation));
    ChatRequest& request = conversation.request;
    request.thinking = options.think && (request.thinking || !options.effort.empty());
    if (!options.effort.empty()) request.reasoning_effort = options.effort;
    console_note(chat.app.console, strf("resuming %s: %zu messages, %zu tokens", conversation.id.c_str(),
                                        request.messages.size(), conversation.tokens.size()));
    return chat.is_interactive ? show_last_turns(chat) : Status{};
}

Status list_conversations(App& app) {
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
Status take_turn(Chat& chat, size_t kept, const std::string& text) {
    App& app = chat.app;
    Speaker& speaker = chat.speaker;
    Conversation& conversation = chat.conversation;
    ChatRequest request = conversation.request;
    request.messages.resize(kept);
    request.messages.push_back({"user", {chat.attached + text}});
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
        save_conversation(chat);
        console_note(app.console, summarise(answer.statistics));
        chat.attached.clear();
        chat.last_answer = std::move(answer);
    }
    prefixes_save_all(speaker.prefixes);
    return is_over ? status : Status{};
}

// What was typed in earlier runs is taken from their conversations, so deleting one forgets it.
static Status open_editor(Chat& chat) {
    constexpr size_t kRecalledConversations = 20;
    TRY(editor_open(&chat.editor));
    if (!chat.is_interactive) return {};
    editor_complete_with(chat.editor, std::bind_front(complete_chat_command, std::cref(chat)));
    for (const std::string& message : recent_messages(conversations_folder(chat.app), kRecalledConversations))
        editor_remember(chat.editor, message);
    return {};
}

Status chat_command(App& app) {
    if (app.options.list) return list_conversations(app);
    Chat chat = {app, {.request = new_request(app.options)}};
    const bool interactive = chat.is_interactive = isatty(STDIN_FILENO) == 1 && app.console.out.is_terminal;
    const char* terminal = app.environment("TERM");
    app.console.draws_markdown = terminal && terminal != std::string_view("dumb");
    for (const std::string& path : app.options.files) TRY(attach_file(path, &chat.attached));
    if (app.options.resume) TRY(resume_conversation(chat, *app.options.resume));
    if (app.options.model.empty()) app.options.model = chat.conversation.model;

    TRY(speaker_open(app, Talk::conversation, &chat.speaker));
    TRY(open_editor(chat));
    console_note(app.console, describe(chat.speaker) + ". /help lists the commands.");

    // A launcher passes the lines on through a pipe, so they may or may not be typed.
    const bool is_launched = has_peers(app.cluster);
    while (!app.signals.terminate && (interactive || !app.signals.cancel)) {
        if (chat.is_over) return chat.failure;
        if (interactive) console_note(app.console, "");
        if (is_launched && !interactive) console_prompt(app.console, "> ");
        std::string line;
        const Input input = editor_read(chat.editor, "> ", &line);
        if (input == Input::end) return chat.failure;
        if (input == Input::interrupted || line.empty()) continue;
        app.signals.cancel = app.signals.terminate.load();
        const Status status = is_chat_command(line)
                                  ? run_chat_command(chat, line)
                                  : take_turn(chat, chat.conversation.request.messages.size(), line);
        if (!(interactive || is_launched) || app.signals.terminate || app.console.out.is_broken) TRY(status);
        if (!status.ok()) console_error(app.console, status.message);
        if (!status.ok() && !interactive) chat.failure = status;
    }
    return cancelled();
}

}  // namespace spillway
