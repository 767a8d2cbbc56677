// Markdown as a flat list of events, which the terminal and the web page each draw in their own way.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spillway {

// `open` and `close` come in pairs around what an element holds.
enum class MarkdownStep { open, close, text };

struct MarkdownEvent {
    MarkdownStep step;
    std::string_view tag = {};  // HTML's name of the element
    // The text; or of an element, a link's address, a code block's language or an ordered list's first
    // number.
    std::string value = {};
};

// CommonMark with GitHub's tables and strikethrough. HTML stays text, every line break is kept, and an image
// is a link. A text with too many elements comes back as one code block.
std::vector<MarkdownEvent> parse_markdown(std::string_view text);

}  // namespace spillway
