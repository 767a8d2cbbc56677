// Generated tokens back to reasoning, content and tool calls. What is not part of the format ends up in one
// of the three: a marker where the format allows none is text, and so is a call that cannot be read.
#pragma once

#include "text/calls.h"

namespace spillway {

// A call is a call_begin, one or more `arguments`, and a call_end or call_abandoned, with nothing between
// them.
enum class PartKind {
    reasoning,
    content,
    call_begin,  // the text is the tool's name
    arguments,   // more of a JSON object, which is closed only if the call is complete
    call_end,
    call_abandoned,  // it could not be completed; all of it follows as content
};

struct ReplyPart {
    PartKind kind;
    std::string text = {};  // whole UTF-8 characters
};

using ReplyParts = std::vector<ReplyPart>;

// Joins text to the last part if that is of the same kind. Leaves out empty text.
void append_part(ReplyParts& parts, ReplyPart part);
// The assistant's message, without the calls that were abandoned. Calls have no ids.
Message reply_message(std::span<const ReplyPart> parts);

struct ReplyParser {
    const ChatFormat* format = nullptr;  // borrowed, as are the next two
    const Tokenizer* tokenizer = nullptr;
    std::span<const Tool> tools = {};
    ReplySyntax syntax = {};

    bool in_reasoning = false;
    bool may_open_reasoning = false;
    bool skips_newlines = false;
    CallPlace place = CallPlace::start_of_text;
    // A control token has been passed on as text. From then on, so is a tag that a limit cuts off.
    bool has_shown_marker = false;
    // Argument tags that are open in plain text. A call inside one is a quotation, not a call.
    int64_t quoted_arguments = 0;

    std::string unfinished = {};  // the first bytes of a character
    std::string markup = {};      // all that may still turn out to be text
    size_t begin = 0, at = 0;     // in `markup`: the start of that, and how far it has been read

    std::optional<CallReader> call = {};
    size_t head_bytes = 0;  // from `begin` to the arguments of the first call
    bool call_has_begun = false;
    ReplyParts held = {};  // calls within reasoning, which count only if nothing follows them
};

// `tools` are those that the model may call.
ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, const Prompt& prompt,
                        std::span<const Tool> tools = {});
// Takes any id, stop tokens included.
ReplyParts reply_feed(ReplyParser& parser, int32_t id);
// Both flush what was held back: reply_stop when the model ended the reply, and reply_finish when a limit
// did. An unfinished character becomes U+FFFD.
ReplyParts reply_stop(ReplyParser& parser);
ReplyParts reply_finish(ReplyParser& parser);

// False within a character, a tag or a call.
bool reply_is_in_text(const ReplyParser& parser);

}  // namespace spillway
