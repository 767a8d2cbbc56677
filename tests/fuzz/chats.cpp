// What clients send, what models write, and what is saved of both. An input's first byte picks the format.
#include <openssl/sha.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>

#include "app/conversations.h"
#include "base/file.h"
#include "engine/prefix_index.h"
#include "fuzz/target.h"
#include "server/api.h"
#include "text/markers.h"
#include "text/reply_grammar.h"
#include "text/retokenize.h"
#include "text/synthetic.h"
#include "text/unicode.h"

namespace spillway::fuzz {

using Seeds = std::vector<std::string>;
using View = std::string_view;

constexpr int kStyles = int(ChatStyle::deepseek_v4_0731) + 1;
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

static ChatFormat format_of(int choice) {
    const auto style = ChatStyle(choice % kStyles);
    const bool is_plain =
        style == ChatStyle::chatml || style == ChatStyle::llama3 || style == ChatStyle::granite;
    return {.style = style, .can_think = !is_plain, .stop_ids = {kFirstMarker}};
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
    return strf(R"([{"type":"function","function":{"name":"edit","strict":true,"parameters":%s}}])", kSchema);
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
    for (int style = 0; style < kStyles; style++) {
        ChatRequest answered = request;
        answered.messages.push_back(answer);
        answered.generation_prompt = false;
        Prompt before, after;
        if (!render(format_of(style), tokenizer_of(folder), request, &before).ok())
            continue;  // it has no tools
        must(render(format_of(style), tokenizer_of(folder), answered, &after));
        seeds.push_back(char(style) + after.text.substr(before.text.size()));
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
    ReplyParser parser =
        reply_begin(format_of(choice), tokenizer, choice % 64 < 32, choice < 128 ? tools() : "");
    parser.spells_calls = is_chatml(parser.style) && choice % 128 >= 64;
    size_t calls = 0;
    for (bool is_last = false; !is_last;) {
        is_last = input.empty();
        const ReplyPiece piece =
            is_last ? reply_finish(parser) : reply_feed(parser, take_token(tokenizer, &input));
        assert(is_utf8(piece.reasoning) && is_utf8(piece.content));
        for (const ToolCall& call : piece.calls)
            assert(!call.name.empty() && is_utf8(call.name) && is_object(call.arguments));
        calls += piece.calls.size();
    }
    return calls >= 2 ? Status{} : fail("a call was lost");
}

const Target kReply = {"reply", reply_seeds, run_reply};

// ---- A request, taken as far as its prompt and its grammar.

constexpr const Api* kApis[] = {&kOpenAiChat, &kAnthropicMessages, &kOpenAiCompletions};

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
        R"("thinking":{"type":"enabled"},"stop_sequences":["x"],"output_config":{"effort":"high"}})",
        kSchema);
    Seeds seeds = {char(2 * kStyles) + std::string(R"({"prompt":[[1,2]],"logprobs":1,"top_k":3})"),
                   char(2 * kStyles) + std::string(R"({"prompt":"Once","stop":"x","n":1})")};
    for (int style = 0; style < kStyles; style++) {
        seeds.push_back(char(style) + plain);
        if (ChatStyle(style) == ChatStyle::llama3 || ChatStyle(style) == ChatStyle::granite) continue;
        seeds.push_back(char(style) + calling);
        seeds.push_back(char(kStyles + style) + anthropic);
    }
    return seeds;
}

static Status answer_request(const Api& api, const ChatFormat& format, const Tokenizer& tokenizer,
                             View body) {
    Json json;
    TRY(parse_json(body, "the request", &json, kMaxRequestMembers));
    Status status;
    const Fields f = fields_of(json, "the request", &status);
    TRY(status);
    Query query = {.style = format.style};
    api.read(f, &query);
    TRY(status);
    TRY(check_sampling(query.sampling, token_count(tokenizer)));
    if (query.is_raw) return encode(tokenizer, query.raw_text, &query.raw_ids);
    Prompt prompt;
    TRY(render(format, tokenizer, query.chat, &prompt));
    ReplyGrammar grammar;
    return reply_grammar(format, tokenizer, query.chat, &grammar);
}

static Status run_request(const std::string& folder, View input) {
    const int choice = take_byte(&input);
    const Api& api = *kApis[choice / kStyles % std::size(kApis)];
    Status status = answer_request(api, format_of(choice), tokenizer_of(folder), input);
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
    for (int style = 0; style < kStyles; style += 3) {
        Prompt prompt;
        must(render(format_of(style), tokenizer_of(folder), conversation.request, &prompt));
        conversation.tokens = prompt.ids;
        must(conversation_save(folder + "/saved", conversation));
        seeds.push_back(char(style) + conversation.stored);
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
    TRY(render(format_of(choice), tokenizer, conversation.request, &prompt));
    std::string spelled;
    for (const int32_t id : retokenize(tokenizer, conversation.tokens, prompt.ids))
        spelled += token_bytes(tokenizer, id);
    assert(spelled == prompt.text);
    return {};
}

const Target kState = {"state", state_seeds, run_state};

}  // namespace spillway::fuzz
