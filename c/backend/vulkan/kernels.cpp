#include "backend/vulkan/kernels.h"

namespace spillway {

#include "shaders.inc"  // the SPIR-V of shaders/NAME.comp as spirv_NAME

static_assert(int(Format::q4) == 6 && kFormats == 7, "multiply.glsl must know every format");

static std::span<const uint32_t> spirv_of(Variant v) {
    using Code = std::span<const uint32_t>;
    switch (v.kernel) {
        case Kernel::one:
        case Kernel::few: return v.integers ? Code(spirv_multiply_few_integers) : spirv_multiply_few;
        case Kernel::many: return v.integers ? Code(spirv_multiply_many_integers) : spirv_multiply_many;
        case Kernel::prepare: return spirv_prepare;
        case Kernel::sum: return spirv_sum;
        case Kernel::copy: return spirv_copy;
        case Kernel::read: return spirv_read;
    }
    return {};
}

Status kernels_open(const Context& context, Kernels* kernels) {
    kernels->context = &context;
    const VkPushConstantRange arguments = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 128};
    const VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                             .pushConstantRangeCount = 1,
                                             .pPushConstantRanges = &arguments};
    return create(context, vkCreatePipelineLayout, info, "compiling a shader", &kernels->layout);
}

uint input_form(const Context& context, const Weight& w, bool exact) {
    if (exact || !context.has_integer_dot || !has_groups(w.format)) return kAsFloats;
    return w.format == Format::mxfp4 ? kAsSplitBytes : kAsBytes;
}

Variant matmul_variant(const Context& context, Kernel kernel, const Weight& w, std::span<const Tile> tiles,
                       bool exact) {
    const bool integers = input_form(context, w, exact) != kAsFloats;
    const int64_t unit_bytes = std::max<int64_t>(16, code_bytes(w.format, integers ? kGroupCols : 8));
    if (code_bytes(w.format, w.cols) % unit_bytes != 0) return {kernel, w.format, integers, kLoadBytes};
    const bool aligned = std::ranges::all_of(tiles, [](const Tile& tile) { return tile.codes % 16 == 0; });
    return {kernel, w.format, integers, aligned ? kLoadVectors : kLoadWords};
}

static Status compile(const Kernels& kernels, Variant v, Owned<VkPipeline, vkDestroyPipeline>* pipeline) {
    const std::span<const uint32_t> spirv = spirv_of(v);
    const VkShaderModuleCreateInfo code = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                           spirv.size_bytes(), spirv.data()};
    Owned<VkShaderModule, vkDestroyShaderModule> shader;
    TRY(create(*kernels.context, vkCreateShaderModule, code, "compiling a shader", &shader));

    const uint32_t values[] = {uint32_t(v.format), v.load, v.kernel == Kernel::one ? 1 : kFewTokens};
    const VkSpecializationMapEntry entries[] = {{0, 0, 4}, {1, 4, 4}, {2, 8, 4}};
    const VkSpecializationInfo constants = {3, entries, sizeof values, values};
    const VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, nullptr, 0,
                  VK_SHADER_STAGE_COMPUTE_BIT, shader.get(), "main", &constants},
        .layout = kernels.layout.get()};
    const auto create_one = [](VkDevice device, auto* one, auto allocator, VkPipeline* handle) {
        return vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, one, allocator, handle);
    };
    return create(*kernels.context, create_one, info, "compiling a shader", pipeline);
}

Status dispatch(Kernels& kernels, VkCommandBuffer commands, Variant v, Bytes arguments, int64_t groups_x,
                int64_t groups_y) {
    assert(groups_x <= kMaxGroups && groups_y <= kMaxGroups);
    auto& pipeline = kernels.pipelines[int(v.kernel)][int(v.format)][v.integers][v.load];
    if (!pipeline) TRY(compile(kernels, v, &pipeline));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.get());
    vkCmdPushConstants(commands, kernels.layout.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                       uint32_t(arguments.size()), arguments.data());
    vkCmdDispatch(commands, uint32_t(groups_x), uint32_t(groups_y), 1);
    return {};
}

static void barrier_before(VkCommandBuffer commands, VkPipelineStageFlags stage, VkAccessFlags access) {
    const VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_SHADER_WRITE_BIT,
                                    access};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, stage, 0, 1, &memory, 0, nullptr, 0,
                         nullptr);
}

void barrier(VkCommandBuffer commands) {
    barrier_before(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                   VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
}

void barrier_for_host(VkCommandBuffer commands) {
    barrier_before(commands, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
}

}  // namespace spillway
