// The two caches, against the fake device and real files.
#include <list>
#include <numeric>

#include "bench/expert_rig.h"
#include "experts/replay.h"
#include "experts/streamer.h"
#include "fake_gpu.h"
#include "store/scattered.h"

namespace spillway {

static std::vector<ReadRequest> small_experts(Lab& lab, int64_t count) {
    std::vector<ReadRequest> requests;
    while (std::ssize(requests) < count) requests.push_back(read_request(lab.expert(Format::mxfp4, 32, 8)));
    return requests;
}

struct Tiers {
    static constexpr int64_t kLayers = 3, kExperts = 64, kTopK = 4, kMaxRows = 100;

    Lab lab{2};
    Scattered files{small_experts(lab, kLayers* kExperts)};
    std::vector<Expert> experts;
    Tensor x = lab.random(kMaxRows, 32), y = lab.poisoned(kMaxRows, 32);
    Vector weights = lab.vector(kMaxRows * kTopK);
    std::vector<int32_t> unused_ids = std::vector<int32_t>(kMaxRows * kTopK);
    FakeGpu gpu{{.fault = Fault::declined, .holds_layers = false}};
    std::vector<Device> devices;
    Replay replay;
    Streamer streamer;
    ExpertRig rig;
    ExpertService& service = rig.service;
    bool looks_ahead = true;

    // Slots for each layer; without any in RAM, the weights are mapped.
    Tiers(int64_t vram_slots, int64_t ram_slots) {
        for (const ReadRequest& request : files.requests) experts.push_back(expert_of(request));
        gpu.memory_bytes = kLayers * vram_slots * slot_bytes(experts[0]);
        REQUIRE_OK(cpu_open({&lab.pool}, &devices.emplace_back()));
        if (vram_slots > 0) add_fake_gpu(gpu, devices);
        std::vector<std::span<const Expert>> layers;
        while (std::ssize(layers) < kLayers) layers.push_back(call(std::ssize(layers), 1).experts);
        REQUIRE_OK(rig_open(lab.pool, devices, layers, {kMaxRows, kTopK, true}, &rig));
        service.replay = &replay;
        if (ram_slots == 0) return;
        REQUIRE_OK(reader_open(files.checkpoint.shards, &streamer.reader));
        REQUIRE_OK(ram_cache_open(streamer.reader, service.layers, lay_out_slots(layers, 1),
                                  kLayers * ram_slots, &streamer.experts));
        service.streamer = &streamer;
    }

    ExpertCall call(int64_t layer, int64_t rows) const {
        return {{y.data, rows, 32, y.stride},
                {x.data, rows, 32, x.stride},
                std::span(experts).subspan(layer * kExperts, kExperts),
                {},
                kTopK,
                unused_ids.data(),
                weights.data(),
                rows <= kShortSpanRows,
                looks_ahead ? unused_ids.data() : nullptr};
    }

    // The last row of each layer's output, for each step.
    Doubles run(int64_t steps, int64_t rows = 1) {
        Doubles outputs;
        for (int64_t i = 0; i < steps * kLayers; i++) {
            REQUIRE_OK(rig_call(rig, call(i % kLayers, rows)));
            outputs.insert(outputs.end(), row_of(y, rows - 1), row_of(y, rows - 1) + y.cols);
        }
        return outputs;
    }

    Doubles run_mixed() {
        Doubles outputs;
        for (const int64_t rows : {100, 1, 5, 40, 1})
            for (const double value : run(rows == 1 ? 15 : 2, rows)) outputs.push_back(value);
        return outputs;
    }

    double share(int64_t Traffic::*tier) const {
        const Traffic& t = service.counts.traffic;
        return double(t.*tier) / double(t.vram + t.ram + t.drive);
    }
};

static double difference(const Doubles& got, const Doubles& want) {
    return error(std::vector<float>(got.begin(), got.end()).data(), want);
}

TEST_CASE("replayed routing has the published hit rates of Kimi K3, and its guesses the published recall") {
    const double published[][2] = {{16, 0.343}, {48, 0.537},  {64, 0.584},
                                   {97, 0.647}, {160, 0.729}, {200, 0.766}};
    for (const auto& [slots, rate] : published)
        CHECK(std::abs(expected_hit_rate(896, 16, slots) - rate) < 0.025);
    Replay replay;
    const int32_t* guessed = replay_guess(replay, 0, 896, 16, 500);
    const int32_t* chosen = replay_choice(replay, 0, 896, 16, 500);
    CHECK(std::inner_product(chosen, chosen + 8000, guessed, 0.0, std::plus(), std::equal_to()) / 8000 ==
          doctest::Approx(0.65).epsilon(0.01));
}

TEST_CASE("on the CPU, experts give the same bits from any cache as from the mapping") {
    const Doubles want = Tiers(0, 0).run_mixed();
    for (const int64_t slots : {1, 3, 20, 64}) CHECK((Tiers(0, slots).run_mixed() == want));
    Tiers shrinking(0, 40);
    shrinking.run(5);
    shrinking.replay = {};
    ram_cache_resize(shrinking.streamer.experts, 7);
    ram_cache_resize(shrinking.streamer.experts, 30);
    ram_cache_warm(shrinking.streamer.experts);
    CHECK((shrinking.run_mixed() == want));
}

TEST_CASE("three tiers give the CPU's result, wherever the GPU fails") {
    const Doubles want = Tiers(0, 0).run_mixed();
    for (const int64_t faulty_call : {3, 4, 40, 41, 200, 201}) {
        Tiers tiers(5, faulty_call % 2 ? 2 : 12);
        tiers.gpu.fault = faulty_call % 4 == 1 ? Fault::declined : Fault::failed;
        tiers.gpu.faulty_call = faulty_call;
        CHECK(difference(tiers.run_mixed(), want) < 1e-5);
        CHECK(tiers.service.counts.fallbacks > 0);
    }
}

TEST_CASE("three tiers give the same bits, whatever RAM holds and however the reads are timed") {
    const Doubles want = Tiers(5, 0).run_mixed();
    for (const int64_t ram_slots : {1, 3, 20, 64}) CHECK((Tiers(5, ram_slots).run_mixed() == want));
}

// The same routing through one LRU for each layer.
static double lru_share(int64_t slots, int64_t steps) {
    Replay replay;
    int64_t hits = 0;
    for (int64_t layer = 0; layer < Tiers::kLayers; layer++) {
        std::list<int32_t> held;
        for (int64_t step = 0; step < steps; step++) {
            const std::span ids(replay_choice(replay, layer, Tiers::kExperts, Tiers::kTopK, 1), Tiers::kTopK);
            for (const int32_t id : ids) hits += int64_t(held.remove(id));
            held.insert(held.begin(), ids.begin(), ids.end());
            held.resize(std::min<size_t>(held.size(), slots));
        }
    }
    return double(hits) / double(steps * Tiers::kLayers * Tiers::kTopK);
}

TEST_CASE("the caches together serve at least as many experts as an LRU of their size") {
    const int64_t cases[][2] = {{0, 8}, {0, 22}, {6, 10}, {6, 22}};
    for (const auto& [vram_slots, ram_slots] : cases) {
        Tiers tiers(vram_slots, ram_slots);
        tiers.looks_ahead = ram_slots > 20;  // the guesses' few slots would be much of a smaller cache
        tiers.run(400);
        const std::string slots = strf("%ld and %ld slots", vram_slots, ram_slots);
        INFO(slots);
        CHECK(1 - tiers.share(&Traffic::drive) >= lru_share(vram_slots + ram_slots, 400));
    }
}

TEST_CASE("a long step reads each expert once, and starts on the next layer") {
    Tiers tiers(0, 12);
    int64_t chosen = 0;
    for (int64_t layer = 0; layer < Tiers::kLayers; layer++) {
        tiers.looks_ahead = false;
        const int64_t turns = tiers.streamer.reader.tickets;
        REQUIRE_OK(rig_call(tiers.rig, tiers.call(layer, Tiers::kMaxRows)));
        chosen = std::ranges::count_if(tiers.service.routed.uses, [](int32_t uses) { return uses > 0; });
        CHECK((chosen > 36 && tiers.streamer.reader.tickets - turns == chosen));
    }
    tiers.looks_ahead = true;
    REQUIRE_OK(rig_call(tiers.rig, tiers.call(0, Tiers::kMaxRows)));
    CHECK(tiers.streamer.experts.fresh > 16);
}

TEST_CASE("a run starts with the last one's hot experts") {
    Tiers first(0, 16), second(0, 16), cold(0, 16);
    const std::string path = first.files.path + "/new/heat";
    first.run(50);
    REQUIRE_OK(save_heat(first.service.layers, path));
    REQUIRE(load_heat(second.service.layers, path));
    ram_cache_warm(second.streamer.experts);
    for (const RamSlot& slot : second.streamer.experts.slots)
        REQUIRE_OK(read_wait(second.streamer.reader, slot.read));
    second.replay = cold.replay = first.replay;
    CHECK((second.run(2) == cold.run(2)));
    CHECK(second.share(&Traffic::ram) > cold.share(&Traffic::ram) + 0.25);

    REQUIRE_OK(write_file(path, "spillway heat 1\n" + std::string(768, '\xff')));
    CHECK_FALSE(load_heat(second.service.layers, path));
}

}  // namespace spillway
