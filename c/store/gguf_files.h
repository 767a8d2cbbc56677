// Which GGUF files make up a model. Wherever the folder of a checkpoint is asked for, the path of the first
// of them will do.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace spillway {

// NAME.gguf.header holds only the header of NAME.gguf. That is enough to check and plan a model before it is
// downloaded.
constexpr std::string_view kHeaderEnding = ".header";

// Whether the path ends in .gguf and is not a folder, or is a file that starts with GGUF's magic.
bool is_gguf(const std::string& path);

// All the files of the set that NAME-00002-of-00003.gguf belongs to, in order; any other name alone.
std::vector<std::string> split_set(const std::string& path);

struct GgufVariant {   // one quantisation of a model
    std::string name;  // "UD-IQ2_M"
    std::vector<std::string> paths;
};

// Groups files into variants, sorted by name. Vision towers, draft models and importance matrices are left
// out. A split set gets all its paths, even if only one was given.
std::vector<GgufVariant> gguf_variants(std::span<const std::string> paths);
// Those in a folder and in the folders directly within it.
std::vector<GgufVariant> gguf_variants_in(const std::string& folder);
std::string variant_names(std::span<const GgufVariant> variants);  // "a, b, c"

enum class Match { exactly, or_by_words };

// The variant with this name or file name, in any case; failing that, the only one whose name has these
// words, as UD-IQ2_M has IQ2_M. Without a name, that is the only variant. Null if there is none.
const GgufVariant* find_variant(std::span<const GgufVariant> variants, const std::string& name, Match match);

}  // namespace spillway
