// An answer in Markdown that is drawn as it grows. Later text can change how earlier text looks.
#pragma once

#include "terminal/layout.h"

namespace spillway {

struct DrawnAnswer {
    std::string text;               // printable
    std::vector<ScreenLine> lines;  // as the terminal has them. The cursor is at the end of the last
    size_t fixed_lines = 0;         // how many lie above other output, and cannot be redrawn
};

// What to write to a terminal of that size, so that it shows the answer's text.
std::string redraw(DrawnAnswer& answer, int columns, int rows);

// Call it after other output has been written. The answer resumes below that, repeating its last line.
void interrupt(DrawnAnswer& answer);

}  // namespace spillway
