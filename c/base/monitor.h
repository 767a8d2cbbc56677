// The link between long-running work and its caller: progress and notices go out, cancellation comes in.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace spillway {

enum class Unit { bytes, tokens };

// Every member may be null.
struct Monitor {
    const std::atomic<bool>* cancel = nullptr;
    void* context = nullptr;
    void (*on_progress)(void* context, std::string_view task, int64_t done, int64_t total, Unit) = nullptr;
    void (*on_notice)(void* context, std::string_view line) = nullptr;
};

inline bool is_cancelled(const Monitor& m) { return m.cancel && m.cancel->load(std::memory_order_relaxed); }

// A task ends with done == total. Call it as often as is handy: the display limits its own rate.
inline void progress(const Monitor& m, std::string_view task, int64_t done, int64_t total, Unit unit) {
    if (m.on_progress) m.on_progress(m.context, task, done, total, unit);
}

inline void notice(const Monitor& m, std::string_view line) {
    if (m.on_notice) m.on_notice(m.context, line);
}

}  // namespace spillway
