// The rows of n-gram tables that are in RAM: those of this step and the next, and recent ones. They lie in
// slots as the checkpoint has them, and the oldest slot is reused first.
#pragma once

#include "device/batch.h"
#include "tables/row_reader.h"

namespace spillway {

struct RowSlot {
    int32_t row = -1;
    int32_t next = -1;  // in its bucket
    int64_t reads = 0;  // the slot is filled once this many of the reader's reads have completed
    int64_t step = -1;  // the last step that used it
};

struct TableCache {
    RowTarget target;
    Mapping memory;
    std::vector<RowSlot> slots;
    std::vector<int32_t> buckets;  // the first slot of each, by row
    int32_t oldest = 0;
    // [heads, tokens]: the slots of the step's tokens, and then of upcoming ones.
    std::vector<int32_t> chosen;
};

struct RowCache {
    std::deque<TableCache> tables;
    std::vector<Span> spans;  // of the step, and then upcoming ones; first_row counts through them all
    int64_t tokens = 0, step = 0;
    int64_t reads = 0;  // of rows, that have been queued
    std::vector<RowRead> misses;
    RowReader reader;  // last, since it writes to the slots
};

// The RAM that it takes to hold the rows of so many tokens.
int64_t row_cache_bytes(std::span<const NgramTable* const> tables, int64_t tokens);
Status row_cache_open(const Checkpoint& checkpoint, std::span<const NgramTable* const> tables, int64_t tokens,
                      RowCache* cache);

// Starts to read what a step's spans need, and after that what `upcoming` ones will. Together they must not
// have more tokens than the cache holds.
void request_rows(RowCache& cache, std::span<const Span> spans, std::span<const Span> upcoming);

struct FoundRows {
    Weight slots;
    const int32_t* chosen;  // head h of token t has the slot chosen[h * head_stride + t]
    int64_t head_stride;
};

// Waits for the rows of a span of the step, or of a part of one. They last until the next request.
Status await_rows(RowCache& cache, const NgramTable& table, const Span& span, FoundRows* found);

void forget_rows(RowCache& cache);

}  // namespace spillway
