// Cores and NUMA nodes, on hwloc's synthetic machines. `make test-numa` runs this file on qemu's nodes too.
#include <hwloc.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "base/numa.h"
#include "runner.h"

namespace spillway {

// `fast_cpus` is a list such as "4-7".
static Topology synthetic_topology(const char* description, const char* fast_cpus = nullptr) {
    hwloc_topology_t loaded;
    REQUIRE(hwloc_topology_init(&loaded) == 0);
    REQUIRE((hwloc_topology_set_synthetic(loaded, description) == 0 && hwloc_topology_load(loaded) == 0));
    if (fast_cpus) {
        hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
        hwloc_bitmap_list_sscanf(cpus, fast_cpus);
        hwloc_cpukinds_register(loaded, cpus, 1, 0, nullptr, 0);
        hwloc_bitmap_andnot(cpus, hwloc_topology_get_topology_cpuset(loaded), cpus);
        hwloc_cpukinds_register(loaded, cpus, 0, 0, nullptr, 0);
        hwloc_bitmap_free(cpus);
    }
    Topology topology = topology_of(loaded);
    hwloc_topology_destroy(loaded);
    return topology;
}

// Each core as CPU/NODE.
static std::string list_cores(const Topology& topology) {
    std::string list;
    for (const Core& core : topology.cores) list += strf("%d/%d ", core.cpu, topology.nodes[core.node]);
    return list;
}

TEST_CASE("threads take one hardware thread of each core: fast cores first, and the nodes in turn") {
    CHECK(list_cores(synthetic_topology("core:3 pu:2")) == "0/0 2/0 4/0 ");
    CHECK(list_cores(synthetic_topology("pack:2 [numa] core:2 pu:2")) == "0/0 4/1 2/0 6/1 ");
    CHECK(list_cores(synthetic_topology("pack:2 l3:2 [numa] core:1 pu:1")) == "0/0 1/1 2/2 3/3 ");
    CHECK(list_cores(synthetic_topology("pack:2 [numa] [numa] core:1 pu:1")) ==
          "0/0 1/2 ");  // with further memory
    CHECK(list_cores(synthetic_topology("core:5 pu:1", "3-4")) == "3/0 4/0 0/0 1/0 2/0 ");
}

TEST_CASE("only the cores that this process may use count") {
    const Lab with_other_threads;
    cpu_set_t allowed, one = {};
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    const int cpu = sched_getcpu();
    CPU_SET(cpu, &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
    Topology topology;
    const Status status = read_topology(&topology);
    sched_setaffinity(0, sizeof allowed, &allowed);
    REQUIRE_OK(status);
    CHECK((topology.cores.size() == 1 && topology.cores[0].cpu == cpu && topology.nodes.size() == 1));
}

TEST_CASE("a thread runs its own node's tasks before it helps the others") {
    Pool pool;
    REQUIRE_OK(pool_start(pool, 3, {.nodes = {0, 1, 2}, .node_of_cpu = std::vector(CPU_SETSIZE, 1)}));
    std::mutex mutex;
    std::map<std::thread::id, std::vector<int64_t>> turns;  // of the nodes, from the threads' own
    std::vector<int> runs(100);
    parallel_for(pool, std::ssize(runs), [&](int64_t task) {
        const std::lock_guard lock(mutex);
        turns[std::this_thread::get_id()].push_back((task + 2) % 3);
        runs[task]++;
    });
    CHECK(std::ranges::count(runs, 1) == 100);
    for (const auto& [thread, nodes] : turns) CHECK(std::ranges::is_sorted(nodes));
}

TEST_CASE("a slow thread is left with no more than a quarter of an even share") {
    constexpr int64_t kUnits = 4000, kThreads = 4;
    Lab lab(kThreads);
    std::atomic<int64_t> done = 0, slowest = 0;
    parallel_ranges(lab.pool, kUnits, [&](int64_t begin, int64_t end) {
        if (begin > 0) return void(done += end - begin);
        spin_until([&] { return done == kUnits - end; }, 60);
        slowest = kUnits - done;
    });
    CHECK((slowest > 0 && slowest <= kUnits / kThreads / 4));
}

TEST_CASE("each node takes the rows that begin in its stripes, which are an equal share") {
    constexpr int64_t kRowBytes = 3584, kRows = kStripePeriodBytes / kRowBytes;
    Mapping matrix;
    REQUIRE_OK(reserve_addresses(kRows * kRowBytes, &matrix));
    CHECK(reinterpret_cast<uintptr_t>(matrix.get()) % kStripePeriodBytes == 0);
    for (const int nodes : {2, 3, 8}) {
        Pool pool;
        REQUIRE_OK(pool_start(pool, nodes, {.nodes = std::vector(nodes, 0)}));
        std::vector<int> takers(kRows);
        parallel_node_ranges(pool, nodes, kRows, [&](int node, int64_t begin, int64_t end) {
            for_local_runs(pool, node, matrix.get(), kRowBytes, begin, end, [&](int64_t first, int64_t last) {
                for (int64_t row = first; row < last; row++) takers[row] += 1 + node;
            });
        });
        int64_t wrong = 0;
        for (int64_t row = 0; row < kRows; row++)
            wrong += takers[row] != 1 + row * kRowBytes / kStripeBytes % nodes;
        CHECK(wrong == 0);
    }
}

TEST_CASE("a model's pages move to their nodes, where bound workers read them to the same bits" *
          doctest::test_suite("numa") * doctest::skip()) {
    const Synthetic model(fixture("qwen3_moe"), {.experts = 128, .seed = 1});
    Runner runner(model.path);
    Pool& pool = runner.machine.pool;
    REQUIRE(pool.nodes > 1);
    REQUIRE_OK(engine_preload(runner.engine));
    std::vector<int64_t> placed(pool.nodes);
    for (const Shard& shard : runner.model.checkpoint.shards) {
        for (int64_t at = 0; at < shard.file_bytes; at += getpagesize()) {
            void* page = shard.mapping.get() + at;
            int found = -1;
            REQUIRE(syscall(SYS_move_pages, 0, 1, &page, nullptr, &found, 0) == 0);
            if (found < 0) continue;  // it holds no weights
            REQUIRE(found == pool.topology.nodes[node_of_address(pool, page)]);
            placed[node_of_address(pool, page)] += getpagesize();
        }
    }
    CHECK(std::ranges::min(placed) >= kStripeBytes);

    const Tokens tokens = random_tokens(1, 20);
    CHECK((runner.logits(tokens, 18) == Runner(model.path, {}, {.threads = 1}).logits(tokens, 18)));
    for (size_t i = 0; i < pool.workers.size(); i++) {
        cpu_set_t cpus;
        REQUIRE(pthread_getaffinity_np(pool.workers[i].native_handle(), sizeof cpus, &cpus) == 0);
        CHECK((CPU_COUNT(&cpus) == 1 && CPU_ISSET(pool.topology.cores[i + 1].cpu, &cpus)));
    }
}

}  // namespace spillway
