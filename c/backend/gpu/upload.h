// Weights from mapped files to the GPU. Copied straight from pageable memory they would cross at a
// seventh of the bus's rate, so the worker threads move them through a ring of pinned buffers.
#pragma once

#include <span>

#include "backend/gpu/runtime.h"
#include "base/pool.h"
#include "device/job.h"

namespace spillway {

struct Uploader {
    static constexpr int kBuffers = 4;
    static constexpr int64_t kBufferBytes = 6 << 20;

    Pool* pool = nullptr;
    GPU(Stream_t) stream = nullptr;
    PinnedMemory ring;
    Event drained[kBuffers];
    int next = 0;
};

Status uploader_open(Pool* pool, GPU(Stream_t) stream, Uploader* uploader);

// Lays the matrices out one after another, as a slot holds them. The copy is ordered with the stream's
// kernels.
Status upload(Uploader& uploader, uint8_t* slot, std::initializer_list<Weight> matrices);

}  // namespace spillway
