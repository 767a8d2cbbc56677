// Markdown as lines for a terminal: styled, and wrapped at words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spillway {

struct ScreenLine {
    std::string styled;   // it ends in the plain style
    std::string letters;  // what it says, without styles or spaces
    int width = 0;        // a line of code may be wider than the terminal, so that it is copied whole
};

// `text` must be printable.
std::vector<ScreenLine> lay_out(std::string_view text, int columns);

}  // namespace spillway
