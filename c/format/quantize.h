// Making q8 and q4 weights, which only a user's --dense-format or --expert-format asks for.
#pragma once

#include "format/weight.h"

namespace spillway {

// Writes one row of `from` in the format `to`. Each group gets the scale with the least squared error among
// those tried; one that is not finite stays so.
void quantize_row(const Weight& from, int64_t row, Format to, uint8_t* codes, uint8_t* scales);

}  // namespace spillway
