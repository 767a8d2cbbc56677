// The cores and the NUMA nodes, as hwloc reports them.
#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"

struct hwloc_topology;

namespace spillway {

constexpr int kMaxNodes = 16;

struct Core {
    int cpu;   // the system's number of its first hardware thread
    int node;  // an index into Topology::nodes
};

struct Topology {
    // Those that this process may run on, in the order in which threads take them: the faster kinds first,
    // and within a kind the nodes in turn.
    std::vector<Core> cores;
    std::vector<int> nodes = {0};  // the system's numbers of those that have such cores
    std::vector<int> node_of_cpu;  // by the system's number; -1 for one that may not be used
};

Topology topology_of(hwloc_topology* loaded);
// A process that was started with a memory policy, as by numactl, keeps that policy, and sees one node.
Status read_topology(Topology* topology);

}  // namespace spillway
