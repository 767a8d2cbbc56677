#include "store/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/os.h"

namespace spillway {

// A read is split into pieces, so that a single read keeps a drive's channels busy, and so that an urgent
// read never waits behind many bytes of others.
constexpr int64_t kPieceBytes = 2 << 20, kLeastPieceBytes = 256 << 10;
constexpr double kDoubtfulPieceSeconds = 200e-6;  // about how long a guessed or idle piece may take
constexpr int kThreadsPerDrive = 8;
// By Urgency: a piece may start only while its drive has fewer than this many in flight.
constexpr int kMostInFlight[] = {INT_MAX, 6, 3, 3, 0};

using Lock = std::unique_lock<std::mutex>;

static int64_t bytes_left(const Extent& e) { return e.end_bytes - e.offset_bytes; }

Status read_extent(const Extent& piece) {
    const Source& source = *piece.source;
    const char* path = source.shard->file.path.c_str();
    const int64_t bytes = bytes_left(piece), asked_bytes = round_up(bytes, kBlockBytes);
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(source.file.fd, piece.to + done, size_t(asked_bytes - done), piece.offset_bytes + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0)
            return fail("cannot read %s near byte %ld: %s", path, piece.offset_bytes + done, strerror(errno));
        done += got;
        if (done < bytes && (got == 0 || (source.direct && got % kBlockBytes != 0)))
            return has_shrunk(*source.shard);
    }
    if (!source.direct) posix_fadvise(source.file.fd, piece.offset_bytes, asked_bytes, POSIX_FADV_DONTNEED);
    return {};
}

static bool has_work(const Drive& drive) {
    return !drive.queue.empty() &&
           drive.pieces_in_flight < kMostInFlight[int(drive.queue.begin()->first.first)];
}

static int64_t piece_bytes(const Reader& reader, Urgency urgency) {
    if (urgency < Urgency::guessed || reader.counts.busy_seconds == 0) return kPieceBytes;
    const double drive_rate =
        double(reader.counts.bytes) / reader.counts.busy_seconds / double(reader.drives.size());
    return std::min(kPieceBytes, round_up(1 + int64_t(drive_rate * kDoubtfulPieceSeconds), kLeastPieceBytes));
}

static Extent take_piece(const Reader& reader, Drive& drive, Read& read) {
    const auto is_here = [&](const Extent& e) { return bytes_left(e) > 0 && e.source->drive == &drive; };
    Extent& extent = *std::ranges::find_if(read.extents, is_here);
    Extent piece = extent;
    piece.end_bytes =
        std::min(extent.end_bytes, extent.offset_bytes + piece_bytes(reader, read.priority.first));
    extent.to += bytes_left(piece);
    extent.offset_bytes = piece.end_bytes;
    if (std::ranges::none_of(read.extents, is_here)) drive.queue.erase(drive.queue.begin());
    return piece;
}

static void serve(Reader* reader, Drive* drive) {
    leave_signals_to_main_thread();
    Lock lock(reader->mutex);
    while (true) {
        drive->has_work.wait(lock, [&] { return reader->stopping || has_work(*drive); });
        if (reader->stopping) return;
        Read& read = *drive->queue.begin()->second;
        const Extent piece = take_piece(*reader, *drive, read);
        const int64_t bytes = bytes_left(piece);
        read.bytes_in_flight += bytes;
        drive->pieces_in_flight++;
        if (reader->pieces_in_flight == 0) reader->busy_since_seconds = now_seconds();
        reader->pieces_in_flight++;
        if (has_work(*drive)) drive->has_work.notify_one();

        lock.unlock();
        const Status status = read_extent(piece);
        lock.lock();

        read.bytes_in_flight -= bytes;
        drive->pieces_in_flight--;
        reader->pieces_in_flight--;
        const double now = now_seconds();
        reader->counts.busy_seconds += now - std::exchange(reader->busy_since_seconds, now);
        reader->counts.bytes += bytes;
        if (!status.ok()) read.status = status;
        if (read.open_bytes.fetch_sub(bytes, std::memory_order_release) == bytes)
            reader->completed.notify_all();
    }
}

// Some filesystems refuse the flag, and others the first read.
static bool open_direct(const std::string& path, File* file) {
    alignas(kBlockBytes) uint8_t block[kBlockBytes];
    return file_open(path, O_RDONLY | O_DIRECT, file).ok() && pread(file->fd, block, sizeof block, 0) >= 0;
}

Status source_open(const Shard& shard, bool try_direct, Source* source) {
    const std::string path = strf("/proc/self/fd/%d", shard.file.fd);  // the very file that was checked
    source->shard = &shard;
    source->direct = try_direct && open_direct(path, &source->file);
    if (source->direct) return {};
    if (!file_open(path, O_RDONLY, &source->file).ok())
        return fail("cannot open %s again: %s", shard.file.path.c_str(), strerror(errno));
    posix_fadvise(source->file.fd, 0, 0, POSIX_FADV_RANDOM);
    return {};
}

static Status add_source(Reader& reader, const Shard& shard, bool try_direct) {
    Source source = {};
    TRY(source_open(shard, try_direct, &source));
    struct stat info = {};
    fstat(shard.file.fd, &info);
    const auto known = std::ranges::find(reader.drives, info.st_dev, &Drive::id);
    source.drive = known == reader.drives.end() ? &reader.drives.emplace_back() : &*known;
    source.drive->id = info.st_dev;
    reader.sources.push_back(std::move(source));
    return {};
}

static const uint8_t* base_of(const Source& source) { return source.shard->mapping.get(); }

Status reader_open(std::span<const Shard> shards, Reader* reader, bool try_direct) {
    for (const Shard& shard : shards) TRY(add_source(*reader, shard, try_direct));
    std::ranges::sort(reader->sources, {}, base_of);
    try {
        for (Drive& drive : reader->drives)
            for (int i = 0; i < kThreadsPerDrive; i++) drive.threads.emplace_back(serve, reader, &drive);
    } catch (const std::system_error& error) {
        return fail("cannot start the threads that read weights: %s", error.what());
    }
    return {};
}

Reader::~Reader() {
    Lock lock(mutex);
    stopping = true;
    lock.unlock();
    for (Drive& drive : drives) {
        drive.has_work.notify_all();
        for (std::thread& thread : drive.threads) thread.join();
    }
}

bool reads_directly(const Reader& reader) { return std::ranges::all_of(reader.sources, &Source::direct); }

ReadCounts read_counts(Reader& reader) {
    const Lock lock(reader.mutex);
    return reader.counts;
}

static const Source* source_of(const Reader& reader, const uint8_t* address) {
    const auto after = std::ranges::upper_bound(reader.sources, address, {}, base_of);
    return after != reader.sources.begin() && holds(*after[-1].shard, address) ? &after[-1] : nullptr;
}

// Planes that follow each other in a file become one extent.
static void lay_out(const Reader& reader, Read& read, uint8_t* to) {
    struct Part {
        const uint8_t** address;
        int64_t bytes;
    };
    std::array<Part, 2 * ReadRequest::kMatrices> planes;
    size_t count = 0;
    for_planes(read.request, [&](const uint8_t*& address, int64_t bytes) {
        planes[count++] = {&address, bytes};
    });
    std::ranges::stable_sort(std::span(planes).first(count), {}, [](const Part& p) { return *p.address; });

    read.extents = {};
    Extent* last = nullptr;
    for (const Part& plane : std::span(planes).first(count)) {
        const Source* source = source_of(reader, *plane.address);
        if (!source) continue;
        const int64_t offset = *plane.address - base_of(*source), block = offset / kBlockBytes * kBlockBytes;
        if (!last || last->source != source || block > round_up(last->end_bytes, kBlockBytes)) {
            if (last) to += round_up(last->end_bytes - last->offset_bytes, kBlockBytes);
            last = last ? last + 1 : read.extents.data();
            *last = {source, block, block, to};
        }
        last->end_bytes = std::max(last->end_bytes, offset + plane.bytes);
        *plane.address = last->to + (offset - last->offset_bytes);
    }
}

static void dequeue(Reader& reader, Read& read) {
    for (Drive& drive : reader.drives) drive.queue.erase({read.priority, &read});
}

void read_requeue(Reader& reader, Read& read, Urgency urgency) {
    if (is_complete(read)) return;
    const Lock lock(reader.mutex);
    dequeue(reader, read);
    read.priority = {urgency, reader.tickets++};
    for (const Extent& extent : read.extents)
        if (bytes_left(extent) > 0 && extent.source->drive->queue.insert({read.priority, &read}).second)
            extent.source->drive->has_work.notify_one();
}

void read_start(Reader& reader, Read& read, const ReadRequest& request, uint8_t* to, Urgency urgency) {
    assert(is_complete(read));
    read.request = request;
    read.status = {};
    lay_out(reader, read, to);
    for (const Extent& extent : read.extents) read.open_bytes += bytes_left(extent);
    read_requeue(reader, read, urgency);
}

bool is_in_flight(Reader& reader, const Read& read) {
    const Lock lock(reader.mutex);
    return read.bytes_in_flight > 0;
}

Status read_wait(Reader& reader, const Read& read) {
    Lock lock(reader.mutex);
    reader.completed.wait(lock, [&] { return is_complete(read); });
    return read.status;
}

void read_cancel(Reader& reader, Read& read) {
    if (is_complete(read)) return;
    Lock lock(reader.mutex);
    dequeue(reader, read);
    read.extents = {};
    read.status = cancelled();
    read.open_bytes = read.bytes_in_flight;
    reader.completed.wait(lock, [&] { return is_complete(read); });
}

}  // namespace spillway
