#include "store/checkpoint.h"

#include <nlohmann/json.hpp>

#include <simdjson.h>
#include <sys/mman.h>

#include <algorithm>
#include <set>

#include "base/numa.h"
#include "base/text_file.h"
#include "store/gguf.h"
#include "store/gguf_files.h"
#include "store/safetensors.h"

namespace spillway {

struct Index {
    std::string path;
    simdjson::dom::parser parser;
    std::vector<std::pair<std::string_view, std::string_view>> tensors;  // name, file
    std::set<std::string_view> files;
};

static Status read_index(Index& index) {
    std::string data;
    TRY(read_text_file(index.path, &data));
    simdjson::dom::object map;
    if (index.parser.parse(data)["weight_map"].get(map))
        return fail("%s is not JSON with a weight_map; download it again", index.path.c_str());
    for (const auto [name, value] : map) {
        std::string_view file;
        if (value.get(file) || file.empty() || file.starts_with('.') ||
            file.find_first_of(std::string_view("/\0", 2)) != file.npos)
            return fail("%s puts %.200s in something other than a file beside it", index.path.c_str(),
                        std::string(name).c_str());
        if (index.tensors.empty() || index.tensors.back().second != file) index.files.insert(file);
        index.tensors.emplace_back(name, file);
    }
    return {};
}

Status read_tensor_index(const std::string& folder,
                         const std::function<void(std::string_view name, std::string_view file)>& take) {
    Index index;
    index.path = folder + "/" + kIndexFile;
    TRY(read_index(index));
    for (const auto& [name, file] : index.tensors) take(name, file);
    return {};
}

static Status open_shards(std::span<const std::string> paths,
                          const std::function<Status(const std::string& path, Shard* shard)>& open,
                          Checkpoint& checkpoint) {
    std::string incomplete;
    for (const std::string& path : paths) {
        if (!path_exists(path)) {
            incomplete += strf("%s %s; ", path.c_str(), why_missing(path).c_str());
            continue;
        }
        Shard& shard = checkpoint.shards.emplace_back();
        TRY(open(path, &shard));
        if (shard.file_bytes < shard.need_bytes)
            incomplete += strf("%s has %ld of %ld bytes; ", path.c_str(), shard.file_bytes, shard.need_bytes);
    }
    if (incomplete.empty()) return {};
    return fail("%sdownload what is named again (`spillway pull HUB_ID` fetches only that)",
                incomplete.c_str());
}

// For a folder without an index.
static std::vector<std::string> find_shards(const std::string& folder) {
    std::vector<std::string> names = list_folder(folder);
    if (std::ranges::count(names, kSingleFile) > 0) return {kSingleFile};
    std::erase_if(
        names, [](const std::string& n) { return !n.starts_with("model") || !n.ends_with(".safetensors"); });
    return names;
}

bool has_shards(const std::string& folder) { return is_gguf(folder) || !find_shards(folder).empty(); }

static Status index_tensors(Checkpoint& checkpoint) {
    for (const Shard& shard : checkpoint.shards) {
        for (const StoredTensor& tensor : shard.tensors) {
            const auto [entry, is_new] =
                checkpoint.by_name.try_emplace(tensor.name, Located{&shard, &tensor});
            if (!is_new)
                return fail("tensor %.200s is both in %s and in %s", tensor.name.c_str(),
                            entry->second.shard->file.path.c_str(), shard.file.path.c_str());
        }
    }
    return {};
}

// A file of a set says where it belongs, and how many tensors the set has.
static Status check_split(const std::string& path, const Json& metadata, std::span<const std::string> paths,
                          int64_t* tensors) {
    Status status;
    const Fields f = fields_of(metadata, path, &status);
    const int64_t count = std::max<int64_t>(1, integer(f, "split.count", 0, INT32_MAX, 1)),
                  number = integer(f, "split.no", 0, count - 1, 0);
    *tensors = integer(f, "split.tensors.count", 0, INT32_MAX, *tensors);
    if (!status.ok() || (count == std::ssize(paths) && paths[number] == path)) return status;
    return fail(
        "%s is file %ld of a set of %ld, but its name says otherwise; give it back its published name",
        path.c_str(), number + 1, count);
}

// For a file that holds only a header: reserves addresses for the tensors, as if the rest were there.
static Status reserve_tensors(Shard& shard) {
    shard.guard.reset();
    shard.file_bytes = shard.need_bytes;
    return reserve_addresses(shard.need_bytes, &shard.mapping);
}

static Status open_gguf_set(Checkpoint& checkpoint) {
    checkpoint.is_gguf = true;
    checkpoint.has_headers_only = checkpoint.folder.ends_with(kHeaderEnding);
    const std::vector<std::string> paths = split_set(checkpoint.folder);
    int64_t tensors = -1;
    const auto open = [&](const std::string& path, Shard* shard) {
        Json metadata;
        TRY(gguf_open(path, GgufLists::no_vocabulary, shard, &metadata));
        if (metadata.is_null()) return Status{};
        TRY(check_split(path, metadata, paths, &tensors));
        return checkpoint.has_headers_only ? reserve_tensors(*shard) : Status{};
    };
    TRY(open_shards(paths, open, checkpoint));
    TRY(index_tensors(checkpoint));
    if (tensors < 0 || tensors == std::ssize(checkpoint.by_name)) return {};
    return fail("the set of %s has %zu tensors, but should have %ld; its files may be of different uploads",
                checkpoint.folder.c_str(), checkpoint.by_name.size(), tensors);
}

Status checkpoint_open(const std::string& folder, Checkpoint* checkpoint) {
    checkpoint->folder = folder;
    if (is_gguf(folder)) return open_gguf_set(*checkpoint);
    Index index;
    index.path = folder + "/" + kIndexFile;
    const std::vector<std::string> found = find_shards(folder);
    // As in transformers: a fine-tune that was saved over a sharded model leaves the old index behind.
    if (path_exists(index.path) && std::ranges::count(found, kSingleFile) == 0)
        TRY(read_index(index));
    else
        index.files = {found.begin(), found.end()};
    if (index.files.empty())
        return fail("%s has no weights: they must be in files named model*.safetensors", folder.c_str());
    std::vector<std::string> paths;
    paths.reserve(index.files.size());
    for (const std::string_view file : index.files) paths.push_back((folder + '/').append(file));
    TRY(open_shards(paths, safetensors_open, *checkpoint));

    checkpoint->by_name.reserve(index.tensors.size());
    TRY(index_tensors(*checkpoint));
    for (const auto& [name, file] : index.tensors)
        if (!checkpoint->by_name.contains(name))
            return fail("%s/%s lacks %.200s, which %s puts there; download both again", folder.c_str(),
                        std::string(file).c_str(), std::string(name).c_str(), kIndexFile);
    return {};
}

void checkpoint_forget_names(Checkpoint& checkpoint) {
    checkpoint.by_name = decltype(checkpoint.by_name)();
    for (Shard& shard : checkpoint.shards) shard.tensors = std::vector<StoredTensor>();
}

int64_t checkpoint_bytes(const Checkpoint& checkpoint) {
    int64_t bytes = 0;
    for (const Shard& shard : checkpoint.shards) bytes += shard.need_bytes;
    return bytes;
}

void checkpoint_unmap_pages(const Checkpoint& checkpoint) {
    for (const Shard& shard : checkpoint.shards)
        madvise(shard.mapping.get(), size_t(shard.file_bytes), MADV_DONTNEED);
}

const Shard* shard_holding(const Checkpoint& checkpoint, const uint8_t* address) {
    const auto found =
        std::ranges::find_if(checkpoint.shards, [&](const Shard& shard) { return holds(shard, address); });
    return found == checkpoint.shards.end() ? nullptr : &*found;
}

Status checkpoint_preload(const Checkpoint& checkpoint, std::span<const ReadRequest> requests, Pool& pool,
                          const Monitor& monitor) {
    constexpr int64_t kSliceBytes = 64 << 20;
    std::vector<std::pair<const uint8_t*, int64_t>> slices;
    int64_t total_bytes = 0;
    for (const ReadRequest& request : requests) {
        for_planes(request, [&](const uint8_t* plane, int64_t bytes) {
            for (int64_t done = 0; done < bytes; done += kSliceBytes)
                slices.emplace_back(plane + done, std::min(kSliceBytes, bytes - done));
            total_bytes += bytes;
        });
    }
    std::ranges::sort(slices);
    int64_t done_bytes = 0;
    for (const Shard& shard : checkpoint.shards) {
        for (const auto& [start, bytes] : slices) {
            if (!holds(shard, start)) continue;
            if (is_cancelled(monitor)) return cancelled();
            if (!populate(start, bytes))
                return fail("cannot read %s near byte %ld", shard.file.path.c_str(),
                            start - shard.mapping.get());
            progress(monitor, "loading", done_bytes += bytes, total_bytes, Unit::bytes);
        }
        // Shard by shard, or one node would fill up first.
        spread_over_nodes(pool, shard.mapping.get(), shard.file_bytes);
    }
    return {};
}

// A changed stamp does not prove changed contents: a hard link, chown or a repair changes it too. So the size
// and a sample of the bytes decide. For a re-encoded file, which nothing else should write to, a new
// modification time also counts as damage.
static bool is_unchanged(const Shard& shard, const FileStamp& stamp) {
    if (stamp == shard.stamp) return true;
    if (stamp.bytes < shard.need_bytes || (shard.rebuild && stamp.modified_ns != shard.stamp.modified_ns) ||
        sample_file(shard.file, shard.file_bytes) != shard.sample)
        return false;
    shard.stamp = stamp;
    return true;
}

Status checkpoint_repair(const Checkpoint& checkpoint) {
    for (const Shard& shard : checkpoint.shards) {
        if (!shard.rebuild || is_unchanged(shard, file_stamp(shard.file))) continue;
        TRY(shard.rebuild(checkpoint, shard));
        shard.stamp = file_stamp(shard.file);
    }
    return {};
}

// A mapping shows zeros, without a signal, in the rest of the page where its file now ends.
Status checkpoint_check(const Checkpoint& checkpoint) {
    Status status;
    for (const Shard& shard : checkpoint.shards) {
        const bool gave_zeros = rearm(shard.guard, shard.file);
        const FileStamp stamp = file_stamp(shard.file);
        const bool is_same = stamp == FileStamp{} || is_unchanged(shard, stamp);
        if (!is_same && shard.rebuild)
            status = fail("%s was damaged while in use; the next request encodes it again",
                          shard.file.path.c_str());
        else if (!is_same && stamp.bytes < shard.need_bytes)
            status = has_shrunk(shard);
        else if (!is_same)
            status = fail("%s was changed while in use; start again to load it", shard.file.path.c_str());
        else if (gave_zeros)
            status = fail("cannot read %s: its drive has failed, or it was changed while in use",
                          shard.file.path.c_str());
    }
    return status;
}

}  // namespace spillway
