#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <random>

#include "base/file.h"
#include "base/json.h"
#include "base/unicode.h"
#include "support.h"
#include "text/added_tokens.h"
#include "text/encoding.h"
#include "text/split.h"
#include "text/synthetic.h"

namespace spillway {
namespace {

using Strings = std::vector<std::string>;

const std::string kByteLevel = R"({"type":"ByteLevel","add_prefix_space":false,"use_regex":false})";

// A tokenizer.json: the bytes, then `tokens` from id 256.
struct Recipe {
    Strings tokens = {};
    std::string merges = {}, added = {}, model_options = {};
    std::string normalizer = "null", pre_tokenizer = kByteLevel;
    int missing_byte = -1;
};

Status load(const Recipe& r, Tokenizer* tokenizer) {
    std::string vocab;
    for (int id = 0; id < 256 + int(r.tokens.size()); id++) {
        const std::string spelling = to_byte_level(id < 256 ? std::string(1, char(id)) : r.tokens[id - 256]);
        if (id != r.missing_byte) vocab += strf(",%s:%d", dump_json(spelling).c_str(), id);
    }
    const TempFolder folder;
    TRY(write_file(folder.path + "/tokenizer.json",
                   strf(R"({"added_tokens":[%s],"normalizer":%s,"pre_tokenizer":%s,)"
                        R"("model":{%s"vocab":{%s},"merges":[%s]}})",
                        r.added.c_str(), r.normalizer.c_str(), r.pre_tokenizer.c_str(),
                        r.model_options.c_str(), vocab.c_str() + 1, r.merges.c_str())));
    return tokenizer_load(folder.path, tokenizer);
}

Tokenizer made_from(const Recipe& recipe) {
    Tokenizer tokenizer;
    REQUIRE_OK(load(recipe, &tokenizer));
    return tokenizer;
}

Tokenizer tiktoken_with(const Strings& tokens) {
    std::string ranks;
    for (size_t id = 0; id < 256 + tokens.size(); id++)
        ranks += to_base64(id < 256 ? std::string(1, char(id)) : tokens[id - 256]) + strf(" %zu\n", id);
    const TempFolder folder;
    REQUIRE_OK(write_file(folder.path + "/tiktoken.model", ranks));
    REQUIRE_OK(write_file(folder.path + "/tokenizer_config.json", R"({"added_tokens_decoder":{}})"));
    Tokenizer tokenizer;
    REQUIRE_OK(tokenizer_load(folder.path, &tokenizer));
    return tokenizer;
}

// The tokens of `text`, each followed by `mark`.
std::string cut(const Tokenizer& tokenizer, std::string_view text, std::string_view mark = "|") {
    std::vector<int32_t> ids;
    REQUIRE_OK(encode(tokenizer, text, &ids));
    CHECK(std::none_of(ids.begin(), ids.end(), [&](int32_t id) { return is_control(tokenizer, id); }));
    std::string tokens;
    for (const int32_t id : ids) tokens.append(token_bytes(tokenizer, id)).append(mark);
    return tokens;
}

// When every part of a text is a token, its tokens are the pieces that the patterns cut.
Strings parts_of(const std::string& text) {
    Strings parts;
    for (size_t bytes = 2; bytes <= text.size(); bytes++)
        for (size_t at = 0; at + bytes <= text.size(); at++)
            if (!std::count(parts.begin(), parts.end(), text.substr(at, bytes)))
                parts.push_back(text.substr(at, bytes));
    return parts;
}

std::string random_text(std::mt19937& random, const Strings& alphabet, size_t most) {
    std::string text;
    for (size_t n = random() % most + 1; n > 0; n--) text += alphabet[random() % alphabet.size()];
    return text;
}

std::string merge_naively(const Strings& by_rank, const std::string& text) {
    if (std::count(by_rank.begin(), by_rank.end(), text)) return text + "|";
    Strings parts;
    for (const char c : text) parts.emplace_back(1, c);
    while (true) {
        auto best = by_rank.end();
        size_t at = 0;
        for (size_t i = 0; i + 1 < parts.size(); i++) {
            const auto rank = std::find(by_rank.begin(), best, parts[i] + parts[i + 1]);
            if (rank != best) at = i;
            best = rank;
        }
        if (best == by_rank.end()) break;
        parts[at] = *best;
        parts.erase(parts.begin() + at + 1);
    }
    std::string tokens;
    for (const std::string& part : parts) tokens += part + "|";
    return tokens;
}

TEST_CASE("tiktoken merges as the definition does") {
    std::mt19937 random(1);
    for (int round = 0; round < 10; round++) {
        Strings tokens;
        while (tokens.size() < 30) {
            const std::string token = random_text(random, {"a", "b", "c"}, 4);
            if (token.size() > 1 && !std::count(tokens.begin(), tokens.end(), token)) tokens.push_back(token);
        }
        const Tokenizer tokenizer = tiktoken_with(tokens);
        for (int i = 0; i < 50; i++) {
            const std::string text = random_text(random, {"a", "b", "c"}, 30);
            CHECK(cut(tokenizer, text) == merge_naively(tokens, text));
        }
    }
}

TEST_CASE("Kimi's pattern breaks at case, Han, three digits and the last space") {
    for (const char* pieces : {"get|HTTPServer|Id|", "a|汉字|b|", " |中|", "123|45|", "DON'T| it's|",
                               "a|  | b|", "x|;\n\n|y|", "a| \n|\tb|"}) {
        std::string text = pieces;
        std::erase(text, '|');
        CHECK(cut(tiktoken_with(parts_of(text)), text) == pieces);
    }
}

TEST_CASE("long runs are cut by characters, not bytes") {
    const auto sizes = [](std::string_view unit, int count) {
        std::string text, list;
        for (int i = 0; i < count; i++) text += unit;
        for (const std::string_view piece : cut_long_runs(text)) list += strf("%zu ", piece.size());
        return list;
    };
    CHECK(sizes("é", 25'000) == "50000 ");
    CHECK(sizes("é", 50'001) == "50000 50000 2 ");
    CHECK(sizes(" \u3000", 12'501) == "50000 4 ");
    CHECK(sizes("a ", 200'001) == "400000 2 ");
    CHECK(cut(tiktoken_with({"aa", "aaa"}), std::string(25'001, 'a')).ends_with("|aa|aa|a|"));
}

TEST_CASE("listed merges go by their order, in either spelling") {
    for (const char* merges : {R"("b c","a b","ab c")", R"(["b","c"],["a","b"],["ab","c"])"}) {
        Recipe recipe = {.tokens = {"ab", "bc", "abc"}, .merges = merges};
        const Tokenizer merging = made_from(recipe);
        for (int again = 0; again < 2; again++) CHECK(cut(merging, "abc") + cut(merging, "ab") == "a|bc|ab|");
        recipe.model_options = R"("ignore_merges":true,)";
        CHECK(cut(made_from(recipe), "abc") == "abc|");
        CHECK(cut(made_from(recipe), "abcab") == "a|bc|ab|");
    }
}

TEST_CASE("one very long piece is merged whole") {
    const Tokenizer tokenizer = made_from({.tokens = {"aa", "aaaa"}, .merges = R"("a a","aa aa")"});
    CHECK(cut(tokenizer, std::string(100'000, 'a')).size() == 125'000);
}

TEST_CASE("a piece of several windows is merged as a whole") {
    std::mt19937 random(4);
    for (int round = 0; round < 4; round++) {
        Strings tokens;
        while (tokens.size() < 12) {
            const std::string token = random_text(random, {"a", "b"}, 5);
            if (token.size() > 1 && !std::count(tokens.begin(), tokens.end(), token)) tokens.push_back(token);
        }
        std::string text;
        while (text.size() < 2200) text += random_text(random, {"a", "b", "aaaa", "abab"}, 30);
        CHECK(cut(tiktoken_with(tokens), text) == merge_naively(tokens, text));
    }
}

// No two pairs of this text are alike, and the later go first, so its last letter decides how all are paired.
TEST_CASE("the end of a long piece can change its first token") {
    std::string text;
    for (char a = 1; a < 70; a++)
        for (char b = char(a + 1); b < 70; b++) text += {a, b};
    Recipe recipe;
    const auto spelled = [](char byte) { return dump_json(to_byte_level({&byte, 1})); };
    for (size_t at = text.size() - 1; at > 0; at--) {
        recipe.tokens.push_back(text.substr(at - 1, 2));
        recipe.merges +=
            strf("[%s,%s]%s", spelled(text[at - 1]).c_str(), spelled(text[at]).c_str(), at > 1 ? "," : "");
    }
    const Tokenizer tokenizer = made_from(recipe);
    for (const size_t bytes : {text.size(), text.size() - 1}) {
        std::string pairs = text.substr(0, bytes % 2) + (bytes % 2 ? "|" : "");
        for (size_t at = bytes % 2; at < bytes; at += 2) pairs += text.substr(at, 2) + '|';
        CHECK(cut(tokenizer, text.substr(0, bytes)) == pairs);
    }
}

TEST_CASE("a pattern may backtrack over any run of spaces, but not without end") {
    std::vector<std::string_view> pieces;
    Pattern pattern;
    Splitter splitter = make_splitter();
    REQUIRE_OK(pattern_compile(R"(\s*a|\s*b|\s*c|\s*d|\s*e|\s*f|\s+)", "", &pattern));
    REQUIRE_OK(pattern_split(splitter, pattern, std::string(2'000'000, ' '), &pieces));
    CHECK(pieces.size() == 1);
    REQUIRE_OK(pattern_compile("(a|aa)+(?=b)", "", &pattern));
    CHECK_FAILS(pattern_split(splitter, pattern, std::string(100, 'a'), &pieces), "cannot split");
}

TEST_CASE("pre-tokenizers split in sequence") {
    const auto pieces = [](const std::string& steps, const std::string& text) {
        return cut(made_from({.tokens = parts_of(text),
                              .model_options = R"("ignore_merges":true,)",
                              .pre_tokenizer = R"({"type":"Sequence","pretokenizers":[)" + steps + "]}"}),
                   text);
    };
    const std::string gpt2 = R"({"type":"ByteLevel"})";
    const auto split = [](const std::string& regex) {
        return R"({"type":"Split","behavior":"Isolated","pattern":{"Regex":")" + regex + "\"}}," + kByteLevel;
    };
    CHECK(pieces(gpt2, "it's  12!") == "it|'s| | 12|!|");
    CHECK(pieces(R"({"type":"Digits","individual_digits":true},)" + gpt2, "a  12") == "a|  |1|2|");
    CHECK(pieces(R"({"type":"Digits"},)" + kByteLevel, "a 12b") == "a |12|b|");
    CHECK(pieces(split("-+"), "ab--c d-") == "ab|--|c d|-|");
    CHECK(pieces(split("x*"), "éxxb") == "é|xx|b|");
}

TEST_CASE("NFC orders marks and composes") {
    CHECK(cut(made_from({.normalizer = R"({"type":"NFC"})"}), "e\u0301", "") == "\u00e9");
    CHECK(cut(made_from({}), "e\u0301", "") == "e\u0301");
    CHECK(to_nfc("q\u0307\u0323 \u1100\u1161 \u212b \u0958") == "q\u0323\u0307 \uac00 \u00c5 \u0915\u093c");
    CHECK(to_nfc("").empty());
    CHECK(cut(made_from({.normalizer = R"({"type":"NFC"})"}), "a\u0301\u1DF6\u0323", "") ==
          "\u00e1\u1DF6\u0323");
}

TEST_CASE("text never becomes a control token, even one that the merges lead to") {
    const Tokenizer tokenizer =
        made_from({.tokens = {"<s", "<s>"},
                   .merges = R"("< s","<s >")",
                   .added = R"({"id":257,"content":"<s>"},{"id":300,"content":"<t>"})",
                   .model_options = R"("ignore_merges":true,)"});
    CHECK(cut(tokenizer, "<s>") == "<s|>|");
    CHECK(find_control(tokenizer, "<s>") == 257);
    CHECK(find_control(tokenizer, "<s") == kNoToken);
    CHECK(token_bytes(tokenizer, 300) == "<t>");
    CHECK(token_count(tokenizer) == 301);
    for (const int32_t id : {-1, 299, 301, INT32_MAX}) CHECK(token_bytes(tokenizer, id).empty());
}

// With each control token in brackets.
std::string marked(const Tokenizer& tokenizer, std::string_view text, const EncodeOptions& options) {
    std::vector<int32_t> ids;
    REQUIRE_OK(encode(tokenizer, text, &ids, options));
    std::string tokens;
    for (const int32_t id : ids)
        tokens +=
            strf(is_control(tokenizer, id) ? "[%s]" : "%s", std::string(token_bytes(tokenizer, id)).c_str());
    return tokens;
}

TEST_CASE("an added word is text, in and out, unless it looks like a marker") {
    const Tokenizer tokenizer = made_from({.added = R"(
        {"id":256,"content":"Zor","special":false},{"id":257,"content":"Zorblat","special":false},
        {"id":258,"content":"<ent>","special":false,"normalized":false,"lstrip":true,"rstrip":true},
        {"id":259,"content":"ox","special":false,"single_word":true},
        {"id":260,"content":"<think>","special":false},{"id":261,"content":"<|a|>","special":false})"});
    CHECK(cut(tokenizer, "a ZorblatZorb") == "a| |Zorblat|Zor|b|");
    CHECK(cut(tokenizer, "a \n<ent> b") == "a|<ent>|b|");
    CHECK(cut(tokenizer, "ox box ox_ ox.") == "ox| |b|o|x| |o|x|_| |ox|.|");
    CHECK(cut(tokenizer, "<think><|a|>", "") == "<think><|a|>");
    CHECK(is_marker("[INST]", "{{ '[INST]' }}", ""));
    CHECK_FALSE(is_marker("Zorblat", "You are Zorblat.", ""));
}

TEST_CASE("tokenizer_config.json may add tokens, and its switches are refused by name") {
    const TempFolder folder;
    Tokenizer tokenizer;
    REQUIRE_OK(write_synthetic_tokenizer(folder.path, "llama", 300));
    const auto load_with = [&](const char* config) {
        REQUIRE_OK(write_file(folder.path + "/tokenizer_config.json", config));
        return tokenizer_load(folder.path, &tokenizer);
    };
    REQUIRE_OK(load_with(
        R"({"added_tokens_decoder":{"300":{"content":"Zor","special":false},"301":{"content":"<|im_end|>"}}})"));
    CHECK(cut(tokenizer, "Zor") == "Zor|");
    CHECK(find_control(tokenizer, "<|im_end|>") == 299);
    CHECK_FAILS(load_with(R"({"tokenizer_class":"GPT2Tokenizer","add_prefix_space":true})"),
                "add_prefix_space");
    CHECK_FAILS(load_with(R"({"split_special_tokens":true})"), "split_special_tokens");
}

TEST_CASE("control tokens count where the caller says so, and the longest wins") {
    const Tokenizer tokenizer =
        made_from({.added = R"({"id":256,"content":"<s>"},{"id":257,"content":"<s>>"})"});
    CHECK(marked(tokenizer, "<<s>a<s>><s", {.controls = true}) == "<[<s>]a[<s>>]<s");
    const uint8_t text_only[] = {0, 0, 0, 1, 0, 1, 0};
    CHECK(marked(tokenizer, "<s>><s>", {.controls = true, .text_only = text_only}) == "[<s>]><s>");
    CHECK(marked(tiktoken_with({}), "a<|reserved_token_256|>", {.controls = true}) ==
          "a[<|reserved_token_256|>]");
}

TEST_CASE("a raw prompt gets the post-processor's first token, once") {
    const Tokenizer tokenizer = made_from({.added = R"({"id":256,"content":"<s>"})", .normalizer = R"(null,
        "post_processor":{"type":"Sequence","processors":[{"type":"ByteLevel"},{"type":"TemplateProcessing",
        "single":[{"SpecialToken":{"id":"<s>"}},{"Sequence":{"id":"A"}}],"special_tokens":{"<s>":{"ids":[256]}}}]})"});
    CHECK(marked(tokenizer, "a", {}) == "a");
    for (const char* text : {"a", "<s>a"})
        CHECK(marked(tokenizer, text, {.controls = true, .frame = true}) == "[<s>]a");
}

TEST_CASE("characters up to Unicode 16 are split by their category") {
    for (const char* pieces :
         {"a| \U0001FA77\U0001FAE9|", "a\U00031350\uA7CB|", "1\U00010D40|", "a| |\U0001FAEA|"}) {
        std::string text = pieces;
        std::erase(text, '|');
        const std::string split =
            R"({"type":"Sequence","pretokenizers":[{"type":"Split","behavior":"Isolated",)"
            R"("pattern":{"Regex":" ?\\p{S}+|\\p{L}+|\\p{N}+|."}},)" +
            kByteLevel + "]}";
        CHECK(cut(made_from({.tokens = parts_of(text),
                             .model_options = R"("ignore_merges":true,)",
                             .pre_tokenizer = split}),
                  text) == pieces);
    }
}

TEST_CASE("encoding stops soon after a limit, and is whole up to it") {
    const Tokenizer tokenizer = made_from({.tokens = {"aa"}, .merges = R"("a a")"});
    const std::string text = "b" + std::string(600'000, 'a');
    std::vector<int32_t> whole, at_limit, cut_short;
    REQUIRE_OK(encode(tokenizer, text, &whole));
    REQUIRE_OK(encode(tokenizer, text, &at_limit, {.max_ids = std::ssize(whole)}));
    CHECK(at_limit == whole);
    REQUIRE_OK(encode(tokenizer, text, &cut_short, {.max_ids = 1000}));
    CHECK(cut_short.size() > 1000);
    CHECK(cut_short.size() < whole.size() / 2);
}

TEST_CASE("text that cannot be encoded is an error, and adds no ids") {
    const Tokenizer tokenizer = made_from({.pre_tokenizer = R"({"type":"ByteLevel"})", .missing_byte = 4});
    std::vector<int32_t> ids = {7};
    CHECK_FAILS(encode(tokenizer, "ok \x04", &ids), "0x04");
    for (const char* text : {"ab\xFF", "ab\xE4\xB8", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"})
        CHECK_FAILS(encode(tokenizer, text, &ids), "at offset 2");
    CHECK_FAILS(encode(Tokenizer(), "a", &ids), "no tokenizer");
    CHECK(ids == std::vector<int32_t>{7});
    CHECK(marked(tokenizer, "ok \x04", {.replace_unknown = true}) == "ok \uFFFD");
}

TEST_CASE("synthetic tokenizers fill their vocabulary and lose no text") {
    const Strings alphabet = {" ",  "a", "z",  "Q",    "7",          "\n",   "é",
                              "汉", "🌊", "\"", {'\0'}, "<|im_end|>", "[EOS]"};
    std::mt19937 random(2);
    const std::map<std::string, int> smallest = {{"kimi_k3", 512}, {"llama", 259}};
    for (const auto& sized : smallest) {
        const TempFolder folder;
        CHECK_FAILS(write_synthetic_tokenizer(folder.path, sized.first, sized.second - 1), "vocab_size");
        for (const int size : {sized.second, 1500}) {
            Tokenizer tokenizer;
            REQUIRE_OK(write_synthetic_tokenizer(folder.path, sized.first, size));
            REQUIRE_OK(tokenizer_load(folder.path, &tokenizer));
            CHECK(token_count(tokenizer) == size);
            CHECK(is_control(tokenizer, size - 1));
            for (int32_t id = 0; id < size; id++) REQUIRE(!token_bytes(tokenizer, id).empty());
            for (int i = 0; i < 50; i++) {
                const std::string text = random_text(random, alphabet, 40);
                CHECK(cut(tokenizer, text, "") == text);
            }
        }
    }
}

TEST_CASE("what tokenizer.json asks for and we lack is refused by name") {
    Tokenizer t;
    CHECK_FAILS(load({.model_options = R"("type":"Unigram",)"}, &t), "Unigram");
    CHECK_FAILS(load({.model_options = R"("byte_fallback":true,)"}, &t), "byte_fallback");
    CHECK_FAILS(load({.normalizer = R"({"type":"Sequence","normalizers":[{"type":"NFKC"}]})"}, &t), "NFKC");
    CHECK_FAILS(load({.pre_tokenizer = R"({"type":"Metaspace"})"}, &t), "Metaspace");
    CHECK_FAILS(load({.pre_tokenizer = R"({"type":"Digits"})"}, &t), "no ByteLevel");
    CHECK_FAILS(load({.pre_tokenizer = R"({"type":"ByteLevel","add_prefix_space":true})"}, &t),
                "add_prefix_space");
    CHECK_FAILS(load({.pre_tokenizer = R"({"type":"Split","behavior":"Removed"})"}, &t), "Removed");
}

TEST_CASE("a damaged tokenizer.json is an error") {
    Tokenizer t;
    CHECK_FAILS(load({.merges = "{"}, &t), "not a valid JSON");
    for (const char* merge : {R"("a b")", R"("ab")", R"(["a"])", "[1,2]", "3"})
        CHECK_FAILS(load({.merges = merge}, &t), "merges[0]");
    CHECK_FAILS(load({.tokens = {"a"}}, &t), "are the same");
    CHECK_FAILS(load({.added = R"({"id":4000000000,"content":"x"})"}, &t), "added_tokens[0].id");
    CHECK_FAILS(load({.added = R"({"id":300,"content":""})"}, &t), "is empty");
    CHECK_FAILS(load({.added = "1"}, &t), "array of objects");
    CHECK_FAILS(
        load({.pre_tokenizer = R"({"type":"Split","behavior":"Isolated","pattern":{"Regex":"("}})"}, &t),
        "not a valid pattern");
    CHECK(token_count(t) == 0);
}

TEST_CASE("a damaged tiktoken.model is an error") {
    const TempFolder folder;
    Tokenizer tokenizer;
    CHECK_FAILS(tokenizer_load(folder.path, &tokenizer), "neither");
    REQUIRE_OK(write_synthetic_tokenizer(folder.path, "kimi_k3", 600));
    std::string whole;
    REQUIRE_OK(read_file(folder.path + "/tiktoken.model", &whole));
    const auto load_ranks = [&](const std::string& ranks) {
        REQUIRE_OK(write_file(folder.path + "/tiktoken.model", ranks));
        return tokenizer_load(folder.path, &tokenizer);
    };
    CHECK_FAILS(load_ranks(""), "256 bytes");
    CHECK_FAILS(load_ranks(whole + "!!!! 344\n"), "line 345");
    CHECK_FAILS(load_ranks(whole + "eHl6 3\n"), "two tokens");
    CHECK_FAILS(load_ranks(whole + "eHl6 400\n"), "345 of its 401");
    CHECK_FAILS(load_ranks(whole + "eHl6 99999999999\n"), "ids must be");
    CHECK_FAILS(load_ranks(whole + "eHl6 344\n"), "names token 344");
}

}  // namespace
}  // namespace spillway
