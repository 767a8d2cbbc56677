// Chat's saved conversations: a JSON file each, which is the user's and is never deleted.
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

// `name` is an id, or "last".
Status conversation_load(const std::string& folder, const std::string& name, Conversation* conversation);

// A line for each, the latest last.
std::string conversation_list(const std::string& folder);

}  // namespace spillway
