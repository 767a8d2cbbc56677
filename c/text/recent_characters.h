// The reference tokenizers split by Unicode 16 and normalise by Unicode 9, whatever the system's libraries
// know. An older Oniguruma would take a recent letter or emoji for an unassigned code.
#pragma once

#include <string>
#include <string_view>

namespace spillway {

// `text` with an old character in the place of each recent one, such that a pattern splits it at the offsets
// where it should split `text`. Empty if there is nothing to replace.
std::string without_recent_characters(std::string_view text);

// NFC, in which the marks that came after Unicode 9 neither move nor compose.
std::string to_nfc_of_unicode_9(std::string_view text);

}  // namespace spillway
