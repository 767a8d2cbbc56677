// The folders of c/ depend on one another only in the order that docs/architecture.md lists them in.
#include <algorithm>

#include "base/file.h"
#include "support.h"

namespace spillway {

namespace fs = std::filesystem;

// What stands between each `before` and the next `after`.
static std::vector<std::string> pieces(const std::string& text, std::string_view before, char after) {
    std::vector<std::string> found;
    for (size_t at = 0; (at = text.find(before, at)) != text.npos;) {
        at += before.size();
        found.push_back(text.substr(at, text.find(after, at) - at));
    }
    return found;
}

// "backend/cpu" or "models/llama"; empty for a file that is of no one backend or family.
static std::string private_folder(const std::string& path) {
    const size_t end = path.find('/', path.find('/') + 1);
    return end == path.npos ? "" : path.substr(0, end);
}

static bool is_behind_engine(const std::string& header) {
    return std::ranges::any_of(std::array{"state/", "experts/", "step/", "plan/", "runtime/", "engine/"},
                               [&](const char* folder) { return header.starts_with(folder); });
}

TEST_CASE("includes run one way, and none reaches into a backend, a family or the engine from outside") {
    std::string page;
    REQUIRE_OK(read_file("docs/architecture.md", &page));
    const size_t start = page.find("| `base`");
    const std::vector<std::string> folders =
        pieces('\n' + page.substr(start, page.find("\n\n", start) - start), "\n| `", '`');
    const auto rank = [&](const std::string& path) {
        const auto folder = std::ranges::find_if(
            folders, [&](const std::string& name) { return path.starts_with(name + '/'); });
        REQUIRE_MESSAGE((folder != folders.end()), "docs/architecture.md lists no folder for ", path);
        return folder - folders.begin();
    };

    int64_t includes = 0;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator("c")) {
        if (!entry.is_regular_file()) continue;
        const std::string path = entry.path().lexically_relative("c");
        std::string source;
        REQUIRE_OK(read_file(entry.path(), &source));
        for (const std::string& header : pieces(source, "#include \"", '"')) {
            if (header.ends_with(".inc")) continue;
            INFO(path, " includes ", header);
            CHECK(rank(header) <= rank(path));
            CHECK((private_folder(header).empty() || private_folder(header) == private_folder(path)));
            const bool is_front_end = rank(path) > rank("engine/") && !path.starts_with("bench/");
            CHECK((!is_front_end || !is_behind_engine(header) || header == "engine/api.h"));
            includes++;
        }
    }
    CHECK(includes > 300);
}

}  // namespace spillway
