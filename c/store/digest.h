// Telling whether two machines have the same weights, without reading a terabyte.
#pragma once

#include "store/checkpoint.h"

namespace spillway {

// Adds bytes to a running hash. It detects accidents, and is not cryptographic.
uint64_t digest_bytes(uint64_t digest, std::span<const uint8_t> bytes);

// One hash for each shard, of its size and of samples of its bytes. Up to 4,096 samples of 32 KiB are spread
// evenly over the checkpoint, so a checkpoint of up to 128 MiB is read whole.
Status digest_shards(const Checkpoint& checkpoint, std::vector<uint64_t>* digests);

}  // namespace spillway
