#include "bench/ngram_tables.h"

#include "bench/bench.h"
#include "bench/timing.h"

namespace spillway {

constexpr int kRounds = 5;

// A first run fills the experts' caches and records a GPU's graphs.
static Status time_both_ways(Engine& engine, std::span<const int32_t> tokens, int64_t rows,
                             double* from_drive, double* from_ram) {
    TRY(check_prompt(engine, tokens));
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    std::vector<double> cold, warm, unused;
    const auto run = [&](std::vector<double>& times) {
        sequence_rewind(sequence, 0);
        return time_steps(engine, sequence, tokens, rows, &times.emplace_back());
    };
    TRY(run(unused));
    for (int round = 0; round < kRounds; round++) {
        forget_rows(engine.runtime.ngram_rows);
        TRY(run(cold));
        TRY(run(warm));
    }
    *from_drive = median(cold);
    *from_ram = median(warm);
    return {};
}

static Status time_reads(RowCache& cache, std::span<const int32_t> tokens, NgramTiming* timing) {
    const Span span = {.rows = std::ssize(tokens), .tokens = tokens.data()};
    std::vector<double> times;
    for (int round = 0; round < kRounds; round++) {
        forget_rows(cache);
        const int64_t reads_before = cache.reads;
        const double start = now_seconds();
        request_rows(cache, {&span, 1}, {});
        TRY(await_reads(cache.reader, cache.reads));
        times.push_back(now_seconds() - start);
        timing->prompt_rows = cache.reads - reads_before;
    }
    timing->prompt_reads = median(times);
    return {};
}

Status bench_ngram_tables(Engine& engine, int64_t prompt_tokens, int64_t decode_tokens, NgramTiming* t) {
    if (engine.plan.profile.ngram_tables.empty())
        return wrong_usage("--ngram-tables: a %s model has none", engine.model->model_type.c_str());
    const int64_t vocab = engine.model->network.vocab;
    const std::vector<int32_t> prompt = random_prompt(1, prompt_tokens, vocab),
                               answer = random_prompt(2, decode_tokens, vocab);
    TRY(time_both_ways(engine, prompt, engine.plan.settings.step_rows, &t->prefill_from_drive,
                       &t->prefill_from_ram));
    TRY(time_both_ways(engine, answer, 1, &t->decode_from_drive, &t->decode_from_ram));
    return time_reads(engine.runtime.ngram_rows, prompt, t);
}

}  // namespace spillway
