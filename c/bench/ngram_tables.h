// What it costs that n-gram tables stay on the drive. The same tokens are run twice: with an empty cache of
// rows, and with one that has them all, as if the tables were in RAM.
#pragma once

#include "engine/engine.h"

namespace spillway {

struct NgramTiming {  // medians, in seconds
    double prefill_from_drive = 0, prefill_from_ram = 0;
    double decode_from_drive = 0, decode_from_ram = 0;
    double prompt_reads = 0;  // of the prompt's rows, with nothing else to do
    int64_t prompt_rows = 0;
};

// The plan's cache must hold the rows of the longer of the two runs.
Status bench_ngram_tables(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, NgramTiming* timing);

}  // namespace spillway
