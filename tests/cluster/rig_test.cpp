// Shares and speeds, on machines that are only described.
#include <nlohmann/json.hpp>

#include "app/shell.h"
#include "base/json.h"

namespace spillway {

static Json plan_on(const std::string& rig) {
    Shell sh;
    REQUIRE_MESSAGE(sh("spillway plan deepseek-v4-flash --context 4096 --json --rig " + rig) == 0, sh.err);
    return Json::parse(sh.out);
}

TEST_CASE("shares follow the ranks' memory first, and then their rates") {
    const Json tight = plan_on("ram=48G@50,ram=32G@400,ram=96G@50");
    for (const Json& rank : tight["ranks"]) CHECK(rank["experts"]["disk_bytes"] == 0);
    CHECK(tight["ranks"][2]["share"] > 2 * tight["ranks"][1]["share"].get<double>());

    const Json roomy = plan_on("ram=256G@50,count=2,ram=256G@150,link=100");
    const auto share = [&](int rank) { return roomy["ranks"][rank]["share"].get<double>(); };
    CHECK(share(0) + share(1) + share(2) == doctest::Approx(1));
    CHECK(share(2) / share(1) == doctest::Approx(3).epsilon(0.05));
    CHECK(share(0) < share(1));  // it has the shared expert too

    const Json small = plan_on("ram=256G@50,ram=64M@50");
    CHECK((small["fits"] == false && small["reason"].get<std::string>().starts_with("rank 1 needs")));
}

TEST_CASE("a rig's speed follows its machines and their link") {
    const auto decode_seconds = [](const std::string& rig) {
        return 1 / plan_on(rig)["expected_decode_tok_s"].get<double>();
    };
    CHECK(decode_seconds("ram=96G@50,drive=1,count=2") < decode_seconds("ram=96G@50,drive=1"));
    constexpr double kLayers = 43;
    const std::string all_remote = "ram=256G@50,count=2,ping=";
    CHECK(decode_seconds(all_remote + "3 --shares 0,1") - decode_seconds(all_remote + "1 --shares 0,1") ==
          doctest::Approx(kLayers * 2e-3).epsilon(1e-4));

    const Json with_gpu = plan_on("ram=256G@50,gpu=24G@1000"), without = plan_on("ram=256G@50");
    CHECK((with_gpu["gpu_layers"] == kLayers && with_gpu["vram_bytes"] <= int64_t(24) << 30));
    for (const char* key : {"expected_decode_tok_s", "expected_prefill_tok_s"})
        CHECK(with_gpu[key] > without[key]);
}

TEST_CASE("a rig that is described wrongly is refused by its key") {
    Shell sh;
    for (const auto& [rig, words] : {std::pair("ram=8G", "\"ram\" must be a size and a rate"),
                                     {"ram=8G@50,drive=0", "\"drive\" must be a number"},
                                     {"ram=8G@50,cores=4", "\"cores\" is none of"},
                                     {"gpu=8G@500", "must give the RAM"},
                                     {"ram=8G@50 --shares 1,1", "of which there is 1"}})
        CHECK_MESSAGE((sh(std::string("spillway plan kimi-k3 --rig ") + rig) == 2 && sh.said(words)), sh.err);
}

static double prompt_seconds(const std::string& rig) { return plan_on(rig)["expected_prompt_s"]; }

TEST_CASE("a prompt takes as long as its slowest tier") {
    // One step, which reads nearly all the experts that a tier lacks.
    const Json streamed = plan_on("ram=32G@1000,drive=0.1,cpu-tflops=100 --step 4096 --draft off");
    CHECK(streamed["prompt_tokens"] == 4096);
    CHECK(double(streamed["expected_prompt_s"]) ==
          doctest::Approx(double(streamed["experts"]["disk_bytes"]) / 0.1e9).epsilon(0.01));
    CHECK(double(streamed["expected_prefill_tok_s"]) * double(streamed["expected_prompt_s"]) ==
          doctest::Approx(4096));

    const Json uploaded = plan_on("ram=256G@50,gpu=24G@1000,bus=0.1 --draft off");
    CHECK(double(uploaded["expected_prompt_s"]) ==
          doctest::Approx(double(uploaded["experts"]["ram_bytes"]) / 0.1e9).epsilon(0.01));

    CHECK(prompt_seconds("ram=256G@1000,cpu-tflops=0.01") ==
          doctest::Approx(2 * prompt_seconds("ram=256G@1000,cpu-tflops=0.02")).epsilon(0.01));
}

TEST_CASE("a prompt's activations cross the bus too, if a small GPU leaves them in RAM") {
    const auto crossing_seconds = [](const std::string& vram) {
        const Json plan = plan_on("ram=256G@50,bus=0.1,gpu=" + vram + "@1000 --draft off --step 4096");
        return double(plan["expected_prompt_s"]) - double(plan["experts"]["ram_bytes"]) / 0.1e9;
    };
    // In each of the 43 layers, a row's four streams of 4,096 floats cross both ways.
    const double streams_seconds = 43 * 4096.0 * 2 * 4 * 4096 * 4 / 0.1e9;
    CHECK(crossing_seconds("24G") < 0.1 * streams_seconds);
    CHECK(crossing_seconds("9G") > streams_seconds);
}

TEST_CASE("attention makes a long prompt slower, and skipping V4.1's upper layers makes it quicker") {
    Shell sh;
    const auto rate = [&](const char* model, int context) {
        REQUIRE(sh(strf("spillway plan %s --json --rig ram=2000G@500 --context %d", model, context)) == 0);
        return double(Json::parse(sh.out)["expected_prefill_tok_s"]);
    };
    CHECK(rate("glm-4.7-flash", 20000) < 0.5 * rate("glm-4.7-flash", 1024));
    CHECK(rate("deepseek-v4.1-flash", 20000) > 1.2 * rate("deepseek-v4.1-flash", 1024));
}

TEST_CASE("a rig keeps within the options, and unified memory is counted once") {
    constexpr int64_t kGiB = 1 << 30;
    const Json limited = plan_on("ram=256G@50,gpu=24G@1000 --ram 64G --vram 16G --gpu-layers 10");
    CHECK((limited["ram_bytes"] <= 64 * kGiB && limited["vram_bytes"] <= 16 * kGiB));
    CHECK(limited["gpu_layers"] == 10);

    const Json unified = plan_on("unified=100G@200");
    CHECK((unified["gpu_layers"] == 43 && unified["vram_bytes"] > 8 * kGiB));
    CHECK(int64_t(unified["ram_bytes"]) + int64_t(unified["vram_bytes"]) <= 100 * kGiB);
}

TEST_CASE("plan without a model ranks the known ones, as it would plan each") {
    Shell sh;
    REQUIRE_MESSAGE(sh("spillway plan --context 4096 --json --rig ram=8G@50") == 0, sh.err);
    const Json models = Json::parse(sh.out)["models"];
    CHECK(std::ranges::is_sorted(models, std::greater(),
                                 [](const Json& model) { return double(model["expected_decode_tok_s"]); }));
    CHECK(models.back()["fits"] == false);
    const auto v4 = std::ranges::find(models, "deepseek-v4-flash",
                                      [](const Json& model) { return std::string(model["name"]); });
    REQUIRE(v4 != models.end());
    CHECK((*v4)["expected_prompt_s"] == prompt_seconds("ram=8G@50"));
}

}  // namespace spillway
