// What clients send, what models write, and what is saved of both. An input's first byte picks the format.
#include <openssl/sha.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>

#include "app/conversations.h"
#include "base/file.h"
#include "base/unicode.h"
#include "engine/prefix_index.h"
#include "fuzz/target.h"
#include "server/api.h"
#include "text/markers.h"
#include "text/reply_grammar.h"
#include "text/retokenize.h"
#include "text/synthetic.h"
#include "text/templates.h"
#include "text/tool_json.h"

namespace spillway::fuzz {

using Seeds = std::vector<std::string>;
using View = std::string_view;

constexpr int kFormats = 10;
constexpr int32_t kFirstMarker = 300;

// It has the markers of every format, and is loaded from the first folder that is prepared.
static const Tokenizer& tokenizer_of(const std::string& folder) {
    static const Tokenizer tokenizer = [&] {
        std::vector<View> markers = {"[BOS]",
                                     "[EOS]",
                                     "<|end_of_msg|>",
                                     "<|open|>",
                                     "<|close|>",
                                     "<|sep|>",
                                     "<|im_start|>",
                                     "<|im_end|>",
                                     "<|begin_of_text|>",
                                     "<|start_header_id|>",
                                     "<|end_header_id|>",
                                     "<|eot_id|>",
                                     "<|start_of_role|>",
                                     "<|end_of_role|>",
                                     "<|end_of_text|>",
                                     "<|tool_call|>"};
        for (const View marker : kDeepseekMarkers)
            if (!marker.ends_with("think>")) markers.push_back(marker);
        std::string json, added;
        must(write_synthetic_tokenizer(folder, "glm_moe_dsa", kFirstMarker + std::ssize(kGlmMarkers)));
        must(read_file(folder + "/tokenizer.json", &json));
        for (size_t id = kFirstMarker + std::size(kGlmMarkers); const View marker : markers)
            added += strf(R"({"id":%zu,"content":"%s"},)", id++, marker.data());
        must(write_file(folder + "/tokenizer.json", json.insert(json.find('[') + 1, added)));
        Tokenizer loaded;
        must(tokenizer_load(folder, &loaded));
        return loaded;
    }();
    return tokenizer;
}

static uint8_t take_byte(View* input) {
    if (input->empty()) return 0;
    const char first = input->front();
    input->remove_prefix(1);
    return uint8_t(first);
}

static const ChatFormat& format_of(const std::string& folder, int choice) {
    static const std::vector<ChatFormat> formats = [&] {
        const Tokenizer& tokenizer = tokenizer_of(folder);
        std::vector<ChatFormat> loaded;
        const auto add = [&](const char* model_type) {
            must(chat_format_load(folder, model_type, tokenizer, &loaded.emplace_back()));
        };
        add("glm_moe_dsa");
        must(write_file(folder + "/tokenizer_config.json", "{}"));
        must(write_file(folder + "/config.json", "{}"));
        for (const char* model_type : {"kimi_k3", "deepseek_v32", "deepseek_v4"}) add(model_type);
        using namespace chat_tests;
        for (const std::string& source : {kChatml, kQwen3, kQwen3Thinking, kGranite, kStrict, kLlama3}) {
            must(write_file(folder + "/chat_template.jinja", source));
            add("llama");
        }
        return loaded;
    }();
    return formats.at(choice % kFormats);
}

static bool is_utf8(View text) { return valid_utf8_bytes(text) == text.size(); }

static bool is_object(View text) {
    Json json;
    return parse_json(text, "", &json).ok() && json.is_object();
}

static Status render(const ChatFormat& format, const Tokenizer& tokenizer, const ChatRequest& request,
                     Prompt* prompt) {
    TRY(chat_render(format, tokenizer, request, prompt));
    std::string spelled;
    for (const int32_t id : prompt->ids) spelled += token_bytes(tokenizer, id);
    assert(spelled == prompt->text);
    assert(std::max(prompt->system_end, prompt->turns_end) <= std::ssize(prompt->ids));
    return {};
}

constexpr const char* kSchema =
    R"({"type":"object","$defs":{"n":{"type":"integer","minimum":0}},"required":["text"],)"
    R"("properties":{"text":{"type":"string","maxLength":60,"pattern":"^a"},"line":{"$ref":"#/$defs/n"},)"
    R"("mode":{"enum":["add",7]},"spans":{"type":"array","items":{"const":1.5}},)"
    R"("force":{"anyOf":[{"type":["boolean","null"]}]}},"additionalProperties":false})";

static std::string tools() {
    return strf(R"([{"type":"function","function":{"name":"edit","strict":true,"parameters":%s}},)"
                R"({"type":"function","function":{"name":"wait"}}])",
                kSchema);
}

// ---- A reply, as text in which a marker's string is that marker.

static Seeds reply_seeds(const std::string& folder) {
    ChatRequest request = {.messages = {{.role = "user", .content = {"Go"}}}, .tools = tools()};
    const Message answer = {
        .role = "assistant",
        .content = {"1 < 2 é"},
        .reasoning = "Hm, 想.",
        .tool_calls = {{"a", "edit", R"({"text":"<b>\"&\n","line":7,"spans":[1.5,{"k":null}]})"},
                       {"b", "wait", "{}"}}};
    Seeds seeds;
    for (int choice = 0; choice < kFormats; choice++) {
        ChatRequest answered = request;
        answered.messages.push_back(answer);
        answered.generation_prompt = false;
        Prompt before, after;
        if (format_of(folder, choice).calls == CallFormat::llama3) continue;  // it has one call a turn
        must(render(format_of(folder, choice), tokenizer_of(folder), request, &before));
        must(render(format_of(folder, choice), tokenizer_of(folder), answered, &after));
        seeds.push_back(char(choice) + after.text.substr(before.text.size()));
    }
    return seeds;
}

static int32_t take_token(const Tokenizer& tokenizer, View* text) {
    if (View("<[\xef").find(text->front()) == View::npos) return take_byte(text);  // how markers begin
    for (int32_t id = kFirstMarker; id < token_count(tokenizer); id++) {
        if (!text->starts_with(token_bytes(tokenizer, id))) continue;
        text->remove_prefix(token_bytes(tokenizer, id).size());
        return id;
    }
    return take_byte(text);
}

static Status run_reply(const std::string& folder, View input) {
    const Tokenizer& tokenizer = tokenizer_of(folder);
    const int choice = take_byte(&input);
    const ChatFormat& format = format_of(folder, choice);
    std::vector<Tool> offered;
    must(read_tools(choice < 128 ? tools() : "", &offered));
    const bool reasons = format.can_think && choice % 64 < 32;
    const ReplyStart start = !reasons                                  ? ReplyStart::content
                             : format.pads_think && !format.must_think ? ReplyStart::undecided
                                                                       : ReplyStart::reasoning;
    ReplyParser parser = reply_begin(format, tokenizer, {.reply_start = start}, offered);
    ReplyParts parts;
    const auto add = [&](ReplyParts more) {
        for (ReplyPart& part : more) append_part(parts, std::move(part));
    };
    while (!input.empty()) add(reply_feed(parser, take_token(tokenizer, &input)));
    if (choice % 128 < 64) add(reply_stop(parser));
    add(reply_finish(parser));
    const Message reply = reply_message(parts);
    assert(parser.markup.empty() && is_utf8(reply.reasoning) && is_utf8(reply.content[0]));
    for (const ToolCall& call : reply.tool_calls)
        assert(find_tool(offered, call.name) && json_type(call.arguments));
    const size_t calls = reply.tool_calls.size();
    return calls >= 2 ? Status{} : fail("a call was lost");
}

const Target kReply = {"reply", reply_seeds, run_reply};

// ---- A request, taken as far as its prompt and the schemas of its tools.

constexpr const Api* kApis[] = {&kOpenAiChat, &kAnthropicMessages, &kOpenAiCompletions, &kOpenAiResponses};

static Seeds request_seeds(const std::string&) {
    const std::string plain = strf(
        R"({"messages":[{"role":"developer","content":"Be brief."},{"role":"user","content":[{"type":"text",)"
        R"("text":"Hi é"}]}],"temperature":0.5,"seed":-3,"stop":["x"],"logit_bias":{"5":-1},"logprobs":true,)"
        R"("top_logprobs":2,"max_tokens":9,"chat_template_kwargs":{"enable_thinking":true},"stream":true,)"
        R"("response_format":{"type":"json_schema","json_schema":{"schema":%s}}})",
        kSchema);
    const std::string calling = strf(
        R"({"messages":[{"role":"user","content":"Go"},{"role":"assistant","reasoning_content":"Hm",)"
        R"("tool_calls":[{"id":"a","function":{"name":"edit","arguments":"{\"text\":\"a\",\"line\":[1e3]}"}}]},)"
        R"({"role":"tool","tool_call_id":"a","content":"ok"}],"tools":%s,)"
        R"("tool_choice":{"type":"function","function":{"name":"edit"}}})",
        tools().c_str());
    const std::string anthropic = strf(
        R"({"system":[{"type":"text","text":"x-anthropic-billing-header: 1\nBe brief."}],"max_tokens":9,)"
        R"("messages":[{"role":"user","content":"Go"},{"role":"assistant","content":[{"type":"thinking",)"
        R"("thinking":"Hm"},{"type":"tool_use","id":"a","name":"edit","input":{"text":"a"}}]},{"role":"user",)"
        R"("content":[{"type":"tool_result","tool_use_id":"a","content":"ok"},{"type":"text","text":"More"}]}],)"
        R"("tools":[{"name":"edit","description":"d","input_schema":%s}],"tool_choice":{"type":"any"},)"
        R"("thinking":{"type":"enabled"},"stop_sequences":["x"],"top_k":-1})",
        kSchema);
    const std::string responses = strf(
        R"({"instructions":"Be brief.","input":[{"role":"user","content":[{"type":"input_image"}]},)"
        R"({"type":"reasoning","summary":[{"text":"Hm"}]},{"type":"function_call","call_id":"a","name":"edit",)"
        R"("arguments":"{}"},{"type":"function_call_output","call_id":"a","output":"\ud83d"}],)"
        R"("tools":[{"type":"namespace","name":"n","tools":[{"name":"edit","parameters":%s}]},)"
        R"({"type":"custom","name":"c"}],"reasoning":{"effort":"high"},"text":{"format":{"type":"text"}}})",
        kSchema);
    Seeds seeds = {char(2 * kFormats) + std::string(R"({"prompt":[[1,2]],"logprobs":1,"top_k":3})"),
                   char(2 * kFormats) + std::string(R"({"prompt":"Once","stop":"x","n":2})"),
                   char(3 * kFormats) + responses};
    for (int choice = 0; choice < kFormats; choice++) {
        seeds.push_back(char(choice) + plain);
        seeds.push_back(char(choice) + calling);
        seeds.push_back(char(kFormats + choice) + anthropic);
    }
    return seeds;
}

static Status answer_request(const Api& api, const ChatFormat& format, const Tokenizer& tokenizer,
                             View body) {
    Json json;
    TRY(parse_body(body, &json));
    Status status;
    Query query = {.must_think = format.must_think};
    api.read({&json, "", &status}, &query);
    TRY(status);
    TRY(check_sampling(query.sampling, token_count(tokenizer)));
    for (RawPrompt& raw : query.raw_prompts) TRY(encode(tokenizer, raw.text, &raw.ids, {.controls = true}));
    if (!query.raw_prompts.empty()) return {};
    Prompt prompt;
    TRY(render(format, tokenizer, query.chat, &prompt));
    std::vector<Tool> offered;
    TRY(callable_tools(query.chat, &offered));
    for (const Tool& tool : offered) {
        std::vector<Parameter> parameters;
        assert(is_object(schema_of_types(tool)));
        TRY(read_parameters(tool, &parameters));
    }
    return {};
}

static Status run_request(const std::string& folder, View input) {
    const int choice = take_byte(&input);
    const Api& api = *kApis[choice / kFormats % std::size(kApis)];
    Status status = answer_request(api, format_of(folder, choice), tokenizer_of(folder), input);
    assert(status.ok() || is_object(api.refusal({400, status.message})));
    return status;
}

const Target kRequest = {"request", request_seeds, run_request};

// ---- A conversation's file; or, after a byte of 128 or more, a prefix's record, which is given its
// checksum.

static Seeds state_seeds(const std::string& folder) {
    Conversation conversation = {
        .model = "m",
        .request = {
            .messages = {{"system", {"Be brief."}}, {"user", {"Hi é"}}, {"assistant", {"a b"}, "Hm"}}}};
    Seeds seeds;
    for (int choice = 0; choice < kFormats; choice += 3) {
        Prompt prompt;
        must(render(format_of(folder, choice), tokenizer_of(folder), conversation.request, &prompt));
        conversation.tokens = prompt.ids;
        must(conversation_save(folder + "/saved", conversation));
        seeds.push_back(char(choice) + conversation.stored);
    }
    PrefixFolder prefixes;
    std::vector<Digest> names;
    must(prefix_folder_open(folder + "/prefixes", 1 << 20, "", &prefixes, &names));
    for (const Record& record : {Record{3, 2}, Record{1, 0}})
        seeds.push_back('\x80' + std::string(reinterpret_cast<const char*>(&record), sizeof record));
    std::filesystem::remove_all(folder + "/saved");
    must(make_folders(folder + "/saved"));
    return seeds;
}

static Status run_record(const std::string& folder, View bytes) {
    PrefixFolder prefixes = {folder + "/prefixes", "", 1 << 20};
    Record written, record;
    bytes.copy(reinterpret_cast<char*>(&written), sizeof written);
    Digest name;
    must(write_record(prefixes, written, &name));
    PrefixIndex index;
    index_read(index, prefixes, name);
    assert(index.records.empty());  // it has no pages
    TRY(read_record(prefixes, name, &record));
    drop_record(prefixes, name);
    assert(record.length > 0 && record.committed <= record.length);
    return {};
}

static Status run_state(const std::string& folder, View input) {
    const int choice = take_byte(&input);
    if (choice >= 128) return run_record(folder, input);
    must(write_file(folder + "/saved/c.json", input));
    assert(conversation_list(folder + "/saved").starts_with("c  "));
    Conversation conversation;
    TRY(conversation_load(folder + "/saved", "last", &conversation));
    const Tokenizer& tokenizer = tokenizer_of(folder);
    Prompt prompt;
    TRY(render(format_of(folder, choice), tokenizer, conversation.request, &prompt));
    std::string spelled;
    for (const int32_t id : retokenize(tokenizer, conversation.tokens, prompt.ids))
        spelled += token_bytes(tokenizer, id);
    assert(spelled == prompt.text);
    return {};
}

const Target kState = {"state", state_seeds, run_state};

}  // namespace spillway::fuzz
