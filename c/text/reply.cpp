// Sorting generated tokens into reasoning and content. Only control tokens change the channel, so a model
// that quotes a marker's spelling stays where it is. The formats' markers do not clash, so one parser
// knows them all.
#include "text/chat.h"
#include "text/unicode.h"

namespace spillway {

ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking) {
    // Some prompts end inside the reasoning; Qwen3's leaves it to the model to open.
    const bool after_think = format.style == ChatStyle::qwen3_thinking;
    const bool in_reasoning = after_think || (format.style == ChatStyle::kimi_k3 && thinking);
    return {.tokenizer = &tokenizer,
            .channel = in_reasoning ? ReplyChannel::reasoning : ReplyChannel::content,
            .skips_newlines = after_think,
            .holds_newlines = after_think};
}

static ReplyPiece release(ReplyParser& p, bool last) {
    std::string text = std::string(p.held_newlines, '\n') + take_characters(&p.unfinished, last);
    if (p.skips_newlines) text.erase(0, text.find_first_not_of('\n'));
    if (!text.empty()) p.skips_newlines = false;
    p.held_newlines = p.holds_newlines ? text.size() - (text.find_last_not_of('\n') + 1) : 0;
    text.resize(text.size() - p.held_newlines);

    ReplyPiece piece;
    if (p.channel == ReplyChannel::reasoning)
        piece.reasoning = std::move(text);
    else if (p.channel == ReplyChannel::content)
        piece.content = std::move(text);
    return piece;
}

// A tool call may follow reasoning that was never closed, so opening a tag is enough to leave it.
static void end_tag(ReplyParser& p) {
    const std::string_view name = std::string_view(p.tag).substr(0, p.tag.find(' '));
    if (p.tag_state == TagState::closing && name == "think") p.channel = ReplyChannel::content;
    if (p.tag_state == TagState::opening && name != "message")
        p.channel = name == "think"      ? ReplyChannel::reasoning
                    : name == "response" ? ReplyChannel::content
                                         : ReplyChannel::tool_calls;
}

static void follow_marker(ReplyParser& p, std::string_view marker) {
    if (marker == "<|sep|>") end_tag(p);
    p.tag.clear();
    p.tag_state = marker == "<|open|>"    ? TagState::opening
                  : marker == "<|close|>" ? TagState::closing
                                          : TagState::outside;

    if (marker == "<think>" || marker == "</think>") {
        p.channel = marker == "<think>" ? ReplyChannel::reasoning : ReplyChannel::content;
        p.skips_newlines = true;
    }
    if (marker == "<tool_call>" || marker == "<|tool_call|>" || marker == "<|python_tag|>")
        p.channel = ReplyChannel::tool_calls;
    if (marker == "</tool_call>") p.channel = ReplyChannel::content;
    p.holds_newlines = marker == "<think>";
    p.held_newlines = 0;
}

ReplyPiece reply_feed(ReplyParser& parser, int32_t id) {
    const std::string_view bytes = token_bytes(*parser.tokenizer, id);
    if (is_control(*parser.tokenizer, id)) {
        ReplyPiece piece = release(parser, true);
        follow_marker(parser, bytes);
        return piece;
    }
    (parser.tag_state == TagState::outside ? parser.unfinished : parser.tag) += bytes;
    return release(parser, false);
}

ReplyPiece reply_finish(ReplyParser& parser) { return release(parser, true); }

}  // namespace spillway
