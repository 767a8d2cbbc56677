// What is known of the snapshots on disk: enough to tell what a prompt shares with each.
#pragma once

#include <list>
#include <map>

#include "engine/prefix_files.h"

namespace spillway {

struct IndexedPage {
    Digest name;
    IndexedPage* parent;
    int64_t number;  // of the pages before it
    std::array<Digest, kPageBlocks> prefixes;
    int64_t users = 0;  // records that end in it, and pages that follow it

    int64_t visit = 0, value = 0;  // fold_chain's memo: the last walk, and its result up to here
};

struct IndexedRecord {
    Digest name;
    Record record;
    IndexedPage* last_page;
    int64_t shared = 0;  // tokens, with the prompt that was last matched
};

struct PrefixIndex {
    std::map<Digest, IndexedPage> pages;
    std::list<IndexedRecord> records;  // the least recently used first
    int64_t visits = 0;
};

// `pages` are the record's, in order, and `hashes` the block hashes of its tokens. If the index is then too
// large, its oldest records leave it and the disk.
void index_add(PrefixIndex& index, const PrefixFolder& folder, const Digest& name, const Record& record,
               std::span<const Digest> pages, std::span<const Digest> hashes);
// Adds a record from the disk, unless one of its files is damaged or gone.
void index_read(PrefixIndex& index, PrefixFolder& folder, const Digest& name);
// Takes out every record that needs one of these files.
void index_remove(PrefixIndex& index, std::vector<Digest> files);

// Sets `shared` in each record: whole blocks, or all of a record that the prompt starts with.
void index_match(PrefixIndex& index, std::span<const int32_t> prompt);
std::vector<Digest> page_names(const IndexedRecord& record);

// The part of a text's block hashes that one of its pages holds.
std::array<Digest, kPageBlocks> page_prefixes(std::span<const Digest> hashes, int64_t page);

}  // namespace spillway
