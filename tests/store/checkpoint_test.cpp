// Missing, short and lying files.
#include "runner.h"

namespace spillway {

static std::string shard_path(const TempFolder& model, int number) {
    return model.path + strf("/model-%05d-of-00006.safetensors", number);
}

static void edit(const std::string& path, const std::string& from, const std::string& to) {
    std::string data = contents(path);
    REQUIRE(data.find(from) != std::string::npos);
    REQUIRE_OK(write_file(path, data.replace(data.find(from), from.size(), to)));
}

static Status open_model(const TempFolder& folder) {
    Model model;
    return open_model(folder.path, &model);
}

static std::string with_length(const std::string& header) {
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

TEST_CASE("every missing or short shard is named at once, with its sizes") {
    const Synthetic model(fixture("kimi_k3"));
    const auto bytes = std::filesystem::file_size(shard_path(model, 3));
    std::filesystem::remove(shard_path(model, 2));
    std::filesystem::resize_file(shard_path(model, 3), bytes - 1);
    std::filesystem::resize_file(shard_path(model, 4), 0);
    CHECK_FAILS(open_model(model), shard_path(model, 2) + " is missing");
    CHECK_FAILS(open_model(model), shard_path(model, 3) + strf(" has %zu of %zu bytes", bytes - 1, bytes));
    CHECK_FAILS(open_model(model), shard_path(model, 4) + " has 0 of");
}

TEST_CASE("a single file of weights goes before an index that was left beside it") {
    const Synthetic model(fixture("llama"));
    REQUIRE_OK(write_file(model.path + "/" + kSingleFile, with_length("{}")));
    Checkpoint checkpoint;
    REQUIRE_OK(checkpoint_open(model.path, &checkpoint));
    CHECK((checkpoint.shards.size() == 1 && checkpoint.by_name.empty()));
}

TEST_CASE("a header that lies is refused, naming the file") {
    const TempFolder folder;
    const std::string path = folder.path + "/model.safetensors";
    const auto entry = [](const char* dtype, const char* shape, const char* offsets) {
        return strf(R"("t":{"dtype":"%s","shape":[%s],"data_offsets":[%s]})", dtype, shape, offsets);
    };
    const std::pair<std::string, const char*> cases[] = {
        {with_length("{" + entry("F32", "3", "0,8") + "}"), "is given 8 bytes, but F32 [3] takes 12"},
        {with_length("{" + entry("U8", "8", "8,0") + "}"), "is given -8 bytes"},
        {with_length("{" + entry("U8", "-8", "0,8") + "}"), "lacks a valid"},
        {with_length("{" + entry("U8", "4294967296,4294967296", "0,0") + "}"), "impossibly large"},
        {with_length("{" + entry("F7", "8", "0,8") + "}"), "unknown dtype F7"},
        {with_length("{" + entry("U8", "8", "0,8") + "," + entry("U8", "8", "4,12") + "}"), "overlaps"},
        {with_length("{" + entry("U8", "8", "900,908") + "}"), "bytes; download"},
        {with_length("[1"), "not a JSON object"},
        {std::string(8, '\xff'), "claims a header"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
    };
    for (const auto& [start, words] : cases) {
        REQUIRE_OK(write_file(path, start + std::string(16, '\0')));
        Checkpoint checkpoint;
        const Status status = checkpoint_open(folder.path, &checkpoint);
        CHECK_FAILS(status, words);
        CHECK_FAILS(status, path);
    }
}

TEST_CASE("tensors must be what the config and the index say") {
    const Synthetic model(fixture("kimi_k3"));
    const std::string config = model.path + "/config.json", index = model.path + "/" + kIndexFile;
    SUBCASE("layers") {
        edit(config, R"("num_hidden_layers": 5)", R"("num_hidden_layers": 8)");
        CHECK_FAILS(open_model(model), "in layers 5-7");
    }
    SUBCASE("shape") {
        edit(config, R"("vocab_size": 512)", R"("vocab_size": 513)");
        CHECK_FAILS(open_model(model),
                    shard_path(model, 6) + " holds language_model.model.embed_tokens.weight as BF16 [512");
    }
    SUBCASE("dtype") {
        edit(shard_path(model, 2), R"("dtype":"U8")", R"("dtype":"I8")");
        CHECK_FAILS(open_model(model), "calls for U8");
    }
    SUBCASE("name") {
        edit(shard_path(model, 2), "w1.weight_scale", "w1.weight_scalo");
        CHECK_FAILS(open_model(model), shard_path(model, 2) + " lacks");
    }
    SUBCASE("a path in the index") {
        edit(index, "model-00001", "../model-00001");
        CHECK_FAILS(open_model(model), "other than a file beside it");
    }
}

TEST_CASE("a header with random damage is loaded or refused, and never read out of bounds") {
    const Synthetic model(fixture("kimi_k3"));
    const std::string whole = contents(shard_path(model, 2));
    int refused = 0;
    for (uint64_t round = 0; round < 100; round++) {
        std::string damaged = whole;
        damaged[random_bits(1, round) % whole.find("}}")] = "0129-,[]\"x"[random_bits(2, round) % 10];
        REQUIRE_OK(write_file(shard_path(model, 2), damaged));
        const Status status = open_model(model);
        if (!status.ok()) CHECK_FAILS(status, shard_path(model, 2));
        refused += !status.ok();
    }
    CHECK(refused > 90);
}

TEST_CASE("weights that are not finite fail the step and name the layer") {
    const Synthetic model(fixture("kimi_k3"));
    std::string shard = contents(shard_path(model, 3));
    std::fill(shard.begin() + int64_t(shard.find("}}")) + 16, shard.end(), '\xff');
    REQUIRE_OK(write_file(shard_path(model, 3), shard));
    Runner runner(model.path);
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    Request request = {.prompt = {1, 2}};
    CHECK_FAILS(generate(scheduler, request), "layer 2 are not finite");
    CHECK(std::ranges::count(runner.engine.pages.references, 1) == 0);  // the state was dropped
}

}  // namespace spillway
