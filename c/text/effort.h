// Reasoning efforts. Clients know more levels than any one model does.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace spillway {

// From the lowest up.
constexpr std::string_view kEfforts[] = {"minimal", "low", "medium", "high", "xhigh", "max"};

// The one of `levels` that is nearest to `effort` in kEfforts, the higher on a tie; empty if there are none.
std::string nearest_effort(std::span<const std::string> levels, std::string_view effort);

}  // namespace spillway
