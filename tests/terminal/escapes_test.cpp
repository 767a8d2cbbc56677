// Nothing that a model writes, or that a file holds, reaches a terminal as a command.
#include <algorithm>

#include "app/shell.h"
#include "terminal/channel.h"
#include "terminal/console.h"
#include "text/encoding.h"

namespace spillway {

static bool has_c1(std::string_view text) {
    const auto is_c1 = [](uint8_t a, uint8_t b) { return a == 0xC2 && b >= 0x80 && b < 0xA0; };
    return std::ranges::adjacent_find(text, is_c1) != text.end();
}

// What the command shows on a terminal, which must not have to obey any of it.
static std::string shown(Shell& sh, const std::string& command) {
    CAPTURE(command);
    const Channel terminal = open_terminal();
    sh(strf("export NO_COLOR=1; (%s) >%s 2>&1", command.c_str(), terminal.program.path.c_str()));
    std::string text = output(terminal);
    for (const std::string_view own : {"\r\n", "\033[K"})  // a line's end, and the progress bar
        for (size_t at; (at = text.find(own)) != text.npos;) text.replace(at, own.size(), "\n");
    CHECK_FALSE(has_c1(text));
    CHECK(std::ranges::none_of(text,
                               [](uint8_t c) { return (c < ' ' && c != '\n' && c != '\r') || c == 0x7F; }));
    return text;
}

TEST_CASE("a model that writes escape sequences, whole or in pieces, shows only their harmless parts") {
    std::string vocab;
    int id = 0;
    for (const char* token :
         {"u",          "s",    "e",  "r",      "a",    "i",     "t",    "n",    "\n",   "\033", "[2J",
          "\033]0;x\a", "\x7f", "\b", "\u009b", "\xc2", "a\xc2", "\x9b", "\x9d", "\x90", "\x85"}) {
        vocab += strf(R"(%s"%s":%d)", id ? "," : "", to_byte_level(token).c_str(), id);
        id++;
    }
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m") == 0);
    REQUIRE_OK(write_file(
        sh.path + "/m/tokenizer.json",
        strf(R"({"added_tokens":[{"id":%d,"content":"<|im_start|>"},{"id":%d,"content":"<|im_end|>"}],)"
             R"("pre_tokenizer":{"type":"ByteLevel"},"model":{"vocab":{%s},"merges":[]}})",
             id, id + 1, vocab.c_str())));
    const std::string noise = " --temperature 100 --seed 1 --max-tokens 1000 ";
    const std::string run = "spillway run m a --ignore-eos" + noise;
    REQUIRE(sh(run) == 0);
    const std::string exact = sh.out;
    REQUIRE(exact.find("\033]0;x\a") != exact.npos);
    REQUIRE(exact.find("\u009d") != exact.npos);  // which no one token spells
    CHECK(shown(sh, run).find(printable(exact)) != std::string::npos);
    CHECK(shown(sh, run + "--json").find("[2J") != std::string::npos);
    CHECK(shown(sh, "printf 'a\\na\\na\\na\\n' | spillway chat m" + noise).find("]0;x") != std::string::npos);
}

TEST_CASE("text from checkpoints and saved conversations is harmless in messages, lists and logs") {
    const char* evil = R"(\u001b]0;x\u0007\u009b\u007fevil)";
    Shell sh;
    REQUIRE(sh("spillway synth \"$F/llama\" m && mkdir -p data/spillway/conversations") == 0);
    REQUIRE_OK(write_file(sh.path + "/c", strf(R"({"model_type":"%s"})", evil)));
    REQUIRE_OK(
        write_file(sh.path + "/m/model.safetensors.index.json", strf(R"({"weight_map":{"w":"%s"}})", evil)));
    REQUIRE_OK(write_file(
        sh.path + "/data/spillway/conversations/\033c.json",
        strf(R"({"version":1,"model":"%s","messages":[{"role":"user","content":"%s"}]})", evil, evil)));
    for (const char* command : {"spillway plan c", "spillway run m a", "spillway run m a 2>&1 | cat",
                                "spillway chat --list", "spillway chat --resume last"})
        CHECK(shown(sh, command).find("]0;xevil") != std::string::npos);
}

}  // namespace spillway
