#include "store/digest.h"

#include <cstring>

#include "base/random.h"

namespace spillway {

uint64_t digest_bytes(uint64_t digest, std::span<const uint8_t> bytes) {
    for (size_t at = 0; at < bytes.size(); at += sizeof digest) {
        uint64_t word = 0;
        memcpy(&word, &bytes[at], std::min(sizeof word, bytes.size() - at));
        digest = scramble(digest + word + 1);
    }
    return digest;
}

// The pieces lie a power of two apart, so a shard of another size seldom changes the digests of the others.
Status digest_shards(const Checkpoint& checkpoint, std::vector<uint64_t>* digests) {
    constexpr int64_t kPieces = 4096, kPieceBytes = 32 << 10;
    int64_t stride_bytes = kPieceBytes;
    while (stride_bytes * kPieces < checkpoint_bytes(checkpoint)) stride_bytes *= 2;
    digests->clear();
    std::string piece;
    for (const Shard& shard : checkpoint.shards) {
        auto digest = uint64_t(shard.need_bytes);
        for (int64_t first = 0; first < shard.need_bytes; first += stride_bytes) {
            TRY(file_read_at(shard.file, first, std::min(kPieceBytes, shard.need_bytes - first), &piece));
            digest = digest_bytes(digest, {reinterpret_cast<const uint8_t*>(piece.data()), piece.size()});
        }
        digests->push_back(digest);
    }
    return {};
}

}  // namespace spillway
