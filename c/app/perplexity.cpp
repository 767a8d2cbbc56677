// The text is run twice: under --exact with the checkpoint's own weights, and with the chosen settings. Only
// one engine fits the budgets at a time, so the first run's log-probabilities wait in a file.
#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include <cmath>

#include "app/app.h"
#include "app/inputs.h"
#include "app/log_softmax.h"
#include "text/tokenizer.h"

namespace spillway {

constexpr int64_t kDefaultWindowTokens = 512;

struct Sums {
    int64_t positions = 0, same_best = 0;
    double exact_loss = 0, loss = 0, divergence = 0;  // sums, in nats
};

// Calls take(log-probabilities, the token that came next) for every token but the first of each window.
template <class Take>
static Status run_windows(App& app, const ModelConfig& config, const std::string& folder,
                          const PlanSettings& settings, std::span<const int32_t> tokens, const Take& take) {
    LoadedModel loaded;
    TRY(load_model(app, config, folder, settings, &loaded));
    Engine& engine = loaded.engine;
    Sequence sequence;
    TRY(sequence_open(engine.pages, &sequence));
    const int64_t total = std::ssize(tokens);
    for (int64_t done = 0; done < total;) {
        const int64_t window_end = std::min(total, (done / settings.context + 1) * settings.context);
        const Feed feed = {&sequence,
                           tokens.subspan(done, std::min(engine.plan.settings.step_rows, window_end - done)),
                           Outputs::all};
        if (done % settings.context == 0) sequence_rewind(sequence, 0);
        TRY(check_prompt(engine, feed.tokens));
        TRY(check_prompt(engine, tokens.subspan(std::min(total - 1, done + std::ssize(feed.tokens)), 1)));
        Tensor logits;
        TRY(engine_step(engine, {&feed, 1}, &logits, {done, total}));
        parallel_rows(loaded.machine.pool, logits.rows, logits.cols, [&](int64_t row) {
            log_softmax({row_of(logits, row), size_t(logits.cols)});
        });
        for (int64_t row = 0; row < logits.rows; row++) {
            done++;
            if (done < window_end) TRY(take({row_of(logits, row), size_t(logits.cols)}, tokens[done]));
        }
        progress(engine.monitor, "reading the prompt", done, total, Unit::tokens);
    }
    return {};
}

static void compare(std::span<const float> exact, std::span<const float> got, int32_t next, Sums& sums) {
    sums.positions++;
    sums.exact_loss -= exact[next];
    sums.loss -= got[next];
    sums.same_best +=
        std::ranges::max_element(exact) - exact.begin() == std::ranges::max_element(got) - got.begin();
    for (size_t id = 0; id < got.size(); id++)
        sums.divergence += std::exp(exact[id]) * double(exact[id] - got[id]);
}

static Status measure(App& app, const ModelConfig& config, const std::string& folder,
                      const PlanSettings& settings, std::span<const int32_t> tokens, Sums& sums) {
    const std::string cache = cache_folder(app.environment);
    File file;
    TRY(make_folders(cache));
    TRY(file_open(strf("%s/perplexity.%d", cache.c_str(), getpid()), O_RDWR | O_CREAT | O_TRUNC, &file));
    unlink(file.path.c_str());

    PlanSettings exact = settings;
    exact.exact = true;
    exact.formats = {};
    int64_t offset_bytes = 0;
    const auto store = [&](std::span<const float> row, int32_t) {
        if (offset_bytes == 0) TRY(check_space(cache, int64_t(row.size_bytes() * tokens.size())));
        return file_write_at(file, std::exchange(offset_bytes, offset_bytes + int64_t(row.size_bytes())),
                             {reinterpret_cast<const char*>(row.data()), row.size_bytes()});
    };
    TRY(run_windows(app, config, folder, exact, tokens, store));
    std::string stored;
    return run_windows(app, config, folder, settings, tokens, [&](std::span<const float> row, int32_t next) {
        const auto row_bytes = int64_t(row.size_bytes());
        TRY(file_read_at(file, sums.positions * row_bytes, row_bytes, &stored));
        compare({reinterpret_cast<const float*>(stored.data()), row.size()}, row, next, sums);
        return Status{};
    });
}

static Status read_text(const std::string& folder, const std::string& path, std::vector<int32_t>* tokens) {
    std::string text;
    TRY(read_prose(path, &text));
    Tokenizer tokenizer;
    TRY(tokenizer_load(folder, &tokenizer));
    TRY(encode(tokenizer, text, tokens));
    return tokens->size() > 1 ? Status{} : fail("%s has fewer than two tokens", path.c_str());
}

Status perplexity_command(App& app) {
    if (app.options.plan.context == 1) return wrong_usage("--context 1 leaves no token to predict");
    std::string folder;
    ModelConfig config;
    TRY(find_model(app, Fetch::everything, &folder, &config));
    std::vector<int32_t> tokens;
    TRY(read_text(folder, *app.options.operand, &tokens));
    PlanSettings settings = app.options.plan;
    settings.all_logits = true;
    settings.drafts = 0;
    settings.context =
        std::min(settings.context ? settings.context : kDefaultWindowTokens, std::ssize(tokens));
    Sums sums;
    TRY(measure(app, config, folder, settings, tokens, sums));

    const auto mean = [&](double sum) { return sum / double(sums.positions); };
    const double perplexity = std::exp(mean(sums.loss)), exact_perplexity = std::exp(mean(sums.exact_loss));
    const double divergence = std::max(0.0, mean(sums.divergence)), same_best = mean(double(sums.same_best));
    if (app.options.json)
        return print_line(app, dump_json({{"predicted_tokens", sums.positions},
                                          {"context", settings.context},
                                          {"perplexity", perplexity},
                                          {"exact_perplexity", exact_perplexity},
                                          {"kl_divergence", divergence},
                                          {"same_best_token", same_best}}));
    return print_line(
        app,
        strf("%ld tokens predicted, in windows of %ld\nperplexity %.4f; with --exact and the checkpoint's "
             "own weights %.4f\n"
             "KL divergence from that %.6f nats a token; the likeliest token is the same for %.1f%%",
             sums.positions, settings.context, perplexity, exact_perplexity, divergence, 100 * same_best));
}

}  // namespace spillway
