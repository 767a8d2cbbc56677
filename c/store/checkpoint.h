// A checkpoint's shards, used in place: the safetensors files of a folder, or a set of GGUF files.
#pragma once

#include <span>
#include <unordered_map>

#include "base/monitor.h"
#include "base/pool.h"
#include "store/read_request.h"
#include "store/shard.h"

namespace spillway {

constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kSingleFile = "model.safetensors";

struct Located {
    const Shard* shard;
    const StoredTensor* tensor;
};

struct Checkpoint {
    std::string folder;  // or its first GGUF file
    std::vector<Shard> shards;
    std::unordered_map<std::string_view, Located> by_name;
    bool is_gguf = false;
    bool has_headers_only = false;  // its tensors have addresses, which must not be read
};

bool has_shards(const std::string& folder);
// Opens kSingleFile, or else the shards that the index names, or else model*.safetensors; or the set
// that a GGUF file belongs to. Reads headers only.
Status checkpoint_open(const std::string& folder, Checkpoint* checkpoint);
// Once the tensors are bound only the mappings matter, and Kimi K3's names take 150 MB.
void checkpoint_forget_names(Checkpoint& checkpoint);
int64_t checkpoint_bytes(const Checkpoint& checkpoint);
// The pages stop counting as this process's; they come back when next touched.
void checkpoint_unmap_pages(const Checkpoint& checkpoint);
// Reads these into the page cache, in the files' order, which is faster than faulting them in on first use,
// and spreads them over the pool's NUMA nodes.
Status checkpoint_preload(const Checkpoint& checkpoint, std::span<const ReadRequest> requests, Pool& pool,
                          const Monitor& monitor);
const Shard* shard_holding(const Checkpoint& checkpoint, const uint8_t* address);  // or null
// Fails, naming the file, if a shard is now too short or holds other weights, or if its mapping has given
// zeros for weights since the last check. What was computed since then must be thrown away.
Status checkpoint_check(const Checkpoint& checkpoint);
// Between steps: makes again the re-encoded shards that have been damaged.
Status checkpoint_repair(const Checkpoint& checkpoint);

// Calls `take` with each tensor of the folder's index, and the file that it is in.
Status read_tensor_index(const std::string& folder,
                         const std::function<void(std::string_view name, std::string_view file)>& take);

}  // namespace spillway
