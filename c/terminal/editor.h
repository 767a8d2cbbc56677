// The chat prompt: line editing, history and multi-line messages.
#pragma once

#include <memory>
#include <string>

#include "base/status.h"

namespace spillway {

struct EditorState;
struct CloseEditor {
    void operator()(EditorState* state) const;
};

struct Editor {
    std::unique_ptr<EditorState, CloseEditor> state;
};

enum class Input { line, interrupted, end };

// Reads standard input and draws on standard error, so that standard output holds answers alone.
Status editor_open(Editor* editor, int input_fd = 0, int display_fd = 2);

// Reads one message, without its last newline. A paste stays in the message until Enter; a trailing
// backslash or Alt-Enter starts a new line in it. Ctrl-C, or any signal whose handler lacks SA_RESTART,
// drops the text and gives `interrupted`; Ctrl-D on an empty line gives `end`. Between calls the
// terminal is in its own mode. Input that is no terminal is read as plain lines, with no prompt.
Input editor_read(Editor& editor, const char* prompt, std::string* text);

}  // namespace spillway
