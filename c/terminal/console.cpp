#include "terminal/console.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>

#include "base/file.h"
#include "base/unicode.h"

namespace spillway {

constexpr double kQuietSeconds = 0.3;  // a task shorter than this is never shown
constexpr double kRedrawSeconds = 0.1;
constexpr double kLogSeconds = 5;  // between plain lines; the gap widens as a task drags on
constexpr int kBarColumns = 24;
constexpr const char* kDim = "\033[2m";
constexpr const char* kRed = "\033[31m";

std::string printable(std::string_view text) {
    std::string safe;
    while (!text.empty()) {
        const auto [c, bytes] = first_character(text);
        const bool is_control = c < 0x20 || (c >= 0x7f && c < 0xa0);
        if (c < 0)
            safe += "\uFFFD";
        else if (!is_control || c == '\n' || c == '\t')
            safe += text.substr(0, bytes);
        text.remove_prefix(bytes);
    }
    return safe;
}

// Gives false, and errno, if the stream is broken or a signal cancels a write that is stuck.
static bool write_all(const Console& console, const ConsoleStream& stream, std::string_view data) {
    while (!data.empty()) {
        const ssize_t written = write(stream.fd, data.data(), data.size());
        if (written < 0 && (errno != EINTR || (console.cancel && *console.cancel))) return false;
        if (written > 0) data.remove_prefix(size_t(written));
    }
    return true;
}

// Each piece resets its own style, so that the terminal is left plain however the program ends.
static bool put(const Console& console, ConsoleStream& stream, std::string_view text,
                const char* style = nullptr) {
    const bool is_exact = &stream == &console.out && !stream.is_terminal;
    std::string shown = is_exact ? std::string(text) : printable(text);
    if (shown.empty()) return true;
    stream.mid_line = shown.back() != '\n';
    if (style && console.colour && stream.is_terminal) shown = style + shown + "\033[0m";
    return write_all(console, stream, shown);
}

static Status check_written(Console& console, bool is_written) {
    if (is_written) return {};
    console.out.is_broken = errno != EINTR;
    return errno == EINTR ? cancelled() : fail("cannot write to standard output: %s", strerror(errno));
}

static Status put_content(Console& console, std::string_view text) {
    return check_written(console, put(console, console.out, text));
}

static winsize window_of(const ConsoleStream& stream) {
    winsize size{};
    return ioctl(stream.fd, TIOCGWINSZ, &size) == 0 && size.ws_col && size.ws_row ? size : winsize{24, 80};
}

// The whole answer is laid out each time, so a long one is drawn less often.
static Status draw_answer(Console& console) {
    constexpr double kMostShareOfTime = 0.02;
    if (console.answer.text.empty()) return {};
    const double start_seconds = console.clock();
    const winsize window = window_of(console.out);
    const std::string changes = redraw(console.answer, window.ws_col, window.ws_row);
    console.next_redraw_seconds = start_seconds + (console.clock() - start_seconds) / kMostShareOfTime;
    console.out.mid_line = console.answer.lines.size() > console.answer.fixed_lines;
    return check_written(console, write_all(console, console.out, changes));
}

static void erase_progress(Console& console) {
    if (console.progress_shown) write_all(console, console.err, "\r\033[K");
    console.progress_shown = false;
}

// Brings standard error to the start of a line, which on a terminal it shares with standard output.
static void start_line(Console& console) {
    const bool shared = console.out.is_terminal && console.err.is_terminal;
    if (console.err.mid_line || (shared && console.out.mid_line)) put(console, console.err, "\n");
    if (shared) console.out.mid_line = false;
    if (shared) interrupt(console.answer);
}

static void put_line(Console& console, std::string_view text, const char* style = nullptr) {
    erase_progress(console);
    start_line(console);
    put(console, console.err, std::string(text) + "\n", style);
}

std::string human_seconds(double seconds) {
    const auto s = int64_t(std::ceil(std::min(seconds, 1e9)));
    if (s < 60) return strf("%ld s", s);
    return s < 3600 ? strf("%ld min %ld s", s / 60, s % 60) : strf("%ld h %ld min", s / 3600, s / 60 % 60);
}

// "120 MB / 269 MB, 45 MB/s, 4 s left"
static std::string figures(const ConsoleTask& task, int64_t total, Unit unit) {
    std::string text = unit == Unit::bytes ? human_bytes(task.done) + " / " + human_bytes(total)
                                           : strf("%ld / %ld tokens", task.done, total);
    if (task.done == task.start_done) return text;
    const double rate = double(task.done - task.start_done) / (task.drawn_seconds - task.start_seconds);
    text += unit == Unit::bytes ? ", " + human_bytes(int64_t(rate)) + "/s" : strf(", %.1f tok/s", rate);
    return text + ", " + human_seconds(double(total - task.done) / rate) + " left";
}

// A line that wrapped could not be erased, so the bar shrinks and then the text is cut.
static void draw_progress(Console& console, const std::string& numbers, double fraction) {
    const int columns = window_of(console.err).ws_col;
    std::string line = console.task.name + " ";
    const int width = std::min(kBarColumns, columns - int(line.size() + numbers.size()) - 4);
    if (width >= 5) line += strf("[%-*s] ", width, std::string(size_t(fraction * width), '=').c_str());
    line = (line + numbers).substr(0, size_t(columns - 1));
    start_line(console);
    write_all(console, console.err, strf("\r%s\033[K", printable(line).c_str()));
    console.progress_shown = true;
}

static void on_progress(void* context, std::string_view name, int64_t done, int64_t total, Unit unit) {
    Console& console = *static_cast<Console*>(context);
    ConsoleTask& task = console.task;
    if (done >= total) return console_clear(console);
    const double now = console.clock();
    if (name != task.name || done < task.done) {
        erase_progress(console);
        task = {.name = std::string(name), .start_seconds = now, .drawn_seconds = now, .start_done = done};
    }
    task.done = done;
    const double age_seconds = now - task.start_seconds;
    const double gap_seconds =
        console.err.is_terminal ? kRedrawSeconds : std::max(kLogSeconds, age_seconds / 10);
    if (age_seconds < kQuietSeconds || now - task.drawn_seconds < gap_seconds) return;
    task.drawn_seconds = now;
    if (console.err.is_terminal)
        draw_progress(console, figures(task, total, unit), double(done) / double(total));
    else
        put_line(console, task.name + ": " + figures(task, total, unit));
}

Monitor console_monitor(Console& console) {
    const auto on_notice = [](void* context, std::string_view line) {
        put_line(*static_cast<Console*>(context), line);
    };
    return {
        .cancel = console.cancel, .context = &console, .on_progress = on_progress, .on_notice = on_notice};
}

void console_clear(Console& console) {
    erase_progress(console);
    console.task = {};
}

void console_reasoning(Console& console, std::string_view text) {
    if (text.empty()) return;
    erase_progress(console);
    if (!console.thinking) {
        console.thinking = true;
        start_line(console);
        if (!console.colour || !console.err.is_terminal) put(console, console.err, "[thinking]\n");
    }
    put(console, console.err, text, kDim);
}

static void end_thinking(Console& console) {
    if (!console.thinking) return;
    console.thinking = false;
    start_line(console);
    put(console, console.err, console.colour && console.err.is_terminal ? "\n" : "[end of thinking]\n\n");
}

Status console_content(Console& console, std::string_view text) {
    if (text.empty()) return {};
    erase_progress(console);
    end_thinking(console);
    if (!console.draws_markdown || !console.colour || !console.out.is_terminal)
        return put_content(console, text);
    console.answer.text += printable(text);
    return console.clock() < console.next_redraw_seconds ? Status{} : draw_answer(console);
}

Status console_end_answer(Console& console) {
    console_clear(console);
    end_thinking(console);
    const Status drawn = draw_answer(console);
    console.answer = {};
    TRY(drawn);
    return put_content(console, console.out.mid_line ? "\n" : "");
}

Status console_line(Console& console, std::string_view text) {
    console_clear(console);
    TRY(put_content(console, text));
    return console_end_answer(console);
}

void console_prompt(Console& console, std::string_view text) {
    start_line(console);
    put(console, console.err, text);
    console.err.mid_line = false;
}

void console_note(Console& console, std::string_view text) { put_line(console, text, kDim); }

void console_error(Console& console, std::string_view text) {
    console_clear(console);
    put_line(console, "error: " + std::string(text), kRed);
}

}  // namespace spillway
