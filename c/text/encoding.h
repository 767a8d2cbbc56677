// The two ways in which vocabulary files encode a token's bytes as text.
// The decoders append to *bytes, and return false on a character outside their alphabet.
#pragma once

#include <string>
#include <string_view>

namespace spillway {

// tiktoken.model
std::string to_base64(std::string_view bytes);
bool from_base64(std::string_view text, std::string* bytes);

// tokenizer.json: a visible Latin-1 byte is its own character, and the other 68 are U+0100 onward.
std::string to_byte_level(std::string_view bytes);
bool from_byte_level(std::string_view text, std::string* bytes);

}  // namespace spillway
