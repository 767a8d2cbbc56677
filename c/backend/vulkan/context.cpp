#include "backend/vulkan/context.h"

#include <cstring>

namespace spillway {

constexpr uint32_t kAmdVendor = 0x1002;

Status checked(VkResult result, const char* doing) {
    switch (result) {
        case VK_SUCCESS: return {};
        case VK_TIMEOUT: return fail("%s: the GPU did not finish in time", doing);
        case VK_ERROR_OUT_OF_HOST_MEMORY: return fail("%s: out of RAM", doing);
        case VK_ERROR_OUT_OF_DEVICE_MEMORY: return fail("%s: out of VRAM", doing);
        case VK_ERROR_DEVICE_LOST: return fail("%s: the GPU was lost", doing);
        case VK_ERROR_INCOMPATIBLE_DRIVER: return fail("%s: no Vulkan driver is installed", doing);
        case VK_ERROR_INITIALIZATION_FAILED: return fail("%s: no driver could be started", doing);
        default: return fail("%s: Vulkan error %d", doing, result);
    }
}

// Vulkan's lists are asked for twice: for the count, then for the items.
template <class Item>
static std::vector<Item> list_of(const auto& ask) {
    uint32_t count = 0;
    ask(&count, nullptr);
    std::vector<Item> items(count);
    ask(&count, items.data());
    items.resize(count);
    return items;
}

static VkPhysicalDeviceProperties properties_of(VkPhysicalDevice physical) {
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(physical, &properties);
    return properties;
}

static bool has_extension(VkPhysicalDevice physical, const char* name) {
    const auto extensions =
        list_of<VkExtensionProperties>([&](uint32_t* count, VkExtensionProperties* items) {
            vkEnumerateDeviceExtensionProperties(physical, nullptr, count, items);
        });
    return std::ranges::any_of(extensions, [&](const auto& e) { return strcmp(e.extensionName, name) == 0; });
}

struct Features {  // a chain that points into itself
    VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR};
    VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
    VkPhysicalDeviceFeatures2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

static std::array<std::pair<const char*, VkBool32*>, 7> needed_of(Features& f) {
    return {{{"shaderInt64", &f.all.features.shaderInt64},
             {"storageBuffer16BitAccess", &f.v11.storageBuffer16BitAccess},
             {"storageBuffer8BitAccess", &f.v12.storageBuffer8BitAccess},
             {"scalarBlockLayout", &f.v12.scalarBlockLayout},
             {"bufferDeviceAddress", &f.v12.bufferDeviceAddress},
             {"timelineSemaphore", &f.v12.timelineSemaphore},
             {"hostQueryReset", &f.v12.hostQueryReset}}};
}

static Status check_usable(VkPhysicalDevice physical, bool named) {
    const VkPhysicalDeviceProperties p = properties_of(physical);
    if (p.apiVersion < VK_API_VERSION_1_2) return fail("the driver of %s lacks Vulkan 1.2", p.deviceName);
    Features features;
    vkGetPhysicalDeviceFeatures2(physical, &features.all);
    for (const auto& [name, present] : needed_of(features))
        if (!*present) return fail("%s lacks %s", p.deviceName, name);
    if (p.limits.maxComputeSharedMemorySize < 32 << 10 || p.limits.maxComputeWorkGroupInvocations < 256)
        return fail("%s lacks workgroups of 256 threads with 32 KB of shared memory", p.deviceName);
    if (named || p.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return {};
    return fail("%s is %s, which is used only when named", p.deviceName,
                p.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? "a software device" : "not a discrete GPU");
}

static Status choose_physical(const DeviceSettings& settings, Context& c) {
    auto all = list_of<VkPhysicalDevice>([&](uint32_t* count, VkPhysicalDevice* items) {
        if (vkEnumeratePhysicalDevices(c.instance.get(), count, items) < 0) *count = 0;
    });
    std::ranges::stable_sort(all, {}, [](VkPhysicalDevice physical) {
        const VkPhysicalDeviceType type = properties_of(physical).deviceType;
        return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0 : type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
    });
    if (all.empty()) return fail("no Vulkan driver has found a GPU");
    if (settings.gpu_index >= std::ssize(all))
        return fail("there is no GPU %d; Vulkan has %zu, numbered from 0", settings.gpu_index, all.size());
    c.cards = int(all.size());
    c.physical = all[settings.gpu_index];
    c.properties = properties_of(c.physical);
    vkGetPhysicalDeviceMemoryProperties(c.physical, &c.memory);
    return check_usable(c.physical, settings.named);
}

// A family without graphics does not hold up the desktop, and one without compute is a copy engine.
static Status choose_families(Context& c) {
    const auto families =
        list_of<VkQueueFamilyProperties>([&](uint32_t* count, VkQueueFamilyProperties* items) {
            vkGetPhysicalDeviceQueueFamilyProperties(c.physical, count, items);
        });
    const auto find = [&](VkQueueFlags with, VkQueueFlags without, uint32_t otherwise) {
        for (uint32_t i = 0; i < families.size(); i++)
            if ((families[i].queueFlags & (with | without)) == with) return i;
        return otherwise;
    };
    const uint32_t compute =
        find(VK_QUEUE_COMPUTE_BIT, VK_QUEUE_GRAPHICS_BIT, find(VK_QUEUE_COMPUTE_BIT, 0, UINT32_MAX));
    if (compute == UINT32_MAX) return fail("%s has no compute queue", c.properties.deviceName);
    c.families[0] = compute;
    c.families[1] = find(VK_QUEUE_TRANSFER_BIT, VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT, compute);
    c.has_timestamps = families[compute].timestampValidBits > 0;
    return {};
}

static Status create_device(Context& c) {
    std::vector<const char*> extensions;
    const auto want = [&](const char* name) {
        return has_extension(c.physical, name) && extensions.emplace_back(name);
    };
    c.has_budget = want(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    // AMD's kernel driver walks every imported page at each submission, which costs far more than a copy.
    c.can_import = c.properties.vendorID != kAmdVendor && want(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
    c.has_integer_dot = want(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);

    Features features;
    for (const auto& [name, wanted] : needed_of(features)) *wanted = VK_TRUE;
    features.dot.shaderIntegerDotProduct = VK_TRUE;  // which the extension guarantees
    if (c.has_integer_dot) features.v12.pNext = &features.dot;

    const float priority = 1;
    VkDeviceQueueCreateInfo queues[2];
    for (int i = 0; i < 2; i++)
        queues[i] = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, c.families[i], 1, &priority};
    const VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     .pNext = &features.all,
                                     .queueCreateInfoCount = c.families[0] == c.families[1] ? 1U : 2U,
                                     .pQueueCreateInfos = queues,
                                     .enabledExtensionCount = uint32_t(extensions.size()),
                                     .ppEnabledExtensionNames = extensions.data()};
    TRY(checked(vkCreateDevice(c.physical, &info, nullptr, &c.device), c.properties.deviceName));
    c.owner.reset(c.device);
    return {};
}

Status context_open(const DeviceSettings& settings, Context* context) {
    const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .pApplicationName = "spillway",
                                           .apiVersion = VK_API_VERSION_1_2};
    const VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                       .pApplicationInfo = &application};
    VkInstance instance = nullptr;
    TRY(checked(vkCreateInstance(&info, nullptr, &instance), "starting Vulkan"));
    context->instance.reset(instance);
    context->timeout_seconds = settings.timeout_seconds;
    TRY(choose_physical(settings, *context));
    TRY(choose_families(*context));
    return create_device(*context);
}

Status lane_open(const Context& context, uint32_t family, Lane* lane) {
    lane->context = &context;
    vkGetDeviceQueue(context.device, family, 0, &lane->queue);
    const VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                            VK_SEMAPHORE_TYPE_TIMELINE, 0};
    const VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
    TRY(create(context, vkCreateSemaphore, semaphore, "opening a queue", &lane->timeline));
    const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
                                          VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, family};
    TRY(create(context, vkCreateCommandPool, pool, "opening a queue", &lane->pool));
    const VkCommandBufferAllocateInfo ring = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                              lane->pool.get(), VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                              Lane::kDepth};
    return checked(vkAllocateCommandBuffers(context.device, &ring, lane->ring), "opening a queue");
}

Status lane_begin(Lane& lane, VkCommandBuffer* commands) {
    if (lane.submitted >= Lane::kDepth) TRY(lane_wait(lane, lane.submitted + 1 - Lane::kDepth));
    *commands = lane.ring[lane.submitted % Lane::kDepth];
    TRY(checked(vkResetCommandBuffer(*commands, 0), "recording"));  // a failed job may have left it open
    const VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
                                           VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    return checked(vkBeginCommandBuffer(*commands, &info), "recording");
}

Status lane_submit(Lane& lane, const Lane& other, uint64_t awaited) {
    VkCommandBuffer commands = lane.ring[lane.submitted % Lane::kDepth];
    TRY(checked(vkEndCommandBuffer(commands), "recording"));
    const uint64_t number = lane.submitted + 1;
    const VkTimelineSemaphoreSubmitInfo values = {
        VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, 1, &awaited, 1, &number};
    VkSemaphore before = other.timeline.get(), after = lane.timeline.get();
    const VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    const VkSubmitInfo info = {
        VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, 1, &before, &stages, 1, &commands, 1, &after};
    TRY(checked(vkQueueSubmit(lane.queue, 1, &info, VK_NULL_HANDLE), "submitting"));
    lane.submitted = number;
    return {};
}

// Waking from a driver's sleep takes about as long as a token's job, so a short wait is polled.
Status lane_wait(const Lane& lane, uint64_t submission) {
    const Context& c = *lane.context;
    VkSemaphore timeline = lane.timeline.get();
    const auto is_over = [&] {
        uint64_t finished = 0;
        return vkGetSemaphoreCounterValue(c.device, timeline, &finished) != VK_SUCCESS ||
               finished >= submission;
    };
    spin_until(is_over, std::min(1e-3, c.timeout_seconds));
    const VkSemaphoreWaitInfo info = {
        VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &submission};
    return checked(vkWaitSemaphores(c.device, &info, uint64_t(c.timeout_seconds * 1e9)), "waiting for a job");
}

}  // namespace spillway
