// Re-encoded weights are never trusted once they or their source have changed.
#include <fcntl.h>

#include "engine/asking.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr PlanSettings kQ8 = {.context = 64, .formats = {Format::q8}};

Tokens answer(Runner& runner) {
    Asked request(random_tokens(1, 8), 8);
    return answer_alone(runner.engine, request);
}

Tokens answer(const Synthetic& model, const std::string& cache) {
    Runner runner(model.path, kQ8, {.threads = 1}, {}, cache);
    return answer(runner);
}

std::vector<std::string> files_ending(const std::string& folder, std::string_view ending) {
    std::vector<std::string> paths;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder))
        if (entry.path().extension() == ending) paths.push_back(entry.path());
    REQUIRE(!paths.empty());
    return paths;
}

// As cp -p does.
void overwrite(const std::string& path, int64_t offset_bytes, const std::string& bytes) {
    const fs::file_time_type date = fs::last_write_time(path);
    std::this_thread::sleep_for(std::chrono::milliseconds(11));  // a tick of the kernel's stamps
    File file;
    REQUIRE_OK(file_open(path, O_WRONLY, &file));
    REQUIRE_OK(file_write_at(file, offset_bytes, bytes));
    fs::last_write_time(path, date);
}

TEST_CASE("a copy is encoded again if its source or its own bytes change, though sizes and dates do not") {
    const Synthetic model(fixture("llama")), other(fixture("llama"), {.seed = 2});
    const TempFolder cache, other_cache;
    const Tokens first = answer(model, cache.path), second = answer(other, other_cache.path);
    REQUIRE(first != second);
    REQUIRE_OK(write_file(cache.path + "/notes.1.tmp", "not ours"));
    for (const std::string& path : files_ending(cache.path, ".q8"))
        overwrite(path, 4096, std::string(4096, 77));
    CHECK(answer(model, cache.path) == first);

    Runner running(model.path, {.context = 64}, {.threads = 1});
    for (const std::string& path : files_ending(other.path, ".safetensors")) {
        std::string bytes;
        REQUIRE_OK(read_file(path, &bytes));
        overwrite(fs::path(model.path) / fs::path(path).filename(), 0, bytes);
    }
    CHECK(answer(model, cache.path) == second);
    CHECK_FAILS(checkpoint_check(running.model.checkpoint), "was changed while in use");
    CHECK(path_exists(cache.path + "/notes.1.tmp"));
}

TEST_CASE("a running process repairs copies that are cut short or overwritten, and outlives their deletion") {
    const Synthetic model(fixture("llama"));
    const TempFolder cache;
    Runner runner(model.path, kQ8, {.threads = 1}, {}, cache.path);
    const Tokens want = answer(runner);
    const std::vector<std::string> paths = files_ending(cache.path, ".q8");
    fs::resize_file(paths[0], 100);
    overwrite(paths[1], 0, std::string(fs::file_size(paths[1]), 77));
    CHECK(answer(runner) == want);
    fs::remove_all(cache.path);
    CHECK(answer(runner) == want);
}

}  // namespace
}  // namespace spillway
