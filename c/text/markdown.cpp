#include "text/markdown.h"

#include <md4c.h>

namespace spillway {

constexpr size_t kMostEvents = 100'000;
constexpr size_t kMostAddressBytes = 4096;  // many links may refer to one address

using Events = std::vector<MarkdownEvent>;

static std::string text_of(const MD_ATTRIBUTE& attribute) {
    return {attribute.text, attribute.text + attribute.size};
}

static MarkdownEvent element_of(MD_BLOCKTYPE type, void* detail, MarkdownStep step) {
    constexpr std::string_view kHeadings[] = {"h1", "h2", "h3", "h4", "h5", "h6"};
    switch (type) {
        case MD_BLOCK_QUOTE: return {step, "blockquote"};
        case MD_BLOCK_UL: return {step, "ul"};
        case MD_BLOCK_OL:
            return {step, "ol", std::to_string(static_cast<MD_BLOCK_OL_DETAIL*>(detail)->start)};
        case MD_BLOCK_LI: return {step, "li"};
        case MD_BLOCK_HR: return {step, "hr"};
        case MD_BLOCK_H: return {step, kHeadings[static_cast<MD_BLOCK_H_DETAIL*>(detail)->level - 1]};
        case MD_BLOCK_CODE: return {step, "pre", text_of(static_cast<MD_BLOCK_CODE_DETAIL*>(detail)->lang)};
        case MD_BLOCK_P: return {step, "p"};
        case MD_BLOCK_TABLE: return {step, "table"};
        case MD_BLOCK_TR: return {step, "tr"};
        case MD_BLOCK_TH: return {step, "th"};
        case MD_BLOCK_TD: return {step, "td"};
        default: return {step};
    }
}

static MarkdownEvent element_of(MD_SPANTYPE type, void* detail, MarkdownStep step) {
    switch (type) {
        case MD_SPAN_EM: return {step, "em"};
        case MD_SPAN_STRONG: return {step, "strong"};
        case MD_SPAN_CODE: return {step, "code"};
        case MD_SPAN_DEL: return {step, "del"};
        case MD_SPAN_A: return {step, "a", text_of(static_cast<MD_SPAN_A_DETAIL*>(detail)->href)};
        case MD_SPAN_IMG: return {step, "a", text_of(static_cast<MD_SPAN_IMG_DETAIL*>(detail)->src)};
        default: return {step};
    }
}

template <class Type, MarkdownStep kStep>
static int on_element(Type type, void* detail, void* context) {
    Events& events = *static_cast<Events*>(context);
    MarkdownEvent event = element_of(type, detail, kStep);
    const bool is_too_much = events.size() > kMostEvents || event.value.size() > kMostAddressBytes;
    if (!event.tag.empty()) events.push_back(std::move(event));
    return is_too_much ? -1 : 0;
}

static int on_text(MD_TEXTTYPE type, const char* text, MD_SIZE size, void* context) {
    Events& events = *static_cast<Events*>(context);
    if (events.empty() || events.back().step != MarkdownStep::text) events.push_back({MarkdownStep::text});
    const bool is_break = type == MD_TEXT_BR || type == MD_TEXT_SOFTBR;
    events.back().value += is_break ? "\n" : std::string_view(text, size);
    return 0;
}

std::vector<MarkdownEvent> parse_markdown(std::string_view text) {
    constexpr MD_PARSER kParser = {
        .flags = MD_FLAG_NOHTML | MD_FLAG_TABLES | MD_FLAG_STRIKETHROUGH | MD_FLAG_PERMISSIVEURLAUTOLINKS,
        .enter_block = on_element<MD_BLOCKTYPE, MarkdownStep::open>,
        .leave_block = on_element<MD_BLOCKTYPE, MarkdownStep::close>,
        .enter_span = on_element<MD_SPANTYPE, MarkdownStep::open>,
        .leave_span = on_element<MD_SPANTYPE, MarkdownStep::close>,
        .text = on_text};
    Events events;
    if (md_parse(text.data(), MD_SIZE(text.size()), &kParser, &events) == 0) return events;
    return {{MarkdownStep::open, "pre"},
            {MarkdownStep::text, {}, std::string(text)},
            {MarkdownStep::close, "pre"}};
}

}  // namespace spillway
