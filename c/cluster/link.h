// Messages between rank 0 and each other rank of a job. It is a table of functions, so that only the MPI
// backend's shared object depends on MPI.
//
// The link owns every buffer that a transfer uses. So a rank can be given up at any moment, and a message
// that it sends later overwrites nothing.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "device/job.h"

namespace spillway {

// Open MPI sends up to 64 KiB over TCP at once. A larger message first waits a round trip for the receiver.
constexpr int64_t kMessageBytes = 60 << 10;
constexpr int64_t kSendBuffers = 64, kReceiveBuffers = 8;  // for each peer
constexpr int64_t kPeerBufferBytes = (kSendBuffers + kReceiveBuffers) * kMessageBytes;

// The RAM that a rank with so many peers takes for its link, MPI's own included.
constexpr int64_t link_bytes(int64_t peers) { return (32 << 20) + peers * kPeerBufferBytes; }

struct PingPong {
    int64_t out_bytes, back_bytes;  // seen from rank 0
    double timeout_seconds;         // for each message
};

// No function waits, except the last three. A failure means that the peer is lost.
struct LinkTable {
    // Where the next message to that rank is to be written; empty while all buffers are under way.
    Status (*next_buffer)(void* self, int rank, Bytes* buffer);
    // Starts to send so many bytes of that buffer. Messages arrive in order.
    Status (*send)(void* self, int rank, int64_t bytes);
    // Moves the sends on, and says whether all have left this process.
    Status (*test_sends)(void* self, int rank, bool* have_left);
    // The next message from that rank, which lasts until the next call; empty if none has arrived.
    Status (*receive)(void* self, int rank, Bytes* message);

    // Times round trips of one plain message each way. Both ranks call it.
    Status (*ping_pong)(void* self, int rank, const PingPong& trip, std::span<double> seconds);
    // Every rank calls it.
    void (*finish)(void* self);
    // Ends all ranks, this one too.
    void (*abort)(void* self, int exit_status);
};

// Ranks of different builds exchange this, so its layout must never change.
struct RankIdentity {
    char build[64], host[64];
    int32_t first_cpu;  // of those that it may run on
};

struct Link {
    const LinkTable* table = nullptr;
    void* self = nullptr;  // it lasts as long as the process, like MPI's own state
    int rank = 0;
    std::vector<RankIdentity> ranks;
};

// What the MPI backend exports. Every rank calls it once.
extern "C" void spillway_open_link(const RankIdentity& identity, Link* link, Status* status);

}  // namespace spillway
