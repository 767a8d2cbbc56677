// The runtime's memory: taking it, and lending what steps and state are not using to the weights.
#include "runtime/runtime.h"

namespace spillway {

// So that prompts in quick succession do not empty the caches each time.
constexpr int64_t kStepsBeforeLending = 4;

int64_t free_of_state(const Runtime& r, int index) {
    const GpuRuntime& gpu = r.gpus[index];
    return gpu.elastic.bytes - (gpu.state < 0 ? 0 : r.pages->gpus[gpu.state].vram_bytes);
}

static Offsets slot_window(const Runtime& r, int index) {
    return {r.gpus[index].held_bytes, free_of_state(r, index)};
}

static Status move_window(Runtime& r, int gpu) {
    return service_set_window(r.experts, gpu, slot_window(r, gpu));
}

// Steps of similar sizes share one window.
Status hold_workspace(Runtime& r, int index, int64_t bytes) {
    constexpr int64_t kSimilarBytes = 64 << 20;
    GpuRuntime& gpu = r.gpus[index];
    if (r.steps - gpu.last_held_step > kStepsBeforeLending) gpu.held_bytes = bytes;
    gpu.held_bytes = std::max(gpu.held_bytes, bytes);
    if (bytes + kSimilarBytes > gpu.held_bytes) gpu.last_held_step = r.steps;
    return move_window(r, index);
}

// The RAM that the weight caches may borrow: state that is planned but not yet used, and between long steps
// most of the workspace.
static int64_t lent_ram_bytes(const Runtime& r) {
    int64_t bytes = r.pages->untouched_pages * r.pages->host_page_bytes + r.plan->overflow_bytes;
    for (const GpuState& state : r.pages->gpus) bytes -= state.ram_bytes;
    return std::max<int64_t>(0, bytes) +
           (r.short_steps >= kStepsBeforeLending ? r.plan->streaming.step_bytes : 0);
}

static void resize_streamer(Runtime& r) {
    if (!r.experts.streamer) return;
    std::ignore = await_readers(r.experts);
    streamer_resize(r.plan->streaming, lent_ram_bytes(r), r.streamer);
}

// A GPU that is lost says so again when it is next waited for.
static void resize_caches(void* runtime) {
    Runtime& r = *static_cast<Runtime*>(runtime);
    for (int i = 0; i < std::ssize(r.gpus); i++)
        if (r.gpus[i].device) std::ignore = move_window(r, i);
    resize_streamer(r);
}

void lend_workspace(Runtime& r, int64_t rows) {
    r.steps++;
    const bool was_lending = r.short_steps >= kStepsBeforeLending;
    r.short_steps = rows > r.plan->streaming.short_rows ? 0 : r.short_steps + 1;
    if (r.short_steps == kStepsBeforeLending && r.experts.streamer)
        release_from(r.workspace, r.plan->streaming.short_workspace_bytes);
    if (was_lending != (r.short_steps >= kStepsBeforeLending)) resize_streamer(r);
}

static Status open_gpu(Runtime& r, int index) {
    const Device& device = r.machine->devices[index];
    const GpuLayers& layers = r.plan->placement.gpus[index];
    const GpuMemory& sizes = r.plan->gpus[index];
    GpuRuntime& gpu = r.gpus[index];
    Region mlps;
    TRY(device.table->reserve(device.self(), sizes.limits));
    TRY(allocate_region(device, sizes.mlp_bytes, &mlps));
    TRY(allocate_region(device, sizes.all_bytes - layers.weight_bytes - sizes.mlp_bytes, &gpu.elastic));
    gpu.device = &device;
    if (layers.layers > 0) {
        gpu.state = std::ssize(r.pages->gpus);
        page_pool_add_gpu(*r.pages, {&device,
                                     {layers.page_part.first, layers.page_part.bytes},
                                     {layers.block_part.first, layers.block_part.bytes},
                                     gpu.elastic,
                                     sizes.state_bytes});
        TRY(open_mailboxes(r, index));
    }
    const int64_t cache_bytes = std::min(sizes.cache_bytes + state_bytes(layers, 1, 1), gpu.elastic.bytes);
    gpu.held_bytes = gpu.elastic.bytes - cache_bytes;
    return service_add_gpu(
        r.experts, index, device, layers.layers > 0,
        {mlps, gpu.elastic, sizes.workspace_bytes, slot_window(r, index), r.plan->settings.max_gpu_experts});
}

static Status open_gpus(Runtime& r) {
    for (int i = 0; i < std::ssize(r.gpus); i++) {
        const GpuLayers& layers = r.plan->placement.gpus[i];
        Status status = layers.is_used ? open_gpu(r, i) : r.plan->gpus[i].is_unusable;
        if (status.ok()) continue;
        if (layers.layers > 0) {
            r.failed_gpu = i;
            return status;
        }
        leave_out_gpu(r.experts, r.machine->devices[i], status);
    }
    return upload_weights(r);
}

Status runtime_open(Runtime& r) {
    const Plan& plan = *r.plan;
    Machine& machine = *r.machine;
    // Twice the planned size, in case a pass's buffers pack badly. Untouched pages cost nothing.
    TRY(map_memory(2 * plan.workspace_bytes, &r.workspace));
    TRY(map_memory(plan.score_bytes, &r.scores));
    TRY(map_memory(plan.key_bytes, &r.keys));
    TRY(row_cache_open(r.model->checkpoint, plan.profile.ngram_tables, cached_ngram_tokens(plan.settings),
                       &r.ngram_rows));
    r.gpus.resize(host_of(machine));
    r.experts.exact = plan.settings.exact;
    r.experts.monitor = r.monitor;
    r.experts.short_handed = machine.is_short_handed;
    service_open(r.experts, plan.placement.groups, machine.devices.back(), machine.pool, host_of(machine));
    r.experts.pipelines_ranks = pipelines_ranks(plan);
    if (!plan.ranks.empty()) service_add_ranks(r.experts, *machine.cluster, rank_shares(plan));
    TRY(open_gpus(r));
    TRY(checkpoint_check(r.model->checkpoint));
    r.short_steps = kStepsBeforeLending;
    r.pages->owner = &r;
    r.pages->on_growth = resize_caches;
    if (!plan.streaming.is_used) return {};
    return streamer_open(plan.streaming, lent_ram_bytes(r), r.model->checkpoint, r.experts, &r.streamer);
}

int find_lost_gpu(const Runtime& r, Status* why) {
    for (int i = 0; i < std::ssize(r.gpus); i++) {
        if (r.gpus[i].state < 0) continue;
        const GpuState& state = r.pages->gpus[r.gpus[i].state];
        *why = state.failure.ok() ? state.gpu->table->layers->check(state.gpu->self()) : state.failure;
        if (!why->ok()) return i;
    }
    return -1;
}

}  // namespace spillway
