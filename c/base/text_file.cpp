#include "base/text_file.h"

#include <fcntl.h>
#include <strings.h>

#include <filesystem>

#include "base/file.h"

namespace spillway {

namespace fs = std::filesystem;

Status refuse_stand_in(const std::string& path) {
    constexpr int64_t kStartBytes = 23;
    std::error_code ignored;
    File file;
    std::string start;
    if (!fs::is_regular_file(path, ignored) || !file_open(path, O_RDONLY, &file).ok() ||
        !file_read_at(file, 0, kStartBytes, &start).ok())
        return {};
    if (start == "version https://git-lfs")
        return fail("%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                    path.c_str());
    if (start.starts_with("GGUF"))
        return fail("%s is a GGUF file, which is not what belongs there; give it as the model itself",
                    path.c_str());
    if (strncasecmp(start.c_str(), "<!doctype html", 14) == 0)
        return fail("%s is a web page, not the file itself; fetch the model with `spillway pull HUB_ID`",
                    path.c_str());
    return {};
}

Status drop_byte_order_mark(const std::string& name, std::string* text) {
    if (text->starts_with("\xff\xfe") || text->starts_with("\xfe\xff"))
        return fail("%s is UTF-16; save it as UTF-8", name.c_str());
    if (text->starts_with("\xef\xbb\xbf")) text->erase(0, 3);
    return {};
}

void drop_carriage_returns(std::string* text) {
    std::string& t = *text;
    size_t kept = std::min(t.find('\r'), t.size());
    for (size_t at = kept; at < t.size(); at++)
        if (t[at] != '\r' || t[at + 1] != '\n') t[kept++] = t[at];
    t.resize(kept);
}

Status read_text_file(const std::string& path, std::string* text) {
    TRY(refuse_stand_in(path));
    TRY(read_file(path, text));
    drop_carriage_returns(text);
    return drop_byte_order_mark(path, text);
}

std::string why_missing(const std::string& path) {
    std::error_code error;
    if (!fs::exists(path, error) && error) return "cannot be reached: " + error.message();
    const std::string target = fs::read_symlink(path, error);
    return error ? "is missing" : "is a link to " + target + ", which is missing";
}

std::string expand_home(const std::string& path, const char* home) {
    return home && (path == "~" || path.starts_with("~/")) ? home + path.substr(1) : path;
}

}  // namespace spillway
