// N-gram tables: their hashes against the published models', and their rows through the engine.
#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "fake_gpu.h"
#include "runner.h"
#include "tables/bind.h"
#include "tables/engram.h"
#include "text/encoding.h"

namespace spillway {

static Json ple_config() {
    return {{"vocab_size", 384},       {"eos_token_id", 7},
            {"ngram_size", 3},         {"heads_per_ngram", 3},
            {"ple_embed_dim", 192},    {"ngram_vocab_size_base", 1500},
            {"split_ngram_parts", 12}, {"make_ngram_vocab_size_divisible_by", 24}};
}

static Json engram_config() {
    return {{"vocab_size", 384},       {"engram_layer_ids", {1, 2}}, {"engram_num_embeddings", {434, 606}},
            {"engram_vocab_size", 60}, {"engram_max_ngram_size", 4}, {"engram_n_heads", 2},
            {"engram_head_dim", 32},   {"engram_pad_token_id", 2},   {"engram_compressed_vocab_size", 1}};
}

static std::vector<NgramTable> bind_tables(const Fields& f, Binder& b) {
    const std::string prefixes[] = {"layers.1.ple_embedding.", "layers.2.ple_embedding."};
    return has(f, "ngram_size") ? bind_ple_tables(f, b, prefixes, boolean(f, "is_fp8", true))
                                : bind_engram_tables(f, b);
}

static Status list_tables(const Json& config, std::vector<NgramTable>* tables) {
    Status status;
    Binder binder;
    *tables = bind_tables(fields_of(config, "", &status), binder);
    return status;
}

static Tokens rows_at(const NgramTable& table, const Tokens& tokens, size_t position) {
    Tokens rows(table.heads.size());
    choose_rows(table, std::span(tokens).first(position + 1), rows.data());
    return rows;
}

TEST_CASE("Qwen's n-grams choose the published rows, and stop at an end token") {
    Json config = ple_config();
    config.update({{"vocab_size", 248320},
                   {"eos_token_id", 248044},
                   {"heads_per_ngram", 8},
                   {"ple_embed_dim", 2560},
                   {"ngram_vocab_size_base", 20000000},
                   {"split_ngram_parts", 128},
                   {"make_ngram_vocab_size_divisible_by", 128}});
    std::vector<NgramTable> tables;
    REQUIRE_OK(list_tables(config, &tables));
    CHECK(tables[0].parts[127].rows == 2500012);
    CHECK(tables[1].heads[0].prime > tables[0].heads[15].prime);
    tables[0].multipliers = {23703573157769, 20109073645365, 8052911324071};
    const Tokens tokens = {248045, 846,  198,  0,  248319, 248046, 198,
                           248044, 9419, 1814, 11, 248044, 248044, 13};
    const int32_t known[][3] = {{0, 13981229, 312970430}, {4, 17035305, 316782328}, {7, 16849591, 306260765},
                                {8, 6783314, 304278145},  {9, 13651586, 302012296}, {12, 9663979, 300986548}};
    for (const auto& [position, first, last] : known) {
        CHECK(rows_at(tables[0], tokens, position).front() == first);
        CHECK(rows_at(tables[0], tokens, position).back() == last);
    }
}

TEST_CASE("Engram has the published multipliers, primes and rows") {
    Json config = engram_config();
    config.update({{"engram_layer_ids", {1, 14}},
                   {"engram_num_embeddings", {384006168, 384016682}},
                   {"engram_vocab_size", 16000000},
                   {"engram_n_heads", 8},
                   {"engram_compressed_vocab_size", 99092}});
    std::vector<NgramTable> tables;
    REQUIRE_OK(list_tables(config, &tables));
    CHECK(tables[0].multipliers ==
          std::vector<uint64_t>{76632096046245, 4839876093313, 35959672319349, 73987337458391});
    const Tokens classes = {0, 237, 5095, 251, 7208};
    CHECK(rows_at(tables[1], classes, 0)[16] == 261362261);
    CHECK(rows_at(tables[1], classes, 4)[0] == 1850933);
    CHECK(rows_at(tables[1], classes, 4)[16] == 271454662);

    config["engram_num_embeddings"][1] = 384016683;
    CHECK_FAILS(list_tables(config, &tables), "whose primes add up to 384016682");
}

TEST_CASE("tokens that differ only in case, accents or blanks share a class") {
    const std::vector<std::vector<std::string>> classes = {{"cafe", " Café", "CAFE\u0301\n", "ｃａｆｅ"},
                                                           {" ", "\n\n", "\t \r"},
                                                           {"a b", "A \n B"},
                                                           {"\u0301"},
                                                           {"\u0302"},
                                                           {"\u00b7", "\xb7"},
                                                           {"\u0915", "\u0915\u093e"},
                                                           {"\xe2\x82"}};
    Json vocab = Json::object();
    for (int byte = 0; byte < 256; byte++) vocab[to_byte_level(std::string(1, char(byte)))] = byte;
    for (const std::vector<std::string>& tokens : classes)
        for (const std::string& token : tokens) vocab.emplace(to_byte_level(token), vocab.size());
    const Json byte_level = {{"type", "ByteLevel"}, {"add_prefix_space", false}};
    const TempFolder folder;
    REQUIRE_OK(
        write_file(folder.path + "/tokenizer.json",
                   dump_json({{"pre_tokenizer", byte_level},
                              {"decoder", byte_level},
                              {"model", {{"type", "BPE"}, {"vocab", vocab}, {"merges", Json::array()}}}})));
    Tokens found;
    int64_t count = 0;
    REQUIRE_OK(token_classes(folder.path, &found, &count));
    const auto class_of = [&](const std::string& token) { return found.at(vocab[to_byte_level(token)]); };
    std::set<int32_t> distinct;
    for (const std::vector<std::string>& tokens : classes) {
        distinct.insert(class_of(tokens[0]));
        for (const std::string& token : tokens) CHECK_MESSAGE(class_of(token) == class_of(tokens[0]), token);
    }
    CHECK(distinct.size() == classes.size());
    CHECK(count == std::ranges::max(found) + 1);
}

// ---- A family whose logits are the rows of its two tables, which its second and third layers look up.

struct LookupWeights {
    struct {
        int64_t vocab = 384, layers = 3, max_context = 4096;
    } config;
    Weight embedding, matrix;
    std::vector<NgramTable> tables;
};

static Tensor lookup_forward(Step& s, const LookupWeights& w) {
    const Tensor h = linear(s, embed(s, w.embedding), w.matrix);
    for (int64_t i = 0; const NgramTable& table : w.tables) {
        const Scope scope(s);
        const int64_t cols = lookup_cols(table);
        begin_layer(s, i + 1);
        assign(s, columns(h, i++ * cols, cols), look_up(s, table, cols));
    }
    return pick_outputs(s, h);
}

static void bind_lookups(const Fields& config, Binder& b, StateLayout&, Network* network) {
    adopt<LookupWeights, lookup_forward>(
        network,
        {{}, bind_matrix(b, "embed", {384, 32}), bind_matrix(b, "up", {384, 32}), bind_tables(config, b)});
}

constexpr Family kLookups = {
    .name = "lookups", .bind = bind_lookups, .resize = [](Json&, int64_t, int64_t) { return Status{}; }};

struct LookupRig : TempFolder {
    ModelConfig config;
    Model model;
    FakeGpu gpu;
    Machine machine;
    Engine engine;
    Sequence sequences[2];

    LookupRig(const Json& json, int64_t gpu_layers) {
        config = {{new Json(json), [](Json* p) { delete p; }}, "config", &kLookups, "lookups"};
        int64_t vocab = 0;
        REQUIRE_OK(machine_open({.threads = 2}, {}, &machine));
        REQUIRE_OK(write_synthetic_model(machine.pool, config, {.seed = 1}, path, {}, &vocab));
        REQUIRE_OK(model_open(config, path, {.speculative_rows = 4}, &model));
        if (gpu_layers > 0) add_fake_gpu(gpu, machine.devices);
        Plan plan;
        REQUIRE_OK(make_plan(model, machine,
                             {.step_rows = 96,
                              .sequences = 2,
                              .all_logits = true,
                              .max_gpu_layers = gpu_layers,
                              .chunk_rows = 40,
                              .ngram_tokens = 0},
                             &plan));
        REQUIRE(spillway::gpu_layers(plan) == gpu_layers);
        REQUIRE_OK(engine_open(machine, model, plan, {}, &engine));
        for (Sequence& sequence : sequences) REQUIRE_OK(sequence_open(engine.pages, &sequence));
    }

    // From the mapping.
    std::vector<float> stored_rows(const Tokens& tokens, size_t position) const {
        std::vector<float> values;
        for (const NgramTable* table : engine.plan.profile.ngram_tables) {
            for (const int32_t row : rows_at(*table, tokens, position)) {
                const Weight w =
                    weight_rows(table->parts[row / table->parts[0].rows], row % table->parts[0].rows, 1);
                for (int64_t col = 0; col < w.cols; col++)
                    values.push_back(table->scale *
                                     (w.format == Format::fp8 ? e4m3(w.codes[col]) : weight_at(w, 0, col)));
            }
        }
        return values;
    }

    void check_step(std::initializer_list<Feed> feeds) {
        Tensor logits;
        REQUIRE_OK(engine_step(engine, feeds, &logits));
        int64_t row = 0;
        for (const Feed& feed : feeds) {
            const Tokens& tokens = feed.sequence->tokens;
            for (size_t position = tokens.size() - feed.tokens.size(); position < tokens.size(); position++)
                REQUIRE(std::ranges::equal(std::span(row_of(logits, row++), logits.cols),
                                           stored_rows(tokens, position)));
        }
    }
};

TEST_CASE("each token gets its own rows, through chunks, batches, rollback, forks and a full cache") {
    Json in_bf16 = ple_config();
    in_bf16["is_fp8"] = false;
    for (const auto& [config, gpu_layers] : {std::pair(ple_config(), 0),
                                             {ple_config(), 3},
                                             {in_bf16, 2},
                                             {engram_config(), 0},
                                             {engram_config(), 3}}) {
        LookupRig rig(config, gpu_layers);
        auto& [first, second] = rig.sequences;
        Tokens prompt = random_tokens(3, 600);
        prompt[95] = prompt[200] = 7;
        const auto some = [&](size_t from, size_t count) { return std::span(prompt).subspan(from, count); };
        for (size_t done = 0; done < 480; done += 96)
            rig.check_step(
                {{.sequence = &first, .tokens = some(done, 96), .outputs = Outputs::all, .prompt = prompt}});
        rig.check_step({{&first, some(10, 4), Outputs::all, true}, {&second, some(20, 1), Outputs::all}});
        REQUIRE(sequence_rewind(first, 481));
        rig.check_step({{&second, some(30, 60), Outputs::all}, {&first, some(40, 1), Outputs::all}});
        sequence_copy(second, first);
        rig.check_step({{&first, some(50, 2), Outputs::all}, {&second, some(60, 2), Outputs::all}});
        const std::vector<Stage>& stages = rig.engine.runtime.last_pass->plan.stages;
        const auto has_lookup = [](const Stage& stage) {
            return std::ranges::any_of(stage.ops,
                                       [](const Op& op) { return holds_alternative<LookupOp>(op); });
        };
        const bool starts_before_rows =
            std::ranges::find(stages, 0, &Stage::device) < std::ranges::find_if(stages, has_lookup);
        CHECK(starts_before_rows == (gpu_layers == 3));
    }
}

TEST_CASE("a row is read once, and the next step's rows during this one") {
    LookupRig rig(ple_config(), 0);
    const Tokens same(96, 5), prompt = random_tokens(4, 192);
    rig.check_step({{rig.sequences, same, Outputs::all}});
    const int64_t& reads = rig.engine.runtime.ngram_rows.reads;
    CHECK(reads == 2 * (2 * 3 + 3 * 3));  // of two kinds of pair and three kinds of triple
    rig.check_step({{.sequence = rig.sequences + 1,
                     .tokens = std::span(prompt).first(96),
                     .outputs = Outputs::all,
                     .prompt = prompt}});
    const int64_t reads_before = reads;
    rig.check_step({{rig.sequences + 1, std::span(prompt).last(96), Outputs::all}});
    CHECK(reads == reads_before);
    CHECK(rig.engine.plan.ngram_tables.disk > 10 * rig.model.weight_bytes);
    CHECK(rig.engine.plan.trunk.ram == rig.model.weight_bytes);
}

TEST_CASE("a table that cannot be read fails the step with its file's name, and is read again later") {
    LookupRig rig(engram_config(), 0);
    const std::string shard = rig.path + "/model-00002-of-00003.safetensors";
    std::string contents;
    REQUIRE_OK(read_file(shard, &contents));
    REQUIRE(truncate(shard.c_str(), 5000) == 0);
    const Tokens tokens = random_tokens(5, 20);
    const Feed feed = {rig.sequences, tokens, Outputs::all};
    Tensor logits;
    CHECK_FAILS(engine_step(rig.engine, {&feed, 1}, &logits), shard + " has shrunk");
    File file;
    REQUIRE_OK(file_open(shard, O_WRONLY, &file));
    REQUIRE_OK(file_write_at(file, 0, contents));
    rig.check_step({feed});
}

TEST_CASE("Engram refuses a tokenizer with another number of classes, or none") {
    LookupRig rig(engram_config(), 0);
    (*rig.config.json)["engram_compressed_vocab_size"] = 384;
    Model with_other, without;
    CHECK_FAILS(model_open(rig.config, rig.path, {}, &with_other), "but engram_compressed_vocab_size is 384");
    std::filesystem::remove(rig.path + "/tokenizer.json");
    CHECK_FAILS(model_open(rig.config, rig.path, {}, &without), "need the tokenizer");
}

}  // namespace spillway
