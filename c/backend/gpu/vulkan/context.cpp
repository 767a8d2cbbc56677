#include "backend/gpu/vulkan/context.h"

#include <cstring>

#include "backend/gpu/launch/launches.h"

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

// A chain of Vulkan's structs, from its head.
template <class Head, class Item>
static void append(Head& head, Item& item) {
    item.pNext = std::exchange(head.pNext, &item);
}

struct Features {  // a chain that points into itself
    VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
    VkPhysicalDeviceFeatures2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

static std::array<std::pair<const char*, VkBool32*>, 7> needed_of(Features& f) {
    return {{{"shaderInt64", &f.all.features.shaderInt64},
             {"shaderInt16", &f.all.features.shaderInt16},
             {"shaderInt8", &f.v12.shaderInt8},
             {"storageBuffer16BitAccess", &f.v11.storageBuffer16BitAccess},
             {"storageBuffer8BitAccess", &f.v12.storageBuffer8BitAccess},
             {"bufferDeviceAddress", &f.v12.bufferDeviceAddress},
             {"timelineSemaphore", &f.v12.timelineSemaphore}}};
}

static Status check_usable(VkPhysicalDevice physical) {
    const VkPhysicalDeviceProperties p = properties_of(physical);
    if (p.apiVersion < VK_API_VERSION_1_2) return fail("the driver of %s lacks Vulkan 1.2", p.deviceName);
    Features features;
    vkGetPhysicalDeviceFeatures2(physical, &features.all);
    for (const auto& [name, present] : needed_of(features))
        if (!*present) return fail("%s lacks %s", p.deviceName, name);
    if (p.limits.maxComputeSharedMemorySize < kLeastSharedBytes ||
        p.limits.maxComputeWorkGroupInvocations < kRowThreads)
        return fail("%s lacks workgroups of 512 threads with 32 KB of shared memory", p.deviceName);
    return {};
}

// Subgroups of 32 are asked for where the size can be chosen.
static Status read_limits(Context& c) {
    VkPhysicalDeviceVulkan11Properties v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
    VkPhysicalDeviceVulkan12Properties v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, &v11};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v12};
    VkPhysicalDeviceSubgroupSizeControlPropertiesEXT sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES_EXT};
    if (has_extension(c.physical, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) append(all, sizes);
    vkGetPhysicalDeviceProperties2(c.physical, &all);

    // A buffer may be a little smaller than an allocation, but only newer drivers say so.
    constexpr uint64_t kLargestBytes = (uint64_t(1) << 32) - (2 << 20);
    c.piece_bytes = int64_t(std::min<uint64_t>(v11.maxMemoryAllocationSize, kLargestBytes) >> 20 << 20);
    c.sets_subgroup_size = (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
                           sizes.minSubgroupSize < sizes.maxSubgroupSize;
    c.subgroup_size = c.sets_subgroup_size ? std::clamp(32U, sizes.minSubgroupSize, sizes.maxSubgroupSize)
                                           : v11.subgroupSize;
    c.rounds_f16 = v12.shaderRoundingModeRTEFloat16 &&
                   v12.roundingModeIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
    c.keeps_infinities = v12.shaderSignedZeroInfNanPreserveFloat32;
    if (c.subgroup_size < 8 || !(v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT))
        return fail("%s lacks shuffles in subgroups of 8 or more", c.properties.deviceName);
    return {};
}

#ifdef VK_KHR_cooperative_matrix
// Whether it multiplies F16 matrices of 16 by 16 into floats.
static bool has_matrices(const Context& c) {
    if (!has_extension(c.physical, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) return false;
    Features features;
    vkGetPhysicalDeviceFeatures2(c.physical, &features.all);
    if (!features.v12.shaderFloat16 || !features.v12.vulkanMemoryModel) return false;
    const auto ask = reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
        vkGetInstanceProcAddr(c.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    const auto products = list_of<VkCooperativeMatrixPropertiesKHR>(
        [&](uint32_t* count, VkCooperativeMatrixPropertiesKHR* items) {
            for (uint32_t i = 0; items && i < *count; i++)
                items[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
            ask(c.physical, count, items);
        });
    return std::ranges::any_of(products, [](const VkCooperativeMatrixPropertiesKHR& p) {
        return p.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && p.BType == p.AType &&
               p.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && p.ResultType == p.CType && p.MSize == 16 &&
               p.NSize == 16 && p.KSize == 16 && p.scope == VK_SCOPE_SUBGROUP_KHR;
    });
}
#else
static bool has_matrices(const Context&) { return false; }
#endif

// An integrated GPU reads no faster than the CPU can, so it helps only if it has matrix cores.
static Status check_helpful(const Context& c) {
    const VkPhysicalDeviceType type = c.properties.deviceType;
    if (type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return {};
    if (type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU && c.has_matrices) return {};
    return fail(
        "%s is %s, which is used only when named", c.properties.deviceName,
        type == VK_PHYSICAL_DEVICE_TYPE_CPU ? "a software device" : "an integrated GPU without matrix cores");
}

static Status choose_physical(const DeviceSettings& settings, Context& c) {
    auto all = list_of<VkPhysicalDevice>([&](uint32_t* count, VkPhysicalDevice* items) {
        if (vkEnumeratePhysicalDevices(c.instance, count, items) < 0) *count = 0;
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
    TRY(check_usable(c.physical));
    TRY(read_limits(c));
    c.has_matrices = has_matrices(c);
    return settings.named ? Status{} : check_helpful(c);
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
    return {};
}

Status create_device(Context& c) {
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

    // Each extension guarantees the features that are asked for here.
    VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR, nullptr, VK_TRUE};
    if (c.has_integer_dot) append(features.all, dot);
    VkPhysicalDeviceSubgroupSizeControlFeaturesEXT sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES_EXT, nullptr, VK_TRUE, VK_TRUE};
    if (c.sets_subgroup_size && want(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME))
        append(features.all, sizes);
#ifdef VK_KHR_cooperative_matrix
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, nullptr, VK_TRUE};
    if (c.has_matrices && want(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) append(features.all, matrices);
    features.v12.shaderFloat16 = features.v12.vulkanMemoryModel = c.has_matrices;
#endif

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
    return checked(vkCreateDevice(c.physical, &info, nullptr, &c.device), c.properties.deviceName);
}

struct Instance {
    VkInstance handle = nullptr;
    VkResult result;
};

static Instance create_instance() {
    const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .pApplicationName = "spillway",
                                           .apiVersion = VK_API_VERSION_1_2};
    const VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                       .pApplicationInfo = &application};
    Instance instance;
    instance.result = vkCreateInstance(&info, nullptr, &instance.handle);
    return instance;
}

Status choose_gpu(const DeviceSettings& settings, Context* context) {
    // The instance lasts as long as the process, since NVIDIA's driver can be loaded only a few times.
    static const Instance instance = create_instance();
    TRY(checked(instance.result, "starting Vulkan"));
    context->instance = instance.handle;
    TRY(choose_physical(settings, *context));
    return choose_families(*context);
}

}  // namespace spillway
