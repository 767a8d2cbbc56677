// Hugging Face's tokenizer.json, where it describes byte-level BPE. Whatever else would change the ids
// is refused by name.
#include <simdjson.h>

#include <set>

#include "base/file.h"
#include "base/text_file.h"
#include "text/json_list.h"
#include "text/tokenizer_tables.h"

namespace spillway {

namespace dom = simdjson::dom;

static void refuse(const Fields& f, const char* key, const std::string& value, const char* supported) {
    expect(f, false, key, strf("is %.60s, which is not supported (only %s)", value.c_str(), supported));
}

static void require_off(const Fields& f, const char* key) {
    if (!has(f, key)) return;
    const std::string value = dump_json((*f.object)[key]);
    const bool off = value == "false" || value == "\"\"" || value == "0.0";
    expect(f, off, key, strf("is %.60s, which is not supported", value.c_str()));
}

static void read_normalizer(const Fields& f, TokenizerTables* tables) {
    const std::string type = text(f, "type");
    if (type == "Sequence")
        for (const Fields& step : objects(f, "normalizers")) read_normalizer(step, tables);
    else if (type == "NFC")
        tables->nfc = true;
    else
        refuse(f, "type", type, "NFC");
}

static void add_pattern(const Fields& f, std::string_view regex, TokenizerTables* tables) {
    if (f.status->ok())
        *f.status = pattern_compile(regex, f.source + "pattern", &tables->patterns.emplace_back());
}

// *byte_level says whether that step has been met. Patterns after it would see the byte-level alphabet.
static void read_pre_tokenizer(const Fields& f, TokenizerTables* tables, bool* byte_level) {
    const std::string type = text(f, "type");
    expect(f, !*byte_level, "type", "follows ByteLevel, which is not supported");
    if (type == "Sequence") {
        for (const Fields& step : objects(f, "pretokenizers")) read_pre_tokenizer(step, tables, byte_level);
    } else if (type == "Split") {
        if (const std::string behavior = text(f, "behavior"); behavior != "Isolated")
            refuse(f, "behavior", behavior, "Isolated");
        require_off(f, "invert");
        require_off(section(f, "pattern"), "String");
        add_pattern(f, text(section(f, "pattern"), "Regex"), tables);
    } else if (type == "Digits") {
        add_pattern(f, boolean(f, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)", tables);
    } else if (type == "ByteLevel") {
        require_off(f, "add_prefix_space");
        if (boolean(f, "use_regex", true)) add_pattern(f, kGpt2Pattern, tables);
        *byte_level = true;
    } else {
        refuse(f, "type", type, "Sequence, Split, Digits and ByteLevel");
    }
}

static void read_model(const Fields& f, Vocabulary* vocabulary) {
    if (const std::string type = text(f, "type", "BPE"); type != "BPE") refuse(f, "type", type, "BPE");
    for (const char* key : {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"})
        require_off(f, key);
    vocabulary->listed_merges = true;
    vocabulary->whole_pieces = boolean(f, "ignore_merges", false);
}

static void read_post_processor(const Fields& f, TokenizerTables* tables) {
    const std::string type = text(f, "type");
    if (type == "Sequence") {
        for (const Fields& step : objects(f, "processors")) read_post_processor(step, tables);
    } else if (type == "TemplateProcessing") {
        std::vector<int32_t>* side = &tables->first_ids;
        for (const Fields& piece : objects(f, "single")) {
            if (has(piece, "Sequence")) side = &tables->last_ids;
            const std::string name = text(section(piece, "SpecialToken"), "id", "");
            const Fields token = section(section(f, "special_tokens"), name.c_str());
            for (const int64_t id : integers(token, "ids", 0, kMaxTokens - 1)) side->push_back(int32_t(id));
        }
    } else if (type != "ByteLevel") {
        refuse(f, "type", type, "Sequence, TemplateProcessing and ByteLevel");
    }
}

// Here `control` says only whether it is marked special.
static AddedToken read_added_token(const Fields& f, int64_t id) {
    const bool special = boolean(f, "special", true);
    AddedToken token = {.text = text(f, "content"),
                        .id = int32_t(id),
                        .control = special,
                        .normalized = boolean(f, "normalized", !special),
                        .single_word = boolean(f, "single_word", false),
                        .takes_left_spaces = boolean(f, "lstrip", false),
                        .takes_right_spaces = boolean(f, "rstrip", false)};
    expect(f, !token.text.empty(), "content", "is empty");
    return token;
}

// What transformers takes from tokenizer_config.json: two switches, and the added tokens that only it lists.
static Status read_tokenizer_config(const std::string& path, AddedById* added) {
    if (!path_exists(path)) return {};
    Json config;
    TRY(read_json(path, &config));
    Status status;
    const Fields f = fields_of(config, path, &status), listed = section(f, "added_tokens_decoder");
    require_off(f, "split_special_tokens");
    const std::string kind = text(f, "tokenizer_class", "");
    if (kind.starts_with("GPT2") || kind.starts_with("Qwen2")) require_off(f, "add_prefix_space");
    if (!listed.object) return status;
    std::set<std::string> known;
    for (const auto& entry : *added) known.insert(entry.second.text);
    for (const auto& [key, value] : listed.object->items()) {
        const int64_t id = strtoll(key.c_str(), nullptr, 10);
        expect(listed, key == std::to_string(id) && id >= 0 && id < kMaxTokens, key.c_str(),
               "is not a token id");
        const AddedToken token = read_added_token(fields_of(value, listed.source + key, &status), id);
        if (!known.contains(token.text)) added->emplace(id, token);
    }
    return status;
}

static Status read_settings(const Json& settings, const std::string& path, TokenizerTables* tables,
                            AddedById* added) {
    Status status;
    const Fields f = fields_of(settings, path, &status);
    read_model(section(f, "model"), &tables->vocabulary);
    if (has(f, "normalizer")) read_normalizer(section(f, "normalizer"), tables);
    bool byte_level = false;
    if (has(f, "pre_tokenizer")) read_pre_tokenizer(section(f, "pre_tokenizer"), tables, &byte_level);
    expect(f, byte_level, "pre_tokenizer", "has no ByteLevel step; only byte-level BPE is supported");
    const Fields decoder = section(f, "decoder");
    if (const std::string type = text(decoder, "type", "ByteLevel"); type != "ByteLevel")
        refuse(decoder, "type", type, "ByteLevel");

    if (has(f, "post_processor")) read_post_processor(section(f, "post_processor"), tables);

    for (const Fields& token : objects(f, "added_tokens")) {
        const int64_t id = integer(token, "id", 0, kMaxTokens - 1);
        expect(token, !added->contains(id), "id", "is given to two tokens");
        (*added)[id] = read_added_token(token, id);
    }
    return status;
}

// The file without its vocab and merges, as text. That goes to nlohmann's parser, which is slower than
// simdjson but gives better messages.
static std::string without_lists(dom::object object, bool top) {
    std::string members;
    for (const auto [key, value] : object) {
        if (!top && (key == "vocab" || key == "merges")) continue;
        dom::object model;
        const bool is_model = top && key == "model" && !value.get(model);
        if (!members.empty()) members += ',';
        members += dump_json(key) + ':' + (is_model ? without_lists(model, false) : simdjson::minify(value));
    }
    return '{' + members + '}';
}

static Status read_vocab(dom::object vocab, const std::string& path, Vocabulary* vocabulary) {
    vocabulary->text_ids.reserve(vocab.size());
    for (const auto [token_text, value] : vocab) {
        int64_t id = 0;
        if (value.get(id)) return fail("%s: model.vocab must map tokens to ids", path.c_str());
        if (size_t(id) < vocabulary->tokens.size() && vocabulary->tokens[id].control) continue;
        TRY(add_byte_level_token(vocabulary, id, token_text, path));
    }
    return {};
}

// A merge is "left right" or ["left", "right"].
static bool read_pair(dom::element merge, std::string_view* left, std::string_view* right) {
    if (dom::array pair; !merge.get(pair))
        return pair.size() == 2 && !pair.at(0).get(*left) && !pair.at(1).get(*right);
    std::string_view both;
    return !merge.get(both) && split_merge(both, left, right);
}

static Status read_merges(dom::array merges, const std::string& path, Vocabulary* vocabulary) {
    vocabulary->merges.reserve(merges.size());
    int32_t rank = 0;
    for (const dom::element merge : merges) {
        std::string_view left, right;
        if (!read_pair(merge, &left, &right) || !add_merge(vocabulary, rank, left, right))
            return fail("%s: model.merges[%d] is %.60s; it must be two tokens that join into a third",
                        path.c_str(), rank, simdjson::minify(merge).c_str());
        rank++;
    }
    return {};
}

Status load_tokenizer_json(const std::string& folder, TokenizerTables* tables) {
    const std::string path = folder + "/tokenizer.json";
    std::string data;
    TRY(read_text_file(path, &data));
    dom::parser parser;
    dom::object root;
    if (const simdjson::error_code error = parser.parse(data).get(root))
        return fail("%s is not a valid JSON object (%s); download it again", path.c_str(),
                    simdjson::error_message(error));

    Json settings;
    TRY(parse_json(without_lists(root, true), path, &settings));
    AddedById added;
    TRY(read_settings(settings, path, tables, &added));
    TRY(read_tokenizer_config(folder + "/tokenizer_config.json", &added));
    TRY(add_controls(folder, path, added, tables));

    dom::object vocab;
    dom::array merges;
    if (root["model"]["vocab"].get(vocab)) return fail("%s: model.vocab must be an object", path.c_str());
    if (root["model"]["merges"].get(merges)) return fail("%s: model.merges must be an array", path.c_str());
    TRY(read_vocab(vocab, path, &tables->vocabulary));
    add_words(added, tables);
    return read_merges(merges, path, &tables->vocabulary);
}

}  // namespace spillway
