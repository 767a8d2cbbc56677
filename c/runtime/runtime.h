// Runs planned passes on a machine's devices.
#pragma once

#include <map>

#include "device/operands.h"
#include "plan/plan.h"
#include "state/sequence.h"
#include "tables/row_cache.h"

namespace spillway {

// The memory of a GPU's mailboxes. All layers share x and the outputs, since the GPU cannot reach the next
// layer before the host has answered.
struct Mailboxes {
    struct Layer {
        int32_t *ids, *next_ids, *row_of;  // for the rows of both groups
        const uint8_t** uploaded_slots;
        volatile uint32_t* flags;
    };
    float *x = nullptr, *outputs = nullptr;
    std::vector<Layer> layers;  // by expert group
};

struct UnmapFiles {
    void operator()(const Device* gpu) const;
};

// The parts of the mapped files that a GPU's kernels can read.
struct InPlace {
    std::vector<Bytes> runs;                // in rising order
    std::vector<const uint8_t*> addresses;  // the GPU's, for each
    std::unique_ptr<const Device, UnmapFiles> mapping;
};

struct GpuRuntime {
    const Device* device = nullptr;                               // null if the plan does not use it
    std::map<std::pair<const void*, int64_t>, uint8_t*> uploads;  // by address on the host, and size
    Region elastic;              // shared by the workspace, the experts' slots and the state
    int64_t held_bytes = 0;      // the part of it that recent steps' workspace needed
    int64_t last_held_step = 0;  // the last step that needed most of held_bytes
    int64_t state = -1;          // its index in the page pool
    Mailboxes mailboxes;
    InPlace in_place;

    // The batches of the pass in progress, with this GPU's addresses.
    std::vector<Batch> batches;
    std::vector<Span> spans;
    std::vector<uint8_t*> pages;
};

struct Workspace {  // one device's, for one pass
    uint8_t* base = nullptr;
    int64_t bytes = 0;
    PassMemory pass = {};
    float* scores = nullptr;
    CallMemory calls = {};
};

struct BoundStage {
    std::vector<Segment> segments;
    std::vector<Transfer> sends, fetches;
    std::vector<Post> posts;  // in order
    Launches launches;
};

// A plan whose ops have their devices' addresses.
struct BoundPass {
    PassShape shape;
    PassPlan plan;
    Workspace host;
    std::vector<Workspace> gpus;
    std::vector<BoundStage> stages;
    int64_t runs = 0, last_run = 0;
};

struct Runtime {
    const Model* model = nullptr;  // these four are borrowed
    Machine* machine = nullptr;
    const Plan* plan = nullptr;
    PagePool* pages = nullptr;
    Monitor monitor;

    Mapping workspace, scores, keys;  // the host's
    Streamer streamer;                // used if the plan streams
    RowCache ngram_rows;
    ExpertService experts;
    std::vector<GpuRuntime> gpus;
    int failed_gpu = -1;  // after a failure to open
    int64_t steps = 0;
    int64_t short_steps = 0;  // in a row

    std::map<PassShape, BoundPass> short_passes;  // the most recent shapes
    BoundPass long_pass;
    const BoundPass* last_pass = nullptr;
    int64_t passes = 0;

    // The routed call in progress, for all the parts of a pass.
    std::vector<int32_t> ids, next_ids, span_rows;
    std::vector<float> weights;
};

// ---- open.cpp

// Allocates all that the plan names, and adds the GPUs to the page pool. If a GPU without layers fails, it is
// left out with a notice.
Status runtime_open(Runtime& runtime);

// The GPU with layers that is lost, or -1; `why` gets the reason.
int find_lost_gpu(const Runtime& runtime, Status* why);

// Call it before each step. After a few short steps in a row, it lends most of the host's workspace to the
// weight caches, and a long step takes that back.
void lend_workspace(Runtime& runtime, int64_t rows);

// Reserves so much of the GPU's memory for a pass. What recent passes have not needed goes to the experts'
// slots.
Status hold_workspace(Runtime& runtime, int gpu, int64_t bytes);
// The GPU's elastic memory that state is not using, which is the most that a pass could take.
int64_t free_of_state(const Runtime& runtime, int gpu);

// ---- in_place.cpp

// Lets a GPU that shares the RAM read these matrices in the files, as far as it can.
void map_in_place(const Checkpoint& checkpoint, std::span<const Weight> matrices, GpuRuntime& gpu);
// Where kernels find these bytes of a mapping, or null if they need a copy.
const uint8_t* address_in_place(const InPlace& in_place, const uint8_t* plane, int64_t bytes);

// ---- weights.cpp

// Uploads the weights of the GPUs' layers, but for those that are read in place.
Status upload_weights(Runtime& runtime);
// Gives an op the addresses of that GPU's copies.
Status bind_weights(const Runtime& runtime, int gpu, const Operands& operands);

// ---- bind.cpp

Status open_mailboxes(Runtime& runtime, int gpu);
Status bind_pass(Runtime& runtime, const PassShape& shape, BoundPass* pass);

// ---- host.cpp

Status run_on_host(Runtime& runtime, std::span<const Op> ops, const Batch& batch);

// ---- run.cpp

// Called as the work goes on, with the share of it that has been started; a failure stops the pass.
struct PassMonitor {
    Status (*on_progress)(void* context, double share) = nullptr;
    void* context = nullptr;
};

// The batches are the host's, one for each of the shape's. The last device's work may only be queued.
Status run_pass(Runtime& runtime, const PassShape& shape, std::span<const Batch> batches,
                const PassMonitor& monitor);

// Where a result of the last pass lies on the host, once it has been fetched.
Tensor result_on_host(const Runtime& runtime, const Tensor& reference);
// Waits for the last pass, and brings these parts of its results to the host.
Status fetch_results(Runtime& runtime, std::initializer_list<Bytes> results);

inline const Device& last_device(const Runtime& runtime) {
    const int device = runtime.plan->placement.device_of_layer.back();
    return device == kOnHost ? runtime.machine->devices.back() : runtime.machine->devices[device];
}

}  // namespace spillway
