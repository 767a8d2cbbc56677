#include "device/device.h"

#include <dlfcn.h>

#include <cstring>

#include "base/os.h"
#include "device/build_id.h"

namespace spillway {

static std::string library_path(Backend backend) {
    return strf("%s/libspillway-%s.so", executable_folder().c_str(), backend_name(backend));
}

bool backend_is_built(Backend backend) {
    return backend == Backend::cpu || path_exists(library_path(backend));
}

Status device_open(Backend backend, const DeviceSettings& settings, Device* device) {
    if (backend == Backend::cpu) return cpu_open(settings, device);
    if (!backend_is_built(backend)) return fail("this build does not have that backend");
    // Never closed: GPU runtimes keep threads and exit handlers.
    void* library = dlopen(library_path(backend).c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "spillway_open_backend") : nullptr;
    if (!entry) return fail("%s", dlerror());
    // The tables and structs that it shares with the program may differ in any other build.
    const auto its_id = reinterpret_cast<decltype(&spillway_build_id)>(dlsym(library, "spillway_build_id"));
    if (!its_id || strcmp(its_id(), spillway_build_id()) != 0)
        return fail("%s is from another build (%.60s) than the program (%s); build and install them together",
                    library_path(backend).c_str(), its_id ? its_id() : "0.1.0", spillway_build_id());
    Status status;
    reinterpret_cast<decltype(&spillway_open_backend)>(entry)(settings, device, &status);
    return status;
}

}  // namespace spillway
