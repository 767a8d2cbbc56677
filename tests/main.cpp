#define DOCTEST_CONFIG_IMPLEMENT
#include <set>

#include "numeric.h"

namespace spillway {

static std::set<std::string> opened_gpus;

bool is_demanded(Backend backend) {
    const char* names = getenv("SPILLWAY_TEST_BACKENDS");
    return names && strstr(names, backend_name(backend));
}

bool open_for_tests(Backend backend, const DeviceSettings& settings, Device* device) {
    const Status status = device_open(backend, settings, device);
    if (is_demanded(backend)) REQUIRE_OK(status);
    if (status.ok()) opened_gpus.insert(strf("%s (%s)", backend_name(backend), device->description.c_str()));
    return status.ok();
}

}  // namespace spillway

int main(int argc, char** argv) {
    const int result = doctest::Context(argc, argv).run();
    printf("the tests ran on: ");
    for (const std::string& gpu : spillway::opened_gpus) printf("%s, ", gpu.c_str());
    printf("cpu%s\n", spillway::opened_gpus.empty() ? " alone; those that need a GPU checked nothing" : "");
    return result;
}
