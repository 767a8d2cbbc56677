#include "backend/gpu/vulkan/pipelines.h"

namespace spillway {

Status pipelines_open(const Context& context, Pipelines* pipelines) {
    const VkPushConstantRange dispatch = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Dispatch)};
    const VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                             .pushConstantRangeCount = 1,
                                             .pPushConstantRanges = &dispatch};
    return create(context, vkCreatePipelineLayout, info, "compiling a shader", &pipelines->layout);
}

// ---- A kernel's arithmetic must be as it is written, or its bits would differ from one set of constants to
// the next. GLSL can ask for that only variable by variable, so it is added to the SPIR-V, whose numbers
// these are.

constexpr uint32_t kOpExtInst = 12, kOpEntryPoint = 15, kOpExecutionMode = 16, kOpCapability = 17,
                   kOpDecorate = 71;
constexpr uint32_t kOpFAdd = 129, kOpFSub = 131, kOpFMul = 133, kOpVectorTimesScalar = 142, kGlslFma = 50;
constexpr uint32_t kNoContraction = 42, kHeaderWords = 5;

struct FloatControl {
    uint32_t capability, mode, bits;
};

constexpr FloatControl kKeepInfinities = {4466, 4461, 32}, kRoundF16ToNearest = {4467, 4462, 16};

static std::vector<uint32_t> with_strict_floats(std::span<const uint32_t> code,
                                                std::span<const FloatControl> controls) {
    std::vector<uint32_t> capabilities, modes, decorations;
    size_t modes_at = 0, decorations_at = 0;
    for (size_t at = kHeaderWords; at < code.size(); at += code[at] >> 16) {
        const uint32_t op = code[at] & 0xffff;
        if (op == kOpEntryPoint) {
            modes_at = at + (code[at] >> 16);
            for (const FloatControl& control : controls) {
                capabilities.insert(capabilities.end(), {2 << 16 | kOpCapability, control.capability});
                modes.insert(modes.end(),
                             {4 << 16 | kOpExecutionMode, code[at + 2], control.mode, control.bits});
            }
        }
        if (op == kOpDecorate && decorations_at == 0) decorations_at = at;
        if (op == kOpFAdd || op == kOpFSub || op == kOpFMul || op == kOpVectorTimesScalar ||
            (op == kOpExtInst && code[at + 4] == kGlslFma))
            decorations.insert(decorations.end(), {3 << 16 | kOpDecorate, code[at + 2], kNoContraction});
    }
    std::vector<uint32_t> strict(code.begin(), code.end());
    strict.insert(strict.begin() + int64_t(decorations_at), decorations.begin(), decorations.end());
    strict.insert(strict.begin() + int64_t(modes_at), modes.begin(), modes.end());
    strict.insert(strict.begin() + kHeaderWords, capabilities.begin(), capabilities.end());
    return strict;
}

// ---- Pipelines

static bool has_feature(const Context& c, ShaderFeature feature) {
    return feature == ShaderFeature::integer_dot
               ? c.has_integer_dot
               : feature == ShaderFeature::cooperative_matrix && c.has_matrices;
}

static Status create_module(const Context& c, const Shader& shader,
                            Owned<VkShaderModule, vkDestroyShaderModule>* module) {
    std::vector<FloatControl> controls;
    if (c.keeps_infinities) controls.push_back(kKeepInfinities);
    if (c.rounds_f16) controls.push_back(kRoundF16ToNearest);
    const std::vector<uint32_t> code =
        with_strict_floats(has_feature(c, shader.feature) ? shader.fast : shader.plain, controls);
    const VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                           code.size() * sizeof(uint32_t), code.data()};
    return create(c, vkCreateShaderModule, info, "compiling a shader", module);
}

static Status compile(const Context& c, VkPipelineLayout layout, const KernelHandle& kernel, int threads,
                      Owned<VkPipeline, vkDestroyPipeline>* pipeline) {
    constexpr uint32_t kFirstOfDevice = 100, kPlainWaveThreads = 64;
    Owned<VkShaderModule, vkDestroyShaderModule> module;
    TRY(create_module(c, *kernel.shader, &module));
    const uint32_t wave_threads =
        has_feature(c, kernel.shader->feature) ? c.subgroup_size : kPlainWaveThreads;
    const bool fuses_fma = c.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;

    std::vector<uint32_t> values(kernel.constants.begin(), kernel.constants.end());
    values.insert(values.end(), {threads == kEightWaves ? 8 * wave_threads : uint32_t(threads),
                                 c.subgroup_size, fuses_fma});
    std::vector<VkSpecializationMapEntry> entries;
    for (uint32_t i = 0, own = uint32_t(kernel.constants.size()); i < values.size(); i++)
        entries.push_back({i < own ? i : kFirstOfDevice + i - own, 4 * i, 4});
    const VkSpecializationInfo constants = {uint32_t(entries.size()), entries.data(), 4 * values.size(),
                                            values.data()};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT size = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT, nullptr,
        c.subgroup_size};
    const VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, c.sets_subgroup_size ? &size : nullptr,
                  c.sets_subgroup_size
                      ? VkFlags(VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT)
                      : 0,
                  VK_SHADER_STAGE_COMPUTE_BIT, module.get(), "main", &constants},
        .layout = layout};
    const auto create_one = [](VkDevice device, auto* one, auto allocator, VkPipeline* handle) {
        return vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, one, allocator, handle);
    };
    return create(c, create_one, info, strf("compiling the shader %s", kernel.shader->name).c_str(),
                  pipeline);
}

Pipeline& start_compiling(const Context& context, Pipelines& pipelines, const Launch& launch) {
    const auto [entry, is_new] = pipelines.all.try_emplace({launch.kernel, launch.grid.threads});
    Pipeline& p = entry->second;
    if (is_new)
        p.compiling = std::async(std::launch::async | std::launch::deferred, compile, std::cref(context),
                                 pipelines.layout.get(), launch.kernel, launch.grid.threads, &p.handle);
    return p;
}

Status find_pipeline(const Context& context, Pipelines& pipelines, const Launch& launch,
                     VkPipeline* pipeline) {
    Pipeline& p = start_compiling(context, pipelines, launch);
    if (p.compiling.valid()) p.status = p.compiling.get();
    *pipeline = p.handle.get();
    return p.status;
}

}  // namespace spillway
