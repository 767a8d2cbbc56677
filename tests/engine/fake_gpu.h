// A GPU that can hold layers, and goes wrong at a chosen call. A CPU device does its arithmetic. It has an
// arena of its own; its share of the state lies at the host's addresses, and is overwritten when it is lost.
#pragma once

#include "numeric.h"

namespace spillway {

enum class Fault {
    declined,       // a job is refused, and nothing else is amiss
    failed,         // the call fails, and so does every later one
    timed_out,      // the call seems to succeed, but no later wait does
    out_of_memory,  // this one call finds none
    gpu_lost,       // as `failed`, and its memory is rubbish
    damaged,        // a router is; the GPU is well
};

enum class Call { allocates, queues, submits, waits, fetches };

struct FakeGpu {
    Fault fault = Fault::failed;
    int64_t faulty_call = INT64_MAX;
    int64_t slot_bytes = 0;  // that it offers to the chain

    std::vector<Call> calls = {};
    Status failure = {};
    bool is_closed = false;

    Device cpu = {};
    DeviceLayout layout = {};
    const Batch* batch = nullptr;
    std::vector<uint8_t> arena = {}, slots = {};
    bool job_is_on_device = false;  // so it has no sum to give
};

inline FakeGpu& fake_gpu_of(void* self) { return *static_cast<FakeGpu*>(self); }

inline bool can_befall(Fault fault, Call call) {
    return fault == Fault::declined        ? call == Call::submits
           : fault == Fault::out_of_memory ? call == Call::allocates
           : fault == Fault::damaged       ? call == Call::fetches
                                           : true;
}

// Whether the call does its work.
inline Status enter(FakeGpu& f, Call call) {
    f.calls.push_back(call);
    if (std::ssize(f.calls) - 1 != f.faulty_call) return f.failure;
    Status injected = fail("injected fault");
    if (f.fault == Fault::failed || f.fault == Fault::timed_out || f.fault == Fault::gpu_lost)
        f.failure = injected;
    if (f.fault != Fault::gpu_lost) return injected;
    std::ranges::fill(f.arena, 0xff);
    for (const Mirror& m : {f.layout.pages, f.layout.fixed_blocks})
        std::fill_n(m.base, mirrored_bytes(m), 0xff);
    return injected;
}

// A GPU that hangs still takes work.
inline Status unless_hung(const FakeGpu& f, const Status& status) {
    return f.fault == Fault::timed_out ? Status{} : status;
}

// Runs `work` with the device's arena in the place of the host's.
template <class Work>
void in_device_arena(FakeGpu& f, const Work& work) {
    std::ranges::swap_ranges(f.arena, Bytes(f.layout.arena.base, f.arena.size()));
    work();
    std::ranges::swap_ranges(f.arena, Bytes(f.layout.arena.base, f.arena.size()));
}

inline uint8_t* mirror_of(FakeGpu& f, Bytes values) {
    return f.arena.data() + (values.data() - f.layout.arena.base);
}

inline void sum_into(FakeGpu& f, ExpertJob job, const Tensor& y) {
    const bool adds = std::exchange(job.continues, false);
    Fence fence;
    const float* sum;
    REQUIRE_OK(f.cpu.table->submit(f.cpu.self(), job, &fence));
    REQUIRE_OK(f.cpu.table->wait(f.cpu.self(), fence, &sum));
    const Op op = ScaleOp{y, {const_cast<float*>(sum), y.rows, y.cols, y.cols}, 1, adds};
    f.cpu.table->run(f.cpu.self(), {&op, 1}, {});
}

inline void run_as_job(FakeGpu& f, const ExpertsOp& op) {
    const std::vector<float> ones(op.x.rows, 1);
    std::vector<int32_t> pairs;
    std::vector<ExpertTask> tasks;
    for (int32_t id = 0; id < std::ssize(op.experts); id++) {
        const auto first = int32_t(pairs.size());
        for (int32_t pair = 0; pair < op.x.rows * op.top_k; pair++)
            if (!op.ids || op.ids[pair] == id) pairs.push_back(pair);
        if (const int32_t count = int32_t(pairs.size()) - first)
            tasks.push_back({&op.experts[id], first, count, nullptr, false});
    }
    sum_into(f,
             {op.x, op.top_k, op.ids ? op.weights : ones.data(), pairs.data(), tasks, op.activation, op.exact,
              true},
             op.y);
}

inline void run_on_device(void* self, std::span<const Op> ops) {
    FakeGpu& f = fake_gpu_of(self);
    if (!enter(f, Call::queues).ok()) return;
    in_device_arena(f, [&] {
        for (const Op& op : ops) {
            if (const auto* experts = std::get_if<ExpertsOp>(&op))
                run_as_job(f, *experts);
            else
                f.cpu.table->run(f.cpu.self(), {&op, 1}, *f.batch);
        }
    });
}

constexpr LayerTable kFakeGpuLayers = {
    .measure =
        [](void*, std::span<const Op>, LayerNeeds* needs) {
            add_needs(*needs, {1, 0, 0, 0});
        },
    .allocate =
        [](void* self, const DeviceLayout& layout) {
            fake_gpu_of(self).layout = layout;
            fake_gpu_of(self).arena.assign(mirrored_bytes(layout.arena), 0xff);
            return enter(fake_gpu_of(self), Call::allocates);
        },
    .upload =
        [](void* self, std::span<const Op>) {
            return unless_hung(fake_gpu_of(self), enter(fake_gpu_of(self), Call::allocates));
        },
    .begin =
        [](void* self, const Batch& batch, uint32_t) {
            if (enter(fake_gpu_of(self), Call::queues).ok()) fake_gpu_of(self).batch = &batch;
        },
    .run = run_on_device,
    .send =
        [](void* self, Bytes values, bool add) {
            if (!enter(fake_gpu_of(self), Call::queues).ok()) return;
            auto* to = reinterpret_cast<float*>(mirror_of(fake_gpu_of(self), values));
            const auto* from = reinterpret_cast<const float*>(values.data());
            const size_t count = values.size() / sizeof(float);
            add ? std::transform(from, from + count, to, to, std::plus()) : std::copy_n(from, count, to);
        },
    .fetch =
        [](void* self, std::initializer_list<Bytes> values) {
            TRY(enter(fake_gpu_of(self), Call::fetches));
            for (const Bytes bytes : values)
                if (!bytes.empty())
                    std::copy_n(mirror_of(fake_gpu_of(self), bytes), bytes.size(), bytes.data());
            return Status{};
        },
    .copy =
        [](void* self, uint8_t* to, const uint8_t* from, int64_t bytes) {
            if (enter(fake_gpu_of(self), Call::queues).ok()) std::copy_n(from, bytes, to);
        },
    .upload_seconds = [](void*) { return 0.0; },
};

constexpr DeviceTable kFakeGpuTable = {
    .close =
        [](void* self) {
            fake_gpu_of(self).is_closed = true;
            fake_gpu_of(self).cpu = {};
        },
    .run = nullptr,
    .matmul = nullptr,
    .read_rate = nullptr,
    .measure =
        [](void*, const JobLimits&, Capacity* capacity) {
            *capacity = {.workspace_bytes = 1, .usable_bytes = int64_t(1) << 32};
            return Status{};
        },
    .reserve =
        [](void* self, const JobLimits& limits, int64_t wanted_bytes, Bytes* slots) {
            FakeGpu& f = fake_gpu_of(self);
            TRY(enter(f, Call::allocates));
            TRY(f.cpu.table->reserve(f.cpu.self(), limits, 0, slots));
            f.slots.resize(std::min(wanted_bytes, f.slot_bytes));
            *slots = f.slots;
            return Status{};
        },
    .accepts = [](void*, const Expert&) { return true; },
    .submit =
        [](void* self, const ExpertJob& job, Fence* fence) {
            FakeGpu& f = fake_gpu_of(self);
            const Status status = enter(f, Call::submits);
            if (!status.ok()) return unless_hung(f, status);
            f.job_is_on_device = job.device_y.data != nullptr;
            if (f.job_is_on_device) {
                in_device_arena(f, [&] { sum_into(f, job, job.device_y); });
                return Status{};
            }
            ExpertJob alone = job;
            alone.continues = false;
            return f.cpu.table->submit(f.cpu.self(), alone, fence);
        },
    .wait =
        [](void* self, Fence fence, const float** sum) {
            FakeGpu& f = fake_gpu_of(self);
            TRY(enter(f, Call::waits));
            return f.job_is_on_device ? Status{} : f.cpu.table->wait(f.cpu.self(), fence, sum);
        },
    .layers = &kFakeGpuLayers,
};

// Puts it at the head of `devices`, which borrow it.
inline void add_fake_gpu(FakeGpu& fake, Pool& pool, std::vector<Device>& devices) {
    REQUIRE_OK(cpu_open({&pool}, &fake.cpu));
    devices.insert(devices.begin(), make_device(Backend::cuda, "fake", kFakeGpuTable, &fake));
}

}  // namespace spillway
