#include "server/tokens.h"

#include <nlohmann/json.hpp>

#include "server/exchange.h"

namespace spillway {

constexpr int64_t kMaxTokenized = 1 << 20;  // or the context, if that is longer
constexpr size_t kMaxTextBytes = 4 << 20, kMaxListedPieces = 1 << 16;

static Status read_ids(Server& server, const HttpRequest& request, void (*read)(const Fields&, Query*),
                       Query* query, std::vector<int32_t>* ids) {
    const int64_t most_tokens = std::max(kMaxTokenized, engine_context(server.engine));
    std::vector<Prompt> prompts;
    TRY(read_query(server, request, read, query));
    TRY(make_prompts(server, *query, most_tokens, &prompts));
    if (std::ssize(prompts[0].ids) > most_tokens) return fail("the text has over %ld tokens", most_tokens);
    if (query->raw_prompts.empty()) recall_answers(server.answer_tokens, server.tokenizer, prompts[0]);
    *ids = std::move(prompts[0].ids);
    return {};
}

HttpResponse count_tokens(Server& server, const Api& api, const HttpRequest& request) {
    Query query;
    std::vector<int32_t> ids;
    const Status status = read_ids(server, request, api.read, &query, &ids);
    if (!status.ok()) return refuse(server, api, request, {400, status.message});
    Json json = {{"input_tokens", ids.size()}};
    if (&api == &kOpenAiResponses) json["object"] = "response.input_tokens";
    return {.body = dump_json(json)};
}

// By default, vLLM's "prompt" gets special tokens such as BOS, and llama.cpp's "content" does not.
static void read_tokenize(const Fields& f, Query* query) {
    query->lists_token_texts = boolean(f, "return_token_strs", false);
    query->lists_pieces = boolean(f, "with_pieces", false);
    if (has(f, "messages")) return kOpenAiChat.read(f, query);
    note_unknown(f,
                 {"model", "prompt", "content", "add_special", "add_special_tokens", "return_token_strs",
                  "with_pieces", "parse_special"},
                 query);
    query->reads_special_tokens = boolean(f, "parse_special", true);
    const bool is_content = has(f, "content");
    query->raw_prompts = {{text(f, is_content ? "content" : "prompt")}};
    query->adds_special_tokens = boolean(f, "add_special_tokens", boolean(f, "add_special", !is_content));
}

// Part of a character is given as its bytes.
static Json piece_json(std::string_view piece) {
    if (valid_utf8_bytes(piece) == piece.size()) return piece;
    return std::vector<uint8_t>(piece.begin(), piece.end());
}

HttpResponse tokenize(Server& server, const Api& api, const HttpRequest& request) {
    Query query;
    std::vector<int32_t> ids;
    Status status = read_ids(server, request, read_tokenize, &query, &ids);
    if (status.ok() && (query.lists_pieces || query.lists_token_texts) && ids.size() > kMaxListedPieces)
        status = fail("the text has %zu tokens; the texts of at most %zu are listed", ids.size(),
                      kMaxListedPieces);
    if (!status.ok()) return refuse(server, api, request, {400, status.message});
    Json json = {{"count", ids.size()}, {"max_model_len", engine_context(server.engine)}, {"tokens", ids}};
    if (query.lists_token_texts) json["token_strs"] = Json::array();
    for (size_t i = 0; i < ids.size(); i++) {
        const std::string_view piece = token_bytes(server.tokenizer, ids[i]);
        if (query.lists_token_texts) json["token_strs"].push_back(piece);
        if (query.lists_pieces) json["tokens"][i] = {{"id", ids[i]}, {"piece", piece_json(piece)}};
    }
    return {.body = dump_json(json)};
}

static void read_detokenize(const Fields& f, Query* query) {
    note_unknown(f, {"model", "tokens"}, query);
    expect(f, has(f, "tokens"), "tokens", "is missing");
    const std::vector<int64_t> ids = integers(f, "tokens", 0, INT32_MAX);
    query->raw_prompts = {{.ids = {ids.begin(), ids.end()}}};
}

static Status decode(const Tokenizer& tokenizer, std::span<const int32_t> ids, std::string* bytes) {
    for (const int32_t id : ids) {
        if (id >= token_count(tokenizer))
            return fail("token id %d is outside the vocabulary of %d", id, token_count(tokenizer));
        *bytes += token_bytes(tokenizer, id);
        if (bytes->size() > kMaxTextBytes) return fail("the tokens spell over %zu bytes", kMaxTextBytes);
    }
    return {};
}

HttpResponse detokenize(Server& server, const Api& api, const HttpRequest& request) {
    Query query;
    std::string bytes;
    Status status = read_query(server, request, read_detokenize, &query);
    if (status.ok()) status = decode(server.tokenizer, query.raw_prompts[0].ids, &bytes);
    if (!status.ok()) return refuse(server, api, request, {400, status.message});
    const std::string text = take_characters(&bytes, true);
    return {.body = dump_json({{"prompt", text}, {"content", text}})};
}

}  // namespace spillway
