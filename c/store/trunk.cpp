#include "store/trunk.h"

#include <algorithm>
#include <numeric>

namespace spillway {

constexpr int64_t kRingParcels = 4;  // of the largest that passes through it

static std::vector<size_t> largest_first(std::span<const Parcel> parcels) {
    std::vector<size_t> order(parcels.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t i) { return -landing_bytes(parcels[i]); });
    return order;
}

TrunkSizes trunk_sizes(std::span<const Parcel> parcels) {
    TrunkSizes sizes = {{0}};
    for (const size_t i : largest_first(parcels))
        sizes.kept_bytes.push_back(sizes.kept_bytes.back() + landing_bytes(parcels[i]));
    return sizes;
}

int64_t ring_bytes(const TrunkSizes& sizes, int64_t kept) {
    return kept == parcel_count(sizes) ? 0
                                       : kRingParcels * (sizes.kept_bytes[kept + 1] - sizes.kept_bytes[kept]);
}

static int64_t total_bytes(const TrunkSizes& sizes, int64_t kept) {
    return sizes.kept_bytes[kept] + ring_bytes(sizes, kept);
}

int64_t least_trunk_bytes(const TrunkSizes& sizes) {
    int64_t least = INT64_MAX;
    for (int64_t kept = 0; kept <= parcel_count(sizes); kept++)
        least = std::min(least, total_bytes(sizes, kept));
    return least;
}

int64_t parcels_to_keep(const TrunkSizes& sizes, int64_t room_bytes) {
    int64_t kept = parcel_count(sizes);
    while (kept > 0 && total_bytes(sizes, kept) > room_bytes) kept--;
    return kept;
}

static void start_keeping(Trunk& t, TrunkParcel& p) {
    read_start(*t.reader, p.read, p.stored, t.memory.get() + t.sizes.kept_bytes[p.rank], Urgency::needed);
}

static Status await_kept(Trunk& t, const Monitor& monitor) {
    for (int64_t done_bytes = 0; const TrunkParcel& p : t.parcels) {
        if (p.rank >= t.kept) continue;
        if (is_cancelled(monitor)) return cancelled();
        TRY(read_wait(*t.reader, p.read));
        progress(monitor, "loading", done_bytes += landing_bytes(p.stored), t.sizes.kept_bytes[t.kept],
                 Unit::bytes);
    }
    return {};
}

Status trunk_open(Reader& reader, std::span<const Parcel> parcels, int64_t kept, int64_t least_kept,
                  const Monitor& monitor, Trunk* trunk) {
    Trunk& t = *trunk;
    t.reader = &reader;
    t.sizes = trunk_sizes(parcels);
    for (const Parcel& parcel : parcels) {
        t.index_of[key_of(parcel)] = t.parcels.size();
        t.parcels.emplace_back().stored = parcel;
    }
    for (int64_t rank = 0; const size_t i : largest_first(parcels)) t.parcels[i].rank = rank++;
    TRY(map_memory(t.sizes.kept_bytes[kept], &t.memory));
    TRY(map_memory(ring_bytes(t.sizes, least_kept), &t.ring));
    trunk_resize(t, kept);
    return await_kept(t, monitor);
}

static void drop_oldest(Trunk& t) {
    TrunkParcel& oldest = t.parcels[t.in_ring.front()];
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
    for (TrunkParcel& p : t.parcels) {
        if (p.rank >= kept) read_cancel(*t.reader, p.read);
        if (p.rank >= t.kept && p.rank < kept) start_keeping(t, p);
    }
    release_from(t.memory, t.sizes.kept_bytes[t.kept = kept]);
}

// False if the ring has no room for it yet.
static bool enter_ring(Trunk& t, size_t index) {
    TrunkParcel& p = t.parcels[index];
    const int64_t bytes = landing_bytes(p.stored);
    int64_t offset = 0;
    if (!t.in_ring.empty()) {
        const TrunkParcel& newest = t.parcels[t.in_ring.back()];
        const int64_t tail = t.parcels[t.in_ring.front()].ring_offset;
        offset = newest.ring_offset + landing_bytes(newest.stored);
        if (offset > tail && offset + bytes > t.ring.get_deleter().bytes) offset = 0;
        if (offset <= tail && offset + bytes > tail) return false;
    }
    p.ring_offset = offset;
    t.in_ring.push_back(index);
    read_start(*t.reader, p.read, p.stored, t.ring.get() + offset, Urgency::ahead);
    return true;
}

// After the last parcel of a pass come the first of the next.
static void fill_ring(Trunk& t) {
    for (size_t i = t.in_ring.back();;) {
        i = (i + 1) % t.parcels.size();
        if (t.parcels[i].rank >= t.kept && (t.parcels[i].ring_offset >= 0 || !enter_ring(t, i))) return;
    }
}

Status trunk_lease(Trunk& t, Parcel& parcel) {
    const auto found = t.index_of.find(key_of(parcel));
    if (found == t.index_of.end()) return {};
    TrunkParcel& p = t.parcels[found->second];
    if (p.rank >= t.kept) {
        while (!t.in_ring.empty() && t.in_ring.front() != found->second) drop_oldest(t);
        if (t.in_ring.empty()) enter_ring(t, found->second);
        read_requeue(*t.reader, p.read, Urgency::needed);
        fill_ring(t);
        if (Status status = read_wait(*t.reader, p.read); !status.ok()) {
            empty_ring(t);  // so that the next request reads it all again
            return status;
        }
    } else if (!has_landed(p.read) || !p.read.status.ok()) {
        if (has_landed(p.read)) start_keeping(t, p);
        TRY(read_wait(*t.reader, p.read));
    }
    parcel = p.read.parcel;
    return {};
}

Status fetch_rows(Trunk& t, const Weight& table, std::span<const int32_t> ids, Weight* rows) {
    const int64_t row_bytes = landing_bytes(parcel_of(weight_rows(table, 0, 1)));
    if (!t.row_memory || t.row_memory.get_deleter().bytes < kRowsPerFetch * row_bytes)
        TRY(map_memory(kRowsPerFetch * row_bytes, &t.row_memory));
    for (int64_t i = 0; i < std::ssize(ids); i++)
        read_start(*t.reader, t.row_reads[i], parcel_of(weight_rows(table, ids[i], 1)),
                   t.row_memory.get() + i * row_bytes, Urgency::needed);
    Status status;
    for (size_t i = 0; i < ids.size(); i++) {
        if (Status read = read_wait(*t.reader, t.row_reads[i]); !read.ok()) status = std::move(read);
        rows[i] = t.row_reads[i].parcel.matrices[0];
    }
    return status;
}

}  // namespace spillway
