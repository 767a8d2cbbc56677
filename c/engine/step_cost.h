// What the largest step takes, found by recording it without a batch.
#pragma once

#include "engine/plan.h"

namespace spillway {

struct StepCost {
    DryRun dry_run;
    JobLimits limits;
    int64_t activation_bytes = 0, logit_bytes = 0;
    Placed devices;         // their workspaces
    int64_t cpu_bytes = 0;  // the CPU's part of that
    int64_t usable_vram_bytes = 0;
    bool gpu_reads_ram = false;
    const Device* gpu = nullptr;  // that can hold layers, and has room for its workspace
    int64_t gpu_room_bytes = 0;   // beside that workspace
};

Status measure_step(const Model& model, const Machine& machine, const PlanSettings& settings, StepCost* cost);

}  // namespace spillway
