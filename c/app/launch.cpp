// Starting and ending as one of a launcher's ranks.
#include <sched.h>
#include <unistd.h>

#include <cstring>

#include "app/ranks.h"

namespace spillway {

// Open MPI's launcher gives the size, and so does MPICH's. Slurm's PMIx gives only a rank.
static bool has_launcher(Environment environment) {
    for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"})
        if (const char* size = environment(name)) return strcmp(size, "1") != 0;
    return environment("PMIX_RANK") != nullptr;
}

static bool runs_model(const Options& options) {
    switch (options.command) {
        case Command::chat:
        case Command::run:
        case Command::serve:
        case Command::logits:
        case Command::perplexity: return true;
        case Command::plan: return !options.rig && !options.model.empty();
        case Command::bench: return !options.model.empty();
        default: return false;
    }
}

// Unless it is told otherwise, mpirun binds a rank to one core or one socket.
static void take_launchers_cores(int threads) {
    cpu_set_t own = {}, launchers = {};
    if (sched_getaffinity(0, sizeof own, &own) != 0 || (threads > 0 && threads <= CPU_COUNT(&own)) ||
        sched_getaffinity(getppid(), sizeof launchers, &launchers) != 0)
        return;
    CPU_OR(&own, &own, &launchers);
    sched_setaffinity(0, sizeof own, &own);
}

// A rank that has a machine to itself takes all of it. Several divide what the options leave open.
static Status divide_machine(App& app) {
    Options& options = app.options;
    const int on_host = ranks_on_host(app.cluster), on_cores = ranks_on_cores(app.cluster);
    if (on_host == 1) {
        take_launchers_cores(options.machine.threads);
        return {};
    }
    Topology topology;
    TRY(read_topology(&topology));
    if (options.machine.threads == 0)
        options.machine.threads = std::max(1, default_threads(std::ssize(topology.cores)) / on_cores);
    if (options.plan.ram_bytes == 0) options.plan.ram_bytes = available_ram_bytes() / on_host;
    return {};
}

Status join_cluster(App& app) {
    Options& options = app.options;
    const std::vector<double>& shares = options.plan.shares;
    Cluster& cluster = app.cluster;
    if (runs_model(options) && has_launcher(app.environment)) {
        const Status opened = cluster_open({options.rank_timeout_seconds, &app.signals.terminate}, &cluster);
        for (Peer& peer : cluster.peers) peer.is_lost = !opened.ok();  // rank 0 too: all know, and all leave
        if (!opened.ok()) return cluster.link.rank == 0 ? opened : Status{};
    }
    const size_t ranks =
        options.rig ? options.rig->machines.size() : std::max<size_t>(1, cluster.peers.size());
    if (cluster.link.rank == 0 && !shares.empty() && shares.size() != ranks)
        return wrong_usage("--shares has %zu values; give one for each rank, of which there %s %zu",
                           shares.size(), ranks == 1 ? "is" : "are", ranks);
    if (!has_peers(cluster)) return {};
    options.plan.front_end_bytes += link_bytes(cluster.link.rank == 0 ? std::ssize(cluster.peers) - 1 : 1);
    return divide_machine(app);
}

// MPI_Finalize waits for every rank. So without one of them rank 0 aborts the job, and the others just exit.
void leave_cluster(App& app, int exit_status) {
    const Link& link = app.cluster.link;
    if (!link.table) return;
    const bool is_unused = std::ranges::all_of(app.cluster.peers, &Peer::is_lost);
    if (is_unused || (link.rank == 0 ? stop_ranks(app) : exit_status == 0))
        link.table->finish(link.self);
    else if (link.rank == 0)
        link.table->abort(link.self, exit_status);
}

}  // namespace spillway
