#include "text/reply.h"

#include <utility>

#include "base/unicode.h"

namespace spillway {

using View = std::string_view;

void append_part(ReplyParts& parts, ReplyPart part) {
    const bool is_text = part.kind == PartKind::reasoning || part.kind == PartKind::content ||
                         part.kind == PartKind::arguments;
    if (is_text && !parts.empty() && parts.back().kind == part.kind)
        parts.back().text += part.text;
    else if (!is_text || !part.text.empty())
        parts.push_back(std::move(part));
}

Message reply_message(std::span<const ReplyPart> parts) {
    Message message = {.role = "assistant", .content = {""}};
    for (const ReplyPart& part : parts) {
        switch (part.kind) {
            case PartKind::reasoning: message.reasoning += part.text; break;
            case PartKind::content: message.content[0] += part.text; break;
            case PartKind::call_begin: message.tool_calls.push_back({.name = part.text}); break;
            case PartKind::arguments: message.tool_calls.back().arguments += part.text; break;
            case PartKind::call_end: break;
            case PartKind::call_abandoned: message.tool_calls.pop_back(); break;
        }
    }
    return message;
}

ReplyParser reply_begin(const ChatFormat& format, const Tokenizer& tokenizer, const Prompt& prompt,
                        std::span<const Tool> tools) {
    const bool in_reasoning = prompt.reply_start == ReplyStart::reasoning;
    return {.format = &format,
            .tokenizer = &tokenizer,
            .tools = tools,
            .syntax = tokenizer.tables ? reply_syntax(format, tokenizer) : ReplySyntax{},
            .in_reasoning = in_reasoning,
            .may_open_reasoning = prompt.reply_start == ReplyStart::undecided,
            .skips_newlines = in_reasoning && format.pads_think && !prompt.continues,
            .place = in_reasoning || prompt.continues ? CallPlace::within_text : CallPlace::start_of_text};
}

// Everything before `c` is dealt with, unless calls are being held.
static void move_to(ReplyParser& p, Cursor c) {
    p.at = p.markup.size() - c.rest.size();
    if (!p.call && p.held.empty()) p.begin = p.at;
}

static void take_text(ReplyParser& p, Cursor c, size_t bytes, ReplyParts& parts) {
    append_part(parts, {p.in_reasoning ? PartKind::reasoning : PartKind::content,
                        markup_text(c.rest.substr(0, bytes))});
    p.has_shown_marker |= c.rest.substr(0, bytes).find(kMarkerByte) != View::npos;
    p.place = CallPlace::within_text;
    p.may_open_reasoning = false;
    move_to(p, advanced(c, bytes));
}

// Goes back to the start of what looked like calls, and reads it as text.
static void rewind_to_text(ReplyParser& p, Cursor c, ReplyParts& parts) {
    if (p.call && p.call_has_begun && !p.in_reasoning) append_part(parts, {PartKind::call_abandoned});
    p.call.reset();
    p.held.clear();
    c.rest = View(p.markup).substr(p.begin);
    take_text(p, c, p.head_bytes, parts);
}

static void switch_channel(ReplyParser& p, Cursor c, bool to_reasoning) {
    p.in_reasoning = to_reasoning;
    p.may_open_reasoning = false;
    p.skips_newlines = p.format->pads_think;
    p.place = to_reasoning ? CallPlace::within_text : CallPlace::start_of_text;
    p.quoted_arguments = 0;
    move_to(p, c);
}

// Each function that reads returns false if it needs more markup.

static bool read_call(ReplyParser& p, Cursor c, ReplyParts& parts) {
    CallReader& call = *p.call;
    c = call_read(p.syntax, c, call);
    if (call.stage == CallStage::malformed) {
        rewind_to_text(p, c, parts);
        return true;
    }
    ReplyParts& target = p.in_reasoning ? p.held : parts;
    if (!call.json.empty() && !p.call_has_begun) {
        append_part(target, {PartKind::call_begin, call.head.tool->name});
        p.call_has_begun = true;
    }
    append_part(target, {PartKind::arguments, std::exchange(call.json, {})});
    const bool is_complete = call.stage == CallStage::complete;
    if (is_complete) {
        append_part(target, {PartKind::call_end});
        p.call.reset();
        p.place = CallPlace::after_call;
    }
    move_to(p, c);
    return is_complete;
}

// Kimi K3 closes the content and the message. These tags count only before the calls or the end.
static Cursor after_closing_tags(const ReplySyntax& s, Cursor c) {
    const Cursor content = after(c, s.content_close), reply = after(c, s.reply_close);
    if (content.ok && (after(content, s.block_open).ok || ends_call(s, content))) return content;
    return is_at_end(reply) ? reply : failed(c);
}

// A tag that frames the reasoning or the content. `*is_switch` says that it leads from one to the other.
static Cursor after_frame(const ReplyParser& p, Cursor c, bool* is_switch) {
    const ReplySyntax& s = p.syntax;
    const Cursor switched = p.in_reasoning         ? after(c, s.think_close)
                            : p.may_open_reasoning ? after(c, s.think_open)
                                                   : failed(c);
    *is_switch = switched.ok;
    if (switched.ok) return switched;
    const Cursor opened = p.place == CallPlace::start_of_text ? after(c, s.content_open) : failed(c);
    const Cursor frame = opened.ok ? opened : after_closing_tags(s, c);
    const bool is_cut_tag = *c.ran_out && c.ending == Ending::cut && c.rest.starts_with(kMarkerByte);
    return is_cut_tag && !p.has_shown_marker ? advanced(c, c.rest.size()) : frame;
}

static Cursor after_call(const ReplyParser& p, Cursor c, CallReader* call) {
    if (p.tools.empty() || p.quoted_arguments > 0) return failed(c);
    return after_call_start(p.syntax, c, p.tools, p.place, call);
}

static void begin_call(ReplyParser& p, Cursor c, CallReader call) {
    p.call = std::move(call);
    p.call_has_begun = false;
    p.may_open_reasoning = false;
    move_to(p, c);
    if (p.held.empty()) p.head_bytes = p.at - p.begin;
}

// Where a tag or a call may begin.
static bool read_tag(ReplyParser& p, Cursor c, ReplyParts& parts) {
    const ReplySyntax& s = p.syntax;
    bool is_switch = false;
    CallReader call;
    ArgumentHead argument;
    const Cursor frame = after_frame(p, c, &is_switch);
    const Cursor opened = frame.ok ? failed(c) : after_call(p, c, &call);
    const Cursor text = frame.ok || opened.ok || p.tools.empty() ? failed(c) : c;
    const Cursor quote =
        after_argument_head(s, after(text, s.argument_open).ok ? text : failed(c), {}, &argument);
    const Cursor unquote = after(p.quoted_arguments > 0 ? text : failed(c), s.argument_close);
    if (must_wait(c)) return false;

    if (is_switch) {
        switch_channel(p, frame, !p.in_reasoning);
    } else if (frame.ok) {
        move_to(p, frame);
    } else if (opened.ok) {
        begin_call(p, opened, std::move(call));
    } else {
        p.quoted_arguments += (quote.ok && argument.has_value_tag) - unquote.ok;
        const Cursor next = quote.ok ? quote : unquote.ok ? unquote : advanced(c, 1);
        take_text(p, c, c.rest.size() - next.rest.size(), parts);
    }
    return true;
}

// A model may call tools without closing its reasoning, but it may also quote a call there and think on.
static bool read_after_held_calls(ReplyParser& p, Cursor c, ReplyParts& parts) {
    const ReplySyntax& s = p.syntax;
    CallReader call;
    const Cursor opened = after_call(p, c, &call);
    Cursor end = after_spaces(c);
    for (const Tag* tag : {&s.think_close, &s.content_open, &s.content_close, &s.reply_close})
        end = after_spaces(after_optional(end, *tag));
    const bool has_stopped = !opened.ok && is_at_end(end) && c.ending == Ending::stopped;
    if (must_wait(c)) return false;
    if (opened.ok) {
        begin_call(p, opened, std::move(call));
    } else if (has_stopped) {
        for (ReplyPart& part : std::exchange(p.held, {})) append_part(parts, std::move(part));
        switch_channel(p, end, false);
    } else {
        rewind_to_text(p, c, parts);
    }
    return true;
}

static bool read_after_call(ReplyParser& p, Cursor start, ReplyParts& parts) {
    const Cursor c = after_call_end(p.syntax, start);
    if (must_wait(c)) return false;
    const bool is_cut_tag = *c.ran_out && c.ending == Ending::cut;
    *c.ran_out = false;
    if (p.in_reasoning) return read_after_held_calls(p, c, parts);
    move_to(p, is_cut_tag ? advanced(c, c.rest.size()) : c);
    return !is_cut_tag && !c.rest.empty() && read_tag(p, c, parts);
}

static bool read_text(ReplyParser& p, Cursor c, ReplyParts& parts) {
    if (p.skips_newlines) {
        c = advanced(c, std::min(c.rest.find_first_not_of('\n'), c.rest.size()));
        move_to(p, c);
        p.skips_newlines = c.rest.empty();
    }
    if (c.rest.empty()) return false;
    const size_t plain_bytes = std::min(c.rest.find_first_of(kTagStarts), c.rest.size());
    if (plain_bytes == 0 || p.place == CallPlace::start_of_text) return read_tag(p, c, parts);
    take_text(p, c, plain_bytes, parts);
    return true;
}

static ReplyParts read_markup(ReplyParser& p, Ending ending) {
    ReplyParts parts;
    for (bool goes_on = true; goes_on;) {
        bool ran_out = false;
        const Cursor c = {View(p.markup).substr(p.at), ending, &ran_out};
        goes_on = p.call                             ? read_call(p, c, parts)
                  : p.place == CallPlace::after_call ? read_after_call(p, c, parts)
                                                     : read_text(p, c, parts);
    }
    p.markup.erase(0, p.begin);
    p.at -= std::exchange(p.begin, 0);
    return parts;
}

ReplyParts reply_feed(ReplyParser& p, int32_t id) {
    if (is_stop(*p.format, id)) return reply_stop(p);
    const View bytes = token_bytes(*p.tokenizer, id);
    const bool is_marker = is_control(*p.tokenizer, id);
    if (!is_marker) p.unfinished += bytes;
    p.markup += take_characters(&p.unfinished, is_marker);
    if (is_marker) p.markup += kMarkerByte + std::string(bytes);
    return read_markup(p, Ending::open);
}

ReplyParts reply_stop(ReplyParser& p) {
    p.markup += take_characters(&p.unfinished, true);
    return read_markup(p, Ending::stopped);
}

ReplyParts reply_finish(ReplyParser& p) {
    p.markup += take_characters(&p.unfinished, true);
    return read_markup(p, Ending::cut);
}

bool reply_is_in_text(const ReplyParser& p) {
    return p.unfinished.empty() && !p.call && p.held.empty() && p.markup.find(kMarkerByte) == View::npos;
}

}  // namespace spillway
