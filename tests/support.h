// What every test file needs.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/file.h"
#include "base/monitor.h"

#define REQUIRE_OK(...)                               \
    do {                                              \
        const ::spillway::Status got = (__VA_ARGS__); \
        REQUIRE_MESSAGE(got.ok(), got.message);       \
    } while (false)

// The call fails, and its message holds `words`.
#define CHECK_FAILS(call, words)                                                  \
    do {                                                                          \
        const ::spillway::Status got = (call);                                    \
        CHECK_FALSE(got.ok());                                                    \
        CHECK_MESSAGE(got.message.find(words) != std::string::npos, got.message); \
    } while (false)

namespace spillway {

inline std::string contents(const std::string& path) {
    std::string data;
    REQUIRE_OK(read_file(path, &data));
    return data;
}

inline Monitor collect_notices(std::vector<std::string>* notices) {
    return {.context = notices, .on_notice = [](void* all, std::string_view line) {
                static_cast<std::vector<std::string>*>(all)->emplace_back(line);
            }};
}

struct TempFolder {
    std::string path = (std::filesystem::temp_directory_path() / "spillway-test-XXXXXX").string();

    TempFolder() { REQUIRE(mkdtemp(path.data()) != nullptr); }
    TempFolder(const TempFolder&) = delete;
    ~TempFolder() {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }
};

}  // namespace spillway
