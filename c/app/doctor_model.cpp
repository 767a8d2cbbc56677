// A model scores a short text. One that runs right predicts it well, and does so alike on every backend.
#include <cmath>
#include <numeric>

#include "app/doctor.h"
#include "app/log_softmax.h"
#include "store/digest.h"
#include "text/tokenizer.h"

namespace spillway {

// Common knowledge, made-up facts that must be recalled, and code.
constexpr std::string_view kText =
    R"(The Earth travels around the Sun once a year, and the Moon travels around the Earth about once a month.
Water freezes at 0 degrees Celsius and boils at 100 degrees Celsius.
The capital of France is Paris, the capital of Italy is Rome, and the capital of Japan is Tokyo.

Mara Ostrel keeps bees on a hill near Quillbrook. Her brother Tobin Ostrel repairs clocks in the town of Vask.
Every spring, Mara sends Tobin 37 jars of honey, and Tobin sends Mara a small green clock.

Question: Who repairs clocks?
Answer: Tobin Ostrel repairs clocks in the town of Vask.
Question: Where does Mara keep her bees?
Answer: Mara keeps her bees on a hill near Quillbrook.
Question: How many jars does she send?
Answer: She sends 37 jars of honey.

def factorial(n):
    if n == 0:
        return 1
    return n * factorial(n - 1))";

// In bits for each byte of the text. Models of 135 million weights and more need 0.6 to 0.85.
constexpr double kDoubtfulBits = 1.0, kWrongBits = 1.4;
// In nats for each token. It leaves room for rounding, which can change the experts that a token gets.
constexpr double kMostDifference = 0.25;

constexpr size_t kParts = 8;
constexpr double kMostPartDifference = 0.15;

namespace {

struct Release {
    const char* name;
    uint64_t fingerprint;
    double losses[kParts];  // of each part of the text, in nats, under --exact
};

}  // namespace

// A fault that barely lowers a model's quality, such as two middle layers swapped, shows only against these.
constexpr Release kReleases[] = {
    {"SmolLM2-135M-Instruct", 0xb7d6ec77887cb27a, {62.71, 24.23, 137.33, 98.30, 60.16, 15.65, 38.45, 25.11}},
    {"SmolLM2-360M-Instruct", 0xc86a2b4f8cc0ee56, {58.96, 21.20, 132.10, 85.62, 54.90, 12.50, 36.67, 17.49}},
    {"SmolLM2-1.7B-Instruct", 0x8247d2ac89714a93, {51.64, 11.43, 107.82, 73.75, 42.72, 14.90, 30.63, 13.43}},
    {"granite-3.1-1b-a400m-instruct",
     0xb479d0968c60d033,
     {61.07, 16.56, 114.71, 89.01, 44.35, 17.64, 21.09, 38.26}},
};

// Of the tensors' first bytes, whatever their names and order. 0 for a model that is too large to be listed.
static Status fingerprint_of(const std::string& folder, uint64_t* fingerprint) {
    constexpr int64_t kMostTensors = 1000, kSampleBytes = 256;
    Checkpoint checkpoint;
    TRY(checkpoint_open(folder, &checkpoint));
    *fingerprint = 0;
    if (checkpoint.by_name.size() > kMostTensors) return {};
    for (const Shard& shard : checkpoint.shards) {
        for (std::string bytes; const StoredTensor& tensor : shard.tensors) {
            TRY(file_read_at(shard.file, tensor.begin_bytes,
                             std::min(kSampleBytes, tensor.end_bytes - tensor.begin_bytes), &bytes));
            *fingerprint += digest_bytes(0, {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()});
        }
    }
    return {};
}

// The loss of each token but the first. The last few are fed one by one, as in an answer.
static Status score(App& app, const ModelConfig& config, const std::string& folder, Backend backend,
                    bool exact, std::span<const int32_t> tokens, std::vector<double>* losses) {
    constexpr int64_t kDecodedTokens = 8;
    PlanSettings settings = app.options.plan;
    settings.exact |= exact;
    settings.all_logits = true;
    settings.drafts = 0;
    settings.context = std::ssize(tokens);
    app.options.backends = {backend};
    LoadedModel loaded;
    Sequence sequence;
    TRY(load_model(app, config, folder, settings, &loaded, tokens));
    TRY(sequence_open(loaded.engine.pages, &sequence));
    const int64_t total = std::ssize(tokens) - 1;
    for (int64_t done = 0; done < total; done = std::ssize(*losses)) {
        const int64_t rows =
            std::clamp<int64_t>(total - kDecodedTokens - done, 1, loaded.engine.plan.settings.step_rows);
        const Feed feed = {&sequence, tokens.subspan(done, rows), Outputs::all};
        Tensor logits;
        TRY(engine_step(loaded.engine, {&feed, 1}, &logits, {done, total}));
        for (int64_t row = 0; row < rows; row++) {
            log_softmax({row_of(logits, row), size_t(logits.cols)});
            losses->push_back(-row_of(logits, row)[tokens[done + row + 1]]);
        }
    }
    return {};
}

static void judge_text(Doctor& doctor, std::span<const double> losses, bool is_synthetic) {
    const double bits = std::accumulate(losses.begin(), losses.end(), 0.0) / std::log(2) / kText.size();
    const std::string finding =
        strf("a short text takes %.2f bits a byte; under %.1f is usual", bits, kDoubtfulBits);
    if (is_synthetic) return report(doctor, Severity::note, "text", finding, "The weights are random.");
    report(
        doctor,
        bits < kDoubtfulBits ? Severity::ok
        : bits < kWrongBits  ? Severity::note
                             : Severity::wrong,
        "text", finding,
        "`spillway pull` checks a download against its hashes. If the files are whole, please report this.");
}

static void judge_release(Doctor& doctor, const Release& release, std::span<const double> losses) {
    double parts[kParts] = {}, worst = 0;
    for (size_t i = 0; i < losses.size(); i++) parts[i * kParts / losses.size()] += losses[i];
    for (size_t i = 0; i < kParts; i++) worst = std::max(worst, std::abs(parts[i] - release.losses[i]));
    report(doctor, worst < kMostPartDifference ? Severity::ok : Severity::wrong, "release",
           strf("these are the tensors of %s, and its scores are met within %.3f nats", release.name, worst),
           "The config or the tensors' names have been changed. `spillway pull` restores a download.");
}

static void judge_backend(Doctor& doctor, Backend backend, std::span<const double> losses,
                          std::span<const double> on_cpu) {
    double difference = 0;
    for (size_t i = 0; i < losses.size(); i++)
        difference += std::abs(losses[i] - on_cpu[i]) / double(losses.size());
    report(doctor, difference < kMostDifference ? Severity::ok : Severity::wrong, backend_name(backend),
           strf("its scores differ from the CPU's by %.3f nats a token", difference),
           "Leave it out with --backends, and please report this.");
}

Status check_model(Doctor& doctor, const ModelConfig& config, const std::string& folder) {
    App& app = doctor.app;
    Tokenizer tokenizer;
    std::vector<int32_t> tokens;
    TRY(tokenizer_load(folder, &tokenizer));
    TRY(encode(tokenizer, kText, &tokens, {.frame = true}));
    uint64_t fingerprint = 0;
    TRY(fingerprint_of(folder, &fingerprint));
    bool is_synthetic = false;
    {
        Model model;
        TRY(model_open(config, folder, {}, &model));
        is_synthetic = model.is_synthetic;
        report(doctor, Severity::ok, "model",
               strf("%s, %s, with every tensor that it needs", model.model_type.c_str(),
                    human_bytes(model.weight_bytes).c_str()));
    }
    const Release* release = std::ranges::find(kReleases, fingerprint, &Release::fingerprint);
    const WeightFormats& formats = app.options.plan.formats;
    const bool is_known = release != std::end(kReleases) && !formats.dense && !formats.experts;
    std::vector<double> on_cpu;
    TRY(score(app, config, folder, Backend::cpu, is_known, tokens, &on_cpu));
    judge_text(doctor, on_cpu, is_synthetic);
    if (is_known) judge_release(doctor, *release, on_cpu);
    for (const Backend backend : doctor.gpus) {
        std::vector<double> losses;
        TRY(score(app, config, folder, backend, false, tokens, &losses));
        judge_backend(doctor, backend, losses, on_cpu);
    }
    return {};
}

}  // namespace spillway
