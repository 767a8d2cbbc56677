#include "state/sequence.h"

#include <cstring>

namespace spillway {

// Never 0, so that a model without paged state still has distinct pages to count.
static int64_t page_stride(const PagePool& pool) { return std::max(pool.layout.page_bytes, kCacheLineBytes); }

static int32_t& references(PagePool& pool, const uint8_t* page) {
    return pool.references[(page - pool.memory.get()) / page_stride(pool)];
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
    TRY(map_memory(blocks * layout.fixed_bytes, &pool->fixed_memory));
    for (int64_t block = blocks; block-- > 0;)
        pool->free_blocks.push_back(pool->fixed_memory.get() + block * layout.fixed_bytes);
    pool->page_mirror = {pool->memory.get(), pages, layout.page_bytes, layout.page_bytes};
    pool->fixed_mirror = {pool->fixed_memory.get(), blocks, layout.fixed_bytes, layout.fixed_bytes};
    return {};
}

void page_pool_clear(PagePool& pool) {
    assert(pool.free_pages.size() == pool.references.size());
    release_from(pool.memory, 0);
    release_from(pool.fixed_memory, 0);
    pool.untouched_pages = std::ssize(pool.free_pages);
    pool.on_growth = nullptr;
    pool.gpu = nullptr;
    for (Mirror* mirror : {&pool.page_mirror, &pool.fixed_mirror}) mirror->first_byte = mirror->stride_bytes;
}

// The GPU's part is only queued, and a failure of it shows when the GPU is next waited for.
static void start_copy(const PagePool& pool, const Mirror& mirror, uint8_t* to, const uint8_t* from) {
    memcpy(to, from, size_t(mirror.first_byte));
    if (const int64_t bytes = mirror.stride_bytes - mirror.first_byte; bytes > 0)
        pool.gpu->table->layers->copy(pool.gpu->self(), to + mirror.first_byte, from + mirror.first_byte,
                                      bytes);
}

static Status finish_copies(const PagePool& pool) {
    return pool.gpu ? pool.gpu->table->layers->fetch(pool.gpu->self(), {}) : Status{};
}

// A damaged router is reported once, and a lost GPU for ever.
Status page_pool_check(const PagePool& pool) {
    return finish_copies(pool).ok() ? Status{} : finish_copies(pool);
}

Status copy_page(const PagePool& pool, uint8_t* to, const uint8_t* from) {
    start_copy(pool, pool.page_mirror, to, from);
    return finish_copies(pool);
}

Status copy_fixed_block(const PagePool& pool, uint8_t* to, const uint8_t* from) {
    start_copy(pool, pool.fixed_mirror, to, from);
    return finish_copies(pool);
}

static void keep_pages(Sequence& sequence, int64_t count) {
    for (; std::ssize(sequence.pages) > count; sequence.pages.pop_back()) {
        int32_t& left = references(*sequence.pool, sequence.pages.back());
        left--;
        if (left == 0) sequence.pool->free_pages.push_back(sequence.pages.back());
    }
}

static void add_page(Sequence& sequence) {
    PagePool& pool = *sequence.pool;
    sequence.pages.push_back(pool.free_pages.back());
    pool.free_pages.pop_back();
    if (std::ssize(pool.free_pages) < pool.untouched_pages) {
        pool.untouched_pages--;
        if (pool.on_growth) pool.on_growth(pool.owner);
    }
    references(pool, sequence.pages.back()) = 1;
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
    if (copies_last_page(sequence)) {
        const uint8_t* shared = sequence.pages.back();
        keep_pages(sequence, std::ssize(sequence.pages) - 1);
        add_page(sequence);
        start_copy(pool, pool.page_mirror, sequence.pages.back(), shared);
    }
    while (std::ssize(sequence.pages) < ceil_div(end, kPageRows)) add_page(sequence);
    *span = {0, rows, position, sequence.committed, true, sequence.pages.data(), sequence.fixed};
    return {};
}

Status sequence_extend(Sequence& sequence, std::span<const int32_t> tokens, bool speculative, Span* span) {
    assert(!speculative || std::ssize(tokens) <= sequence.pool->layout.speculative_rows);
    TRY(sequence_reserve(sequence, std::ssize(tokens), span));
    span->speculative = speculative;
    sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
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
    start_copy(*to.pool, to.pool->fixed_mirror, to.fixed, from.fixed);
}

}  // namespace spillway
