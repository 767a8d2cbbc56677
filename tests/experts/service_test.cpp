// The expert service, on calls whose inputs and results lie on the host.
#include "bench/expert_rig.h"
#include "fake_gpu.h"

namespace spillway {

struct Problem {
    std::vector<Expert> experts;
    std::vector<int32_t> ids;
    ExpertCall call;
    std::vector<Doubles> want;  // from the last row back

    // A row may choose an expert more than once.
    Problem(Lab& lab, Format format, int64_t rows, int64_t width, int64_t hidden, int64_t count = 6,
            int64_t top_k = 3) {
        while (std::ssize(experts) < count) experts.push_back(lab.expert(format, width, hidden));
        while (std::ssize(ids) < rows * top_k) ids.push_back(int32_t(random_bits(7, ids.size()) % count));
        call = {lab.poisoned(rows, width),
                lab.random(rows, width, 6),
                experts,
                {4, 25, 5},
                top_k,
                ids.data(),
                lab.vector(rows * top_k).data()};
    }
};

static double worst_error(Problem& p, ExpertRig& rig, int64_t row_stride = 1) {
    const ExpertCall& call = p.call;
    for (int64_t row = 0; row < call.y.rows; row++) std::fill_n(row_of(call.y, row), call.y.cols, NAN);
    REQUIRE_OK(rig_call(rig, call));
    double worst = 0;
    for (int64_t i = 0, row = call.y.rows - 1; row >= 0; i++, row -= row_stride) {
        if (i == std::ssize(p.want)) {
            Doubles& sum = p.want.emplace_back(call.y.cols);
            for (int64_t pair = row * call.top_k; pair < (row + 1) * call.top_k; pair++) {
                const Doubles y =
                    reference_expert(p.experts[p.ids[pair]], doubles(call.x, row), call.activation);
                for (size_t c = 0; c < y.size(); c++) sum[c] += call.weights[pair] * y[c];
            }
        }
        const double off = error(row_of(call.y, row), p.want[i]);
        worst = std::isnan(off) ? INFINITY : std::max(worst, off);
    }
    return worst;
}

struct Rig {
    std::vector<Device> devices;
    std::vector<std::string> notices;
    ExpertRig experts;

    explicit Rig(Lab& lab) { REQUIRE_OK(cpu_open({&lab.pool}, &devices.emplace_back())); }

    // In the CPU's place, or ahead of it.
    Rig(Lab& lab, Device device) : Rig(lab) {
        if (device.backend == Backend::cpu) devices.clear();
        devices.insert(devices.begin(), std::move(device));
    }

    void open(Lab& lab, const Problem& p, bool exact = true, int64_t cache_bytes = INT64_MAX) {
        const Monitor monitor = collect_notices(&notices);
        REQUIRE_OK(rig_open(lab.pool, devices, {&p.call.experts, 1},
                            {p.call.x.rows, p.call.top_k, exact, cache_bytes, monitor}, &experts));
    }

    int64_t pairs(Backend backend) const { return experts.service.counts.pairs[int(backend)]; }
    int64_t fallbacks() const { return experts.service.counts.fallbacks; }
};

TEST_CASE("every device computes experts like the scalar reference, resident or passing through") {
    Lab lab;
    const int64_t shapes[][3] = {{1, 64, 32}, {2, 80, 40}, {5, 33, 7}, {37, 544, 96}};
    std::vector<Device> devices = lab.devices();
    for (const Format format : kAllFormats) {
        for (const auto& [rows, width, hidden] : shapes) {
            Problem p(lab, format, rows, width, hidden);
            for (const bool exact : {true, false}) {
                for (Device& device : devices) {
                    INFO(device.description, " format ", int(format), " width ", p.call.x.cols, " exact ",
                         exact);
                    const Backend backend = device.backend;
                    Rig rig(lab, std::move(device));
                    rig.open(lab, p, exact, 2 * slot_bytes(p.experts[0]));
                    if (backend != Backend::cpu) give_all_to_gpu(rig.experts);
                    for (int round = 0; round < 2; round++)
                        CHECK(worst_error(p, rig.experts) < (exact ? 1e-5 : 4e-2));
                    CHECK(rig.pairs(backend) == 2 * std::ssize(p.ids));
                    device = std::move(rig.devices.front());  // a GPU is slow to open
                }
            }
        }
    }
}

TEST_CASE("jobs too large for a device's scratch are split without changing a bit") {
    Lab lab;
    Problem many_experts(lab, Format::mxfp4, 200, 32, 32, 300),
        many_pairs(lab, Format::bf16, 500, 8, 8192, 2, 4);
    for (Problem* p : {&many_experts, &many_pairs}) {
        Rig rig(lab, std::move(lab.devices().front()));
        rig.open(lab, *p);
        CHECK(worst_error(*p, rig.experts, 37) < 1e-5);
        const Doubles first_row = doubles(p->call.y, 0);
        p->call.x.rows = p->call.y.rows = 1;
        REQUIRE_OK(rig_call(rig.experts, p->call));
        CHECK(doubles(p->call.y, 0) == first_row);
    }
}

TEST_CASE("experts of one layer may differ in format") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 9, 64, 32);
    p.experts[1] = lab.expert(Format::bf16, 64, 32);
    p.experts[2].up = lab.weight(Format::f16, 32, 64);
    Rig rig(lab, std::move(lab.devices().front()));
    rig.open(lab, p);
    CHECK(worst_error(p, rig.experts) < 1e-5);
}

TEST_CASE(
    "GPUs without layers take fixed shares of the experts, so a cold cache gives the bits of a warm one") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 30, 64, 32, 24);
    FakeGpu first({.memory_bytes = 2 * slot_bytes(p.experts[0]), .holds_layers = false}),
        second({.memory_bytes = slot_bytes(p.experts[0]), .holds_layers = false});
    Rig rig(lab);
    add_fake_gpu(first, rig.devices);
    add_fake_gpu(second, rig.devices, Backend::hip);
    rig.open(lab, p);
    CHECK(worst_error(p, rig.experts) < 1e-5);
    const Doubles cold = doubles(p.call.y, 0);
    const int64_t cold_uploads = first.uploads;
    CHECK(worst_error(p, rig.experts) < 1e-5);
    CHECK(doubles(p.call.y, 0) == cold);
    CHECK(first.uploads == 2 * cold_uploads - 2);
    CHECK((rig.pairs(Backend::cuda) > 0 && rig.pairs(Backend::hip) > 0 && rig.pairs(Backend::cpu) > 0));
    CHECK(rig.pairs(Backend::cuda) + rig.pairs(Backend::hip) + rig.pairs(Backend::cpu) == 2 * 90);
    CHECK((rig.fallbacks() == 0 && rig.notices.empty()));
}

TEST_CASE("a device without kernels is reported once, and the next one computes") {
    Lab lab;
    Problem p(lab, Format::bf16, 4, 64, 32);
    FakeGpu first({.holds_layers = false, .has_kernels = false}), second({.holds_layers = false});
    Rig rig(lab);
    add_fake_gpu(first, rig.devices);
    add_fake_gpu(second, rig.devices, Backend::vulkan);
    rig.open(lab, p);
    for (int round = 0; round < 2; round++) CHECK(worst_error(p, rig.experts) < 1e-5);
    CHECK(rig.pairs(Backend::vulkan) == 24);
    CHECK(rig.notices.size() == 1);
}

TEST_CASE("a fault at any call changes no result, and a device that keeps failing is dropped") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 4, 64, 32);
    for (const Fault fault : {Fault::declined, Fault::failed, Fault::timed_out}) {
        for (int64_t call = 0; call < 7; call++) {
            INFO("fault ", int(fault), " at call ", call);
            if (fault == Fault::declined && (call < 3 || call % 2 == 0)) continue;  // not a job's submission
            FakeGpu gpu({.fault = fault, .faulty_call = call, .holds_layers = false});
            Rig rig(lab);
            add_fake_gpu(gpu, rig.devices);
            rig.open(lab, p);
            for (int round = 0; round < 8; round++) CHECK(worst_error(p, rig.experts) < 1e-5);
            const bool is_dropped = fault != Fault::declined;
            CHECK(rig.fallbacks() > 0);
            CHECK(rig.notices.size() == size_t(is_dropped));
            CHECK((is_dropped ? std::ssize(gpu.calls) <= call + 6 : rig.pairs(Backend::cpu) == 12));
        }
    }
}

}  // namespace spillway
