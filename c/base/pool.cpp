#include "base/pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cmath>
#include <system_error>

#include "base/os.h"

namespace spillway {

// Longer than the gaps within and between decode steps: waking a sleeper costs some 50 us.
constexpr double kIdleSpinSeconds = 2e-3;

bool spin_until(bool (*done)(const void*), const void* context, double seconds) {
    double deadline = 0;
    while (true) {
        for (int i = 0; i < 512; i++) {
            if (done(context)) return true;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
        if (deadline == 0) deadline = now_seconds() + seconds;
        if (now_seconds() > deadline) return false;
        std::this_thread::yield();
    }
}

// Not atomic::wait: that counts its sleepers in a table of which each shared object has its own, so a GPU
// backend's loops would wake nobody.
static void sleep_through(Pool& pool, uint32_t epoch) {
    pool.sleepers++;
    syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_PRIVATE, epoch, nullptr);
    pool.sleepers--;
}

static void wake(Pool& pool) {
    pool.epoch++;
    if (pool.sleepers > 0) syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static int64_t node_tasks(const Pool& pool, int node) {
    return (pool.tasks + pool.nodes - 1 - node) / pool.nodes;
}

// The thread that starts a loop is not bound to a core, so its node must be looked up each time.
static int current_node(const Pool& pool) {
    const std::vector<int>& node_of_cpu = pool.topology.node_of_cpu;
    const int cpu = pool.nodes > 1 ? sched_getcpu() : -1;
    return cpu >= 0 && cpu < std::ssize(node_of_cpu) ? std::max(0, node_of_cpu[cpu]) : 0;
}

// A claimed task keeps its loop open, so the loop's description is safe to read only after a claim.
static void drain(Pool& pool) {
    int64_t done = 0;
    for (int own = current_node(pool), i = 0; i < pool.nodes; i++) {
        const int node = (own + i) % pool.nodes;
        for (int64_t left; (left = pool.queues[node].unclaimed.fetch_sub(1, std::memory_order_acquire)) > 0;
             done++)
            pool.body(pool.context, (node_tasks(pool, node) - left) * pool.nodes + node);
    }
    if (done > 0) pool.unfinished.fetch_sub(done, std::memory_order_release);
}

static void bind_worker(const Topology& topology, size_t index, size_t threads) {
    if (topology.cores.empty()) return;
    const Core& core = topology.cores[index % topology.cores.size()];
    cpu_set_t cpus = {};
    for (int cpu = 0; cpu < std::ssize(topology.node_of_cpu); cpu++)
        if (threads == topology.cores.size() ? cpu == core.cpu : topology.node_of_cpu[cpu] == core.node)
            CPU_SET(cpu, &cpus);
    pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus);
}

static void work(Pool* pool, size_t index, size_t threads) {
    leave_signals_to_main_thread();
    bind_worker(pool->topology, index, threads);
    for (uint32_t seen = 0; !pool->stopping; drain(*pool)) {
        if (!spin_until([&] { return pool->epoch != seen; }, kIdleSpinSeconds)) sleep_through(*pool, seen);
        seen = pool->epoch;
        if (index != 1 || !pool->has_side_task) continue;
        pool->side_task(pool->side_task_context);
        pool->has_side_task = false;
    }
}

Status pool_start(Pool& pool, int threads, const Topology& topology) {
    pool.topology = topology;
    pool.nodes = threads < std::ssize(topology.nodes) ? 1 : int(topology.nodes.size());
    try {
        for (int i = 1; i < threads; i++) pool.workers.emplace_back(work, &pool, i, threads);
    } catch (const std::system_error& error) {
        return fail("cannot start %d threads: %s; lower --threads", threads, error.what());
    }
    return {};
}

void pool_run(Pool& pool, int64_t tasks, void (*body)(const void*, int64_t), const void* context) {
    if (tasks <= 1 || pool.workers.empty()) {
        for (int64_t task = 0; task < tasks; task++) body(context, task);
        return;
    }
    pool.body = body;
    pool.context = context;
    pool.tasks = tasks;
    pool.unfinished.store(tasks, std::memory_order_relaxed);
    for (int node = 0; node < pool.nodes; node++)
        pool.queues[node].unclaimed.store(node_tasks(pool, node), std::memory_order_release);
    wake(pool);
    drain(pool);
    spin_until([&] { return pool.unfinished.load(std::memory_order_acquire) == 0; }, INFINITY);
}

void pool_send(Pool& pool, void (*side_task)(const void*), const void* context) {
    if (pool.workers.empty()) return side_task(context);
    pool.side_task = side_task;
    pool.side_task_context = context;
    pool.has_side_task = true;
    wake(pool);
}

void pool_await_side_task(Pool& pool) {
    spin_until([&] { return !pool.has_side_task; }, INFINITY);
}

Pool::~Pool() {
    stopping = true;
    wake(*this);
    for (std::thread& worker : workers) worker.join();
}

}  // namespace spillway
