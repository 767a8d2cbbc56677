// Many reads of a few bytes each, in flight together. They are bound by the drive's latency, not its rate.
#pragma once

#include "store/reader.h"

namespace spillway {

constexpr size_t kMaxSmallReads = 64;

struct SmallRead {
    const Source* source;
    int64_t offset_bytes, bytes;
    uint8_t* to;
};

struct SmallReader {            // for one thread
    unsigned long context = 0;  // of Linux's asynchronous I/O; 0 if that was refused
    Mapping blocks;

    SmallReader() = default;
    SmallReader(const SmallReader&) = delete;
    ~SmallReader();
};

// The memory of a reader whose reads have at most so many bytes.
inline int64_t small_reader_bytes(int64_t most_bytes) {
    return int64_t(kMaxSmallReads) * (round_up(most_bytes, kBlockBytes) + kBlockBytes);
}

Status small_reader_open(int64_t most_bytes, SmallReader* reader);

// At most kMaxSmallReads. A failure names the file.
Status read_together(SmallReader& reader, std::span<const SmallRead> reads);

}  // namespace spillway
