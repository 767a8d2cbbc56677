// Recording commands, and submitting them. A recording is a run of parts, each a command buffer, and is cut
// wherever the host or the other queue must be waited for or told. Parts are numbered from 1 as they are
// submitted, and a queue's timeline semaphore holds the number of the last that has ended.
#pragma once

#include <deque>

#include "backend/gpu/vulkan/memory.h"
#include "backend/gpu/vulkan/pipelines.h"

namespace spillway {

using Semaphore = Owned<VkSemaphore, vkDestroySemaphore>;

struct Part {
    VkCommandBuffer commands;
    uint64_t follows = 0;                        // this part of the other queue
    const volatile uint32_t* awaited = nullptr;  // a mailbox's answer
    Signal signal = {};                          // for when it has ended
};

struct Recording {
    Owned<VkCommandPool, vkDestroyCommandPool> pool;
    std::vector<VkCommandBuffer> buffers;  // of its parts, and then spare ones
    std::vector<Part> parts;
    bool is_open = false;       // its last part takes more commands
    bool ends_in_copy = false;  // so far
    Part next = {};             // what the next part waits for
    VkPipeline bound = nullptr;
    std::vector<Buffer> arguments;  // blocks of its kernels' arguments
    int64_t argument_bytes = 0;     // in the last of them
    uint64_t last_part = 0;         // of its last submission
};

struct Queue {
    const Context* context;
    uint32_t family;
    bool runs_kernels;
    VkQueue handle;
    Semaphore timeline;
    uint64_t submitted = 0;  // parts, with those that are held back
    uint64_t last_ended = UINT64_MAX;
    double stalled_since = 0;
    Status failure;  // of a submission; it sticks
    const Queue* other;
    Recording open;
    std::deque<Recording> running;  // the oldest first
    std::vector<Buffer> spare_blocks;

    // Parts that are not yet submitted, from the first whose mailbox has not been answered. They wait here
    // and not on the GPU for two reasons. Only a new submission is sure to see what the host has written, and
    // a waiting part would block the uploads where both lanes share one queue.
    std::deque<Part> held;
    std::deque<std::pair<uint64_t, Signal>> signals;  // by their parts
};

Status queue_open(const Context& context, uint32_t family, bool runs_kernels, const Queue& other,
                  Queue* queue);

// The command buffer that takes the next command.
Status open_part(Queue& queue, Recording& recording, VkCommandBuffer* commands);
Status close_part(const Queue& queue, Recording& recording);

// Orders a command after those before it.
void barrier(Recording& recording, bool before_copy);

// Copies the arguments to where the kernel finds them.
Status keep_arguments(Queue& queue, Recording& recording, const Launch& launch, const uint8_t** address);

// Submits what is open, and then `graph` if there is one.
Status submit(Queue& queue, Recording* graph = nullptr);

// The number that the last part so far has, or will have.
inline uint64_t last_part(const Queue& queue) { return queue.submitted + queue.open.parts.size(); }

Status count_ended(const Queue& queue, uint64_t* parts);
Status await_part(const Queue& queue, uint64_t part);
// On some drivers, a lost device shows only as a timeline that stops advancing. After such a stall, this
// makes calls that do report the loss.
Status check_for_loss(Queue& queue, uint64_t ended);

// Submits the held parts, up to the first whose mailbox has not been answered.
Status release_parts(Queue& queue);
void deliver_signals(Queue& queue);

// Returns a finished recording's blocks of arguments to the queue, for reuse.
void give_back_blocks(Queue& queue, Recording& recording);

}  // namespace spillway
