// The reference tokenizers know Unicode 16. A system's Oniguruma may know only 13, and would take a newer
// letter or emoji for an unassigned code.
#pragma once

#include <string>
#include <string_view>

namespace spillway {

// `text` with an old character in the place of each recent one, such that a pattern splits it at the offsets
// where it should split `text`. Empty if there is nothing to replace.
std::string without_recent_characters(std::string_view text);

}  // namespace spillway
