#include <algorithm>

#include "base/random.h"
#include "support.h"
#include "terminal/redraw.h"
#include "text/markdown.h"

namespace spillway {
namespace {

// A terminal that knows the few sequences which `redraw` writes. Each of its characters takes one column.
struct Screen {
    size_t columns, rows;
    std::vector<std::vector<std::string>> lines = {{}};  // those that have scrolled off too
    size_t row = 0, top = 0;

    void new_line() {
        lines.resize(++row + 1);
        top = std::max(top, lines.size() - std::min(rows, lines.size()));
    }

    void write(std::string_view text) {
        for (size_t at = 0; at < text.size(); at++) {
            if (text[at] == '\033') {
                const size_t start = at + 2;
                at = text.find_first_of("mAJ", start);
                if (text[at] == 'A') row -= std::min<size_t>(row - top, atoi(&text[start]));
                if (text[at] == 'J') lines.resize(row + 1);
                if (text[at] == 'J') lines[row].clear();
            } else if (text[at] == '\n') {
                new_line();
            } else if ((text[at] & 0xc0) == 0x80) {
                lines[row].back() += text[at];
            } else if (text[at] != '\r') {
                if (lines[row].size() == columns) new_line();
                lines[row].emplace_back(1, text[at]);
            }
        }
    }

    std::string text() const {
        std::string all;
        for (const std::vector<std::string>& line : lines) {
            for (const std::string& character : line) all += character;
            all += '\n';
        }
        return all;
    }
};

std::string shown(const std::string& markdown, int columns) {
    Screen screen = {size_t(columns), 1000};
    DrawnAnswer answer = {markdown};
    screen.write(redraw(answer, columns, 1000));
    return screen.text();
}

constexpr const char* kAnswer = R"(# A title

Some **bold** words and `code`, which are too long for one line.
<b>tags</b> stay, as [links](http://a.b) do.

3. three
4. four, which wraps around
   - within

> quoted

```c
if (a_rather_long_name) {
    x *= *y;
}
```

| name | what it does |
|---|---|
| a | something that needs two lines |
)";

}  // namespace

TEST_CASE("Markdown is wrapped at words, and code is left for the terminal to wrap") {
    CHECK(shown(kAnswer, 24) == R"(A title

Some bold words and
code, which are too long
for one line.
<b>tags</b> stay, as
links (http://a.b) do.

3. three
4. four, which wraps
   around
   • within

│ quoted

if (a_rather_long_name) 
{
    x *= *y;
}

name  what it does
a     something that
      needs two lines
)");
    CHECK(lay_out("a **b `c`**", 80)[0].styled == "a \033[0;1mb \033[0;1;36mc\033[0m");
    CHECK(lay_out("世界世界世", 5).size() == 3);
}

TEST_CASE("an answer looks the same in whatever pieces it comes") {
    for (uint64_t seed = 0; seed < 40; seed++) {
        const int columns = 12 + int(seed);
        Screen screen = {size_t(columns), 60};
        DrawnAnswer answer;
        for (std::string_view rest = kAnswer; !rest.empty();) {
            const size_t bytes = std::min<size_t>(rest.size(), 1 + random_bits(seed, rest.size()) % 6);
            answer.text += rest.substr(0, bytes);
            rest.remove_prefix(bytes);
            screen.write(redraw(answer, columns, 60));
        }
        CHECK(screen.text() == shown(kAnswer, columns));
    }
}

TEST_CASE("no word is lost on a small screen, or when other output comes between") {
    constexpr const char* kMarks[] = {" ",  " ", " ",    "\n",      "\n\n", " *",
                                      "* ", "`", "\n- ", "\n```\n", "\n> ", "\n---\n"};
    for (uint64_t seed = 0; seed < 100; seed++) {
        Screen screen = {20, 3};
        DrawnAnswer answer;
        for (int word = 0; word < 60; word++) {
            answer.text += strf("w%dx%s", word, kMarks[random_bits(seed, word) % std::size(kMarks)]);
            screen.write(redraw(answer, 20, 3));
            if (word != 30) continue;
            screen.write("\nnotice\n");
            interrupt(answer);
        }
        std::string seen = screen.text(), wanted = shown(answer.text, 20);
        for (std::string* text : {&seen, &wanted}) std::erase(*text, '\n');
        CHECK(seen.find("notice") != seen.npos);
        for (int word = 0; word < 60; word++) {
            const std::string name = strf("w%dx", word);
            REQUIRE((seen.find(name) != seen.npos || wanted.find(name) == wanted.npos));
        }
    }
}

TEST_CASE("Markdown that would make too many elements stays text") {
    const std::string deep(300'000, '>');
    const std::vector<MarkdownEvent> events = parse_markdown(deep);
    CHECK((events.size() == 3 && events[1].value == deep));
    CHECK(lay_out(std::string(500, '>').append(" a"), 40).back().width <= 40);
}

}  // namespace spillway
