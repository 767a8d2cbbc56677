// What the user sees: answers on standard output; thinking, progress and messages on standard error.
#pragma once

#include <unistd.h>

#include <atomic>
#include <string>
#include <string_view>

#include "base/monitor.h"
#include "base/os.h"
#include "base/status.h"
#include "terminal/redraw.h"

namespace spillway {

struct ConsoleStream {
    int fd;
    bool is_terminal = isatty(fd) == 1;
    bool mid_line = false;   // the last text written did not end its line
    bool is_broken = false;  // a write has failed: the terminal or the pipe has gone
};

struct ConsoleTask {  // the one whose progress is being reported
    std::string name;
    double start_seconds = 0, drawn_seconds = 0;
    int64_t start_done = 0, done = 0;
};

// Ready as constructed. For one thread at a time.
struct Console {
    bool colour = true;                         // used on terminals only
    const std::atomic<bool>* cancel = nullptr;  // handed on by console_monitor
    double (*clock)() = now_seconds;
    ConsoleStream out{STDOUT_FILENO}, err{STDERR_FILENO};

    ConsoleTask task{};
    bool progress_shown = false;
    bool thinking = false;

    bool draws_markdown = false;  // in answers, on a terminal with colour
    DrawnAnswer answer{};
    double next_redraw_seconds = 0;
};

// Draws progress, for tasks that last, and prints notices. Borrows the console.
Monitor console_monitor(Console& console);
// Erases the progress line of a task that was cut short.
void console_clear(Console& console);

// An answer is any number of pieces of thinking and of content, each whole UTF-8, and then its end,
// which finishes the last line. A failure means that standard output is closed or full: ignore SIGPIPE
// to get it.
void console_reasoning(Console& console, std::string_view text);
Status console_content(Console& console, std::string_view text);
Status console_end_answer(Console& console);
// Text and a newline on standard output, never as Markdown.
Status console_line(Console& console, std::string_view text);

// Writes a prompt on standard error, for input read without the line editor. The user's Enter ends its line.
void console_prompt(Console& console, std::string_view text);

// Each is one line on standard error; the newline is added.
void console_note(Console& console, std::string_view text);   // dim
void console_error(Console& console, std::string_view text);  // "error: TEXT"

// Rounded up, such as "4 s" or "2 h 5 min".
std::string human_seconds(double seconds);

// Without anything that a terminal would obey: C0 and C1 controls and DEL are dropped, except newline
// and tab, and bytes that are not UTF-8 become U+FFFD. The console applies it to all that it sends to
// a terminal or to standard error, whose log someone will look at. Answers reach pipes and files exactly.
std::string printable(std::string_view text);

}  // namespace spillway
