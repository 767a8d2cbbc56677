// Reading tool calls out of the markup that a model writes them in.
#pragma once

#include "text/chat.h"

namespace spillway {

// Markup is UTF-8 in which this byte, which no text holds, precedes the string of each control token.
constexpr char kMarkerByte = '\xFF';

// Moves the calls that are complete from *markup to *calls, and drops those that are malformed. `tools` are
// those of the request: GLM writes no types, so its arguments take them from there.
void take_calls(ChatStyle style, const std::string& tools, std::string* markup, std::vector<ToolCall>* calls);

}  // namespace spillway
