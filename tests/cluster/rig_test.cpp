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
    CHECK((sh("spillway plan") == 2 && sh.said("needs a MODEL")));
}

}  // namespace spillway
