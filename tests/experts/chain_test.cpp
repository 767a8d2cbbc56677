#include "experts/chain.h"

#include "experts/fake_device.h"

namespace spillway {

struct Problem {
    std::vector<Expert> experts;
    std::vector<int32_t> ids;
    ExpertCall call;
    std::vector<Doubles> want;  // for the first rows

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

static double worst_error(Problem& p, Chain& chain, int64_t row_stride = 1) {
    const ExpertCall& call = p.call;
    for (int64_t row = 0; row < call.y.rows; row++) std::fill_n(row_of(call.y, row), call.y.cols, NAN);
    REQUIRE_OK(chain_run(chain, call));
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
    Chain chain = {.exact = true, .upload_tokens = INT64_MAX};

    void open(Lab& lab, const Problem& p) {
        if (devices.empty() || devices.back().backend != Backend::cpu)
            REQUIRE_OK(cpu_open({&lab.pool}, &devices.emplace_back()));
        chain.monitor.context = this;
        chain.monitor.on_notice = [](void* rig, std::string_view line) {
            static_cast<Rig*>(rig)->notices.emplace_back(line);
        };
        chain_declare(chain, p.call);
        REQUIRE_OK(chain_reserve(chain, devices));
    }
    int64_t pairs(Backend backend) const { return chain.counts.pairs[int(backend)]; }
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
                    Rig rig;
                    rig.devices.push_back(std::move(device));
                    rig.chain = {.exact = exact,
                                 .upload_tokens = 1,
                                 .max_resident_bytes = 2 * slot_bytes(p.experts[0])};
                    rig.open(lab, p);
                    for (int round = 0; round < 2; round++)
                        CHECK(worst_error(p, rig.chain) < (exact ? 1e-5 : 4e-2));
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
        Rig rig;
        rig.devices.push_back(std::move(lab.devices().front()));
        rig.open(lab, *p);
        CHECK(worst_error(*p, rig.chain, 37) < 1e-5);
        const Doubles first_row = doubles(p->call.y, 0);
        p->call.x.rows = p->call.y.rows = 1;
        REQUIRE_OK(chain_run(rig.chain, p->call));
        CHECK(doubles(p->call.y, 0) == first_row);
    }
}

TEST_CASE("experts of one layer may differ in format") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 9, 64, 32);
    p.experts[1] = lab.expert(Format::bf16, 64, 32);
    p.experts[2].up = lab.weight(Format::f16, 32, 64);
    Rig rig;
    rig.devices.push_back(std::move(lab.devices().front()));
    rig.open(lab, p);
    CHECK(worst_error(p, rig.chain) < 1e-5);
}

TEST_CASE("experts stay where there is room, and the rest go down the chain") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 9, 64, 32);
    Fake first = {.capacity_bytes = 2 * slot_bytes(p.experts[0])},
         second = {.capacity_bytes = slot_bytes(p.experts[0])};
    Rig rig;
    rig.devices.push_back(fake_device(Backend::cuda, first));
    rig.devices.push_back(fake_device(Backend::hip, second));
    rig.open(lab, p);
    for (int round = 0; round < 3; round++) CHECK(worst_error(p, rig.chain) < 1e-5);
    CHECK((first.uploads == 2 && second.uploads == 1));
    CHECK(rig.pairs(Backend::cpu) > 0);
    CHECK(rig.pairs(Backend::cuda) + rig.pairs(Backend::hip) + rig.pairs(Backend::cpu) == 3 * 27);
    CHECK((rig.chain.counts.fallbacks == 0 && rig.notices.empty()));
}

TEST_CASE("a device that declines says so once, and the next one computes") {
    Lab lab;
    Problem p(lab, Format::bf16, 4, 64, 32);
    Fake first = {.declines = true}, second;
    Rig rig;
    rig.devices.push_back(fake_device(Backend::cuda, first));
    rig.devices.push_back(fake_device(Backend::vulkan, second));
    rig.open(lab, p);
    for (int round = 0; round < 2; round++) CHECK(worst_error(p, rig.chain) < 1e-5);
    CHECK((rig.pairs(Backend::vulkan) == 24 && rig.chain.counts.fallbacks == 24));
    CHECK(rig.notices.size() == 1);
}

TEST_CASE("a fault at any call changes no result, and a device that keeps failing is dropped") {
    Lab lab;
    Problem p(lab, Format::mxfp4, 4, 64, 32);
    for (const int64_t faults : {1, 1000}) {
        for (int64_t first_fault = 0; first_fault < 5; first_fault++) {
            INFO(faults, " faults from call ", first_fault);
            Fake first = {.first_fault = first_fault, .faults = faults},
                 second = {.capacity_bytes = 2 * slot_bytes(p.experts[0])};
            Rig rig;
            rig.devices.push_back(fake_device(Backend::cuda, first));
            rig.devices.push_back(fake_device(Backend::hip, second));
            rig.open(lab, p);
            for (int round = 0; round < 8; round++) CHECK(worst_error(p, rig.chain) < 1e-5);
            CHECK((rig.chain.counts.fallbacks > 0 && rig.pairs(Backend::hip) > 0));
            const bool dropped = faults > 1 || first_fault == 0;
            CHECK(rig.notices.size() == size_t(dropped));
            CHECK((dropped ? first.calls <= first_fault + 3
                           : rig.pairs(Backend::cpu) < 12 && rig.pairs(Backend::cuda) > 0));
        }
    }
}

}  // namespace spillway
