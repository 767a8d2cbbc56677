// Fetching files over several connections at once.
#pragma once

#include "hub/cache.h"

namespace spillway {

// Brings the files into the cache, and links each into the commit's snapshot once its hash is right. A file's
// URL is `url_start` followed by its path.
Status download_files(Http& http, const std::string& url_start, const CachedModel& model,
                      const std::string& commit, std::span<const HubFile> files);

}  // namespace spillway
