// Whole models whose weights are not mapped, or are re-encoded, and files that fail under them.
#include <linux/magic.h>
#include <sys/vfs.h>

#include "base/os.h"
#include "bench/calibration.h"
#include "engine/asking.h"
#include "engine/streamed.h"
#include "format/quantize.h"
#include "store/scattered.h"

namespace spillway {

constexpr const char* kModels[] = {"kimi_k3", "glm5",         "deepseek_v4", "granitemoe",
                                   "llama",   "deepseek_v41", "hy_v4",       "qwen4_exp"};

TEST_CASE(
    "logits do not depend on how much of a model is in RAM, even as steps and state take turns with it") {
    const Tokens tokens = random_tokens(1, 200);
    int64_t regained = 0;
    const auto run = [&](Runner& runner) {  // short steps, a long one, and short ones again
        Sequence sequence;
        REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
        runner.feed(sequence, std::span(tokens).first(2), 1);
        runner.feed(sequence, std::span(tokens).subspan(2, tokens.size() - 8), 200);
        const auto held = [&] {
            return runner.engine.runtime.streamer.trunk.kept +
                   std::ssize(runner.engine.runtime.streamer.experts.slots);
        };
        const int64_t held_when_long = held();
        Logits logits = runner.feed(sequence, std::span(tokens).last(6), 1);
        regained += held() - held_when_long;
        return logits;
    };
    for (const char* name : kModels) {
        const Synthetic model(fixture(name));
        Runner runner(model.path, {.context = 200});
        const Logits want = run(runner);
        for (const double share : {0.0, 0.3, 1.0}) {
            INFO(std::string(name), " with ", share);
            stream(runner, share);
            CHECK((run(runner) == want));
            const Streamer& streamer = runner.engine.runtime.streamer;
            const Division least =
                divide_room(runner.engine.plan.streaming, runner.engine.plan.streaming.step_bytes);
            CHECK((streamer.trunk.kept == least.kept_entries &&
                   std::ssize(streamer.experts.slots) == least.slots));
        }
    }
    CHECK(regained > 0);
}

TEST_CASE("a draft head drafts the same when its weights are streamed") {
    for (const char* name : {"glm5", "deepseek_v4", "drafts/dspark.json"}) {
        const Synthetic model(fixture(name), {.seed = 1, .draft_head = true});
        Runner runner(model.path, {.context = kPageRows, .drafts = 3});
        Asked request(random_tokens(1, 20), 12);
        request.vocab = 3;
        const Tokens want = answer_alone(runner.engine, request);
        const int64_t accepted = request.statistics.accepted;
        for (const double share : {0.0, 0.5}) {
            stream(runner, share);
            CHECK((answer_alone(runner.engine, request) == want && request.statistics.accepted == accepted));
        }
    }
}

TEST_CASE("the next layer's router reads ahead, and a hash layer's table does so exactly") {
    const TempFolder shape;
    std::string config = contents(fixture("deepseek_v4/config.json"));
    const std::string_view key = R"("num_hash_layers": )";
    config.at(config.find(key) + key.size()) = '3';
    REQUIRE_OK(write_file(shape.path + "/config.json", config));
    const Synthetic model(shape.path + "/config.json", {.experts = 32});
    Runner runner(model.path, {.context = 64});
    stream(runner, 1);
    runner.logits(random_tokens(1, 1), 1);
    const ExpertService& service = runner.engine.runtime.experts;
    int64_t checked = 0;
    for (int64_t i = 0; i < std::ssize(service.groups); i++) {
        const ExpertGroup& group = service.groups[i];
        if (!group.is_routed || !runner.engine.plan.profile.routers[group.layer].table) continue;
        for (int64_t id = 0; id < 32; id++) {
            const RamSlot* slot = slot_of(service.streamer->experts, i, id);
            CHECK((service.layers[i].heat[id] > 0 ? slot && slot->prefetched : !slot));
            checked++;
        }
    }
    CHECK((checked > 0 && service.counts.traffic.prefetched > 0));
}

TEST_CASE("a shard that shrinks fails the request and is named, and once it is whole the next one works") {
    const Synthetic model(fixture("glm5"));
    const Tokens tokens = random_tokens(1, 20);
    Runner runner(model.path, {.context = 64});
    const Logits want = runner.logits(tokens, 20);
    const std::string path = runner.model.checkpoint.shards[2].file.path;
    std::string whole;
    REQUIRE_OK(read_file(path, &whole));
    for (const double share : {-1.0, 0.0, 1.0}) {
        if (share >= 0) stream(runner, share);
        for (const size_t bytes : {whole.size() / 4, whole.size() - 1}) {
            INFO("share ", share, ", ", bytes, " bytes");
            Sequence sequence;
            REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
            std::filesystem::resize_file(path, bytes);
            const Feed feed = {&sequence, tokens};
            Tensor logits;
            CHECK_FAILS(engine_step(runner.engine, {&feed, 1}, &logits), path + " has shrunk");
            Scattered::overwrite(path, whole);
            CHECK((runner.feed(sequence, tokens, 20) == want));
        }
    }
}

TEST_CASE("the drive's rate is measured on the drive, even for a file that was just written") {
    const Synthetic model(fixture("llama"));
    const TempFolder cache;
    struct statfs filesystem;
    REQUIRE(statfs(cache.path.c_str(), &filesystem) == 0);
    if (filesystem.f_type == TMPFS_MAGIC) return;  // there is no drive
    Runner runner(model.path, {.context = 64});
    Plan plan = runner.engine.plan;
    plan.token_experts.disk = 1;
    const int64_t before_bytes = disk_read_bytes();
    Rates rates;
    REQUIRE_OK(calibrate(runner.machine, runner.model, plan, cache.path, Recall::afresh, {}, &rates));
    const double least_bytes = std::min(rates.disk / 2, 2e9);  // the probe ends after a second, or 2 GiB
    CHECK((rates.disk > 0 && double(disk_read_bytes() - before_bytes) > least_bytes));
}

static double quantization_error(Format format, const Weight& from) {
    std::vector<uint8_t> codes(code_bytes(format, from.cols)), scales(scale_bytes(format, from.cols));
    quantize_row(from, 0, format, codes.data(), scales.data());
    std::vector<float> got;
    Doubles want;
    for (int64_t col = 0; col < from.cols; col++) {
        got.push_back(weight_at({format, codes.data(), scales.data(), 1, from.cols}, 0, col));
        want.push_back(weight_at(from, 0, col));
    }
    return error(got.data(), want);
}

TEST_CASE("q8 and q4 lose less than even steps up to the largest value would, at any magnitude") {
    std::vector<float> values(8191);
    const Weight w = {Format::f32, reinterpret_cast<const uint8_t*>(values.data()), nullptr, 1,
                      std::ssize(values)};
    for (const double deviation : {1e-12, 0.02, 1e12}) {
        for (size_t i = 0; i < values.size(); i++)
            values[i] = float(deviation * std::sqrt(-2 * std::log(1 - random_unit(1, i))) *
                              std::cos(2 * M_PI * random_unit(2, i)));
        CHECK(quantization_error(Format::q8, w) < 0.0052);  // such steps give 0.0054
        CHECK(quantization_error(Format::q4, w) < 0.078);   // and 0.086
    }
    std::ranges::fill(values, 0);
    CHECK(quantization_error(Format::q4, w) == 0);
    values[40] = NAN;
    uint8_t codes[8191], scales[512];
    quantize_row(w, 0, Format::q8, codes, scales);
    CHECK(std::isnan(weight_at({Format::q8, codes, scales, 1, w.cols}, 0, 33)));
}

struct Recoded {
    Model model;
    Status status;

    Recoded(const std::string& folder, const std::string& cache, const WeightFormats& formats,
            int64_t stop_after_bytes = INT64_MAX)
        : left_bytes(stop_after_bytes) {
        Lab lab(2);
        REQUIRE_OK(open_model(folder, &model, {}, formats));
        const Monitor monitor = {&cancel, this,
                                 [](void* self, std::string_view, int64_t done, int64_t, Unit) {
                                     Recoded& r = *static_cast<Recoded*>(self);
                                     r.cancel = (r.encoded_bytes = done) > r.left_bytes;
                                 }};
        status = open_recoded(model.recoding, cache, lab.pool, monitor, model.checkpoint);
    }

    int64_t left_bytes, encoded_bytes = 0;
    std::atomic<bool> cancel = false;
};

TEST_CASE(
    "weights are encoded once, after an interruption from where it stopped, and again if their shard "
    "changes") {
    const Synthetic model(fixture("glm5"));
    const TempFolder cache, other_cache;
    const WeightFormats formats = {Format::q4, Format::q4};
    const int64_t all_bytes = Recoded(model.path, other_cache.path, formats).encoded_bytes;
    CHECK(Recoded(model.path, cache.path, formats, all_bytes / 2).status.outcome == Outcome::cancelled);
    REQUIRE_OK(write_file(cache.path + "/killed.q4.1.tmp", "half"));
    const Recoded resumed(model.path, cache.path, formats);
    CHECK((resumed.status.ok() && resumed.encoded_bytes > 0 && resumed.encoded_bytes < all_bytes * 3 / 4));
    for (const auto& entry : std::filesystem::directory_iterator(cache.path)) {
        if (entry.path().extension() == ".stamp") continue;
        std::string made, want;
        REQUIRE_OK(read_file(entry.path(), &made));
        REQUIRE_OK(read_file(other_cache.path / entry.path().filename(), &want));
        CHECK((made == want));
    }
    CHECK(Recoded(model.path, cache.path, formats).encoded_bytes == 0);

    const std::string shard = resumed.model.checkpoint.shards[1].file.path;
    std::filesystem::last_write_time(shard,
                                     std::filesystem::last_write_time(shard) + std::chrono::seconds(1));
    const Recoded changed(model.path, cache.path, formats);
    CHECK((changed.status.ok() && changed.encoded_bytes > 0 && changed.encoded_bytes < all_bytes / 2));
    CHECK_FAILS(Recoded(model.path, "/dev/null/cache", formats).status, "cannot create");
}

TEST_CASE("re-encoded models stay close, mapped or streamed, and their routers stay as they are") {
    const Tokens tokens = random_tokens(1, 20);
    for (const char* name : kModels) {
        const Synthetic model(fixture(name));
        const TempFolder cache;
        Runner native(model.path, {.exact = true, .context = 64});
        double bound = 0.6;  // unrelated logits would be off by 1.4
        for (const Format format : {Format::q4, Format::q8}) {
            INFO(std::string(name), " format ", int(format));
            Runner runner(model.path, {.exact = true, .context = 64, .formats = {format, format}}, {}, {},
                          cache.path);
            const Logits mapped = runner.logits(tokens, 20);
            const double median = errors(mapped, native.logits(tokens, 20))[tokens.size() / 2];
            CHECK(median > 0);
            CHECK(median < std::exchange(bound, median / 5));  // q8's weights are 15 times closer
            CHECK(runner.model.weight_bytes < native.model.weight_bytes);
            for (const Router& router : runner.engine.plan.profile.routers)
                CHECK_FALSE(has_groups(router.matrix.format));
            stream(runner, 0.1);
            CHECK((runner.logits(tokens, 20) == mapped));
        }
    }
}

}  // namespace spillway
