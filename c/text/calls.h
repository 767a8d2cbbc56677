// Reading a tool call as the model writes it, into the JSON object of its arguments.
#pragma once

#include "text/call_tags.h"

namespace spillway {

// Where a scan of JSON text stands.
struct JsonScan {
    int64_t depth = 0;
    bool in_string = false, is_escaped = false;
};

enum class CallStage { arguments, value, members, member_value, object_end, complete, malformed };

struct CallReader {
    CallHead head = {};
    CallStage stage = CallStage::arguments;
    bool is_wrapped = false;  // the arguments are a member of an object that also holds the name
    bool has_json_body = false;

    // The argument in progress.
    ArgumentHead argument = {};
    ValueKind kind = ValueKind::undecided;
    std::string value = {};  // unless it is a string that is passed on as it comes
    bool has_marker = false;
    JsonScan scan = {};

    // More of the object, for the caller to take. It is closed only when the call is complete.
    std::string json = {};
};

enum class CallPlace { within_text, start_of_text, after_call };

// The start of a call of one of `tools`, if there is one at `c`.
Cursor after_call_start(const ReplySyntax& s, Cursor c, std::span<const Tool> tools, CallPlace place,
                        CallReader* reader);

// Reads until the call is complete or malformed, or needs more markup, and returns where that is.
Cursor call_read(const ReplySyntax& s, Cursor c, CallReader& reader);

// The closing tags that may follow a complete call.
Cursor after_call_end(const ReplySyntax& s, Cursor c);

}  // namespace spillway
