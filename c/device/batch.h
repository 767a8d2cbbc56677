// The rows of one step, and where their sequences keep state. Decode, prefill and verification are all
// spans packed end to end, without padding.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "format/weight.h"

namespace spillway {

constexpr int64_t kPageRows = 128;

// A span of up to this many rows is *short*. It gives the same bits as feeding its rows one at a time.
constexpr int64_t kShortSpanRows = 16;

// The three kinds of state, as ops address them. Models get them from state/layout.h.
struct Paged {  // [heads, kPageRows / ratio, width] in every page
    int64_t offset_bytes, heads, width;
    Format format;
    int64_t ratio;  // positions for each row; position t sees (t + 1) / ratio rows
};

struct Ring {  // float [rows, width] in the fixed block; position t is row t % rows
    int64_t offset_bytes, rows, width;
};

struct Recurrent {             // in the fixed block
    int64_t offset_bytes;      // float [heads, dim, dim]
    int64_t log_offset_bytes;  // float [heads, log_rows, 3, dim]: updates not yet applied, as a ring
    int64_t heads, dim, log_rows;
};

struct Span {
    int64_t first_row, rows;  // within the batch
    int64_t position;         // of the first row, within its sequence
    int64_t committed;        // recurrent state covers [0, committed); [committed, position) waits in the log
    bool speculative;         // these rows may be rolled back, so they are logged and not applied
    uint8_t* const* pages;    // position t lies in pages[t / kPageRows]
    uint8_t* fixed;
    const int32_t* tokens =
        nullptr;  // the sequence's, by position, on the host. A draft head's rows have none
};

inline uint8_t* cached_row(const Paged& cache, const Span& span, int64_t head, int64_t row) {
    const uint page_rows = uint(kPageRows) / uint(cache.ratio), page = uint(row) / page_rows;
    const int64_t within = head * page_rows + (uint(row) & (page_rows - 1));
    return span.pages[page] + cache.offset_bytes + within * code_bytes(cache.format, cache.width);
}

inline float* ring_row(const Ring& ring, const Span& span, int64_t position) {
    return reinterpret_cast<float*>(span.fixed + ring.offset_bytes) +
           uint(position) % uint(ring.rows) * ring.width;
}

// The scratch memory that the plan has set aside for the indexer, and its layout in this step.
struct IndexerScratch {
    uint8_t* keys;  // room for the keys of every long span's whole context
    float* scores;  // [slice_rows, row_stride]
    int64_t slice_rows, row_stride;
};

struct Batch {
    std::span<const Span> spans;
    std::span<const int32_t> tokens;       // one a row
    std::span<const int32_t> output_rows;  // the rows whose logits are wanted
    IndexerScratch indexer;
    // All spans of the step are short. Otherwise a GPU uses its prefill kernels, which round differently.
    bool is_short = true;
    // For each row, the length of its span before the step was cut into batches. The CPU chooses a row's
    // kernel by that alone, so that the other spans change none of its bits. Empty: all count as short.
    std::span<const int32_t> span_rows = {};
};

}  // namespace spillway
