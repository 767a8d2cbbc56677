// The GPU runtime's errors as Status, and its resources with owners.
#pragma once

#include <memory>

#include "backend/gpu/shim.h"
#include "base/file.h"

namespace spillway {

inline Status checked(GPU(Error_t) error, const char* doing) {
    if (error == GPU(Success)) return {};
    (void)GPU(GetLastError)();  // clears an error that does not stick
    return fail("%s: %s", doing, GPU(GetErrorString)(error));
}

struct FreeDeviceMemory {
    void operator()(uint8_t* p) const { (void)GPU(Free)(p); }
};
struct FreePinnedMemory {
    void operator()(uint8_t* p) const { (void)gpu_free_pinned(p); }
};
struct DestroyEvent {
    void operator()(GPU(Event_t) event) const { (void)GPU(EventDestroy)(event); }
};
struct DestroyStream {
    void operator()(GPU(Stream_t) stream) const { (void)GPU(StreamDestroy)(stream); }
};

using DeviceMemory = std::unique_ptr<uint8_t, FreeDeviceMemory>;
using PinnedMemory = std::unique_ptr<uint8_t, FreePinnedMemory>;  // kernels address it too
using Event = std::unique_ptr<std::remove_pointer_t<GPU(Event_t)>, DestroyEvent>;
using Stream = std::unique_ptr<std::remove_pointer_t<GPU(Stream_t)>, DestroyStream>;

inline Status allocate(int64_t bytes, DeviceMemory* memory) {
    void* p = nullptr;
    TRY(checked(GPU(Malloc)(&p, size_t(bytes)), ("taking " + human_bytes(bytes) + " of VRAM").c_str()));
    memory->reset(static_cast<uint8_t*>(p));
    return {};
}

inline Status allocate(int64_t bytes, PinnedMemory* memory) {
    void* p = nullptr;
    TRY(checked(gpu_allocate_pinned(&p, size_t(bytes)),
                ("pinning " + human_bytes(bytes) + " of RAM").c_str()));
    memory->reset(static_cast<uint8_t*>(p));
    return {};
}

}  // namespace spillway
