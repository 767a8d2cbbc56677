// Telling whether two machines have the same weights, without reading a terabyte.
#pragma once

#include "store/checkpoint.h"

namespace spillway {

// Goes on with a hash, which guards against accidents only.
uint64_t digest_bytes(uint64_t digest, std::span<const uint8_t> bytes);

// A hash for each shard, of its size and of its part of up to 4,096 pieces of 32 KiB that are spread evenly
// over the checkpoint. So one of up to 128 MiB is read whole.
Status digest_shards(const Checkpoint& checkpoint, std::vector<uint64_t>* digests);

}  // namespace spillway
