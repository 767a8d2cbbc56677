#include "engine/step_cost.h"

#include "device/sample_scratch.h"

namespace spillway {

// These passes take memory, but are no part of what a token reads.
static void record_draft_head(const Network& network, const PlanSettings& settings, Step& s) {
    const DraftHead& head = network.head;
    const void* weights = network.weights.get();
    const DryRun model = s.dry_run;
    const int64_t rows = s.rows, output_rows = s.output_rows,
                  block_rows = std::max<int64_t>(1, head.block_rows);
    if (head.follow) {
        s.output_rows = rows;
        s.repeats_weights = true;  // `next` has them all
        begin_head_pass(s, nullptr, 0, network.layers);
        head.follow(s, weights, pick_outputs(s, s.for_head));
        flush(s);
        s.repeats_weights = false;
    }
    s.output_rows = std::clamp<int64_t>(rows / block_rows, 1, settings.sequences);
    s.rows = s.output_rows * block_rows;
    s.arena.used_bytes = 0;
    begin_head_pass(s, nullptr, 0, network.layers);
    const Carried carried = head.begin(s, weights);
    flush(s);
    s.rows = s.output_rows;
    begin_head_pass(s, nullptr, 0, network.layers);
    head.next(s, weights, carried);
    flush(s);

    s.rows = rows;
    s.output_rows = output_rows;
    for (int64_t DryRun::*bytes : {&DryRun::trunk_bytes, &DryRun::mlp_bytes, &DryRun::routed_token_bytes})
        s.dry_run.*bytes = model.*bytes;
    s.dry_run.token_flops = model.token_flops;
    if (head.block_rows)
        s.dry_run.embedding_slot_bytes += model.embedding_slot_bytes;  // it has a table of its own
}

void record_largest_step(const Network& network, const PlanSettings& settings, Chain& chain, Step& step) {
    const int64_t rows = settings.step_rows;
    chain = {.exact = settings.exact};
    step.chain = &chain;
    step.vocab = network.vocab;
    step.rows = rows;
    step.output_rows = most_output_rows(settings);
    begin_pass(step, nullptr);
    network.forward(step, network.weights.get());
    flush(step);
    if (network.head.max_drafts > 0) record_draft_head(network, settings, step);
}

Status measure_step(const Model& model, const Machine& machine, const PlanSettings& settings,
                    StepCost* cost) {
    const Device* gpu = settings.max_gpu_layers > 0 ? layer_gpu(machine) : nullptr;
    Chain chain;
    Step step = {.gpu = gpu, .placement = {.first_gpu_layer = gpu ? 0 : INT64_MAX}};
    record_largest_step(model.network, settings, chain, step);
    for (const LayerNeeds& layer : step.dry_run.layer_needs)
        chain.limits.scratch_bytes = std::max(chain.limits.scratch_bytes, layer.scratch_bytes);
    if (gpu)
        chain.limits.scratch_bytes =
            std::max(chain.limits.scratch_bytes, sample_scratch_bytes(step.output_rows, model.network.vocab));
    *cost = {step.dry_run, chain.limits, step.arena.peak_bytes};
    if ((step.dry_run.indexer_keys.width || gpu) && settings.sequences > 1)
        cost->logit_bytes = step.output_rows * padded_stride(model.network.vocab) * int64_t(sizeof(float));
    for (const Device& device : machine.devices) {
        Capacity capacity;
        TRY(device.table->measure(device.self(), chain.limits, &capacity));
        cost->usable_vram_bytes += capacity.usable_bytes;
        if (capacity.workspace_bytes > capacity.usable_bytes) continue;  // the chain will leave it out
        if (device.backend == Backend::cpu) cost->cpu_bytes = capacity.host_bytes;
        cost->gpu_reads_ram |= device.reads_ram;
        cost->devices.ram += capacity.host_bytes;
        cost->devices.vram += capacity.workspace_bytes;
        if (&device != gpu) continue;
        cost->gpu = gpu;
        cost->gpu_room_bytes = capacity.usable_bytes - capacity.workspace_bytes;
    }
    return {};
}

}  // namespace spillway
