// The link, on MPI's nonblocking point-to-point calls. No collective follows the start, since one would wait
// for a rank that has been given up.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <array>
#include <thread>

#include "base/os.h"
#include "cluster/link.h"

namespace spillway {

constexpr int kMessageTag = 0, kPingPongTag = 1;

namespace {

struct MpiPeer {
    Mapping buffers;  // for sends, and then for receives
    std::array<MPI_Request, kSendBuffers> sends;
    std::array<MPI_Request, kReceiveBuffers> receives;
    int64_t started_sends = 0, ended_sends = 0, ended_receives = 0;
    // The caller still holds the last message, so its buffer has no receive posted.
    bool has_lent_message = false;
    std::vector<uint8_t> ping_pong;
};

using MpiPeers = std::vector<MpiPeer>;  // by rank

}  // namespace

static MpiPeer& peer_of(void* self, int rank) { return (*static_cast<MpiPeers*>(self))[rank]; }

static Status checked(int code) {
    if (code == MPI_SUCCESS) return {};
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(code, text, &length);
    return fail("%s", text);
}

static uint8_t* send_buffer(const MpiPeer& peer) {
    return peer.buffers.get() + peer.started_sends % kSendBuffers * kMessageBytes;
}

static uint8_t* receive_buffer(const MpiPeer& peer, int64_t index) {
    return peer.buffers.get() + (kSendBuffers + index) * kMessageBytes;
}

// Once all sends have finished, the ring restarts at its first buffer, so that decode reuses buffers that are
// in the CPU's cache.
static Status test_sends(void* self, int rank, bool* have_left) {
    MpiPeer& peer = peer_of(self, rank);
    for (int has_ended = 1; has_ended && peer.ended_sends < peer.started_sends; peer.ended_sends += has_ended)
        TRY(checked(MPI_Test(&peer.sends[peer.ended_sends % kSendBuffers], &has_ended, MPI_STATUS_IGNORE)));
    *have_left = peer.ended_sends == peer.started_sends;
    if (*have_left) peer.started_sends = peer.ended_sends = 0;
    return {};
}

static Status next_buffer(void* self, int rank, Bytes* buffer) {
    const MpiPeer& peer = peer_of(self, rank);
    bool have_left = false;
    TRY(test_sends(self, rank, &have_left));
    const bool is_full = peer.started_sends - peer.ended_sends == kSendBuffers;
    *buffer = is_full ? Bytes() : Bytes(send_buffer(peer), kMessageBytes);
    return {};
}

static Status send_message(void* self, int rank, int64_t bytes) {
    MpiPeer& peer = peer_of(self, rank);
    TRY(checked(MPI_Isend(send_buffer(peer), int(bytes), MPI_BYTE, rank, kMessageTag, MPI_COMM_WORLD,
                          &peer.sends[peer.started_sends % kSendBuffers])));
    peer.started_sends++;
    return {};
}

static Status post_receive(MpiPeer& peer, int rank, int64_t index) {
    return checked(MPI_Irecv(receive_buffer(peer, index), kMessageBytes, MPI_BYTE, rank, kMessageTag,
                             MPI_COMM_WORLD, &peer.receives[index]));
}

// Messages match receives in the order in which those were posted.
static Status receive_message(void* self, int rank, Bytes* message) {
    MpiPeer& peer = peer_of(self, rank);
    *message = {};
    if (peer.has_lent_message) TRY(post_receive(peer, rank, (peer.ended_receives - 1) % kReceiveBuffers));
    peer.has_lent_message = false;
    const int64_t index = peer.ended_receives % kReceiveBuffers;
    int has_arrived = 0, bytes = 0;
    MPI_Status status;
    TRY(checked(MPI_Test(&peer.receives[index], &has_arrived, &status)));
    if (!has_arrived) return {};
    TRY(checked(MPI_Get_count(&status, MPI_BYTE, &bytes)));
    *message = {receive_buffer(peer, index), size_t(bytes)};
    peer.ended_receives++;
    peer.has_lent_message = true;
    return {};
}

static Status transfer(Bytes bytes, bool is_send, int rank, double timeout_seconds) {
    MPI_Request request;
    const auto count = int(bytes.size());
    TRY(checked(
        is_send ? MPI_Isend(bytes.data(), count, MPI_BYTE, rank, kPingPongTag, MPI_COMM_WORLD, &request)
                : MPI_Irecv(bytes.data(), count, MPI_BYTE, rank, kPingPongTag, MPI_COMM_WORLD, &request)));
    for (const double deadline = now_seconds() + timeout_seconds; now_seconds() < deadline;) {
        int has_ended = 0;
        TRY(checked(MPI_Test(&request, &has_ended, MPI_STATUS_IGNORE)));
        if (has_ended) return {};
        std::this_thread::yield();
    }
    return fail("it did not answer within %g s", timeout_seconds);
}

static Status ping_pong(void* self, int rank, const PingPong& trip, std::span<double> seconds) {
    std::vector<uint8_t>& memory = peer_of(self, rank).ping_pong;
    memory.resize(trip.out_bytes + trip.back_bytes);
    const bool starts = rank != 0;
    for (double& trip_seconds : seconds) {
        const double start_seconds = now_seconds();
        TRY(transfer(Bytes(memory).first(trip.out_bytes), starts, rank, trip.timeout_seconds));
        TRY(transfer(Bytes(memory).last(trip.back_bytes), !starts, rank, trip.timeout_seconds));
        trip_seconds = now_seconds() - start_seconds;
    }
    return {};
}

static void finish(void* self) {
    for (MpiPeer& peer : *static_cast<MpiPeers*>(self)) {
        if (!peer.buffers) continue;
        for (MPI_Request& request : peer.receives)
            if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
        MPI_Waitall(kReceiveBuffers, peer.receives.data(), MPI_STATUSES_IGNORE);
        MPI_Waitall(kSendBuffers, peer.sends.data(), MPI_STATUSES_IGNORE);
    }
    MPI_Finalize();
}

constexpr LinkTable kMpiTable = {
    .next_buffer = next_buffer,
    .send = send_message,
    .test_sends = test_sends,
    .receive = receive_message,
    .ping_pong = ping_pong,
    .finish = finish,
    .abort = [](void*, int exit_status) { MPI_Abort(MPI_COMM_WORLD, exit_status); },
};

static Status open_peer(MpiPeer& peer, int rank) {
    TRY(map_memory(kPeerBufferBytes, &peer.buffers));
    peer.sends.fill(MPI_REQUEST_NULL);
    for (int64_t index = 0; index < kReceiveBuffers; index++) TRY(post_receive(peer, rank, index));
    return {};
}

// MPI is set to return errors instead of aborting, so that a job can outlive a lost rank if the MPI library
// allows it.
static Status open_mpi(const RankIdentity& identity, Link* link) {
    int threading = 0, size = 0;
    TRY(checked(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading)));
    TRY(checked(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN)));
    TRY(checked(MPI_Comm_rank(MPI_COMM_WORLD, &link->rank)));
    TRY(checked(MPI_Comm_size(MPI_COMM_WORLD, &size)));
    link->ranks.resize(size);
    TRY(checked(MPI_Allgather(&identity, sizeof identity, MPI_BYTE, link->ranks.data(), sizeof identity,
                              MPI_BYTE, MPI_COMM_WORLD)));
    link->self = new MpiPeers(size);
    for (int rank = 0; rank < size; rank++)
        if ((rank == 0) != (link->rank == 0)) TRY(open_peer(peer_of(link->self, rank), rank));
    link->table = &kMpiTable;
    return {};
}

extern "C" [[gnu::visibility("default")]] void spillway_open_link(const RankIdentity& identity, Link* link,
                                                                  Status* status) {
    *status = open_mpi(identity, link);
}

}  // namespace spillway
