// The command line, through the program itself.
#include <dlfcn.h>

#include <nlohmann/json.hpp>

#include "app/conversations.h"
#include "app/options.h"
#include "app/shell.h"
#include "text/retokenize.h"

namespace spillway {

TEST_CASE("synth, tokenize, run and logits agree with each other") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/kimi_k3\" m --layers 4 --experts 6 --seed 3") == 0);
    REQUIRE(
        sh(R"(echo '{"messages": [{"role": "user", "content": "Hi"}], "thinking": false}' | spillway tokenize m --chat)") ==
        0);
    const Json prompt = Json::parse(sh.out)["ids"];
    REQUIRE(sh("spillway run m Hi --think off --temperature 0 --max-tokens 3 --ignore-eos --json") == 0);
    const Json report = Json::parse(sh.out);
    CHECK((report["prompt_tokens"] == prompt.size() && report["generated_tokens"] == 3));

    REQUIRE_OK(write_file(sh.path + "/ids.json", "\xef\xbb\xbf" + prompt.dump(1) + "\r\n"));
    REQUIRE(sh("spillway logits m --tokens ids.json --out l.npy") == 0);
    std::string npy;
    REQUIRE_OK(read_file(sh.path + "/l.npy", &npy));
    CHECK(npy.find(strf("'shape': (%zu, 512)", prompt.size())) != std::string::npos);
    float last[512];
    memcpy(last, npy.data() + npy.size() - sizeof last, sizeof last);
    CHECK(report["tokens"][0] == std::ranges::max_element(last) - last);

    REQUIRE(sh("SPILLWAY_MAX_TOKENS=3 SPILLWAY_TEMPERATURE=9 spillway run m --tokens ids.json --temperature "
               "0 --ignore-eos --json") == 0);
    CHECK(Json::parse(sh.out)["tokens"] == report["tokens"]);
}

TEST_CASE("chat does not recompute earlier turns, and fails when a piped turn does") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/kimi_k3\" m && ln -s \"$(command -v spillway)\" kimi_k3") == 0);
    REQUIRE(sh("printf 'one\\ntwo\\n' | kimi_k3 m --max-tokens 2 --seed 1") == 0);
    CHECK(sh.err.find(", 0 cached") != std::string::npos);
    CHECK(sh.err.find(", 0 cached") == sh.err.rfind(", 0 cached"));
    CHECK(sh.err.find(" cached") != sh.err.rfind(" cached"));
    CHECK((sh("echo one | kimi_k3 m --context 8") == 1 && sh.said("the context holds 8")));
    CHECK((sh("spillway synth \"$F/llama\" l && kimi_k3 l") == 1 && sh.said("is a llama model")));
}

TEST_CASE("qwen4 and hy4 chat with their own families, and have toggles") {
    Shell sh;
    REQUIRE(sh(R"(spillway synth "$F/qwen4_exp" q && spillway synth "$F/hy_v4" h)") == 0);
    REQUIRE(sh("ln -s \"$(command -v spillway)\" qwen4 && ln -s qwen4 hy4") == 0);
    CHECK(
        (sh("echo Hi | qwen4 q --max-tokens 2 && echo Hi | hy4 h --max-tokens 2") == 0 && sh.said("tok/s")));
    CHECK((sh("hy4 q") == 1 && sh.said("is a qwen4_exp model")));
    CHECK((sh("QWEN4_CUDA=maybe qwen4 q") == 2 && sh.said("QWEN4_CUDA")));
    CHECK((sh("HY4_VK=maybe hy4 h") == 2 && sh.said("HY4_VK")));
}

TEST_CASE("plan leaves n-gram tables on the drive, synth sizes them, and bench times them") {
    Shell sh;
    const auto answer = [&](const std::string& command) {
        Json json;
        REQUIRE(sh(command) == 0);
        REQUIRE_OK(parse_json(sh.out, command, &json));
        return json;
    };
    const Json real = answer("spillway plan qwen3.8-flash-next-fp8 --ram 1000G --backends cpu --json");
    CHECK(real["ngram_tables"]["disk_bytes"] == int64_t(128) * 2500012 * 160);
    CHECK(real["ngram_tables"]["ram_bytes"] < 100'000'000);
    CHECK(real["read_per_token"]["disk_bytes"] == 0);

    REQUIRE(sh(R"(spillway synth "$F/deepseek_v41" m && spillway synth m few --ngram-rows 7)") == 0);
    const auto table_bytes = [&](const char* model) {
        return answer(strf("spillway plan %s --json", model))["ngram_tables"]["disk_bytes"].get<int64_t>();
    };
    CHECK(table_bytes("few") < table_bytes("m"));
    const Json timed = answer("spillway bench m --ngram-tables --prompt-tokens 20 --decode-tokens 3 --json");
    CHECK((timed["ngram_tables"]["prompt_rows"] > 20 && timed["ngram_tables"]["decode_share"] > 0));
    CHECK((sh(R"(spillway synth "$F/llama" l && spillway bench l --ngram-tables)") == 2 &&
           sh.said("has none")));
}

TEST_CASE("chat saves a conversation, starts fresh unless asked, and resumes it as if it had never stopped") {
    Shell sh;
    const std::string chat = "spillway chat --exact --temperature 0 --max-tokens 6 --think off ";
    REQUIRE(sh("spillway synth \"$F/kimi_k3\" m") == 0);
    REQUIRE(sh("printf 'one\\ntwo\\n' | " + chat + "m --save off") == 0);
    const std::string unbroken = sh.out;
    CHECK((!path_exists(sh.path + "/data") && !path_exists(sh.path + "/cache/spillway/prefixes")));

    REQUIRE((sh("echo one | " + chat + "m") == 0 && sh.said("saved as ")));
    const std::string first = sh.out;
    REQUIRE((sh("cd cache && echo two | " + chat + "--resume last") == 0 && sh.said(": 2 messages")));
    CHECK((first + sh.out == unbroken && !sh.said(" 0 cached")));
    REQUIRE((sh("echo three | " + chat + "m") == 0 && !sh.said("resuming")));
    REQUIRE(sh("spillway chat --list | awk '{print $2, $NF}'") == 0);
    CHECK(sh.out == "4 one\n2 three\n");
    CHECK((sh("spillway chat --resume ../x") == 1 && sh.said("--list")));
    CHECK((sh("echo one | XDG_DATA_HOME=m/config.json " + chat + "m") == 1 && sh.said("was not saved")));
}

TEST_CASE("a conversation of the first format opens, and two chats that go on from it both keep theirs") {
    const TempFolder folder;
    REQUIRE_OK(
        write_file(folder.path + "/a.json", R"({"version":1,"model":"m","thinking":false,"tokens":[1,2],
        "messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":"Yes?","reasoning_content":"Hm."}]})"));
    Conversation first, second, found;
    REQUIRE_OK(conversation_load(folder.path, "a", &first));
    (second = first).request.messages.pop_back();
    REQUIRE_OK(conversation_save(folder.path, first));
    REQUIRE_OK(conversation_save(folder.path, second));
    REQUIRE_OK(conversation_load(folder.path, "a", &found));
    CHECK((found.request.messages.at(1).reasoning == "Hm." && !found.request.thinking &&
           found.tokens.size() == 2));
    CHECK((second.id != "a" && list_folder(folder.path).size() == 2));
}

TEST_CASE("plan needs only a config, and what does not fit is a result there and a refusal elsewhere") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/deepseek_v4\" m && mkdir c && cp m/config.json c") == 0);
    REQUIRE(sh("spillway plan m --json --backends cpu") == 0);
    const Json checked = Json::parse(sh.out);
    REQUIRE(sh("spillway plan c --json --backends cpu") == 0);
    const Json shapes = Json::parse(sh.out);
    CHECK((shapes["fits"] == true && shapes["expected_decode_tok_s"] == checked["expected_decode_tok_s"]));
    CHECK(shapes["weight_bytes"].get<double>() ==
          doctest::Approx(checked["weight_bytes"].get<double>()).epsilon(1e-3));
    CHECK((shapes["expected_prompt_s"] > 0 && shapes["expected_prompt_s"] == checked["expected_prompt_s"]));
    CHECK(shapes["backends"]["cpu"]["used"] == true);
    CHECK((sh("spillway plan c --backends cpu --vram 24G") == 0 && sh.said("--vram has no effect")));
    REQUIRE(sh("XDG_CACHE_HOME=. spillway plan c --json --gpu 9") == 0);
    const Json vulkan = Json::parse(sh.out)["backends"]["vulkan"];
    CHECK((vulkan["usable"] == false && vulkan["reason"].is_string()));
    REQUIRE(sh("spillway plan m --json --ram 64M") == 0);
    CHECK(Json::parse(sh.out)["fits"] == false);
    CHECK((sh("spillway run m hi --ram 64M") == 1 && sh.said("raise --ram")));
    CHECK((sh("spillway plan m --prefill-workspace-factor 1") == 2 && sh.said("from 2")));
}

TEST_CASE("plan counts the state that chat and serve keep") {
    Shell sh;
    REQUIRE(
        sh(R"(sed 's/"max_position_embeddings": [0-9]*/"max_position_embeddings": 131072/' "$F/kimi_k3/config.json" >c &&
                  spillway synth c m)") == 0);
    // What does not fit is refused with all its figures.
    const std::string tight = " m --ram 64M --backends cpu";
    const auto refusal = [&](const std::string& options) {
        REQUIRE(sh("spillway plan --json" + tight + options) == 0);
        return std::pair(Json::parse(sh.out)["reason"].get<std::string>(),
                         Json::parse(sh.out)["state"]["ram_bytes"]);
    };
    const auto chat = refusal(" --context 131072"), serve = refusal(" --context 131072 --parallel 3");
    CHECK((sh("spillway chat --context 131072" + tight) == 1 && sh.said(chat.first.c_str())));
    CHECK((sh("spillway serve --context 131072 --parallel 3 --port 0" + tight) == 1 &&
           sh.said(serve.first.c_str())));
    CHECK((sh("spillway run --context 131072" + tight + " hi") == 1 && !sh.said(chat.first.c_str())));
    CHECK(serve.second > chat.second);
}

TEST_CASE("under --draft auto, a head is left out where the weights need its memory") {
    Shell sh;
    const auto drive_bytes = [&](const std::string& options) {
        REQUIRE(sh("spillway plan deepseek-v4-flash-0731 --backends cpu --json " + options) == 0);
        return Json::parse(sh.out)["read_per_token"]["disk_bytes"].get<double>();
    };
    const double off = drive_bytes("--ram 12G --draft off");
    CHECK((drive_bytes("--ram 12G") < 1.01 * off && sh.said("the draft head is left out")));
    CHECK((drive_bytes("--ram 12G --draft 2") > 1.03 * off && !sh.said("draft head")));
    CHECK((drive_bytes("--ram 160G") < off && !sh.said("draft head")));

    // With few misses the trunk is most of a token's time, and drafts earn the head's memory back.
    REQUIRE(sh("spillway plan deepseek-v4-flash-0731 --backends cpu --json --ram 100G --context 1024") == 0);
    CHECK((Json::parse(sh.out)["read_per_token"]["disk_bytes"] > 0 && !sh.said("draft head")));
}

TEST_CASE("synth writes a draft head if asked, and run drafts with it") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/drafts/dspark.json\" m --layers 2 --draft-head") == 0);
    const std::string run = "spillway run m Hi --temperature 0 --max-tokens 6 --ignore-eos --json --draft ";
    REQUIRE(sh(run + "off") == 0);
    const Json plain = Json::parse(sh.out);
    REQUIRE((sh(run + "2") == 0 && !sh.said("draft head")));
    CHECK((plain["drafted"] == 0 && Json::parse(sh.out)["drafted"] >= 2));
    CHECK(Json::parse(sh.out)["tokens"] == plain["tokens"]);
    CHECK((sh(run + "16") == 2 && sh.said("auto, off or a number up to 15")));
    CHECK((sh("spillway synth \"$F/llama\" n --draft-head") == 2 && sh.said("has none")));
}

TEST_CASE("bench --sweep times prompts of every size up to a limit, and then streams") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/qwen3_moe\" m") == 0);
    REQUIRE(sh("spillway bench m --sweep --prompt-tokens 4 --parallel 2 --decode-tokens 2 --ram 256M "
               "--backends cpu --json") == 0);
    const Json points = Json::parse(sh.out)["sweep"];
    REQUIRE(points.size() == 4);
    CHECK((points[2]["rows"] == 3 && points[3]["work"] == "streams" && points[3]["rows"] == 2));
    const auto flops = [&](int i) { return points[i]["flops"].get<double>(); };
    CHECK(flops(3) == 2 * flops(0));  // every stream needs the head, and of a prompt only the last token
    CHECK((flops(1) < flops(3) && flops(2) - flops(1) == flops(1) - flops(0)));
    CHECK((sh("spillway bench --sweep") == 2 && sh.said("needs a MODEL")));
}

TEST_CASE("a model larger than --ram gives the same tokens within it, and the next run starts warm") {
    Shell sh;
    REQUIRE(
        sh(R"(sed 's/"moe_intermediate_size": [0-9]*/"moe_intermediate_size": 2048/' "$F/qwen3_moe/config.json" >c &&
                  spillway synth c m --experts 160 --layers 2)") == 0);
    const std::string run =
        "spillway run m 'a prompt' --max-tokens 8 --ignore-eos --json --context 256 --backends cpu";
    REQUIRE(sh(run) == 0);
    const Json want = Json::parse(sh.out)["tokens"];
    REQUIRE(sh(run + " --ram 256M --stats") == 0);
    CHECK((Json::parse(sh.out)["tokens"] == want && sh.said("from the drive") && sh.said("of the limit")));
    CHECK(sh("test -s cache/spillway/models/*/heat") == 0);

    REQUIRE(sh("spillway bench m --ram 256M --context 256 --prompt-tokens 64 --backends cpu --json") == 0);
    const Json report = Json::parse(sh.out)["model"];
    CHECK((report["replayed_routing"] == true && report["tiers"]["ram_hit_rate"] > 0.3 &&
           report["tiers"]["miss_rate"] > 0));
    // Sanitizers add memory. They are detected at run time, since a plain build may have compiled this file.
    if (dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace")) return;
    REQUIRE(
        sh(R"(mkfifo in; spillway chat m --ram 256M --context 1024 --max-tokens 40 --backends cpu <in >said 2>notes &
                  exec 3>in; seq -s ' ' 200 >&3
                  until grep -qs 'tok/s; prompt' notes || ! kill -0 $!; do sleep 0.05; done
                  awk '/VmHWM/ { print $2 }' /proc/$!/status; exec 3>&-; wait $!)") == 0);
    CHECK(std::stol(sh.out) < 256 << 10);
}

TEST_CASE("perplexity measures how far the settings move a model, and a format is encoded only once") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m && seq 50 >text") == 0);
    const auto divergence = [&](const std::string& options) {
        REQUIRE(sh("spillway perplexity m text --json --context 64 --step 20 " + options) == 0);
        const Json report = Json::parse(sh.out);
        CHECK((report["predicted_tokens"] == 140 - 3 && report["exact_perplexity"] > 100));
        return report["kl_divergence"].get<double>();
    };
    CHECK(divergence("--exact") == 0);
    const double q8 = divergence("--dense-format q8"), q4 = divergence("--dense-format q4");
    CHECK((q8 > 0 && q4 > 10 * q8 && sh.said("encoding")));
    CHECK((divergence("--dense-format q4 --expert-format q4") == q4 && !sh.said("encoding") &&
           sh.said("changes nothing")));
    CHECK((sh("spillway perplexity m text --dense-format q5") == 2 && sh.said("q8 or q4")));
    CHECK((sh("printf a >text; spillway perplexity m text") == 1 && sh.said("two tokens")));
}

TEST_CASE("wrong usage exits with 2 and failure with 1, each saying why") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m") == 0);
    CHECK((sh("spillway") == 2 && sh.said("no command")));
    CHECK((sh("spillway run m hi --threads 0") == 2 && sh.said("--threads 0")));
    CHECK((sh("SPILLWAY_VRAM=lots spillway run m hi") == 2 && sh.said("SPILLWAY_VRAM=lots")));
    CHECK((sh("spillway run m hi --backends gpu") == 2 && sh.said("cuda,hip,vulkan,cpu")));
    CHECK((sh("spillway run ./nowhere hi") == 1 && sh.said("nowhere")));
    CHECK((sh("echo '[1, -1]' >t; spillway logits m --tokens t --out o") == 1 && sh.said("entry 2")));
    CHECK((sh("echo '[1, 512]' >t; spillway logits m --tokens t --out o") == 1 &&
           !path_exists(sh.path + "/o")));
    CHECK((sh("spillway synth \"$F/llama\" .") == 1 && sh.said("synth did not write")));
    CHECK((sh("spillway --version") == 0 && sh.out.find("cpu") != std::string::npos));
}

TEST_CASE("sizes are powers of 1024, and a family's toggles edit the chain") {
    const Environment environment = [](const char* name) {
        return std::string_view(name) == "K3_VK" ? "1" : std::string_view(name) == "K3_CUDA" ? "0" : nullptr;
    };
    const char* arguments[] = {"spillway", "chat", "--vram", "1.5gb", "--backends", "cuda,cpu"};
    Options options;
    REQUIRE_OK(parse_options(arguments, environment, &options));
    CHECK(options.machine.vram_bytes == std::vector<int64_t>{3 << 29});
    std::vector<WantedBackend> gpus;
    REQUIRE_OK(choose_gpus(options, environment, &kKimiK3, true, &gpus));
    CHECK((gpus.size() == 1 && gpus[0].backend == Backend::vulkan && gpus[0].named));
    REQUIRE_OK(choose_gpus(options, environment, &kLlama, true, &gpus));
    CHECK((gpus.size() == 1 && gpus[0].backend == Backend::cuda));
}

TEST_CASE("a prompt takes over the known spelling of its start, but never across a control token") {
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/kimi_k3\" m --layers 1") == 0);
    REQUIRE(sh("sed 's/\"vocab_size\": 512/\"vocab_size\": 513/' m/config.json >c && spillway synth c m") ==
            0);
    Tokenizer tokenizer;
    REQUIRE_OK(tokenizer_load(sh.path + "/m", &tokenizer));
    using Ids = std::vector<int32_t>;
    const auto bytes_of = [&](int32_t id) {
        Ids ids;
        for (const char byte : token_bytes(tokenizer, id)) ids.push_back(uint8_t(byte));
        return ids;
    };
    const int32_t joined = 256, control = find_control(tokenizer, "<|sep|>");
    Ids apart = bytes_of(joined), spelled = bytes_of(control);
    apart.insert(apart.end(), {control, 'x'});
    CHECK(retokenize(tokenizer, apart, Ids{joined, control, 'x', 'y'}).size() == apart.size() + 1);
    CHECK(retokenize(tokenizer, Ids{joined, control, 'z'}, apart) == Ids{joined, control, 'x'});
    CHECK(retokenize(tokenizer, Ids{control}, spelled) == spelled);
    CHECK(retokenize(tokenizer, spelled, Ids{control}) == Ids{control});
}

}  // namespace spillway
