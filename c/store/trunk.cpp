#include "store/trunk.h"

#include <algorithm>
#include <numeric>

namespace spillway {

constexpr int64_t kRingEntries = 4;  // of the largest that passes through it

static std::vector<size_t> largest_first(std::span<const ReadRequest> requests) {
    std::vector<size_t> order(requests.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t i) { return -read_buffer_bytes(requests[i]); });
    return order;
}

TrunkSizes trunk_sizes(std::span<const ReadRequest> requests) {
    TrunkSizes sizes = {{0}};
    for (const size_t i : largest_first(requests))
        sizes.kept_bytes.push_back(sizes.kept_bytes.back() + read_buffer_bytes(requests[i]));
    return sizes;
}

int64_t ring_bytes(const TrunkSizes& sizes, int64_t kept) {
    return kept == entry_count(sizes) ? 0
                                      : kRingEntries * (sizes.kept_bytes[kept + 1] - sizes.kept_bytes[kept]);
}

static int64_t total_bytes(const TrunkSizes& sizes, int64_t kept) {
    return sizes.kept_bytes[kept] + ring_bytes(sizes, kept);
}

int64_t least_trunk_bytes(const TrunkSizes& sizes) {
    int64_t least = INT64_MAX;
    for (int64_t kept = 0; kept <= entry_count(sizes); kept++)
        least = std::min(least, total_bytes(sizes, kept));
    return least;
}

int64_t entries_to_keep(const TrunkSizes& sizes, int64_t room_bytes) {
    int64_t kept = entry_count(sizes);
    while (kept > 0 && total_bytes(sizes, kept) > room_bytes) kept--;
    return kept;
}

static void start_keeping(Trunk& t, TrunkEntry& p) {
    read_start(*t.reader, p.read, p.stored, t.memory.get() + t.sizes.kept_bytes[p.rank], Urgency::needed);
}

static Status await_kept(Trunk& t, const Monitor& monitor) {
    for (int64_t done_bytes = 0; const TrunkEntry& p : t.requests) {
        if (p.rank >= t.kept) continue;
        if (is_cancelled(monitor)) return cancelled();
        TRY(read_wait(*t.reader, p.read));
        progress(monitor, "loading", done_bytes += read_buffer_bytes(p.stored), t.sizes.kept_bytes[t.kept],
                 Unit::bytes);
    }
    return {};
}

Status trunk_open(Reader& reader, std::span<const ReadRequest> requests, int64_t kept, int64_t least_kept,
                  const Monitor& monitor, Trunk* trunk) {
    Trunk& t = *trunk;
    t.reader = &reader;
    t.sizes = trunk_sizes(requests);
    for (const ReadRequest& request : requests) {
        t.index_of[key_of(request)] = t.requests.size();
        t.requests.emplace_back().stored = request;
    }
    for (int64_t rank = 0; const size_t i : largest_first(requests)) t.requests[i].rank = rank++;
    TRY(map_memory(t.sizes.kept_bytes[kept], &t.memory));
    TRY(map_memory(ring_bytes(t.sizes, least_kept), &t.ring));
    trunk_resize(t, kept);
    return await_kept(t, monitor);
}

static void drop_oldest(Trunk& t) {
    TrunkEntry& oldest = t.requests[t.in_ring.front()];
    read_cancel(*t.reader, oldest.read);
    oldest.ring_offset = -1;
    t.in_ring.pop_front();
}

static void empty_ring(Trunk& t) {
    while (!t.in_ring.empty()) drop_oldest(t);
}

void trunk_resize(Trunk& t, int64_t kept) {
    if (kept == t.kept) return;
    empty_ring(t);
    for (TrunkEntry& p : t.requests) {
        if (p.rank >= kept) read_cancel(*t.reader, p.read);
        if (p.rank >= t.kept && p.rank < kept) start_keeping(t, p);
    }
    release_from(t.memory, t.sizes.kept_bytes[t.kept = kept]);
}

// False if the ring has no room for it yet.
static bool enter_ring(Trunk& t, size_t index) {
    TrunkEntry& p = t.requests[index];
    const int64_t bytes = read_buffer_bytes(p.stored);
    int64_t offset = 0;
    if (!t.in_ring.empty()) {
        const TrunkEntry& newest = t.requests[t.in_ring.back()];
        const int64_t tail = t.requests[t.in_ring.front()].ring_offset;
        offset = newest.ring_offset + read_buffer_bytes(newest.stored);
        if (offset > tail && offset + bytes > t.ring.get_deleter().bytes) offset = 0;
        if (offset <= tail && offset + bytes > tail) return false;
    }
    p.ring_offset = offset;
    t.in_ring.push_back(index);
    read_start(*t.reader, p.read, p.stored, t.ring.get() + offset, Urgency::ahead);
    return true;
}

// After the last request of a pass come the first of the next.
static void fill_ring(Trunk& t) {
    for (size_t i = t.in_ring.back();;) {
        i = (i + 1) % t.requests.size();
        if (t.requests[i].rank >= t.kept && (t.requests[i].ring_offset >= 0 || !enter_ring(t, i))) return;
    }
}

Status trunk_lease(Trunk& t, ReadRequest& request) {
    const auto found = t.index_of.find(key_of(request));
    if (found == t.index_of.end()) return {};
    TrunkEntry& p = t.requests[found->second];
    if (p.rank >= t.kept) {
        while (!t.in_ring.empty() && t.in_ring.front() != found->second) drop_oldest(t);
        if (t.in_ring.empty()) enter_ring(t, found->second);
        read_requeue(*t.reader, p.read, Urgency::needed);
        fill_ring(t);
        Status status = read_wait(*t.reader, p.read);
        if (!status.ok()) {
            empty_ring(t);  // so that the next request reads it all again
            return status;
        }
    } else if (!is_complete(p.read) || !p.read.status.ok()) {
        if (is_complete(p.read)) start_keeping(t, p);
        TRY(read_wait(*t.reader, p.read));
    }
    request = p.read.request;
    return {};
}

Status fetch_rows(Trunk& t, const Weight& table, std::span<const int32_t> ids, Weight* rows) {
    const int64_t row_bytes = read_buffer_bytes(read_request(weight_rows(table, 0, 1)));
    if (!t.row_memory || t.row_memory.get_deleter().bytes < kRowsPerFetch * row_bytes)
        TRY(map_memory(kRowsPerFetch * row_bytes, &t.row_memory));
    for (int64_t i = 0; i < std::ssize(ids); i++)
        read_start(*t.reader, t.row_reads[i], read_request(weight_rows(table, ids[i], 1)),
                   t.row_memory.get() + i * row_bytes, Urgency::needed);
    Status status;
    for (size_t i = 0; i < ids.size(); i++) {
        Status read = read_wait(*t.reader, t.row_reads[i]);
        if (!read.ok()) status = std::move(read);
        rows[i] = t.row_reads[i].request.matrices[0];
    }
    return status;
}

}  // namespace spillway
