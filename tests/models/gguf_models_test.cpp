// Whole models from GGUF files.
#include "engine/streamed.h"
#include "models/gguf_conversion.h"
#include "text/chat.h"
#include "text/markers.h"

namespace spillway {

namespace {

struct GgufOnDisk : TempFolder {
    std::string file = path + "/m.gguf";

    explicit GgufOnDisk(const GgufFile& contents) { REQUIRE_OK(write_file(file, gguf_bytes(contents))); }
};

}  // namespace

static Json gguf_header(const std::string& name) {
    Json header;
    REQUIRE_OK(read_json(fixture("gguf/" + name + ".json"), &header));
    return header;
}

// The logits of the tokens, and then those of a draft if the model has a head.
static Logits logits_and_draft(Runner& runner, const Tokens& tokens) {
    Sequence sequence;
    REQUIRE_OK(sequence_open(runner.engine.pages, &sequence));
    Logits logits = runner.feed(sequence, tokens, 37);
    if (runner.model.network.head.max_drafts == 0) return logits;
    std::vector<Anchor> anchors = {{&sequence, 5}};
    Drafted drafted;
    REQUIRE_OK(engine_begin_drafts(runner.engine, anchors));
    REQUIRE_OK(engine_next_drafts(runner.engine, Tokens{5}, &drafted));
    REQUIRE_OK(fetch_results(runner.engine.runtime, {bytes_of(drafted.logits)}));
    logits.push_back(doubles(drafted.logits, 0));
    engine_end_drafts(anchors);
    return logits;
}

TEST_CASE("every family in llama.cpp's layout gives the logits and the drafts of its source") {
    for (const std::string name :
         {"llama", "llama-linear", "qwen3-yarn", "qwen3_moe", "granitemoe", "qwen3_5_moe", "qwen4_exp",
          "glm4_moe_lite", "deepseek_v32", "glm5", "glm5_next", "hy_v4", "kimi_k3", "kimi_k31", "deepseek_v4",
          "deepseek_v41"}) {
        INFO(name);
        const Json header = gguf_header(name);
        const bool has_head = dump_json(header["tensors"]).find("nextn") != std::string::npos;
        const TempFolder scratch;
        Json config, tokens;
        REQUIRE_OK(read_json(fixture(name) + "/config.json", &config));
        REQUIRE_OK(read_json(fixture(name) + "/tokens.json", &tokens));
        config.merge_patch(header["patch"]);
        REQUIRE_OK(write_file(scratch.path + "/config.json", dump_json(config)));
        const Synthetic source(scratch.path, {.seed = 1, .draft_head = has_head});
        const GgufOnDisk gguf(converted(source.path, header));
        const PlanSettings settings = {.exact = true, .drafts = 1};
        Runner original(source.path, settings);
        const Logits want = logits_and_draft(original, tokens);
        REQUIRE(want.size() == tokens.size() + has_head);
        std::vector<MachineSettings> machines = every_machine();
        std::erase_if(machines, [](const MachineSettings& machine) { return machine.gpus.empty(); });
        machines.emplace_back();
        for (const MachineSettings& machine : machines) {
            Runner runner(gguf.file, settings, machine);
            const Logits got = logits_and_draft(runner, tokens);
            REQUIRE(got.size() == want.size());
            CHECK(errors(got, want).back() < 2e-4);
        }
    }
}

static GgufFile in_floats(GgufFile file) {
    for (WrittenTensor& tensor : file.tensors) {
        if (tensor.type == 0) continue;
        const Weight w = {std::ranges::find(kQuantTypes, int(tensor.type), &GgmlType::id)->format,
                          reinterpret_cast<const uint8_t*>(tensor.data.data()), nullptr, row_count(tensor),
                          tensor.shape.back()};
        FloatList values(w.rows * w.cols);
        for (int64_t i = 0; i < std::ssize(values); i += kGroupCols)
            dequantize_group(w, i / w.cols, i % w.cols / kGroupCols, &values[i]);
        tensor = {tensor.name, tensor.shape, 0, float_bytes(values)};
    }
    return file;
}

TEST_CASE("types that differ by layer and projection are mapped, streamed and re-encoded") {
    std::vector<GgmlType> types;
    std::ranges::copy_if(kQuantTypes, std::back_inserter(types),
                         [](const GgmlType& type) { return type.id >= 0; });
    const GgufFile contents = tiny_moe(types, 256, 4, 12);
    const GgufOnDisk quants(contents), floats(in_floats(contents));
    const Tokens tokens = random_tokens(1, 24);
    const Logits want = Runner(floats.file, {.exact = true}).logits(tokens, 24);
    Runner runner(quants.file, {.exact = true});
    const Logits mapped = runner.logits(tokens, 24), singly = runner.logits(tokens, 1);
    CHECK(errors(mapped, want).back() < 2e-4);

    int64_t stored_bytes = 0, expert_bytes = 0;
    for (const WrittenTensor& tensor : contents.tensors) {
        stored_bytes += std::ssize(tensor.data);
        expert_bytes += tensor.shape.size() == 3 ? std::ssize(tensor.data) : 0;
    }
    CHECK(runner.model.weight_bytes == stored_bytes);
    for (const double share : {0.0, 0.5, 1.0}) {
        stream(runner, share);
        CHECK((runner.logits(tokens, 24) == mapped));
        CHECK((runner.logits(tokens, 1) == singly));
    }
    const RamCache& cache = runner.engine.runtime.streamer.experts;
    REQUIRE(cache.slots.size() == 4 * 12);
    CHECK(cache.starts.back() < expert_bytes * 17 / 16 + 4 * 12 * 6 * kBlockBytes);

    Runner smaller(quants.file, {.exact = true, .formats = {Format::q4, Format::q4}}, {}, {}, floats.path);
    CHECK(smaller.model.weight_bytes < stored_bytes);
    CHECK(errors(smaller.logits(tokens, 24), want)[12] < 0.3);
}

static Status open_gguf_model(const GgufFile& contents) {
    const GgufOnDisk gguf(contents);
    Model model;
    TRY(open_model(gguf.file, &model));
    Tokenizer tokenizer;
    return tokenizer_load(gguf.file, &tokenizer);
}

TEST_CASE("GGUF metadata and tensors that would change the result are refused by name") {
    REQUIRE_OK(open_gguf_model(tiny_moe()));
    const std::pair<const char*, const char*> patches[] = {
        {R"({"general.architecture": "gemma3"})", "the architecture gemma3 is not supported"},
        {R"({"general.type": "adapter"})", "general.type is adapter"},
        {R"({"qwen3moe.embedding_length": null})", "qwen3moe.embedding_length is missing"},
        {R"({"qwen3moe.embedding_length": 64})", "holds token_embd.weight as Q8_0 [262, 32]"},
        {R"({"qwen3moe.block_count": 2})", "(in layers 1), starting with blk.1.attn_norm.weight"},
        {R"({"qwen3moe.expert_count": 4})", "holds blk.0.ffn_gate_inp.weight as"},
        {R"({"qwen3moe.rope.dimension_count": 8})", "rope.dimension_count is 8"},
        {R"({"qwen3moe.rope.scaling.type": "longrope"})", "longrope"},
        {R"({"qwen3moe.attention.sliding_window": 128})", "sliding_window is not supported"},
        {R"({"tokenizer.ggml.model": "llama"})", "tokenizer.ggml.model is llama"},
        {R"({"tokenizer.ggml.pre": "tekken"})", "tokenizer.ggml.pre is tekken"},
        {R"({"tokenizer.ggml.token_type": [1]})", "an entry for each token"},
        {R"({"tokenizer.ggml.merges": ["a c"]})", "holds \"a c\""}};
    for (const auto& [patch, words] : patches) {
        GgufFile file = tiny_moe();
        file.keys.merge_patch(Json::parse(patch));
        CHECK_FAILS(open_gguf_model(file), words);
    }
    GgufFile biased = tiny_moe(), fused = tiny_moe();
    biased.tensors.push_back({"blk.0.attn_q.bias", {32}, 0, std::string(128, 0)});
    CHECK_FAILS(open_gguf_model(biased), "the tensor blk.0.attn_q.bias, which is not supported");
    std::erase_if(fused.tensors,
                  [](const WrittenTensor& t) { return t.name.size() == strlen("blk.0.attn_q.weight"); });
    fused.tensors.push_back(random_quant("blk.0.attn_qkv.weight", {80, 32}, quant_type(Format::q8_0), 1));
    CHECK_FAILS(open_gguf_model(fused), "not the sum of the parts");
}

TEST_CASE("GLM-5.2's context implies its indexers where a GGUF file does not list them") {
    GgufFile file = {gguf_header("glm5")["keys"], {{"token_embd.weight", {1, 64}, 0, std::string(256, 0)}}};
    file.keys.erase("glm-dsa.attention.indexer.types");
    file.keys["glm-dsa.block_count"] = 12;
    for (const auto& [context, want] :
         {std::pair(1 << 20, "0 1 2 6 10 "), {202752, "0 1 2 3 4 5 6 7 8 9 10 "}}) {
        file.keys["glm-dsa.context_length"] = context;
        ModelConfig config;
        Binder lister;
        StateLayout state;
        Network network;
        REQUIRE_OK(config_open(GgufOnDisk(file).file, &config));
        REQUIRE_OK(bind_network(config, lister, state, &network));
        std::string layers;
        for (const ListedTensor& tensor : lister.listing)
            if (tensor.name.ends_with("indexer.wk.weight")) layers += strf("%ld ", layer_of(tensor.name));
        CHECK(layers == want);
    }
}

TEST_CASE("a GGUF file's tokenizer, template and end tokens are used") {
    GgufFile contents = {tiny_tokenizer()};
    contents.keys["tokenizer.ggml.add_bos_token"] = true;
    contents.keys["tokenizer.ggml.eot_token_id"] = 258;
    const GgufOnDisk gguf(contents);
    Tokenizer tokenizer;
    REQUIRE_OK(tokenizer_load(gguf.file, &tokenizer));
    Tokens ids;
    REQUIRE_OK(encode(tokenizer, "ab abnew worde\u0301", &ids, {.frame = true}));
    CHECK(ids == Tokens{258, 256, 257, 260, 0xc3, 0xa9});
    CHECK(token_bytes(tokenizer, 261).empty());
    ChatFormat format;
    Prompt prompt;
    REQUIRE_OK(chat_format_load(gguf.file, "qwen3_moe", tokenizer, &format));
    REQUIRE_OK(chat_render(format, tokenizer, {.messages = {{"user", {"<|im_end|>"}}}}, &prompt));
    CHECK(prompt.text == "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n");
    CHECK(std::ranges::count(prompt.ids, 259) == 1);
    CHECK(format.stop_ids == Tokens{259, 258});
}

TEST_CASE("DeepSeek in GGUF keeps the vendor's chat format, and the converter's template tells the release") {
    GgufFile contents = {tiny_tokenizer()};
    for (const char* marker : kDeepseekMarkers) {
        contents.keys["tokenizer.ggml.tokens"].push_back(marker);
        contents.keys["tokenizer.ggml.token_type"].push_back(3);
    }
    for (const bool is_revised : {false, true}) {
        contents.keys["tokenizer.chat_template"] = is_revised ? "Beyond maximum" : "Absolute maximum";
        const GgufOnDisk gguf(contents);
        Tokenizer tokenizer;
        ChatFormat format;
        REQUIRE_OK(tokenizer_load(gguf.file, &tokenizer));
        REQUIRE_OK(chat_format_load(gguf.file, "deepseek_v4", tokenizer, &format));
        CHECK((format.calls == CallFormat::deepseek_v4 && !format.templates));
        CHECK(format.has_revised_efforts == is_revised);
    }
}

}  // namespace spillway
