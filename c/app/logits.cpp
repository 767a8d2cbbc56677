#include <nlohmann/json.hpp>

#include "app/app.h"
#include "app/inputs.h"

namespace spillway {

static std::string npy_header(int64_t rows, int64_t cols) {
    constexpr int64_t kPreambleBytes = 10;  // magic, version, length
    std::string text = strf("{'descr': '<f4', 'fortran_order': False, 'shape': (%ld, %ld), }", rows, cols);
    text.resize(round_up(kPreambleBytes + std::ssize(text) + 1, 64) - kPreambleBytes - 1, ' ');
    text += '\n';
    return std::string("\x93NUMPY\x01", 7) + '\0' + char(text.size() & 255) + char(text.size() >> 8) + text;
}

static Status write_logits(Engine& engine, std::span<const int32_t> tokens, const File& file,
                           Statistics& statistics) {
    const int64_t vocab = engine.model->network.vocab, total = std::ssize(tokens);
    const std::string header = npy_header(total, vocab);
    TRY(file_write_at(file, 0, header));
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    for (int64_t done = 0; done < total;) {
        const Feed feed = {&sequence,
                           tokens.subspan(done, std::min(engine.plan.settings.step_rows, total - done)),
                           Outputs::all};
        const double start_seconds = now_seconds();
        Tensor logits;
        const Status status = engine_step(engine, {&feed, 1}, &logits, {done, total});
        if (!status.ok()) {
            sequence_rewind(sequence, done = 0);
            TRY(engine_has_lost_gpu(engine) ? engine_recover(engine) : status);
            continue;
        }
        statistics.prefill_seconds += now_seconds() - start_seconds;
        const size_t row_bytes = size_t(vocab) * sizeof(float);
        for (int64_t row = 0; row < logits.rows; row++) {
            TRY(file_write_at(file, int64_t(header.size() + done * row_bytes),
                              {reinterpret_cast<const char*>(row_of(logits, row)), row_bytes}));
            done++;
        }
        progress(engine.monitor, "reading the prompt", done, total, Unit::tokens);
    }
    return {};
}

Status logits_command(App& app) {
    const Options& options = app.options;
    if (options.tokens_file.empty() || options.out_file.empty())
        return wrong_usage("logits needs --tokens FILE and --out FILE");
    std::vector<int32_t> tokens;
    TRY(read_token_file(options.tokens_file, &tokens));
    std::string folder;
    ModelConfig config;
    TRY(find_model(app, Fetch::everything, &folder, &config));

    PlanSettings settings = options.plan;
    settings.all_logits = true;
    settings.drafts = 0;
    settings.step_rows = std::min(settings.step_rows, std::ssize(tokens));
    LoadedModel loaded;
    TRY(load_model(app, config, folder, settings, &loaded, tokens));

    Statistics statistics = {.prompt_tokens = std::ssize(tokens)};
    TRY(replace_file(options.out_file, [&](const File& file) {
        return write_logits(loaded.engine, tokens, file, statistics);
    }));
    return print_line(app, dump_json(statistics_json(statistics, loaded.engine)));
}

}  // namespace spillway
