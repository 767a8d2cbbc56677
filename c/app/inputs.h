// What the user gives a command to read. No path means standard input.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace spillway {

// UTF-8, exactly as it is but for a byte-order mark.
Status read_input(const std::optional<std::string>& path, std::string* text);
// The same whichever editor saved it: also with LF for CRLF, and without the newline that ends its last line.
Status read_prose(const std::optional<std::string>& path, std::string* text);

// Adds a file to the start of a message: its name, and its text in a code block. "-" is standard input.
Status attach_file(const std::string& path, std::string* message);

// Whether standard input has something to read, or has ended, within that time.
bool input_arrives(double seconds);

bool is_yes(const std::string& answer);

Status read_token_file(const std::string& path, std::vector<int32_t>* tokens);

}  // namespace spillway
