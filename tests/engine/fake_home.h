// A GPU that can be a home, and goes wrong at a chosen call. A CPU device does its arithmetic. It has an
// arena of its own; its share of the state lies at the host's addresses, and is overwritten when it is lost.
#pragma once

#include "numeric.h"

namespace spillway {

enum class Fault {
    declined,       // a job is refused, and nothing else is amiss
    failed,         // the call fails, and so does every later one
    timed_out,      // the call seems to succeed, but no later wait does
    out_of_memory,  // this one call finds none
    home_lost,      // as `failed`, and its memory is rubbish
    damaged,        // a router is; the GPU is well
};

enum class Call { allocates, queues, submits, waits, fetches };

struct FakeHome {
    Fault fault = Fault::failed;
    int64_t faulty_call = INT64_MAX;
    int64_t slot_bytes = 0;  // that it offers to the chain

    std::vector<Call> calls = {};
    Status failure = {};
    bool is_closed = false;

    Device cpu = {};
    HomeLayout layout = {};
    const Batch* batch = nullptr;
    std::vector<uint8_t> arena = {}, slots = {};
    bool job_is_at_home = false;  // so it has no sum to give
};

inline FakeHome& home_of(void* self) { return *static_cast<FakeHome*>(self); }

inline bool can_befall(Fault fault, Call call) {
    return fault == Fault::declined        ? call == Call::submits
           : fault == Fault::out_of_memory ? call == Call::allocates
           : fault == Fault::damaged       ? call == Call::fetches
                                           : true;
}

// Whether the call does its work.
inline Status enter(FakeHome& f, Call call) {
    f.calls.push_back(call);
    if (std::ssize(f.calls) - 1 != f.faulty_call) return f.failure;
    Status injected = fail("injected fault");
    if (f.fault == Fault::failed || f.fault == Fault::timed_out || f.fault == Fault::home_lost)
        f.failure = injected;
    if (f.fault != Fault::home_lost) return injected;
    std::ranges::fill(f.arena, 0xff);
    for (const Mirror& m : {f.layout.pages, f.layout.fixed_blocks})
        std::fill_n(m.base, mirrored_bytes(m), 0xff);
    return injected;
}

// A GPU that hangs still takes work.
inline Status unless_hung(const FakeHome& f, const Status& status) {
    return f.fault == Fault::timed_out ? Status{} : status;
}

// Runs `work` with the home's arena in the place of the host's.
template <class Work>
void at_home(FakeHome& f, const Work& work) {
    std::ranges::swap_ranges(f.arena, Bytes(f.layout.arena.base, f.arena.size()));
    work();
    std::ranges::swap_ranges(f.arena, Bytes(f.layout.arena.base, f.arena.size()));
}

inline uint8_t* mirror_of(FakeHome& f, Bytes values) {
    return f.arena.data() + (values.data() - f.layout.arena.base);
}

inline void sum_into(FakeHome& f, ExpertJob job, const Tensor& y) {
    const bool adds = std::exchange(job.continues, false);
    Fence fence;
    const float* sum;
    REQUIRE_OK(f.cpu.table->submit(f.cpu.self(), job, &fence));
    REQUIRE_OK(f.cpu.table->wait(f.cpu.self(), fence, &sum));
    const Op op = ScaleOp{y, {const_cast<float*>(sum), y.rows, y.cols, y.cols}, 1, adds};
    f.cpu.table->run(f.cpu.self(), {&op, 1}, {});
}

inline void run_as_job(FakeHome& f, const ExpertsOp& op) {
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

inline void run_at_home(void* self, std::span<const Op> ops) {
    FakeHome& f = home_of(self);
    if (!enter(f, Call::queues).ok()) return;
    at_home(f, [&] {
        for (const Op& op : ops) {
            if (const auto* experts = std::get_if<ExpertsOp>(&op))
                run_as_job(f, *experts);
            else
                f.cpu.table->run(f.cpu.self(), {&op, 1}, *f.batch);
        }
    });
}

constexpr HomeTable kFakeHomeTable = {
    .measure =
        [](void*, std::span<const Op>, HomeNeeds* needs) {
            add_needs(*needs, {1, 0, 0, 0});
        },
    .settle =
        [](void* self, const HomeLayout& layout) {
            home_of(self).layout = layout;
            home_of(self).arena.assign(mirrored_bytes(layout.arena), 0xff);
            return enter(home_of(self), Call::allocates);
        },
    .keep =
        [](void* self, std::span<const Op>) {
            return unless_hung(home_of(self), enter(home_of(self), Call::allocates));
        },
    .begin =
        [](void* self, const Batch& batch, uint32_t) {
            if (enter(home_of(self), Call::queues).ok()) home_of(self).batch = &batch;
        },
    .run = run_at_home,
    .send =
        [](void* self, Bytes values, bool add) {
            if (!enter(home_of(self), Call::queues).ok()) return;
            auto* to = reinterpret_cast<float*>(mirror_of(home_of(self), values));
            const auto* from = reinterpret_cast<const float*>(values.data());
            const size_t count = values.size() / sizeof(float);
            add ? std::transform(from, from + count, to, to, std::plus()) : std::copy_n(from, count, to);
        },
    .fetch =
        [](void* self, std::initializer_list<Bytes> values) {
            TRY(enter(home_of(self), Call::fetches));
            for (const Bytes bytes : values)
                if (!bytes.empty()) std::copy_n(mirror_of(home_of(self), bytes), bytes.size(), bytes.data());
            return Status{};
        },
    .copy =
        [](void* self, uint8_t* to, const uint8_t* from, int64_t bytes) {
            if (enter(home_of(self), Call::queues).ok()) std::copy_n(from, bytes, to);
        },
    .upload_seconds = [](void*) { return 0.0; },
};

constexpr DeviceTable kFakeHomeDevice = {
    .close = [](void* self) { home_of(self).is_closed = true, home_of(self).cpu = {}; },
    .run = nullptr,
    .matmul = nullptr,
    .read_rate = nullptr,
    .survey =
        [](void*, const JobLimits&, Capacity* capacity) {
            *capacity = {.workspace_bytes = 1, .usable_bytes = int64_t(1) << 32};
            return Status{};
        },
    .reserve =
        [](void* self, const JobLimits& limits, int64_t wanted_bytes, Bytes* slots) {
            FakeHome& f = home_of(self);
            TRY(enter(f, Call::allocates));
            TRY(f.cpu.table->reserve(f.cpu.self(), limits, 0, slots));
            f.slots.resize(std::min(wanted_bytes, f.slot_bytes));
            *slots = f.slots;
            return Status{};
        },
    .accepts = [](void*, const Expert&) { return true; },
    .submit =
        [](void* self, const ExpertJob& job, Fence* fence) {
            FakeHome& f = home_of(self);
            if (const Status status = enter(f, Call::submits); !status.ok()) return unless_hung(f, status);
            f.job_is_at_home = job.home_y.data != nullptr;
            if (f.job_is_at_home) return at_home(f, [&] { sum_into(f, job, job.home_y); }), Status{};
            ExpertJob alone = job;
            alone.continues = false;
            return f.cpu.table->submit(f.cpu.self(), alone, fence);
        },
    .wait =
        [](void* self, Fence fence, const float** sum) {
            FakeHome& f = home_of(self);
            TRY(enter(f, Call::waits));
            return f.job_is_at_home ? Status{} : f.cpu.table->wait(f.cpu.self(), fence, sum);
        },
    .home = &kFakeHomeTable,
};

// Puts it at the head of `devices`, which borrow it.
inline void add_fake_home(FakeHome& fake, Pool& pool, std::vector<Device>& devices) {
    REQUIRE_OK(cpu_open({&pool}, &fake.cpu));
    devices.insert(devices.begin(), make_device(Backend::cuda, "fake", kFakeHomeDevice, &fake));
}

}  // namespace spillway
