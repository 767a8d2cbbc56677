// spillway-fuzz --target=NAME CORPUS [libFuzzer's options], from the repository's root.
#include <cstdio>
#include <filesystem>

#include "base/file.h"
#include "fuzz/target.h"

using namespace spillway;

namespace {

struct Session {
    const fuzz::Target* target = nullptr;
    std::string folder = std::filesystem::temp_directory_path() / "spillway-fuzz-XXXXXX";

    ~Session() {
        std::error_code ignored;
        std::filesystem::remove_all(folder, ignored);
    }
} session;  // libFuzzer's entry points can reach nothing else

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
    for (const fuzz::Target* target : fuzz::kTargets)
        if (*argc > 2 && (*argv)[1] == strf("--target=%s", target->name)) session.target = target;
    if (!session.target || !mkdtemp(session.folder.data())) {
        fputs("usage: spillway-fuzz --target=NAME CORPUS_FOLDER|INPUT_FILE\n", stderr);
        exit(2);
    }
    const std::vector<std::string> seeds = session.target->prepare(session.folder);
    if (const char* corpus = (*argv)[2]; make_folders(corpus).ok())
        for (size_t i = 0; i < seeds.size(); i++)
            fuzz::must(write_file(strf("%s/seed-%zu", corpus, i), seeds[i]));
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
    if (seed % 2) return LLVMFuzzerMutate(data, size, max_size);
    const std::string mutant = fuzz::mutate({reinterpret_cast<const char*>(data), size}, seed);
    return mutant.copy(reinterpret_cast<char*>(data), max_size);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const Status status = session.target->run(session.folder, {reinterpret_cast<const char*>(data), size});
    assert(status.ok() == status.message.empty());
    return 0;
}
}
#pragma GCC visibility pop
