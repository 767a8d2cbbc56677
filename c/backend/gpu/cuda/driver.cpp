#include "backend/gpu/cuda/driver.h"

#include "backend/gpu/launch/launches.h"
#include "base/file.h"

namespace spillway {

Status checked(GPU(Error_t) error, const char* doing) {
    if (error == GPU(Success)) return {};
    (void)GPU(GetLastError)();  // clears an error that does not stick
    return fail("%s: %s", doing, GPU(GetErrorString)(error));
}

static GPU(Stream_t) stream_of(const Driver& driver, Lane lane) { return driver.streams[int(lane)]; }

Status driver_open(const DeviceSettings& settings, OwnedDriver* driver, Card* card) {
    int count = 0, version = 0;
    TRY(checked(GPU(GetDeviceCount)(&count), "no usable GPU"));
    if (settings.gpu_index >= count)
        return fail("there is no GPU %d among these %d; --gpu counts from 0", settings.gpu_index, count);
    GpuProperties properties;
    TRY(checked(GPU(GetDeviceProperties)(&properties, settings.gpu_index), "no usable GPU"));
    TRY(checked(GPU(DriverGetVersion)(&version), "no usable GPU"));
    driver->reset(new Driver{settings.gpu_index});
    Driver& d = **driver;
    make_current(d);

    // It fails if this build has no code for the card.
    GPU(FuncAttributes) attributes = {};
    TRY(checked(GPU(FuncGetAttributes)(&attributes, move_words({}).kernel.function), properties.name));
    d.overlaps = kHasNvidiaKernels && attributes.ptxVersion >= 90;
    for (GPU(Stream_t) & stream : d.streams)
        TRY(checked(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "creating a stream"));
    TensorCores cores;
    if constexpr (kHasNvidiaKernels) cores = ask_tensor_cores();
    cores.multiprocessors = properties.multiProcessorCount;
    *card = {.backend = GPU_BACKEND,
             .name = properties.name,
             .identity = strf("%s, code %d of %d, driver %d", properties.name, attributes.binaryVersion,
                              attributes.ptxVersion, version),
             .cards = count,
             .shares_ram = properties.integrated != 0,
             .pins = true,
             .pins_files = GPU_BACKEND == Backend::cuda && !properties.integrated,
             .piece_bytes = INT64_MAX,
             .shared_bytes = kAmpleSharedBytes,
             .cores = cores,
             .sample = sample_rows};
    return {};
}

void CloseDriver::operator()(Driver* driver) const {
    for (GPU(Stream_t) stream : driver->streams)
        if (stream) (void)GPU(StreamDestroy)(stream);
    delete driver;
}

void make_current(Driver& driver) { (void)GPU(SetDevice)(driver.index); }

// ---- Memory

void FreeMemory::operator()(uint8_t* memory) const {
    (void)(side == Side::device ? GPU(Free)(memory) : gpu_free_pinned(memory));
}

Status allocate(Driver& driver, Side side, int64_t bytes, Memory* memory) {
    void* p = nullptr;
    if (side == Side::device)
        TRY(checked(GPU(Malloc)(&p, size_t(bytes)), ("taking " + human_bytes(bytes) + " of VRAM").c_str()));
    else
        TRY(checked(gpu_allocate_pinned(&p, size_t(bytes)),
                    ("pinning " + human_bytes(bytes) + " of RAM").c_str()));
    *memory = {static_cast<uint8_t*>(p), {&driver, side}};
    return {};
}

Status ask_free_memory(Driver&, int64_t* free_bytes, int64_t* total_bytes) {
    size_t unused, total;
    TRY(checked(GPU(MemGetInfo)(&unused, &total), "asking for the free VRAM"));
    *free_bytes = int64_t(unused);
    *total_bytes = int64_t(total);
    return {};
}

uint8_t* device_address(const Driver&, const volatile void* address) {
    return static_cast<uint8_t*>(const_cast<void*>(address));
}

Status pin_piece(Driver&, Bytes piece, [[maybe_unused]] bool is_file, bool* is_own) {
    unsigned flags = GPU(HostRegisterPortable);
#ifndef SPILLWAY_HIP
    if (is_file) flags |= cudaHostRegisterReadOnly;
#endif
    const GPU(Error_t) error = GPU(HostRegister)(piece.data(), piece.size(), flags);
    const Status status = checked(error, "pinning experts in RAM");
    *is_own = status.ok();
    return error == GPU(ErrorHostMemoryAlreadyRegistered) ? Status{} : status;
}

Status map_file(Driver& driver, Bytes piece, const uint8_t** address) {
    bool is_own = false;
    TRY(pin_piece(driver, piece, true, &is_own));
    if (!is_own) return fail("another device has mapped this file");
    void* found = nullptr;
    Status status = checked(GPU(HostGetDevicePointer)(&found, piece.data(), 0), "mapping a file");
    if (!status.ok()) unpin_piece(driver, piece.data());
    *address = static_cast<const uint8_t*>(found);
    return status;
}

void unpin_piece(Driver&, uint8_t* piece) { (void)GPU(HostUnregister)(piece); }

// ---- Work

bool can_copy(const Driver&, const uint8_t*) { return true; }

Status start_copy(Driver& driver, Lane lane, uint8_t* to, const uint8_t* from, int64_t bytes) {
    return checked(GPU(MemcpyAsync)(to, from, size_t(bytes), GPU(MemcpyDefault), stream_of(driver, lane)),
                   "copying");
}

Status start_clear(Driver& driver, uint8_t* to, uint8_t byte, int64_t bytes) {
    return checked(GPU(MemsetAsync)(to, byte, size_t(bytes), stream_of(driver, Lane::kernels)),
                   "filling memory");
}

// Sets the kernel's attributes, and returns the most threads that its block may have. Errors are ignored
// here, since the launch then fails too.
static int prepare_kernel(const KernelHandle& kernel, [[maybe_unused]] const Grid& grid) {
    GPU(FuncAttributes) attributes = {};
    (void)GPU(FuncGetAttributes)(&attributes, kernel.function);
#ifdef SPILLWAY_HIP
    return attributes.maxThreadsPerBlock;  // the size of a wave differs between the cards of one build
#else
    (void)cudaFuncSetAttribute(
        kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
        std::max(grid.shared_bytes, kMostSharedBytes - int(attributes.sharedSizeBytes)));
    if (grid.leaves_room && kHasNvidiaKernels)
        (void)cudaFuncSetAttribute(kernel.function, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    return kernel.most_threads;
#endif
}

Status start_kernel(Driver& driver, const KernelHandle& kernel, const Grid& grid, const void* arguments) {
    int threads = grid.threads;
    if (grid.shared_bytes > 0 || grid.leaves_room || threads == kEightWaves) {
        const auto [known, is_new] = driver.prepared.try_emplace(kernel.function);
        if (is_new) known->second = prepare_kernel(kernel, grid);
        if (threads == kEightWaves) threads = known->second;
    }
    const KernelShape shape = {
        dim3(unsigned(grid.blocks.x), unsigned(grid.blocks.y), unsigned(grid.blocks.z)), threads,
        grid.shared_bytes, stream_of(driver, Lane::kernels), driver.overlaps};
    return checked(kernel.start(kernel.function, shape, arguments), "launching a kernel");
}

void expect_launch(Driver&, const Launch&) {}

Status start_launch(Driver& driver, const Launch& launch, LaunchOrder order) {
    alignas(8) uint8_t arguments[Launch::kMaxArgumentBytes];
    memcpy(arguments, launch.arguments, launch.argument_bytes);
    memcpy(arguments, &order, sizeof order);
    return start_kernel(driver, launch.kernel, launch.grid, arguments);
}

// The runtime starts all work at once, and kernels see the host's flags and write its signals.
Status flush(Driver&) { return {}; }
void take_answers(Driver&) {}
void deliver_signals(Driver&) {}

Status begin_graph(Driver& driver) {
    return checked(
        GPU(StreamBeginCapture)(stream_of(driver, Lane::kernels), GPU(StreamCaptureModeThreadLocal)),
        "recording a graph");
}

Status end_graph(Driver& driver, Launches* graph) {
    GPU(Graph_t) recorded;
    TRY(checked(GPU(StreamEndCapture)(stream_of(driver, Lane::kernels), &recorded), "recording a graph"));
    GPU(GraphExec_t) executable = nullptr;
    Status status = checked(gpu_instantiate(&executable, recorded), "recording a graph");
    (void)GPU(GraphDestroy)(recorded);
    *graph = {executable, {[](void* own) { (void)GPU(GraphExecDestroy)(GPU(GraphExec_t)(own)); }}};
    return status;
}

Status start_graph(Driver& driver, const Launches& graph) {
    return checked(GPU(GraphLaunch)(GPU(GraphExec_t)(graph.get()), stream_of(driver, Lane::kernels)),
                   "replaying a graph");
}

// ---- Waiting

static GPU(Event_t) own(Event* event) { return reinterpret_cast<GPU(Event_t)>(event); }

void DestroyEvent::operator()(Event* event) const { (void)GPU(EventDestroy)(own(event)); }

Status create_event(Driver&, OwnedEvent* event) {
    GPU(Event_t) created;
    TRY(checked(GPU(EventCreateWithFlags)(&created, GPU(EventDisableTiming)), "creating an event"));
    event->reset(reinterpret_cast<Event*>(created));
    return {};
}

Status mark(Driver& driver, Lane lane, Event* event) {
    return checked(GPU(EventRecord)(own(event), stream_of(driver, lane)), "marking an event");
}

Status follow(Driver& driver, Lane lane, Event* event) {
    return checked(GPU(StreamWaitEvent)(stream_of(driver, lane), own(event), 0), "waiting for an event");
}

static Status has_ended(GPU(Error_t) state, bool* ended) {
    *ended = state == GPU(Success);
    if (state != GPU(ErrorNotReady)) return checked(state, "running kernels");
    (void)GPU(GetLastError)();
    return {};
}

Status poll(Driver&, Event* event, bool* has_happened) {
    return has_ended(GPU(EventQuery)(own(event)), has_happened);
}
Status poll(Driver& driver, Lane lane, bool* is_idle) {
    return has_ended(GPU(StreamQuery)(stream_of(driver, lane)), is_idle);
}

}  // namespace spillway
