// One safetensors file: mapped, with every entry of its header checked against the file.
#pragma once

#include "store/shard.h"

namespace spillway {

int64_t dtype_bits(std::string_view dtype);  // of one that the format has

// A file that is merely short is no failure here, so that the caller can name all such files at once.
Status safetensors_open(const std::string& path, Shard* shard);

}  // namespace spillway
