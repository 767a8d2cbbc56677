// A model declares the state that it carries from token to token, and gets handles for its ops.
#pragma once

#include "base/memory.h"
#include "device/batch.h"

namespace spillway {

struct StateLayout {
    Format cache_format = Format::f16;
    int64_t speculative_rows = 0;  // the longest span that can be rolled back, at most kShortSpanRows
    int64_t page_bytes = 0;        // kPageRows positions of every paged cache
    int64_t fixed_bytes = 0;       // every ring and recurrent state

    bool with_draft_head = false;   // the model binds its draft head, if it has one
    int64_t hint_bytes = 0;         // the part of fixed_bytes that affects only the quality of drafts
    bool revises_last_row = false;  // a step also writes to the page of the position before its first
};

inline bool rewinds_anywhere(const StateLayout& layout) { return layout.fixed_bytes == layout.hint_bytes; }

inline int64_t append_block(int64_t& total_bytes, int64_t bytes) {
    return std::exchange(total_bytes, total_bytes + round_up(bytes, kCacheLineBytes));
}

// A row for every `ratio` positions, only ever appended.
inline Paged declare_paged(StateLayout& layout, int64_t heads, int64_t width, int64_t ratio = 1) {
    assert(kPageRows % ratio == 0);
    const int64_t bytes = heads * (kPageRows / ratio) * code_bytes(layout.cache_format, width);
    return {append_block(layout.page_bytes, bytes), heads, width, layout.cache_format, ratio};
}

// The last `look_back` rows, with room for speculative ones so that those overwrite nothing still needed.
inline Ring declare_ring(StateLayout& layout, int64_t look_back, int64_t width) {
    const int64_t rows = look_back + layout.speculative_rows;
    return {append_block(layout.fixed_bytes, code_bytes(Format::f32, rows * width)), rows, width};
}

// The hidden state of the last position, which a draft head starts from.
inline Ring declare_hint(StateLayout& layout, int64_t width) {
    const Ring ring = declare_ring(layout, 1, width);
    layout.hint_bytes += layout.fixed_bytes - ring.offset_bytes;
    return ring;
}

// One square matrix for each head, which every position rewrites. It is too large to copy for each draft, so
// speculative rows log their updates, and the next span applies those that were accepted. The log has room
// for two spans, since one block of a kernel may still read the last span's while another writes the next
// one's.
inline Recurrent declare_recurrent(StateLayout& layout, int64_t heads, int64_t dim) {
    const int64_t state = append_block(layout.fixed_bytes, code_bytes(Format::f32, heads * dim * dim));
    const int64_t log_rows = 2 * layout.speculative_rows;
    const int64_t log = append_block(layout.fixed_bytes, code_bytes(Format::f32, heads * log_rows * 3 * dim));
    return {state, log, heads, dim, log_rows};
}

}  // namespace spillway
