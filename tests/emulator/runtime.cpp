// A block's threads are fibers. One warp runs, lane after lane, until all of it waits for the block, so a
// missing barrier usually shows as a wrong result. Memory starts out as NaN, and ends at a guard page.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cassert>
#include <map>
#include <span>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kMaxThreads = 1024, kWarpSize = 32;
constexpr size_t kStackBytes = 64 << 10, kPageBytes = 4096;
constexpr size_t kMaxSharedBytes = 99 << 10;  // a GeForce card's
constexpr size_t kMemoryBytes = size_t(4) << 30;

enum class Wait { none, warp, wave, block, finished };

struct Copy {
    uint8_t* to;
    const uint8_t* from;
    size_t bytes;
    int group;
};

struct Thread {
    jmp_buf place;
    bool is_started;
    Wait wait;
    int meetings, wave_meetings, groups;
    std::vector<Copy> copies;
};

struct Machine {
    Thread threads[kMaxThreads];
    alignas(16) uint8_t stacks[kMaxThreads][kStackBytes + 64];  // staggered, for the cache
    alignas(1024) uint8_t shared[kMaxSharedBytes];
    jmp_buf scheduler;
    const std::function<void()>* kernel;
    Lane lanes[2][kWarpSize];  // for even and odd meetings
    Lane wave_lanes[2][2 * kWarpSize];
    bool votes, outcome;
    jmp_buf launch;
    std::map<void*, size_t> allocations;
    size_t used_bytes;
};

static Machine machine;

static Thread& current() { return machine.threads[threadIdx.x]; }

static void wait_for(Wait wait) {
    current().wait = wait;
    if (!_setjmp(current().place)) _longjmp(machine.scheduler, 1);
}

static void thread_main() {
    while (true) {
        (*machine.kernel)();
        wait_for(Wait::finished);
    }
}

static void resume(int index) {
    threadIdx.x = unsigned(index);
    if (_setjmp(machine.scheduler)) return;
    if (current().is_started) _longjmp(current().place, 1);
    current().is_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {machine.stacks[threadIdx.x], 0, kStackBytes};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

// Until no lane waits for the others. Returns whether any waits for the block.
static bool run_warp(int first) {
    for (bool meets = true; meets;) {
        meets = false;
        int waiting_for_block = 0;
        for (int i = first; i < first + kWarpSize; i++) {
            Thread& thread = machine.threads[i];
            if (thread.wait == Wait::none || thread.wait == Wait::warp) resume(i);
            meets |= thread.wait == Wait::warp;
            waiting_for_block += thread.wait == Wait::block;
        }
        assert(!(meets && waiting_for_block > 0));
        if (waiting_for_block > 0) return true;
    }
    return false;
}

// Two neighbouring warps, until neither waits for the other.
static bool run_wave(int first) {
    const std::span threads = std::span(machine.threads, blockDim.x)
                                  .subspan(first, std::min<int>(2 * kWarpSize, blockDim.x - first));
    while (true) {
        bool waits = run_warp(first);
        if (threads.size() > kWarpSize) waits |= run_warp(first + kWarpSize);
        if (threads[0].wait != Wait::wave) return waits;
        for (Thread& thread : threads) {
            assert(thread.wait == Wait::wave);
            thread.wait = Wait::none;
        }
    }
}

static void run_block(size_t shared_bytes) {
    memset(machine.shared, 0xff, shared_bytes);
    const std::span threads(machine.threads, blockDim.x);
    for (Thread& thread : threads) {
        thread.wait = Wait::none;
        thread.meetings = thread.wave_meetings = 0;
        thread.copies.clear();
    }
    for (bool waits = true; waits;) {
        waits = false;
        for (int first = 0; first < int(blockDim.x); first += 2 * kWarpSize) waits |= run_wave(first);
        machine.outcome = std::exchange(machine.votes, false);
        for (Thread& thread : threads)
            if (thread.wait == Wait::block) thread.wait = Wait::none;
    }
}

// Its threads begin anew in the next launch.
void stall() {
    for (Thread& thread : machine.threads) thread.is_started = false;
    _longjmp(machine.launch, 1);
}

Work launch(dim3 blocks, int threads, size_t shared_bytes, std::function<void()> kernel) {
    if (blocks.x == 0 || blocks.y - 1 >= 65535 || blocks.z - 1 >= 65535 || threads > kMaxThreads ||
        threads % kWarpSize != 0 || shared_bytes > kMaxSharedBytes)
        return {};
    return [=, body = std::move(kernel)] {
        if (_setjmp(machine.launch)) return false;
        machine.kernel = &body;
        gridDim = blocks;
        blockDim = unsigned(threads);
        for (uint64_t i = uint64_t(blocks.x) * blocks.y * blocks.z;
             i-- > 0;) {  // backwards: nothing may count on an order
            blockIdx = {unsigned(i % blocks.x), unsigned(i / blocks.x % blocks.y),
                        unsigned(i / blocks.x / blocks.y)};
            run_block(shared_bytes);
        }
        return true;
    };
}

const Lane* meet_warp(const void* mine, size_t bytes) {
    Lane* lanes = machine.lanes[current().meetings++ % 2];
    memcpy(lanes[threadIdx.x % kWarpSize], mine, bytes);
    wait_for(Wait::warp);
    return lanes;
}

const Lane* meet_wave(const void* mine, size_t bytes) {
    Lane* lanes = machine.wave_lanes[current().wave_meetings++ % 2];
    memcpy(lanes[threadIdx.x % (2 * kWarpSize)], mine, bytes);
    wait_for(Wait::wave);
    return lanes;
}

bool meet_block(bool vote) {
    machine.votes |= vote;
    wait_for(Wait::block);
    return machine.outcome;
}

uint8_t* shared_memory() { return machine.shared; }

void start_copy(uint8_t* to, const uint8_t* from, size_t bytes) {
    assert((uintptr_t(to) | uintptr_t(from)) % bytes == 0);
    memset(to, 0xff, bytes);
    current().copies.push_back({to, from, bytes, current().groups});
}

void commit_copies() { current().groups++; }

void await_copies(int groups_left) {
    std::erase_if(current().copies, [&](const Copy& copy) {
        return copy.group < current().groups - groups_left && memcpy(copy.to, copy.from, copy.bytes);
    });
}

static size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

}  // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void** p, size_t bytes) {
    constexpr size_t kPoisonedBytes = 4 << 20;  // touching more would take too long
    bytes = (bytes + 255) / 256 * 256;
    if (machine.used_bytes + bytes > kMemoryBytes) return cudaErrorMemoryAllocation;
    auto* pages = static_cast<uint8_t*>(mmap(nullptr, whole_pages(bytes) + kPageBytes, PROT_NONE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (pages == MAP_FAILED || mprotect(pages, whole_pages(bytes), PROT_READ | PROT_WRITE) != 0)
        return cudaErrorMemoryAllocation;
    *p = memset(pages + whole_pages(bytes) - bytes, 0xff, std::min(bytes, kPoisonedBytes));
    machine.used_bytes += machine.allocations[*p] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void* p) {
    const size_t bytes = machine.allocations.extract(p).mapped();
    machine.used_bytes -= bytes;
    munmap(static_cast<uint8_t*>(p) + bytes - whole_pages(bytes), whole_pages(bytes) + kPageBytes);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    *free_bytes = kMemoryBytes - machine.used_bytes;
    *total_bytes = kMemoryBytes;
    return cudaSuccess;
}
