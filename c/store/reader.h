// Weights read from their shards into memory of ours, past the page cache. Page faults cannot fill a fast
// drive or be held to a budget, and they turn a read error into a signal.
//
// Each drive has its own queue and threads, so shards that are spread over several are read from all at once.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "store/checkpoint.h"
#include "store/read_request.h"

namespace spillway {

enum class Urgency {  // in the order of service
    needed,
    ahead,    // sure to be needed
    guessed,  // this and `idle` use small pieces, since a needed read may have to wait for them
    idle,
    parked,  // not served, but what has been read so far is kept
};

struct Drive;

struct Source {
    const Shard* shard;
    File file;    // opened again, for flags of its own
    bool direct;  // else the filesystem refused, and reads are buffered
    Drive* drive;
};

struct Extent {  // the part of a contiguous range of a file that has not been started
    const Source* source;
    int64_t offset_bytes, end_bytes;
    uint8_t* to;
};

// Opens the shard's file again, with O_DIRECT if `try_direct` and the filesystem allows. Does not set
// `drive`.
Status source_open(const Shard& shard, bool try_direct, Source* source);
// Reads on the calling thread. The extent starts at a multiple of kBlockBytes, and `to` has room for its size
// rounded up to one.
Status read_extent(const Extent& piece);

// A Read and its buffer must not move until it has completed or the Reader is destroyed.
struct Read {
    ReadRequest request;                  // where the weights will lie
    std::atomic<int64_t> open_bytes = 0;  // not yet read; until 0, the Reader owns the fields below
    Status status;
    std::array<Extent, 2 * ReadRequest::kMatrices> extents = {};
    std::pair<Urgency, int64_t> priority = {};
    int64_t bytes_in_flight = 0;
};

struct Drive {
    uint64_t id = 0;
    std::set<std::pair<std::pair<Urgency, int64_t>, Read*>> queue;
    int pieces_in_flight = 0;
    std::condition_variable has_work;
    std::vector<std::thread> threads;
};

struct ReadCounts {
    int64_t bytes = 0;
    double busy_seconds = 0;  // while any drive was at work
};

struct Reader {
    std::deque<Drive> drives;
    std::vector<Source> sources;  // by the address of their mappings

    std::mutex mutex;  // of the queues, of reads that are under way, and of what follows
    std::condition_variable completed;
    bool stopping = false;
    int64_t tickets = 0, pieces_in_flight = 0;
    double busy_since_seconds = 0;
    ReadCounts counts;

    ~Reader();
};

// Borrows the shards. Tests clear `try_direct` to get buffered reads, as on a filesystem without O_DIRECT.
Status reader_open(std::span<const Shard> shards, Reader* reader, bool try_direct = true);
bool reads_directly(const Reader& reader);
ReadCounts read_counts(Reader& reader);

// Starts to read the request into read_buffer_bytes(request) at `to`, which is aligned to kBlockBytes. Planes
// that lie in no shard stay where they are.
void read_start(Reader& reader, Read& read, const ReadRequest& request, uint8_t* to, Urgency urgency);
// Moves the read to the end of those with this urgency.
void read_requeue(Reader& reader, Read& read, Urgency urgency);
inline bool is_complete(const Read& read) { return read.open_bytes.load(std::memory_order_acquire) == 0; }
// Whether a drive is writing to its memory right now.
bool is_in_flight(Reader& reader, const Read& read);
// A failure names the file.
Status read_wait(Reader& reader, const Read& read);
// Gives up what has not begun, and waits for the rest. The read and its memory are then free.
void read_cancel(Reader& reader, Read& read);

}  // namespace spillway
