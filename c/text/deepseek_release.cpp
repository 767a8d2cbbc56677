#include "text/deepseek_release.h"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "base/file.h"
#include "base/json.h"
#include "store/gguf.h"
#include "store/gguf_files.h"

namespace spillway {

constexpr std::string_view kRevisedWords = "Beyond maximum";  // only the later releases ask for that effort

static bool holds(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// From the last "v4" of a path or a hub id up to the next slash, in lower case: "v4-flash-0731".
static std::string model_name(std::string path) {
    for (char& c : path) c = c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
    const size_t at = path.rfind("v4");
    return at == path.npos ? "" : path.substr(at, path.find('/', at) - at);
}

static bool names_revision(const std::string& path) {
    return holds(model_name(path), "-0731") || holds(model_name(path), "-0813");
}

static Status gguf_has_revised_efforts(const std::string& path, bool* is_revised) {
    Json metadata;
    TRY(read_gguf_metadata(path, GgufLists::no_vocabulary, &metadata));
    Status status;
    const std::string source = text(fields_of(metadata, path, &status), "tokenizer.chat_template", "");
    *is_revised = holds(source, kRevisedWords) || names_revision(path);
    return status;
}

Status has_revised_efforts(const std::string& folder, bool* is_revised) {
    if (is_gguf(folder)) return gguf_has_revised_efforts(folder, is_revised);
    for (const char* name : {"/encoding/encoding_dsv4.py", "/encoding_dsv4.py"}) {
        std::string encoder;
        if (path_exists(folder + name)) TRY(read_file(folder + name, &encoder));
        *is_revised = holds(encoder, kRevisedWords);
        if (holds(encoder, "Reasoning Effort:")) return {};
    }
    Json config;
    TRY(read_json(folder + "/config.json", &config));
    Status status;
    const Fields f = fields_of(config, folder + "/config.json", &status);
    std::error_code ignored;
    for (const std::string& path :
         {text(f, "_name_or_path", ""), std::filesystem::absolute(folder, ignored).string()}) {
        const std::string name = model_name(path);
        *is_revised = names_revision(path);
        // These two are the first release with a draft head added.
        if (*is_revised || holds(name, "v4-flash-dspark") || holds(name, "v4-pro-dspark")) return status;
    }
    *is_revised = has(f, "dspark_block_size");
    return status;
}

}  // namespace spillway
