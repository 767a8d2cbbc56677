// The headers of GGUF files, which tell whether and how fast a model would run, ahead of its weights.
#pragma once

#include "hub/cache.h"

namespace spillway {

// Brings the start of each file to its header_path, unless that has it. Their address is `url_start` and
// their path. `verdict` fails if a header is not one that can be used, and the call only if the transfer
// does.
Status fetch_headers(Http& http, const std::string& url_start, const CachedModel& model,
                     const std::string& commit, std::span<const HubFile> files, Status* verdict);

}  // namespace spillway
