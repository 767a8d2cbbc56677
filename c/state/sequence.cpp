#include "state/sequence.h"

#include <cstring>

namespace spillway {

// Never 0, so that a model without paged state still has distinct pages to count.
static int64_t page_stride(const PagePool& pool) { return std::max(pool.layout.page_bytes, kCacheLineBytes); }

static int32_t& references(PagePool& pool, const uint8_t* page) {
    return pool.references[(page - pool.memory.get()) / page_stride(pool)];
}

Status page_pool_open(const StateLayout& layout, int64_t context, int64_t pages, PagePool* pool) {
    assert(layout.tentative_rows <= kShortSpanRows);
    pool->layout = layout;
    pool->context = context;
    TRY(map_memory(pages * page_stride(*pool), &pool->memory));
    pool->references.assign(pages, 0);
    pool->untouched_pages = pages;
    for (int64_t page = pages; page-- > 0;)
        pool->free_pages.push_back(pool->memory.get() + page * page_stride(*pool));
    return {};
}

static void keep_pages(Sequence& sequence, int64_t count) {
    for (; std::ssize(sequence.pages) > count; sequence.pages.pop_back())
        if (--references(*sequence.pool, sequence.pages.back()) == 0)
            sequence.pool->free_pages.push_back(sequence.pages.back());
}

static void add_page(Sequence& sequence) {
    PagePool& pool = *sequence.pool;
    sequence.pages.push_back(pool.free_pages.back());
    pool.free_pages.pop_back();
    pool.untouched_pages = std::min(pool.untouched_pages, std::ssize(pool.free_pages));
    references(pool, sequence.pages.back()) = 1;
}

Sequence::~Sequence() { keep_pages(*this, 0); }

Status sequence_open(PagePool& pool, Sequence* sequence) {
    sequence->pool = &pool;
    sequence->tokens.reserve(pool.context);
    sequence->pages.reserve(ceil_div(pool.context, kPageRows));
    return map_memory(pool.layout.fixed_bytes, &sequence->fixed);
}

Status sequence_extend(Sequence& sequence, std::span<const int32_t> tokens, bool tentative, Span* span) {
    PagePool& pool = *sequence.pool;
    const int64_t position = std::ssize(sequence.tokens), end = position + std::ssize(tokens);
    assert(!tentative || std::ssize(tokens) <= pool.layout.tentative_rows);
    if (end > pool.context)
        return fail("%ld tokens do not fit the context of %ld; raise --context", end, pool.context);

    const bool last_is_shared = position % kPageRows != 0 && references(pool, sequence.pages.back()) > 1;
    const int64_t pages = ceil_div(end, kPageRows);
    if (pages - std::ssize(sequence.pages) + last_is_shared > std::ssize(pool.free_pages))
        return fail("the sequences in progress have used all the memory planned for them");
    if (last_is_shared) {
        const uint8_t* shared = sequence.pages.back();
        keep_pages(sequence, std::ssize(sequence.pages) - 1);
        add_page(sequence);
        memcpy(sequence.pages.back(), shared, size_t(pool.layout.page_bytes));
    }
    while (std::ssize(sequence.pages) < pages) add_page(sequence);

    *span = {0,
             std::ssize(tokens),
             position,
             sequence.folded,
             tentative,
             sequence.pages.data(),
             sequence.fixed.get()};
    sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
    sequence.folded = tentative ? position : end;
    return {};
}

bool sequence_rewind(Sequence& sequence, int64_t length) {
    assert(length <= std::ssize(sequence.tokens));
    if (length > 0 && length < sequence.folded && sequence.pool->layout.fixed_bytes > 0) return false;
    sequence.tokens.resize(length);
    sequence.folded = std::min(sequence.folded, length);
    keep_pages(sequence, ceil_div(length, kPageRows));
    return true;
}

void sequence_copy(Sequence& to, const Sequence& from) {
    assert(to.pool == from.pool && &to != &from);
    keep_pages(to, 0);
    to.pages = from.pages;
    for (const uint8_t* page : to.pages) references(*to.pool, page)++;
    to.tokens = from.tokens;
    to.folded = from.folded;
    memcpy(to.fixed.get(), from.fixed.get(), size_t(to.pool->layout.fixed_bytes));
}

}  // namespace spillway
