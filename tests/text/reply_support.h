// Replies for the parser: as a format's renderer would have a model write them, or spelled out.
#pragma once

#include <nlohmann/json.hpp>

#include "text/chat_support.h"
#include "text/reply.h"

namespace spillway::chat_tests {

using Ids = std::vector<int32_t>;

// It has the markers of all the small formats, and writes its calls in this one.
inline void use_calls(Chat& chat, CallFormat calls) {
    REQUIRE_OK(use_template(chat, kChatml));
    chat.format.calls = calls;
}

// A marker's string is its token, and all else is a byte a token.
inline Ids spell(const Chat& chat, std::string_view text) {
    Ids ids;
    while (!text.empty()) {
        const std::string_view marker =
            text.starts_with("｜DSML｜") ? "｜DSML｜" : text.substr(0, text.substr(0, 40).find('>') + 1);
        const int32_t id = find_control(chat.tokenizer, marker);
        const bool is_token = id != kNoToken && token_bytes(chat.tokenizer, id) == marker;
        ids.push_back(is_token ? id : uint8_t(text[0]));
        text.remove_prefix(is_token ? marker.size() : 1);
    }
    return ids;
}

// The parts as they come, joined to no others. Checks that they are in order, and whole characters.
inline ReplyParts parse_parts(const Chat& chat, ReplyStart start, const std::string& tools_json,
                              std::span<const int32_t> ids, Ending ending) {
    std::vector<Tool> tools;
    REQUIRE_OK(read_tools(tools_json, &tools));
    ReplyParser parser = reply_begin(chat.format, chat.tokenizer, {.reply_start = start}, tools);
    ReplyParts parts;
    for (const int32_t id : ids) std::ranges::move(reply_feed(parser, id), std::back_inserter(parts));
    if (ending == Ending::stopped) std::ranges::move(reply_stop(parser), std::back_inserter(parts));
    if (ending != Ending::open) std::ranges::move(reply_finish(parser), std::back_inserter(parts));

    std::optional<std::string> arguments;
    for (const ReplyPart& part : parts) {
        const bool is_end = part.kind == PartKind::call_end || part.kind == PartKind::call_abandoned;
        REQUIRE(valid_utf8_bytes(part.text) == part.text.size());
        REQUIRE(arguments.has_value() == (is_end || part.kind == PartKind::arguments));
        if (part.kind == PartKind::call_begin) arguments.emplace();
        if (part.kind == PartKind::arguments) *arguments += part.text;
        Json json;
        if (is_end) REQUIRE(parse_json(*arguments, "", &json).ok() == (part.kind == PartKind::call_end));
        if (is_end) arguments.reset();
    }
    REQUIRE((!arguments || ending == Ending::open));
    return parts;
}

}  // namespace spillway::chat_tests
