// A GPU in all but speed. It has memory of its own, does its work as late as it may, and goes wrong at a
// chosen call, leaving rubbish behind. A CPU device does its arithmetic.
#pragma once

#include <functional>

#include "numeric.h"

namespace spillway {

enum class Fault {
    declined,       // jobs for the host are refused, and nothing else is amiss
    failed,         // the call fails, and so does every later one
    timed_out,      // the call seems to succeed, but no later wait does
    out_of_memory,  // this one call finds none
    gpu_lost,       // as `failed`, and its memory is rubbish
    damaged,        // one fetch fails, as after a router that is not finite, and the GPU stays usable
};

enum class Call { allocates, queues, submits, waits, fetches };

struct FakeSettings {
    Fault fault = Fault::failed;
    int64_t faulty_call = INT64_MAX;
    int64_t memory_bytes = int64_t(1) << 32;
    bool holds_layers = true;
    bool has_kernels = true;  // for experts
    bool shares_ram = false;
    int64_t piece_bytes = INT64_MAX;
    // The results of these ops are too large by this factor, but if `is_fast`, only until that kernel is
    // declined.
    bool (*is_wrong)(const Op& op) = nullptr;
    float wrong_factor = 1.5f;
    bool FastKernels::*is_fast = nullptr;
};

struct FakeBatch {  // a copy, as a GPU's tables are
    std::vector<Span> spans;
    std::deque<std::vector<uint8_t*>> pages;
    std::vector<int32_t> tokens, output_rows;
    Batch batch;
};

struct FakeGpu : FakeSettings {
    std::vector<Call> calls = {};
    Status failure = {};
    bool is_closed = false;
    FastKernels declined = {};
    int64_t uploads = 0;   // of routed experts
    int64_t launches = 0;  // of ops and jobs

    Pool pool = {};
    Device cpu = {};
    Mapping keys = {};                             // that the CPU's indexer gathers
    std::deque<std::vector<uint8_t>> memory = {};  // its allocations
    std::deque<std::vector<uint8_t>> mapped = {};
    std::deque<std::function<bool()>> queue = {};  // false while it waits for the host
    std::deque<std::function<void()>> fills = {};
    std::deque<FakeBatch> batches = {};
    std::vector<float> sum = {};  // of the host's jobs
    int64_t damaged_layer = -1;

    explicit FakeGpu(const FakeSettings& settings = {}) : FakeSettings(settings) {}
};

bool can_befall(Fault fault, Call call);

// Puts it last among the GPUs of `devices`, which borrow it and end with the CPU.
void add_fake_gpu(FakeGpu& fake, std::vector<Device>& devices, Backend backend = Backend::cuda);

}  // namespace spillway
