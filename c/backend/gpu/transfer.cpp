#include "backend/gpu/transfer.h"

#include "backend/gpu/launch/launches.h"
#include "base/os.h"

namespace spillway {

Status bus_open(Pool* pool, Driver& driver, Bus* bus) {
    bus->pool = pool;
    bus->driver = &driver;
    ExpertLane& lane = bus->lane;
    for (OwnedEvent& event : bus->drained) TRY(create_event(driver, &event));
    for (OwnedEvent* event : {lane.freed, lane.freed + 1, lane.loose_drained, lane.loose_drained + 1,
                              &lane.queued, &lane.arrived})
        TRY(create_event(driver, event));
    TRY(allocate(driver, Side::host, Bus::kAllBufferBytes + int64_t(sizeof(Bus::Words)), &bus->ring));
    bus->words = new (bus->ring.get() + Bus::kAllBufferBytes) Bus::Words{0, -1};
    TRY(allocate(driver, Side::device, sizeof(unsigned), &bus->finished_blocks));
    return start_clear(driver, bus->finished_blocks.get(), 0, sizeof(unsigned));
}

// Calls ask(&has_ended) until that is so or it fails, or the time is up.
template <class Ask>
static Status await(Bus& bus, const char* doing, const Ask& ask) {
    constexpr double kLongWorkFactor = 20;
    const double seconds = bus.timeout_seconds * (bus.has_long_work ? kLongWorkFactor : 1),
                 end_seconds = now_seconds() + seconds;
    while (!bus.is_hung) {
        const bool is_late = now_seconds() > end_seconds;  // first, as the process may be stopped for a while
        bool has_ended = false;
        TRY(ask(&has_ended));
        if (has_ended) return {};
        bus.is_hung = is_late;
    }
    return fail("%s: the GPU has not answered for %g seconds", doing, seconds);
}

static Status await_event(Bus& bus, const char* doing, const OwnedEvent& event) {
    return await(bus, doing, [&](bool* has_ended) { return poll(*bus.driver, event.get(), has_ended); });
}

Status drain(Bus& bus, const char* doing) {
    bus.lane.small_copies.clear();  // left by work that failed
    for (const Lane lane : {Lane::kernels, Lane::experts})
        TRY(await(bus, doing, [&](bool* is_idle) { return poll(*bus.driver, lane, is_idle); }));
    return {};
}

// copy(first, end) over [0, bytes), in pieces that are each worth a thread.
template <class Copy>
static void in_pieces(const Bus& bus, int64_t bytes, const Copy& copy) {
    constexpr int64_t kTaskBytes = 128 << 10;
    parallel_for(*bus.pool, ceil_div(bytes, kTaskBytes),
                 [&](int64_t task) { copy(task * kTaskBytes, std::min(bytes, (task + 1) * kTaskBytes)); });
}

// For each buffer's worth: fill(buffer, first, bytes) writes those bytes, and pass(buffer, first, bytes)
// queues them.
template <class Fill, class Pass>
static Status through_ring(Bus& bus, Lane lane, int64_t total_bytes, const Fill& fill, const Pass& pass) {
    for (int64_t begin = 0; begin < total_bytes; begin += Bus::kBufferBytes) {
        const int64_t bytes = std::min(Bus::kBufferBytes, total_bytes - begin);
        uint8_t* buffer = bus.ring.get() + bus.next * Bus::kBufferBytes;
        TRY(await_event(bus, "uploading", bus.drained[bus.next]));
        fill(buffer, begin, bytes);
        TRY(pass(buffer, begin, bytes));
        TRY(mark(*bus.driver, lane, bus.drained[bus.next].get()));
        if (bytes > Bus::kBufferBytes / 8) TRY(flush(*bus.driver));  // it crosses while the next is filled
        bus.next = (bus.next + 1) % Bus::kBuffers;
    }
    return {};
}

static void copy_in_pieces(const Bus& bus, uint8_t* to, const uint8_t* from, int64_t bytes) {
    in_pieces(bus, bytes,
              [&](int64_t first, int64_t end) { memcpy(to + first, from + first, size_t(end - first)); });
}

static auto copying(const Bus& bus, Lane lane, uint8_t* to) {
    return [&bus, lane, to](const uint8_t* buffer, int64_t first, int64_t bytes) {
        return start_copy(*bus.driver, lane, to + first, buffer, bytes);
    };
}

// Writes bytes [begin, end) of the slot's image to `to`.
static void gather(uint8_t* to, int64_t begin, int64_t end, std::span<const Weight> matrices) {
    int64_t offset = 0;
    const auto copy_part = [&](const uint8_t* from, int64_t bytes) {
        const int64_t first = std::max(begin, offset), last = std::min(end, offset + bytes);
        if (first < last) memcpy(to + first - begin, from + first - offset, size_t(last - first));
        offset += round_up(bytes, kSlotAlignBytes);
    };
    for (const Weight& w : matrices)
        for (const Plane& plane : planes_of(w)) copy_part(plane.data, plane.bytes);
}

// One call for all of it would fail from 512 GiB on, and under WSL 2 from about 1 GiB. A piece is pinned for
// all cards by the first device that asks, and that one unpins it.
Status pin(Bus& bus, std::span<const Bytes> ranges, bool are_files) {
    constexpr size_t kPieceBytes = 512 << 20;
    if (!bus.pinned.empty()) std::ignore = drain(bus, "uploading");
    for (uint8_t* piece : std::exchange(bus.registered, {}))
        if (!bus.is_hung) unpin_piece(*bus.driver, piece);
    bus.pinned.clear();
    Status first_failure;
    for (const Bytes range : ranges) {
        for (size_t done = 0; done < range.size(); done += kPieceBytes) {
            const Bytes piece = range.subspan(done, std::min(kPieceBytes, range.size() - done));
            bool is_own = false;
            const Status status = pin_piece(*bus.driver, piece, are_files, &is_own);
            if (is_own) bus.registered.push_back(piece.data());
            if (status.ok())
                bus.pinned.push_back(piece);
            else if (first_failure.ok())
                first_failure = status;
        }
    }
    return first_failure;
}

static Status stage_matrices(Bus& bus, Lane lane, uint8_t* slot, std::span<const Weight> matrices) {
    int64_t total_bytes = 0;
    for (const Weight& w : matrices) total_bytes += slot_bytes(w);
    const auto fill = [&](uint8_t* buffer, int64_t begin, int64_t bytes) {
        in_pieces(bus, bytes, [&](int64_t first, int64_t end) {
            gather(buffer + first, begin + first, begin + end, matrices);
        });
    };
    return through_ring(bus, lane, total_bytes, fill, copying(bus, lane, slot));
}

Status upload(Bus& bus, uint8_t* slot, std::span<const Weight> matrices) {
    return stage_matrices(bus, Lane::kernels, slot, matrices);
}

static Status stage_bytes(Bus& bus, Lane lane, uint8_t* to, std::span<const uint8_t> from) {
    const auto fill = [&](uint8_t* buffer, int64_t first, int64_t bytes) {
        std::copy_n(&from[first], bytes, buffer);
    };
    return through_ring(bus, lane, std::ssize(from), fill, copying(bus, lane, to));
}

Status upload(Bus& bus, uint8_t* to, std::span<const uint8_t> from) {
    return stage_bytes(bus, Lane::kernels, to, from);
}

// A small copy between two large ones takes as long as half a megabyte, and a third of that among its like.
// So small ones are held back until the lane is next marked.
static Status upload_pinned(Bus& bus, uint8_t* to, const uint8_t* from, int64_t bytes) {
    constexpr int64_t kSmallBytes = 64 << 10;
    if (bytes > kSmallBytes) return start_copy(*bus.driver, Lane::experts, to, from, bytes);
    bus.lane.small_copies.push_back({to, from, bytes});
    return {};
}

static Status mark_uploads(Bus& bus, const OwnedEvent& event) {
    for (const auto& [to, from, bytes] : bus.lane.small_copies)
        TRY(start_copy(*bus.driver, Lane::experts, to, from, bytes));
    bus.lane.small_copies.clear();
    return mark(*bus.driver, Lane::experts, event.get());
}

// A copy from pageable memory, however small, stalls the lane for as long as a megabyte takes. A buffer of
// the ring for each would keep the host from queueing far ahead.
static Status upload_loose(Bus& bus, uint8_t* to, std::span<const uint8_t> from) {
    ExpertLane& lane = bus.lane;
    const int64_t bytes = std::ssize(from);
    if (bytes > Bus::kLooseBufferBytes) {
        lane.uses_ring = true;
        return stage_bytes(bus, Lane::experts, to, from);
    }
    if (lane.loose_bytes + bytes > Bus::kLooseBufferBytes) {
        TRY(mark_uploads(bus, lane.loose_drained[lane.loose_buffer]));
        lane.loose_buffer = 1 - lane.loose_buffer;
        lane.loose_bytes = 0;
        TRY(await_event(bus, "uploading", lane.loose_drained[lane.loose_buffer]));
    }
    uint8_t* const copy = bus.ring.get() + Bus::kBuffers * Bus::kBufferBytes +
                          lane.loose_buffer * Bus::kLooseBufferBytes + lane.loose_bytes;
    lane.loose_bytes += round_up(bytes, kCacheLineBytes);
    std::ranges::copy(from, copy);
    return upload_pinned(bus, to, copy, bytes);
}

// A copy must not run past the end of a pinned piece.
static Status upload_plane(Bus& bus, uint8_t* to, const uint8_t* from, int64_t bytes) {
    const auto end_of = [](Bytes piece) -> const uint8_t* { return piece.data() + piece.size(); };
    for (int64_t done = 0; done < bytes;) {
        const auto piece = std::ranges::upper_bound(bus.pinned, from + done, {}, end_of);
        const int64_t end = piece == bus.pinned.end() ? bytes : std::min(bytes, end_of(*piece) - from);
        if (any_holds(bus.pinned, from + done))
            TRY(upload_pinned(bus, to + done, from + done, end - done));
        else
            TRY(upload_loose(bus, to + done, std::span(from + done, from + end)));
        done = end;
    }
    return {};
}

Status upload_expert(Bus& bus, uint8_t* slot, const Expert& e) {
    const Weight matrices[] = {e.gate, e.up, e.down};
    bus.lane.is_ahead = true;
    if (!any_holds(bus.pinned, e.gate.codes)) {
        bus.lane.uses_ring = true;
        return stage_matrices(bus, Lane::experts, slot, matrices);
    }
    for (const Weight& w : matrices) {
        for (const auto& [from, bytes] : planes_of(w)) {
            TRY(upload_plane(bus, slot, from, bytes));
            slot += round_up(bytes, kSlotAlignBytes);
        }
    }
    return {};
}

Status mark_filled(Bus& bus) {
    ExpertLane& lane = bus.lane;
    if (lane.spare_events.empty()) TRY(create_event(*bus.driver, &lane.spare_events.emplace_back()));
    lane.fills.push_back(std::move(lane.spare_events.back()));
    lane.spare_events.pop_back();
    TRY(mark_uploads(bus, lane.fills.back()));
    return flush(*bus.driver);
}

Status count_open_fills(Bus& bus, int64_t most, int64_t* count) {
    ExpertLane& lane = bus.lane;
    for (; !lane.fills.empty(); lane.fills.pop_front()) {
        bool has_ended = false;
        TRY(poll(*bus.driver, lane.fills.front().get(), &has_ended));
        if (!has_ended && std::ssize(lane.fills) <= most) break;
        if (!has_ended) TRY(await_event(bus, "uploading", lane.fills.front()));
        lane.spare_events.push_back(std::move(lane.fills.front()));
    }
    *count = std::ssize(lane.fills);
    return {};
}

Status await_kernels(Bus& bus) {
    TRY(mark(*bus.driver, Lane::kernels, bus.lane.queued.get()));
    return follow(*bus.driver, Lane::experts, bus.lane.queued.get());
}

Status mark_freed(Bus& bus, int half) { return mark(*bus.driver, Lane::kernels, bus.lane.freed[half].get()); }
Status await_freed(Bus& bus, int half) {
    return follow(*bus.driver, Lane::experts, bus.lane.freed[half].get());
}

Status await_experts(Bus& bus) {
    ExpertLane& lane = bus.lane;
    if (!lane.is_ahead) return {};
    lane.is_ahead = false;
    TRY(mark_uploads(bus, lane.arrived));
    return follow(*bus.driver, Lane::kernels, lane.arrived.get());
}

Status measure_bus(Bus& bus, double* rate) {
    constexpr int64_t kBytes = Bus::kBuffers * Bus::kBufferBytes, kPasses = 4;
    Memory memory;
    TRY(allocate(*bus.driver, Side::device, kBytes, &memory));
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        const double start = now_seconds();
        for (int pass = 0; pass < kPasses; pass++)
            TRY(start_copy(*bus.driver, Lane::experts, memory.get(), bus.ring.get(), kBytes));
        TRY(drain(bus, "uploading"));
        *rate = std::max(*rate, double(kPasses * kBytes) / (now_seconds() - start));
    }
    return {};
}

static Status start(const Bus& bus, Moves moves) {
    for (Move& move : std::span(moves.moves, moves.count))
        move = {Words(device_address(*bus.driver, move.to)), Words(device_address(*bus.driver, move.from)),
                move.words};
    return start_launch(*bus.driver, move_words(moves), {true});
}

Status send(Bus& bus, const Transfer& t) {
    return through_ring(
        bus, Lane::kernels, t.bytes,
        [&](uint8_t* buffer, int64_t first, int64_t bytes) {
            copy_in_pieces(bus, buffer, t.host + first, bytes);
        },
        [&](const uint8_t* buffer, int64_t first, int64_t bytes) {
            return start(bus, {.moves = {move_of(t.device + first, buffer, bytes)}, .count = 1});
        });
}

// The copy engine fills the ring's buffers while the threads empty them. What is left fits one buffer.
static Status fetch_whole_buffers(Bus& bus, Transfer& t) {
    const int64_t count = t.bytes / Bus::kBufferBytes;
    const auto buffer = [&](int64_t i) { return bus.ring.get() + i % Bus::kBuffers * Bus::kBufferBytes; };
    for (int64_t i = 0, queued = 0; i < count; i++) {
        for (; queued < std::min(count, i + Bus::kBuffers); queued++) {
            TRY(start_copy(*bus.driver, Lane::kernels, buffer(queued), t.device + queued * Bus::kBufferBytes,
                           Bus::kBufferBytes));
            TRY(mark(*bus.driver, Lane::kernels, bus.drained[queued % Bus::kBuffers].get()));
            TRY(flush(*bus.driver));
        }
        TRY(await_event(bus, "running kernels", bus.drained[i % Bus::kBuffers]));
        copy_in_pieces(bus, t.host + i * Bus::kBufferBytes, buffer(i), Bus::kBufferBytes);
    }
    t = {t.host + count * Bus::kBufferBytes, t.device + count * Bus::kBufferBytes,
         t.bytes % Bus::kBufferBytes};
    return {};
}

// Whatever still reads a buffer comes earlier in the kernels' lane, or is waited for here.
Status fetch(Bus& bus, std::span<const Transfer> wanted) {
    bus.fetching.assign(wanted.begin(), wanted.end());
    std::span<Transfer> transfers = bus.fetching;
    for (int i = 0; i < Bus::kBuffers && bus.lane.uses_ring; i++)
        TRY(await_event(bus, "uploading", bus.drained[i]));
    bus.lane.uses_ring = false;
    for (Transfer& t : transfers) TRY(fetch_whole_buffers(bus, t));
    do {
        Moves moves = {.signal = next_signal(bus)};
        uint8_t* hosts[kMostMoves];
        for (int64_t used_bytes = 0;
             !transfers.empty() && used_bytes < Bus::kBufferBytes && moves.count < kMostMoves;) {
            Transfer& t = transfers[0];
            const int64_t bytes = std::min(t.bytes, Bus::kBufferBytes - used_bytes);
            hosts[moves.count] = t.host;
            moves.moves[moves.count++] = move_of(bus.ring.get() + used_bytes, t.device, bytes);
            used_bytes += round_up(bytes, 256);
            t = {t.host + bytes, t.device + bytes, t.bytes - bytes};
            if (t.bytes == 0) transfers = transfers.subspan(1);
        }
        TRY(start(bus, moves));
        TRY(flush(*bus.driver));
        TRY(await_signal(bus, moves.signal.value));
        for (int i = 0; i < moves.count; i++)
            copy_in_pieces(bus, hosts[i], reinterpret_cast<const uint8_t*>(moves.moves[i].to),
                           int64_t(moves.moves[i].words) * 4);
    } while (!transfers.empty());
    return {};
}

Signal next_signal(Bus& bus) { return signal_of(bus, &bus.words->fence, ++bus.last_fence); }

Status await_word(Bus& bus, const volatile uint32_t& word, uint32_t value) {
    const auto is_there = [&] {
        deliver_signals(*bus.driver);
        return int32_t(word - value) >= 0;
    };
    TRY(await(bus, "running kernels", [&](bool* has_ended) {
        bool is_idle = false;
        *has_ended = spin_until(is_there, 1e-3);
        return *has_ended ? Status{} : poll(*bus.driver, Lane::kernels, &is_idle);
    }));
    bus.has_long_work = false;
    std::atomic_thread_fence(std::memory_order_acquire);
    return {};
}

}  // namespace spillway
