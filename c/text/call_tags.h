// Parsing tool calls in the formats that put each argument between tags. A model may leave a tag out or
// mention one in a value, so a tag counts only if what follows it fits.
#pragma once

#include <set>

#include "text/markup.h"
#include "text/tool_schema.h"

namespace spillway {

// A call as far as it has been read.
struct CallHead {
    const Tool* tool = nullptr;
    std::set<std::string> keys = {};
};

struct ArgumentHead {
    std::string key = {};
    Notation notation = Notation::untyped;
    bool has_value_tag = true;
};

// The opening of a call, if it names one of `tools`. `may_omit_tag` lets GLM's call begin with the name.
Cursor after_call_head(const ReplySyntax& s, Cursor c, std::span<const Tool> tools, bool may_omit_tag,
                       CallHead* call);
// The tags up to an argument's value.
Cursor after_argument_head(const ReplySyntax& s, Cursor c, const CallHead& call, ArgumentHead* argument);
// The attributes of an opening tag, and its end.
Cursor after_attributes(const ReplySyntax& s, Cursor c, std::map<std::string, std::string>* attributes);

// Whether only the reply's end, or another call, follows.
bool ends_call(const ReplySyntax& s, Cursor c);

enum class ValueEnd { pending, found, missing };

struct ValueScan {
    ValueEnd end;
    size_t text_bytes;  // that are known to belong to the value
    size_t read_bytes;  // those, and the closing tag if it was found
};

// Scans a value from `c` on. If a tag in it is ambiguous, the result stays pending until the reply ends.
// `has_marker` says that the value has a control token before `c`.
ValueScan scan_value(const ReplySyntax& s, Cursor c, const CallHead& call, bool has_marker);

}  // namespace spillway
