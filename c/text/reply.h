// Generated tokens back to reasoning, content and tool calls.
#pragma once

#include "text/chat.h"

namespace spillway {

// Whole UTF-8 characters, free of markers and tag names, in the order of the members.
struct ReplyPiece {
    std::string reasoning, content;
    std::vector<ToolCall> calls = {};  // each whole, with a JSON object as its arguments, and without an id
};

enum class ReplyChannel { content, reasoning, tool_calls };
enum class TagState { outside, opening, closing };

struct ReplyParser {
    const Tokenizer* tokenizer = nullptr;  // borrowed
    ChatStyle style = ChatStyle::chatml;
    std::string tools = {};
    ReplyChannel channel = ReplyChannel::content;
    std::string unfinished = {};  // the first bytes of a character
    std::string markup = {};      // of the call in progress, as text/calls.h reads it

    // K3 spells a tag's name in ordinary tokens between two markers.
    TagState tag_state = TagState::outside;
    std::string tag = {};

    bool think_is_open = false;  // if not, a think marker in a tool call is part of an argument

    // In Qwen3, the newlines around <think> and </think> belong to the format, not to the text.
    bool pads_think = false;
    bool skips_newlines = false;
    bool holds_newlines = false;
    // Ordinary text that belongs to the format if a call's marker follows, which only the next token tells.
    std::string_view call_start = {};
    std::string held = {};

    // Without a token for <tool_call>, as in SmolLM2, the model spells the tag out.
    bool spells_calls = false;
    std::string spelled = {};  // may yet become one
};

// `thinking` and `tools` are those of the request that was rendered.
ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking,
                        const std::string& tools = {});
// Takes any id, stop tokens included.
ReplyPiece reply_feed(ReplyParser& parser, int32_t id);
// Gives what was held back, unless it is an unfinished tool call. An unfinished character becomes U+FFFD.
ReplyPiece reply_finish(ReplyParser& parser);

}  // namespace spillway
