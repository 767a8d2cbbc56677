// Snapshots on disk. A snapshot is a record, which lists its tokens and names its blocks: pages, the
// fixed block and logits. Every file is named by its SHA-256, so that snapshots share pages and damage
// shows.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace spillway {

struct Record {
    std::vector<int32_t> tokens;
    int64_t committed = 0;
    std::vector<std::string> pages = {};
    std::string fixed = {}, logits = {};  // empty if there is none
};

// A folder that several models, and processes, may use at once. The files that were used least recently go
// first, and a record that has lost a block is no more than a miss.
struct PrefixFolder {
    std::string path;
    std::string key;  // begins the names of this model's records
    int64_t max_bytes = 0;
    int64_t used_bytes = 0;  // as of the last count, plus what has been written since
    double counted_seconds = 0;
};

// `identity` says all that the state's bits depend on. Gives the names of its records, the oldest first.
Status prefix_folder_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                          PrefixFolder* folder, std::vector<std::string>* records);

// Both write nothing if the file is there. They are for one thread at a time.
Status write_block(PrefixFolder& folder, std::string_view bytes, std::string* name);
Status write_record(PrefixFolder& folder, const Record& record, std::string* name);

// Both delete a file that is damaged.
Status read_block(const PrefixFolder& folder, const std::string& name, int64_t bytes, std::string* data);
Status read_record(const PrefixFolder& folder, const std::string& name, Record* record);

// Counts as a use. False if the file has gone.
bool touch_file(const PrefixFolder& folder, const std::string& name);
void drop_file(const PrefixFolder& folder, const std::string& name);

}  // namespace spillway
