// A GGUF file's header, taken as far as its model and its chat format. Zeros follow it as the tensors' data.
#include <fcntl.h>
#include <unistd.h>

#include "fuzz/target.h"
#include "models/model.h"
#include "store/gguf_writer.h"
#include "text/chat.h"

namespace spillway::fuzz {

constexpr int64_t kDataBytes = 16 << 20;

static std::string header_of(const GgufFile& file) {
    const std::string bytes = gguf_bytes(file);
    return bytes.substr(0, bytes.rfind(file.tensors.back().name) + 100);
}

static std::vector<std::string> gguf_seeds(const std::string&) {
    std::vector<std::string> seeds = {header_of(tiny_moe())}, names = list_folder("tests/fixtures/gguf");
    std::ranges::sort(names);
    for (const std::string& name : names) {
        Json header;
        must(read_json("tests/fixtures/gguf/" + name, &header));
        GgufFile file = {header["keys"]};
        for (const auto& [tensor, shape] : header["tensors"].items()) {
            WrittenTensor& added = file.tensors.emplace_back(
                WrittenTensor{tensor, shape, tensor.ends_with("tid2eid.weight") ? 26u : 0u});
            added.data.resize(4 * row_count(added) * added.shape.back());
        }
        seeds.push_back(header_of(file));
    }
    return seeds;
}

static Status run_gguf(const std::string& folder, std::string_view input) {
    const std::string path = folder + "/m.gguf";
    must(write_file(path, input));
    if (truncate(path.c_str(), std::ssize(input) + kDataBytes) != 0) return fail("cannot extend the file");
    Checkpoint checkpoint;
    TRY(checkpoint_open(path, &checkpoint));
    for (const StoredTensor& tensor : checkpoint.shards[0].tensors) {
        const int64_t bytes = tensor.end_bytes - tensor.begin_bytes, elements = element_count(tensor.shape);
        assert(tensor.begin_bytes >= 24 && tensor.end_bytes <= checkpoint.shards[0].file_bytes);
        assert(elements > 0 && elements <= 8 * bytes && bytes <= 4 * elements);
    }
    ModelConfig config;
    Model model;
    TRY(config_open(path, &config));
    TRY(model_open(config, path, {.with_draft_head = true}, &model));
    assert(model.network.vocab > 0 && model.network.layers > 0 && model.weight_bytes > 0);
    if (!has_tokenizer(path)) return {};
    Tokenizer tokenizer;
    ChatFormat format;
    TRY(tokenizer_load(path, &tokenizer));
    return chat_format_load(path, config.model_type, tokenizer, &format);
}

const Target kGguf = {"gguf", gguf_seeds, run_gguf};

}  // namespace spillway::fuzz
