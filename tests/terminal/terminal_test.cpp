#include <termios.h>

#include <csignal>
#include <functional>
#include <thread>

#include "terminal/channel.h"
#include "terminal/console.h"
#include "terminal/editor.h"

namespace spillway {
namespace {

template <int seconds>
double clock_at() {
    return seconds;
}

// Reads one message while a user, once prompted, does `act`.
Input read_while(Editor& editor, const Channel& terminal, const std::function<void()>& act,
                 std::string* text) {
    std::thread user([&] {
        read_until(terminal, "you>");
        act();
        read_until(terminal, "$");
    });
    const Input input = editor_read(editor, "you>", text);
    send(terminal.program, "$");
    user.join();
    return input;
}

// A | stands for a pause, as between two keys.
void press(const Channel& terminal, std::string_view keys) {
    for (size_t end = 0; !keys.empty(); keys.remove_prefix(std::min(end + 1, keys.size()))) {
        end = std::min(keys.find('|'), keys.size());
        send(terminal.user, keys.substr(0, end));
        if (end < keys.size()) poll(nullptr, 0, 500);
    }
}

std::string type(Editor& editor, const Channel& terminal, const std::string& keys, std::string text = "") {
    const Input input = read_while(
        editor, terminal, [&] { press(terminal, keys); }, &text);
    return input == Input::line ? text : input == Input::end ? "(end)" : "(interrupted)";
}

}  // namespace

TEST_CASE("printable drops what a terminal would obey") {
    CHECK(printable("a\tb\né世") == "a\tb\né世");
    CHECK(printable("\033]0;title\a\r\b\x7f.") == "]0;title.");
    CHECK(printable("\u009b2J") == "2J");
    CHECK(printable("\x9b-\xc0\x9b-\xe4\xb8") == "\uFFFD-\uFFFD\uFFFD-\uFFFD\uFFFD");
}

TEST_CASE("a terminal gets dim thinking, a gap and a harmless answer") {
    const Channel terminal = open_terminal();
    Console console{.out{terminal.program.fd}, .err{terminal.program.fd}};
    console_reasoning(console, "hm\a");
    REQUIRE_OK(console_content(console, "\033[2Jyes"));
    REQUIRE_OK(console_end_answer(console));
    CHECK(output(terminal) == "\033[2mhm\033[0m\r\n\r\n[2Jyes\r\n");
    console.colour = false;
    console_error(console, "bad\033");
    CHECK(output(terminal) == "error: bad\r\n");
}

TEST_CASE("a pipe gets the exact answer and nothing else, until it closes") {
    Channel out = open_pipe();
    const Channel err = open_pipe();
    Console console{.out{out.program.fd}, .err{err.program.fd}};
    console_reasoning(console, "h\033m");
    REQUIRE_OK(console_content(console, "\033[1m\r\xff"));
    CHECK(output(out) == "\033[1m\r\xff");
    CHECK(output(err) == "[thinking]\nhm\n[end of thinking]\n\n");
    const auto before = signal(SIGPIPE, SIG_IGN);
    out.user = File();
    CHECK_FAILS(console_content(console, "more"), "standard output");
    signal(SIGPIPE, before);
}

TEST_CASE("progress shows only for tasks that last") {
    const Channel terminal = open_terminal(), log = open_pipe();
    for (const Channel* channel : {&terminal, &log}) {
        Console console{.clock = clock_at<0>, .err{channel->program.fd}};
        const Monitor monitor = console_monitor(console);
        progress(monitor, "Reading", 0, 100, Unit::tokens);
        progress(monitor, "Reading", 10, 100, Unit::tokens);
        CHECK(output(*channel) == "");
        console.clock = clock_at<10>;
        for (const int done : {50, 51, 100}) progress(monitor, "Reading", done, 100, Unit::tokens);
    }
    CHECK(output(terminal) ==
          "\rReading [============            ] 50 / 100 tokens, 5.0 tok/s, 10 s left\033[K\r\033[K");
    CHECK(output(log) == "Reading: 50 / 100 tokens, 5.0 tok/s, 10 s left\n");
}

TEST_CASE("the editor makes messages of keys and restores the terminal") {
    const Channel terminal = open_terminal();
    termios before{}, after{};
    tcgetattr(terminal.program.fd, &before);
    Editor editor;
    REQUIRE_OK(editor_open(&editor, terminal.program.fd, terminal.program.fd));

    CHECK(type(editor, terminal, "é世界\033[D\x7f\r") == "é界");
    CHECK(type(editor, terminal, "a\\\r|b\033\rc\r") == "a\nb\nc");
    CHECK(type(editor, terminal, "\033[A\033[A!\r") == "é界!");
    CHECK(type(editor, terminal, "dropped\003") == "(interrupted)");
    CHECK(type(editor, terminal, "\033[200~a\r\n\tb\rc\r\033[201~d\r") == "a\n\tb\nc\nd");
    const std::string page(3000, 'x');
    CHECK(type(editor, terminal, "\033[200~" + page + "\033[201~\033[A\033[B\r") == page);
    CHECK(type(editor, terminal, "\033[200~never ends\003") == "(interrupted)");
    CHECK(type(editor, terminal, "\004") == "(end)");

    CHECK(type(editor, terminal, "\x7f!\r", "as it was.") == "as it was!");

    editor = {};
    tcgetattr(terminal.program.fd, &after);
    CHECK(after.c_lflag == before.c_lflag);
    CHECK(after.c_iflag == before.c_iflag);
}

TEST_CASE("a paste is one message, with or without brackets, even while an answer is being written") {
    const Channel terminal = open_terminal();
    Editor editor;
    REQUIRE_OK(editor_open(&editor, terminal.program.fd, terminal.program.fd));
    CHECK(type(editor, terminal, "a\\\r\n\tb\r\rc\r") == "a\\\n\tb\n\nc");
    CHECK(type(editor, terminal, "/a\tb\rc|d\r") == "/a\tb\ncd");

    std::string lines, message;
    for (int i = 0; i < 30; i++) {  // more than a terminal holds
        lines += std::string(200, 'x') + "\r";
        message += std::string(200, 'x') + "\n";
    }
    press(terminal, lines + "|\033[200~" + lines + "\033[201~|\r|one\r|two\r|");
    CHECK(output(terminal).empty());  // nothing is echoed into the answer
    CHECK(type(editor, terminal, "") + '\n' == message);
    CHECK(type(editor, terminal, "") == message);
    CHECK(type(editor, terminal, "") == "one");
    CHECK(type(editor, terminal, "") == "two");
}

TEST_CASE("Tab completes a command, and Up brings back what an earlier run was told") {
    const Channel terminal = open_terminal();
    Editor editor;
    REQUIRE_OK(editor_open(&editor, terminal.program.fd, terminal.program.fd));
    editor_remember(editor, "é\nearlier");
    editor_complete_with(editor, [](const std::string&) {
        return std::vector<std::string>{"/retry", "/resume "};
    });
    CHECK(type(editor, terminal, "\033[A\r") == "é\nearlier");
    CHECK(type(editor, terminal, "/\t|\t|t\t|\r") == "/retry");
    CHECK(type(editor, terminal, "r\t|\r") == "r\t");
}

TEST_CASE("a signal interrupts the editor") {
    const Channel terminal = open_terminal();
    Editor editor;
    REQUIRE_OK(editor_open(&editor, terminal.program.fd, terminal.program.fd));
    struct sigaction handler = {}, before = {};
    handler.sa_handler = [](int) {};
    sigaction(SIGUSR1, &handler, &before);
    const auto signal_until_new_line = [&, reader = pthread_self()] {  // one may land before the read
        pollfd drawn{terminal.user.fd, POLLIN, 0};
        for (char byte = 0; byte != '\n';)
            if (poll(&drawn, 1, 20) != 1 || read(drawn.fd, &byte, 1) != 1) pthread_kill(reader, SIGUSR1);
    };
    std::string text;
    CHECK(read_while(editor, terminal, signal_until_new_line, &text) == Input::interrupted);
    sigaction(SIGUSR1, &before, nullptr);
}

TEST_CASE("input that is no terminal is read as plain lines") {
    Channel input = open_pipe();
    send(input.program, "\uFEFFone\\\r\n\nlast");
    input.program = File();
    Editor editor;
    REQUIRE_OK(editor_open(&editor, input.user.fd));
    std::string text;
    for (const char* expected : {"one\\", "", "last"}) {
        CHECK(editor_read(editor, "> ", &text) == Input::line);
        CHECK(text == expected);
    }
    CHECK(editor_read(editor, "> ", &text) == Input::end);
}

}  // namespace spillway
