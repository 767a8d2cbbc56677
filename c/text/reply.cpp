// Sorting generated tokens into reasoning and content. Only control tokens change the channel, so a model
// that quotes a marker's spelling stays where it is. The formats' markers do not clash, so one parser
// knows them all.
#include "text/chat.h"
#include "text/unicode.h"

namespace spillway {

constexpr std::string_view kDsml = "｜DSML｜", kCallStart = "\n\n<";

ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking) {
    // Some prompts end inside the reasoning; Qwen3's leaves it to the model to open.
    const ChatStyle style = format.style;
    const bool opens_think = style == ChatStyle::kimi_k3 || is_glm(style) || is_deepseek(style);
    const bool after_think = style == ChatStyle::qwen3_thinking;
    const bool in_reasoning = after_think || (opens_think && thinking);
    return {.tokenizer = &tokenizer,
            .channel = in_reasoning ? ReplyChannel::reasoning : ReplyChannel::content,
            .think_is_open = in_reasoning,
            .pads_think = !opens_think,
            .skips_newlines = after_think,
            .holds_newlines = after_think,
            .holds_call_start = is_deepseek(style)};
}

// How much of the end of `text` may yet turn out to belong to the format.
static size_t doubtful_bytes(const ReplyParser& p, std::string_view text) {
    if (p.holds_newlines) return text.size() - (text.find_last_not_of('\n') + 1);
    if (p.holds_call_start)
        for (const std::string_view end : {"\n\n<", "\n\n", "\n<", "\n", "<"})
            if (text.ends_with(end)) return end.size();
    return 0;
}

// `next` is the marker that follows, if one does; `last` says that no more text will.
static ReplyPiece release(ReplyParser& p, bool last, std::string_view next = {}) {
    std::string text = p.held + take_characters(&p.unfinished, last);
    if (p.skips_newlines) text.erase(0, text.find_first_not_of('\n'));
    if (!text.empty()) p.skips_newlines = false;
    p.held = text.substr(text.size() - doubtful_bytes(p, text));
    const bool starts_call = next == kDsml || (next.empty() && p.held == kCallStart);
    if (!last || p.holds_newlines || starts_call) text.resize(text.size() - p.held.size());
    if (last) p.held.clear();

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

    const bool in_argument = p.channel == ReplyChannel::tool_calls && !p.think_is_open;
    if ((marker == "<think>" || marker == "</think>") && !in_argument) {
        p.think_is_open = marker == "<think>";
        p.channel = p.think_is_open ? ReplyChannel::reasoning : ReplyChannel::content;
        p.skips_newlines = p.pads_think;
    }
    if (marker == "<tool_call>" || marker == "<|tool_call|>" || marker == "<|python_tag|>" || marker == kDsml)
        p.channel = ReplyChannel::tool_calls;
    if (marker == "</tool_call>") p.channel = ReplyChannel::content;
    p.holds_newlines = p.pads_think && marker == "<think>";
}

ReplyPiece reply_feed(ReplyParser& parser, int32_t id) {
    const std::string_view bytes = token_bytes(*parser.tokenizer, id);
    if (is_control(*parser.tokenizer, id)) {
        ReplyPiece piece = release(parser, true, bytes);
        follow_marker(parser, bytes);
        return piece;
    }
    (parser.tag_state == TagState::outside ? parser.unfinished : parser.tag) += bytes;
    return release(parser, false);
}

ReplyPiece reply_finish(ReplyParser& parser) { return release(parser, true); }

}  // namespace spillway
