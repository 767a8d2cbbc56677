// Files and paths as people save and type them.
#pragma once

#include <string>

#include "base/status.h"

namespace spillway {

// Fails, saying what the file is instead, if it stands in for a model's file: a Git LFS pointer, a GGUF file
// or a web page. Whatever cannot be read at an offset, such as a pipe, passes.
Status refuse_stand_in(const std::string& path);

// A config, an index, a tokenizer file or the like, without a byte-order mark and with LF for CRLF.
Status read_text_file(const std::string& path, std::string* text);

// Fails if the mark is that of UTF-16.
Status drop_byte_order_mark(const std::string& name, std::string* text);
void drop_carriage_returns(std::string* text);  // those before a newline

// The words that follow a missing path in a message: "is missing", or a cause such as a dangling link.
std::string why_missing(const std::string& path);

// The shell leaves ~ alone in quotes, after --flag=, and in files of variables. `home` may be null.
std::string expand_home(const std::string& path, const char* home);

}  // namespace spillway
