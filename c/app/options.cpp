#include "app/options.h"

#include <CLI/CLI.hpp>

#include <charconv>
#include <cmath>

#include "app/manual.h"
#include "base/text_file.h"
#include "device/library.h"
#include "text/effort.h"

namespace spillway {

using Text = const std::string&;

// A parser's message completes "--flag VALUE: ".
template <class Number, class Target>
static Status parse_number(Text text, Number low, Number high, Target* target) {
    Number value = {};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !(value >= low && value <= high)) {
        if constexpr (std::is_integral_v<Number>)
            return wrong_usage("must be a whole number from %ld to %ld", low, high);
        else
            return wrong_usage("must be a number from %g to %g", low, high);
    }
    *target = Target(value);
    return {};
}

static Status parse_count(Text text, int64_t low, int64_t high, auto* target) {
    return parse_number(text, low, high, target);
}

static std::string lower(std::string text) {
    for (char& c : text) c = char(tolower(uint8_t(c)));
    return text;
}

static Status parse_switch(Text text, bool* target) {
    const std::string word = lower(text);
    *target = word == "1" || word == "on" || word == "true" || word == "yes";
    const bool off = word == "0" || word == "off" || word == "false" || word == "no";
    return *target || off ? Status{} : wrong_usage("must be on or off (1 or 0)");
}

static Status parse_size(Text text, int64_t* bytes) {
    double value = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
    const std::string unit = lower(end + (*end == ' '));
    for (const std::string prefix : {"", "k", "m", "g", "t"}) {
        if ((unit == prefix || unit == prefix + "b" || unit == prefix + "ib") && value >= (1 << 20) &&
            value < 1e18) {
            *bytes = int64_t(value);
            return {};
        }
        value *= 1024;
    }
    return wrong_usage("must be a size of at least 1M, such as 24G or 512M");
}

// parse(item, &value) for each item between the commas.
template <class T>
static Status parse_list(Text text, std::vector<T>* values, const auto& parse) {
    values->clear();
    for (size_t start = 0, end; start <= text.size(); start = end + 1) {
        end = std::min(text.find(',', start), text.size());
        TRY(parse(CLI::detail::trim_copy(text.substr(start, end - start)), &values->emplace_back()));
    }
    return {};
}

static Status parse_backends(Text text, Options& options) {
    return parse_list(text, &options.backends.emplace(), [](Text item, Backend* backend) {
        const auto* name = std::ranges::find(kBackendNames, lower(item));
        if (name == std::end(kBackendNames)) return wrong_usage("must be a list from cuda,hip,vulkan,cpu");
        *backend = Backend(name - kBackendNames);
        return Status{};
    });
}

static Status parse_counts(Text text, int64_t high, auto* values) {
    return parse_list(text, values,
                      [&](Text item, auto* value) { return parse_count(item, 0, high, value); });
}

static Status parse_shares(Text text, Options& options) {
    std::vector<double>& shares = options.plan.shares;
    TRY(parse_list(text, &shares,
                   [](Text item, double* share) { return parse_number(item, 0.0, 1e6, share); }));
    return std::ranges::max(shares) > 0 ? Status{} : wrong_usage("must give some rank more than 0");
}

static Status parse_scaled(Text text, double unit, double* value) {
    TRY(parse_number(text, 1e-3, 1e6, value));
    *value *= unit;
    return {};
}

// SIZE@RATE
static Status parse_memory(Text text, int64_t* bytes, double* rate) {
    const size_t at = text.find('@');
    if (at == text.npos) return wrong_usage("must be a size and a rate in GB/s, such as 128G@80");
    TRY(parse_size(text.substr(0, at), bytes));
    return parse_scaled(text.substr(at + 1), 1e9, rate);
}

// Each `ram` or `unified` begins a machine, which the keys after it describe.
static Status parse_rig_key(Text key, Text value, Rig& rig) {
    constexpr int64_t kMostMachines = 256;
    std::vector<RigMachine>& machines = rig.machines;
    if (key == "link") return parse_scaled(value, 1e9, &rig.link.rate);
    if (key == "ping") return parse_scaled(value, 1e-3, &rig.link.round_trip_seconds);
    const bool gives_ram = key == "ram" || key == "unified";
    if (machines.empty() || (gives_ram && machines.back().ram_bytes > 0)) machines.emplace_back();
    RigMachine& machine = machines.back();
    if (gives_ram) {
        TRY(parse_memory(value, &machine.ram_bytes, &machine.ram_rate));
        if (key == "unified") machine.gpus.push_back({machine.ram_bytes, machine.ram_rate, true});
        return {};
    }
    if (key == "drive") return parse_scaled(value, 1e9, &machine.drive_rate);
    if (key == "bus") return parse_scaled(value, 1e9, &machine.bus_rate);
    if (key == "cpu-tflops") return parse_scaled(value, 1e12, &machine.cpu_flops);
    if (key == "gpu-tflops") return parse_scaled(value, 1e12, &machine.gpu_flops);
    if (key == "gpu") {
        RigGpu& gpu = machine.gpus.emplace_back();
        return parse_memory(value, &gpu.bytes, &gpu.rate);
    }
    if (key != "count")
        return wrong_usage(
            "is none of ram, unified, gpu, drive, bus, cpu-tflops, gpu-tflops, count, link and ping");
    return parse_count(value, 1, kMostMachines, &machine.count);
}

static Status parse_rig(Text text, Options& options) {
    Rig described;
    for (const std::string& item : CLI::detail::split(text, ',')) {
        const size_t equals = std::min(item.find('='), item.size());
        const std::string key = lower(CLI::detail::trim_copy(item.substr(0, equals)));
        const Status status = parse_rig_key(key, item.substr(std::min(equals + 1, item.size())), described);
        if (!status.ok()) return wrong_usage("\"%s\" %s", key.c_str(), status.message.c_str());
    }
    if (described.machines.empty() || described.machines[0].ram_bytes == 0)
        return wrong_usage("must give the RAM, such as ram=128G@80");
    Rig& rig = options.rig.emplace(Rig{{}, described.link});
    for (const RigMachine& machine : described.machines)
        rig.machines.insert(rig.machines.end(), machine.count, machine);
    return {};
}

static Status parse_drives(Text text, Options& options) {
    options.drives = CLI::detail::split(text, ',');
    for (std::string& folder : options.drives) CLI::detail::trim(folder);
    const bool is_list = !text.ends_with(',') && std::ranges::count(options.drives, "") == 0;
    return is_list ? Status{} : wrong_usage("must be a list of folders, such as /mnt/a,/mnt/b");
}

// A browser sends an origin without a path, and without the port that its scheme implies.
static Status parse_origins(Text text, Options& options) {
    for (const std::string& item : CLI::detail::split(text, ',')) {
        std::string origin = lower(CLI::detail::trim_copy(item));
        if (origin.ends_with('/')) origin.pop_back();
        const size_t scheme = origin.find("://");
        const bool is_origin =
            scheme != origin.npos && origin.find_first_of("/* ", scheme + 3) == origin.npos;
        if (!is_origin && origin != "*" && origin != "null")
            return wrong_usage(
                "must be * or a scheme and a host without a path, such as https://example.com");
        if (origin.ends_with(origin.starts_with("https:") ? ":443" : ":80")) origin.resize(origin.rfind(':'));
        options.origins.push_back(origin);
    }
    return {};
}

static Status parse_format(Text text, std::optional<Format>* format) {
    const std::string word = lower(text);
    *format = word == "q8" ? Format::q8 : word == "q4" ? std::optional(Format::q4) : std::nullopt;
    return *format || word == "native" ? Status{} : wrong_usage("must be native, q8 or q4");
}

static Status parse_drafts(Text text, Options& options) {
    options.plan.drafts = lower(text) == "auto" ? kAutoDrafts : 0;
    if (lower(text) == "auto" || lower(text) == "off" ||
        parse_count(text, 0, kMaxDrafts, &options.plan.drafts).ok())
        return {};
    return wrong_usage("must be auto, off or a number up to %ld", kMaxDrafts);
}

Status parse_effort(Text word, bool* thinks, std::string* effort) {
    const std::string level = lower(word);
    if (level != "none" && std::ranges::count(kEfforts, level) == 0)
        return wrong_usage("the effort must be none, minimal, low, medium, high, xhigh or max");
    *thinks = level != "none";
    *effort = *thinks ? level : "";
    return {};
}

static Status add_file(Text path, Options& options) {
    if (path == "-" && options.command == Command::chat)
        return wrong_usage("chat reads its messages from standard input; name a file, or use run");
    options.files.push_back(path);
    return {};
}

static Status assign(Text text, auto* target) {
    *target = text;
    return {};
}

constexpr unsigned kPlan = bit(Command::plan), kChat = bit(Command::chat), kRun = bit(Command::run),
                   kLogits = bit(Command::logits), kTokenize = bit(Command::tokenize),
                   kSynth = bit(Command::synth), kBench = bit(Command::bench),
                   kPerplexity = bit(Command::perplexity), kServe = bit(Command::serve);
constexpr unsigned kGenerates = kChat | kRun | kServe,
                   kRunsModel = kGenerates | kPlan | kLogits | kPerplexity | kBench | bit(Command::doctor);

// clang-format off
constexpr Option kOptions[] = {
    {"backends", "LIST", kRunsModel, "the chain, from cuda,hip,vulkan,cpu (default: those that help)", parse_backends},
    {"ram", "SIZE", kRunsModel, "RAM to stay under, mapped pages included (default: what is free)",
     [](Text t, Options& o) { return parse_size(t, &o.plan.ram_bytes); }},
    {"vram", "SIZE[,...]", kRunsModel, "VRAM to stay under on each card, such as 20G (default: what is free)",
     [](Text t, Options& o) { return parse_list(t, &o.machine.vram_bytes, parse_size); }},
    {"gpu", "N[,...]", kRunsModel, "which cards to use, from 0 (default: all that help)",
     [](Text t, Options& o) { return parse_counts(t, 63, &o.machine.cards); }},
    {"gpu-layers", "N[,...]", kRunsModel, "most layers to run wholly on each card (default: all that fit)",
     [](Text t, Options& o) { return parse_counts(t, kMaxLayers, &o.machine.max_layers); }},
    {"threads", "N", kRunsModel | kSynth, "worker threads (default: the physical cores)",
     [](Text t, Options& o) { return parse_count(t, 1, 1024, &o.machine.threads); }},
    {"shares", "N,...", kRunsModel, "under mpirun, each rank's share of the routed experts (default: by memory and rates)", parse_shares},
    {"rank-timeout", "SECONDS", kRunsModel, "under mpirun, how long to wait for a rank before going on without it (default: 5)",
     [](Text t, Options& o) { return parse_number(t, 0.01, 1e6, &o.rank_timeout_seconds); }},
    {"cpu-kernels", "NAME", kRunsModel, "amx, avx512-bf16, avx512, avx-vnni, avx2, neon-i8mm, neon-dotprod or portable (default: the best here)",
     [](Text t, Options& o) { return assign(t, &o.machine.cpu_kernels); }},
    {"context", "N", kRunsModel, "longest sequence (default: 131072, or the model's limit if lower)",
     [](Text t, Options& o) { return parse_count(t, 1, kMaxContext, &o.plan.context); }},
    {"step", "N", kRunsModel, "prompt tokens fed at a time (default: 512 to 16384, by model)",
     [](Text t, Options& o) { return parse_count(t, 1, 65536, &o.plan.step_rows); }},
    {"exact", nullptr, kRunsModel, "float32 activations and caches throughout",
     [](Text t, Options& o) { return parse_switch(t, &o.plan.exact); }},
    {"dense-format", "native|q8|q4", kRunsModel, "q8 and q4 are smaller, lossy copies of what every token reads",
     [](Text t, Options& o) { return parse_format(t, &o.plan.formats.dense); }},
    {"expert-format", "native|q8|q4", kRunsModel, "q8 and q4 are smaller, lossy copies of the routed experts",
     [](Text t, Options& o) { return parse_format(t, &o.plan.formats.experts); }},
    {"prefill-workspace-factor", "N", kRunsModel, "contexts in one prefill pass (default: 5, or 2 above 262144)",
     [](Text t, Options& o) { return parse_count(t, kMinWorkspaceFactor, 1024, &o.plan.workspace_factor); }},
    {"indexer-budget-fraction", "F", kRunsModel, "share of free memory for indexer scores (default: 0.2)",
     [](Text t, Options& o) { return parse_number(t, 1e-300, 1.0, &o.plan.indexer_fraction); }},
    {"draft", "auto|off|N", kRunsModel, "guessed tokens to verify in a step (default: auto, as many as pay)", parse_drafts},
    {"temperature", "T", kGenerates, "0 is greedy (default: the vendor's)",
     [](Text t, Options& o) { return parse_number(t, 0.0, 100.0, &o.temperature); }},
    {"top-k", "N", kGenerates, "keep the N likeliest tokens; 0 keeps all (default: the vendor's)",
     [](Text t, Options& o) { return parse_count(t, 0, kMaxVocab, &o.top_k); }},
    {"top-p", "P", kGenerates, "keep the likeliest tokens that add up to P (default: the vendor's)",
     [](Text t, Options& o) { return parse_number(t, 0.0, 1.0, &o.top_p); }},
    {"min-p", "P", kGenerates, "keep tokens at least P times as likely as the best (default: the vendor's)",
     [](Text t, Options& o) { return parse_number(t, 0.0, 1.0, &o.min_p); }},
    {"seed", "N", kGenerates | kSynth, "seed of the random numbers (default: a new one; 0 for synth)",
     [](Text t, Options& o) { return parse_count(t, 0, INT64_MAX, &o.seed); }},
    {"effort", "none|minimal|low|medium|high|xhigh|max", kGenerates, "how hard a model thinks; it takes its nearest level (default: its own)",
     [](Text t, Options& o) { return parse_effort(t, &o.think, &o.effort); }},
    {"think", "on|off", kGenerates, "let a model that can think do so first (default: on)",
     [](Text t, Options& o) { return parse_switch(t, &o.think); }},
    {"system", "TEXT", kGenerates, "the system prompt",
     [](Text t, Options& o) { return assign(t, &o.system); }},
    {"file", "FILE", kChat | kRun, "a text file to send with the first message; may be repeated", add_file, true},
    {"max-tokens", "N", kGenerates, "longest answer (default: until the model stops)",
     [](Text t, Options& o) { return parse_count(t, 0, INT64_MAX, &o.max_tokens); }},
    {"stats", nullptr, kChat | kRun, "after each answer, show hit rates and the share of the hardware's limit",
     [](Text t, Options& o) { return parse_switch(t, &o.stats); }},
    {"ignore-eos", nullptr, kRun, "go on past the model's stop tokens",
     [](Text t, Options& o) { return parse_switch(t, &o.ignore_eos); }},
    {"resume", "ID", kChat, "go on with a saved conversation, or with the last",
     [](Text t, Options& o) { return assign(t, &o.resume); }},
    {"list", nullptr, kChat, "show the saved conversations",
     [](Text t, Options& o) { return parse_switch(t, &o.list); }},
    {"save", "on|off", kChat | kServe, "keep conversations and the state of prompts on disk (default: on)",
     [](Text t, Options& o) { return parse_switch(t, &o.save); }},
    {"prefix-disk", "SIZE", kChat | kServe, "disk for the state of prompts (default: 32G, or half of what is free)",
     [](Text t, Options& o) { return parse_size(t, &o.prefix_disk_bytes); }},
    {"host", "ADDRESS", kServe, "where to listen; any but loopback needs --api-key (default: 127.0.0.1)",
     [](Text t, Options& o) { return assign(t, &o.host); }},
    {"port", "N", kServe, "0 takes a free one (default: 8080)",
     [](Text t, Options& o) { return parse_count(t, 0, 65535, &o.port); }},
    {"api-key", "KEY", kServe, "the key that clients must send",
     [](Text t, Options& o) { return assign(t, &o.api_key); }},
    {"allow-origin", "ORIGIN", kServe, "a web page or app that may call, such as https://example.com; may be repeated",
     parse_origins, true},
    {"parallel", "N", kServe | kPlan | kBench, "requests that serve answers at once (default: 2), or streams that bench times; without it, plan is for chat",
     [](Text t, Options& o) { return parse_count(t, 1, 256, &o.parallel); }},
    {"rig", "SPEC", kPlan, "plan for other machines, such as ram=128G@80,gpu=24G@1000,drive=7,count=2,link=1.2; rates in GB/s", parse_rig},
    {"yes", nullptr, kRunsModel | bit(Command::pull) | bit(Command::rm), "do not ask before a large download, or before removing a model",
     [](Text t, Options& o) { return parse_switch(t, &o.yes); }},
    {"to", "DIR,...", bit(Command::pull), "folders on other drives to spread the shards over (default: the cache)", parse_drives},
    {"tokens", "FILE", kRun | kLogits, "a JSON array of token ids, used as it is",
     [](Text t, Options& o) { return assign(t, &o.tokens_file); }},
    {"out", "FILE", kLogits, "the .npy file to write",
     [](Text t, Options& o) { return assign(t, &o.out_file); }},
    {"json", nullptr, kRun | kPlan | kPerplexity | kBench, "print one JSON object",
     [](Text t, Options& o) { return parse_switch(t, &o.json); }},
    {"jsonl", nullptr, kTokenize, "a line {\"text\"} in, a line {\"ids\"} out",
     [](Text t, Options& o) { return parse_switch(t, &o.jsonl); }},
    {"chat", nullptr, kTokenize, "a chat request a line in, its prompt's {\"text\", \"ids\"} out",
     [](Text t, Options& o) { return parse_switch(t, &o.chat); }},
    {"layers", "N", kSynth, "keep the first N layers",
     [](Text t, Options& o) { return parse_count(t, 1, kMaxLayers, &o.synth.layers); }},
    {"experts", "N", kSynth, "routed experts in a layer",
     [](Text t, Options& o) { return parse_count(t, 1, kMaxExperts, &o.synth.experts); }},
    {"ngram-rows", "N", kSynth, "most rows for each head of an n-gram table (default: 100000 with --layers or --experts)",
     [](Text t, Options& o) { return parse_count(t, 1, INT32_MAX, &o.synth.ngram_rows); }},
    {"draft-head", nullptr, kSynth, "write the model's draft head too",
     [](Text t, Options& o) { return parse_switch(t, &o.synth.draft_head); }},
    {"generation", nullptr, kBench, "time the sampler, or MODEL's drafts and batches",
     [](Text t, Options& o) { return parse_switch(t, &o.generation); }},
    {"sweep", nullptr, kBench, "time MODEL on prompts of every size up to --prompt-tokens, and on up to --parallel streams",
     [](Text t, Options& o) { return parse_switch(t, &o.sweep); }},
    {"ngram-tables", nullptr, kBench, "time MODEL with its n-gram tables on the drive, and with their rows in RAM",
     [](Text t, Options& o) { return parse_switch(t, &o.ngram_tables); }},
    {"prompt-tokens", "N", kBench, "length of the timed prompt (default: 512)",
     [](Text t, Options& o) { return parse_count(t, 1, kMaxContext, &o.prompt_tokens); }},
    {"decode-tokens", "N", kBench, "timed decode steps (default: 64)",
     [](Text t, Options& o) { return parse_count(t, 1, kMaxContext, &o.decode_tokens); }},
    {"replay", "on|off", kBench, "route with a real model's locality (default: if the weights are synthetic)",
     [](Text t, Options& o) { return parse_switch(t, &o.replay.emplace()); }},
};
// clang-format on

constexpr CommandForm kCommands[] = {
    {Command::chat, "chat", "Chat in the terminal; without MODEL, with a small starter model", "MODEL",
     nullptr, 0},
    {Command::run, "run", "Give one answer; without PROMPT, to standard input", "MODEL", "PROMPT", 1},
    {Command::serve, "serve", "Serve the HTTP APIs of OpenAI and Anthropic", "MODEL", nullptr, 1},
    {Command::pull, "pull",
     "Download a model from the Hugging Face hub; HUB_ID may end in @REVISION, and then in :QUANT for a GGUF "
     "variant",
     "HUB_ID", nullptr, 1},
    {Command::list, "list", "Show the models that are downloaded, and those that are known by name", nullptr,
     nullptr, 0},
    {Command::rm, "rm", "Remove a downloaded model, or with :QUANT one GGUF variant", "MODEL", nullptr, 1},
    {Command::plan, "plan", "Show where MODEL will live and how fast it should run, or rank all known models",
     "MODEL", nullptr, 0},
    {Command::doctor, "doctor",
     "Check what makes this machine slow or wrong, and whether MODEL runs right on it", "MODEL", nullptr, 0},
    {Command::bench, "bench", "Time the expert kernels, or MODEL, against this machine's limits", "MODEL",
     nullptr, 0},
    {Command::logits, "logits", "Write the logits of every position of --tokens to --out", "MODEL", nullptr,
     1},
    {Command::perplexity, "perplexity",
     "Measure a text's perplexity, and how far the settings move it from --exact", "MODEL", "FILE", 2},
    {Command::tokenize, "tokenize", "Turn standard input, or TEXT, into token ids", "MODEL", "TEXT", 1},
    {Command::synth, "synth", "Write a random checkpoint shaped like a known model or a config.json", "SHAPE",
     "DIR", 2},
};

std::span<const Option> all_options() { return kOptions; }
std::span<const CommandForm> all_commands() { return kCommands; }

static std::string variable_name(Text prefix, Text name) {
    std::string variable = prefix + "_" + name;
    for (char& c : variable) c = c == '-' ? '_' : char(toupper(uint8_t(c)));
    return variable;
}

static Status named(Text name, Text value, Status status) {
    if (!status.ok()) status.message = name + value + ": " + status.message;
    return status;
}

static void declare_commands(CLI::App& app, Options& options) {
    for (const CommandForm& form : kCommands) {
        CLI::App* command = app.add_subcommand(form.name, form.help);
        if (form.first)
            command->add_option(form.first, options.model)->required(form.required >= 1)->type_name("");
        if (form.second)
            command->add_option_function<std::string>(form.second, [&](Text text) { options.operand = text; })
                ->required(form.required >= 2)
                ->type_name("");
        for (const Option& option : kOptions) {
            if (!(option.commands & bit(form.command))) continue;
            const std::string flag = std::string("--") + option.name;
            if (option.value)
                command->add_option(flag)->description(option.help)->type_name(option.value)->take_last();
            else
                command->add_flag(flag)->description(option.help);
        }
    }
}

static Status apply_options(const CLI::App& command, Environment environment, Options& options) {
    for (const Option& option : kOptions) {
        if (!(option.commands & bit(options.command))) continue;
        const std::string flag = std::string("--") + option.name,
                          variable = variable_name("spillway", option.name);
        std::string value = environment(variable.c_str()) ? environment(variable.c_str()) : "";
        if (value.ends_with('\r')) value.pop_back();  // from a file of variables with CRLF
        const std::vector<std::string>& given = command.get_option(flag)->results();
        for (size_t i = 0; i < given.size(); i++)
            if (option.repeats || i + 1 == given.size())
                TRY(named(flag + " ", given[i], option.set(given[i], options)));
        if (given.empty() && !value.empty()) TRY(named(variable + "=", value, option.set(value, options)));
    }
    const char* home = environment("HOME");
    for (std::string* path : {&options.model, &options.tokens_file, &options.out_file})
        *path = expand_home(*path, home);
    for (std::vector<std::string>* paths : {&options.drives, &options.files})
        for (std::string& path : *paths) path = expand_home(path, home);
    if (options.operand && (bit(options.command) & (kPerplexity | kSynth)))
        options.operand = expand_home(*options.operand, home);
    return {};
}

static std::string version_text() {
    std::string text = "spillway " SPILLWAY_VERSION "\nbackends:";
    for (int i = 0; i < kBackends; i++)
        if (backend_is_built(Backend(i))) text += std::string(" ") + kBackendNames[i];
    if (library_is_built("mpi")) text += " mpi";
    return text + "\ncpu kernels: " + cpu_kernel_names().front();
}

Status parse_options(std::span<const char* const> arguments, Environment environment, Options* options) {
    std::vector<const char*> words(arguments.begin(), arguments.end());
    const std::string path = words[0], program = path.substr(path.rfind('/') + 1),
                      first = words.size() > 1 ? words[1] : "";
    for (const Family* family : kFamilies)
        if (family->toggle && program == family->name) options->only_family = family;
    const bool asks_about_program =
        first == "--help" || first == "-h" || first == "--version" || first.starts_with("--generate");
    if (options->only_family && !asks_about_program &&
        std::ranges::find(kCommands, first, &CommandForm::name) == std::end(kCommands))
        words.insert(words.begin() + 1, "chat");

    CLI::App app(kSummary, program);
    try {
        app.require_subcommand(0, 1);
        app.set_version_flag("--version", version_text);
        const CLI::Option* generate = app.add_option("--generate")
                                          ->description("Print the man page or a shell's completion")
                                          ->type_name("man|bash|zsh|fish");
        app.footer(
            "MODEL is a checkpoint folder, a GGUF file, a hub id, or a name such as deepseek-v4-flash.\n"
            "Every option is also a variable: SPILLWAY_THREADS=8.");
        declare_commands(app, *options);
        app.parse(int(words.size()), words.data());
        if (const std::string kind = generate->as<std::string>(); generate->count() > 0)
            return named("--generate ", kind, generate_manual(kind, &options->message));
        if (app.get_subcommands().empty())
            return wrong_usage("no command was given\n\n%s", app.help().c_str());
        const CLI::App& command = *app.get_subcommands().front();
        options->command = std::ranges::find(kCommands, command.get_name(), &CommandForm::name)->command;
        return apply_options(command, environment, *options);
    } catch (const CLI::CallForHelp&) {
        options->message = app.help();
    } catch (const CLI::CallForVersion& version) {
        options->message = version.what() + std::string("\n");
    } catch (const CLI::Error& error) {
        return wrong_usage("%s; see --help", error.what());
    }
    return {};
}

Status choose_gpus(const Options& options, Environment environment, const Family* family, bool worthwhile,
                   std::vector<WantedBackend>* gpus) {
    constexpr const char* kToggleNames[] = {"cuda", "hip", "vk"};
    gpus->clear();
    for (int i = 0; i < int(Backend::cpu); i++) {
        const auto backend = Backend(i);
        bool is_named = options.backends && std::ranges::count(*options.backends, backend) > 0;
        const std::string toggle =
            family && family->toggle ? variable_name(family->toggle, kToggleNames[i]) : "";
        const char* value = toggle.empty() ? nullptr : environment(toggle.c_str());
        const bool toggled = value && *value;
        if (toggled) TRY(named(toggle + "=", value, parse_switch(value, &is_named)));
        if (is_named || (!toggled && !options.backends && worthwhile)) gpus->push_back({backend, is_named});
    }
    return {};
}

}  // namespace spillway
