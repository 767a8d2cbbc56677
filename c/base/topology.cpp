#include "base/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <memory>
#include <tuple>

namespace spillway {

// The nearest memory. Nodes without cores, such as CXL's, come later in hwloc's order.
static int local_node(hwloc_topology* loaded, hwloc_obj_t cpu) {
    while (cpu->parent && !cpu->memory_first_child) cpu = cpu->parent;
    return hwloc_bitmap_first(
        (cpu->memory_first_child ? cpu->memory_first_child : hwloc_get_root_obj(loaded))->nodeset);
}

// Higher is faster.
static int core_kind(hwloc_topology* loaded, hwloc_obj_t cpu) {
    return hwloc_cpukinds_get_by_cpuset(loaded, cpu->cpuset, 0);
}

Topology topology_of(hwloc_topology* loaded) {
    Topology topology = {.nodes = {}};
    std::map<std::tuple<int, int, int>, Core> ranked;  // by kind, turn and node
    std::map<std::pair<int, int>, int> turns;          // by kind and node
    for (int i = 0; i < hwloc_get_nbobjs_by_type(loaded, HWLOC_OBJ_PU); i++) {
        hwloc_obj_t cpu = hwloc_get_obj_by_type(loaded, HWLOC_OBJ_PU, i);
        const int number = local_node(loaded, cpu), kind = core_kind(loaded, cpu);
        const auto node = int(std::ranges::find(topology.nodes, number) - topology.nodes.begin());
        if (node == std::ssize(topology.nodes)) topology.nodes.push_back(number);
        topology.node_of_cpu.resize(std::max<size_t>(topology.node_of_cpu.size(), cpu->os_index + 1), -1);
        topology.node_of_cpu[cpu->os_index] = node;
        if (cpu->parent->type == HWLOC_OBJ_CORE && cpu->sibling_rank > 0) continue;
        ranked[{-kind, turns[{kind, node}]++, node}] = {int(cpu->os_index), node};
    }
    for (const auto& [rank, core] : ranked) topology.cores.push_back(core);
    return topology;
}

using Bitmap = std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)>;

// By this thread's binding: the whole process may have threads that are bound elsewhere.
static void drop_forbidden_cpus(hwloc_topology* loaded) {
    const Bitmap cpus(hwloc_bitmap_alloc(), hwloc_bitmap_free);
    if (hwloc_get_cpubind(loaded, cpus.get(), HWLOC_CPUBIND_THREAD) == 0)
        hwloc_topology_restrict(loaded, cpus.get(), 0);
}

static bool has_memory_policy(hwloc_topology* loaded) {
    const Bitmap nodes(hwloc_bitmap_alloc(), hwloc_bitmap_free);
    hwloc_membind_policy_t policy = HWLOC_MEMBIND_FIRSTTOUCH;
    hwloc_get_membind(loaded, nodes.get(), &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
    return policy != HWLOC_MEMBIND_FIRSTTOUCH;
}

static void merge_nodes(Topology& topology) {
    topology.nodes.resize(1);
    for (Core& core : topology.cores) core.node = 0;
    for (int& node : topology.node_of_cpu) node = std::min(node, 0);
}

Status read_topology(Topology* topology) {
    hwloc_topology* loaded;
    if (hwloc_topology_init(&loaded) != 0) return fail("cannot start hwloc: %s", strerror(errno));
    const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> owner(loaded, hwloc_topology_destroy);
    hwloc_topology_set_flags(loaded, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(loaded) != 0)
        return fail("hwloc cannot find the processors: %s", strerror(errno));
    drop_forbidden_cpus(loaded);
    *topology = topology_of(loaded);
    if (topology->nodes.size() > kMaxNodes || has_memory_policy(loaded)) merge_nodes(*topology);
    return {};
}

}  // namespace spillway
