#include "device/device.h"

#include <dlfcn.h>

#include "base/os.h"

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
    Status status;
    reinterpret_cast<decltype(&spillway_open_backend)>(entry)(settings, device, &status);
    return status;
}

}  // namespace spillway
