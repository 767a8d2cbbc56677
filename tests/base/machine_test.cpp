// Memory and processors, as a made-up kernel describes them; and the threads that use them.
#include "base/file.h"
#include "base/os.h"
#include "base/pool.h"
#include "support.h"

namespace spillway {

struct Kernel : TempFolder {
    void says(const std::string& file, const std::string& text) const {
        REQUIRE_OK(make_folders(path + file.substr(0, file.rfind('/'))));
        REQUIRE_OK(write_file(path + file, text));
    }
};

TEST_CASE("the RAM to plan with is the least that the machine and any cgroup above us allow") {
    const Kernel kernel;
    kernel.says("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n");
    CHECK(available_ram_bytes(kernel.path) == 8000 * 1024);

    kernel.says("/proc/self/cgroup", "0::/user/app\n");
    kernel.says("/sys/fs/cgroup/user/app/memory.max", "max\n");
    kernel.says("/sys/fs/cgroup/user/memory.max", "5000000\n");
    kernel.says("/sys/fs/cgroup/user/memory.stat", "anon 1000000\nfile 3000000\n");
    CHECK(available_ram_bytes(kernel.path) == 4000000);

    kernel.says("/proc/self/cgroup", "4:memory:/job\n0::/\n");
    kernel.says("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "3000000\n");
    kernel.says("/sys/fs/cgroup/memory/job/memory.stat", "rss 7\ntotal_rss 500000\n");
    CHECK(available_ram_bytes(kernel.path) == 2500000);
}

TEST_CASE("there is a thread for each core, within a cgroup's quota") {
    const Kernel kernel;
    kernel.says("/proc/self/cgroup", "0::/app\n");
    kernel.says("/sys/fs/cgroup/app/cpu.max", "250000 100000\n");
    CHECK(default_threads(8, kernel.path) == 2);
    kernel.says("/sys/fs/cgroup/app/cpu.max", "max 100000\n");
    CHECK(default_threads(8, kernel.path) == 8);
}

TEST_CASE("sleeping workers wake, and a side task runs once beside the caller's loops") {
    for (const int threads : {1, 2, 3}) {
        Pool pool;
        REQUIRE_OK(pool_start(pool, threads));
        int64_t side_tasks = 0;
        std::vector<int> runs(50);
        for (int round = 0; round < 200; round++) {
            if (round % 100 == 0) REQUIRE(spin_until([&] { return pool.sleepers == threads - 1; }, 60));
            side_by_side(
                pool, [&] { side_tasks++; },
                [&] { parallel_for(pool, std::ssize(runs), [&](int64_t task) { runs[task]++; }); });
        }
        CHECK((side_tasks == 200 && std::ranges::count(runs, 200) == 50));
    }
}

}  // namespace spillway
