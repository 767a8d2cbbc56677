#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>

namespace spillway {

constexpr size_t kMaxStops = 64, kMaxStopBytes = 256;

constexpr std::string_view kCommonFields[] = {
    "model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "ignore_eos",
    // These are about accounts and the vendor's own caches, and change no reply.
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"};

static void read_sampling(const Fields& f, Sampling& s) {
    s.temperature = number(f, "temperature", 0, 100, s.temperature);
    s.top_p = number(f, "top_p", 0, 1, s.top_p);
    s.top_k = integer(f, "top_k", 0, INT32_MAX, s.top_k);
    s.min_p = number(f, "min_p", 0, 1, s.min_p);
    s.seed = uint64_t(integer(f, "seed", INT64_MIN, INT64_MAX, int64_t(s.seed)));
    s.presence_penalty = number(f, "presence_penalty", -2, 2, s.presence_penalty);
    s.frequency_penalty = number(f, "frequency_penalty", -2, 2, s.frequency_penalty);
    s.repetition_penalty = number(f, "repetition_penalty", 0.01, 100, s.repetition_penalty);
}

void refuse_others(const Fields& f, Keys known, std::span<const std::string_view> more) {
    if (!f.object) return;
    for (const auto& field : f.object->items()) {
        const std::string& key = field.key();
        const bool is_known = std::ranges::count(known, key) + std::ranges::count(more, key) > 0;
        expect(f, is_known || field.value().is_null(), key.substr(0, 80).c_str(),
               "is not supported; leave it out");
    }
}

void read_common(const Fields& f, const char* stop_key, Keys others, Query* query) {
    read_sampling(f, query->sampling);
    query->stream = boolean(f, "stream", false);
    query->ignore_eos = boolean(f, "ignore_eos", false);
    query->stops = texts(f, stop_key);
    const auto fits = [](const std::string& stop) { return !stop.empty() && stop.size() <= kMaxStopBytes; };
    expect(f, query->stops.size() <= kMaxStops && std::ranges::all_of(query->stops, fits), stop_key,
           strf("must be at most %zu strings of 1 to %zu bytes", kMaxStops, kMaxStopBytes));
    refuse_others(f, others, kCommonFields);
}

void read_thinking(const Fields& thinking, Query* query) {
    refuse_others(thinking, {"type", "budget_tokens", "display", "clear_thinking"});
    const std::string type = text(thinking, "type"), display = text(thinking, "display", "summarized");
    expect(thinking, type == "enabled" || type == "adaptive" || type == "disabled", "type",
           "must be enabled, adaptive or disabled");
    expect(thinking, display == "summarized" || display == "omitted", "display",
           "must be summarized or omitted");
    query->chat.thinking = type != "disabled";
    query->hides_reasoning = display == "omitted";
    if (has(thinking, "budget_tokens"))
        query->reasoning_budget = integer(thinking, "budget_tokens", 0, INT64_MAX);
    if (has(thinking, "clear_thinking"))
        query->chat.clear_thinking = boolean(thinking, "clear_thinking", false);
}

void drop_billing_line(ChatRequest& chat) {
    if (chat.messages.empty() || chat.messages[0].role != "system" || chat.messages[0].content.empty())
        return;
    std::string& text = chat.messages[0].content[0];
    if (text.starts_with("x-anthropic-billing-header:"))
        text.erase(0, text.find_first_not_of('\n', text.find('\n')));
}

std::string call_id(const char* prefix, const Reply& reply) {
    return strf("%s_%s%ld", prefix, reply.id.c_str(), reply.calls);
}

}  // namespace spillway
