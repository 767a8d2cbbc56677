// The state of sequences: extended, rolled back and forked here, whatever kinds a model declares.
#pragma once

#include <vector>

#include "state/gpu_state.h"
#include "state/layout.h"

namespace spillway {

// Reserved for the whole context at the start, but only pages in use cost memory.
struct PagePool {
    StateLayout layout;
    int64_t context = 0;
    Mapping memory;
    std::vector<int32_t> references;  // for each page
    std::vector<uint8_t*> free_pages;
    int64_t untouched_pages = 0;               // the free ones that have never been used
    void (*on_growth)(void* owner) = nullptr;  // called when state takes more memory, before that is touched
    void* owner = nullptr;
    Mapping fixed_memory;
    std::vector<uint8_t*> free_blocks;  // every open sequence has one

    // The CPU's layers come first, so their state is the start of every page and fixed block. The GPUs hold
    // the rest, whose host memory is reserved but never touched.
    int64_t host_page_bytes = 0, host_fixed_bytes = 0;
    std::vector<GpuState> gpus;
};

// A snapshot shares all its pages with the sequence that it is a prefix of, except the last.
constexpr int64_t page_count(int64_t context, int64_t sequences, int64_t snapshots) {
    return sequences * ceil_div(context, kPageRows) + snapshots;
}

Status page_pool_open(const StateLayout& layout, int64_t context, int64_t pages, int64_t blocks,
                      PagePool* pool);

// Moves the ranges that `state.pages` and `state.blocks` name to that GPU. Every sequence must be empty.
void page_pool_add_gpu(PagePool& pool, GpuState state);

// The span as that GPU's kernels need it. Its list of pages is appended to `pages`, which must have the room.
Span span_on_gpu(const PagePool& pool, const GpuState& state, const Span& span, std::vector<uint8_t*>& pages);

// Gives back the memory of all the state, and from then on keeps it on the host. Every sequence must be
// empty.
void page_pool_clear(PagePool& pool);

// Waits for the pool's GPUs, and says why one is lost, if it is.
Status page_pool_check(const PagePool& pool);

// A snapshot is a sequence too: a fork that is not extended.
struct Sequence {
    PagePool* pool = nullptr;  // borrowed
    std::vector<int32_t> tokens;
    std::vector<uint8_t*> pages;  // shared with forks until one of them appends
    uint8_t* fixed = nullptr;
    int64_t committed = 0;  // ring and recurrent state cannot go back beyond this position

    Sequence() = default;
    Sequence(const Sequence&) = delete;
    ~Sequence();
};

// Fails if as many sequences are open as the pool has fixed blocks.
Status sequence_open(PagePool& pool, Sequence* sequence);

// The free pages that so many more rows would take.
int64_t sequence_new_pages(const Sequence& sequence, int64_t rows);

// Makes room for temporary rows, such as a draft head's. A rewind, even to the present length, frees it.
Status sequence_reserve(Sequence& sequence, int64_t rows, Span* span);

// Makes room for `tokens` and describes them as a span, which the caller must then run. This commits any
// earlier speculative rows.
Status sequence_extend(Sequence& sequence, std::span<const int32_t> tokens, bool speculative, Span* span);

// Keeps the first `length` tokens, and leaves no trace of the rest. False, with nothing changed, if the
// state cannot go back that far; it can always go back to 0.
bool sequence_rewind(Sequence& sequence, int64_t length);
bool sequence_can_rewind(const Sequence& sequence, int64_t length);

// Makes `to` a fork of `from`.
void sequence_copy(Sequence& to, const Sequence& from);

// Copy a page, or a fixed block, between the pool and plain memory, wherever its parts lie. On failure
// the copy is not whole.
Status copy_page(const PagePool& pool, uint8_t* to, const uint8_t* from);
Status copy_fixed_block(const PagePool& pool, uint8_t* to, const uint8_t* from);

}  // namespace spillway
