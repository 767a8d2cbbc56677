#include "store/small_reads.h"

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>
#include <cstring>

namespace spillway {

SmallReader::~SmallReader() {
    if (context) syscall(SYS_io_destroy, context);
}

// Uses Linux AIO, because containers often forbid io_uring and seldom forbid AIO.
Status small_reader_open(int64_t most_bytes, SmallReader* reader) {
    if (syscall(SYS_io_setup, kMaxSmallReads, &reader->context) != 0) reader->context = 0;
    return map_memory(small_reader_bytes(most_bytes), &reader->blocks);
}

// Returns which extents were read whole. Only direct reads are submitted, since AIO does buffered ones
// synchronously.
static std::bitset<kMaxSmallReads> read_asynchronously(SmallReader& reader, std::span<const Extent> extents) {
    iocb requests[kMaxSmallReads], *list[kMaxSmallReads];
    int64_t count = 0;
    for (size_t i = 0; i < extents.size() && reader.context; i++) {
        const Extent& e = extents[i];
        requests[i] = {.aio_data = i,
                       .aio_lio_opcode = IOCB_CMD_PREAD,
                       .aio_fildes = uint32_t(e.source->file.fd),
                       .aio_buf = uintptr_t(e.to),
                       .aio_nbytes = uint64_t(round_up(e.end_bytes - e.offset_bytes, kBlockBytes)),
                       .aio_offset = e.offset_bytes};
        if (e.source->direct) list[count++] = &requests[i];
    }
    std::bitset<kMaxSmallReads> whole;
    for (int64_t open = count > 0 ? syscall(SYS_io_submit, reader.context, count, list) : 0; open > 0;) {
        io_event events[kMaxSmallReads];
        const int64_t ended = syscall(SYS_io_getevents, reader.context, open, open, events, nullptr);
        if (ended < 0 && errno == EINTR) continue;
        if (ended < 0) {
            syscall(SYS_io_destroy, std::exchange(reader.context, 0));  // which waits for the rest
            break;
        }
        for (const io_event& event : std::span(events, ended))
            whole[event.data] = event.res >= extents[event.data].end_bytes - extents[event.data].offset_bytes;
        open -= ended;
    }
    return whole;
}

// A read that AIO did not complete is repeated with pread, which also gives the error message.
Status read_together(SmallReader& reader, std::span<const SmallRead> reads) {
    assert(reads.size() <= kMaxSmallReads);
    const int64_t stride_bytes = reader.blocks.get_deleter().bytes / int64_t(kMaxSmallReads);
    Extent extents[kMaxSmallReads];
    for (size_t i = 0; i < reads.size(); i++)
        extents[i] = {reads[i].source, reads[i].offset_bytes / kBlockBytes * kBlockBytes,
                      reads[i].offset_bytes + reads[i].bytes, reader.blocks.get() + i * stride_bytes};
    const std::bitset<kMaxSmallReads> whole = read_asynchronously(reader, {extents, reads.size()});
    for (size_t i = 0; i < reads.size(); i++) {
        if (!whole[i]) TRY(read_extent(extents[i]));
        memcpy(reads[i].to, extents[i].to + reads[i].offset_bytes % kBlockBytes, size_t(reads[i].bytes));
    }
    return {};
}

}  // namespace spillway
