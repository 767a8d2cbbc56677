// The command line. One table in options.cpp feeds the flags, the variables, the help and app/manual.h.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "app/rig.h"
#include "engine/api.h"
#include "models/synthetic.h"

namespace spillway {

enum class Command {
    none,
    chat,
    run,
    serve,
    pull,
    list,
    rm,
    doctor,
    plan,
    logits,
    perplexity,
    tokenize,
    synth,
    bench
};

using Environment = const char* (*)(const char* name);  // a variable's value, or null

struct Options {
    Command command = Command::none;  // none: `message` is all there is to do
    std::string message;              // the help, the version, or what --generate asks for
    const Family* only_family = nullptr;
    std::string model;                   // or SHAPE, or HUB_ID
    std::optional<std::string> operand;  // PROMPT, FILE or DIR

    std::optional<std::vector<Backend>> backends;
    MachineSettings machine;  // its GPUs come from choose_gpus
    PlanSettings plan = {.drafts = kAutoDrafts};
    double rank_timeout_seconds = 5;
    std::optional<Rig> rig;  // for `plan`, in place of this machine

    std::optional<double> temperature, top_p, min_p;
    std::optional<int64_t> top_k, seed;
    bool think = true;
    std::string effort;  // one of kEfforts, or empty for the model's default
    std::vector<std::string> files;
    std::optional<std::string> system;
    int64_t max_tokens = INT64_MAX;
    bool ignore_eos = false;
    bool stats = false;

    bool save = true, list = false, yes = false;
    int64_t prefix_disk_bytes = int64_t(32) << 30;
    std::optional<std::string> resume;
    std::string host = "127.0.0.1", api_key;
    std::vector<std::string> origins;
    int port = 8080;
    std::optional<int64_t> parallel;

    std::vector<std::string> drives;  // for `pull`
    std::string tokens_file, out_file;
    bool json = false, jsonl = false, chat = false, generation = false, sweep = false, ngram_tables = false;
    SyntheticSettings synth;
    int64_t prompt_tokens = 512, decode_tokens = 64;
    std::optional<bool> replay;
};

// arguments[0] is the program's name; under a family's name it takes only that family, and chats by default.
Status parse_options(std::span<const char* const> arguments, Environment environment, Options* options);

// "none" switches thinking off, and a level switches it on.
Status parse_effort(const std::string& word, bool* thinks, std::string* effort);

// The chain's GPUs, from --backends and a family's toggles (K3_CUDA=1). Without --backends, all are tried
// if `worthwhile`.
Status choose_gpus(const Options& options, Environment environment, const Family* family, bool worthwhile,
                   std::vector<WantedBackend>* gpus);

}  // namespace spillway
