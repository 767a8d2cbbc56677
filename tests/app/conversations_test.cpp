// No turn of a conversation is lost.
#include "app/conversations.h"

#include <thread>

#include "app/shell.h"

namespace spillway {

TEST_CASE("two writers that go on from one conversation both keep their turn") {
    for (int round = 0; round < 20; round++) {
        const TempFolder folder;
        Conversation first = {.request = {.messages = {{"user", {"start"}}}}};
        REQUIRE_OK(conversation_save(folder.path, first));
        Conversation second = first;
        first.request.messages.push_back({"user", {"ALPHA"}});
        second.request.messages.push_back({"user", {"BRAVO"}});
        Status other;
        std::thread writer([&] { other = conversation_save(folder.path, second); });
        const Status own = conversation_save(folder.path, first);
        writer.join();
        REQUIRE((own.ok() && other.ok()));
        for (const Conversation* saved : {&first, &second}) {
            Conversation read;
            REQUIRE_OK(conversation_load(folder.path, saved->id, &read));
            CHECK(read.request.messages.back().content == saved->request.messages.back().content);
        }
    }
}

TEST_CASE("an answer is saved as far as it got when the terminal hangs up or the output closes") {
    const std::string chat = "spillway chat m --threads 1 --temperature 0";
    const std::string endings[] = {
        "env --default-signal=HUP " + chat +
            " <ask >pipe & exec 3<pipe; head -c 20 <&3; kill -HUP $!; cat <&3; wait $!",
        chat + " <ask >pipe & head -c 20 pipe; wait $!"};
    for (const std::string& ending : endings) {
        Shell sh;
        REQUIRE(sh("sed -E 's/(\"max_position_embeddings\": )[0-9]+/\\165536/' \"$F/llama/config.json\" "
                   ">c.json && "
                   "spillway synth c.json m --seed 1 && mkfifo pipe && echo 'hello there' >ask") == 0);
        CHECK(sh(ending) == 1);
        Conversation saved;
        REQUIRE_OK(conversation_load(sh.path + "/data/spillway/conversations", "last", &saved));
        REQUIRE(saved.request.messages.size() == 2);
        CHECK(saved.request.messages[1].content[0].size() >= 20);
    }
}

}  // namespace spillway
