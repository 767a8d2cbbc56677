// The headers of GGUF files, which tell whether and how fast a model would run, ahead of its weights.
#pragma once

#include "hub/cache.h"

namespace spillway {

// Fetches each file's header to its header_path, unless it is there already. A file's URL is `url_start`
// followed by its path. An unusable header is reported in `verdict`; the call fails only if a transfer does.
Status fetch_headers(Http& http, const std::string& url_start, const CachedModel& model,
                     const std::string& commit, std::span<const HubFile> files, Status* verdict);

}  // namespace spillway
