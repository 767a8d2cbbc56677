// Snapshots on their way to and from the disk. The engine's thread only copies their bytes, a batch at a
// time, and another thread reads and writes the files.
#pragma once

#include <future>

#include "engine/prefix_index.h"

namespace spillway {

// The files of a snapshot, as far as they are known.
struct SnapshotFiles {
    std::vector<Digest> pages = {};
    Digest fixed = {}, logits = {}, record = {};
};

// One snapshot, as the blocks in which it moves: its pages, then its logits, then its fixed block.
struct SnapshotTransfer {
    const Sequence* sequence = nullptr;  // null if there is none in progress
    std::span<float> logits = {};
    SnapshotFiles files = {};
    int64_t first = 0, end = 0;  // the blocks of the last batch
    bool has_begun = false;
    Status status = {};  // once it has ended
};

struct PrefixDisk {
    PrefixFolder folder;  // without a path if the disk is not used
    PrefixIndex index;
    SnapshotTransfer save, load;
    std::vector<Digest> save_hashes;  // the block hashes of what is being saved
    Record save_record;
    std::vector<SnapshotFiles> used;  // snapshots whose files are yet to be touched

    // Until `task` is ready, it owns the buffer, the folder's counts, and the files of its transfer.
    Mapping buffer;
    SnapshotTransfer* task_of = nullptr;
    std::future<Status> task;  // last, as its destructor waits
};

Status disk_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                 int64_t largest_block_bytes, PrefixDisk* disk);

// Both borrow the sequence and the logits until the transfer's `sequence` is null again. A save writes only
// those of `files` that are unknown or gone.
void disk_start_save(PrefixDisk& disk, const Sequence& sequence, std::span<float> logits,
                     SnapshotFiles files);
void disk_start_load(PrefixDisk& disk, const Sequence& sequence, std::span<float> logits,
                     SnapshotFiles files);
void disk_stop_load(PrefixDisk& disk);

SnapshotFiles files_of(const IndexedRecord& record);
// Marks the record as used, so that its files are evicted last.
void disk_note_use(PrefixDisk& disk, const IndexedRecord& record);

// Ends the task in progress, unless that takes over `seconds`, and starts the next; a load goes first. False
// if there was nothing to do.
bool disk_advance(PrefixDisk& disk, double seconds);

}  // namespace spillway
