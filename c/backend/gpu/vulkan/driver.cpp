// driver.h on Vulkan. Each lane is a queue, a graph is a recording that is kept, and an event is the number
// of a part. Kernels neither wait for the host nor signal it. A graph is cut where they would, so a process
// that is stopped leaves the GPU idle, not hung.
#include "backend/gpu/driver.h"

#include "backend/gpu/vulkan/queue.h"

namespace spillway {

// What a process keeps of a GPU until it is lost, so that its shaders are compiled only once.
struct OpenedGpu {
    Context context;
    Pipelines pipelines = {};
    bool is_lost = false;
};

struct Driver {
    OpenedGpu& gpu;
    const Context& context = gpu.context;
    std::map<const uint8_t*, Buffer> own = {}, pinned = {};  // by the device's address, and by the host's
    Queue queues[2] = {};                                    // for each Lane
    std::unique_ptr<Recording> graph = {};                   // that is being recorded
};

struct Event {
    Lane lane = Lane::kernels;
    uint64_t part = 0;
};

static Queue& queue_of(Driver& d, Lane lane) { return d.queues[int(lane)]; }

static Status open_once(const DeviceSettings& settings, OpenedGpu** gpu) {
    static auto& opened =
        *new std::deque<OpenedGpu>;  // a driver may be gone before static objects are destroyed
    OpenedGpu fresh = {};
    TRY(choose_gpu(settings, &fresh.context));
    for (OpenedGpu& known : opened) {
        *gpu = &known;
        if (known.context.physical == fresh.context.physical && !known.is_lost) return {};
    }
    TRY(create_device(fresh.context));
    TRY(pipelines_open(fresh.context, &fresh.pipelines));
    *gpu = &opened.emplace_back(std::move(fresh));
    return {};
}

Status driver_open(const DeviceSettings& settings, OwnedDriver* driver, Card* card) {
    OpenedGpu* gpu = nullptr;
    TRY(open_once(settings, &gpu));
    driver->reset(new Driver{*gpu});
    Driver& d = **driver;
    const Context& c = d.context;
    for (int i = 0; i < 2; i++)
        TRY(queue_open(c, c.families[i], Lane(i) == Lane::kernels, d.queues[1 - i], d.queues + i));
    const VkPhysicalDeviceProperties& p = c.properties;
    *card = {.backend = Backend::vulkan,
             .name = p.deviceName,
             .identity = strf("%s, device %x:%x, driver %x, subgroups of %u, matrices %d", p.deviceName,
                              p.vendorID, p.deviceID, p.driverVersion, c.subgroup_size, c.has_matrices),
             .cards = c.cards,
             .shares_ram = shares_ram(c),
             .pins = c.can_import,
             .piece_bytes = c.piece_bytes,
             .shared_bytes = p.limits.maxComputeSharedMemorySize,
             .is_software = p.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU};
    return {};
}

static void await_all(Driver& d) {
    std::ignore = flush(d);
    d.gpu.is_lost |= vkDeviceWaitIdle(d.context.device) != VK_SUCCESS;
    deliver_signals(d);
}

void CloseDriver::operator()(Driver* driver) const {
    for (const auto& [key, pipeline] : driver->gpu.pipelines.all)  // the program may be about to end
        if (pipeline.compiling.valid()) pipeline.compiling.wait();
    await_all(*driver);
    delete driver;
}

void make_current(Driver&) {}

// ---- Memory

void FreeMemory::operator()(uint8_t* memory) const {
    await_all(*driver);
    (side == Side::device ? driver->own : driver->pinned).erase(memory);
}

Status allocate(Driver& d, Side side, int64_t bytes, Memory* memory) {
    Buffer buffer;
    TRY(allocate_buffer(d.context, side == Side::device ? Heap::device : Heap::host,
                        std::max<int64_t>(bytes, 4), &buffer));
    uint8_t* address = side == Side::device ? buffer.address : buffer.mapped;
    (side == Side::device ? d.own : d.pinned)[address] = std::move(buffer);
    *memory = {address, {&d, side}};
    return {};
}

Status ask_free_memory(Driver& d, int64_t* free_bytes, int64_t* total_bytes) {
    ask_heaps(d.context, free_bytes, total_bytes);
    return {};
}

struct Place {
    const Buffer* buffer = nullptr;
    VkDeviceSize offset = 0;
};

static Place find_place(const Driver& d, const uint8_t* address) {
    for (const auto* buffers : {&d.own, &d.pinned}) {
        const auto after = buffers->upper_bound(address);
        if (after == buffers->begin()) continue;
        const auto& [start, buffer] = *std::prev(after);
        if (address - start < buffer.bytes) return {&buffer, VkDeviceSize(address - start)};
    }
    return {};
}

uint8_t* device_address(const Driver& d, const volatile void* address) {
    auto* given = static_cast<uint8_t*>(const_cast<void*>(address));
    const Place place = find_place(d, given);
    return place.buffer ? place.buffer->address + place.offset : given;
}

Status pin_piece(Driver& d, Bytes piece, bool, bool* is_own) {
    Buffer buffer;
    TRY(import_buffer(d.context, piece, &buffer));
    d.pinned[piece.data()] = std::move(buffer);
    *is_own = true;
    return {};
}

Status map_file(Driver& d, Bytes piece, const uint8_t** address) {
    if (!d.context.can_import) return fail("the driver imports no memory");
    if (d.pinned.contains(piece.data())) return fail("two pieces of a file begin in one page");
    bool is_own = false;
    TRY(pin_piece(d, piece, true, &is_own));
    *address = d.pinned[piece.data()].address;
    return {};
}

void unpin_piece(Driver& d, uint8_t* piece) { FreeMemory{&d, Side::host}(piece); }

// ---- Work

bool can_copy(const Driver& d, const uint8_t* address) { return find_place(d, address).buffer; }

// Copies in the experts' lane go to different places until it is next cut, so they need no barriers.
Status start_copy(Driver& d, Lane lane, uint8_t* to, const uint8_t* from, int64_t bytes) {
    if (bytes == 0) return {};
    Queue& queue = queue_of(d, lane);
    VkCommandBuffer commands;
    TRY(open_part(queue, queue.open, &commands));
    if (lane == Lane::kernels) barrier(queue.open, true);
    const Place source = find_place(d, from), target = find_place(d, to);
    assert(source.buffer && target.buffer);
    const VkBufferCopy region = {source.offset, target.offset, VkDeviceSize(bytes)};
    vkCmdCopyBuffer(commands, source.buffer->handle.get(), target.buffer->handle.get(), 1, &region);
    return {};
}

Status start_clear(Driver& d, uint8_t* to, uint8_t byte, int64_t bytes) {
    Queue& queue = queue_of(d, Lane::kernels);
    VkCommandBuffer commands;
    TRY(open_part(queue, queue.open, &commands));
    barrier(queue.open, true);
    const Place target = find_place(d, to);
    vkCmdFillBuffer(commands, target.buffer->handle.get(), target.offset, VkDeviceSize(bytes),
                    byte * 0x01010101U);
    return {};
}

Launch await_host(const volatile uint32_t* answered, const int32_t*, int64_t) {
    return {.awaited = answered};
}

// A failure shows when the queue is next waited for.
void take_answers(Driver& d) { std::ignore = release_parts(queue_of(d, Lane::kernels)); }

void expect_launch(Driver& d, const Launch& launch) {
    if (launch.kernel.shader) start_compiling(d.context, d.gpu.pipelines, launch);
}

Status start_launch(Driver& d, const Launch& launch, LaunchOrder order) {
    Queue& queue = queue_of(d, Lane::kernels);
    Recording& r = d.graph ? *d.graph : queue.open;
    if (launch.awaited) {
        r.next.awaited = launch.awaited;
        return close_part(queue, r);
    }
    const Blocks& blocks = launch.grid.blocks;
    const uint32_t* most = d.context.properties.limits.maxComputeWorkGroupCount;
    if (blocks.x == 0 || blocks.y > most[1] || blocks.z > most[2])
        return fail("launching a kernel: its grid does not fit the GPU");
    VkPipeline pipeline;
    VkCommandBuffer commands;
    Dispatch dispatch = {.blocks_x = int(blocks.x)};
    TRY(find_pipeline(d.context, d.gpu.pipelines, launch, &pipeline));
    TRY(keep_arguments(queue, r, launch, &dispatch.arguments));
    TRY(open_part(queue, r, &commands));
    if (order.waits || r.ends_in_copy) barrier(r, false);
    if (pipeline != std::exchange(r.bound, pipeline))
        vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    for (int64_t first = 0; first < blocks.x; first += most[0]) {
        dispatch.first_block_x = int(first);
        vkCmdPushConstants(commands, d.gpu.pipelines.layout.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                           sizeof dispatch, &dispatch);
        vkCmdDispatch(commands, uint32_t(std::min<int64_t>(most[0], blocks.x - first)), uint32_t(blocks.y),
                      uint32_t(blocks.z));
    }
    if (!launch.signal.word) return {};
    r.parts.back().signal = launch.signal;
    return close_part(queue, r);
}

Status flush(Driver& d) {
    TRY(submit(queue_of(d, Lane::experts)));
    return submit(queue_of(d, Lane::kernels));
}

// ---- Graphs

struct Graph {
    Queue* queue;
    Recording recording;
};

Status begin_graph(Driver& d) {
    d.graph = std::make_unique<Recording>();
    return {};
}

static void destroy_graph(void* launches) {
    auto* graph = static_cast<Graph*>(launches);
    if (!await_part(*graph->queue, graph->recording.last_part).ok())
        vkDeviceWaitIdle(graph->queue->context->device);
    give_back_blocks(*graph->queue, graph->recording);
    delete graph;
}

Status end_graph(Driver& d, Launches* launches) {
    auto* graph = new Graph{&queue_of(d, Lane::kernels), std::move(*std::exchange(d.graph, nullptr))};
    *launches = {graph, {destroy_graph}};
    return close_part(*graph->queue, graph->recording);
}

// A command buffer cannot be submitted while it is still running.
Status start_graph(Driver&, const Launches& launches) {
    Graph& graph = *static_cast<Graph*>(launches.get());
    uint64_t ended;
    TRY(count_ended(*graph.queue, &ended));
    if (ended < graph.recording.last_part) TRY(await_part(*graph.queue, graph.recording.last_part));
    return submit(*graph.queue, &graph.recording);
}

// ---- Waiting

void DestroyEvent::operator()(Event* event) const { delete event; }

Status create_event(Driver&, OwnedEvent* event) {
    event->reset(new Event);
    return {};
}

// The part stays open, so the event may happen later than it need.
Status mark(Driver& d, Lane lane, Event* event) {
    *event = {lane, last_part(queue_of(d, lane))};
    return {};
}

static Status submit_up_to(Driver& d, const Event& event) {
    Queue& queue = queue_of(d, event.lane);
    return event.part > queue.submitted ? submit(queue) : Status{};
}

Status follow(Driver& d, Lane lane, Event* event) {
    if (event->part == 0 || event->lane == lane) return {};
    TRY(submit_up_to(d, *event));
    Queue& queue = queue_of(d, lane);
    queue.open.next.follows = std::max(queue.open.next.follows, event->part);
    return close_part(queue, queue.open);
}

Status poll(Driver& d, Event* event, bool* has_happened) {
    TRY(submit_up_to(d, *event));
    uint64_t ended;
    TRY(count_ended(queue_of(d, event->lane), &ended));
    *has_happened = ended >= event->part;
    if (*has_happened) deliver_signals(d);  // or one that nobody has waited for would come late
    return *has_happened ? Status{} : check_for_loss(queue_of(d, event->lane), ended);
}

Status poll(Driver& d, Lane lane, bool* is_idle) {
    Event last = {lane, last_part(queue_of(d, lane))};
    return poll(d, &last, is_idle);
}

void deliver_signals(Driver& d) { deliver_signals(queue_of(d, Lane::kernels)); }

}  // namespace spillway
