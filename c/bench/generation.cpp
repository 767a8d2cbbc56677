#include "bench/generation.h"

#include <deque>

#include "base/random.h"
#include "bench/timing.h"
#include "device/sample_scratch.h"
#include "experts/replay.h"

namespace spillway {

struct SamplerCase {
    const char* logits;
    double spread, peak;  // of the noise; of three tokens above it
    int64_t requests, rows, drafts;
};

constexpr SamplerCase kSamplerCases[] = {
    {"peaked", 3, 25, 1, 1, 0},           {"uniform", 0, 0, 1, 1, 0},
    {"nearly uniform", 0.01, 0, 1, 1, 0}, {"broad", 3, 0, 1, 1, 0},
    {"peaked", 3, 25, 1, 6, 5},           {"peaked", 3, 25, 8, 6, 5},
    {"peaked", 3, 25, 8, 3, 2},           {"peaked, of 48 candidates", 3, 25, 8, 3, 5},
};

static void append_logits(const SamplerCase& c, std::vector<float>& logits) {
    for (int64_t i = 0; i < c.requests * c.rows * kSampledVocab; i++) {
        const double noise = 2 * (random_unit(1, i) + random_unit(2, i) + random_unit(3, i)) - 3;
        logits.push_back(float(c.spread * noise + (i % kSampledVocab % 50000 == 100 ? c.peak : 0)));
    }
}

Status make_resident(const Device& gpu, Bytes logits, int64_t rows, int64_t vocab) {
    Bytes memory;
    TRY(gpu.table->reserve(gpu.self(), {.sample_bytes = sample_scratch_bytes(rows, vocab)}));
    TRY(gpu.table->allocate(gpu.self(), std::ssize(logits), &memory));
    const Transfer results = {logits.data(), memory.data(), std::ssize(logits)};
    gpu.table->layers->begin(gpu.self(), {}, {.results = results});
    gpu.table->layers->send(gpu.self(), results);
    return {};
}

Status bench_sampler(const Device& device, const Monitor& monitor, std::vector<SamplerTiming>* timings) {
    constexpr int kTurns = 41;
    const std::vector<int32_t> ids(kShortSpanRows);
    Sampling sampling = {.temperature = 1, .top_p = 0.95};
    Sampler sampler;
    std::vector<float> logits;
    for (const SamplerCase& c : kSamplerCases) append_logits(c, logits);
    if (device.table->layers)
        TRY(make_resident(device, bytes_of(logits.data(), std::ssize(logits)), kSampledTogether,
                          kSampledVocab));
    std::vector<std::vector<double>> times(std::size(kSamplerCases));
    for (int turn = 0; turn < kTurns && !is_cancelled(monitor); turn++) {
        float* next = logits.data();
        for (size_t i = 0; i < times.size(); i++) {
            const SamplerCase& c = kSamplerCases[i];
            std::vector<Candidates> requests(c.requests);
            for (int64_t r = 0; r < c.requests; r++) {
                requests[r] = {&sampling,
                               ids,
                               1,
                               {next, c.rows, kSampledVocab, kSampledVocab},
                               std::span(ids).first(c.drafts)};
                next += c.rows * kSampledVocab;
            }
            sampling.seed = turn;
            TRY(verify(device, sampler, requests));  // a step leaves its logits in the caches too
            const double start_seconds = now_seconds();
            TRY(verify(device, sampler, requests));
            times[i].push_back(now_seconds() - start_seconds);
        }
    }
    if (is_cancelled(monitor)) return cancelled();
    for (size_t i = 0; const SamplerCase& c : kSamplerCases)
        timings->push_back({c.logits, c.requests * c.rows, median(times[i++])});
    return {};
}

static Status answer_with(Engine& engine, int64_t drafts, std::span<Request* const> requests) {
    Scheduler scheduler;
    TRY(scheduler_open(engine, {}, &scheduler));
    for (Request* request : requests) TRY(scheduler_submit(scheduler, *request));
    const int64_t planned = std::exchange(engine.plan.settings.drafts, drafts);
    while (scheduler_step(scheduler)) {
    }
    engine.plan.settings.drafts = planned;
    for (const Request* request : requests) TRY(request->status);
    return {};
}

Status bench_drafts(Engine& engine, Request& request, std::span<DraftTiming> timings) {
    constexpr int kTurns = 3;
    Request* const one[] = {&request};
    std::vector<double> off;
    std::vector<std::vector<double>> on(timings.size()), speedups(timings.size());
    Replay routing;
    const auto stop_replaying = [](ExpertService* experts) { experts->replay = nullptr; };
    const std::unique_ptr<ExpertService, decltype(stop_replaying)> replaying(&engine.runtime.experts);
    if (!request.replayed_acceptance.empty()) replaying->replay = &routing;
    TRY(answer_with(engine, 0, one));  // fills the caches
    for (int turn = 0; turn < kTurns; turn++) {
        TRY(answer_with(engine, 0, one));
        off.push_back(decode_rate(request.statistics));
        for (size_t i = 0; i < timings.size(); i++) {
            TRY(answer_with(engine, timings[i].drafts, one));
            const Statistics& s = request.statistics;
            on[i].push_back(decode_rate(s));
            speedups[i].push_back(off.back() > 0 ? on[i].back() / off.back() : 0);
            timings[i].drafted = s.drafted;
            timings[i].accepted = s.accepted;
            timings[i].drafting_share = s.decode_seconds > 0 ? s.draft_seconds / s.decode_seconds : 0;
        }
    }
    for (size_t i = 0; i < timings.size(); i++) {
        timings[i].off_tok_s = median(off);
        timings[i].draft_tok_s = median(on[i]);
        timings[i].speedup = median(speedups[i]);
    }
    return {};
}

Status bench_batch(Engine& engine, int64_t streams, int64_t decode_tokens, double* tok_s) {
    std::deque<Request> requests(streams);
    std::vector<Request*> all;
    for (Request& request : requests) {
        request.prompt = random_prompt(all.size(), kShortSpanRows, engine.model->network.vocab);
        request.sampling = {.temperature = 1, .seed = all.size()};
        request.max_tokens = 1 + decode_tokens;
        all.push_back(&request);
    }
    for (int run = 0; run < 2; run++) TRY(answer_with(engine, 0, all));  // the first fills the caches
    *tok_s = 0;
    for (const Request& request : requests) *tok_s += decode_rate(request.statistics);
    return {};
}

}  // namespace spillway
