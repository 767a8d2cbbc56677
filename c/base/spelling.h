// Help with a name that was mistyped.
#pragma once

#include <span>
#include <string>

namespace spillway {

// " (did you mean NAME?)" with the name that is nearest to `typed`, or nothing if none is near.
std::string suggestion(const std::string& typed, std::span<const std::string> names);

}  // namespace spillway
