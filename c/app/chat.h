// The terminal chat. chat.cpp takes the turns, and chat_commands.cpp the lines that begin with a slash.
#pragma once

#include "app/answer.h"
#include "app/conversations.h"
#include "terminal/editor.h"

namespace spillway {

struct Chat {
    App& app;
    Conversation conversation;
    Speaker speaker = {};
    Editor editor = {};
    bool is_interactive = false, is_over = false;
    std::string attached = {};  // the files that go with the next message
    std::optional<Answer> last_answer = {};
    Status failure = {};  // the last that did not end the chat, which the exit status reports
};

std::string conversations_folder(const App& app);
void save_conversation(Chat& chat);
Status resume_conversation(Chat& chat, const std::string& name);
Status list_conversations(App& app);

// Answers `text`, which follows the first `kept` messages. Those after them stay unless there is an answer.
Status take_turn(Chat& chat, size_t kept, const std::string& text);

// A slash and a word of letters. Anything else, such as a path, is a message.
bool is_chat_command(const std::string& line);
Status run_chat_command(Chat& chat, const std::string& line);
std::vector<std::string> complete_chat_command(const Chat& chat, const std::string& line);

}  // namespace spillway
