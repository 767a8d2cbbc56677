#include "bench/tiers.h"

#include "base/random.h"
#include "bench/bench.h"
#include "experts/replay.h"

namespace spillway {

TierCounts tier_counts(Engine& engine) {
    return {engine.counts.all, engine.chain.counts.traffic,
            engine.chain.supply ? read_counts(engine.chain.supply->reader) : ReadCounts{}};
}

bool is_tiered(const Plan& plan) {
    return plan.streaming.is_used || (plan.token_experts.vram > 0 && plan.token_experts.ram > 0);
}

static double ratio(double a, double b) { return b > 0 ? a / b : 0; }

TierReport report_tiers(const Plan& plan, const TierCounts& before, const TierCounts& after, double seconds,
                        Rates rates) {
    const int64_t steps = after.passes - before.passes;
    const auto more = [&](int64_t Traffic::*bytes) {
        return double(after.traffic.*bytes - before.traffic.*bytes);
    };
    const auto each = [&](int64_t Traffic::*bytes) { return int64_t(ratio(more(bytes), double(steps))); };
    const double all = more(&Traffic::vram) + more(&Traffic::ram) + more(&Traffic::drive);
    TierReport report = {
        .vram_share = ratio(more(&Traffic::vram), all),
        .ram_share = ratio(more(&Traffic::ram), all),
        .drive_share = ratio(more(&Traffic::drive), all),
        .foreseen_share = ratio(more(&Traffic::foreseen), more(&Traffic::drive)),
        .token = {each(&Traffic::vram), each(&Traffic::ram), each(&Traffic::drive)},
        .cpu_rate = ratio(more(&Traffic::on_cpu), after.traffic.cpu_seconds - before.traffic.cpu_seconds),
        .drive_rate = ratio(double(after.reads.bytes - before.reads.bytes),
                            after.reads.busy_seconds - before.reads.busy_seconds),
        .upload_bytes = double(each(&Traffic::uploaded)),
    };
    rates.disk = std::max(rates.disk, report.drive_rate);  // what the drive did, it can do
    const Placed& experts = all > 0 ? report.token : plan.token_experts;
    report.share_of_limit = ratio(limit_seconds(plan.token_trunk, experts, rates) * double(steps), seconds);
    return report;
}

std::string tiers_text(const Engine& engine, const TierReport& r) {
    std::string text;
    if (r.vram_share > 0)
        text += strf("%.0f%% of experts from VRAM, with %s uploaded a token; ", 100 * r.vram_share,
                     human_bytes(int64_t(r.upload_bytes)).c_str());
    if (r.ram_share > 0) text += strf("%.0f%% of experts from RAM; ", 100 * r.ram_share);
    if (r.drive_share > 0)
        text += strf("%.0f%% from the drive, %.0f%% of them read ahead; ", 100 * r.drive_share,
                     100 * r.foreseen_share);
    if (r.cpu_rate > 0) text += strf("CPU %.1f GB/s; ", r.cpu_rate / 1e9);
    if (r.drive_rate > 0)
        text += strf("drive %.2f GB/s, %s; ", r.drive_rate / 1e9,
                     reads_directly(engine.chain.supply->reader) ? "direct" : "buffered");
    return text + strf("%.0f%% of the limit", 100 * r.share_of_limit);
}

static Status time_tiers(Engine& engine, const Rates& rates, std::span<const int32_t> prompt,
                         std::span<const int32_t> answer, TieredTiming* timing) {
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    const int64_t loaded_bytes = tier_counts(engine).reads.bytes;
    TRY(time_steps(engine, sequence, prompt, engine.plan.settings.step_rows, &timing->prefill_seconds));
    timing->prefill_read_bytes = tier_counts(engine).reads.bytes - loaded_bytes;
    timing->prefill_upload_bytes = engine.chain.counts.uploaded_bytes;

    double seconds;
    sequence_rewind(sequence, 0);
    TRY(time_steps(engine, sequence, answer.first(answer.size() / 4), 1,
                   &seconds));  // for the paces to settle
    sequence_rewind(sequence, 0);
    const TierCounts before = tier_counts(engine);
    TRY(time_steps(engine, sequence, answer, 1, &seconds));
    timing->decode_token_seconds = seconds / double(answer.size());
    timing->decode = report_tiers(engine.plan, before, tier_counts(engine), seconds, rates);
    return {};
}

Status bench_tiers(Engine& engine, const Rates& rates, bool replay, int64_t prompt_tokens,
                   int64_t decode_tokens, TieredTiming* timing) {
    std::vector<int32_t> tokens(prompt_tokens + decode_tokens);
    for (size_t i = 0; i < tokens.size(); i++)
        tokens[i] = int32_t(random_bits(1, i) % engine.model->network.vocab);
    const std::span<const int32_t> prompt = std::span(tokens).first(prompt_tokens),
                                   answer = std::span(tokens).last(decode_tokens);
    TRY(check_prompt(engine, prompt_tokens > decode_tokens ? prompt : answer));
    Replay routing;
    engine.chain.replay = replay ? &routing : nullptr;
    Status status = time_tiers(engine, rates, prompt, answer, timing);
    engine.chain.replay = nullptr;
    return status;
}

}  // namespace spillway
