// The chosen GPU and its queues; Vulkan's errors as Status, and its objects with owners.
#pragma once

#include <vulkan/vulkan.h>

#include <memory>

#include "device/device.h"

namespace spillway {

Status checked(VkResult result, const char* doing);

template <auto destroy>
struct DestroyChild {
    VkDevice device;
    void operator()(auto* handle) const { destroy(device, handle, nullptr); }
};

template <auto destroy>
struct DestroyParent {
    void operator()(auto* handle) const { destroy(handle, nullptr); }
};

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyChild<destroy>>;

struct Context {
    std::unique_ptr<VkInstance_T, DestroyParent<vkDestroyInstance>> instance;
    VkPhysicalDevice physical;
    int cards;  // that there were to choose from
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    bool has_integer_dot, has_budget, has_timestamps, can_import;
    uint32_t families[2];  // for compute and for uploads; they may be the same
    std::unique_ptr<VkDevice_T, DestroyParent<vkDestroyDevice>> owner;
    VkDevice device;
    double timeout_seconds;
};

// Cards come first, then GPUs that share the RAM, then software. Only a card is taken without being named.
Status context_open(const DeviceSettings& settings, Context* context);

// Calls one of the vkCreate functions.
template <class Object, auto destroy>
Status create(const Context& context, auto function, const auto& info, const char* doing,
              std::unique_ptr<Object, DestroyChild<destroy>>* object) {
    Object* handle = nullptr;
    TRY(checked(function(context.device, &info, nullptr, &handle), doing));
    *object = {handle, {context.device}};
    return {};
}

// A queue, and a ring of command buffers for it. Submissions are numbered from 1, and `timeline` holds the
// number of the last one that has finished.
struct Lane {
    static constexpr int kDepth = 4;

    const Context* context;
    VkQueue queue;
    Owned<VkSemaphore, vkDestroySemaphore> timeline;
    Owned<VkCommandPool, vkDestroyCommandPool> pool;
    VkCommandBuffer ring[kDepth];
    uint64_t submitted = 0;
};

Status lane_open(const Context& context, uint32_t family, Lane* lane);

// Starts recording the next submission, once the one that last had its place in the ring has finished.
Status lane_begin(Lane& lane, VkCommandBuffer* commands);

// What was recorded runs when submission `awaited` of the other lane has finished.
Status lane_submit(Lane& lane, const Lane& other, uint64_t awaited);

Status lane_wait(const Lane& lane, uint64_t submission);

}  // namespace spillway
