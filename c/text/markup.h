// Markup is a reply as the model wrote it, control tokens included. This file has each chat format's tags,
// and a cursor that matches them.
#pragma once

#include "text/chat.h"

namespace spillway {

// Markup is UTF-8 in which this byte, which no text holds, precedes the string of each control token.
constexpr char kMarkerByte = '\xFF';
// Every tag that may interrupt a text begins with one of these.
constexpr std::string_view kTagStarts = "\xFF<\n";

// Removes the marker bytes, which leaves each control token as its plain string.
std::string markup_text(std::string_view markup);

// The ways to write a tag, as patterns of markup. A space matches any white space or none, `?` makes the byte
// before it optional, and `*` lets that repeat. A format that lacks the tag has none.
using Tag = std::vector<std::string>;

struct ReplySyntax {
    CallFormat calls = CallFormat::none;
    Tag think_open = {}, think_close = {};
    Tag content_open = {}, content_close = {}, reply_close = {};
    Tag before_calls = {};                  // the white space that the format puts after the content
    Tag block_open = {}, block_close = {};  // around all the calls
    Tag call_open = {}, call_close = {};
    Tag argument_open = {}, argument_close = {};
    Tag unmarked_argument_close = {};  // spelled without its marker, as models sometimes do
    Tag attributes_close = {};         // where the opening tags have attributes
    Tag key_close = {}, value_open = {};
    Tag json_open = {}, json_close = {};  // around arguments that are given as one object
};

// A marker for which the tokenizer has no token, as SmolLM2 has none for <tool_call>, is matched as text.
ReplySyntax reply_syntax(const ChatFormat& format, const Tokenizer& tokenizer);

enum class Ending {
    open,     // more may follow
    stopped,  // by the model
    cut,      // by a limit
};

// A position in markup. Each after_* function returns the position after what it matched. After a mismatch
// `ok` is false, and every further match fails too.
struct Cursor {
    std::string_view rest;
    Ending ending;
    bool* ran_out;  // set when a match depended on where the markup ends
    bool ok = true;
};

// Whether what was matched so far could change with the next token.
inline bool must_wait(const Cursor& c) { return *c.ran_out && c.ending == Ending::open; }

inline Cursor failed(Cursor c) {
    c.ok = false;
    return c;
}

inline Cursor advanced(Cursor c, size_t bytes) {
    c.rest.remove_prefix(bytes);
    return c;
}

Cursor after(Cursor c, std::string_view pattern);
Cursor after(Cursor c, const Tag& tag);
inline Cursor after_spaces(Cursor c) { return after(c, " "); }

// `c` itself if the tag is not there.
template <class Pattern>
Cursor after_optional(Cursor c, const Pattern& tag) {
    const Cursor next = after(c, tag);
    return next.ok ? next : c;
}

// A name of a tool, an argument or an attribute: a short text on one line, up to a marker or one of `ends`.
Cursor after_name(Cursor c, std::string_view ends, std::string* name);
bool is_at_end(Cursor c);

}  // namespace spillway
