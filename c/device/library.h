// Backends that are shared objects beside the program.
#pragma once

#include "base/status.h"

namespace spillway {

bool library_is_built(const char* backend);
// Finds a function of that backend's library, which must come from the same build as the program. With
// `has_plugins`, its symbols become global, for the plugins that it loads later.
Status find_in_library(const char* backend, const char* function, bool has_plugins, void** entry);

}  // namespace spillway
