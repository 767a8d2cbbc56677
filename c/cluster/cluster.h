// The ranks of a job that a launcher such as mpirun has started. Rank 0 runs the command, and the others
// compute routed experts for it.
#pragma once

#include "cluster/channel.h"

namespace spillway {

// What rank 0 sends begins with one of these. A text is an order of the front end, which gets a text back.
enum class Order : int32_t { text, call };

struct RoundTrip {
    double seconds;  // less the time that the rank computed
    int64_t out_bytes, back_bytes;
};

struct Peer {
    RankChannel channel = {};
    std::string name = {};  // "rank 1 on box"
    bool is_lost = false;
    int64_t pairs = 0;                  // of tokens and experts, that it has computed
    std::vector<RoundTrip> trips = {};  // of short calls that rank 0 waited for, as many as it has room for
};

struct Cluster {  // empty without a launcher; it must not move, since its channels point to its link
    Link link;
    std::vector<Peer> peers;  // by rank. Only channels from and to rank 0 work
};

inline bool has_peers(const Cluster& cluster) { return cluster.peers.size() > 1; }

// For a link that is open.
void list_peers(Cluster& cluster, const Patience& patience);

// Starts MPI, and fails unless all ranks are of one build. The link is open even then.
Status cluster_open(const Patience& patience, Cluster* cluster);

// How many ranks run on this one's machine, and how many of those on the same cores.
int ranks_on_host(const Cluster& cluster);
int ranks_on_cores(const Cluster& cluster);

}  // namespace spillway
