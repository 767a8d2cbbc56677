// The chosen GPU and what it can do; Vulkan's errors as Status, and its objects with owners.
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

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyChild<destroy>>;

struct Context {
    VkInstance instance;
    VkPhysicalDevice physical;
    int cards;  // how many GPUs Vulkan has
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    int64_t piece_bytes;  // of the largest buffer
    uint32_t subgroup_size;
    bool sets_subgroup_size;
    bool rounds_f16, keeps_infinities;  // if a shader asks for it
    bool has_integer_dot, has_matrices, has_budget, can_import;
    uint32_t families[2];  // for each Lane; they may be the same
    VkDevice device;
};

// Discrete GPUs are numbered first, then integrated ones, then software devices. Unless the user named
// Vulkan, a device that is unlikely to help is refused.
Status choose_gpu(const DeviceSettings& settings, Context* context);
// The device is never destroyed.
Status create_device(Context& context);

// Calls one of the vkCreate functions.
template <class Object, auto destroy>
Status create(const Context& context, auto function, const auto& info, const char* doing,
              std::unique_ptr<Object, DestroyChild<destroy>>* object) {
    Object* handle = nullptr;
    TRY(checked(function(context.device, &info, nullptr, &handle), doing));
    *object = {handle, {context.device}};
    return {};
}

}  // namespace spillway
