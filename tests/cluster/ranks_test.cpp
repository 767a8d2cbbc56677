// The expert service with other ranks, which are threads here. Their link has tiny messages, so it can be cut
// anywhere within a reply.
#include "base/os.h"
#include "engine/spilling.h"
#include "fake_gpu.h"
#include "runtime/expert_server.h"

namespace spillway {

constexpr int kRanks = 3;

namespace {

using Packet = std::vector<uint8_t>;

struct FakeNetwork {
    std::mutex mutex;
    std::deque<Packet> queues[kRanks][kRanks];   // from, to
    int64_t replies = 0, cut_reply = INT64_MAX;  // of rank 1's messages
    bool reports_cut = true;                     // or else rank 1 just falls silent
    double gap_seconds = 0, due_seconds = 0;     // between rank 1's messages; when its next may arrive
    std::function<void()> on_send;               // of rank 0
};

struct FakeEnd {
    FakeNetwork* network = nullptr;
    int rank = 0;
    Packet sent[kRanks] = {}, received[kRanks] = {};
};

}  // namespace

static Status fake_receive(void* self, int rank, Bytes* message) {
    FakeEnd& end = *static_cast<FakeEnd*>(self);
    FakeNetwork& network = *end.network;
    const std::lock_guard lock(network.mutex);
    std::deque<Packet>& queue = network.queues[rank][end.rank];
    *message = {};
    if (rank == 1 && network.replies == network.cut_reply)
        return network.reports_cut ? fail("it is dead") : Status{};
    if (queue.empty() || (rank == 1 && now_seconds() < network.due_seconds)) return {};
    if (rank == 1) network.due_seconds = now_seconds() + network.gap_seconds;
    network.replies += rank == 1;
    end.received[rank] = std::move(queue.front());
    queue.pop_front();
    *message = end.received[rank];
    return {};
}

constexpr LinkTable kFakeLink = {
    .next_buffer =
        [](void* self, int rank, Bytes* buffer) {
            Packet& packet = static_cast<FakeEnd*>(self)->sent[rank];
            packet.resize(333);
            *buffer = packet;
            return Status{};
        },
    .send =
        [](void* self, int rank, int64_t bytes) {
            FakeEnd& end = *static_cast<FakeEnd*>(self);
            if (end.rank == 0 && end.network->on_send) end.network->on_send();
            const std::lock_guard lock(end.network->mutex);
            end.network->queues[end.rank][rank].emplace_back(end.sent[rank].begin(),
                                                             end.sent[rank].begin() + bytes);
            return Status{};
        },
    .test_sends =
        [](void*, int, bool* have_left) {
            *have_left = true;
            return Status{};
        },
    .receive = fake_receive,
};

namespace {

struct RanksSetup {
    PlanSettings settings = {.context = 64, .step_rows = 40, .max_gpu_experts = 3};
    std::vector<double> shares = {1, 1, 1};
    bool has_gpu = false, others_have_gpus = false;
    int64_t others_ram_bytes = 1 << 30;
    std::string folder_of_1 = {};  // if it has a copy of its own
};

struct ThreadRank {
    FakeGpu gpu;
    Model model;
    Machine machine;
    ExpertServer server;
    std::thread thread;
};

struct ThreeRanks {
    FakeNetwork network;
    FakeEnd ends[kRanks];
    Cluster clusters[kRanks];
    ThreadRank others[kRanks];  // from 1
    std::vector<std::string> notices;
    FakeGpu gpu;
    Runner runner;

    ThreeRanks(const std::string& folder, const RanksSetup& setup)
        : runner(folder, setup.settings, {.threads = 1}) {
        PlanSettings settings = runner.engine.plan.given;
        runner.close();
        if (setup.has_gpu) add_fake_gpu(gpu, runner.machine.devices);
        for (int rank = 0; rank < kRanks; rank++) {
            ends[rank] = {&network, rank};
            clusters[rank].link = {&kFakeLink, &ends[rank], rank,
                                   std::vector<RankIdentity>(kRanks, {"", "here"})};
            list_peers(clusters[rank], {rank == 0 ? 60 : INFINITY});
            settings.ranks.push_back({.ram_bytes = 1 << 30});
        }
        settings.shares = setup.shares;
        runner.machine.cluster = &clusters[0];
        Plan plan;
        REQUIRE_OK(make_plan(runner.model, runner.machine, settings, &plan));
        REQUIRE_OK(
            engine_open(runner.machine, runner.model, plan, collect_notices(&notices), &runner.engine));
        for (int rank = 1; rank < kRanks; rank++)
            open(rank, rank == 1 && !setup.folder_of_1.empty() ? setup.folder_of_1 : folder, setup, plan);
        for (int rank = 1; rank < kRanks; rank++)
            others[rank].thread = std::thread(&ThreeRanks::serve, this, rank);
    }

    void open(int rank, const std::string& folder, const RanksSetup& setup, const Plan& plan) {
        ThreadRank& other = others[rank];
        const PlanSettings& s = plan.settings;
        REQUIRE_OK(open_model(folder, &other.model, state_for(s)));
        REQUIRE_OK(machine_open({.threads = 1}, {}, &other.machine));
        if (setup.others_have_gpus) add_fake_gpu(other.gpu, other.machine.devices);
        REQUIRE_OK(expert_server_open(
            other.machine, other.model, routed_groups(other.model, s.exact),
            {s.exact, s.step_rows, most_short_rows(s), setup.others_ram_bytes, rank, rank_shares(plan)}, {},
            &other.server));
    }

    void serve(int rank) {
        RankChannel& channel = clusters[rank].peers[0].channel;
        Order order = Order::call;
        while (channel_read(channel, bytes_of(&order, 1)).ok() && order == Order::call)
            if (!answer_call(others[rank].server, channel).ok()) return;
    }

    // Afterwards the others' counts may be read.
    void stop() {
        const Order order = Order::text;
        for (int rank = 1; rank < kRanks; rank++) {
            if (!others[rank].thread.joinable()) continue;
            std::ignore = channel_write(peer(rank).channel, bytes_of(&order, 1));
            std::ignore = channel_flush(peer(rank).channel);
            others[rank].thread.join();
        }
    }

    ~ThreeRanks() { stop(); }

    Peer& peer(int rank) { return clusters[0].peers[rank]; }
};

}  // namespace

static Logits logits_of_rank_0(const std::string& folder, RanksSetup setup) {
    setup.shares = {1, 0, 0};
    ThreeRanks ranks(folder, setup);
    Logits logits = prompt_and_answer(ranks.runner);
    REQUIRE(ranks.peer(1).pairs + ranks.peer(2).pairs == 0);
    return logits;
}

TEST_CASE("other ranks change no bit, whatever their shares, caches and GPUs") {
    for (const std::string name : {"kimi_k3", "deepseek_v4", "glm5"}) {
        const Synthetic model(fixture(name), kSpillingShape);
        for (const bool has_gpu : {false, true}) {
            INFO(name, has_gpu ? " with" : " without", " a GPU on rank 0");
            RanksSetup setup = {.has_gpu = has_gpu};
            const Logits want = logits_of_rank_0(model.path, setup);
            Runner alone(model.path, setup.settings);
            if (!has_gpu) CHECK((prompt_and_answer(alone) == want));

            ThreeRanks even(model.path, setup);
            CHECK((prompt_and_answer(even.runner) == want));
            CHECK(
                (even.peer(1).pairs > 0 && even.peer(2).pairs > 0 && counts_of(even.runner).fallbacks == 0));
            REQUIRE_OK(engine_preload(even.runner.engine));
            favour_bus(even.runner);
            CHECK((prompt_and_answer(even.runner) == want));
            stream(even.runner, 0.1);
            CHECK((prompt_and_answer(even.runner) == want));

            setup.shares = {0, 3, 1};
            setup.others_have_gpus = true;
            setup.others_ram_bytes = 0;
            ThreeRanks uneven(model.path, setup);
            for (int run = 0; run < 2; run++) CHECK((prompt_and_answer(uneven.runner) == want));
            uneven.stop();
            const Traffic& traffic = uneven.others[1].server.service.counts.traffic;
            CHECK((traffic.vram > 0 && traffic.drive > 0 && uneven.peer(1).pairs > uneven.peer(2).pairs));
        }
    }
}

TEST_CASE("other ranks start on a prompt's first chunk before the rest is routed, unless they stream") {
    for (const std::string name : {"deepseek_v4", "deepseek_v41", "kimi_k3"}) {
        INFO(name);
        const Synthetic model(fixture(name), {.experts = 16, .seed = 1});
        const RanksSetup setup = {.settings = {.context = 320, .step_rows = 300}};
        Runner alone(model.path, setup.settings);
        ThreeRanks ranks(model.path, setup);
        const OpenCall& call = ranks.runner.engine.runtime.experts.routed;
        std::set<int64_t> early_rows;
        ranks.network.on_send = [&] {
            if (call.is_early) early_rows.insert(call.ready_rows);
        };
        CHECK((prompt_and_answer(ranks.runner, 300) == prompt_and_answer(alone, 300)));
        CHECK(early_rows.contains(kPageRows));
        ranks.network.on_send = {};

        Plan streaming = ranks.runner.engine.plan;
        streaming.ranks[2].experts.disk = 1;
        CHECK(!pipelines_ranks(streaming));

        PlanSettings settings = streaming.given;
        settings.shares = {0, 1, 0};
        settings.ranks[1].ram_bytes = 0;
        REQUIRE(
            make_plan(*ranks.runner.engine.model, *ranks.runner.engine.runtime.machine, settings, &streaming)
                .ok());
        CHECK(streaming.chunk_rows == streaming.settings.step_rows);
    }
}

TEST_CASE("a rank that dies at any point of a reply costs one notice and no bit") {
    const Synthetic model(fixture("kimi_k3"), kSpillingShape);
    for (const bool has_gpu : {false, true}) {
        RanksSetup setup = {.has_gpu = has_gpu};
        setup.settings.chunk_rows = has_gpu ? 0 : 12;
        ThreeRanks whole(model.path, setup);
        const Logits want = prompt_and_answer(whole.runner);
        const int64_t replies = whole.network.replies;
        for (int64_t left = 3; left < replies; left += 1 + std::min(left, replies - left) / 4) {
            INFO("cut ", left, " messages before the end", has_gpu ? ", with a GPU" : "");
            ThreeRanks ranks(model.path, setup);
            if (left % 2 == 0) stream(ranks.runner, 0.1);
            ranks.network.cut_reply = replies - left;
            CHECK((prompt_and_answer(ranks.runner) == want));
            REQUIRE((ranks.peer(1).is_lost && !ranks.peer(2).is_lost));
            CHECK(counts_of(ranks.runner).fallbacks > 0);
            if (left % 2)
                CHECK(ranks.notices ==
                      std::vector<std::string>{"going on without rank 1 on here: it is dead"});

            const int64_t pairs = ranks.peer(2).pairs;
            CHECK((prompt_and_answer(ranks.runner) == want));
            CHECK(ranks.peer(2).pairs - pairs > whole.peer(2).pairs);
        }
    }
}

TEST_CASE("a rank that falls silent is timed out, and one that cannot read its weights says so") {
    const Synthetic model(fixture("glm5"), kSpillingShape), copy(fixture("glm5"), kSpillingShape);
    const Logits want = logits_of_rank_0(model.path, {});
    ThreeRanks silent(model.path, {});
    silent.network.cut_reply = 5;
    silent.network.reports_cut = false;
    silent.peer(1).channel.patience.seconds = 0.2;
    CHECK((prompt_and_answer(silent.runner) == want));
    CHECK(silent.notices ==
          std::vector<std::string>{"going on without rank 1 on here: it did not answer within 0.2 s"});

    ThreeRanks damaged(model.path, {.others_ram_bytes = 0, .folder_of_1 = copy.path});
    for (const Shard& shard : damaged.others[1].model.checkpoint.shards)
        std::filesystem::resize_file(shard.file.path, 8);
    CHECK((prompt_and_answer(damaged.runner) == want));
    REQUIRE(damaged.notices.size() == 1);
    CHECK(damaged.notices[0].starts_with("going on without rank 1 on here: " + copy.path));
}

TEST_CASE("a rank that answers, but takes too long over a token's layer, is timed out") {
    const Synthetic model(fixture("kimi_k3"), kSpillingShape);
    const Tokens tokens = random_tokens(1, 8);
    ThreeRanks slow(model.path, {.shares = {0, 1, 0}});
    const Logits want = slow.runner.logits(tokens, 4);
    slow.network.gap_seconds = 0.1;
    slow.peer(1).channel.patience.seconds = 0.3;
    CHECK((slow.runner.logits(tokens, 4) == want));
    CHECK((slow.peer(1).is_lost && slow.notices.size() == 1));
}

TEST_CASE("the replies to a call that is abandoned do not reach the next") {
    const Synthetic model(fixture("kimi_k3"), kSpillingShape);
    ThreeRanks ranks(model.path, {});
    const Logits want = prompt_and_answer(ranks.runner);
    ExpertService& service = ranks.runner.engine.runtime.experts;
    const ExpertGroup& group = *std::ranges::find_if(service.groups, &ExpertGroup::is_routed);
    const int64_t rows = std::ssize(group.experts) / group.top_k, cols = group.experts[0].gate.cols;
    std::vector<float> x(rows * cols, 1);
    std::vector<int32_t> ids;
    while (std::ssize(ids) < rows * group.top_k) ids.push_back(int32_t(ids.size()));
    REQUIRE_OK(
        begin_call(service, {{}, {x.data(), rows, cols, cols}, group.experts, {}, group.top_k, ids.data()}));
    REQUIRE(service.remote[1].owed_pairs > 0);
    abandon_call(service);
    CHECK((prompt_and_answer(ranks.runner) == want));
    CHECK(ranks.notices.empty());
}

}  // namespace spillway
