#include "device/library.h"

#include <dlfcn.h>

#include <cstring>

#include "base/file.h"
#include "base/os.h"
#include "device/build_id.h"

namespace spillway {

static std::string library_path(const char* backend) {
    return strf("%s/libspillway-%s.so", executable_folder().c_str(), backend);
}

bool library_is_built(const char* backend) { return path_exists(library_path(backend)); }

Status find_in_library(const char* backend, const char* function, bool has_plugins, void** entry) {
    if (!library_is_built(backend)) return fail("this build does not have that backend");
    // Never closed: GPU runtimes and MPI keep threads and exit handlers.
    void* library =
        dlopen(library_path(backend).c_str(), RTLD_NOW | (has_plugins ? RTLD_GLOBAL : RTLD_LOCAL));
    *entry = library ? dlsym(library, function) : nullptr;
    if (!*entry) return fail("%s", dlerror());
    // The tables and structs that it shares with the program may differ in any other build.
    const auto its_id = reinterpret_cast<decltype(&spillway_build_id)>(dlsym(library, "spillway_build_id"));
    if (!its_id || strcmp(its_id(), spillway_build_id()) != 0)
        return fail("%s is from another build (%.60s) than the program (%s); build and install them together",
                    library_path(backend).c_str(), its_id ? its_id() : "0.1.0", spillway_build_id());
    return {};
}

}  // namespace spillway
