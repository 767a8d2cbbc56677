// Chat's commands, and the ways in which files reach a prompt.
#include <nlohmann/json.hpp>

#include "app/conversations.h"
#include "app/shell.h"

namespace spillway {
namespace {

struct ChatShell : Shell {
    ChatShell() { REQUIRE((*this)("spillway synth \"$F/kimi_k3\" m") == 0); }

    int chat(const std::string& lines, const std::string& options = "") {
        REQUIRE_OK(write_file(path + "/lines", lines));
        return (*this)("spillway chat m --max-tokens 8 --temperature 5 --seed 1 <lines " + options);
    }

    std::string folder() const { return path + "/data/spillway/conversations"; }

    ChatRequest saved() const {
        Conversation conversation;
        REQUIRE_OK(conversation_load(folder(), "last", &conversation));
        return conversation.request;
    }

    // All but the answers.
    std::string asked() const {
        std::string all;
        for (const Message& m : saved().messages) all += (m.role == "assistant" ? "" : message_text(m)) + '|';
        return all;
    }
};

}  // namespace

TEST_CASE("/retry, /edit and /undo change the last turn, and a turn that fails changes nothing") {
    ChatShell sh;
    REQUIRE(sh.chat("one\ntwo\n", "--think off") == 0);
    const std::string first = message_text(sh.saved().messages[3]);
    REQUIRE(sh.chat("/retry\n", "--resume last") == 0);
    CHECK((sh.asked() == "one||two||" && message_text(sh.saved().messages[3]) != first));
    REQUIRE(sh.chat("/edit  three \n", "--resume last") == 0);
    CHECK(sh.asked() == "one||three||");
    CHECK(sh.chat("/edit " + std::string(2000, 'x') + '\n', "--resume last --context 1000") == 1);
    CHECK(sh.asked() == "one||three||");
    REQUIRE(sh.chat("/undo\nfour\n/undo\n", "--resume last") == 0);
    CHECK(sh.asked() == "one||");
    CHECK((sh.chat("/retry\n") == 1 && sh.said("no message yet")));
    CHECK(conversation_ids(sh.folder()).size() == 1);
}

TEST_CASE("an unknown command reaches neither the model nor the saved conversation") {
    ChatShell sh;
    CHECK((sh.chat("/retyr\n") == 1 && sh.said("did you mean /retry?") && !path_exists(sh.folder())));
    CHECK((sh.chat("/undo it\n") == 1 && sh.said("takes nothing")));
    REQUIRE(sh.chat("/usr/bin\n /tmp\n/* c */\n/exit\nnever\n") == 0);
    CHECK(sh.asked() == "/usr/bin|| /tmp||/* c */||");
}

TEST_CASE(
    "/system and /effort are saved with the conversation, /stats describes it, and /delete removes it") {
    ChatShell sh;
    REQUIRE(sh.chat("/system Be brief.\n/effort LOW\none\n/stats\n", "--system old") == 0);
    CHECK((sh.asked() == "Be brief.|one||" && sh.saved().reasoning_effort == "low" &&
           sh.said("experts from RAM")));
    REQUIRE(sh.chat("/system off\ntwo\n", "--resume last --effort max") == 0);
    CHECK((sh.asked() == "one||two||" && sh.saved().reasoning_effort == "max"));
    REQUIRE(sh.chat("other\n", "--effort none") == 0);
    CHECK(!sh.saved().thinking);
    CHECK((sh.chat("", "--effort hard") == 2 && sh.said("xhigh")));
    CHECK(sh.chat("/delete ../../../m/config\n") == 1);
    REQUIRE(sh.chat("/delete\n", "--resume last") == 0);
    CHECK(sh.asked() == "one||two||");
    CHECK(recent_messages(sh.folder(), 5) == std::vector<std::string>{"one", "two"});
}

TEST_CASE("a file goes with the next message, in a fence that it cannot close") {
    ChatShell sh;
    REQUIRE_OK(write_file(sh.path + "/a b.md", "\uFEFFone\r\n```\r\n"));
    REQUIRE_OK(write_file(sh.path + "/c", "two"));
    REQUIRE(sh.chat("/file 'a b.md'\nwhy\nand\n", "--file ./c") == 0);
    CHECK(sh.asked() == "c:\n```\ntwo\n```\n\na b.md:\n``````\none\n```\n``````\n\nwhy||and||");
    CHECK((sh.chat("/file missing\n") == 1 && sh.said("missing")));
    CHECK((sh.chat("/file m/model.safetensors.index.json\n", "--file -") == 2 && sh.said("standard input")));
}

TEST_CASE("run uses both standard input and its PROMPT, and does not hang on a pipe that stays empty") {
    ChatShell sh;
    const std::string run = "spillway run m --json --max-tokens 4 --temperature 0 --exact ";
    const auto answer = [&](const std::string& command) {
        REQUIRE(sh(command) == 0);
        const Json report = Json::parse(sh.out);
        return Json{report["prompt_tokens"], report["tokens"]};
    };
    const Json both = answer(run + "'notes\n\nwhy'"), alone = answer(run + "why");
    CHECK(both != alone);
    CHECK(answer("echo notes | " + run + "why") == both);
    CHECK(answer("(sleep 1; echo notes) | " + run + "why") == both);
    CHECK(answer("echo notes | " + run + "--file - why") == answer(run + "'```\nnotes\n```\n\nwhy'"));
    CHECK(answer("mkfifo idle && " + run + "why <>idle") == alone);
    CHECK(sh.said("nothing has come on standard input"));
}

TEST_CASE("a mistyped name gets a suggestion") {
    Shell sh;
    CHECK((sh("spillway plan deepseek-v4-flsh") == 1 && sh.said("did you mean deepseek-v4-flash?")));
    CHECK((sh("spillway pull smollm2") == 2 && sh.said("did you mean smollm2-1.7b?")));
    CHECK((sh("spillway run something-else Hi") == 1 && !sh.said("did you mean")));
}

}  // namespace spillway
