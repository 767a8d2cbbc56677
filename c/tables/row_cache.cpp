#include "tables/row_cache.h"

#include <algorithm>

namespace spillway {

// Reads are sorted within runs of so many tokens, so that a prompt's first chunk need not wait for its last.
constexpr int64_t kSortedTokens = 2048;

static Weight slots_of(const NgramTable& table, int64_t tokens) {
    const int64_t count = std::min(head_rows(table.heads), tokens * std::ssize(table.heads));
    return {table.parts[0].format, nullptr, nullptr, count, table.parts[0].cols};
}

int64_t row_cache_bytes(std::span<const NgramTable* const> tables, int64_t tokens) {
    constexpr auto kIndexBytes = int64_t(sizeof(RowSlot) + sizeof(RowRead) + sizeof(int32_t));
    int64_t bytes = row_reader_bytes(tables);
    for (const NgramTable* table : tables) {
        const Weight slots = slots_of(*table, tokens);
        bytes += weight_bytes(slots) + slots.rows * kIndexBytes +
                 (tokens * std::ssize(table->heads) + std::ssize(table->classes)) * int64_t(sizeof(int32_t));
    }
    return bytes;
}

static Status open_table(const NgramTable& table, int64_t tokens, TableCache& t) {
    Weight slots = slots_of(table, tokens);
    const int64_t scales_offset = round_up(code_bytes(slots), kCacheLineBytes);
    TRY(map_memory(scales_offset + scale_bytes(slots), &t.memory));
    slots.codes = t.memory.get();
    slots.scales = t.memory.get() + scales_offset;
    if (slots.format == Format::fp8)  // the table's one scale is applied later
        std::fill_n(reinterpret_cast<float*>(t.memory.get() + scales_offset),
                    scale_bytes(slots) / sizeof(float), 1.0f);
    t.target = {&table, slots};
    t.slots.resize(slots.rows);
    t.buckets.assign(slots.rows, -1);
    t.chosen.resize(tokens * table.heads.size());
    return {};
}

Status row_cache_open(const Checkpoint& checkpoint, std::span<const NgramTable* const> tables, int64_t tokens,
                      RowCache* cache) {
    for (const NgramTable* table : tables) TRY(open_table(*table, tokens, cache->tables.emplace_back()));
    return row_reader_open(checkpoint, tables, &cache->reader);
}

void forget_rows(RowCache& cache) {
    reset_reads(cache.reader);
    for (TableCache& t : cache.tables) {
        std::ranges::fill(t.slots, RowSlot{});
        std::ranges::fill(t.buckets, -1);
    }
}

// ---- Slots

static int32_t& bucket_of(TableCache& t, int32_t row) {
    return t.buckets[uint32_t(row) % uint32_t(t.buckets.size())];
}

// The slot that holds the row, which is then protected from reuse during this step; -1 if there is none.
static int32_t keep_slot(TableCache& t, int32_t row, int64_t step) {
    int32_t slot = bucket_of(t, row);
    while (slot >= 0 && t.slots[slot].row != row) slot = t.slots[slot].next;
    if (slot >= 0) t.slots[slot].step = step;
    return slot;
}

static int32_t take_slot(TableCache& t, int32_t row, int64_t step) {
    while (t.slots[t.oldest].step == step) t.oldest = (t.oldest + 1) % int32_t(t.slots.size());
    RowSlot& slot = t.slots[t.oldest];
    if (slot.row >= 0) {
        int32_t* link = &bucket_of(t, slot.row);
        while (*link != t.oldest) link = &t.slots[*link].next;
        *link = slot.next;
    }
    slot = {row, std::exchange(bucket_of(t, row), t.oldest), slot.reads, step};
    return t.oldest;
}

// ---- Requests

// All hits are kept before any miss takes a slot. Until then a miss is noted as the complement of its row.
static void choose_slots(const RowCache& cache, TableCache& t) {
    const NgramTable& table = *t.target.table;
    assert(cache.tokens * table.heads.size() <= t.chosen.size());
    for (const Span& span : cache.spans) {
        for (int64_t i = 0; i < span.rows; i++) {
            int32_t rows[kMaxNgramHeads];
            choose_rows(table, {span.tokens, size_t(span.position + i + 1)}, rows);
            for (size_t head = 0; head < table.heads.size(); head++) {
                const int32_t slot = keep_slot(t, rows[head], cache.step);
                t.chosen[head * cache.tokens + span.first_row + i] = slot >= 0 ? slot : ~rows[head];
            }
        }
    }
}

static void read_misses(RowCache& cache, TableCache& t, int64_t first_token, int64_t tokens) {
    cache.misses.clear();
    int64_t earlier_reads = 0;  // pending into the same slots, prefetched for tokens that never came
    for (size_t head = 0; head < t.target.table->heads.size(); head++) {
        for (int32_t& slot : std::span(t.chosen).subspan(head * cache.tokens + first_token, tokens)) {
            if (slot >= 0) continue;
            const int32_t row = ~slot;
            slot = keep_slot(t, row, cache.step);
            if (slot >= 0) continue;
            slot = take_slot(t, row, cache.step);
            earlier_reads = std::max(earlier_reads, t.slots[slot].reads);
            cache.misses.push_back({&t.target, row, slot});
        }
    }
    if (cache.misses.empty()) return;
    std::ranges::sort(cache.misses, {}, &RowRead::row);
    for (const RowRead& miss : cache.misses) t.slots[miss.slot].reads = ++cache.reads;
    std::ignore = await_reads(cache.reader, earlier_reads);  // a failure stays, for await_rows
    queue_reads(cache.reader, cache.misses);
}

// Appends the spans, and returns the total number of tokens.
static int64_t add_spans(RowCache& cache, std::span<const Span> spans) {
    for (Span span : spans) {
        span.first_row = std::exchange(cache.tokens, cache.tokens + span.rows);
        cache.spans.push_back(span);
    }
    return cache.tokens;
}

void request_rows(RowCache& cache, std::span<const Span> spans, std::span<const Span> upcoming) {
    if (cache.tables.empty()) return;
    if (!await_reads(cache.reader, 0).ok()) forget_rows(cache);  // so that all is tried again
    cache.step++;
    cache.spans.clear();
    cache.tokens = 0;
    const int64_t step_tokens = add_spans(cache, spans), all_tokens = add_spans(cache, upcoming);
    for (const auto& [begin, end] : {std::pair(int64_t(0), step_tokens), {step_tokens, all_tokens}}) {
        for (TableCache& t : cache.tables) {
            if (begin == 0) choose_slots(cache, t);
            for (int64_t first = begin; first < end; first += kSortedTokens)
                read_misses(cache, t, first, std::min(kSortedTokens, end - first));
        }
    }
}

Status await_rows(RowCache& cache, const NgramTable& table, const Span& span, FoundRows* found) {
    const TableCache& t =
        *std::ranges::find(cache.tables, &table, [](const TableCache& some) { return some.target.table; });
    const Span& whole = *std::ranges::find(cache.spans, span.tokens, &Span::tokens);
    *found = {t.target.slots, &t.chosen[whole.first_row + span.position - whole.position], cache.tokens};
    int64_t reads = 0;
    for (size_t head = 0; head < table.heads.size(); head++)
        for (const int32_t slot : std::span(found->chosen + head * cache.tokens, span.rows))
            reads = std::max(reads, t.slots[slot].reads);
    return await_reads(cache.reader, reads);
}

}  // namespace spillway
