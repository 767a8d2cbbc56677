#include "engine/prefix_disk.h"

#include <algorithm>
#include <cstring>

#include "base/os.h"

namespace spillway {

constexpr int64_t kMinBatchBytes = 4 << 20;
constexpr size_t kMaxUses = 64;

// ---- Blocks

static int64_t page_count(const SnapshotTransfer& t) { return std::ssize(t.files.pages); }
static int64_t block_count(const SnapshotTransfer& t) { return page_count(t) + 2; }

static Digest& block_name(SnapshotTransfer& t, int64_t block) {
    return block < page_count(t)    ? t.files.pages[block]
           : block == page_count(t) ? t.files.logits
                                    : t.files.fixed;
}

static int64_t block_bytes(const SnapshotTransfer& t, int64_t block) {
    const StateLayout& layout = t.sequence->pool->layout;
    if (block < page_count(t)) return layout.page_bytes;
    return block == page_count(t) ? int64_t(t.logits.size_bytes()) : layout.fixed_bytes;
}

// A page has a file even without bytes, since that holds the hashes of its tokens.
static bool has_file(const SnapshotTransfer& t, int64_t block) {
    return block < page_count(t) || block_bytes(t, block) > 0;
}

static Status copy_block(const SnapshotTransfer& t, int64_t block, char* buffer, bool is_saved) {
    const Sequence& sequence = *t.sequence;
    const bool is_page = block < page_count(t), is_logits = block == page_count(t);
    if (block_bytes(t, block) == 0) return {};
    uint8_t* state = is_page     ? sequence.pages[block]
                     : is_logits ? reinterpret_cast<uint8_t*>(t.logits.data())
                                 : sequence.fixed;
    uint8_t *to = reinterpret_cast<uint8_t*>(buffer), *from = state;
    if (!is_saved) std::swap(to, from);
    if (is_page) return copy_page(*sequence.pool, to, from);
    if (!is_logits) return copy_fixed_block(*sequence.pool, to, from);
    memcpy(to, from, t.logits.size_bytes());
    return {};
}

namespace {

struct Piece {
    int64_t block;
    std::span<char> bytes;  // in the buffer
};

}  // namespace

// The blocks of the batch that move: for a save, those that have no file yet.
static std::vector<Piece> pieces_of(PrefixDisk& disk, SnapshotTransfer& t) {
    char* buffer = reinterpret_cast<char*>(disk.buffer.get());
    std::vector<Piece> pieces;
    int64_t offset_bytes = 0;
    for (t.end = t.first; t.end < block_count(t) && offset_bytes < kMinBatchBytes; t.end++) {
        if (!has_file(t, t.end) || (&t == &disk.save && block_name(t, t.end) != Digest{})) continue;
        pieces.push_back({t.end, {buffer + offset_bytes, size_t(block_bytes(t, t.end))}});
        offset_bytes += block_bytes(t, t.end);
    }
    return pieces;
}

// ---- Tasks, on the other thread

// Touches the pages from last to first, so that eviction takes the later pages before the earlier ones, which
// other snapshots may share. It clears the names of files that have gone.
static void touch_files(PrefixFolder& folder, SnapshotFiles& files) {
    const auto touch = [&](Digest& name, bool (*touch_file)(PrefixFolder&, const Digest&)) {
        const bool is_there = name != Digest{} && touch_file(folder, name);
        if (!is_there) name = {};
    };
    touch(files.record, touch_record);
    touch(files.fixed, touch_block);
    touch(files.logits, touch_block);
    std::for_each(files.pages.rbegin(), files.pages.rend(), [&](Digest& page) { touch(page, touch_block); });
}

// A page's name depends on its parent's, which may change when that is written again.
static Status check_saved_files(PrefixDisk& disk, int64_t bytes) {
    TRY(check_room(disk.folder, bytes));
    std::vector<Digest>& pages = disk.save.files.pages;
    touch_files(disk.folder, disk.save.files);
    std::fill(std::ranges::find(pages, Digest{}), pages.end(), Digest{});
    return {};
}

// The record goes last, so that it never names a block that is yet to come.
static Status write_pieces(PrefixDisk& disk, const std::vector<Piece>& pieces) {
    SnapshotTransfer& t = disk.save;
    for (const auto& [block, bytes] : pieces) {
        BlockHeader header;
        if (block < page_count(t)) header.prefixes = page_prefixes(disk.save_hashes, block);
        if (block < page_count(t) && block > 0) header.parent = t.files.pages[block - 1];
        TRY(write_block(disk.folder, header, {bytes.data(), bytes.size()}, &block_name(t, block)));
    }
    if (t.end < block_count(t)) return {};
    disk.save_record.last_page = t.files.pages.back();
    disk.save_record.fixed = t.files.fixed;
    disk.save_record.logits = t.files.logits;
    TRY(write_record(disk.folder, disk.save_record, &t.files.record));
    SnapshotFiles written = t.files;
    touch_files(disk.folder, written);
    return {};
}

template <class Work>
static void start_task(PrefixDisk& disk, SnapshotTransfer* transfer, Work work) {
    disk.task_of = transfer;
    disk.task = std::async(std::launch::async, [task = std::move(work)]() mutable -> Status {
        leave_signals_to_main_thread();
        return task();
    });
}

// ---- On the engine's thread

static void end_transfer(SnapshotTransfer& t, Status status) {
    t.status = std::move(status);
    t.sequence = nullptr;
}

static void continue_save(PrefixDisk& disk) {
    SnapshotTransfer& t = disk.save;
    if (!t.has_begun) {
        t.has_begun = true;
        int64_t bytes = 0;
        for (int64_t block = 0; block < block_count(t); block++) bytes += block_bytes(t, block);
        return start_task(disk, &t, [&disk, bytes] { return check_saved_files(disk, bytes); });
    }
    std::vector<Piece> pieces = pieces_of(disk, t);
    for (const Piece& piece : pieces) {
        Status copied = copy_block(t, piece.block, piece.bytes.data(), true);
        if (!copied.ok()) return end_transfer(t, std::move(copied));
    }
    start_task(disk, &t, [&disk, batch = std::move(pieces)] { return write_pieces(disk, batch); });
}

// The task has its own copy of the names, since a load may be stopped while it runs.
static void continue_load(PrefixDisk& disk) {
    std::vector<std::pair<Digest, std::span<char>>> reads;
    for (const Piece& piece : pieces_of(disk, disk.load))
        reads.emplace_back(block_name(disk.load, piece.block), piece.bytes);
    start_task(disk, &disk.load, [&disk, batch = std::move(reads)]() -> Status {
        for (const auto& [name, bytes] : batch) TRY(read_block(disk.folder, name, bytes));
        return {};
    });
}

static Status take_batch(PrefixDisk& disk, SnapshotTransfer& t) {
    if (&t == &disk.load) {
        for (const Piece& piece : pieces_of(disk, t))
            TRY(copy_block(t, piece.block, piece.bytes.data(), false));
    } else if (t.end == block_count(t)) {
        index_add(disk.index, disk.folder, t.files.record, disk.save_record, t.files.pages, disk.save_hashes);
    }
    t.first = t.end;
    return {};
}

static void end_task(PrefixDisk& disk) {
    Status status = disk.task.get();
    if (SnapshotTransfer* t = disk.task_of) {
        if (status.ok()) status = take_batch(disk, *t);
        if (!status.ok() || t->first == block_count(*t)) end_transfer(*t, std::move(status));
    }
    index_remove(disk.index, std::exchange(disk.folder.lost, {}));
}

bool disk_advance(PrefixDisk& disk, double seconds) {
    const bool had_task = disk.task.valid();
    if (had_task) {
        const std::future_status waited = disk.task.wait_for(std::chrono::duration<double>(seconds));
        if (waited == std::future_status::timeout) return true;
        end_task(disk);
    }
    if (disk.load.sequence) {
        continue_load(disk);
    } else if (!disk.used.empty()) {
        start_task(disk, nullptr, [&disk, used = std::exchange(disk.used, {})]() mutable {
            for (SnapshotFiles& files : used) touch_files(disk.folder, files);
            return Status{};
        });
    } else if (disk.save.sequence) {
        continue_save(disk);
    } else {
        return had_task;
    }
    return true;
}

void disk_start_save(PrefixDisk& disk, const Sequence& sequence, std::span<float> logits,
                     SnapshotFiles files) {
    files.pages.resize(sequence.pages.size());
    disk.save = {&sequence, logits, std::move(files)};
    disk.save_hashes = block_hashes(sequence.tokens);
    disk.save_record = {std::ssize(sequence.tokens), sequence.committed,
                        prefix_hash(disk.save_hashes, sequence.tokens)};
}

void disk_start_load(PrefixDisk& disk, const Sequence& sequence, std::span<float> logits,
                     SnapshotFiles files) {
    files.pages.resize(sequence.pages.size());
    disk.load = {&sequence, logits, std::move(files)};
}

void disk_stop_load(PrefixDisk& disk) {
    if (disk.task_of == &disk.load) disk.task_of = nullptr;
    end_transfer(disk.load, cancelled());
}

SnapshotFiles files_of(const IndexedRecord& entry) {
    return {page_names(entry), entry.record.fixed, entry.record.logits, entry.name};
}

void disk_note_use(PrefixDisk& disk, const IndexedRecord& entry) {
    if (disk.used.size() < kMaxUses) disk.used.push_back(files_of(entry));
    std::list<IndexedRecord>& records = disk.index.records;
    records.splice(records.end(), records, std::ranges::find(records, entry.name, &IndexedRecord::name));
}

Status disk_open(const std::string& path, int64_t max_bytes, std::string_view identity,
                 int64_t largest_block_bytes, PrefixDisk* disk) {
    TRY(map_memory(kMinBatchBytes + largest_block_bytes, &disk->buffer));
    std::vector<Digest> records;
    TRY(prefix_folder_open(path, max_bytes, identity, &disk->folder, &records));
    for (const Digest& name : records) index_read(disk->index, disk->folder, name);
    disk->folder.lost.clear();
    return {};
}

}  // namespace spillway
