#include "bench/calibration.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/os.h"
#include "base/random.h"

namespace spillway {

constexpr int64_t kProbeBytes = 128 << 20, kReadBytes = 4 << 20;
constexpr double kReachedShare = 0.8;  // of a memory's read rate, by whole models; docs/performance.md

// Through the page cache, as weights are read, but starting without it.
static Status read_cold(const File& file, double* rate) {
    fdatasync(file.fd);
    posix_fadvise(file.fd, 0, kProbeBytes, POSIX_FADV_DONTNEED);
    const double start = now_seconds();
    std::string buffer;
    for (int64_t offset = 0; offset < kProbeBytes; offset += kReadBytes)
        TRY(file_read_at(file, offset, kReadBytes, &buffer));
    *rate = kProbeBytes / (now_seconds() - start);
    return {};
}

static Status probe_folder(const std::string& folder, double* rate) {
    File file;
    TRY(file_open(strf("%s/probe.%d", folder.c_str(), getpid()), O_RDWR | O_CREAT | O_TRUNC, &file));
    unlink(file.path.c_str());
    std::vector<uint64_t> noise(kReadBytes / sizeof(uint64_t));  // which no filesystem can compress
    for (size_t i = 0; i < noise.size(); i++) noise[i] = random_bits(0, i);
    for (int64_t offset = 0; offset < kProbeBytes; offset += kReadBytes)
        TRY(file_write_at(file, offset, {reinterpret_cast<const char*>(noise.data()), kReadBytes}));
    return read_cold(file, rate);
}

// A shard that is large enough and really on the drive; otherwise the cache folder's drive stands in.
static const File* file_to_probe(const Model& model, const std::string& folder, struct stat* info) {
    for (const Shard& shard : model.checkpoint.shards)
        if (fstat(shard.file.fd, info) == 0 && info->st_size >= kProbeBytes &&
            info->st_blocks * 512 >= info->st_size)
            return &shard.file;
    stat(folder.c_str(), info);
    return nullptr;
}

int64_t probe_ram_bytes(const PlanSettings& settings, int64_t work_bytes) {
    constexpr int64_t kGiB = 1 << 30;
    return std::min({std::clamp(work_bytes, kGiB, 4 * kGiB), available_ram_bytes() / 4,
                     settings.ram_bytes ? settings.ram_bytes / 4 : INT64_MAX});
}

Status calibrate(Machine& machine, const Model& model, const Plan& plan, const std::string& cache_folder,
                 const Monitor& monitor, Rates* rates) {
    const std::string path = cache_folder + "/rates-1.json";
    Json known;
    if (!read_json(path, &known).ok() || !known.is_object()) known = Json::object();
    const Json before = known;
    const auto recall = [&](const std::string& key, double* rate, const auto& measure) {
        if (!known[key].is_number() || known[key] <= 0) {
            TRY(measure());
            known[key] = *rate;
        }
        *rate = known[key].get<double>();
        return Status{};
    };
    const Device &cpu = machine.devices.back(), &gpu = machine.devices.front();
    const int64_t ram_bytes = probe_ram_bytes(plan.settings);
    const std::string cpu_key = strf("%s, %s, %d threads, %ld MiB", cpu_name().c_str(),
                                     cpu.description.c_str(), pool_threads(machine.pool), ram_bytes >> 20);
    TRY(recall(cpu_key, &rates->ram,
               [&] { return cpu.table->read_rate(cpu.self(), ram_bytes, &rates->ram); }));
    if (plan.token.vram > 0)
        TRY(recall(gpu.description, &rates->vram,
                   [&] { return gpu.table->read_rate(gpu.self(), ram_bytes, &rates->vram); }));

    Status saved = make_folders(cache_folder);
    if (plan.token.disk > 0) {
        struct stat info = {};
        const File* shard = file_to_probe(model, cache_folder, &info);
        const Status status = recall(strf("drive %lu", info.st_dev), &rates->disk, [&] {
            return shard ? read_cold(*shard, &rates->disk) : probe_folder(cache_folder, &rates->disk);
        });
        if (!status.ok()) notice(monitor, "the drive's rate is unknown: " + status.message);
    }
    if (saved.ok() && known != before) saved = write_file(path, dump_json(known, 2) + "\n");
    if (!saved.ok()) notice(monitor, "the rates will be measured again next time: " + saved.message);
    return {};
}

double expected_decode_rate(const Plan& plan, const Rates& rates) {
    const auto seconds = [](int64_t bytes, double rate) { return bytes == 0 ? 0 : double(bytes) / rate; };
    return 1 / (seconds(plan.token.vram, kReachedShare * rates.vram) +
                seconds(plan.token.ram, kReachedShare * rates.ram) + seconds(plan.token.disk, rates.disk));
}

}  // namespace spillway
