// Snapshots on disk. A snapshot is a record, which names its last page, its fixed block and its logits, and
// each page names the one before it. Files are named by their SHA-256, so that snapshots share pages and
// damage shows. Tokens appear only as hashes of whole prefixes.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "engine/scheduler.h"

namespace spillway {

using Digest = std::array<uint8_t, 16>;  // the first half of a SHA-256; zeros for none

// Element n is the hash of the first n whole blocks of kMatchBlockTokens.
std::vector<Digest> block_hashes(std::span<const int32_t> tokens);
// The hash of all of `tokens`, given the block hashes of any text that starts with them.
Digest prefix_hash(std::span<const Digest> blocks, std::span<const int32_t> tokens);

constexpr int64_t kPageBlocks = kPageRows / kMatchBlockTokens;

// It precedes the bytes of a page, a fixed block or logits, and its own hash is the file's name.
struct BlockHeader {
    Digest data = {};
    Digest parent = {};                             // of a page: the one before it
    std::array<Digest, kPageBlocks> prefixes = {};  // of a page: the hash at the end of each whole block
};

struct Record {
    int64_t length = 0, committed = 0;
    Digest prefix = {};  // the hash of its tokens
    Digest last_page = {}, fixed = {}, logits = {};
};

// A folder that several models and processes may use at once, and that may also hold unrelated files. Our
// least recently used files are evicted first. Only one thread may use it at a time.
struct PrefixFolder {
    std::string path;
    std::string key;  // begins the names of this model's records
    int64_t max_bytes = 0;
    int64_t used_bytes = 0;  // as of the last count, plus what has been written since
    double counted_seconds = 0;
    std::vector<Digest> lost = {};  // files that were evicted, or found damaged or gone
};

// `identity` must describe everything that the state's bits depend on. `records` gets the names of the
// records with that identity, the oldest first.
Status prefix_folder_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                          PrefixFolder* folder, std::vector<Digest>* records);

// Fails unless a snapshot of so many bytes could stay, with all other files of ours evicted.
Status check_room(const PrefixFolder& folder, int64_t bytes);

// Both write nothing if the file is there. write_block fills in the header's hash of the data.
Status write_block(PrefixFolder& folder, BlockHeader& header, std::string_view data, Digest* name);
Status write_record(PrefixFolder& folder, const Record& record, Digest* name);

// These delete a file that is damaged.
Status read_header(PrefixFolder& folder, const Digest& name, BlockHeader* header);
Status read_block(PrefixFolder& folder, const Digest& name, std::span<char> data);
Status read_record(PrefixFolder& folder, const Digest& name, Record* record);

// These count as a use. False if the file has gone.
bool touch_block(PrefixFolder& folder, const Digest& name);
bool touch_record(PrefixFolder& folder, const Digest& name);

void drop_record(const PrefixFolder& folder, const Digest& name);

}  // namespace spillway
