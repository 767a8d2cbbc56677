// The worker threads. The caller works too, and one loop runs at a time. Threads claim its tasks one by one,
// so a fast core takes more of them than a slow one.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "base/topology.h"

namespace spillway {

struct Pool {
    Topology topology;
    int nodes = 1;  // how many of the topology's nodes the tasks are spread over
    std::vector<std::thread> workers;
    void (*body)(const void* context, int64_t task) = nullptr;
    const void* context = nullptr;
    int64_t tasks = 0;
    struct alignas(64) {
        std::atomic<int64_t> unclaimed = 0;
    } queues[kMaxNodes];
    alignas(64) std::atomic<int64_t> unfinished = 0;
    alignas(64) std::atomic<uint32_t> epoch = 0;  // idle workers sleep on it
    std::atomic<int> sleepers = 0;
    std::atomic<bool> stopping = false;
    void (*side_task)(const void* context) = nullptr;
    const void* side_task_context = nullptr;
    std::atomic<bool> has_side_task = false;

    ~Pool();
};

// With a thread for every core, each worker is bound to its own, and otherwise to a node.
Status pool_start(Pool& pool, int threads, const Topology& topology = {});
inline int pool_threads(const Pool& pool) { return int(pool.workers.size()) + 1; }
void pool_run(Pool& pool, int64_t tasks, void (*body)(const void*, int64_t), const void* context);

// body(task) for every task in [0, tasks). A task is queued on NUMA node task % nodes. Threads of other nodes
// steal it only when their own queue is empty.
template <class Body>
void parallel_for(Pool& pool, int64_t tasks, const Body& body) {
    const auto call = [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); };
    pool_run(pool, tasks, call, &body);
}

void pool_send(Pool& pool, void (*side_task)(const void*), const void* context);
void pool_await_side_task(Pool& pool);

// One worker runs side_task(), which must start no loop, and then joins the loops of the caller's work().
template <class SideTask, class Work>
void side_by_side(Pool& pool, const SideTask& side_task, const Work& work) {
    pool_send(
        pool, [](const void* context) { (*static_cast<const SideTask*>(context))(); }, &side_task);
    work();
    pool_await_side_task(pool);
}

// body(node, begin, end) over ranges that cover [0, units) for each of `nodes`: 1, or all the pool's. The
// ranges shrink towards the end: long ranges stream well, and short ones let the threads finish together.
template <class Body>
void parallel_node_ranges(Pool& pool, int nodes, int64_t units, const Body& body) {
    const int64_t ranges =
        pool.workers.empty() ? 1 : std::min<int64_t>(2 * units - 1, 8 * pool_threads(pool) / nodes);
    const auto start = [&](int64_t i) {
        return units - units * (ranges - i) * (ranges - i) / (ranges * ranges);
    };
    parallel_for(pool, nodes * ranges, [&](int64_t task) {
        const int64_t i = task / nodes;
        if (start(i) < start(i + 1)) body(int(task % nodes), start(i), start(i + 1));
    });
}

// body(begin, end) over such ranges, without regard to nodes.
template <class Body>
void parallel_ranges(Pool& pool, int64_t units, const Body& body) {
    parallel_node_ranges(pool, 1, units, [&](int, int64_t begin, int64_t end) { body(begin, end); });
}

// body(row) for rows of about `cols` values each; too little work stays on the calling thread.
template <class Body>
void parallel_rows(Pool& pool, int64_t rows, int64_t cols, const Body& body) {
    constexpr int64_t kValuesPerTask = 8192;
    const int64_t rows_per_task = std::max<int64_t>(1, kValuesPerTask / cols);
    parallel_ranges(pool, (rows + rows_per_task - 1) / rows_per_task, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin * rows_per_task; row < std::min(rows, end * rows_per_task); row++) body(row);
    });
}

// Spins until done() holds or `seconds` have passed, giving way to other threads after a while.
bool spin_until(bool (*done)(const void*), const void* context, double seconds);

template <class Done>
bool spin_until(const Done& done, double seconds) {
    return spin_until([](const void* context) { return (*static_cast<const Done*>(context))(); }, &done,
                      seconds);
}

}  // namespace spillway
