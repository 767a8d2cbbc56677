#include "backend/gpu/transfer.h"

#include "backend/gpu/kernels/move.h"
#include "base/os.h"

namespace spillway {

Status bus_open(Pool* pool, const Queue& queue, Bus* bus) {
    bus->pool = pool;
    bus->queue = queue;
    for (Event& owner : bus->drained) {
        GPU(Event_t) event;
        TRY(checked(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "creating an event"));
        owner.reset(event);
    }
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
    return await(bus, doing, [&] { return GPU(StreamQuery)(bus.queue.stream); });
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
static Status through_ring(Bus& bus, int64_t total_bytes, const Fill& fill, const Pass& pass) {
    for (int64_t begin = 0; begin < total_bytes; begin += Bus::kBufferBytes) {
        const int64_t bytes = std::min(Bus::kBufferBytes, total_bytes - begin);
        uint8_t* buffer = bus.ring.get() + bus.next * Bus::kBufferBytes;
        TRY(await(bus, "uploading", [&] { return GPU(EventQuery)(bus.drained[bus.next].get()); }));
        in_pieces(bus, bytes,
                  [&](int64_t first, int64_t end) { fill(buffer + first, begin + first, begin + end); });
        TRY(checked(pass(buffer, begin, bytes), "uploading"));
        TRY(checked(GPU(EventRecord)(bus.drained[bus.next].get(), bus.queue.stream), "uploading"));
        bus.next = (bus.next + 1) % Bus::kBuffers;
    }
    return {};
}

static auto reading(const uint8_t* from) {
    return [from](uint8_t* to, int64_t first, int64_t end) { memcpy(to, from + first, size_t(end - first)); };
}

static auto copying(const Bus& bus, uint8_t* to) {
    return [to, stream = bus.queue.stream](const uint8_t* buffer, int64_t first, int64_t bytes) {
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

Status share(Bus& bus, std::span<uint8_t> memory) {
    if (!bus.shared.empty()) {
        std::ignore = drain(bus, "uploading");
        if (!bus.is_hung) (void)GPU(HostUnregister)(bus.shared.data());
        bus.shared = {};
    }
    if (memory.empty()) return {};
    TRY(checked(GPU(HostRegister)(memory.data(), memory.size(), 0), "pinning the RAM's cache"));
    bus.shared = memory;
    return {};
}

static bool is_shared(const Bus& bus, const uint8_t* from, int64_t bytes) {
    return from >= bus.shared.data() && from + bytes <= bus.shared.data() + bus.shared.size();
}

// Copied FP8 scales lie elsewhere, and go through the ring.
static Status upload_shared(Bus& bus, uint8_t* slot, std::initializer_list<Weight> matrices) {
    for (const Weight& w : matrices) {
        for (const auto& [from, bytes] : {std::pair(w.codes, code_bytes(w)), {w.scales, scale_bytes(w)}}) {
            TRY(bytes > 0 && is_shared(bus, from, bytes)
                    ? checked(copying(bus, slot)(from, 0, bytes), "uploading")
                    : upload(bus, slot, {from, size_t(bytes)}));
            slot += round_up(bytes, kSlotAlignBytes);
        }
    }
    return {};
}

Status upload(Bus& bus, uint8_t* slot, std::initializer_list<Weight> matrices) {
    if (is_shared(bus, matrices.begin()->codes, 1)) return upload_shared(bus, slot, matrices);
    int64_t bytes = 0;
    for (const Weight& w : matrices) bytes += slot_bytes(w);
    const auto fill = [&](uint8_t* to, int64_t first, int64_t end) { gather(to, first, end, matrices); };
    return through_ring(bus, bytes, fill, copying(bus, slot));
}

Status upload(Bus& bus, uint8_t* to, std::span<const uint8_t> from) {
    return through_ring(bus, std::ssize(from), reading(from.data()), copying(bus, to));
}

static GPU(Error_t) start(const Bus& bus, const Moves& moves) {
    const Launch launch = move_words(moves);
    return launch.start(bus.queue, launch, {});
}

Status send(Bus& bus, const Transfer& t, bool add) {
    return through_ring(
        bus, t.bytes, reading(t.host), [&](const uint8_t* buffer, int64_t first, int64_t bytes) {
            return start(bus, {.moves = {move_of(t.device + first, buffer, bytes)}, .count = 1, .adds = add});
        });
}

// Whatever still reads the buffer comes earlier in the stream.
Status fetch(Bus& bus, std::span<Transfer> transfers) {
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
