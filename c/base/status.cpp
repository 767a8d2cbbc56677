#include "base/status.h"

#include <cstdarg>
#include <cstdio>

namespace spillway {

static std::string formatted(const char* format, va_list args) {
    va_list again;
    va_copy(again, args);
    std::string text(size_t(vsnprintf(nullptr, 0, format, args)), '\0');
    vsnprintf(text.data(), text.size() + 1, format, again);
    va_end(again);
    return text;
}

std::string strf(const char* format, ...) {
    va_list args;
    va_start(args, format);
    std::string text = formatted(format, args);
    va_end(args);
    return text;
}

Status fail(const char* format, ...) {
    va_list args;
    va_start(args, format);
    Status status{Outcome::failed, formatted(format, args)};
    va_end(args);
    return status;
}

Status numerical(Status failure) {
    failure.is_numerical = true;
    return failure;
}

Status wrong_usage(const char* format, ...) {
    va_list args;
    va_start(args, format);
    Status status{Outcome::wrong_usage, formatted(format, args)};
    va_end(args);
    return status;
}

Status cancelled() { return {Outcome::cancelled, "interrupted"}; }

}  // namespace spillway
