// The codebooks of the IQ formats, as quant_decoders.h indexes them.
#pragma once

#include <cstdint>

namespace spillway {

constexpr int kCodebookEntries = 4608;

// One entry is left over, so that any can be read as the low half of a word.
alignas(64) inline constexpr uint16_t kCodebooks[kCodebookEntries + 1] = {
#include "format/codebooks.inc"
};

}  // namespace spillway
