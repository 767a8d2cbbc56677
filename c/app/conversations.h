// Chat's saved conversations: a JSON file each, which only its user deletes.
#pragma once

#include "text/chat.h"

namespace spillway {

struct Conversation {
    std::string id = {};     // empty until it is first saved
    std::string model = {};  // as MODEL
    ChatRequest request = {};
    std::vector<int32_t> tokens = {};  // the last prompt and its answer, as the model spelled them
    std::string stored = {};           // its file, as this process last saw it
};

// The file is whole and on the drive when this returns. If another process has changed it meanwhile, that
// version stays, and this one gets a new id.
Status conversation_save(const std::string& folder, Conversation& conversation);

// The latest last.
std::vector<std::string> conversation_ids(const std::string& folder);

// `name` is an id, or "last".
Status find_conversation(const std::string& folder, const std::string& name, std::string* id);
Status conversation_load(const std::string& folder, const std::string& name, Conversation* conversation);
Status conversation_delete(const std::string& folder, const std::string& id);

// The user's own, of the latest so many conversations.
std::vector<std::string> recent_messages(const std::string& folder, size_t conversations);

std::string message_text(const Message& message);
// Its start, on one line.
std::string opening_words(const std::string& text);

// A line for each, the latest last.
std::string conversation_list(const std::string& folder);

}  // namespace spillway
