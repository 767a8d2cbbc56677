#include <nlohmann/json.hpp>

#include "app/app.h"
#include "app/inputs.h"
#include "text/chat.h"

namespace spillway {

static Status tokenize_line(const Tokenizer& tokenizer, std::string_view line, Json* reply) {
    Json request;
    TRY(parse_json(line, "the line", &request));
    Status status;
    const std::string content = text(fields_of(request, "the line", &status), "text");
    TRY(status);
    std::vector<int32_t> ids;
    TRY(encode(tokenizer, content, &ids));
    *reply = {{"ids", ids}};
    return {};
}

static Status render_line(const Tokenizer& tokenizer, const ChatFormat& format, std::string_view line,
                          Json* reply) {
    ChatRequest request;
    TRY(chat_request_parse(line, &request));
    Prompt prompt;
    TRY(chat_render(format, tokenizer, request, &prompt));
    *reply = {{"text", prompt.text}, {"ids", prompt.ids}};
    return {};
}

Status tokenize_command(App& app) {
    const Options& options = app.options;
    if (options.jsonl && options.chat) return wrong_usage("give --jsonl or --chat, not both");
    std::string folder;
    ModelConfig config;
    TRY(find_model(app, Fetch::no_weights, &folder, &config));
    Tokenizer tokenizer;
    TRY(tokenizer_load(folder, &tokenizer));
    ChatFormat format;
    if (options.chat) TRY(chat_format_load(folder, config.model_type, tokenizer, &format));
    std::string input = options.operand.value_or("");
    if (!options.operand) TRY(read_input({}, &input));

    if (!options.jsonl && !options.chat) {
        std::vector<int32_t> ids;
        TRY(encode(tokenizer, input, &ids));
        return print_line(app, dump_json(ids));
    }
    for (size_t start = 0, number = 1; start < input.size(); number++) {
        if (is_cancelled(app.monitor)) return cancelled();
        const size_t end = std::min(input.find('\n', start), input.size());
        const std::string_view line = std::string_view(input).substr(start, end - start);
        start = end + 1;
        if (line.find_first_not_of(" \t\r") == line.npos) continue;
        Json reply;
        const Status status = options.chat ? render_line(tokenizer, format, line, &reply)
                                           : tokenize_line(tokenizer, line, &reply);
        if (!status.ok()) return fail("line %zu: %s", number, status.message.c_str());
        TRY(print_line(app, dump_json(reply)));
    }
    return {};
}

}  // namespace spillway
