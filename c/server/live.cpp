#include "server/live.h"

#include <nlohmann/json.hpp>

#include "base/os.h"

namespace spillway {

constexpr size_t kShownSteps = 120, kRatedSteps = 32;
constexpr double kPublishSeconds = 0.25, kWatchedSeconds = 3;

static void note_prompt(Live& live, int64_t done, int64_t total) {
    const std::lock_guard lock(live.mutex);
    live.prompt_seconds = now_seconds();
    if (total != live.prompt_total || done < live.prompt_done) {
        live.prompt_start = done;
        live.prompt_start_seconds = live.prompt_seconds;
    }
    live.prompt_done = done;
    live.prompt_total = done < total ? total : 0;
}

Monitor live_monitor(Live& live, const Monitor& shown) {
    live.shown = shown;
    return {.cancel = shown.cancel,
            .context = &live,
            .on_progress =
                [](void* context, std::string_view task, int64_t done, int64_t total, Unit unit) {
                    Live& l = *static_cast<Live*>(context);
                    if (unit == Unit::tokens) note_prompt(l, done, total);
                    progress(l.shown, task, done, total, unit);
                },
            .on_notice = [](void* context,
                            std::string_view line) { notice(static_cast<Live*>(context)->shown, line); }};
}

void live_begin_step(Live& live) {
    live.step_start_seconds = now_seconds();
    live.step_start_counts = tier_counts(*live.engine);
    live.step_start_prefills = live.engine->counts.prefill;
}

// The shares of VRAM, RAM and the drive. No hits are counted when GPUs hold all the experts.
static Json tier_shares(const Engine& engine, const TierReport& r) {
    const bool is_in_vram = engine.plan.placement.holds_experts && engine.plan.profile.routed_layers > 0;
    return {is_in_vram ? 1 : r.vram_share, r.ram_share, r.drive_share};
}

static Json decoding_json(Live& live) {
    Engine& engine = *live.engine;
    Json steps = Json::array();
    double seconds = 0, tokens = 0, limit_seconds = 0;
    for (size_t i = 0; i < live.steps.size(); i++) {
        const LiveStep& step = live.steps[i];
        const TierReport report =
            report_tiers(engine.plan, step.before, step.after, step.seconds, live.rates);
        steps.push_back(tier_shares(engine, report));
        if (i + kRatedSteps < live.steps.size()) continue;
        seconds += step.seconds;
        tokens += double(step.tokens);
        limit_seconds += report.share_of_limit * step.seconds;
    }
    return {{"tok_s", seconds > 0 ? tokens / seconds : 0},
            {"share_of_limit", seconds > 0 ? limit_seconds / seconds : 0},
            {"steps", std::move(steps)},
            {"experts", expert_tiers(engine)}};
}

void live_end_step(Live& live, bool is_busy) {
    const int64_t tokens = std::exchange(live.step_tokens, 0);
    const double now = now_seconds();
    if (tokens > 0 && live.engine->counts.prefill == live.step_start_prefills)
        live.steps.push_back(
            {now - live.step_start_seconds, tokens, live.step_start_counts, tier_counts(*live.engine)});
    if (live.steps.size() > kShownSteps) live.steps.pop_front();
    std::unique_lock lock(live.mutex);
    if (!is_busy) live.prompt_total = 0;
    if (now > live.asked_seconds + kWatchedSeconds || now < live.published_seconds + kPublishSeconds) return;
    lock.unlock();
    std::string decoding = dump_json(decoding_json(live));
    live.published_seconds = now;
    lock.lock();
    live.decoding = std::move(decoding);
}

std::string live_state(Live& live) {
    const std::lock_guard lock(live.mutex);
    live.asked_seconds = now_seconds();
    Json prompt;
    if (live.prompt_total > 0) prompt = {{"done", live.prompt_done}, {"total", live.prompt_total}};
    if (live.prompt_total > 0 && live.prompt_done > live.prompt_start) {
        const double token_seconds =
            (live.prompt_seconds - live.prompt_start_seconds) / double(live.prompt_done - live.prompt_start);
        const double end_seconds =
            live.prompt_seconds + token_seconds * double(live.prompt_total - live.prompt_done);
        prompt["seconds_left"] = std::max(0.0, end_seconds - live.asked_seconds);
    }
    return R"({"prompt":)" + dump_json(prompt) + R"(,"decoding":)" + live.decoding + '}';
}

}  // namespace spillway
