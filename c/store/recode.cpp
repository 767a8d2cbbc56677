#include "store/recode.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/file_lock.h"
#include "base/random.h"
#include "format/quantize.h"
#include "store/reader.h"

namespace spillway {

// A file has a 4 KiB block that starts with its signature, and then each matrix in the layout of a GPU's
// slot. NAME.stamp, beside it, records the file's stamp from when it was finished.
constexpr int kFileVersion = 1;
constexpr int64_t kSliceBytes = 16 << 20;  // of the source, read and encoded at a time

Format recoded_format(const WeightFormats& formats, Role role, const Weight& w) {
    const std::optional<Format> asked = role == Role::expert ? formats.experts : formats.dense;
    if (!asked || role == Role::exact) return w.format;
    Weight recoded = w;
    recoded.format = role == Role::vocabulary ? Format::q8 : *asked;
    return weight_bytes(recoded) < weight_bytes(w) ? recoded.format : w.format;
}

// "model.layers.12" for all of that layer's; the whole name if it has no number.
static std::string group_of(const std::string& name) {
    return name.substr(0, name.find('.', name.find_first_of("0123456789")));
}

static void trim_space(RecodedFile& file) {
    const int64_t bytes = round_up(file.bytes, getpagesize());
    int64_t& reserved_bytes = file.space.get_deleter().bytes;
    if (bytes < reserved_bytes)
        munmap(file.space.get() + bytes, size_t(std::exchange(reserved_bytes, bytes) - bytes));
}

Status recode(Recoding& recoding, const Checkpoint& checkpoint, const std::string& name, Role role,
              Weight* w) {
    const Weight shape = {recoded_format(recoding.formats, role, *w), nullptr, nullptr, w->rows, w->cols};
    if (shape.format == w->format) return {};
    std::vector<RecodedFile>& files = role == Role::expert ? recoding.experts : recoding.dense;
    if (files.empty() || files.back().group != group_of(name) ||
        files.back().bytes + slot_bytes(shape) > files.back().space.get_deleter().bytes) {
        if (!files.empty()) trim_space(files.back());
        files.push_back(
            {name + (shape.format == Format::q8 ? ".q8" : ".q4"), group_of(name), {}, kBlockBytes});
        TRY(reserve_addresses(checkpoint_bytes(checkpoint) + (1 << 20), &files.back().space));
    }
    RecodedFile& file = files.back();
    file.matrices.push_back({*w, in_slot(shape, file.space.get() + file.bytes)});
    file.bytes += slot_bytes(shape);
    *w = file.matrices.back().to;
    return {};
}

// It changes with the list of matrices, and whenever a shard that holds one is written to or replaced.
static std::string signature_of(std::span<const RecodedMatrix> matrices, const Checkpoint& checkpoint) {
    uint64_t key = 0;
    const Shard* shard = nullptr;
    const auto add = [&](std::initializer_list<int64_t> values) {
        for (const int64_t value : values) key = random_bits(key, uint64_t(value));
    };
    for (const auto& [from, to] : matrices) {
        add({int(from.format), int(to.format), from.rows, from.cols});
        for (const uint8_t* plane : {from.codes, from.scales}) {
            if (!shard || !holds(*shard, plane)) {
                shard = shard_holding(checkpoint, plane);
                if (!shard) continue;
                const FileStamp stamp = file_stamp(shard->file);
                add({stamp.inode, stamp.bytes, stamp.modified_ns, stamp.changed_ns});
            }
            add({plane - shard->mapping.get()});
        }
    }
    return strf("spillway weights %d\n%016lx\n", kFileVersion, key);
}

static Status write_stamp(const std::string& path) {
    return write_file(path + ".stamp", stamp_text(file_stamp(path)));
}

static Status read_start(const std::string& path, int64_t bytes, std::string* start, std::string* stamp) {
    File opened;
    TRY(file_open(path, O_RDONLY, &opened));
    TRY(file_read_at(opened, 0, bytes, start));
    return read_file(path + ".stamp", stamp);
}

static bool is_current(const std::string& path, const RecodedFile& file, const std::string& signature) {
    std::string start, stamp;
    const Status read = read_start(path, std::ssize(signature), &start, &stamp);
    const FileStamp now = file_stamp(path);
    return read.ok() && start == signature && now.bytes == file.bytes && stamp == stamp_text(now);
}

struct Encoder {
    Pool& pool;
    const Monitor& monitor;
    int64_t total_bytes, done_bytes = 0;
    Mapping input = {};
    std::string codes = {}, scales = {};
    Read read = Read();  // with braces, g++ 12 warns falsely about the members
    Reader reader = Reader();
};

static Status encode_slice(Encoder& e, const Weight& from, const Weight& to, const uint8_t* base,
                           const File& out) {
    if (is_cancelled(e.monitor)) return cancelled();
    read_start(e.reader, e.read, read_request(from), e.input.get(), Urgency::needed);
    TRY(read_wait(e.reader, e.read));
    e.codes.resize(code_bytes(to));
    e.scales.resize(scale_bytes(to));
    parallel_rows(e.pool, to.rows, to.cols, [&](int64_t row) {
        quantize_row(e.read.request.matrices[0], row, to.format,
                     reinterpret_cast<uint8_t*>(e.codes.data()) + row * code_bytes(to.format, to.cols),
                     reinterpret_cast<uint8_t*>(e.scales.data()) + row * scale_bytes(to.format, to.cols));
    });
    TRY(file_write_at(out, to.codes - base, e.codes));
    TRY(file_write_at(out, to.scales - base, e.scales));
    progress(e.monitor, "encoding weights", e.done_bytes += weight_bytes(to), e.total_bytes, Unit::bytes);
    return {};
}

// `base` is where the file is, or will be, mapped.
static Status encode_file(Encoder& e, std::span<const RecodedMatrix> matrices, const uint8_t* base,
                          int64_t bytes, const std::string& signature, const File& out) {
    TRY(file_write_at(out, 0, signature));
    for (const auto& [from, to] : matrices) {
        const int64_t slice_rows = std::max<int64_t>(1, kSliceBytes / code_bytes(from.format, from.cols));
        for (int64_t first = 0; first < from.rows; first += slice_rows) {
            const int64_t rows = std::min(slice_rows, from.rows - first);
            TRY(encode_slice(e, weight_rows(from, first, rows), weight_rows(to, first, rows), base, out));
        }
    }
    const bool is_written = ftruncate(out.fd, bytes) == 0 && fdatasync(out.fd) == 0;
    return is_written ? Status{} : fail("cannot write %s: %s", out.path.c_str(), strerror(errno));
}

static Status encoder_open(const Checkpoint& checkpoint, Encoder& e) {
    TRY(map_memory(2 * kSliceBytes, &e.input));
    return reader_open(checkpoint.shards, &e.reader);
}

// Rewrites a damaged file in place, so that every descriptor and mapping of it stays valid. Its modification
// time is restored, or another process that uses it would take the repair for damage.
static Status rebuild_file(std::span<const RecodedMatrix> matrices, const std::string& signature, Pool& pool,
                           const Monitor& monitor, const Checkpoint& checkpoint, const Shard& shard) {
    const char* path = shard.file.path.c_str();
    if (signature_of(matrices, checkpoint) != signature)
        return fail("%s is damaged, and its source has changed too; start again", path);
    notice(monitor, strf("%s was damaged; encoding it again", path));
    Encoder encoder = {pool, monitor, 0};
    for (const RecodedMatrix& matrix : matrices) encoder.total_bytes += weight_bytes(matrix.to);
    File out;
    TRY(file_open(strf("/proc/self/fd/%d", shard.file.fd), O_WRONLY | O_TRUNC, &out));
    out.path = path;
    TRY(encoder_open(checkpoint, encoder));
    TRY(encode_file(encoder, matrices, shard.mapping.get(), shard.file_bytes, signature, out));
    const timespec modified = {shard.stamp.modified_ns / 1'000'000'000,
                               shard.stamp.modified_ns % 1'000'000'000};
    const timespec times[] = {modified, modified};
    futimens(out.fd, times);
    return file_stamp(out) == file_stamp(out.path) ? write_stamp(out.path) : Status{};
}

static Status encode_missing(std::span<const RecodedFile* const> files, const std::string& folder, Pool& pool,
                             const Monitor& monitor, const Checkpoint& checkpoint) {
    std::vector<const RecodedFile*> missing;
    Encoder encoder = {pool, monitor, 0};
    for (const RecodedFile* file : files) {
        if (is_current(folder + "/" + file->name, *file, signature_of(file->matrices, checkpoint))) continue;
        missing.push_back(file);
        unlink((folder + "/" + file->name).c_str());
        for (const RecodedMatrix& matrix : file->matrices) encoder.total_bytes += weight_bytes(matrix.to);
    }
    if (missing.empty()) return {};
    TRY(check_space(folder, encoder.total_bytes));
    notice(monitor, strf("encoding %s of weights, once, into %s", human_bytes(encoder.total_bytes).c_str(),
                         folder.c_str()));
    TRY(encoder_open(checkpoint, encoder));
    for (const RecodedFile* file : missing) {
        const std::string path = folder + "/" + file->name,
                          signature = signature_of(file->matrices, checkpoint);
        TRY(check_space(folder, file->bytes));
        TRY(replace_file(path, [&](const File& out) {
            return encode_file(encoder, file->matrices, file->space.get(), file->bytes, signature, out);
        }));
        TRY(write_stamp(path));
    }
    return {};
}

// NAME.q8.PID.tmp, or the like.
static bool is_unfinished(const std::string& name) {
    if (!name.ends_with(".tmp")) return false;
    const std::string stem = name.substr(0, name.find_last_not_of("0123456789", name.size() - 5));
    return stem.ends_with(".q8") || stem.ends_with(".q4");
}

// One process encodes at a time, so what it finds half written was left by one that was killed.
static Status lock_folder(const std::string& folder, const Monitor& monitor, File* lock) {
    TRY(make_folders(folder));
    TRY(file_open(folder + "/lock", O_RDWR | O_CREAT, lock));
    TRY(wait_for_lock(*lock, monitor, "waiting for another spillway, which is encoding this model"));
    for (const std::string& name : list_folder(folder))
        if (is_unfinished(name)) unlink((folder + "/").append(name).c_str());
    return {};
}

Status open_recoded(Recoding& recoding, const std::string& folder, Pool& pool, const Monitor& monitor,
                    Checkpoint& checkpoint) {
    std::vector<RecodedFile*> files;
    for (std::vector<RecodedFile>* kind : {&recoding.dense, &recoding.experts})
        for (RecodedFile& file : *kind) files.push_back(&file);
    if (files.empty()) return {};
    File lock;
    TRY(lock_folder(folder, monitor, &lock));
    TRY(encode_missing(files, folder, pool, monitor, checkpoint));
    for (RecodedFile* file : files) {
        trim_space(*file);
        Shard& shard = checkpoint.shards.emplace_back();
        shard.mapping = std::move(file->space);
        shard.file_bytes = shard.need_bytes = file->bytes;
        TRY(file_open(folder + "/" + file->name, O_RDONLY, &shard.file));
        TRY(map_file_over(shard.file, shard.mapping.get(), shard.mapping.get_deleter().bytes));
        TRY(guard_mapping(shard.mapping, &shard.guard));
        shard.stamp = file_stamp(shard.file);
        shard.sample = sample_file(shard.file, shard.file_bytes);
        std::string signature = signature_of(file->matrices, checkpoint);
        shard.rebuild = [matrices = std::move(file->matrices), source = std::move(signature), &pool, monitor](
                            const Checkpoint& of, const Shard& damaged) {
            return rebuild_file(matrices, source, pool, monitor, of, damaged);
        };
    }
    recoding = {recoding.formats};
    return {};
}

}  // namespace spillway
