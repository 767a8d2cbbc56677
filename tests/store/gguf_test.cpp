// The GGUF container, its split sets, and the names of variants.
#include "store/gguf.h"

#include "store/checkpoint.h"
#include "store/gguf_files.h"
#include "store/gguf_writer.h"
#include "support.h"

namespace spillway {

static Status open_gguf_bytes(const std::string& bytes) {
    const TempFolder folder;
    const std::string path = folder.path + "/m.gguf";
    REQUIRE_OK(write_file(path, bytes));
    Checkpoint checkpoint;
    Status status = checkpoint_open(path, &checkpoint);
    CHECK_MESSAGE((status.ok() || status.message.find(path) != std::string::npos), status.message);
    return status;
}

TEST_CASE("a GGUF file gives its keys, and each type's tensor where it lies") {
    GgufFile file = {{{"general.alignment", 256},
                      {"n", -3},
                      {"x", 0.5},
                      {"s", "text"},
                      {"l", {true, false}},
                      {"tokenizer.ggml.tokens", {"a", "b", "c"}}}};
    for (const GgmlType& type : kQuantTypes)
        if (type.id >= 0) file.tensors.push_back(random_quant(type.name, {2, 3, 512}, type, 1));
    const TempFolder folder;
    const std::string path = folder.path + "/m.gguf";
    REQUIRE_OK(write_file(path, gguf_bytes(file)));
    Shard shard;
    Json metadata;
    REQUIRE_OK(gguf_open(path, GgufLists::all, &shard, &metadata));
    CHECK(metadata == file.keys);
    REQUIRE(shard.tensors.size() == 18);
    CHECK(shard.need_bytes == shard.file_bytes);
    for (size_t i = 0; const StoredTensor& tensor : shard.tensors) {
        CHECK(tensor.dtype == tensor.name);
        CHECK(tensor.shape == Shape{2, 3, 512});
        CHECK(tensor.begin_bytes % 256 == 0);
        CHECK((std::string(shard.mapping.get() + tensor.begin_bytes,
                           shard.mapping.get() + tensor.end_bytes) == file.tensors[i++].data));
    }
    REQUIRE_OK(read_gguf_metadata(path, GgufLists::no_vocabulary, &metadata));
    CHECK(metadata["tokenizer.ggml.tokens"].empty());
    CHECK(metadata["l"].size() == 2);
}

TEST_CASE("a GGUF file that is cut anywhere, or lies in its header, is refused with its name") {
    const GgufFile file = {{{"k", {1, 2}}, {"j", 5}},
                           {{"a", {2, 8}, 0, std::string(64, 0)}, {"b", {32}, 8, std::string(34, 0)}}};
    const std::string whole = gguf_bytes(file);
    REQUIRE_OK(open_gguf_bytes(whole));
    for (size_t bytes = 0; bytes < whole.size(); bytes++)
        CHECK_FAILS(open_gguf_bytes(whole.substr(0, bytes)), strf("has %zu of", bytes));

    const size_t key = whole.find('k'), a = whole.find('a'), b = whole.find('b');
    const auto u64 = raw_bytes<uint64_t>;
    const std::tuple<size_t, std::string, const char*> lies[] = {
        {0, "GGML", "is not a GGUF file"},
        {0, "version https://git-lfs", "Git LFS pointer"},
        {4, raw_bytes(1), "version 1"},
        {4, raw_bytes(3 << 24), "big-endian"},
        {8, u64(UINT64_MAX), "tensors, and the limit is 100000"},
        {16, u64(5000), "keys, and the limit is 4096"},
        {key - 8, u64(1 << 20), "bytes for a name"},
        {key + 1, raw_bytes(13), "unknown value type 13"},
        {key + 1, raw_bytes(8) + u64(UINT64_MAX - 20), "longer than the limit"},
        {key + 5, raw_bytes(9), "array of arrays"},
        {key + 9, u64(uint64_t(1) << 61), "values for an array"},
        {whole.find('j'), "k", "the key k twice"},
        {a + 1, raw_bytes(5), "has 5 dimensions"},
        {a + 5, u64(0), "impossible shape"},
        {a + 5, u64(uint64_t(1) << 32) + u64(uint64_t(1) << 32), "impossible shape"},
        {a + 21, raw_bytes(3), "a in the type Q4_1, which is not supported"},
        {a + 21, raw_bytes(40), "in the type NVFP4"},
        {a + 21, raw_bytes(999), "in the type 999"},
        {b, "a", "tensor a is both in"},
        {b + 13, raw_bytes(12), "rows of 32 values, which the blocks of Q4_K do not divide"},
        {b + 17, u64(32), "overlaps"},
        {b + 17, u64(68), "multiple of 32 bytes"},
        {b + 17, u64(UINT64_MAX - 31), "impossible offset"},
        {b + 17, u64(4096), "download what is named again"}};
    for (const auto& [at, bytes, words] : lies)
        CHECK_FAILS(open_gguf_bytes(std::string(whole).replace(at, bytes.size(), bytes)), words);
    CHECK_FAILS(open_gguf_bytes(gguf_bytes({{{"general.alignment", 24}}})), "must be a power of two");
}

TEST_CASE("a split set is opened whole, and its missing, misnamed or foreign files are named") {
    const TempFolder folder;
    const GgufFile whole = tiny_moe();
    std::vector<GgufFile> files = split_in_three(whole);
    const std::vector<std::string> paths = split_set(folder.path + "/m-00002-of-00003.gguf");
    REQUIRE(paths.size() == 3);
    CHECK(paths[0] == folder.path + "/m-00001-of-00003.gguf");
    size_t tensors = 0;
    const auto open = [&](const std::string& path) {
        Checkpoint checkpoint;
        TRY(checkpoint_open(path, &checkpoint));
        tensors = checkpoint.by_name.size();
        return Status{};
    };
    for (int i = 0; i < 2; i++) REQUIRE_OK(write_file(paths[i], gguf_bytes(files[i])));
    CHECK_FAILS(open(paths[0]), paths[2] + " is missing");
    REQUIRE_OK(write_file(paths[2], gguf_bytes(files[2])));
    REQUIRE_OK(open(paths[0]));
    CHECK(tensors == whole.tensors.size());
    REQUIRE_OK(write_file(paths[2], gguf_bytes(files[1])));
    CHECK_FAILS(open(paths[0]), paths[2] + " is file 2 of a set of 3");
    files[2].tensors.pop_back();
    REQUIRE_OK(write_file(paths[2], gguf_bytes(files[2])));
    CHECK_FAILS(open(paths[0]), strf("should have %zu", whole.tensors.size()));
    CHECK_FAILS(open_gguf_bytes(gguf_bytes(files[0])), "is file 1 of a set of 3");
}

TEST_CASE("GGUF variants are named as their publishers name them") {
    const std::vector<std::string> paths = {"UD-IQ2_M/GLM-5.2-UD-IQ2_M-00002-of-00006.gguf",
                                            "UD-IQ2_M/GLM-5.2-UD-IQ2_M-00001-of-00006.gguf",
                                            "Qwen3-8B.Q4_K_M.gguf",
                                            "Qwen3-8B-UD-Q4_K_M.gguf",
                                            "V4-Flash-IQ2XXS-w2Q2K-chat.gguf",
                                            "a-f16.gguf",
                                            "b-F16.gguf",
                                            "mmproj-BF16.gguf",
                                            "mtp-V4-Q8_0.gguf",
                                            "imatrix_unsloth.gguf",
                                            "README.md"};
    const std::vector<GgufVariant> variants = gguf_variants(paths);
    CHECK(variant_names(variants) == "IQ2XXS-w2Q2K-chat, Q4_K_M, UD-IQ2_M, UD-Q4_K_M, a-f16, b-F16");
    const auto found = [&](const char* name, Match match = Match::or_by_words) {
        const GgufVariant* variant = find_variant(variants, name, match);
        return variant ? variant->paths.back() : "";
    };
    CHECK(found("iq2_m") == "UD-IQ2_M/GLM-5.2-UD-IQ2_M-00006-of-00006.gguf");
    CHECK(found("q4_k_m") == "Qwen3-8B.Q4_K_M.gguf");
    CHECK(found("Qwen3-8B-UD-Q4_K_M.gguf", Match::exactly) == "Qwen3-8B-UD-Q4_K_M.gguf");
    CHECK(found("iq2_m", Match::exactly).empty());
    for (const char* vague : {"F16", "Q4_K", ""}) CHECK(found(vague).empty());
}

}  // namespace spillway
