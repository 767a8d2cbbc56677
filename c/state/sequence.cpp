#include "state/sequence.h"

#include <cstring>

namespace spillway {

// Never 0, so that a model without paged state still has distinct pages to count.
static int64_t page_stride(const PagePool& pool) { return std::max(pool.layout.page_bytes, kCacheLineBytes); }

static int64_t block_stride(const PagePool& pool) {
    return std::max(pool.layout.fixed_bytes, kCacheLineBytes);
}

// Its number, or -1 for memory that is not the pool's.
static int64_t number_in(const Mapping& memory, int64_t stride_bytes, const uint8_t* address) {
    const uintptr_t offset = uintptr_t(address) - uintptr_t(memory.get());
    return offset < uintptr_t(memory.get_deleter().bytes) ? int64_t(offset) / stride_bytes : -1;
}

static int64_t page_number(const PagePool& pool, const uint8_t* page) {
    return number_in(pool.memory, page_stride(pool), page);
}

static int64_t block_number(const PagePool& pool, const uint8_t* block) {
    return number_in(pool.fixed_memory, block_stride(pool), block);
}

static int32_t& references(PagePool& pool, const uint8_t* page) {
    return pool.references[page_number(pool, page)];
}

Status page_pool_open(const StateLayout& layout, int64_t context, int64_t pages, int64_t blocks,
                      PagePool* pool) {
    assert(layout.speculative_rows <= kShortSpanRows);
    pool->layout = layout;
    pool->context = context;
    TRY(map_memory(pages * page_stride(*pool), &pool->memory));
    pool->references.assign(pages, 0);
    pool->untouched_pages = pages;
    for (int64_t page = pages; page-- > 0;)
        pool->free_pages.push_back(pool->memory.get() + page * page_stride(*pool));
    TRY(map_memory(blocks * block_stride(*pool), &pool->fixed_memory));
    for (int64_t block = blocks; block-- > 0;)
        pool->free_blocks.push_back(pool->fixed_memory.get() + block * block_stride(*pool));
    page_pool_clear(*pool);
    return {};
}

void page_pool_add_gpu(PagePool& pool, GpuState state) {
    state.pages.addresses.resize(pool.references.size());
    state.blocks.addresses.resize(pool.fixed_memory.get_deleter().bytes / block_stride(pool));
    pool.host_page_bytes = std::min(pool.host_page_bytes, state.pages.first_byte);
    pool.host_fixed_bytes = std::min(pool.host_fixed_bytes, state.blocks.first_byte);
    pool.gpus.push_back(std::move(state));
}

// Ops add their offsets within the whole page or block, so the address is where that would begin.
static uint8_t* origin_of(const StatePart& part, int64_t number) {
    return part.addresses[number] ? part.addresses[number] - part.first_byte : nullptr;
}

Span span_on_gpu(const PagePool& pool, const GpuState& state, const Span& span,
                 std::vector<uint8_t*>& pages) {
    const int64_t count = ceil_div(span.position + span.rows, kPageRows);
    assert(pages.size() + count <= pages.capacity());
    Span placed = span;
    placed.pages = pages.data() + pages.size();
    placed.fixed = origin_of(state.blocks, block_number(pool, span.fixed));
    for (const uint8_t* page : std::span(span.pages, count))
        pages.push_back(origin_of(state.pages, page_number(pool, page)));
    return placed;
}

void page_pool_clear(PagePool& pool) {
    assert(pool.free_pages.size() == pool.references.size());
    release_from(pool.memory, 0);
    release_from(pool.fixed_memory, 0);
    pool.untouched_pages = std::ssize(pool.free_pages);
    pool.on_growth = nullptr;
    pool.host_page_bytes = pool.layout.page_bytes;
    pool.host_fixed_bytes = pool.layout.fixed_bytes;
    pool.gpus.clear();
}

// The GPUs' parts are only queued, and a failure shows when they are next waited for.
static void start_copy(const PagePool& pool, StatePart GpuState::*kind, uint8_t* to, const uint8_t* from) {
    const bool is_page = kind == &GpuState::pages;
    memcpy(to, from, size_t(is_page ? pool.host_page_bytes : pool.host_fixed_bytes));
    for (const GpuState& state : pool.gpus) {
        const StatePart& part = state.*kind;
        const auto locate = [&](const uint8_t* whole) {
            const int64_t number = is_page ? page_number(pool, whole) : block_number(pool, whole);
            return number < 0 ? const_cast<uint8_t*>(whole) + part.first_byte : part.addresses[number];
        };
        if (part.bytes > 0 && locate(to) && locate(from))
            state.gpu->table->layers->copy(state.gpu->self(), locate(to), locate(from), part.bytes);
    }
}

Status page_pool_check(const PagePool& pool) {
    for (const GpuState& state : pool.gpus) {
        TRY(state.failure);
        TRY(state.gpu->table->layers->check(state.gpu->self()));
    }
    return {};
}

Status copy_page(const PagePool& pool, uint8_t* to, const uint8_t* from) {
    start_copy(pool, &GpuState::pages, to, from);
    return page_pool_check(pool);
}

Status copy_fixed_block(const PagePool& pool, uint8_t* to, const uint8_t* from) {
    start_copy(pool, &GpuState::blocks, to, from);
    return page_pool_check(pool);
}

static void acquire_on_gpus(PagePool& pool, StatePart GpuState::*kind, int64_t number, bool has_grown) {
    for (GpuState& state : pool.gpus) has_grown |= acquire(state, state.*kind, number);
    if (has_grown && pool.on_growth) pool.on_growth(pool.owner);
}

static void release_on_gpus(PagePool& pool, StatePart GpuState::*kind, int64_t number) {
    for (GpuState& state : pool.gpus) release(state, state.*kind, number);
}

static void release_page(PagePool& pool, uint8_t* page) {
    int32_t& left = references(pool, page);
    left--;
    if (left > 0) return;
    pool.free_pages.push_back(page);
    release_on_gpus(pool, &GpuState::pages, page_number(pool, page));
}

// A sequence's fixed block takes VRAM only while the sequence has pages.
static void keep_pages(Sequence& sequence, int64_t count) {
    for (; std::ssize(sequence.pages) > count; sequence.pages.pop_back())
        release_page(*sequence.pool, sequence.pages.back());
    if (count == 0 && sequence.pool)
        release_on_gpus(*sequence.pool, &GpuState::blocks, block_number(*sequence.pool, sequence.fixed));
}

static uint8_t* new_page(PagePool& pool) {
    uint8_t* page = pool.free_pages.back();
    pool.free_pages.pop_back();
    const bool is_untouched = std::ssize(pool.free_pages) < pool.untouched_pages;
    if (is_untouched) pool.untouched_pages--;
    references(pool, page) = 1;
    acquire_on_gpus(pool, &GpuState::pages, page_number(pool, page), is_untouched);
    return page;
}

static void acquire_block(const Sequence& sequence) {
    acquire_on_gpus(*sequence.pool, &GpuState::blocks, block_number(*sequence.pool, sequence.fixed), false);
}

Sequence::~Sequence() {
    keep_pages(*this, 0);
    if (pool) pool->free_blocks.push_back(fixed);
}

Status sequence_open(PagePool& pool, Sequence* sequence) {
    assert(!sequence->pool);
    if (pool.free_blocks.empty()) return fail("more sequences are open than memory was planned for");
    sequence->pool = &pool;
    sequence->fixed = pool.free_blocks.back();
    pool.free_blocks.pop_back();
    sequence->tokens.reserve(pool.context);
    sequence->pages.reserve(ceil_div(pool.context, kPageRows));
    return {};
}

static bool copies_last_page(const Sequence& sequence) {
    PagePool& pool = *sequence.pool;
    const int64_t position = std::ssize(sequence.tokens);
    const bool writes = position % kPageRows != 0 || (position > 0 && pool.layout.revises_last_row);
    return writes && references(pool, sequence.pages.back()) > 1;
}

int64_t sequence_new_pages(const Sequence& sequence, int64_t rows) {
    return ceil_div(std::ssize(sequence.tokens) + rows, kPageRows) - std::ssize(sequence.pages) +
           copies_last_page(sequence);
}

Status sequence_reserve(Sequence& sequence, int64_t rows, Span* span) {
    PagePool& pool = *sequence.pool;
    const int64_t position = std::ssize(sequence.tokens), end = position + rows;
    if (end > pool.context)
        return fail("%ld tokens do not fit the context of %ld; raise --context", end, pool.context);
    if (sequence_new_pages(sequence, rows) > std::ssize(pool.free_pages))
        return fail("the sequences in progress have used all the memory planned for them");
    acquire_block(sequence);
    if (copies_last_page(sequence)) {
        uint8_t* shared = std::exchange(sequence.pages.back(), new_page(pool));
        start_copy(pool, &GpuState::pages, sequence.pages.back(), shared);
        release_page(pool, shared);
    }
    while (std::ssize(sequence.pages) < ceil_div(end, kPageRows)) sequence.pages.push_back(new_page(pool));
    *span = {0, rows, position, sequence.committed, true, sequence.pages.data(), sequence.fixed};
    return {};
}

Status sequence_extend(Sequence& sequence, std::span<const int32_t> tokens, bool speculative, Span* span) {
    assert(!speculative || std::ssize(tokens) <= sequence.pool->layout.speculative_rows);
    TRY(sequence_reserve(sequence, std::ssize(tokens), span));
    span->speculative = speculative;
    sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
    span->tokens = sequence.tokens.data();
    sequence.committed = speculative ? span->position : std::ssize(sequence.tokens);
    return {};
}

bool sequence_can_rewind(const Sequence& sequence, int64_t length) {
    return length == 0 || length >= sequence.committed || rewinds_anywhere(sequence.pool->layout);
}

bool sequence_rewind(Sequence& sequence, int64_t length) {
    assert(length <= std::ssize(sequence.tokens));
    if (!sequence_can_rewind(sequence, length)) return false;
    sequence.tokens.resize(length);
    sequence.committed = std::min(sequence.committed, length);
    keep_pages(sequence, ceil_div(length, kPageRows));
    return true;
}

void sequence_copy(Sequence& to, const Sequence& from) {
    assert(to.pool == from.pool && &to != &from);
    keep_pages(to, 0);
    to.pages = from.pages;
    for (const uint8_t* page : to.pages) references(*to.pool, page)++;
    to.tokens = from.tokens;
    to.committed = from.committed;
    if (!to.pages.empty()) acquire_block(to);
    start_copy(*to.pool, &GpuState::blocks, to.fixed, from.fixed);
}

}  // namespace spillway
