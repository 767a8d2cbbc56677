#include "backend/gpu/transfer.h"

#include "backend/gpu/kernels/move.h"
#include "base/os.h"

namespace spillway {

static Status create_event(Event* owner) {
    GPU(Event_t) event;
    TRY(checked(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "creating an event"));
    owner->reset(event);
    return {};
}

Status bus_open(Pool* pool, const Queue& queue, Bus* bus) {
    bus->pool = pool;
    bus->queue = queue;
    ExpertLane& lane = bus->lane;
    for (Event& event : bus->drained) TRY(create_event(&event));
    for (Event* event : {lane.freed, lane.freed + 1, &lane.queued, &lane.arrived}) TRY(create_event(event));
    GPU(Stream_t) stream;
    TRY(checked(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "creating a stream"));
    bus->lane.stream.reset(stream);
    TRY(allocate(Bus::kBuffers * Bus::kBufferBytes + int64_t(sizeof(Bus::Words)), &bus->ring));
    bus->words = new (bus->ring.get() + Bus::kBuffers * Bus::kBufferBytes) Bus::Words{0, -1};
    TRY(allocate(sizeof(unsigned), &bus->finished_blocks));
    return checked(GPU(MemsetAsync)(bus->finished_blocks.get(), 0, sizeof(unsigned), queue.stream),
                   "clearing memory");
}

// Asks until the answer is other than "not ready", or the time is up.
template <class Query>
static Status await(Bus& bus, const char* doing, const Query& query) {
    constexpr double kLongWorkFactor = 20;
    const double seconds = bus.timeout_seconds * (bus.has_long_work ? kLongWorkFactor : 1),
                 end_seconds = now_seconds() + seconds;
    while (!bus.is_hung) {
        const bool is_late = now_seconds() > end_seconds;  // first, as the process may be stopped for a while
        if (const GPU(Error_t) state = query(); state != GPU(ErrorNotReady)) return checked(state, doing);
        (void)GPU(GetLastError)();
        bus.is_hung = is_late;
    }
    return fail("%s: the GPU has not answered for %g seconds", doing, seconds);
}

Status drain(Bus& bus, const char* doing) {
    TRY(await(bus, doing, [&] { return GPU(StreamQuery)(bus.queue.stream); }));
    return await(bus, doing, [&] { return GPU(StreamQuery)(bus.lane.stream.get()); });
}

// copy(first, end) over [0, bytes), on as many threads as pay.
template <class Copy>
static void in_pieces(const Bus& bus, int64_t bytes, const Copy& copy) {
    constexpr int64_t kTaskBytes = 128 << 10;
    parallel_for(*bus.pool, ceil_div(bytes, kTaskBytes),
                 [&](int64_t task) { copy(task * kTaskBytes, std::min(bytes, (task + 1) * kTaskBytes)); });
}

// For each buffer's worth: fill(buffer, first, bytes) writes those bytes, and pass(buffer, first, bytes)
// queues them.
template <class Fill, class Pass>
static Status through_ring(Bus& bus, GPU(Stream_t) stream, int64_t total_bytes, const Fill& fill,
                           const Pass& pass) {
    for (int64_t begin = 0; begin < total_bytes; begin += Bus::kBufferBytes) {
        const int64_t bytes = std::min(Bus::kBufferBytes, total_bytes - begin);
        uint8_t* buffer = bus.ring.get() + bus.next * Bus::kBufferBytes;
        TRY(await(bus, "uploading", [&] { return GPU(EventQuery)(bus.drained[bus.next].get()); }));
        fill(buffer, begin, bytes);
        TRY(checked(pass(buffer, begin, bytes), "uploading"));
        TRY(checked(GPU(EventRecord)(bus.drained[bus.next].get(), stream), "uploading"));
        bus.next = (bus.next + 1) % Bus::kBuffers;
    }
    return {};
}

static void copy_in_pieces(const Bus& bus, uint8_t* to, const uint8_t* from, int64_t bytes) {
    in_pieces(bus, bytes,
              [&](int64_t first, int64_t end) { memcpy(to + first, from + first, size_t(end - first)); });
}

static auto copying(GPU(Stream_t) stream, uint8_t* to) {
    return [to, stream](const uint8_t* buffer, int64_t first, int64_t bytes) {
        return GPU(MemcpyAsync)(to + first, buffer, size_t(bytes), GPU(MemcpyHostToDevice), stream);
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
    for (const Weight& w : matrices) {
        copy_part(w.codes, code_bytes(w));
        copy_part(w.scales, scale_bytes(w));
    }
}

// One call for all of it would fail from 512 GiB on, and under WSL 2 from about 1 GiB. A piece is pinned for
// all cards by the first device that asks, and that one unpins it.
Status pin(Bus& bus, std::span<const Bytes> ranges, unsigned flags) {
    constexpr size_t kPieceBytes = 512 << 20;
    if (!bus.pinned.empty()) std::ignore = drain(bus, "uploading");
    for (uint8_t* piece : std::exchange(bus.registered, {}))
        if (!bus.is_hung) (void)GPU(HostUnregister)(piece);
    bus.pinned.clear();
    Status first_failure;
    for (const Bytes range : ranges) {
        for (size_t done = 0; done < range.size(); done += kPieceBytes) {
            const Bytes piece = range.subspan(done, std::min(kPieceBytes, range.size() - done));
            const GPU(Error_t) error =
                GPU(HostRegister)(piece.data(), piece.size(), flags | GPU(HostRegisterPortable));
            const Status status = checked(error, "pinning experts in RAM");
            if (status.ok()) bus.registered.push_back(piece.data());
            if (status.ok() || error == GPU(ErrorHostMemoryAlreadyRegistered))
                bus.pinned.push_back(piece);
            else if (first_failure.ok())
                first_failure = status;
        }
    }
    return first_failure;
}

static Status stage_matrices(Bus& bus, GPU(Stream_t) stream, uint8_t* slot,
                             std::span<const Weight> matrices) {
    int64_t total_bytes = 0;
    for (const Weight& w : matrices) total_bytes += slot_bytes(w);
    const auto fill = [&](uint8_t* buffer, int64_t begin, int64_t bytes) {
        in_pieces(bus, bytes, [&](int64_t first, int64_t end) {
            gather(buffer + first, begin + first, begin + end, matrices);
        });
    };
    return through_ring(bus, stream, total_bytes, fill, copying(stream, slot));
}

Status upload(Bus& bus, uint8_t* slot, std::span<const Weight> matrices) {
    return stage_matrices(bus, bus.queue.stream, slot, matrices);
}

Status upload(Bus& bus, uint8_t* to, std::span<const uint8_t> from) {
    const auto fill = [&](uint8_t* buffer, int64_t first, int64_t bytes) {
        std::copy_n(&from[first], bytes, buffer);
    };
    return through_ring(bus, bus.queue.stream, std::ssize(from), fill, copying(bus.queue.stream, to));
}

// A copy must not run past the end of a pinned piece.
static Status upload_plane(Bus& bus, uint8_t* to, const uint8_t* from, int64_t bytes) {
    const auto end_of = [](Bytes piece) -> const uint8_t* { return piece.data() + piece.size(); };
    for (int64_t done = 0; done < bytes;) {
        const auto piece = std::ranges::upper_bound(bus.pinned, from + done, {}, end_of);
        const int64_t end = piece == bus.pinned.end() ? bytes : std::min(bytes, end_of(*piece) - from);
        TRY(checked(copying(bus.lane.stream.get(), to)(from + done, done, end - done), "uploading"));
        done = end;
    }
    return {};
}

// FP8 scales may be copies that lie elsewhere, but are so few that the runtime takes them at once.
Status upload_expert(Bus& bus, uint8_t* slot, const Expert& e) {
    const Weight matrices[] = {e.gate, e.up, e.down};
    bus.lane.is_ahead = true;
    if (!any_holds(bus.pinned, e.gate.codes)) {
        bus.lane.uses_ring = true;
        return stage_matrices(bus, bus.lane.stream.get(), slot, matrices);
    }
    for (const Weight& w : matrices) {
        for (const auto& [from, bytes] : {std::pair(w.codes, code_bytes(w)), {w.scales, scale_bytes(w)}}) {
            TRY(upload_plane(bus, slot, from, bytes));
            slot += round_up(bytes, kSlotAlignBytes);
        }
    }
    return {};
}

Status mark_filled(Bus& bus) {
    ExpertLane& lane = bus.lane;
    if (lane.spare_events.empty()) TRY(create_event(&lane.spare_events.emplace_back()));
    lane.fills.push_back(std::move(lane.spare_events.back()));
    lane.spare_events.pop_back();
    return checked(GPU(EventRecord)(lane.fills.back().get(), lane.stream.get()), "uploading");
}

Status count_open_fills(Bus& bus, int64_t most, int64_t* count) {
    ExpertLane& lane = bus.lane;
    for (; !lane.fills.empty(); lane.fills.pop_front()) {
        const auto query = [&] { return GPU(EventQuery)(lane.fills.front().get()); };
        if (std::ssize(lane.fills) <= most && query() == GPU(ErrorNotReady)) break;
        TRY(await(bus, "uploading", query));
        lane.spare_events.push_back(std::move(lane.fills.front()));
    }
    (void)GPU(GetLastError)();
    *count = std::ssize(lane.fills);
    return {};
}

Status await_kernels(Bus& bus) {
    TRY(checked(GPU(EventRecord)(bus.lane.queued.get(), bus.queue.stream), "uploading"));
    return checked(GPU(StreamWaitEvent)(bus.lane.stream.get(), bus.lane.queued.get(), 0), "uploading");
}

Status mark_freed(Bus& bus, int mark) {
    return checked(GPU(EventRecord)(bus.lane.freed[mark].get(), bus.queue.stream), "uploading");
}

Status await_freed(Bus& bus, int mark) {
    return checked(GPU(StreamWaitEvent)(bus.lane.stream.get(), bus.lane.freed[mark].get(), 0), "uploading");
}

Status await_experts(Bus& bus) {
    ExpertLane& lane = bus.lane;
    if (!lane.is_ahead) return {};
    lane.is_ahead = false;
    TRY(checked(GPU(EventRecord)(lane.arrived.get(), lane.stream.get()), "uploading"));
    return checked(GPU(StreamWaitEvent)(bus.queue.stream, lane.arrived.get(), 0), "uploading");
}

Status measure_bus(Bus& bus, double* rate) {
    constexpr int64_t kBytes = Bus::kBuffers * Bus::kBufferBytes, kPasses = 4;
    DeviceMemory memory;
    TRY(allocate(kBytes, &memory));
    *rate = 0;
    for (int round = 0; round < 5; round++) {
        const double start = now_seconds();
        for (int pass = 0; pass < kPasses; pass++)
            TRY(checked(copying(bus.queue.stream, memory.get())(bus.ring.get(), 0, kBytes), "uploading"));
        TRY(drain(bus, "uploading"));
        *rate = std::max(*rate, double(kPasses * kBytes) / (now_seconds() - start));
    }
    return {};
}

static GPU(Error_t) start(const Bus& bus, const Moves& moves) {
    const Launch launch = move_words(moves);
    return launch.start(bus.queue, launch, {});
}

Status send(Bus& bus, const Transfer& t) {
    return through_ring(
        bus, bus.queue.stream, t.bytes,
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
    const auto filled = [&](int64_t i) { return bus.drained[i % Bus::kBuffers].get(); };
    for (int64_t i = 0, queued = 0; i < count; i++) {
        for (; queued < std::min(count, i + Bus::kBuffers); queued++) {
            TRY(checked(GPU(MemcpyAsync)(buffer(queued), t.device + queued * Bus::kBufferBytes,
                                         Bus::kBufferBytes, GPU(MemcpyDeviceToHost), bus.queue.stream),
                        "reading results"));
            TRY(checked(GPU(EventRecord)(filled(queued), bus.queue.stream), "reading results"));
        }
        TRY(await(bus, "running kernels", [&] { return GPU(EventQuery)(filled(i)); }));
        copy_in_pieces(bus, t.host + i * Bus::kBufferBytes, buffer(i), Bus::kBufferBytes);
    }
    t = {t.host + count * Bus::kBufferBytes, t.device + count * Bus::kBufferBytes,
         t.bytes % Bus::kBufferBytes};
    return {};
}

// Whatever still reads a buffer comes earlier in the kernels' stream, or is waited for here.
Status fetch(Bus& bus, std::span<const Transfer> wanted) {
    bus.fetching.assign(wanted.begin(), wanted.end());
    std::span<Transfer> transfers = bus.fetching;
    for (int i = 0; i < Bus::kBuffers && bus.lane.uses_ring; i++)
        TRY(await(bus, "uploading", [&] { return GPU(EventQuery)(bus.drained[i].get()); }));
    bus.lane.uses_ring = false;
    for (Transfer& t : transfers) TRY(fetch_whole_buffers(bus, t));
    do {
        Moves moves = {.signal = next_signal(bus)};
        uint8_t* hosts[Moves::kMost];
        for (int64_t used_bytes = 0;
             !transfers.empty() && used_bytes < Bus::kBufferBytes && moves.count < Moves::kMost;) {
            Transfer& t = transfers[0];
            const int64_t bytes = std::min(t.bytes, Bus::kBufferBytes - used_bytes);
            hosts[moves.count] = t.host;
            moves.moves[moves.count++] = move_of(bus.ring.get() + used_bytes, t.device, bytes);
            used_bytes += round_up(bytes, 256);
            t = {t.host + bytes, t.device + bytes, t.bytes - bytes};
            if (t.bytes == 0) transfers = transfers.subspan(1);
        }
        TRY(checked(start(bus, moves), "reading results"));
        TRY(await_signal(bus, moves.signal.value));
        for (int i = 0; i < moves.count; i++)
            copy_in_pieces(bus, hosts[i], reinterpret_cast<const uint8_t*>(moves.moves[i].to),
                           moves.moves[i].words * 4);
    } while (!transfers.empty());
    return {};
}

Signal next_signal(Bus& bus) { return {&bus.words->fence, ++bus.last_fence, finished_blocks(bus)}; }

Status await_word(Bus& bus, const volatile uint32_t& word, uint32_t value) {
    TRY(await(bus, "running kernels", [&] {
        if (spin_until([&] { return int32_t(word - value) >= 0; }, 1e-3)) return GPU(Success);
        const GPU(Error_t) state = GPU(StreamQuery)(bus.queue.stream);
        return state == GPU(Success) ? GPU(ErrorNotReady) : state;
    }));
    bus.has_long_work = false;
    std::atomic_thread_fence(std::memory_order_acquire);
    return {};
}

}  // namespace spillway
