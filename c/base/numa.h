// Memory on several NUMA nodes. It is interleaved over them in stripes of one huge page, by address, so a
// matrix is sliced over the nodes wherever it lies, and a thread can tell which of its rows are local.
#pragma once

#include "base/memory.h"
#include "base/pool.h"

namespace spillway {

inline int node_of_address(const Pool& pool, const void* address) {
    return int(reinterpret_cast<uintptr_t>(address) % kStripePeriodBytes / kStripeBytes % pool.nodes);
}

// Calls body(first, last) for each run of consecutive units in [begin, end) that start on `node`.
template <class Body>
void for_local_runs(const Pool& pool, int node, const uint8_t* array, int64_t unit_bytes, int64_t begin,
                    int64_t end, const Body& body) {
    if (pool.nodes == 1 && begin < end) return body(begin, end);
    const auto is_local = [&](int64_t unit) {
        return node_of_address(pool, array + unit * unit_bytes) == node;
    };
    for (int64_t first = begin, last = begin; first < end; first = last + 1) {
        for (last = first; last < end && is_local(last);) last++;
        if (first < last) body(first, last);
    }
}

// Moves the pages that are in memory to the nodes of their stripes. Any that the kernel will not move,
// because a node is full or another process maps them too, are only slower to read.
void spread_over_nodes(Pool& pool, uint8_t* memory, int64_t bytes);

}  // namespace spillway
