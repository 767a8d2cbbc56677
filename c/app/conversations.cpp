#include "app/conversations.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <random>

#include "base/file.h"
#include "base/unicode.h"

namespace spillway {

constexpr int64_t kVersion = 1;
constexpr std::string_view kEnding = ".json";

static std::string path_of(const std::string& folder, const std::string& id) {
    return (folder + '/' + id).append(kEnding);
}

static std::string new_id(const std::string& folder) {
    const time_t now = time(nullptr);
    tm local = {};
    char date[16];
    strftime(date, sizeof date, "%F", localtime_r(&now, &local));
    std::string id;
    while (id.empty() || path_exists(path_of(folder, id)))
        id = strf("%s-%06x", date, std::random_device()() >> 8);
    return id;
}

std::string message_text(const Message& message) {
    std::string text;
    for (const std::string& part : message.content) text += part;
    return text;
}

// The messages are in the shape of OpenAI's.
static std::string file_text(const Conversation& conversation) {
    Json messages = Json::array();
    for (const Message& message : conversation.request.messages) {
        messages.push_back({{"role", message.role}, {"content", message_text(message)}});
        if (!message.reasoning.empty()) messages.back()["reasoning_content"] = message.reasoning;
    }
    Json json = {{"version", kVersion},
                 {"model", conversation.model},
                 {"thinking", conversation.request.thinking},
                 {"messages", std::move(messages)},
                 {"tokens", conversation.tokens}};
    if (const std::string& effort = conversation.request.reasoning_effort; !effort.empty())
        json["reasoning_effort"] = effort;
    return dump_json(json) + '\n';
}

static Status sync(const File& file) {
    return fsync(file.fd) == 0 ? Status{} : fail("cannot write %s: %s", file.path.c_str(), strerror(errno));
}

// One that cannot be read is not ours to replace either.
static bool has_changed(const std::string& path, const Conversation& conversation) {
    std::string found;
    const Status read = read_file(path, &found);
    return read.ok() ? found != conversation.stored : path_exists(path);
}

Status conversation_save(const std::string& folder, Conversation& conversation) {
    TRY(make_private_folder(folder));
    File directory;  // locked, so that nobody saves between our look at the file and our replacing it
    TRY(file_open(folder, O_RDONLY, &directory));
    TEMP_FAILURE_RETRY(flock(directory.fd, LOCK_EX));
    const bool is_new =
        conversation.id.empty() || has_changed(path_of(folder, conversation.id), conversation);
    const std::string id = is_new ? new_id(folder) : conversation.id;
    std::string text = file_text(conversation);
    const auto write = [&](const File& file) {
        fchmod(file.fd, 0600);
        TRY(file_write_at(file, 0, text));
        return sync(file);
    };
    TRY(replace_file(path_of(folder, id), write));
    conversation.id = id;
    conversation.stored = std::move(text);
    return sync(directory);
}

std::vector<std::string> conversation_ids(const std::string& folder) {
    std::vector<std::tuple<int64_t, int64_t, std::string>> files;
    for (const std::string& name : list_folder(folder)) {
        const std::string id = name.substr(0, name.size() - kEnding.size());
        if (struct stat info; name.ends_with(kEnding) && stat(path_of(folder, id).c_str(), &info) == 0)
            files.emplace_back(info.st_mtim.tv_sec, info.st_mtim.tv_nsec, id);
    }
    std::ranges::sort(files);
    std::vector<std::string> ids;
    ids.reserve(files.size());
    for (const auto& file : files) ids.push_back(std::get<std::string>(file));
    return ids;
}

static Status read_conversation(const std::string& folder, const std::string& id,
                                Conversation* conversation) {
    const std::string path = path_of(folder, id);
    Conversation read = {id};
    Json json;
    TRY(read_file(path, &read.stored));
    TRY(parse_json(read.stored, path, &json));
    Status status;
    const Fields f = fields_of(json, path, &status);
    expect(f, integer(f, "version", 1, INT64_MAX) <= kVersion, "version",
           "is that of a later release of spillway");
    read.model = text(f, "model");
    read.request = chat_request_read(f);
    read.request.thinking = boolean(f, "thinking", true);
    for (const int64_t token : integers(f, "tokens", 0, INT32_MAX)) read.tokens.push_back(int32_t(token));
    TRY(status);
    *conversation = std::move(read);
    return {};
}

Status find_conversation(const std::string& folder, const std::string& name, std::string* id) {
    const std::vector<std::string> ids = conversation_ids(folder);
    *id = name == "last" && !ids.empty() ? ids.back() : name;
    if (std::ranges::count(ids, *id) > 0) return {};
    return fail("%s has no conversation named %.80s; `chat --list` shows them", folder.c_str(), name.c_str());
}

Status conversation_load(const std::string& folder, const std::string& name, Conversation* conversation) {
    std::string id;
    TRY(find_conversation(folder, name, &id));
    return read_conversation(folder, id, conversation);
}

Status conversation_delete(const std::string& folder, const std::string& id) {
    const std::string path = path_of(folder, id);
    const int result = unlink(path.c_str());
    return result == 0 ? Status{} : fail("cannot delete %s: %s", path.c_str(), strerror(errno));
}

std::vector<std::string> recent_messages(const std::string& folder, size_t conversations) {
    const std::vector<std::string> ids = conversation_ids(folder);
    std::vector<std::string> texts;
    for (const std::string& id : std::span(ids).last(std::min(conversations, ids.size()))) {
        Conversation c;
        std::ignore = read_conversation(folder, id, &c);  // one that is damaged has none
        for (const Message& message : c.request.messages)
            if (message.role == "user") texts.push_back(message_text(message));
    }
    return texts;
}

std::string opening_words(const std::string& text) {
    constexpr size_t kMostBytes = 60;
    std::string words = text.substr(0, kMostBytes);
    std::ranges::replace_if(
        words, [](uint8_t c) { return c < ' '; }, ' ');
    return take_characters(&words, false) + (text.size() > kMostBytes ? "..." : "");
}

static std::string title_of(const Conversation& conversation) {
    const std::vector<Message>& messages = conversation.request.messages;
    const auto first = std::ranges::find(messages, "user", &Message::role);
    return first == messages.end() ? "" : opening_words(message_text(*first));
}

std::string conversation_list(const std::string& folder) {
    std::string lines;
    for (const std::string& id : conversation_ids(folder)) {
        Conversation c;
        const Status status = read_conversation(folder, id, &c);
        lines += (lines.empty() ? "" : "\n") + id + "  ";
        lines += status.ok() ? strf("%3zu messages  %s  %s", c.request.messages.size(),
                                    c.model.empty() ? "the starter" : c.model.c_str(), title_of(c).c_str())
                             : status.message;
    }
    return lines;
}

}  // namespace spillway
