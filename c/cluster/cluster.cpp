#include "cluster/cluster.h"

#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "device/build_id.h"
#include "device/library.h"

namespace spillway {

static RankIdentity own_identity() {
    RankIdentity identity = {};
    snprintf(identity.build, sizeof identity.build, "%s", spillway_build_id());
    gethostname(identity.host, sizeof identity.host - 1);
    cpu_set_t cpus = {};
    sched_getaffinity(0, sizeof cpus, &cpus);
    while (identity.first_cpu < CPU_SETSIZE && !CPU_ISSET(identity.first_cpu, &cpus)) identity.first_cpu++;
    return identity;
}

void list_peers(Cluster& cluster, const Patience& patience) {
    for (int rank = 0; const RankIdentity& identity : cluster.link.ranks) {
        cluster.peers.push_back(
            {{&cluster.link, rank, patience}, strf("rank %d on %s", rank, identity.host)});
        rank++;
    }
}

static Status compare_builds(const Cluster& cluster) {
    const std::vector<RankIdentity>& ranks = cluster.link.ranks;
    std::string others;
    for (size_t rank = 1; rank < ranks.size(); rank++)
        if (strcmp(ranks[rank].build, ranks[0].build) != 0)
            others += strf("%s has build %s, ", cluster.peers[rank].name.c_str(), ranks[rank].build);
    if (others.empty()) return {};
    return fail("%sbut %s has %s; install the same build on every machine", others.c_str(),
                cluster.peers[0].name.c_str(), ranks[0].build);
}

Status cluster_open(const Patience& patience, Cluster* cluster) {
    if (!library_is_built("mpi"))
        return fail(
            "a launcher has started several ranks, but this build has no MPI backend; install MPI "
            "(on Debian, tools/setup.sh mpi) and run make again");
    void* entry = nullptr;
    Status status = find_in_library("mpi", "spillway_open_link", true, &entry);
    if (status.ok())
        reinterpret_cast<decltype(&spillway_open_link)>(entry)(own_identity(), &cluster->link, &status);
    if (!status.ok()) return fail("cannot start MPI: %s", status.message.c_str());
    list_peers(*cluster, patience);
    return compare_builds(*cluster);
}

static int count_neighbours(const Link& link, bool on_same_cores) {
    const RankIdentity& own = link.ranks[link.rank];
    return int(std::ranges::count_if(link.ranks, [&](const RankIdentity& other) {
        return strcmp(other.host, own.host) == 0 && (!on_same_cores || other.first_cpu == own.first_cpu);
    }));
}

int ranks_on_host(const Cluster& cluster) { return count_neighbours(cluster.link, false); }
int ranks_on_cores(const Cluster& cluster) { return count_neighbours(cluster.link, true); }

}  // namespace spillway
