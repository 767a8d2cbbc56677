#include "engine/prefix_index.h"

#include <algorithm>

namespace spillway {

constexpr size_t kMaxRecords = 4096, kMaxPages = 65536;  // which take 16 MB

std::array<Digest, kPageBlocks> page_prefixes(std::span<const Digest> hashes, int64_t page) {
    std::array<Digest, kPageBlocks> prefixes = {};
    const int64_t first = std::min(1 + page * kPageBlocks, std::ssize(hashes));
    std::copy_n(hashes.begin() + first, std::min(kPageBlocks, std::ssize(hashes) - first), prefixes.begin());
    return prefixes;
}

static IndexedPage* add_page(PrefixIndex& index, const Digest& name, IndexedPage* parent,
                             const std::array<Digest, kPageBlocks>& prefixes) {
    const auto [entry, is_new] =
        index.pages.try_emplace(name, IndexedPage{name, parent, parent ? parent->number + 1 : 0, prefixes});
    if (is_new && parent) parent->users++;
    return &entry->second;
}

static void release_page(PrefixIndex& index, IndexedPage* page) {
    while (page) {
        page->users--;
        if (page->users > 0) return;
        const Digest name = page->name;
        page = page->parent;
        index.pages.erase(name);
    }
}

template <class Predicate>
static void remove_records(PrefixIndex& index, const Predicate& goes) {
    index.records.remove_if([&](const IndexedRecord& entry) {
        if (!goes(entry)) return false;
        release_page(index, entry.last_page);
        return true;
    });
}

static void add_record(PrefixIndex& index, const PrefixFolder& folder, const Digest& name,
                       const Record& record, IndexedPage* last_page) {
    last_page->users++;
    remove_records(index, [&](const IndexedRecord& entry) { return entry.name == name; });
    index.records.push_back({name, record, last_page});
    while (index.records.size() > kMaxRecords || index.pages.size() > kMaxPages) {
        drop_record(folder, index.records.front().name);
        release_page(index, index.records.front().last_page);
        index.records.pop_front();
    }
}

void index_add(PrefixIndex& index, const PrefixFolder& folder, const Digest& name, const Record& record,
               std::span<const Digest> pages, std::span<const Digest> hashes) {
    IndexedPage* last = nullptr;
    for (int64_t page = 0; page < std::ssize(pages); page++)
        last = add_page(index, pages[page], last, page_prefixes(hashes, page));
    add_record(index, folder, name, record, last);
}

void index_read(PrefixIndex& index, PrefixFolder& folder, const Digest& name) {
    Record record;
    const Status read = read_record(folder, name, &record);
    if (!read.ok()) return;
    std::vector<std::pair<Digest, BlockHeader>> unknown;  // the last page first
    Digest page = record.last_page;
    while (page != Digest{} && !index.pages.contains(page)) {
        BlockHeader header;
        const Status found = read_header(folder, page, &header);
        if (!found.ok()) return;
        unknown.emplace_back(page, header);
        page = header.parent;
    }
    IndexedPage* last = page == Digest{} ? nullptr : &index.pages.at(page);
    if ((last ? last->number + 1 : 0) + std::ssize(unknown) != ceil_div(record.length, kPageRows)) return;
    for (; !unknown.empty(); unknown.pop_back())
        last = add_page(index, unknown.back().first, last, unknown.back().second.prefixes);
    add_record(index, folder, name, record, last);
}

// value = step(value, page) along a chain from its first page, visiting no page twice in one walk.
template <class Step>
static int64_t fold_chain(const PrefixIndex& index, IndexedPage* page, const Step& step) {
    std::vector<IndexedPage*> unvisited;
    for (; page && page->visit != index.visits; page = page->parent) unvisited.push_back(page);
    int64_t value = page ? page->value : 0;
    for (; !unvisited.empty(); unvisited.pop_back()) {
        value = step(value, *unvisited.back());
        unvisited.back()->visit = index.visits;
        unvisited.back()->value = value;
    }
    return value;
}

void index_remove(PrefixIndex& index, std::vector<Digest> files) {
    if (files.empty()) return;
    std::ranges::sort(files);
    const auto is_lost = [&](const Digest& name) { return std::ranges::binary_search(files, name); };
    const auto count_lost = [&](int64_t lost, const IndexedPage& page) { return lost + is_lost(page.name); };
    index.visits++;
    remove_records(index, [&](const IndexedRecord& entry) {
        return is_lost(entry.name) || is_lost(entry.record.fixed) || is_lost(entry.record.logits) ||
               fold_chain(index, entry.last_page, count_lost) > 0;
    });
}

void index_match(PrefixIndex& index, std::span<const int32_t> prompt) {
    if (index.records.empty()) return;
    const std::vector<Digest> hashes = block_hashes(prompt);
    const auto count_shared = [&](int64_t blocks, const IndexedPage& page) {
        if (blocks < page.number * kPageBlocks) return blocks;
        for (const Digest& prefix : page.prefixes) {
            if (blocks + 1 == std::ssize(hashes) || hashes[blocks + 1] != prefix) break;
            blocks++;
        }
        return blocks;
    };
    index.visits++;
    for (IndexedRecord& entry : index.records) {
        const int64_t length = entry.record.length, whole_blocks = length / kMatchBlockTokens;
        const int64_t blocks = std::min(whole_blocks, fold_chain(index, entry.last_page, count_shared));
        const bool is_prefix = blocks == whole_blocks && length <= std::ssize(prompt) &&
                               prefix_hash(hashes, prompt.first(length)) == entry.record.prefix;
        entry.shared = is_prefix ? length : blocks * kMatchBlockTokens;
    }
}

std::vector<Digest> page_names(const IndexedRecord& record) {
    std::vector<Digest> names(record.last_page->number + 1);
    for (const IndexedPage* page = record.last_page; page; page = page->parent)
        names[page->number] = page->name;
    return names;
}

}  // namespace spillway
