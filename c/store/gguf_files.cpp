#include "store/gguf_files.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/file.h"

namespace spillway {

constexpr std::string_view kEnding = ".gguf";

namespace {

struct FileName {  // STEM-00002-of-00003.gguf
    std::string stem, ending;
    int count = 0;  // 0 if it is not of a set
};

}  // namespace

bool is_gguf(const std::string& path) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) return path.ends_with(kEnding) && !is_folder(path);
    File file;
    std::string magic;
    return path.ends_with(kEnding) || (file_open(path, O_RDONLY, &file).ok() &&
                                       file_read_at(file, 0, 4, &magic).ok() && magic == "GGUF");
}

static FileName parse_name(const std::string& path) {
    constexpr std::string_view kPattern = "-#####-of-#####";
    const size_t end = path.size() - (path.ends_with(kHeaderEnding) ? kHeaderEnding.size() : 0);
    if (!std::string_view(path).substr(0, end).ends_with(kEnding)) return {path};
    FileName whole = {path.substr(0, end - kEnding.size()), path.substr(end - kEnding.size())};
    if (whole.stem.size() < kPattern.size()) return whole;
    const std::string numbers = whole.stem.substr(whole.stem.size() - kPattern.size());
    const auto fits = [](char c, char wanted) { return wanted == '#' ? c >= '0' && c <= '9' : c == wanted; };
    if (!std::ranges::equal(numbers, kPattern, fits)) return whole;
    const int number = std::stoi(numbers.substr(1)), count = std::stoi(numbers.substr(10));
    if (number < 1 || number > count) return whole;
    return {whole.stem.substr(0, whole.stem.size() - kPattern.size()), whole.ending, count};
}

std::vector<std::string> split_set(const std::string& path) {
    const FileName name = parse_name(path);
    if (name.count == 0) return {path};
    std::vector<std::string> paths(name.count);
    for (int i = 0; i < name.count; i++)
        paths[i] = strf("%s-%05d-of-%05d%s", name.stem.c_str(), i + 1, name.count, name.ending.c_str());
    return paths;
}

static std::string lower_case(std::string text) {
    for (char& c : text) c = char(tolower(uint8_t(c)));
    return text;
}

static std::string file_stem(const std::string& path) {
    return parse_name(path).stem.substr(path.rfind('/') + 1);
}

// Whether `words` stand in `name` between its ends, hyphens or dots.
static bool has_words(const std::string& name, const std::string& words) {
    const auto enclosed = [](const std::string& text) {
        std::string plain = '-' + lower_case(text) + '-';
        std::ranges::replace(plain, '.', '-');
        return plain;
    };
    return enclosed(name).find(enclosed(words)) != std::string::npos;
}

static bool is_model(const std::string& path) {
    const std::string stem = lower_case(file_stem(path));
    return path.ends_with(kEnding) && stem.find("mmproj") == stem.npos && !stem.starts_with("imatrix") &&
           !stem.ends_with(".imatrix") && !stem.starts_with("mtp-") && !stem.starts_with("dflash-") &&
           !stem.starts_with("dspark-");
}

static bool starts_with_type(std::string_view word) {
    if (word.starts_with("ud-")) word.remove_prefix(3);
    return std::ranges::any_of(
        std::array<std::string_view, 8>{"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"},
        [&](std::string_view letters) {
            return word.starts_with(letters) && word.size() > letters.size() &&
                   isdigit(uint8_t(word[letters.size()]));
        });
}

// The stem from the first word that names a type, or else all of it.
static std::string short_name(const std::string& stem) {
    const std::string lower = lower_case(stem);
    for (size_t at = 0; at < lower.size(); at++) {
        const bool starts_word = at == 0 || lower[at - 1] == '-' || lower[at - 1] == '.';
        if (starts_word && starts_with_type(std::string_view(lower).substr(at))) return stem.substr(at);
    }
    return stem;
}

std::vector<GgufVariant> gguf_variants(std::span<const std::string> paths) {
    std::map<std::pair<std::string, int>, std::string> sets;  // a path of each
    for (const std::string& path : paths)
        if (const FileName name = parse_name(path); is_model(path)) sets[{name.stem, name.count}] = path;
    std::map<std::string, int> uses;
    for (const auto& [set, path] : sets) uses[lower_case(short_name(file_stem(path)))]++;
    std::vector<GgufVariant> variants;
    for (const auto& [set, path] : sets) {
        const std::string name = short_name(file_stem(path));
        variants.push_back({uses[lower_case(name)] == 1 ? name : set.first, split_set(path)});
    }
    std::ranges::sort(variants, {}, &GgufVariant::name);
    return variants;
}

std::vector<GgufVariant> gguf_variants_in(const std::string& folder) {
    const std::filesystem::path root = folder;
    std::vector<std::string> paths;
    for (const std::string& name : list_folder(folder)) {
        paths.push_back(name);
        for (const std::string& inner : list_folder(root / name)) paths.push_back((name + '/').append(inner));
    }
    std::vector<GgufVariant> variants = gguf_variants(paths);
    for (GgufVariant& variant : variants)
        for (std::string& path : variant.paths) path = root / path;
    return variants;
}

std::string variant_names(std::span<const GgufVariant> variants) {
    std::string names;
    for (const GgufVariant& variant : variants) names.append(names.empty() ? "" : ", ").append(variant.name);
    return names;
}

const GgufVariant* find_variant(std::span<const GgufVariant> variants, const std::string& name, Match match) {
    std::vector<const GgufVariant*> near;
    for (const GgufVariant& variant : variants) {
        const bool is_named = lower_case(variant.name) == lower_case(name) ||
                              lower_case(file_stem(variant.paths[0])) == lower_case(parse_name(name).stem);
        if (is_named && !name.empty()) return &variant;
        if (name.empty() || has_words(variant.name, name)) near.push_back(&variant);
    }
    return match == Match::or_by_words && near.size() == 1 ? near[0] : nullptr;
}

}  // namespace spillway
