// What the commands share.
#pragma once

#include "app/options.h"
#include "bench/calibration.h"
#include "engine/api.h"
#include "hub/hub.h"
#include "terminal/console.h"

namespace spillway {

struct Signals {
    std::atomic<bool> cancel = false;     // SIGINT or SIGTERM; chat clears it and goes on
    std::atomic<bool> terminate = false;  // SIGTERM
};

struct App {
    Options options;
    Environment environment;
    Signals& signals;
    Console console;
    Monitor monitor;
    Cluster cluster;
};

Status chat_command(App& app);
Status run_command(App& app);
Status serve_command(App& app);
Status pull_command(App& app);
Status list_command(App& app);
Status rm_command(App& app);
Status doctor_command(App& app);
Status plan_command(App& app);
Status logits_command(App& app);
Status perplexity_command(App& app);
Status tokenize_command(App& app);
Status synth_command(App& app);
Status bench_command(App& app);
Status bench_generation(App& app);
Status report_sampler(const App& app, const Device& device, Json& json, std::string& text);

// Asks on the terminal, unless --yes is given. Fails as cancelled if the answer is not yes.
Status ask_first(const App& app, const std::string& question);

HubSettings hub_of(const App& app);
// A manifest's name stands for its hub id.
std::string expand_name(const std::string& model);

// Adds to a failure the known model that may have been meant.
Status with_suggestion(const std::string& model, Status status);

// The folder of MODEL or its first GGUF file, downloaded if need be, and its config.
Status find_model(App& app, Fetch fetch, std::string* folder, ModelConfig* config);

// The same for `plan`. `folder` is empty if there are no shards.
Status find_shapes(App& app, std::string* folder, ModelConfig* config);

// Whether MODEL can be found without the network, its weights aside.
bool is_cached(const App& app);

struct LoadedModel {  // members are listed so that each outlives those that borrow it
    Model model;
    Machine machine;
    Engine engine;
    Rates rates;            // all 0 unless something will show the share of the limit
    std::string heat_path;  // if set, the hot experts are saved there for the next run

    ~LoadedModel();
};

// The program's own, under XDG_CACHE_HOME or the home folder.
std::string cache_folder(Environment environment);

// Where what is derived from the checkpoint in `folder` is kept.
std::string model_cache(const App& app, const std::string& model_type, const std::string& folder);

// The options' threads and devices, with the GPUs that suit the model and have passed their self-test.
Status open_machine(const App& app, const Model& model, bool exact, const std::string& cpu_kernels,
                    Machine* machine);

// Such as "cuda (RTX 4090), cpu (avx2), 8 threads".
std::string describe_devices(std::span<const Device* const> devices, const Pool& pool);
std::string describe_machine(const Machine& machine);

// Where the model's draft head would cost more than it earns, the model is opened again without it.
Status plan_with_head(const Machine& machine, const ModelConfig& config, const std::string& folder,
                      const PlanSettings& settings, const Monitor& monitor, Model& model, Plan* plan);

// Everything short of taking memory: the model, as model_open gives it, its machine and its plan.
Status plan_model(App& app, const ModelConfig& config, const std::string& folder,
                  const PlanSettings& settings, LoadedModel* loaded, Plan* plan);
// A prompt that is known already is checked against the plan, before any weight is read.
Status load_model(App& app, const ModelConfig& config, const std::string& folder,
                  const PlanSettings& settings, LoadedModel* loaded, std::span<const int32_t> prompt = {});
// Fails if this program, by its name, is for another family.
Status check_family(const App& app, const ModelConfig& config);

// The statistics object of docs/commands.md.
Json statistics_json(const Statistics& statistics, const Engine& engine);

// Writes text and a newline to standard output.
Status print_line(App& app, std::string_view text);

}  // namespace spillway
