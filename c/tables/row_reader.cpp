#include "tables/row_reader.h"

#include "base/os.h"
#include "base/pool.h"

namespace spillway {

// Rows that a thread takes at once. A row is up to two reads: codes and scales. Even one token's few rows are
// spread over several threads, which submit them sooner than one thread would.
constexpr size_t kLeastRows = 2, kMostRows = kMaxSmallReads / 2;

using Lock = std::unique_lock<std::mutex>;

static int64_t widest_row_bytes(std::span<const NgramTable* const> tables) {
    int64_t bytes = 0;
    for (const NgramTable* table : tables)
        bytes = std::max(bytes, code_bytes(table->parts[0].format, table->parts[0].cols));
    return bytes;
}

int64_t row_reader_bytes(std::span<const NgramTable* const> tables) {
    return tables.empty() ? 0 : kRowThreads * small_reader_bytes(widest_row_bytes(tables));
}

static SmallRead small_read(const RowReader& r, const uint8_t* from, const uint8_t* to, int64_t bytes) {
    const auto& [base, source] = *std::prev(r.sources.upper_bound(from));
    return {&source, from - base, bytes, const_cast<uint8_t*>(to)};
}

static Status read_rows(const RowReader& r, SmallReader& reader, std::span<const RowRead> rows) {
    SmallRead reads[kMaxSmallReads];
    size_t count = 0;
    for (const RowRead& read : rows) {
        const std::vector<Weight>& parts = read.target->table->parts;
        const Weight from = weight_rows(parts[read.row / parts[0].rows], read.row % parts[0].rows, 1),
                     to = weight_rows(read.target->slots, read.slot, 1);
        reads[count++] = small_read(r, from.codes, to.codes, code_bytes(to));
        if (has_groups(to.format)) reads[count++] = small_read(r, from.scales, to.scales, scale_bytes(to));
    }
    return read_together(reader, {reads, count});
}

static void serve_rows(RowReader* r, int64_t row_bytes) {
    leave_signals_to_main_thread();
    SmallReader reader;
    const Status opened = small_reader_open(row_bytes, &reader);
    Lock lock(r->mutex);
    while (true) {
        r->has_work.wait(lock, [&] { return r->stopping || !r->queue.empty(); });
        if (r->stopping) return;
        RowRead rows[kMostRows];
        const size_t count =
            std::min(r->queue.size(), std::clamp(r->queue.size() / kRowThreads, kLeastRows, kMostRows));
        std::copy_n(r->queue.begin(), count, rows);
        r->queue.erase(r->queue.begin(), r->queue.begin() + int64_t(count));
        const int64_t first = std::exchange(r->taken, r->taken + int64_t(count));
        r->in_flight.insert(first);

        lock.unlock();
        const Status status = opened.ok() ? read_rows(*r, reader, {rows, count}) : opened;
        lock.lock();

        r->in_flight.erase(first);
        r->ended = r->in_flight.empty() ? r->taken : *r->in_flight.begin();
        if (r->failure.ok()) r->failure = status;
        r->progressed.notify_all();
    }
}

Status row_reader_open(const Checkpoint& checkpoint, std::span<const NgramTable* const> tables,
                       RowReader* r) {
    for (const NgramTable* table : tables) {
        for (const Weight& part : table->parts) {
            for (const uint8_t* plane : {part.codes, part.scales}) {
                const Shard* shard = shard_holding(checkpoint, plane);
                if (shard && !r->sources.contains(shard->mapping.get()))
                    TRY(source_open(*shard, true, &r->sources[shard->mapping.get()]));
            }
        }
    }
    try {
        while (!tables.empty() && r->threads.size() < kRowThreads)
            r->threads.emplace_back(serve_rows, r, widest_row_bytes(tables));
    } catch (const std::system_error& error) {
        return fail("cannot start the threads that read n-gram tables: %s", error.what());
    }
    return {};
}

RowReader::~RowReader() {
    Lock lock(mutex);
    stopping = true;
    lock.unlock();
    has_work.notify_all();
    for (std::thread& thread : threads) thread.join();
}

void queue_reads(RowReader& r, std::span<const RowRead> reads) {
    Lock lock(r.mutex);
    r.queue.insert(r.queue.end(), reads.begin(), reads.end());
    lock.unlock();
    r.has_work.notify_all();
}

// A single token's rows come so soon that waking this thread would add a good part to the wait.
Status await_reads(RowReader& r, int64_t count) {
    constexpr double kSpinSeconds = 1e-3;
    spin_until([&] { return count <= r.ended; }, kSpinSeconds);
    Lock lock(r.mutex);
    r.progressed.wait(lock, [&] { return !r.failure.ok() || count <= r.ended; });
    return r.failure;
}

void reset_reads(RowReader& r) {
    Lock lock(r.mutex);
    r.taken += std::ssize(r.queue);
    r.queue.clear();
    r.progressed.wait(lock, [&] { return r.in_flight.empty(); });
    r.ended = r.taken;
    r.failure = {};
}

}  // namespace spillway
