// Sorting generated tokens into reasoning, content and tool calls. Only control tokens change the channel, so
// a model that quotes a marker's string stays where it is. The formats' markers do not clash, so one parser
// knows them all.
#include "text/reply.h"

#include <utility>

#include "text/calls.h"
#include "text/unicode.h"

namespace spillway {

constexpr std::string_view kDsml = "｜DSML｜", kCallOpen = "<tool_call>", kCallClose = "</tool_call>";

ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, bool thinking,
                        const std::string& tools) {
    // Some prompts end inside the reasoning; Qwen3's leaves it to the model to open.
    const ChatStyle style = format.style;
    const bool opens_think = style == ChatStyle::kimi_k3 || is_glm(style) || is_deepseek(style);
    const bool after_think = style == ChatStyle::qwen3_thinking;
    const bool in_reasoning = after_think || (opens_think && thinking);
    const bool chatml_calls = is_chatml(style) && !tools.empty();
    return {.tokenizer = &tokenizer,
            .style = style,
            .tools = tools,
            .channel = in_reasoning ? ReplyChannel::reasoning : ReplyChannel::content,
            .think_is_open = in_reasoning,
            .pads_think = !opens_think,
            .skips_newlines = after_think,
            .holds_newlines = after_think,
            .call_start = is_deepseek(style) ? "\n\n<"
                          : chatml_calls     ? "\n"
                                             : "",
            .spells_calls = chatml_calls && find_control(tokenizer, kCallOpen) == kNoToken};
}

// How much of the end of `text` may yet turn out to belong to the format.
static size_t doubtful_bytes(const ReplyParser& p, std::string_view text) {
    if (p.channel == ReplyChannel::tool_calls) return 0;
    if (p.holds_newlines) return text.size() - (text.find_last_not_of('\n') + 1);
    size_t bytes = 0;
    for (size_t skipped = 0; skipped < p.call_start.size(); skipped++)  // a model may leave newlines out
        bytes = std::max(bytes, overlap_bytes(text, p.call_start.substr(skipped)));
    return bytes;
}

// `next` is the marker that follows, if one does; `last` says that no more text will.
static void release(ReplyParser& p, bool last, std::string_view next, ReplyPiece& piece) {
    std::string text = p.held + take_characters(&p.unfinished, last);
    if (p.skips_newlines) text.erase(0, text.find_first_not_of('\n'));
    if (!text.empty()) p.skips_newlines = false;
    p.held = text.substr(text.size() - doubtful_bytes(p, text));
    const bool starts_call = next == kDsml || next == kCallOpen || (next.empty() && p.held == "\n\n<");
    if (!last || p.holds_newlines || starts_call) text.resize(text.size() - p.held.size());
    if (last) p.held.clear();

    switch (p.channel) {
        case ReplyChannel::reasoning: piece.reasoning += text; break;
        case ReplyChannel::content: piece.content += text; break;
        case ReplyChannel::tool_calls: p.markup += text; break;
    }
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
    p.markup += take_characters(&p.tag, true) + kMarkerByte + std::string(marker);
    p.tag_state = marker == "<|open|>"    ? TagState::opening
                  : marker == "<|close|>" ? TagState::closing
                                          : TagState::outside;

    const bool in_argument = p.channel == ReplyChannel::tool_calls && !p.think_is_open;
    if ((marker == "<think>" || marker == "</think>") && !in_argument) {
        p.think_is_open = marker == "<think>";
        p.channel = p.think_is_open ? ReplyChannel::reasoning : ReplyChannel::content;
        p.skips_newlines = p.pads_think;
    }
    if (marker == kCallOpen || marker == "<|tool_call|>" || marker == "<|python_tag|>" || marker == kDsml)
        p.channel = ReplyChannel::tool_calls;
    if (marker == kCallClose) {
        p.channel = ReplyChannel::content;
        p.skips_newlines = p.pads_think;
    }
    p.holds_newlines = p.pads_think && marker == "<think>" && !in_argument;
}

static void take_marker(ReplyParser& p, std::string_view marker, ReplyPiece& piece) {
    release(p, true, marker, piece);
    follow_marker(p, marker);
    take_calls(p.style, p.tools, &p.markup, &piece.calls);
    if (p.channel != ReplyChannel::tool_calls && p.tag_state == TagState::outside) p.markup.clear();
}

static void take_text(ReplyParser& p, std::string_view bytes, ReplyPiece& piece) {
    (p.tag_state == TagState::outside ? p.unfinished : p.tag) += bytes;
    release(p, false, {}, piece);
    take_calls(p.style, p.tools, &p.markup, &piece.calls);
}

// Passes on `spelled`, with its tags as markers, up to what may be the start of another.
static void take_spelled(ReplyParser& p, ReplyPiece& piece) {
    while (true) {
        const std::string_view tag = p.channel == ReplyChannel::tool_calls ? kCallClose : kCallOpen;
        const size_t at = p.spelled.find(tag);
        const size_t text_bytes = std::min(at, p.spelled.size() - overlap_bytes(p.spelled, tag));
        take_text(p, std::string_view(p.spelled).substr(0, text_bytes), piece);
        p.spelled.erase(0, at == std::string::npos ? text_bytes : at + tag.size());
        if (at == std::string::npos) return;
        take_marker(p, tag, piece);
    }
}

ReplyPiece reply_feed(ReplyParser& parser, int32_t id) {
    const std::string_view bytes = token_bytes(*parser.tokenizer, id);
    ReplyPiece piece;
    if (is_control(*parser.tokenizer, id)) {
        take_text(parser, std::exchange(parser.spelled, {}), piece);
        take_marker(parser, bytes, piece);
    } else if (parser.spells_calls) {
        parser.spelled += bytes;
        take_spelled(parser, piece);
    } else {
        take_text(parser, bytes, piece);
    }
    return piece;
}

ReplyPiece reply_finish(ReplyParser& parser) {
    ReplyPiece piece;
    release(parser, true, std::exchange(parser.spelled, {}).empty() ? "" : kCallOpen, piece);
    return piece;
}

}  // namespace spillway
