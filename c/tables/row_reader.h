// Threads that read rows of n-gram tables, in the order in which they were asked for.
#pragma once

#include <atomic>
#include <map>

#include "store/small_reads.h"
#include "tables/table.h"

namespace spillway {

constexpr int kRowThreads = 8;

struct RowTarget {  // a table, and a matrix of its format that takes its rows
    const NgramTable* table;
    Weight slots;
};

struct RowRead {
    const RowTarget* target;
    int32_t row, slot;
};

// Reads are numbered from 0, as they are queued.
struct RowReader {
    std::map<const uint8_t*, Source> sources;  // by the address of their mappings
    std::vector<std::thread> threads;

    std::mutex mutex;  // of what follows
    std::condition_variable has_work, progressed;
    std::deque<RowRead> queue;
    int64_t taken = 0;
    std::set<int64_t> in_flight;     // the first of each thread's reads
    std::atomic<int64_t> ended = 0;  // all reads before this one have; it may be read without the mutex
    Status failure;
    bool stopping = false;

    ~RowReader();
};

// Of RAM, without the queue.
int64_t row_reader_bytes(std::span<const NgramTable* const> tables);

// Borrows the shards.
Status row_reader_open(const Checkpoint& checkpoint, std::span<const NgramTable* const> tables,
                       RowReader* reader);

void queue_reads(RowReader& reader, std::span<const RowRead> reads);
// Waits for the first `count` reads. Once any has failed, so does this, until the reader is reset.
Status await_reads(RowReader& reader, int64_t count);
// Drops the reads that have not begun, and waits for the others.
void reset_reads(RowReader& reader);

}  // namespace spillway
