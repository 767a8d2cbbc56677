// Files as people save them, and input that must be refused, through the program itself.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "app/options.h"
#include "app/shell.h"
#include "store/gguf_writer.h"

namespace spillway {

static void rewrite(const std::string& path,
                    std::string (*change)(const std::string& path, std::string text)) {
    std::string text;
    REQUIRE_OK(read_file(path, &text));
    REQUIRE_OK(write_file(path, change(path, text)));
}

// Sorted keys, a byte-order mark, CRLF, and no newline at the end.
static std::string as_on_windows(const std::string& path, std::string text) {
    if (path.ends_with(".json")) text = nlohmann::json::parse(text).dump(1);
    if (text.ends_with('\n')) text.pop_back();
    std::string saved = "\uFEFF";
    for (const char c : text) saved.append(c == '\n' ? "\r" : "") += c;
    return saved;
}

// What `run` makes of a model, without the speeds.
static Json answer(Shell& sh, const std::string& arguments) {
    REQUIRE_MESSAGE(sh("spillway run --temperature 0 --max-tokens 4 --ignore-eos --json " + arguments) == 0,
                    sh.err);
    const Json report = Json::parse(sh.out);
    return {report["prompt_tokens"], report["tokens"]};
}

TEST_CASE("files saved on Windows give what the clean ones give") {
    for (const std::string family : {"kimi_k3", "llama"}) {
        CAPTURE(family);
        Shell sh;
        REQUIRE(sh("spillway synth \"$F/" + family +
                   "\" m && cd m && printf 'Two\\nlines é\\n' >prompt && "
                   "echo '[1, 2, 300]' >ids.json") == 0);
        if (family == "llama")
            REQUIRE_OK(
                write_file(sh.path + "/m/chat_template.jinja",
                           "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + "
                           "'<|im_end|>\n' }}{% endfor %}\n"
                           "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}\n"));
        const auto results = [&] {
            Json all = {answer(sh, "m <m/prompt"), answer(sh, "m --tokens m/ids.json")};
            REQUIRE(sh("spillway perplexity m m/prompt --json") == 0);
            all.push_back(sh.out);
            return all;
        };
        const Json clean = results();
        CHECK(clean[0] == answer(sh, "m 'Two\nlines é'"));
        for (const std::string& name : list_folder(sh.path + "/m"))
            if (!name.ends_with(".safetensors")) rewrite(sh.path + "/m/" + name, as_on_windows);
        CHECK(results() == clean);
        REQUIRE(sh(R"(printf '\357\273\277x\r\n' | spillway tokenize m)") == 0);
        CHECK(sh.out == "[120,13,10]\n");
    }
}

TEST_CASE("a model is found wherever people keep it, and its folder is not written to") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m") == 0);
    const Json want = answer(sh, "m Hi");
    CHECK(sh("cp -r m 'mon modèle 100%s' && chmod -R a-w mon* && ls -lR --full-time mon* >before") == 0);
    CHECK(answer(sh, "'mon modèle 100%s/' Hi --dense-format q8")[0] == want[0]);
    CHECK(answer(sh, "'mon modèle 100%s/' Hi") == want);
    CHECK(sh("ls -lR --full-time mon* | cmp - before; same=$?; chmod -R u+w mon*; exit $same") == 0);

    REQUIRE(
        sh(R"(c=$(printf %040d 7); r=drive/models--o--m; mkdir -p $r/refs $r/snapshots/$c $r/snapshots/x &&
                  cp -r m $r/blobs && printf "$c\r\n" >$r/refs/main && ln -s drive hub &&
                  for f in $(ls m); do ln -s ../../blobs/$f $r/snapshots/$c; done)") == 0);
    CHECK(answer(sh, "hub/models--o--m Hi") == want);
    REQUIRE(sh("HOME=$PWD HF_HUB_CACHE='~/hub' HF_HUB_OFFLINE=1 spillway tokenize o/m x") == 0);
    CHECK(sh.out == "[120]\n");
    CHECK((sh("rm hub/*/blobs/config.json; spillway run hub/models--o--m/snapshots/0* Hi") == 1 &&
           sh.said("config.json is a link to ../../blobs/config.json, which is missing")));

    REQUIRE(sh("rm m/*.index.json") == 0);
    CHECK(answer(sh, "m Hi") == want);
    CHECK((sh("rm m/model-00001*; spillway run m Hi") == 1 && sh.said("in layers 0")));
    CHECK((sh("rm m/model*; spillway run m Hi") == 1 && sh.said("has no weights")));
}

TEST_CASE("paths may start with ~, and sizes be spelled in any usual way") {
    const Environment environment = [](const char* name) {
        const std::string_view variable = name;
        return variable == "HOME" ? "/h" : variable == "SPILLWAY_VRAM" ? "24G\r" : nullptr;
    };
    const auto parsed = [&](std::initializer_list<const char*> arguments) {
        Options options;
        REQUIRE_OK(parse_options(arguments, environment, &options));
        return options;
    };
    const Options logits = parsed({"spillway", "logits", "~/m", "--tokens=~/t", "--out", "~x"});
    CHECK((logits.model == "/h/m" && logits.tokens_file == "/h/t" && logits.out_file == "~x"));
    CHECK(logits.machine.vram_bytes == std::vector{int64_t(24) << 30});
    CHECK(parsed({"spillway", "perplexity", "m", "~/t"}).operand == "/h/t");
    CHECK(parsed({"spillway", "run", "m", "~/t"}).operand == "~/t");
    for (const char* size : {"24GB", "24g", "24 GiB", "24.0gb", "24576M"})
        CHECK(parsed({"spillway", "chat", "--ram", size}).plan.ram_bytes == int64_t(24) << 30);
}

TEST_CASE("a model may be a GGUF file, any file of a set, or a folder that holds one") {
    Shell sh;
    GgufFile file = tiny_moe();
    file.keys["general.sampling.temp"] = 0.0;
    REQUIRE(sh("mkdir -p one set/Q8_0 && cp $F/llama/config.json one") == 0);
    REQUIRE_OK(write_file(sh.path + "/one/m-Q8_0.gguf", gguf_bytes(file)));
    for (int number = 1; const GgufFile& part : split_in_three(file))
        REQUIRE_OK(write_file(strf("%s/set/Q8_0/m-%05d-of-00003.gguf", sh.path.c_str(), number++),
                              gguf_bytes(part)));
    REQUIRE(sh("cp one/*.gguf blob && touch one/mmproj-F16.gguf") == 0);
    std::string first;
    for (const char* model :
         {"one/m-Q8_0.gguf", "one", "blob", "set", "set/Q8_0/", "set/Q8_0/m-00003-of-00003.gguf"}) {
        CAPTURE(model);
        REQUIRE_MESSAGE(sh(strf("spillway run %s Hi --max-tokens 8 --ignore-eos", model)) == 0, sh.err);
        if (first.empty()) first = sh.out;
        CHECK((sh.out.size() > 1 && sh.out == first));
    }
    CHECK((sh("spillway plan one/m-Q8_0.gguf") == 0 &&
           sh.out.find("every tensor checked") != std::string::npos));
    CHECK((sh("cp blob one/m-F16.gguf; spillway run one Hi") == 1 &&
           sh.said("several GGUF models (F16, Q8_0)")));
    CHECK((sh("spillway run one/no.gguf Hi") == 1 && sh.said("one/no.gguf is missing")));
}

TEST_CASE("what stands in for a model's file is named for what it is") {
    Shell sh;
    REQUIRE(sh(R"(spillway synth "$F/llama" llama && spillway synth "$F/kimi_k3" kimi && mkdir g &&
                  printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9\n' 0 >pointer &&
                  cp pointer g/m.gguf)") == 0);
    const auto says = [&](const std::string& command, const std::string& words) {
        CAPTURE(command);
        CHECK(sh(command) == 1);
        CHECK_MESSAGE(sh.said(words.c_str()), sh.err);
    };
    for (const char* file : {"llama/tokenizer.json", "llama/model.safetensors.index.json",
                             "kimi/tiktoken.model", "kimi/model-00002-of-00006.safetensors"})
        says(strf("f=%s; mv $f kept; cp pointer $f; spillway run ${f%%/*} Hi; s=$?; mv kept $f; exit $s",
                  file),
             strf("%s is a Git LFS pointer", file));
    for (const char* command : {"run g/m.gguf Hi", "run g Hi", "plan g/m.gguf"})
        says(strf("spillway %s", command), "g/m.gguf is a Git LFS pointer");
    says("rm g/*; printf 'GGUF%030d' 0 >g/config.json; spillway run g Hi", "config.json is a GGUF file");
    says("echo '<!DOCTYPE html><html lang=en>' >g/config.json; spillway run g Hi", "is a web page");
    says(R"(printf '\377\376{\0}\0' >g/config.json; spillway run g Hi)", "config.json is UTF-16");
    says(R"(printf 'a\ncaf\351' | spillway run llama)", "standard input is not UTF-8: line 2");
    says("echo 1 2 3 >t; spillway run llama --tokens t", "such as [1, 2, 3]");
}

TEST_CASE("each limit is refused by name") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m") == 0);
    const auto refuses = [&](const std::string& config, const char* words) {
        REQUIRE_OK(write_file(sh.path + "/c", config));
        return sh("spillway plan c") == 1 && sh.said(words);
    };
    std::string members;
    for (int i = 0; i <= 32768; i++) members += strf(",\"%d\":0", i);
    CHECK(refuses('{' + members.substr(1) + '}', "over 32768 members"));
    CHECK(refuses(std::string(129, '['), "over 128 deep"));
    CHECK((sh("truncate -s 501MB c; spillway plan c") == 1 && sh.said("limit of 500 MB")));
    CHECK((sh("spillway run m <c") == 1 && sh.said("standard input is over the limit")));
    CHECK((sh(R"(printf '\1\341\365\5\0\0\0\0' >$(ls m/model-00001*); spillway plan m)") == 1 &&
           sh.said("100000001 bytes, and the limit is 100 MB")));
}

TEST_CASE("a prompt that cannot be run is refused before the weights are read") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m && echo '[1, 512]' >t") == 0);
    const std::string run = "spillway run m --dense-format q8 ";  // whose copy would be in the cache
    CHECK((sh(run + "'A long prompt' --context 8") == 1 && sh.said("the context holds 8")));
    CHECK((sh(run + "--tokens t") == 1 && sh.said("token id 512")));
    CHECK(!path_exists(sh.path + "/cache/spillway/models"));
    CHECK((sh(run + "Hi --max-tokens 1") == 0 && path_exists(sh.path + "/cache/spillway/models")));
}

TEST_CASE("run takes token ids without a tokenizer, and then prints ids") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m && echo '[1, 2, 300]' >t") == 0);
    const Json want = answer(sh, "m --tokens t");
    REQUIRE(sh("rm m/tokenizer*; spillway run m --tokens t --temperature 0 --max-tokens 4 --ignore-eos") ==
            0);
    std::ranges::replace(sh.out, ' ', ',');
    CHECK(Json::parse('[' + sh.out + ']') == want[1]);
    CHECK((sh("spillway run m Hi") == 1 && sh.said("neither tokenizer.json")));
}

TEST_CASE("a file is written through a link, and a failure names the path that was given") {
    Shell sh;
    REQUIRE(sh("touch file && ln -s file link") == 0);
    REQUIRE_OK(write_file(sh.path + "/link", "new"));
    CHECK((sh("test -L link && cat file") == 0 && sh.out == "new"));
    CHECK_FAILS(write_file(sh.path + "/no/file", ""), "/no/file: No such");
}

TEST_CASE("synth writes nothing for a vocabulary that is too small for its tokenizer") {
    Shell sh;
    CHECK(
        sh(R"(sed 's/"vocab_size": 512/"vocab_size": 258/' "$F/llama/config.json" >c; spillway synth c m)") ==
        1);
    CHECK((sh.said("needs from 259") && !path_exists(sh.path + "/m")));
}

}  // namespace spillway
