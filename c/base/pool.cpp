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

// A claimed task keeps its loop open, so the loop's description is safe to read only after a claim.
static void drain(Pool& pool) {
    int64_t done = 0;
    for (int64_t left; (left = pool.unclaimed.fetch_sub(1, std::memory_order_acquire)) > 0; done++)
        pool.body(pool.context, pool.tasks - left);
    if (done > 0) pool.unfinished.fetch_sub(done, std::memory_order_release);
}

static void work(Pool* pool, int core, bool runs_side_tasks) {
    leave_signals_to_main_thread();
    if (core >= 0) {
        cpu_set_t set;
        CPU_ZERO(&set);
        CPU_SET(core, &set);
        pthread_setaffinity_np(pthread_self(), sizeof set, &set);
    }
    for (uint32_t seen = 0; !pool->stopping; drain(*pool)) {
        if (!spin_until([&] { return pool->epoch != seen; }, kIdleSpinSeconds)) sleep_through(*pool, seen);
        seen = pool->epoch;
        if (!runs_side_tasks || !pool->has_side_task) continue;
        pool->side_task(pool->side_task_context);
        pool->has_side_task = false;
    }
}

Status pool_start(Pool& pool, int threads) {
    const std::vector<int> cores = physical_cores();
    try {
        for (size_t i = 1; i < size_t(threads); i++)
            pool.workers.emplace_back(work, &pool, size_t(threads) == cores.size() ? cores[i] : -1, i == 1);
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
    pool.unclaimed.store(tasks, std::memory_order_release);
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
