#include "tables/bind.h"

#include <nlohmann/json.hpp>

#include "tables/engram.h"

namespace spillway {

constexpr int64_t kMaxTables = 64, kMaxTableParts = 4096, kMaxRowCols = 4096, kMaxTokenId = INT32_MAX;

constexpr const char *kPleHeadRowsKey = "ngram_vocab_size_base", *kEngramHeadRowsKey = "engram_vocab_size",
                     *kEngramRowsKey = "engram_num_embeddings", *kEngramLayersKey = "engram_layer_ids",
                     *kClassCountKey = "engram_compressed_vocab_size";

// Each head's size is the next prime, continuing from one table into the next.
static std::vector<NgramTable> tables_with_heads(const Fields& f, const char* rows_key, int64_t count,
                                                 int64_t heads) {
    int64_t least_prime = integer(f, rows_key, 1, kMaxTableRows);
    expect(f, count <= kMaxTables && heads <= kMaxNgramHeads, rows_key,
           strf("is for over %ld tables, or over %ld heads in each", kMaxTables, kMaxNgramHeads));
    std::vector<NgramTable> tables;
    while (std::ssize(tables) < count && f.status->ok()) {
        NgramTable& table = tables.emplace_back();
        table.heads = prime_heads(least_prime, heads);
        least_prime = table.heads.back().prime + 1;
        expect(f, head_rows(table.heads) <= kMaxTableRows, rows_key,
               strf("makes a table of over %ld rows", kMaxTableRows));
    }
    return f.status->ok() ? tables : std::vector<NgramTable>();
}

// GGUF has all tables in one tensor, and its config lists the size of each head.
static void bind_joined_tables(const Fields& f, Binder& b, int64_t cols, std::span<NgramTable> tables) {
    std::vector<int64_t> primes;
    int64_t rows = 0;
    for (const NgramTable& table : tables) {
        for (const HashHead& head : table.heads) primes.push_back(head.prime);
        rows += head_rows(table.heads);
    }
    expect(f, integers(f, kHeadSizesKey, 1, kMaxTableRows) == primes, kHeadSizesKey,
           "must be consecutive primes");
    const Shape* stored = stored_shape(b, "ngram_tables.weight");
    const Weight all = bind_table(b, "ngram_tables", {std::max(rows, stored ? stored->dims[0] : 0), cols},
                                  kUnscaledFp8, false);
    for (int64_t first = 0; NgramTable & table : tables) {
        table.parts = {all.codes ? weight_rows(all, first, head_rows(table.heads)) : all};
        first += head_rows(table.heads);
    }
}

// ---- Qwen

// Lists the heads' sizes and offsets for a synthetic checkpoint. A real checkpoint's copies only repeat the
// config, and are not read.
static void bind_head_lists(Binder& b, const std::string& prefix, std::span<const HashHead> heads) {
    std::vector<int64_t> primes, first_rows;
    for (const HashHead& head : heads) {
        primes.push_back(head.prime);
        first_rows.push_back(head.first_row);
    }
    if (b.checkpoint) return;
    bind_integers(b, prefix + "ngram_heads_vocab_sizes", primes);
    bind_integers(b, prefix + "ngram_heads_offsets", first_rows);
}

static void bind_parts(Binder& b, const std::string& prefix, int64_t parts, const Shape& shape, bool is_fp8,
                       NgramTable& table) {
    constexpr Fill kScaleFill = {1.0f / 54, 1e-3f};  // undoes the size of synthetic codes
    for (int64_t i = 0; i < parts; i++)
        table.parts.push_back(
            bind_table(b, strf("%sshard_%ld", prefix.c_str(), i), shape, kUnscaledFp8, is_fp8));
    const Format format = table.parts[0].format;
    const bool are_alike = std::ranges::count(table.parts, format, &Weight::format) == parts;
    if (!are_alike && b.problem.ok() && b.missing == 0)
        b.problem = fail("the tensors %sshard_* in %s are not all of one dtype", prefix.c_str(),
                         b.checkpoint->folder.c_str());
    if (format != Format::fp8) return;
    const std::span<const float> scale = bind_vector(b, prefix + "weight_scale", {1}, kScaleFill);
    if (!scale.empty()) table.scale = scale[0];
}

static void bind_ple_table(const Fields& f, Binder& b, const std::string& prefix, int64_t size, int64_t cols,
                           bool is_fp8, NgramTable& table) {
    const int64_t vocab = integer(f, "vocab_size", 1, kMaxTokenId);
    const int64_t parts = integer(f, "split_ngram_parts", 1, kMaxTableParts);
    const int64_t rows =
        round_up(head_rows(table.heads), integer(f, "make_ngram_vocab_size_divisible_by", 1, 1 << 20));
    expect(f, rows % parts == 0, "split_ngram_parts", strf("must divide the table's %ld rows", rows));
    // Synthetic ones: odd, unlike each other, and too small for a product to overflow.
    std::vector<int64_t> multipliers(size);
    for (int64_t i = 0; i < size; i++) multipliers[i] = INT64_MAX / vocab / (7 + 4 * i) * 5 | 1;
    multipliers = bind_integers(b, prefix + "layer_multipliers", multipliers);
    table.multipliers.assign(multipliers.begin(), multipliers.end());
    bind_head_lists(b, prefix, table.heads);
    bind_parts(b, prefix + "ngram_embedding.", parts, {ceil_div(rows, parts), cols}, is_fp8, table);
}

std::vector<NgramTable> bind_ple_tables(const Fields& f, Binder& b, std::span<const std::string> prefixes,
                                        bool is_fp8) {
    if (prefixes.empty()) return {};
    const int64_t vocab = integer(f, "vocab_size", 1, kMaxTokenId),
                  size = integer(f, "ngram_size", 2, kMaxNgramSize);
    const int64_t heads = (size - 1) * integer(f, "heads_per_ngram", 1, kMaxNgramHeads);
    const int64_t cols = integer(f, "ple_embed_dim", heads, heads * kMaxRowCols);
    const std::vector<int64_t> ends = integers(f, "eos_token_id", 0, vocab - 1);
    expect(f, !ends.empty(), "eos_token_id", "is missing, and n-grams need it");
    expect(f, cols % heads == 0, "ple_embed_dim", strf("must be a multiple of the %ld n-gram heads", heads));
    std::vector<NgramTable> tables = tables_with_heads(f, kPleHeadRowsKey, std::ssize(prefixes), heads);

    for (NgramTable& table : tables) {
        table.padding = int32_t(ends[0]);
        table.padding_cuts = true;
    }
    if (!is_gguf(b)) {
        for (size_t i = 0; i < tables.size(); i++)
            bind_ple_table(f, b, prefixes[i], size, cols / heads, is_fp8, tables[i]);
        return tables;
    }
    const std::vector<int64_t> multipliers = integers(f, kMultipliersKey, 0, INT64_MAX);
    expect(f, std::ssize(multipliers) == size && tables.size() == 1, kMultipliersKey,
           "must be those of one table, with an entry for each token of an n-gram");
    if (!f.status->ok()) return {};
    tables[0].multipliers.assign(multipliers.begin(), multipliers.end());
    bind_joined_tables(f, b, cols / heads, tables);
    return tables;
}

// ---- DeepSeek

static std::vector<NgramTable> engram_heads(const Fields& f, int64_t count) {
    const int64_t size = integer(f, "engram_max_ngram_size", 2, kMaxNgramSize);
    const int64_t heads = (size - 1) * integer(f, "engram_n_heads", 1, kMaxNgramHeads);
    std::vector<NgramTable> tables = tables_with_heads(f, kEngramHeadRowsKey, count, heads);
    for (NgramTable& table : tables) table.multipliers.resize(size);
    return tables;
}

// The wrong tokenizer would still select valid rows, so the number of classes is the only available check.
static Status load_classes(const std::string& folder, int64_t vocab, int64_t count, int32_t padding,
                           std::vector<int32_t>* classes) {
    int64_t found = 0;
    const Status loaded = token_classes(folder, classes, &found);
    if (!loaded.ok()) return fail("the Engram tables need the tokenizer: %s", loaded.message.c_str());
    if (found != count || padding >= std::ssize(*classes))
        return fail(
            "the tokens of %s/tokenizer.json fall into %ld classes, but %s is %ld; use the model's own "
            "tokenizer",
            folder.c_str(), found, kClassCountKey, count);
    const int32_t of_padding = (*classes)[padding];
    classes->resize(vocab, of_padding);
    return {};
}

std::vector<NgramTable> bind_engram_tables(const Fields& f, Binder& b) {
    const std::vector<int64_t> layers = integers(f, kEngramLayersKey, 0, 1 << 16);
    if (layers.empty()) return {};
    const int64_t vocab = integer(f, "vocab_size", 1, kMaxTokenId),
                  class_count = integer(f, kClassCountKey, 1, kMaxTokenId);
    const int64_t cols = integer(f, "engram_head_dim", 1, kMaxRowCols);
    const auto padding = int32_t(integer(f, "engram_pad_token_id", 0, vocab - 1));
    const std::vector<int64_t> rows = integers(f, kEngramRowsKey, 1, kMaxTableRows);
    expect(f, rows.size() == layers.size(), kEngramRowsKey,
           strf("must have an entry for each of %s", kEngramLayersKey));
    std::vector<NgramTable> tables = engram_heads(f, std::ssize(layers));
    for (size_t i = 0; i < tables.size(); i++) {
        NgramTable& table = tables[i];
        expect(f, rows[i] == head_rows(table.heads), kEngramRowsKey,
               strf("has %ld for layer %ld, whose primes add up to %ld", rows[i], layers[i],
                    head_rows(table.heads)));
        engram_multipliers(layers[i], class_count, table.multipliers);
        table.padding = padding;
        if (is_gguf(b)) continue;
        table.parts = {
            bind_table(b, strf("layers.%ld.engram.embed", layers[i]), {rows[i], cols}, kScaledMxfp8, true)};
    }
    if (is_gguf(b) && !tables.empty()) {
        const std::vector<int64_t> classes = integers(f, kClassesKey, 0, class_count - 1);
        expect(f, std::ssize(classes) == vocab, kClassesKey, "must have an entry for each token");
        for (NgramTable& table : tables) table.classes.assign(classes.begin(), classes.end());
        bind_joined_tables(f, b, cols, tables);
        return tables;
    }
    if (!b.checkpoint || !f.status->ok() || !b.problem.ok() || b.missing > 0) return tables;
    b.problem = load_classes(b.checkpoint->folder, vocab, class_count, padding, &tables[0].classes);
    for (NgramTable& table : std::span(tables).subspan(1)) table.classes = tables[0].classes;
    return tables;
}

// ---- Synthetic checkpoints

void resize_tables(Json& config, int64_t most_rows) {
    for (const char* key : {kPleHeadRowsKey, kEngramHeadRowsKey})
        if (config.contains(key) && config[key] > most_rows) config[key] = most_rows;
    if (!has_token_classes(config)) return;
    Status status;
    const Fields f = fields_of(config, "", &status);
    std::vector<int64_t> rows;
    for (const NgramTable& table : engram_heads(f, int64_t(config[kEngramLayersKey].size())))
        rows.push_back(head_rows(table.heads));
    config[kEngramRowsKey] = rows;
}

bool has_token_classes(const Json& config) {
    return config.contains(kClassCountKey) && config.contains(kEngramLayersKey);
}

Status count_token_classes(const std::string& folder, Json& config) {
    std::vector<int32_t> classes;
    int64_t count = 0;
    TRY(token_classes(folder, &classes, &count));
    config[kClassCountKey] = count;
    return {};
}

}  // namespace spillway
