// Rank 0's side of the experts that other ranks own.
//
// A rank stands in for this CPU: it returns each pair's output in the CPU's arithmetic, and the outputs are
// added here, in the usual order. So neither the shares nor the loss of a rank change a bit of an answer. Nor
// does it matter how a call's rows are divided, so a rank gets all that are ready whenever it is idle.
#include <numeric>

#include "base/os.h"
#include "experts/calls.h"

namespace spillway {

// ---- Shares

// Each rank in turn gets a run of the ids.
static void deal(ExpertLayer& layer, std::span<const int32_t> ids, std::span<const double> shares,
                 int own_rank) {
    const double all = std::accumulate(shares.begin(), shares.end(), 0.0);
    double dealt = 0;
    for (int64_t first = 0, rank = 0; rank < std::ssize(shares); rank++) {
        dealt += shares[rank];
        const int64_t end = std::llround(dealt / all * double(ids.size()));
        for (; first < end; first++) layer.rank_of[ids[first]] = rank == own_rank ? kLocal : int32_t(rank);
    }
}

// Rank 0's run is the first, as the fixed shares of its GPUs are, so those lie within it.
void service_share(ExpertService& s, std::span<const double> shares, int own_rank) {
    for (size_t group = 0; group < s.groups.size(); group++) {
        if (!is_routed(s.layers[group])) continue;
        s.layers[group].rank_of.resize(s.groups[group].experts.size());
        deal(s.layers[group], shuffled_ids(s.groups[group]), shares, own_rank);
    }
}

static void deal_again(ExpertService& s, int lost_rank) {
    s.shares[lost_rank] = 0;
    if (std::ranges::max(s.shares) == 0) s.shares[0] = 1;
    for (size_t group = 0; group < s.groups.size(); group++) {
        ExpertLayer& layer = s.layers[group];
        std::vector<int32_t> ids = shuffled_ids(s.groups[group]);
        std::erase_if(ids, [&](int32_t id) { return rank_of(layer, id) != lost_rank; });
        deal(layer, ids, s.shares, 0);
    }
}

void service_add_ranks(ExpertService& s, Cluster& cluster, std::span<const double> shares) {
    s.cluster = &cluster;
    s.shares.assign(shares.begin(), shares.end());
    s.remote.resize(shares.size());
    s.sent_pairs.resize(shares.size());
    service_share(s, shares, 0);
    for (int rank = 1; rank < std::ssize(shares); rank++)
        if (cluster.peers[rank].is_lost) deal_again(s, rank);
}

// What the rank still owes of this call is computed here, and from the next call on by all that are left.
static void lose_rank(ExpertService& s, OpenCall& c, int rank, const Status& why) {
    Peer& peer = s.cluster->peers[rank];
    const RemoteCall& remote = s.remote[rank];
    for (Assignment& a : c.assignments) {
        const int32_t last_pair = c.pairs[a.task.first + a.task.count - 1];
        const bool is_arriving = !remote.arriving.empty() && a.id == remote.header.id;
        if (a.rank != rank || (c.row_of[last_pair] >= 0 && !is_arriving)) continue;
        a.rank = kLocal;
        a.is_done = a.is_ready = false;
    }
    std::ranges::replace(c.rank_of, rank, kLocal);
    s.counts.fallbacks += remote.owed_pairs;
    s.remote[rank] = {};
    peer.is_lost = true;
    deal_again(s, rank);
    if (why.outcome != Outcome::cancelled)
        notice(s.monitor, strf("going on without %s: %s", peer.name.c_str(), why.message.c_str()));
}

void assign_ranks(OpenCall& c) {
    for (Assignment& a : c.assignments) {
        if (a.device != kOnHost) continue;
        a.rank = c.rank_of[a.id];
        a.is_done = a.rank != kLocal;
    }
    std::ranges::fill(c.rank_of, kLocal);
    for (const Assignment& a : c.assignments) c.rank_of[a.id] = a.rank;
}

// ---- Calls

// Lists the rank's pairs among the rows that it has not had yet, and the rows that have any.
static void list_pairs(ExpertService& s, OpenCall& c, int rank) {
    const ExpertCall& call = c.call;
    std::vector<int32_t>& pairs = s.sent_pairs[rank];
    pairs.clear();
    s.sent_rows.clear();
    const int64_t first_row = std::exchange(c.offered_rows[rank], c.ready_rows);
    for (auto pair = int32_t(first_row * call.top_k); pair < c.ready_rows * call.top_k; pair++) {
        if (call.ids[pair] < 0 || c.rank_of[call.ids[pair]] != rank) continue;
        const auto row = int32_t(pair / call.top_k);
        if (pairs.empty() || s.sent_rows.back() != row) s.sent_rows.push_back(row);
        pairs.push_back(pair);
    }
    std::ranges::sort(pairs, {}, [&](int32_t pair) { return std::pair(call.ids[pair], pair); });
}

// The ids of the listed rows, with -1 for each expert that is not the rank's.
static Bytes own_ids(ExpertService& s, const int32_t* ids, int64_t top_k, std::span<const int32_t> owners,
                     int rank) {
    s.sent_ids.clear();
    for (const int32_t row : s.sent_rows)
        for (const int32_t id : std::span(ids + row * top_k, top_k))
            s.sent_ids.push_back(id >= 0 && id < std::ssize(owners) && owners[id] == rank ? id : -1);
    return bytes_of(s.sent_ids.data(), std::ssize(s.sent_ids));
}

static Status send_call(ExpertService& s, const OpenCall& c, int rank) {
    const ExpertCall& call = c.call;
    RankChannel& channel = s.cluster->peers[rank].channel;
    const auto write = [&](Bytes bytes) {
        s.remote[rank].out_bytes += std::ssize(bytes);
        return channel_write(channel, bytes);
    };
    const auto write_rows = [&](const auto* values, int64_t cols, int64_t stride) {
        for (const int32_t row : s.sent_rows) TRY(write(bytes_of(values + row * stride, cols)));
        return Status{};
    };
    const int64_t next = next_routed_group(s, c.group);
    const Order order = Order::call;
    const CallHeader header = {
        .layer = int32_t(std::ranges::count_if(std::span(s.groups).first(c.group), &ExpertGroup::is_routed)),
        .rows = int32_t(s.sent_rows.size()),
        .short_spans = call.short_spans,
        .has_guesses = call.next_ids && next >= 0,
        .has_span_rows = std::ssize(call.span_rows) == call.x.rows,
        .activation = call.activation};
    TRY(write(bytes_of(&order, 1)));
    TRY(write(bytes_of(&header, 1)));
    TRY(write(own_ids(s, call.ids, call.top_k, c.rank_of, rank)));
    if (header.has_guesses) TRY(write(own_ids(s, call.next_ids, call.top_k, s.layers[next].rank_of, rank)));
    if (header.has_span_rows) TRY(write_rows(call.span_rows.data(), 1, 1));
    TRY(write_rows(c.host_x.data, c.host_x.cols, c.host_x.stride));
    return channel_drain(channel);
}

static Status send_ready_rows(ExpertService& s, OpenCall& c, int rank) {
    list_pairs(s, c, rank);
    if (s.sent_rows.empty()) return {};
    s.remote[rank] = {.owed_pairs = std::ssize(s.sent_pairs[rank]), .start_seconds = now_seconds()};
    return send_call(s, c, rank);
}

void offer_rows(ExpertService& s, OpenCall& c, int64_t ready_rows) {
    c.ready_rows = ready_rows;
    poll_ranks(s, c, false);
}

// ---- Replies

// After its header. The outputs go straight to their rows.
static Status expect_outputs(ExpertService& s, OpenCall& c, int rank) {
    RemoteCall& remote = s.remote[rank];
    if (remote.header.id == kFailedCall) {
        std::string why;
        TRY(channel_read_text(s.cluster->peers[rank].channel, &why));
        return fail("%s", why.c_str());
    }
    const std::vector<int32_t>& sent = s.sent_pairs[rank];
    const auto id_of = [&](int32_t pair) { return c.call.ids[pair]; };
    const std::span<const int32_t> pairs(std::ranges::lower_bound(sent, remote.header.id, {}, id_of),
                                         std::ranges::upper_bound(sent, remote.header.id, {}, id_of));
    if (pairs.empty() || c.row_of[pairs[0]] >= 0)
        return fail("it answered for expert %d, which it was not asked for", remote.header.id);
    remote.arriving = pairs;
    remote.to = c.outputs.data ? bytes_of(row_of(c.outputs, c.cpu_rows), 0).data() : nullptr;
    remote.left_bytes = std::ssize(pairs) * padded_stride(c.call.x.cols) * int64_t(sizeof(float));
    number_rows(c, pairs, c.cpu_rows);
    return {};
}

static void count_expert(RemoteCall& remote, Peer& peer, bool short_spans) {
    const int64_t pairs = std::ssize(std::exchange(remote.arriving, {}));
    peer.pairs += pairs;
    remote.owed_pairs -= pairs;
    if (remote.owed_pairs == 0 && short_spans && remote.is_awaited &&
        peer.trips.size() < peer.trips.capacity())
        peer.trips.push_back({now_seconds() - remote.start_seconds - remote.header.compute_seconds,
                              remote.out_bytes, remote.back_bytes});
}

// Takes what has arrived.
static Status receive_replies(ExpertService& s, OpenCall& c, int rank) {
    RemoteCall& remote = s.remote[rank];
    Peer& peer = s.cluster->peers[rank];
    while (remote.owed_pairs > 0) {
        if (remote.left_bytes == 0) {
            remote.to = bytes_of(&remote.header, 1).data();
            remote.left_bytes = sizeof remote.header;
        }
        const int64_t wanted_bytes = remote.left_bytes;
        TRY(channel_poll(peer.channel, &remote.to, &remote.left_bytes));
        remote.back_bytes += wanted_bytes - remote.left_bytes;
        if (remote.left_bytes > 0) break;
        if (remote.arriving.empty())
            TRY(expect_outputs(s, c, rank));
        else
            count_expert(remote, peer, c.call.short_spans);
    }
    return {};
}

bool expects_replies(const ExpertService& s) {
    return std::ranges::any_of(s.remote, [](const RemoteCall& remote) { return remote.owed_pairs > 0; });
}

// A call of few rows must be answered in full within the timeout, which detects a rank that has become slow.
// For more rows, any reply restarts the timeout.
void poll_ranks(ExpertService& s, OpenCall& c, bool is_idle) {
    for (int rank = 1; rank < std::ssize(s.remote); rank++) {
        RemoteCall& remote = s.remote[rank];
        const int64_t earlier_bytes = remote.back_bytes;
        Status status = receive_replies(s, c, rank);
        if (remote.back_bytes > earlier_bytes && c.call.x.rows > kShortSpanRows) remote.wait = {};
        if (status.ok() && is_idle && remote.owed_pairs > 0 && remote.back_bytes == earlier_bytes) {
            remote.is_awaited = true;
            status = keep_waiting(remote.wait, s.cluster->peers[rank].channel.patience);
        }
        if (status.ok() && remote.owed_pairs == 0 && c.offered_rows[rank] < c.ready_rows)
            status = send_ready_rows(s, c, rank);
        if (!status.ok()) lose_rank(s, c, rank, status);
    }
}

// Discards the replies that are still owed, which the next call would take for its own.
void drop_replies(ExpertService& s, OpenCall& c) {
    c.outputs = {};
    c.ready_rows = 0;
    while (expects_replies(s)) poll_ranks(s, c, true);
}

}  // namespace spillway
