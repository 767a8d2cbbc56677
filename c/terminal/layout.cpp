#include "terminal/layout.h"

#include <utf8proc.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "base/unicode.h"
#include "text/markdown.h"

namespace spillway {

namespace {

enum Style { kBold = 1, kDim = 2, kItalic = 4, kUnderlined = 8, kStruck = 16, kCode = 32 };

struct Glyph {
    std::string_view bytes;
    int width, style;
};

using Glyphs = std::vector<Glyph>;
using Row = std::vector<Glyphs>;  // of a table

// What a quote or an item of a list puts before its lines.
struct Margin {
    std::string first, others;
};

struct Layout {
    int columns;
    std::vector<ScreenLine> lines = {};
    Glyphs text = {};               // of the open block or cell
    std::vector<int> styles = {0};  // of the open elements
    std::vector<Margin> margins = {};
    std::vector<int64_t> numbers = {};  // of each open list's next item; -1 for bullets
    std::vector<Row> table = {};
    bool wants_gap = false;
};

}  // namespace

static void append(Glyphs& glyphs, std::string_view text, int style) {
    while (!text.empty()) {
        const auto [c, bytes] = first_character(text);
        glyphs.push_back({text.substr(0, bytes), c == '\t' ? 1 : utf8proc_charwidth(c), style});
        text.remove_prefix(bytes);
    }
}

static int width_of(std::span<const Glyph> glyphs) {
    return std::accumulate(glyphs.begin(), glyphs.end(), 0,
                           [](int sum, const Glyph& g) { return sum + g.width; });
}

static std::string escape_for(int style) {
    constexpr const char* kParameters[] = {";1", ";2", ";3", ";4", ";9", ";36"};
    std::string escape = "\033[0";
    for (size_t bit = 0; bit < std::size(kParameters); bit++)
        if (style >> bit & 1) escape += kParameters[bit];
    return escape + 'm';
}

// Deep nesting must leave room for the text.
static Glyphs margin_of(const Layout& l) {
    Glyphs glyphs;
    for (const Margin& margin : l.margins)
        if (2 * std::ssize(glyphs) < l.columns) append(glyphs, margin.first, kDim);
    return glyphs;
}

static void add_line(Layout& l, std::span<const Glyph> text) {
    constexpr int kTabStop = 8;
    if (std::exchange(l.wants_gap, false)) l.lines.emplace_back();
    ScreenLine& line = l.lines.emplace_back();
    Glyphs glyphs = margin_of(l);
    glyphs.insert(glyphs.end(), text.begin(), text.end());
    int style = 0;
    for (const Glyph& glyph : glyphs) {
        if (glyph.style != style) line.styled += escape_for(glyph.style);
        style = glyph.style;
        line.styled += glyph.bytes;
        if (glyph.bytes != " ") line.letters += glyph.bytes;
        line.width += glyph.bytes == "\t" ? kTabStop - line.width % kTabStop : glyph.width;
    }
    if (style != 0) line.styled += escape_for(0);
    for (Margin& margin : l.margins) margin.first = margin.others;
}

// A line ends at a newline, else after its last word that fits, else where it is full.
static std::vector<std::span<const Glyph>> wrap(std::span<const Glyph> text, int room) {
    std::vector<std::span<const Glyph>> lines;
    while (!text.empty()) {
        size_t end = 0, last_space = 0;
        for (int width = 0; end < text.size() && text[end].bytes != "\n"; end++) {
            if (text[end].bytes == " ") last_space = end;
            width += text[end].width;
            if (width <= room || end == 0) continue;
            if (last_space > 0) end = last_space;
            break;
        }
        lines.push_back(text.first(end));
        const bool is_at_gap = end < text.size() && (text[end].bytes == " " || text[end].bytes == "\n");
        text = text.subspan(end + is_at_gap);
    }
    return lines;
}

static int room_of(const Layout& l) { return l.columns - width_of(margin_of(l)); }

static void end_text(Layout& l, int room) {
    for (const std::span<const Glyph> line : wrap(l.text, room)) add_line(l, line);
    l.text.clear();
}

// The widest columns give way until the table fits.
static std::vector<int> column_widths(const std::vector<Row>& table, int room, int gap) {
    std::vector<int> widths(table[0].size(), 1);
    for (const Row& row : table)
        for (size_t i = 0; i < std::min(row.size(), widths.size()); i++)
            widths[i] = std::max(widths[i], std::min(room, width_of(row[i])));
    int excess = std::accumulate(widths.begin(), widths.end(), gap * int(widths.size() - 1)) - room;
    for (; excess > 0 && std::ranges::max(widths) > 2; excess--) --*std::ranges::max_element(widths);
    return widths;
}

static void end_table(Layout& l) {
    constexpr int kGap = 2;
    const std::vector<int> widths = column_widths(l.table, room_of(l), kGap);
    for (const Row& row : l.table) {
        std::vector<Glyphs> lines(1);
        for (int i = 0, start = 0; i < std::ssize(row) && i < std::ssize(widths); i++) {
            const std::vector<std::span<const Glyph>> cell = wrap(row[i], widths[i]);
            lines.resize(std::max(lines.size(), cell.size()));
            for (size_t n = 0; n < cell.size(); n++) {
                lines[n].insert(lines[n].end(), std::max(0, start - width_of(lines[n])), {" ", 1, 0});
                lines[n].insert(lines[n].end(), cell[n].begin(), cell[n].end());
            }
            start += widths[i] + kGap;
        }
        for (const Glyphs& line : lines) add_line(l, line);
    }
    l.table.clear();
}

static bool is_heading(std::string_view tag) { return tag[0] == 'h' && tag != "hr"; }

static int style_of(std::string_view tag) {
    if (tag == "th" || tag == "h1") return kBold | kUnderlined;
    if (tag == "strong" || is_heading(tag)) return kBold;
    if (tag == "code" || tag == "pre") return kCode;
    return tag == "em" ? kItalic : tag == "a" ? kUnderlined : tag == "del" ? kStruck : 0;
}

static bool is_block(std::string_view tag) {
    constexpr std::string_view kBlocks[] = {"p", "pre", "blockquote", "ul", "ol", "li", "hr", "table"};
    return is_heading(tag) || std::ranges::count(kBlocks, tag) > 0;
}

// Blocks within a list get no blank line between them, so its earlier lines do not move as it grows.
static void open_element(Layout& l, const MarkdownEvent& e) {
    if (is_block(e.tag)) end_text(l, room_of(l));
    l.styles.push_back(l.styles.back() | style_of(e.tag));
    if (e.tag == "blockquote") l.margins.push_back({"│ ", "│ "});
    if (e.tag == "ul" || e.tag == "ol") l.numbers.push_back(e.tag == "ul" ? -1 : std::stoll(e.value));
    if (e.tag == "tr") l.table.emplace_back();
    if (e.tag == "hr") l.text.assign(std::max(1, room_of(l)), {"─", 1, kDim});
    if (e.tag != "li") return;
    int64_t& number = l.numbers.back();
    const std::string mark = number < 0 ? "• " : std::to_string(number++) + ". ";
    l.margins.push_back({mark, std::string(number < 0 ? 2 : mark.size(), ' ')});
}

static void close_element(Layout& l, const MarkdownEvent& e, const MarkdownEvent& before) {
    l.styles.pop_back();
    if (e.tag == "a" && before.value != e.value)
        for (const std::string_view part : {std::string_view(" ("), std::string_view(e.value), {")"}})
            append(l.text, part, kDim);
    if (e.tag == "th" || e.tag == "td") l.table.back().push_back(std::exchange(l.text, {}));
    if (!is_block(e.tag)) return;
    end_text(l, e.tag == "pre" ? INT32_MAX : room_of(l));
    if (e.tag == "table") end_table(l);
    if (e.tag == "li" && l.margins.back().first != l.margins.back().others) add_line(l, {});
    if (e.tag == "li" || e.tag == "blockquote") l.margins.pop_back();
    if (e.tag == "ul" || e.tag == "ol") l.numbers.pop_back();
    l.wants_gap |= l.numbers.empty() && !l.lines.empty();
}

std::vector<ScreenLine> lay_out(std::string_view text, int columns) {
    const std::vector<MarkdownEvent> events = parse_markdown(text);
    Layout l = {columns};
    for (size_t i = 0; i < events.size(); i++) {
        const MarkdownEvent& event = events[i];
        if (event.step == MarkdownStep::text) append(l.text, event.value, l.styles.back());
        if (event.step == MarkdownStep::open) open_element(l, event);
        if (event.step == MarkdownStep::close) close_element(l, event, events[i - 1]);
    }
    return std::move(l.lines);
}

}  // namespace spillway
