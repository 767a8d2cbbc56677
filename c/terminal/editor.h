// The chat prompt: line editing, history and multi-line messages.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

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

// Reads standard input and draws on standard error, so that standard output holds answers alone. From the
// first message until it is closed, it has the terminal's input to itself.
Status editor_open(Editor* editor, int input_fd = 0, int display_fd = 2);

// A message that Up brings back; the latest comes last.
void editor_remember(Editor& editor, const std::string& message);

// Gives the Tab completions of a line that begins with a slash, as whole lines. Any that do not start with
// `line` are ignored.
using Completer = std::function<std::vector<std::string>(const std::string& line)>;
void editor_complete_with(Editor& editor, Completer completer);

// Reads one message, without its last newline. On a terminal, `text` is its initial content. A paste stays
// one message; a trailing backslash or Alt-Enter starts a new line in it. Ctrl-C, or any signal whose handler
// lacks SA_RESTART, drops the text and gives `interrupted`; Ctrl-D on an empty line gives `end`. Input that
// is no terminal is read as plain lines, with no prompt.
Input editor_read(Editor& editor, const char* prompt, std::string* text);

}  // namespace spillway
