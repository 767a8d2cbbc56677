#include "bench/sweep.h"

#include "bench/calibration.h"
#include "bench/generation.h"

namespace spillway {

// Around each size at which the kernels change, and odd ones between.
constexpr int64_t kSweptRows[] = {1,   2,   3,   5,   8,    13,   16,   17,   32,   50,  64,
                                  111, 256, 333, 512, 1024, 1500, 2048, 4096, 5555, 8192};

Status sweep_prompts(Engine& engine, int64_t most_tokens, std::vector<SweepPoint>* points) {
    constexpr double kSeconds = 0.05;
    const Profile& profile = engine.plan.profile;
    const int64_t vocab = engine.model->network.vocab;
    TRY(check_prompt(engine, random_prompt(0, most_tokens, vocab)));
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    for (const int64_t rows : kSweptRows) {
        if (rows > most_tokens) break;
        const auto read_prompt = [&](int64_t seed) {
            double unused;
            sequence_rewind(sequence, 0);
            return time_steps(engine, sequence, random_prompt(seed, rows, vocab),
                              engine.plan.settings.step_rows, &unused);
        };
        Timing timing;
        TRY(read_prompt(-1));  // compiles shaders
        TRY(time_repeatedly(engine.monitor, kSeconds, read_prompt, &timing));
        points->push_back({rows, timing.median_seconds, step_bytes(profile, rows),
                           double(rows) * profile.token_flops + profile.head_flops});
    }
    return {};
}

Status sweep_streams(Engine& engine, int64_t decode_tokens, std::vector<SweepPoint>* points) {
    const Profile& profile = engine.plan.profile;
    for (int64_t streams = 2; streams <= engine.plan.settings.sequences; streams *= 2) {
        double tok_s;
        TRY(bench_batch(engine, streams, decode_tokens, &tok_s));
        points->push_back({streams, double(streams) / tok_s, step_bytes(profile, streams),
                           double(streams) * (profile.token_flops + profile.head_flops)});
    }
    return {};
}

}  // namespace spillway
