// A GPU in all but speed: it has memory of its own, does a job only when its fence is awaited, and fails
// on request, leaving rubbish behind.
#pragma once

#include "numeric.h"

namespace spillway {

struct Fake {
    int64_t capacity_bytes = INT64_MAX;
    bool declines = false;
    int64_t first_fault = INT64_MAX, faults = 1;  // calls of reserve, submit and wait are numbered from 0
    int64_t calls = 0, uploads = 0;

    std::vector<uint8_t> memory, transit;
    std::vector<float> sum;
    ExpertJob job;
};

inline Fake& fake_of(void* self) { return *static_cast<Fake*>(self); }

inline Status fake_call(Fake& fake) {
    const int64_t call = fake.calls++;
    return call >= fake.first_fault && call - fake.first_fault < fake.faults ? fail("injected fault")
                                                                             : Status{};
}

inline Expert fake_locate(Fake& fake, const ExpertTask& task) {
    const Expert placed = in_slot(*task.expert, task.slot ? task.slot : fake.transit.data());
    if (task.slot && !task.upload) return placed;
    fake.uploads++;
    for (Weight Expert::*matrix : {&Expert::gate, &Expert::up, &Expert::down}) {
        const Weight &from = task.expert->*matrix, &to = placed.*matrix;
        std::copy_n(from.codes, code_bytes(from), const_cast<uint8_t*>(to.codes));
        std::copy_n(from.scales, scale_bytes(from), const_cast<uint8_t*>(to.scales));
    }
    return placed;
}

inline Status fake_wait(void* self, Fence, const float** sum) {
    Fake& fake = fake_of(self);
    const ExpertJob& job = fake.job;
    *sum = fake.sum.data();
    std::ranges::fill(fake.sum, NAN);
    TRY(fake_call(fake));
    std::ranges::fill(fake.sum, 0);
    for (const ExpertTask& task : job.tasks) {
        const Expert expert = fake_locate(fake, task);
        for (const int32_t pair : std::span(job.pairs + task.first, task.count)) {
            const Doubles y = reference_expert(expert, doubles(job.x, pair / job.top_k), job.activation);
            for (int64_t c = 0; c < job.x.cols; c++)
                fake.sum[pair / job.top_k * job.x.cols + c] += float(job.weights[pair] * y[c]);
        }
    }
    return {};
}

constexpr DeviceTable kFakeTable = {
    .close = [](void*) {},
    .run = nullptr,
    .matmul = nullptr,
    .measure =
        [](void* self, const JobLimits&, Capacity* capacity) {
            *capacity = {.usable_bytes = fake_of(self).capacity_bytes};
            return Status{};
        },
    .reserve =
        [](void* self, const JobLimits& limits, int64_t wanted_bytes, std::span<uint8_t>* slots) {
            Fake& fake = fake_of(self);
            fake.memory.assign(std::min(wanted_bytes, fake.capacity_bytes), 0xff);
            fake.transit.resize(limits.slot_bytes);
            fake.sum.resize(limits.row_values);
            *slots = fake.memory;
            return fake_call(fake);
        },
    .accepts = [](void* self, const Expert&) { return !fake_of(self).declines; },
    .submit =
        [](void* self, const ExpertJob& job, Fence*) {
            fake_of(self).job = job;
            return fake_call(fake_of(self));
        },
    .wait = fake_wait,
};

// Borrows `fake`.
inline Device fake_device(Backend backend, Fake& fake) {
    return make_device(backend, "fake", kFakeTable, &fake);
}

}  // namespace spillway
