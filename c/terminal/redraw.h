// An answer in Markdown that is drawn as it grows. Later text can change how earlier text looks.
#pragma once

#include "terminal/layout.h"

namespace spillway {

struct DrawnAnswer {
    std::string text;               // printable
    std::vector<ScreenLine> lines;  // as the terminal has them. The cursor is at the end of the last
    size_t fixed_lines = 0;         // the first so many lie above other output
};

// What to write to a terminal of that size, so that it shows the answer's text.
std::string redraw(DrawnAnswer& answer, int columns, int rows);

// Other output has been put on a new line. The answer goes on below it, with its last line again.
void interrupt(DrawnAnswer& answer);

}  // namespace spillway
