#include "backend/vulkan/upload.h"

#include <cstring>

namespace spillway {

Status uploader_open(const Context& context, Pool* pool, const Lane& compute, const Shared& shared,
                     Uploader* uploader) {
    *uploader = {pool, &compute, &shared};
    TRY(lane_open(context, context.families[1], &uploader->lane));
    return allocate(context, Side::host, Uploader::kRingBytes, &uploader->ring);
}

Status flush_uploads(Uploader& u) {
    return std::exchange(u.commands, nullptr) ? lane_submit(u.lane, *u.compute, u.last_reader) : Status{};
}

struct Source {
    const Buffer& buffer;
    int64_t start, bytes;
};

// As much of `from` as one buffer holds.
static Source source_of(Uploader& u, const uint8_t* from, int64_t bytes) {
    if (const int64_t position = shared_position(*u.shared, from, bytes); position >= 0) {
        const int64_t start = position % kPageBytes;
        return {u.shared->pages[position / kPageBytes], start, std::min(bytes, kPageBytes - start)};
    }
    constexpr int64_t kTaskBytes = 128 << 10;
    const Source staged = {u.ring,
                           int64_t(u.lane.submitted % Lane::kDepth) * Uploader::kBufferBytes + u.staged_bytes,
                           std::min(bytes, Uploader::kBufferBytes - u.staged_bytes)};
    parallel_for(*u.pool, ceil_div(staged.bytes, kTaskBytes), [&](int64_t task) {
        const int64_t first = task * kTaskBytes;
        memcpy(u.ring.mapped + staged.start + first, from + first,
               size_t(std::min(kTaskBytes, staged.bytes - first)));
    });
    u.staged_bytes += round_up(staged.bytes, kSlotAlignBytes);
    return staged;
}

// Bytes in the overlap of two pages go to both.
static void record_copy(VkCommandBuffer commands, const Space& space, int64_t offset, const Source& from) {
    for (int64_t page = std::max<int64_t>(offset - kOverlapBytes, 0) / kPageBytes;
         page * kPageBytes < offset + from.bytes; page++) {
        const Buffer& to = space.device[page];
        const int64_t start = page * kPageBytes;
        const int64_t first = std::max(offset, start), end = std::min(offset + from.bytes, start + to.bytes);
        const VkBufferCopy region = {VkDeviceSize(from.start + first - offset), VkDeviceSize(first - start),
                                     VkDeviceSize(end - first)};
        vkCmdCopyBuffer(commands, from.buffer.handle.get(), to.handle.get(), 1, &region);
    }
}

Status upload(Uploader& u, const Space& space, uint64_t offset, const void* from, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        if (!u.commands) {
            TRY(lane_begin(u.lane, &u.commands));
            u.staged_bytes = 0;
        }
        const Source source = source_of(u, static_cast<const uint8_t*>(from) + done, bytes - done);
        record_copy(u.commands, space, int64_t(offset) + done, source);
        done += source.bytes;
        if (u.staged_bytes == Uploader::kBufferBytes) TRY(flush_uploads(u));
    }
    return {};
}

}  // namespace spillway
