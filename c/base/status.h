// How bad input and failing hardware are reported. Assertions are for our own bugs.
#pragma once

#include <string>

namespace spillway {

enum class Outcome { ok, failed, wrong_usage, cancelled };

struct [[nodiscard]] Status {
    Outcome outcome = Outcome::ok;
    std::string message;        // names the thing, the figures and the remedy
    bool is_numerical = false;  // the failure is a result that is not finite

    bool ok() const { return outcome == Outcome::ok; }
};

[[gnu::format(printf, 1, 2)]] Status fail(const char* format, ...);
[[gnu::format(printf, 1, 2)]] Status wrong_usage(const char* format, ...);
Status cancelled();
Status numerical(Status failure);

// printf into a string.
[[gnu::format(printf, 1, 2)]] std::string strf(const char* format, ...);

// Passes a failure up.
#define TRY(...)                                                                 \
    do {                                                                         \
        if (::spillway::Status tried = (__VA_ARGS__); !tried.ok()) return tried; \
    } while (false)

}  // namespace spillway
