#include "backend/gpu/upload.h"

#include <cstring>

namespace spillway {

Status uploader_open(Pool* pool, GPU(Stream_t) stream, Uploader* uploader) {
    uploader->pool = pool;
    uploader->stream = stream;
    for (Event& owner : uploader->drained) {
        GPU(Event_t) event;
        TRY(checked(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "creating an event"));
        owner.reset(event);
    }
    return allocate(Uploader::kBuffers * Uploader::kBufferBytes, &uploader->ring);
}

// Writes bytes [begin, end) of the slot's image to `to`.
static void gather(uint8_t* to, int64_t begin, int64_t end, std::initializer_list<Weight> matrices) {
    int64_t offset = 0;
    const auto copy_part = [&](const uint8_t* from, int64_t bytes) {
        const int64_t first = std::max(begin, offset), last = std::min(end, offset + bytes);
        if (first < last) memcpy(to + first - begin, from + first - offset, size_t(last - first));
        offset += round_up(bytes, kSlotAlignBytes);
    };
    for (const Weight& w : matrices) {
        copy_part(w.codes, code_bytes(w));
        copy_part(w.scales, scale_bytes(w));
    }
}

Status upload(Uploader& u, uint8_t* slot, std::initializer_list<Weight> matrices) {
    constexpr int64_t kTaskBytes = 128 << 10;
    int64_t total_bytes = 0;
    for (const Weight& w : matrices) total_bytes += slot_bytes(w);
    for (int64_t begin = 0; begin < total_bytes; begin += Uploader::kBufferBytes) {
        const int64_t bytes = std::min(Uploader::kBufferBytes, total_bytes - begin);
        uint8_t* buffer = u.ring.get() + u.next * Uploader::kBufferBytes;
        TRY(checked(GPU(EventSynchronize)(u.drained[u.next].get()), "uploading weights"));
        parallel_for(*u.pool, ceil_div(bytes, kTaskBytes), [&](int64_t task) {
            const int64_t first = task * kTaskBytes;
            gather(buffer + first, begin + first, begin + std::min(bytes, first + kTaskBytes), matrices);
        });
        TRY(checked(GPU(MemcpyAsync)(slot + begin, buffer, size_t(bytes), GPU(MemcpyHostToDevice), u.stream),
                    "uploading weights"));
        TRY(checked(GPU(EventRecord)(u.drained[u.next].get(), u.stream), "uploading weights"));
        u.next = (u.next + 1) % Uploader::kBuffers;
    }
    return {};
}

}  // namespace spillway
