#include "text/chat_support.h"
#include "text/deepseek_release.h"
#include "text/markers.h"

namespace spillway::chat_tests {
namespace {

const std::string kTools =
    R"(,"tools":[{"type":"function","function":{"name":"f","strict":true,"a":[1,"é,:"]}}])";

// Two calls, answered in the other order.
std::string tool_talk(const char* last_id = "1") {
    return strf(R"({"messages":[{"role":"user","content":"Go"},{"role":"assistant","tool_calls":[
        {"id":"1","function":{"name":"f","arguments":{"s":"\"x\"","o":{"k":[1,null]}}}},
        {"id":"2","function":{"name":"g"}}]},
        {"role":"tool","tool_call_id":"2","content":"B"},{"role":"tool","tool_call_id":"%s","content":"A"}])",
                last_id);
}

TEST_CASE("DeepSeek keeps earlier reasoning only in V4, and only with tools") {
    for (const char* type : {"deepseek_v32", "deepseek_v4"}) {
        const Chat chat(type);
        const std::string talk =
            "<｜begin▁of▁sentence｜><｜User｜> Hi "
            "<｜Assistant｜></think>Yes?<｜end▁of▁sentence｜><｜User｜>Bye";
        CHECK(shown(chat, kTalk + "}") == talk + "<｜Assistant｜><think>");
        CHECK(shown(chat, kTalk + R"(,"thinking":false})") == talk + "<｜Assistant｜></think>");
        CHECK(shown(chat, kTalk + R"(,"add_generation_prompt":false})") == talk);
        CHECK(holds(shown(chat, kTalk + kTools + "}"), "<think>Hm.</think>") ==
              (chat.format.calls == CallFormat::deepseek_v4));
        CHECK(shown(chat, kTalk + kTools + R"(,"tool_choice":"none"})") == shown(chat, kTalk + "}"));
        CHECK(holds(
            shown(
                chat,
                kHi +
                    R"(,"response_format":{"type":"json_schema","json_schema":{"schema":{"y":1,"x":[]}}}})"),
            "to reply:\n{\"y\": 1, \"x\": []}<｜User｜>"));
        CHECK(chat.format.stop_ids == std::vector{find_control(chat.tokenizer, "<｜end▁of▁sentence｜>")});
    }
}

TEST_CASE("DeepSeek V3.2 puts results after the calls, and V4 in a user's turn") {
    const std::string invokes =
        "<｜DSML｜invoke name=\"f\">\n"
        "<｜DSML｜parameter name=\"s\" string=\"true\">\"x\"</｜DSML｜parameter>\n"
        "<｜DSML｜parameter name=\"o\" string=\"false\">{\"k\": [1, null]}</｜DSML｜parameter>\n"
        "</｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n";
    const Chat v32("deepseek_v32"), v4("deepseek_v4");
    CHECK(shown(v32, tool_talk() + kTools + "}")
              .ends_with("<think></think>\n\n<｜DSML｜function_calls>\n" + invokes +
                         "</｜DSML｜function_calls><｜end▁of▁sentence｜>"
                         "\n\n<function_results>\n<result>B</result>\n<result>A</result>\n</"
                         "function_results>\n\n<think>"));
    CHECK(shown(v4, tool_talk() + kTools + "}")
              .ends_with("<think></think>\n\n<｜DSML｜tool_calls>\n" + invokes +
                         "</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
                         "<｜User｜><tool_result>A</tool_result>\n\n<tool_result>B</"
                         "tool_result><｜Assistant｜><think>"));
    CHECK(holds(
        shown(
            v4,
            R"({"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{a"}}]}]})"),
        R"(name="arguments" string="true">{a</)"));
}

TEST_CASE("V4.1 marks system text, always gives its effort, and has other tags") {
    const Chat chat("deepseek_v41");
    const auto effort = [](int number) {
        return strf(
            "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: %d (range 1-100, the higher the value, the "
            "more thorough the reasoning)\n\n",
            number);
    };
    const std::string question = "<｜User｜>Hi<｜Assistant｜>";
    CHECK(shown(chat, kHi + "}") == effort(75) + question + "<think>");
    CHECK(shown(chat, kHi + R"(,"thinking":false})") == "<｜begin▁of▁sentence｜>" + question + "</think>");
    for (const auto& [level, number] :
         {std::pair("minimal", 50), {"medium", 75}, {"xhigh", 75}, {"max", 100}})
        CHECK(shown(chat, kHi + strf(R"(,"reasoning_effort":"%s"})", level)).starts_with(effort(number)));
    CHECK(shown(chat, R"({"messages":[{"role":"system","content":"A"},{"role":"user","content":"Hi"},
        {"role":"assistant","content":"B","reasoning_content":"Hm."},{"role":"system","content":"C"}]})") ==
          effort(75) + "A" + question + "</think>B<｜end▁of▁sentence｜><｜System｜>C<｜Assistant｜><think>");
    const std::string calls = shown(chat, tool_talk() + kTools + "}");
    CHECK(holds(calls,
                "\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"f\">\n<｜DSML｜ parameter name=\"s\" "
                "string=\"true\">\"x\"</｜DSML｜ parameter>\n"));
    CHECK(!holds(calls, "tool_calls"));
}

TEST_CASE("V4's efforts moved up one step with the DSpark release") {
    Chat chat("deepseek_v4");
    const auto at = [&](const char* effort) {
        return shown(chat, kHi + strf(R"(,"reasoning_effort":"%s"})", effort));
    };
    const std::string plain = at("low"), old_max = at("max");
    CHECK(at("high") == plain);
    CHECK(holds(old_max, "Absolute maximum"));
    REQUIRE_OK(write_file(chat.folder.path + "/config.json", R"({"dspark_block_size":5})"));
    REQUIRE_OK(chat_format_load(chat.folder.path, "deepseek_v4", chat.tokenizer, &chat.format));
    CHECK(at("low") == plain);
    CHECK(at("high") == old_max);
    CHECK(holds(at("max"), "Beyond maximum"));
}

TEST_CASE("V4's release is known by its encoder, else by its name, else by its draft head") {
    const TempFolder folder;
    const auto is_revised = [&](const char* config) {
        bool revised = false;
        REQUIRE_OK(write_file(folder.path + "/config.json", config));
        REQUIRE_OK(has_revised_efforts(folder.path, &revised));
        return revised;
    };
    const char* preview = R"({"dspark_block_size":5,"_name_or_path":"deepseek-ai/DeepSeek-V4-Pro-DSpark"})";
    CHECK_FALSE(is_revised(preview));
    CHECK(is_revised(R"({"_name_or_path":"DeepSeek-V4-Flash-0731"})"));
    REQUIRE_OK(write_file(folder.path + "/encoding_dsv4.py", "Reasoning Effort: Beyond maximum"));
    CHECK(is_revised(preview));
}

TEST_CASE("DeepSeek takes system and assistant messages anywhere") {
    const auto talk = [](const Chat& chat, std::string_view roles) {
        std::string messages;
        for (const char letter : roles) {
            const char* role = letter == 's'   ? "system"
                               : letter == 'u' ? "user"
                               : letter == 't' ? "tool"
                                               : "assistant";
            messages += strf(R"(,{"role":"%s","content":"%c"})", role, letter);
        }
        return shown(chat, R"({"thinking":false,"messages":[)" + messages.substr(1) + "]}")
            .substr(std::string_view(kDeepseekMarkers[1]).size());
    };
    const std::string open = "<｜Assistant｜></think>", answer = open + "a<｜end▁of▁sentence｜>";
    const Chat v32("deepseek_v32"), v4("deepseek_v4");
    const auto check = [&](const Chat* chat) {
        CHECK(talk(*chat, "susau") == "s<｜User｜>u\n\ns" + answer + "<｜User｜>u" + open);
        CHECK(talk(*chat, "ssaa") == "s\n\ns" + answer + answer + open);
        CHECK(talk(*chat, "uas") == "<｜User｜>u" + answer + "s" + open);
        CHECK(shown(*chat, R"({"messages":[{"role":"user"},{"role":"system"}])" + kTools + "}")
                  .ends_with("<｜User｜>\n\n<｜Assistant｜><think>"));
    };
    check(&v32);
    check(&v4);
    CHECK(talk(v4, "uats").ends_with("<tool_result>t</tool_result>\n\ns" + open));
    CHECK(talk(v32, "uats").ends_with("</function_results><｜User｜>s" + open));
}

TEST_CASE("a template in DeepSeek's folder takes the place of its own format") {
    Chat chat("deepseek_v4");
    REQUIRE_OK(
        write_file(chat.folder.path + "/chat_template.jinja", "<｜User｜>Q: {{ messages[-1].content }}"));
    REQUIRE_OK(chat_format_load(chat.folder.path, "deepseek_v4", chat.tokenizer, &chat.format));
    CHECK(shown(chat, kHi + "}") == "<｜User｜>Q: Hi");
}

}  // namespace
}  // namespace spillway::chat_tests
