#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

namespace spillway {

void gather(Delta& all, Delta delta) {
    for (ReplyPart& part : delta.parts) {
        if (part.kind != PartKind::call_abandoned) {
            append_part(all.parts, std::move(part));
            continue;
        }
        while (all.parts.back().kind != PartKind::call_begin) all.parts.pop_back();
        all.parts.pop_back();
    }
    std::ranges::move(delta.logprobs, std::back_inserter(all.logprobs));
    all.choice = delta.choice;
    all.is_last = delta.is_last;
}

bool is_cut_short(const ChoiceState& choice) {
    return choice.has_abandoned_call || (choice.statistics.finish != Finish::stop && !choice.stop_string);
}

// A prompt counts once, however many answers it has.
Usage total_usage(const Reply& reply) {
    Usage usage;
    for (int64_t i = 0; i < std::ssize(reply.choices); i++) {
        const Statistics& s = reply.choices[i].statistics;
        usage.generated += s.generated_tokens;
        usage.reasoning += reply.choices[i].reasoning_tokens;
        if (i % reply.query->choices > 0) continue;
        usage.prompt += s.prompt_tokens;
        usage.cached += s.cached_tokens;
    }
    return usage;
}

std::string call_id(const char* prefix, const Reply& reply, int64_t choice) {
    return strf("%s_%s%02lx%ld", prefix, reply.id.c_str(), choice, reply.choices[choice].calls);
}

std::string openai_refusal(const Refusal& r) {
    const char* type = r.status >= 500   ? "server_error"
                       : r.status == 429 ? "rate_limit_error"
                                         : "invalid_request_error";
    return dump_json({{"error",
                       {{"message", r.message},
                        {"type", type},
                        {"param", nullptr},
                        {"code", r.code ? Json(r.code) : Json()}}}});
}

double finite_logprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

int64_t count_characters(std::string_view utf8) {
    return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

Json logprobs_json(const Reply& reply, std::span<const TokenLogprobs> tokens) {
    const auto token_json = [&](const Logprob& token) -> Json {
        const std::string_view bytes = token_bytes(*reply.tokenizer, token.id);
        return {{"token", bytes},
                {"logprob", finite_logprob(token.logprob)},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
    };
    Json list = Json::array();
    for (const TokenLogprobs& token : tokens) {
        Json others = Json::array();
        for (const Logprob& other : token.alternatives) others.push_back(token_json(other));
        list.emplace_back(token_json(token.chosen))["top_logprobs"] = std::move(others);
    }
    return list;
}

std::string typed_event(const std::string& type, const Json& fields) {
    Json data = {{"type", type}};
    data.update(fields);
    return "event: " + type + "\ndata: " + dump_json(data) + "\n\n";
}

std::string close_block(Reply& reply, const BlockEvents& events) {
    if (reply.blocks.empty() || !reply.blocks.back().is_open) return {};
    reply.blocks.back().is_open = false;
    return events.close ? events.close(reply) : "";
}

std::string open_block(Reply& reply, ReplyBlock block, const BlockEvents& events) {
    const std::string closing = close_block(reply, events);
    reply.blocks.push_back(std::move(block));
    return closing + (events.open ? events.open(reply) : "");
}

static std::string write_part(Reply& reply, const ReplyPart& part, std::span<const TokenLogprobs> logprobs,
                              const BlockEvents& events) {
    ChoiceState& choice = reply.choices[0];
    if (part.kind == PartKind::call_begin) {
        ReplyBlock call = {part.kind, part.text, call_id(events.call_prefix, reply, 0)};
        choice.calls++;
        return open_block(reply, std::move(call), events);
    }
    if (part.kind == PartKind::call_abandoned)
        choice.has_abandoned_call = reply.blocks.back().is_abandoned = true;
    if (part.kind == PartKind::call_abandoned || part.kind == PartKind::call_end)
        return close_block(reply, events);

    const bool goes_on =
        part.kind == PartKind::arguments || (!reply.blocks.empty() && reply.blocks.back().kind == part.kind);
    const std::string opening = goes_on ? "" : open_block(reply, {part.kind}, events);
    ReplyBlock& block = reply.blocks.back();
    block.text += part.text;
    block.logprobs.insert(block.logprobs.end(), logprobs.begin(), logprobs.end());
    return opening + (events.add ? events.add(reply, part.text, logprobs) : "");
}

std::string write_blocks(Reply& reply, const Delta& delta, const BlockEvents& events) {
    std::string written;
    std::span<const TokenLogprobs> logprobs = delta.logprobs;
    for (const ReplyPart& part : delta.parts) {
        const bool is_content = part.kind == PartKind::content;
        written += write_part(reply, part, is_content ? logprobs : logprobs.first(0), events);
        if (is_content) logprobs = {};
    }
    return written;
}

}  // namespace spillway
