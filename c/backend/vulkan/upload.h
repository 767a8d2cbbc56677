// Bytes from any host memory into a space. The worker threads fill a ring of staging buffers while the copy
// engine drains it, and the shaders go on meanwhile. Shared memory needs no staging.
#pragma once

#include "backend/vulkan/memory.h"

namespace spillway {

struct Uploader {
    static constexpr int64_t kBufferBytes = 6 << 20;  // one for each command buffer of the lane
    static constexpr int64_t kRingBytes = Lane::kDepth * kBufferBytes;

    Pool* pool;
    const Lane* compute;
    const Shared* shared;
    Lane lane;
    Buffer ring;
    uint64_t last_reader = 0;  // the submission of `compute` that may read what is now being overwritten
    VkCommandBuffer commands = nullptr;  // being recorded
    int64_t staged_bytes = 0;            // in their buffer
};

Status uploader_open(const Context& context, Pool* pool, const Lane& compute, const Shared& shared,
                     Uploader* uploader);

// Unless it is shared, `from` is not needed once this returns.
Status upload(Uploader& uploader, const Space& space, uint64_t offset, const void* from, int64_t bytes);

// Afterwards everything has arrived when the lane's last submission has finished.
Status flush_uploads(Uploader& uploader);

}  // namespace spillway
