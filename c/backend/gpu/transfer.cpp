#include "backend/gpu/transfer.h"

#include "backend/gpu/kernels/move.h"
#include "base/os.h"

namespace spillway {

static Status create_event(unsigned flags, Event* owner) {
    GPU(Event_t) event;
    TRY(checked(GPU(EventCreateWithFlags)(&event, flags), "creating an event"));
    owner->reset(event);
    return {};
}

Status bus_open(Pool* pool, const Queue& queue, Bus* bus) {
    bus->pool = pool;
    bus->queue = queue;
    for (Event& event : bus->drained) TRY(create_event(GPU(EventDisableTiming), &event));
    for (Event& event : bus->lane.freed) TRY(create_event(GPU(EventDisableTiming), &event));
    for (Event* event : {&bus->lane.began, &bus->lane.arrived}) TRY(create_event(GPU(EventDefault), event));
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

// For each buffer's worth: fill(to, first, end) writes those bytes, and pass(buffer, first, bytes) queues
// them.
template <class Fill, class Pass>
static Status through_ring(Bus& bus, GPU(Stream_t) stream, int64_t total_bytes, const Fill& fill,
                           const Pass& pass) {
    for (int64_t begin = 0; begin < total_bytes; begin += Bus::kBufferBytes) {
        const int64_t bytes = std::min(Bus::kBufferBytes, total_bytes - begin);
        uint8_t* buffer = bus.ring.get() + bus.next * Bus::kBufferBytes;
        TRY(await(bus, "uploading", [&] { return GPU(EventQuery)(bus.drained[bus.next].get()); }));
        in_pieces(bus, bytes,
                  [&](int64_t first, int64_t end) { fill(buffer + first, begin + first, begin + end); });
        TRY(checked(pass(buffer, begin, bytes), "uploading"));
        TRY(checked(GPU(EventRecord)(bus.drained[bus.next].get(), stream), "uploading"));
        bus.next = (bus.next + 1) % Bus::kBuffers;
    }
    return {};
}

static auto reading(const uint8_t* from) {
    return [from](uint8_t* to, int64_t first, int64_t end) { memcpy(to, from + first, size_t(end - first)); };
}

static auto copying(GPU(Stream_t) stream, uint8_t* to) {
    return [to, stream](const uint8_t* buffer, int64_t first, int64_t bytes) {
        return GPU(MemcpyAsync)(to + first, buffer, size_t(bytes), GPU(MemcpyHostToDevice), stream);
    };
}

// Writes bytes [begin, end) of the slot's image to `to`.
static void gather(uint8_t* to, int64_t begin, int64_t end, std::initializer_list<Weight> matrices) {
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

Status share(Bus& bus, std::span<const std::span<uint8_t>> ranges, unsigned flags) {
    if (!bus.shared.empty()) std::ignore = drain(bus, "uploading");
    for (const std::span<uint8_t> range : std::exchange(bus.shared, {}))
        if (!bus.is_hung) (void)GPU(HostUnregister)(range.data());
    for (const std::span<uint8_t> range : ranges) {
        Status status =
            checked(GPU(HostRegister)(range.data(), range.size(), flags), "pinning experts in RAM");
        if (!status.ok()) {
            std::ignore = share(bus, {}, 0);
            return status;
        }
        bus.shared.push_back(range);
    }
    return {};
}

static Status stage_matrices(Bus& bus, GPU(Stream_t) stream, uint8_t* slot,
                             std::initializer_list<Weight> matrices) {
    int64_t bytes = 0;
    for (const Weight& w : matrices) bytes += slot_bytes(w);
    const auto fill = [&](uint8_t* to, int64_t first, int64_t end) { gather(to, first, end, matrices); };
    return through_ring(bus, stream, bytes, fill, copying(stream, slot));
}

Status upload(Bus& bus, uint8_t* slot, std::initializer_list<Weight> matrices) {
    return stage_matrices(bus, bus.queue.stream, slot, matrices);
}

Status upload(Bus& bus, uint8_t* to, std::span<const uint8_t> from) {
    return through_ring(bus, bus.queue.stream, std::ssize(from), reading(from.data()),
                        copying(bus.queue.stream, to));
}

// FP8 scales may be copies that lie elsewhere, but are so few that the runtime takes them at once.
Status upload_expert(Bus& bus, uint8_t* slot, const Expert& e) {
    const auto stream = bus.lane.stream.get();
    bus.lane.is_ahead = true;
    if (!any_holds(bus.shared, e.gate.codes))
        return stage_matrices(bus, stream, slot, {e.gate, e.up, e.down});
    for (const Weight& w : {e.gate, e.up, e.down}) {
        for (const auto& [from, bytes] : {std::pair(w.codes, code_bytes(w)), {w.scales, scale_bytes(w)}}) {
            if (bytes > 0) TRY(checked(copying(stream, slot)(from, 0, bytes), "uploading"));
            slot += round_up(bytes, kSlotAlignBytes);
        }
    }
    return {};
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
    constexpr int64_t kBytes = Bus::kBuffers * Bus::kBufferBytes, kPasses = 16;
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

Status send(Bus& bus, const Transfer& t, bool add) {
    return through_ring(
        bus, bus.queue.stream, t.bytes, reading(t.host),
        [&](const uint8_t* buffer, int64_t first, int64_t bytes) {
            return start(bus, {.moves = {move_of(t.device + first, buffer, bytes)}, .count = 1, .adds = add});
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
        in_pieces(bus, Bus::kBufferBytes, [&](int64_t first, int64_t end) {
            reading(buffer(i))(t.host + i * Bus::kBufferBytes + first, first, end);
        });
    }
    t = {t.host + count * Bus::kBufferBytes, t.device + count * Bus::kBufferBytes,
         t.bytes % Bus::kBufferBytes};
    return {};
}

// Whatever still reads a buffer comes earlier in the stream, or was waited for by it.
Status fetch(Bus& bus, std::span<Transfer> transfers) {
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
        for (int i = 0; i < moves.count; i++) {
            const auto read = reading(reinterpret_cast<const uint8_t*>(moves.moves[i].to));
            in_pieces(bus, moves.moves[i].words * 4,
                      [&](int64_t first, int64_t end) { read(hosts[i] + first, first, end); });
        }
    } while (!transfers.empty());
    return {};
}

Signal next_signal(Bus& bus) {
    return {&bus.words->fence, ++bus.last_fence, reinterpret_cast<unsigned*>(bus.finished_blocks.get())};
}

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
