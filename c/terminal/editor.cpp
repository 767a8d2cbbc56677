#include "terminal/editor.h"

#include <histedit.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <clocale>
#include <csignal>
#include <cstring>
#include <vector>

#include "terminal/console.h"
#include "terminal/keyboard.h"

namespace spillway {

constexpr wchar_t kCtrlC = 3;
constexpr std::wstring_view kPasteEnd = L"\033[201~";
// No key sends this sequence. Our commands push it to run libedit's ed-newline, which submits the message.
constexpr const wchar_t* kSubmit = L"\033[999~";
constexpr const wchar_t* kFill = L"\033[998~";  // likewise; it inserts the message's initial text

struct EditorState {
    int input_fd;
    std::string unread{};  // plain lines only

    EditLine* line = nullptr;  // null for plain lines
    Keyboard keyboard{};
    Completer completer{};
    FILE* display = nullptr;
    locale_t utf8 = nullptr;
    std::string prompt{};
    winsize window{};
    bool interrupted = false;

    // Oldest first; the last is the message being written. libedit's own history would cut that
    // one to 1,024 characters when the user looks back and returns.
    std::vector<std::wstring> history{};
    size_t shown = 0;
};

namespace {

struct UseLocale {  // libedit follows the locale, which in containers and over ssh is often ASCII
    locale_t before;

    explicit UseLocale(locale_t locale) : before(uselocale(locale)) {}
    UseLocale(const UseLocale&) = delete;
    ~UseLocale() { uselocale(before); }
};

}  // namespace

// The mode in which the terminal marks the start and the end of a paste.
static void bracket_pastes(EditorState& s, bool on) {
    const char* terminal = "";
    el_get(s.line, EL_TERMINAL, &terminal);
    if (strcmp(terminal, "dumb") != 0) fputs(on ? "\033[?2004h" : "\033[?2004l", s.display);
    fflush(s.display);
}

static std::string narrow(std::wstring_view wide) {
    std::string text;
    mbstate_t state{};
    for (const wchar_t c : wide) {
        char bytes[MB_LEN_MAX];
        if (const size_t count = wcrtomb(bytes, c, &state); count != size_t(-1)) text.append(bytes, count);
    }
    return text;
}

// Without the bytes that are not UTF-8, and with one newline for each of any kind.
static std::wstring widen(std::string_view text) {
    std::wstring wide;
    mbstate_t partial{};
    for (wchar_t c = 0, before = 0; const char byte : text) {
        const size_t decoded = mbrtowc(&c, &byte, 1, &partial);
        if (decoded == size_t(-1)) partial = {};
        if (decoded != 1) continue;
        if (c != L'\n' || before != L'\r') wide += c == L'\r' ? L'\n' : c;
        before = c;
    }
    return wide;
}

void CloseEditor::operator()(EditorState* state) const {
    keyboard_take_over(state->keyboard);
    if (state->line) bracket_pastes(*state, false);
    if (state->line) el_end(state->line);
    if (state->display) fclose(state->display);
    if (state->utf8) freelocale(state->utf8);
    delete state;
}

static EditorState& state_of(EditLine* line) {
    void* state = nullptr;
    el_get(line, EL_CLIENTDATA, &state);
    return *static_cast<EditorState*>(state);
}

static void start_editing(EditorState& s) {
    bracket_pastes(s, true);
    el_set(s.line, EL_PREP_TERM, 1);
}

// Checking the size at each key avoids a SIGWINCH handler, which would interrupt reads.
static void follow_window(EditorState& s) {
    const winsize before = s.window;
    ioctl(s.input_fd, TIOCGWINSZ, &s.window);
    if (s.window.ws_col != before.ws_col || s.window.ws_row != before.ws_row) el_resize(s.line);
}

// Gives 1 and a character, or 0 when there will be none. A signal acts as Ctrl-C.
static int read_character(EditLine* line, wchar_t* c) {
    EditorState& s = state_of(line);
    mbstate_t partial{};
    while (!s.interrupted) {
        char byte = 0;
        const ssize_t got = keyboard_read(s.keyboard, &byte);
        if (got < 0 && errno == EINTR) {
            s.interrupted = true;
            *c = kCtrlC;
            return 1;
        }
        if (got <= 0) break;
        const size_t decoded = mbrtowc(c, &byte, 1, &partial);
        if (decoded <= 1) return 1;
        if (decoded == size_t(-1)) partial = {};  // not UTF-8: dropped
    }
    return 0;
}

static int read_key(EditLine* line, wchar_t* c) {
    const int got = read_character(line, c);
    follow_window(state_of(line));
    return got;
}

static unsigned char on_new_line(EditLine* line, wint_t) {
    el_winsertstr(line, L"\n");
    return CC_REFRESH;
}

// A key that is followed at once by more input is part of an unbracketed paste. This inserts the paste, up to
// any Ctrl-C, Ctrl-D or Escape, and submits it if it ends in a newline. Returns false if the key was typed.
static bool take_paste(EditLine* line, wint_t key) {
    Keyboard& keyboard = state_of(line).keyboard;
    std::string rest = keyboard_rest_of_burst(keyboard);
    const size_t end = std::min(rest.find_first_of("\003\004\033"), rest.size());
    keyboard_put_back(keyboard, rest.substr(end));
    rest.resize(end);
    std::wstring pasted = widen(char(key) + rest);
    if (pasted.size() == 1) return false;
    if (pasted.ends_with(L'\n')) {
        pasted.pop_back();
        el_wpush(line, kSubmit);
    }
    el_winsertstr(line, pasted.c_str());
    return true;
}

// Inserts the common prefix of the completions. If that adds nothing, it lists them.
static unsigned char on_tab(EditLine* line, wint_t key) {
    if (take_paste(line, key)) return CC_REFRESH;
    EditorState& s = state_of(line);
    const LineInfoW* text = el_wline(line);
    const std::string typed = narrow({text->buffer, text->cursor});
    if (!s.completer || !typed.starts_with('/') || typed.find('\n') != typed.npos) {
        el_winsertstr(line, L"\t");
        return CC_REFRESH;
    }
    std::vector<std::string> lines = s.completer(typed);
    std::erase_if(lines, [&](const std::string& whole) { return !whole.starts_with(typed); });
    if (lines.empty()) return CC_ERROR;
    std::ranges::sort(lines);
    const std::string shared(lines.front().begin(), std::ranges::mismatch(lines.front(), lines.back()).in1);
    const std::wstring added = widen(shared.substr(typed.size()));
    el_winsertstr(line, added.c_str());
    if (!added.empty() || lines.size() == 1) return CC_REFRESH;
    std::string choices;
    for (const std::string& whole : lines) choices.append(whole, typed.find_last_of(" /") + 1).append("  ");
    fprintf(s.display, "\n%s\n", printable(choices).c_str());
    return CC_REDISPLAY;
}

static unsigned char on_enter(EditLine* line, wint_t key) {
    if (take_paste(line, key)) return CC_REFRESH;
    const LineInfoW* text = el_wline(line);
    if (text->cursor == text->lastchar && text->cursor > text->buffer && text->cursor[-1] == L'\\') {
        el_deletestr(line, 1);
        return on_new_line(line, key);
    }
    el_wpush(line, kSubmit);
    return CC_NORM;
}

static unsigned char recall(EditLine* line, int step) {
    EditorState& s = state_of(line);
    const size_t wanted = s.shown + size_t(step);
    if (wanted >= s.history.size()) return CC_ERROR;
    const LineInfoW* text = el_wline(line);
    if (s.shown + 1 == s.history.size()) s.history.back().assign(text->buffer, text->lastchar);
    el_deletestr(line, el_cursor(line, int(text->lastchar - text->cursor)));
    el_winsertstr(line, s.history[wanted].c_str());
    s.shown = wanted;
    return CC_REFRESH;
}

static unsigned char on_interrupt(EditLine* line, wint_t) {
    state_of(line).interrupted = true;
    el_wpush(line, kSubmit);
    return CC_NORM;
}

static unsigned char on_suspend(EditLine* line, wint_t) {
    bracket_pastes(state_of(line), false);
    el_set(line, EL_PREP_TERM, 0);
    kill(0, SIGTSTP);  // the whole job, as the terminal would
    start_editing(state_of(line));
    el_set(line, EL_REFRESH);
    return CC_NORM;
}

// Takes the whole paste at once: none of it acts as a key, and the screen is drawn only once.
static unsigned char on_paste(EditLine* line, wint_t) {
    std::wstring pasted;
    for (wchar_t c = 0, before = 0; !pasted.ends_with(kPasteEnd); before = c) {
        if (!read_character(line, &c)) return CC_EOF;
        if (c == kCtrlC) return on_interrupt(line, 0);  // the way out if the end never comes
        if (c != 0 && !(c == L'\n' && before == L'\r')) pasted += c == L'\r' ? L'\n' : c;
    }
    pasted.resize(pasted.size() - kPasteEnd.size());
    el_winsertstr(line, pasted.c_str());
    return CC_REFRESH;
}

static void bind_keys(EditLine* line) {
    const auto add = [&](const wchar_t* name, unsigned char (*command)(EditLine*, wint_t)) {
        el_wset(line, EL_ADDFN, name, name, command);
    };
    add(L"enter", on_enter);
    add(L"new-line", on_new_line);
    add(L"interrupt", on_interrupt);
    add(L"suspend", on_suspend);
    add(L"paste", on_paste);
    add(L"tab", on_tab);
    add(L"fill", [](EditLine* l, wint_t) -> unsigned char {
        el_winsertstr(l, state_of(l).history.back().c_str());
        return CC_REFRESH;
    });
    add(L"older", [](EditLine* l, wint_t) { return recall(l, -1); });
    add(L"newer", [](EditLine* l, wint_t) { return recall(l, +1); });
    for (const wchar_t* up : {L"\\e[A", L"\\eOA", L"^P"}) el_wset(line, EL_BIND, up, L"older", nullptr);
    for (const wchar_t* down : {L"\\e[B", L"\\eOB", L"^N"}) el_wset(line, EL_BIND, down, L"newer", nullptr);
    constexpr const wchar_t* kKeys[][2] = {
        {L"^M", L"enter"},
        {L"^J", L"enter"},
        {L"\\e^M", L"new-line"},
        {L"\\e^J", L"new-line"},
        {L"^C", L"interrupt"},
        {L"^Z", L"suspend"},
        {L"\\e[200~", L"paste"},
        {kSubmit, L"ed-newline"},
        {kFill, L"fill"},
        {L"^I", L"tab"},
        {L"^W", L"ed-delete-prev-word"},
        {L"\\e[1~", L"ed-move-to-beg"},
        {L"\\e[3~", L"ed-delete-next-char"},
        {L"\\e[4~", L"ed-move-to-end"},
        {L"\\e[1;5C", L"em-next-word"},
        {L"\\e[1;5D", L"ed-prev-word"},
    };
    for (const auto& key : kKeys) el_wset(line, EL_BIND, key[0], key[1], nullptr);
}

Status editor_open(Editor* editor, int input_fd, int display_fd) {
    editor->state.reset(new EditorState{input_fd});
    EditorState& s = *editor->state;
    if (!isatty(input_fd)) return {};

    TRY(keyboard_open(input_fd, &s.keyboard));
    s.utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    const UseLocale in_utf8(s.utf8);
    s.display = fdopen(dup(isatty(display_fd) ? display_fd : input_fd), "w");
    if (s.display)
        s.line = el_init_fd("spillway", stdin, s.display, s.display, input_fd, fileno(s.display),
                            fileno(s.display));
    if (!s.line) return fail("cannot edit lines on this terminal: %s", strerror(errno));

    el_wset(s.line, EL_CLIENTDATA, &s);
    el_wset(s.line, EL_EDITOR, L"emacs");
    el_wset(s.line, EL_GETCFN, read_key);
    el_set(
        s.line, EL_PROMPT, +[](EditLine* line) { return state_of(line).prompt.data(); });
    // Ctrl-C and Ctrl-Z arrive as keys, so that neither can catch the terminal in raw mode.
    el_wset(s.line, EL_SETTY, L"-d", L"-isig", L"-icrnl", L"-inlcr", nullptr);
    bind_keys(s.line);
    return {};
}

static Input read_plain(EditorState& s, std::string* text) {
    size_t end = s.unread.find('\n');
    while (end == std::string::npos) {
        char buffer[4096];
        const ssize_t got = read(s.input_fd, buffer, sizeof buffer);
        if (got < 0 && errno == EINTR) return Input::interrupted;
        if (got <= 0 && s.unread.empty()) return Input::end;
        const size_t searched = s.unread.size();
        s.unread.append(buffer, size_t(std::max<ssize_t>(got, 0)));
        if (got <= 0 || std::ssize(s.unread) > kMaxReadBytes) s.unread += '\n';  // too long to be encoded
        end = s.unread.find('\n', searched);
    }
    *text = s.unread.substr(0, end);
    s.unread.erase(0, end + 1);
    if (text->ends_with('\r')) text->pop_back();
    if (text->starts_with("\uFEFF")) text->erase(0, 3);
    return Input::line;
}

void editor_remember(Editor& editor, const std::string& message) {
    EditorState& s = *editor.state;
    if (!s.line || message.empty()) return;
    const UseLocale in_utf8(s.utf8);
    std::wstring wide = widen(message);
    if (s.history.empty() || s.history.back() != wide) s.history.push_back(std::move(wide));
}

void editor_complete_with(Editor& editor, Completer completer) {
    editor.state->completer = std::move(completer);
}

Input editor_read(Editor& editor, const char* prompt, std::string* text) {
    EditorState& s = *editor.state;
    const std::string start = std::exchange(*text, {});
    if (!s.line) return read_plain(s, text);

    const UseLocale in_utf8(s.utf8);
    keyboard_take_over(s.keyboard);
    s.prompt = prompt;
    s.interrupted = false;
    s.shown = s.history.size();
    s.history.push_back(widen(start));
    if (!start.empty()) el_wpush(s.line, kFill);
    follow_window(s);
    start_editing(s);
    int count = 0;
    const wchar_t* typed = el_wgets(s.line, &count);
    if (!typed) fputc('\n', s.display);
    el_set(s.line, EL_PREP_TERM, 0);
    keyboard_listen(s.keyboard);
    fflush(s.display);
    s.history.pop_back();
    if (s.interrupted) return Input::interrupted;
    if (!typed) return Input::end;

    *text = narrow(typed);
    if (text->ends_with('\n')) text->pop_back();
    editor_remember(editor, *text);
    return Input::line;
}

}  // namespace spillway
