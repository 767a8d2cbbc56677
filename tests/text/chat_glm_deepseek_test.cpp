#include "text/chat_support.h"

namespace spillway::chat_tests {
namespace {

const char* const kGlm5 = "[gMASK] enable_thinking";
const char* const kGlm51 = "[gMASK] enable_thinking tool_to_json";
const char* const kGlm52 = "[gMASK] enable_thinking tool_to_json Reasoning Effort";
const char* const kGlm53 = "[gMASK] tool_to_json Reasoning Effort";

Status use_glm(Chat& chat, const char* source) {
    TRY(write_file(chat.folder.path + "/chat_template.jinja", source));
    return chat_format_load(chat.folder.path, "glm_moe_dsa", chat.tokenizer, &chat.format);
}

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

TEST_CASE("GLM's versions differ in effort, in the empty think block and in the reasoning they keep") {
    Chat chat("glm4_moe_lite");
    const auto talk = [](const char* effort, const char* thought, const char* opening) {
        return strf("[gMASK]<sop>%s<|user|> Hi <|assistant|>%sYes?<|user|>Bye<|assistant|>%s", effort,
                    thought, opening);
    };
    const char *max = "<|system|>Reasoning Effort: Max", *empty = "<think></think>",
               *kept = "<think>Hm.</think>";
    CHECK(chat.format.stop_ids.size() == 3);
    CHECK(shown(chat, kTalk + "}") == talk("", "</think>", "<think>"));
    CHECK(shown(chat, kTalk + R"(,"thinking":false,"clear_thinking":false})") == talk("", kept, "</think>"));
    REQUIRE_OK(use_glm(chat, kGlm52));
    CHECK(shown(chat, kTalk + R"(,"reasoning_effort":"low"})") == talk(max, empty, "<think>"));
    CHECK(shown(chat, kTalk + R"(,"thinking":false})") == talk("", empty, empty));
    REQUIRE_OK(use_glm(chat, kGlm53));
    CHECK(shown(chat, kTalk + "}") == talk(max, kept, "<think>"));
    CHECK(shown(chat, kTalk + R"(,"reasoning_effort":"low","clear_thinking":true})") ==
          talk("<|system|>Reasoning Effort: Low", empty, "<think>"));
    CHECK(holds(shown(chat, R"({"messages":[{"role":"assistant","content":"<think>a</think> b "}]})"),
                "<think>a</think>b<|assistant|>"));
}

TEST_CASE("GLM's versions differ in how tools are declared and answered") {
    Chat chat("glm_moe_dsa");
    const std::string calls =
        R"(<tool_call>f<arg_key>s</arg_key><arg_value>"x"</arg_value><arg_key>o</arg_key>)"
        R"(<arg_value>{"k": [1, null]}</arg_value></tool_call><tool_call>g</tool_call>)";
    const auto results = [](char first, char second) {
        return strf("<|observation|><tool_response>%c</tool_response><tool_response>%c</tool_response>",
                    first, second);
    };
    const auto says = [&](const std::string& words, const char* last_id = "1") {
        return holds(shown(chat, tool_talk(last_id) + kTools + "}"), words);
    };
    REQUIRE_OK(use_glm(chat, kGlm5));
    CHECK(says(R"({"type": "function", "function": {"name": "f", "strict": true, "a": [1, "é,:"]}})"));
    CHECK(says("<|assistant|></think>" + calls + results('B', 'A')));
    REQUIRE_OK(use_glm(chat, kGlm51));
    CHECK(says("<tools>\n{\"name\": \"f\", \"a\": [1, \"é,:\"]}\n</tools>"));
    CHECK(says("<|assistant|><think></think>" + calls + results('B', 'A')));
    REQUIRE_OK(use_glm(chat, kGlm53));
    CHECK(says(results('A', 'B')));
    for (const char* unclear : {"2", "9"}) CHECK(says(results('B', 'A'), unclear));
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
              (chat.format.style == ChatStyle::deepseek_v4));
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

TEST_CASE("GLM and DeepSeek refuse what their formats cannot say") {
    Chat glm("glm_moe_dsa");
    const Chat v32("deepseek_v32"), v4("deepseek_v4");
    Prompt p;
    CHECK_FAILS(render(glm, kHi + R"(,"reasoning_effort":"high"})", &p), "reasoning_effort");
    CHECK_FAILS(render(v32, kHi + R"(,"reasoning_effort":"high"})", &p), "reasoning_effort");
    CHECK_FAILS(render(v4, kHi + R"(,"reasoning_effort":"medium"})", &p), "medium");
    CHECK_FAILS(render(v4, kHi + R"(,"tools":[{"type":"function"}]})", &p), "tools[0]");
    REQUIRE_OK(use_glm(glm, kGlm53));
    CHECK_FAILS(render(glm, kHi + R"(,"thinking":false})", &p), "leave thinking on");
    CHECK_FAILS(use_glm(glm, "[INST]"), "unknown chat template");
}

}  // namespace
}  // namespace spillway::chat_tests
