#include "backend/gpu/vulkan/queue.h"

#include "base/os.h"

namespace spillway {

constexpr int64_t kBlockBytes = 256 << 10;

Status queue_open(const Context& context, uint32_t family, bool runs_kernels, const Queue& other,
                  Queue* queue) {
    queue->context = &context;
    queue->family = family;
    queue->runs_kernels = runs_kernels;
    queue->other = &other;
    vkGetDeviceQueue(context.device, family, 0, &queue->handle);
    const VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                            VK_SEMAPHORE_TYPE_TIMELINE, 0};
    const VkSemaphoreCreateInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
    return create(context, vkCreateSemaphore, info, "opening a queue", &queue->timeline);
}

// ---- Recording

struct Scope {
    VkPipelineStageFlags stages;
    VkAccessFlags writes, reads;
};

constexpr Scope kKernels = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
                            VK_ACCESS_SHADER_READ_BIT};
constexpr Scope kCopies = {VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_WRITE_BIT,
                           VK_ACCESS_TRANSFER_READ_BIT};
constexpr Scope kHost = {VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};

static Scope operator|(const Scope& a, const Scope& b) {
    return {a.stages | b.stages, a.writes | b.writes, a.reads | b.reads};
}
static Scope all_work(const Queue& queue) { return queue.runs_kernels ? kKernels | kCopies : kCopies; }

static void order(VkCommandBuffer commands, const Scope& before, const Scope& after) {
    const VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, before.writes,
                                    after.reads | after.writes};
    vkCmdPipelineBarrier(commands, before.stages, after.stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void barrier(Recording& r, bool before_copy) {
    if (r.bound || r.ends_in_copy)
        order(r.parts.back().commands, r.ends_in_copy ? kCopies : kKernels, before_copy ? kCopies : kKernels);
    r.ends_in_copy = before_copy;
}

// A part begins by waiting for all before it, and for what the host has written.
Status open_part(Queue& queue, Recording& r, VkCommandBuffer* commands) {
    const Context& c = *queue.context;
    if (!r.is_open) {
        const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr, 0,
                                              queue.family};
        if (!r.pool) TRY(create(c, vkCreateCommandPool, pool, "recording", &r.pool));
        const VkCommandBufferAllocateInfo one = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                                 r.pool.get(), VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
        if (r.buffers.size() == r.parts.size())
            TRY(checked(vkAllocateCommandBuffers(c.device, &one, &r.buffers.emplace_back()), "recording"));
        r.next.commands = r.buffers[r.parts.size()];
        const VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
        TRY(checked(vkBeginCommandBuffer(r.next.commands, &info), "recording"));
        order(r.next.commands, all_work(queue) | kHost, all_work(queue));
        r.parts.push_back(std::exchange(r.next, {}));
        r.is_open = true;
        r.ends_in_copy = false;
        r.bound = nullptr;
    }
    *commands = r.parts.back().commands;
    return {};
}

Status close_part(const Queue& queue, Recording& r) {
    if (!std::exchange(r.is_open, false)) return {};
    if (queue.runs_kernels) order(r.parts.back().commands, all_work(queue), kHost);
    return checked(vkEndCommandBuffer(r.parts.back().commands), "recording");
}

Status keep_arguments(Queue& queue, Recording& r, const Launch& launch, const uint8_t** address) {
    const int64_t bytes = round_up(int64_t(launch.argument_bytes), 128);
    if (r.arguments.empty() || r.argument_bytes + bytes > kBlockBytes) {
        if (queue.spare_blocks.empty()) {
            Buffer block;
            TRY(allocate_buffer(*queue.context, Heap::window, kBlockBytes, &block));
            queue.spare_blocks.push_back(std::move(block));
        }
        r.arguments.push_back(std::move(queue.spare_blocks.back()));
        queue.spare_blocks.pop_back();
        r.argument_bytes = 0;
    }
    memcpy(r.arguments.back().mapped + r.argument_bytes, launch.arguments, launch.argument_bytes);
    *address = r.arguments.back().address + r.argument_bytes;
    r.argument_bytes += bytes;
    return {};
}

void give_back_blocks(Queue& queue, Recording& r) {
    for (Buffer& block : r.arguments) queue.spare_blocks.push_back(std::move(block));
    r.arguments.clear();
}

// ---- Submitting

// The open recording joins those that run, and the oldest of them takes its place if it has ended.
static Status recycle(Queue& queue) {
    constexpr size_t kMostRunning = 64;
    const Part next = std::exchange(queue.open.next, {});
    queue.running.push_back(std::exchange(queue.open, {}));
    if (queue.running.size() > kMostRunning && queue.held.empty())
        TRY(await_part(queue, queue.running.front().last_part));
    uint64_t ended;
    TRY(count_ended(queue, &ended));
    if (queue.running.front().last_part <= ended) {
        queue.open = std::move(queue.running.front());
        queue.running.pop_front();
        queue.open.parts.clear();
        give_back_blocks(queue, queue.open);
        TRY(checked(vkResetCommandPool(queue.context->device, queue.open.pool.get(), 0), "recording"));
    }
    queue.open.next = next;
    return {};
}

Status release_parts(Queue& queue) {
    const VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    VkSemaphore other = queue.other->timeline.get(), own = queue.timeline.get();
    for (; !queue.held.empty() && queue.failure.ok(); queue.held.pop_front()) {
        const Part& part = queue.held.front();
        if (part.awaited && *part.awaited == 0) break;
        const uint64_t number = queue.submitted - queue.held.size() + 1;
        const uint32_t waits = part.follows > 0;
        if (part.signal.word) queue.signals.emplace_back(number, part.signal);
        const VkTimelineSemaphoreSubmitInfo values = {
            VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, waits, &part.follows, 1, &number};
        const VkSubmitInfo info = {
            VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, waits, &other, &stages, 1, &part.commands, 1, &own};
        queue.failure = checked(vkQueueSubmit(queue.handle, 1, &info, VK_NULL_HANDLE), "submitting");
    }
    return queue.failure;
}

Status submit(Queue& queue, Recording* graph) {
    TRY(queue.failure);
    TRY(close_part(queue, queue.open));
    const auto add = [&](Recording& r) {
        queue.held.insert(queue.held.end(), r.parts.begin(), r.parts.end());
        queue.submitted += r.parts.size();
        r.last_part = queue.submitted;
    };
    add(queue.open);
    if (graph && !graph->parts.empty()) {
        add(*graph);
        queue.held[queue.held.size() - graph->parts.size()].follows =
            std::exchange(queue.open.next.follows, 0);
    }
    TRY(release_parts(queue));
    return queue.open.parts.empty() ? Status{} : recycle(queue);
}

// ---- Waiting

Status count_ended(const Queue& queue, uint64_t* parts) {
    TRY(queue.failure);
    TRY(checked(vkGetSemaphoreCounterValue(queue.context->device, queue.timeline.get(), parts),
                "running kernels"));
    // Some drivers release all who wait for a lost device in this way.
    return *parts == UINT64_MAX ? checked(VK_ERROR_DEVICE_LOST, "running kernels") : Status{};
}

static VkResult wait_for(const Queue& queue, uint64_t part, double seconds) {
    VkSemaphore timeline = queue.timeline.get();
    const VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &part};
    return vkWaitSemaphores(queue.context->device, &info, uint64_t(seconds * 1e9));
}

Status await_part(const Queue& queue, uint64_t part) {
    TRY(queue.failure);
    return checked(wait_for(queue, part, 600), "running kernels");
}

Status check_for_loss(Queue& queue, uint64_t ended) {
    constexpr double kStallSeconds = 1;
    const double now = now_seconds();
    if (std::exchange(queue.last_ended, ended) != ended) queue.stalled_since = now;
    if (now < queue.stalled_since + kStallSeconds) return {};
    queue.stalled_since = now;
    VkResult result = wait_for(queue, ended + 1, 1e-3);
    if (result == VK_TIMEOUT) result = vkQueueSubmit(queue.handle, 0, nullptr, VK_NULL_HANDLE);
    return queue.failure = checked(result, "running kernels");
}

void deliver_signals(Queue& queue) {
    uint64_t ended = 0;
    if (queue.signals.empty() || !count_ended(queue, &ended).ok()) return;
    for (; !queue.signals.empty() && queue.signals.front().first <= ended; queue.signals.pop_front())
        *queue.signals.front().second.word = queue.signals.front().second.value;
}

}  // namespace spillway
