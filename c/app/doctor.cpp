#include "app/doctor.h"

#include <sys/utsname.h>
#include <nlohmann/json.hpp>

#include <filesystem>

#include "base/topology.h"
#include "base/unicode.h"

namespace spillway {

namespace fs = std::filesystem;

void report(Doctor& doctor, Severity severity, const char* subject, const std::string& finding,
            const std::string& remedy) {
    constexpr const char* kWords[] = {"ok", "note", "SLOW", "WRONG"};
    std::string text = strf("%-6s %-11s %s", kWords[int(severity)], subject, finding.c_str());
    if (severity != Severity::ok && !remedy.empty()) text += strf("\n%19s%s", "", remedy.c_str());
    for (const auto& [path, stand_in] : doctor.hidden)
        for (size_t at = 0; (at = text.find(path, at)) != text.npos; at += stand_in.size())
            text.replace(at, path.size(), stand_in);
    doctor.has_wrong_result |= severity == Severity::wrong;
    if (doctor.output.ok()) doctor.output = print_line(doctor.app, text);
}

static Severity slow_if(bool is_slow) { return is_slow ? Severity::slow : Severity::ok; }

// Empty if the kernel has no such setting.
static std::string system_setting(const std::string& path) {
    std::string text;
    const Status read = read_file(path, &text);
    return read.ok() ? std::string(trim_spaces(text)) : "";
}

static void check_memory_settings(Doctor& doctor) {
    const std::string pages = system_setting("/sys/kernel/mm/transparent_hugepage/enabled");
    const bool has_huge_pages = !pages.empty() && pages.find("[never]") == pages.npos;
    report(doctor, slow_if(!has_huge_pages), "huge pages", has_huge_pages ? "on" : "off",
           "The experts' cache is read faster with them: echo madvise | sudo tee "
           "/sys/kernel/mm/transparent_hugepage/enabled");
    Topology topology;
    const Status read = read_topology(&topology);
    if (!read.ok()) return report(doctor, Severity::note, "NUMA", read.message);
    const size_t nodes = topology.nodes.size();
    const bool moves_pages = nodes > 1 && system_setting("/proc/sys/kernel/numa_balancing") == "1";
    report(doctor, slow_if(moves_pages), "NUMA",
           strf("%zu node%s%s", nodes, nodes > 1 ? "s" : "",
                moves_pages ? ", and the kernel moves pages between them" : ""),
           "spillway places its pages itself: sudo sysctl kernel.numa_balancing=0");
}

static Status check_host(Doctor& doctor, const Model& model) {
    constexpr double kSlowRamRate = 20e9, kSlowDriveRate = 1.5e9;
    App& app = doctor.app;
    Machine machine;
    Rates rates;
    TRY(machine_open(app.options.machine, app.monitor, &machine));
    TRY(measure_rates(machine, model, {probe_ram_bytes(app.options.plan), {}, true},
                      cache_folder(app.environment), Recall::afresh, app.monitor, &rates));
    report(doctor, slow_if(machine.devices.back().description == "portable"), "processor",
           cpu_name() + ": " + describe_machine(machine),
           "It shows neither AVX2 nor Arm's dot products. In a virtual machine, pass the host's processor "
           "through.");
    report(doctor, slow_if(rates.ram < kSlowRamRate), "RAM",
           strf("%s free, read at %.0f GB/s", human_bytes(available_ram_bytes()).c_str(), rates.ram / 1e9),
           "Stop other work, fill every memory channel, and choose the modules' XMP or EXPO profile in the "
           "firmware.");
    if (rates.disk > 0)
        report(doctor, slow_if(rates.disk < kSlowDriveRate), "drive",
               strf("read at %.1f GB/s", rates.disk / 1e9),
               "That limits a model which is larger than the RAM. Keep it on an NVMe drive, or on several "
               "with `pull --to`.");
    check_memory_settings(doctor);
    return {};
}

static Status check_link(Doctor& doctor, const Device& gpu) {
    constexpr int64_t kPinnedBytes = 256 << 20;
    constexpr double kSlowLinkRate = 10e9;
    if (gpu.shares_ram || !gpu.table->layers) return {};
    double rate = 0;
    TRY(gpu.table->layers->bus_rate(gpu.self(), &rate));
    report(
        doctor, slow_if(rate < kSlowLinkRate), "its link", strf("uploads at %.1f GB/s", rate / 1e9),
        "That limits prompts when experts lie in RAM. Put the card in a slot with 16 lanes of PCIe 4 or 5.");
    if (!gpu.table->pin) return {};
    Mapping memory;
    TRY(map_memory(kPinnedBytes, &memory));
    const Bytes range = {memory.get(), size_t(kPinnedBytes)};
    std::vector<Bytes> pinned;
    const Status status = gpu.table->pin(gpu.self(), {&range, 1}, &pinned);
    report(doctor, slow_if(!status.ok()), "pinning", status.ok() ? "works" : status.message,
           "Experts are then copied twice on their way to the card. Raise `ulimit -l`, or use the vendor's "
           "own backend.");
    return gpu.table->pin(gpu.self(), {}, &pinned);
}

// Whether a display controller of that vendor is on the PCI bus.
static bool has_card_of(const char* vendor) {
    const std::string folder = "/sys/bus/pci/devices/";
    return std::ranges::any_of(list_folder(folder), [&](const std::string& name) {
        return system_setting(folder + name + "/class").starts_with("0x03") &&
               system_setting(folder + name + "/vendor") == vendor;
    });
}

static void report_unusable(Doctor& doctor, Backend backend, const Status& why) {
    constexpr const char *kNvidia = "0x10de", *kAmd = "0x1002";
    const bool is_missed = backend == Backend::cuda
                               ? has_card_of(kNvidia)
                               : backend == Backend::vulkan && doctor.gpus.empty() && has_card_of(kAmd);
    report(doctor, is_missed ? Severity::slow : Severity::note, backend_name(backend),
           "not used: " + why.message,
           !is_missed ? ""
           : backend == Backend::cuda
               ? "There is an NVIDIA card. Install its driver and CUDA 12 or newer, and run `make CUDA=1`."
               : "There is an AMD GPU. Run `tools/setup.sh && make VK=1`, or with ROCm `make HIP=1`.");
}

// What the self-test finds comes as notices.
static Status check_backend(Doctor& doctor, Backend backend, const Model& probe) {
    App& app = doctor.app;
    const bool is_named = app.options.backends && std::ranges::count(*app.options.backends, backend) > 0;
    if (app.options.backends && !is_named) return {};
    MachineSettings settings = app.options.machine;
    settings.gpus = {{backend, is_named}};
    Machine machine;
    TRY(machine_open(settings, {}, &machine));
    if (Device tried; host_of(machine) == 0) {
        report_unusable(doctor, backend,
                        device_open(backend, {.pool = &machine.pool, .named = is_named}, &tried));
        return {};
    }
    test_gpus(machine, probe.network, false, "", app.monitor);
    if (host_of(machine) > 0) doctor.gpus.push_back(backend);
    for (const Device& gpu : std::span(machine.devices).first(host_of(machine))) {
        double rate = 0;
        TRY(gpu.table->read_rate(gpu.self(), 0, &rate));
        report(doctor, Severity::ok, backend_name(backend),
               strf("%s: has had its self-test, and reads its memory at %.0f GB/s", gpu.description.c_str(),
                    rate / 1e9));
        TRY(check_link(doctor, gpu));
    }
    return {};
}

// A small mixture of experts, whose ops the self-test runs. Its file stays open after the folder has gone.
static Status open_probe_model(const App& app, Model* model) {
    const std::string folder = strf("%s/doctor.%d", cache_folder(app.environment).c_str(), getpid());
    ModelConfig config;
    Machine machine;
    int64_t vocab = 0;
    TRY(shape_open("granite-3.1-1b-a400m", &config));
    (*config.json)["vocab_size"] = 1024;
    TRY(machine_open({}, {}, &machine));
    Status status =
        write_synthetic_model(machine.pool, config, {.layers = 1, .experts = 16}, folder, {}, &vocab);
    if (status.ok()) status = config_open(folder, &config);
    if (status.ok()) status = model_open(config, folder, {}, model);
    std::error_code ignored;
    fs::remove_all(folder, ignored);
    return status;
}

static Status check_machine(Doctor& doctor, const ModelConfig& config, const std::string& folder) {
    Model probe, model;
    TRY(open_probe_model(doctor.app, &probe));
    if (!folder.empty()) TRY(model_open(config, folder, {}, &model));
    TRY(check_host(doctor, folder.empty() ? probe : model));
    for (int i = 0; i < int(Backend::cpu); i++) {
        const Status status = check_backend(doctor, Backend(i), probe);
        if (!status.ok())
            report(doctor, Severity::slow, kBackendNames[i], status.message,
                   "Update the driver, and stop other programs that use the card.");
    }
    return {};
}

// The longest first, since one may lie within another.
static std::vector<std::pair<std::string, std::string>> personal_paths(const App& app,
                                                                       const std::string& folder) {
    const char* home = app.environment("HOME");
    std::vector<std::pair<std::string, std::string>> paths = {
        {is_folder(folder) ? folder : fs::path(folder).parent_path().string(), "MODEL"},
        {cache_folder(app.environment), "CACHE"},
        {executable_folder(), "PROGRAM"},
        {home ? home : "", "~"}};
    std::erase_if(paths, [](const auto& path) { return path.first.size() < 2; });
    std::ranges::sort(paths, std::greater(), [](const auto& path) { return path.first.size(); });
    return paths;
}

Status doctor_command(App& app) {
    std::string folder;
    ModelConfig config;
    if (!app.options.model.empty()) TRY(find_model(app, Fetch::everything, &folder, &config));
    if (!folder.empty()) folder = fs::absolute(folder).lexically_normal();
    Doctor doctor = {app, personal_paths(app, folder)};
    const Monitor usual = app.monitor;
    app.monitor = {.cancel = usual.cancel,
                   .context = &doctor,
                   .on_progress =
                       [](void* context, std::string_view task, int64_t done, int64_t total, Unit unit) {
                           progress(console_monitor(static_cast<Doctor*>(context)->app.console), task, done,
                                    total, unit);
                       },
                   .on_notice =
                       [](void* context, std::string_view line) {
                           report(*static_cast<Doctor*>(context), Severity::note, "", std::string(line));
                       }};
    utsname system = {};
    uname(&system);
    report(doctor, Severity::ok, "spillway",
           strf(SPILLWAY_VERSION " on %s %s, %s", system.sysname, system.release, system.machine));
    Status status = check_machine(doctor, config, folder);
    if (status.ok() && !folder.empty()) status = check_model(doctor, config, folder);
    app.monitor = usual;
    if (status.outcome == Outcome::cancelled) return status;
    if (!status.ok())
        report(doctor, folder.empty() ? Severity::note : Severity::wrong, "stopped", status.message);
    TRY(doctor.output);
    return doctor.has_wrong_result ? fail("this model does not run right here") : Status{};
}

}  // namespace spillway
