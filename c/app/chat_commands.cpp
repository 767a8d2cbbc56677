#include <algorithm>
#include <cstring>

#include "app/chat.h"
#include "app/inputs.h"
#include "base/spelling.h"
#include "base/text_file.h"
#include "base/unicode.h"
#include "text/effort.h"

namespace spillway {

using Text = const std::string&;
using Words = std::vector<std::string>;

static Status say(Chat& chat, Text text) {
    console_note(chat.app.console, text);
    return {};
}

static Status find_last_question(const Chat& chat, size_t* index, std::string* text) {
    const std::vector<Message>& messages = chat.conversation.request.messages;
    const auto last = std::ranges::find(messages.rbegin(), messages.rend(), "user", &Message::role);
    if (last == messages.rend()) return fail("this conversation has no message yet");
    *index = size_t(messages.rend() - last - 1);
    *text = message_text(*last);
    return {};
}

// The same seed would give the same answer.
static Status retry(Chat& chat, Text) {
    size_t index = 0;
    std::string text;
    TRY(find_last_question(chat, &index, &text));
    Sampling& sampling = chat.speaker.sampling;
    sampling.seed++;
    if (sampling.temperature == 0)
        TRY(say(chat, "sampling is greedy, so only other settings give another answer; see --temperature"));
    return take_turn(chat, index, text);
}

static Status edit(Chat& chat, Text given) {
    size_t index = 0;
    std::string text;
    TRY(find_last_question(chat, &index, &text));
    if (!given.empty()) return take_turn(chat, index, given);
    if (!chat.is_interactive) return fail("without a terminal, give the new message too: /edit TEXT");
    const bool is_sent = editor_read(chat.editor, "edit> ", &text) == Input::line && !text.empty();
    return is_sent ? take_turn(chat, index, text) : say(chat, "nothing was changed");
}

static Status undo(Chat& chat, Text) {
    size_t index = 0;
    std::string text;
    TRY(find_last_question(chat, &index, &text));
    chat.conversation.request.messages.resize(index);
    editor_remember(chat.editor, text);
    save_conversation(chat);
    return say(chat, "took back \"" + opening_words(text) + "\" and its answer");
}

static Status set_system(Chat& chat, Text text) {
    std::vector<Message>& messages = chat.conversation.request.messages;
    const bool has_one = !messages.empty() && messages[0].role == "system";
    if (text.empty()) return say(chat, has_one ? message_text(messages[0]) : "there is no system prompt");
    if (has_one) messages.erase(messages.begin());
    if (text != "off") messages.insert(messages.begin(), {"system", {text}});
    if (!chat.conversation.id.empty()) save_conversation(chat);
    return say(chat, text == "off" ? "there is no system prompt now" : "the system prompt is set");
}

// A terminal quotes the name of a file that is dropped on it, or escapes its spaces.
static std::string typed_path(const Chat& chat, std::string path) {
    if (path.size() > 1 && strchr("'\"", path[0]) && path.back() == path[0])
        path = path.substr(1, path.size() - 2);
    for (size_t at = 0; (at = path.find("\\ ", at)) != path.npos;) path.erase(at, 1);
    return expand_home(path, chat.app.environment("HOME"));
}

static Status attach(Chat& chat, Text path) {
    if (path.empty() || path == "-") return fail("name a file: /file PATH");
    const int64_t earlier_bytes = std::ssize(chat.attached);
    TRY(attach_file(typed_path(chat, path), &chat.attached));
    return say(chat, strf("%s, %s, goes with your next message", path.c_str(),
                          human_bytes(std::ssize(chat.attached) - earlier_bytes).c_str()));
}

static Status set_thinking(Chat& chat, Text word) {
    bool& thinking = chat.conversation.request.thinking;
    if (!word.empty() && word != "on" && word != "off") return fail("say /think on or /think off");
    if (!word.empty()) thinking = word == "on";
    return say(chat, thinking ? "thinking is on" : "thinking is off");
}

static Status set_effort(Chat& chat, Text word) {
    ChatRequest& request = chat.conversation.request;
    if (!word.empty()) TRY(parse_effort(word, &request.thinking, &request.reasoning_effort));
    if (!request.thinking) return say(chat, "thinking is off");
    if (request.reasoning_effort.empty()) return say(chat, "the effort is the model's default");
    const std::string level = nearest_effort(chat.speaker.format.efforts, request.reasoning_effort);
    return say(chat, level.empty() ? "thinking is on; this model has no levels of effort"
                                   : "the effort is " + level);
}

static Status show_statistics(Chat& chat, Text) {
    std::string text = describe(chat.speaker);
    text += strf("\nthis conversation has %zu messages", chat.conversation.request.messages.size());
    if (const std::optional<Answer>& answer = chat.last_answer) {
        const Statistics& s = answer->statistics;
        text += strf("\nthe last answer ended at token %ld of the context\n",
                     s.prompt_tokens + s.generated_tokens);
        text += summarise(s) + (answer->tiers.empty() ? "" : '\n' + answer->tiers);
    }
    return say(chat, text);
}

static Status clear(Chat& chat, Text) {
    ChatRequest request = std::move(chat.conversation.request);
    request.messages = new_request(chat.app.options).messages;
    chat.conversation = {.request = std::move(request)};
    chat.attached.clear();
    return say(chat, "a new conversation");
}

static Status delete_conversation(Chat& chat, Text name) {
    const std::string folder = conversations_folder(chat.app);
    std::string id = chat.conversation.id, answer;
    if (!name.empty()) TRY(find_conversation(folder, name, &id));
    if (id.empty()) return fail("this conversation has not been saved");
    if (chat.is_interactive) {
        editor_read(chat.editor, strf("delete %s? [y/N] ", printable(id).c_str()).c_str(), &answer);
        if (!is_yes(answer)) return say(chat, "nothing was deleted");
    }
    TRY(conversation_delete(folder, id));
    TRY(say(chat, "deleted " + id));
    return id == chat.conversation.id ? clear(chat, "") : Status{};
}

static Status leave(Chat& chat, Text) {
    chat.is_over = true;
    return {};
}

static Words saved_names(const Chat& chat, Text) { return conversation_ids(conversations_folder(chat.app)); }

static Words paths(const Chat& chat, Text typed) {
    const std::string start = typed.substr(0, typed.rfind('/') + 1);
    const std::string folder = start.empty() ? "./" : typed_path(chat, start);
    Words found;
    for (const std::string& name : list_folder(folder))
        if (!name.starts_with('.') || typed != start)
            found.push_back(start + name + (is_folder(folder + name) ? "/" : ""));
    return found;
}

static Words efforts(const Chat&, Text) {
    Words words = {"none"};
    words.insert(words.end(), std::begin(kEfforts), std::end(kEfforts));
    return words;
}

static Status help(Chat& chat, Text);

namespace {

struct ChatCommand {
    std::string_view name, operand, help;  // one without help is another's second name
    Status (*run)(Chat&, Text operand);
    Words (*operands)(const Chat&, Text typed) = nullptr;
};

}  // namespace

constexpr ChatCommand kChatCommands[] = {
    {"/retry", "", "answer the last message again", retry},
    {"/edit", "[TEXT]", "change the last message, and answer that", edit},
    {"/undo", "", "take back the last message and its answer", undo},
    {"/file", "PATH", "send a text file with the next message", attach, paths},
    {"/system", "[TEXT|off]", "show or set the system prompt", set_system},
    {"/think", "on|off", "let the model think first", set_thinking,
     [](const Chat&, Text) {
         return Words{"on", "off"};
     }},
    {"/effort", "LEVEL", "how hard it thinks: none, minimal, low, medium, high, xhigh or max", set_effort,
     efforts},
    {"/stats", "", "show the speed, and where the experts came from", show_statistics},
    {"/clear", "", "start a new conversation", clear},
    {"/list", "", "show the saved conversations",
     [](Chat& chat, Text) { return list_conversations(chat.app); }},
    {"/resume", "[ID]", "go on with one of them, or with the last",
     [](Chat& chat, Text name) { return resume_conversation(chat, name.empty() ? "last" : name); },
     saved_names},
    {"/delete", "[ID]", "delete one of them, or this one", delete_conversation, saved_names},
    {"/help", "", "show this", help},
    {"/exit", "", "leave, as Ctrl-D does", leave},
    {"/quit", "", "", leave},
};

static Status help(Chat& chat, Text) {
    std::string text;
    for (const ChatCommand& command : kChatCommands)
        if (!command.help.empty())
            text += strf("%-8s %-11s %s\n", command.name.data(), command.operand.data(), command.help.data());
    return say(chat, text +
                         "Tab completes a command. Ctrl-C stops an answer. Alt-Enter, or \\ at the end, "
                         "starts a new line.");
}

static std::string first_word(Text line) { return line.substr(0, line.find_first_of(" \t\n")); }

static Words command_names() {
    Words names;
    for (const ChatCommand& command : kChatCommands) names.emplace_back(command.name);
    return names;
}

bool is_chat_command(Text line) {
    const std::string word = first_word(line);
    return word.size() > 1 && word[0] == '/' &&
           std::all_of(word.begin() + 1, word.end(), [](uint8_t c) { return isalpha(c); });
}

Status run_chat_command(Chat& chat, Text line) {
    const std::string name = first_word(line),
                      operand(trim_spaces(std::string_view(line).substr(name.size())));
    const ChatCommand* command = std::ranges::find(kChatCommands, name, &ChatCommand::name);
    if (command == std::end(kChatCommands))
        return fail(
            "there is no command %.40s%s. /help lists them; to send this as a message, put a space before it",
            name.c_str(), suggestion(name, command_names()).c_str());
    if (command->operand.empty() && !operand.empty()) return fail("%s takes nothing after it", name.c_str());
    return command->run(chat, operand);
}

Words complete_chat_command(const Chat& chat, Text line) {
    const std::string name = first_word(line);
    Words lines;
    for (const ChatCommand& command : kChatCommands) {
        if (name == line) lines.push_back(std::string(command.name) + (command.operand.empty() ? "" : " "));
        if (name == line || name != command.name || !command.operands) continue;
        for (const std::string& operand : command.operands(chat, line.substr(name.size() + 1)))
            lines.push_back((name + ' ').append(operand));
    }
    return lines;
}

}  // namespace spillway
