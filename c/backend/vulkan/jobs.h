// Expert jobs as command buffers. Inputs and the sum lie in host memory that the shaders address directly,
// so a token whose experts are resident costs one submission and no copy command.
#pragma once

#include "backend/vulkan/kernels.h"
#include "backend/vulkan/upload.h"

namespace spillway {

struct Piece {      // some or all of a task's pairs
    Expert placed;  // in the space
    int64_t first, count;
    bool many;  // for multiply_many
};

struct Workspace {
    Space space;
    std::vector<Piece> pieces;  // of the wave that is being gathered

    int64_t host_bytes, table_bytes;
    uint8_t* host_tables;
    float *host_x, *host_sum;

    // Offsets in device memory. Slots may follow from `device_bytes` on.
    int64_t device_bytes, wave_bytes, transit_bytes;
    uint8_t *tables, *x, *outputs;
    uint8_t *gate, *up, *hidden;  // `wave_bytes` each
    uint8_t* transit[2];          // for experts that pass through: one is filled while the other is read
};

struct Vulkan {
    Context context;
    Pool* pool;
    int64_t budget_bytes;
    int sharers;         // of the card
    int64_t free_bytes;  // when it was opened
    bool reads_ram;      // as in Device
    Shared shared;
    Lane compute;
    Uploader uploader;
    Kernels kernels;
    Owned<VkQueryPool, vkDestroyQueryPool> timestamps;  // before and after the last job
    Workspace work;
};

// Sets the sizes and offsets. The host pointers are usable once the space is open.
void lay_out(Workspace& work, const JobLimits& limits);

Status workspace_open(Vulkan& vulkan, const JobLimits& limits, int64_t slot_bytes, Workspace* work);

Status upload_page_table(Vulkan& vulkan, const Space& space);

// Both leave their result, without gaps, in `host_sum` when the compute lane's last submission has finished.
// Nothing may be running when they are called. The matmul needs a transit slot for `w`.
Status submit_job(Vulkan& vulkan, const ExpertJob& job);
Status submit_matmul(Vulkan& vulkan, Workspace& work, const Tensor& x, const Weight& w, bool exact);

}  // namespace spillway
