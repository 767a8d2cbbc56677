#include "base/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace spillway {

// Binding ranges, as hwloc does, would make each stripe a mapping, and a process may have only 65,530.
void spread_over_nodes(Pool& pool, uint8_t* memory, int64_t bytes) {
    if (pool.nodes == 1) return;
    const int64_t page_bytes = getpagesize();
    parallel_for(pool, ceil_div(bytes, kStripePeriodBytes), [&](int64_t task) {
        std::vector<void*> pages;
        std::vector<int> nodes;
        for (int64_t at = task * kStripePeriodBytes; at < std::min(bytes, (task + 1) * kStripePeriodBytes);
             at += page_bytes) {
            pages.push_back(memory + at);
            nodes.push_back(pool.topology.nodes[node_of_address(pool, pages.back())]);
        }
        std::vector<int> results(pages.size());
        syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), results.data(), MPOL_MF_MOVE);
    });
}

}  // namespace spillway
