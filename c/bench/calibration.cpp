#include "bench/calibration.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "bench/rate_cache.h"
#include "plan/shares.h"
#include "store/reader.h"

namespace spillway {

constexpr int64_t kProbeBytes = 128 << 20, kReadBytes = 8 << 20;

// What whole models reach, from docs/performance.md: shares of the read rates, and for each layer on a GPU
// the time that its kernels wait for one another, and for the host if that has experts.
constexpr Rates kReachedShare = {.vram = 0.9, .ram = 0.8, .disk = 0.9};
constexpr double kLayerSeconds = 40e-6, kRoutingSeconds = 40e-6, kRoundTripSeconds = 80e-6;

// A sparse file's holes are read without a drive.
static bool is_worth_probing(const Shard& shard) {
    struct stat info;
    return fstat(shard.file.fd, &info) == 0 && info.st_size >= 2 * kReadBytes &&
           info.st_blocks * 512 >= info.st_size;
}

// As experts are read: many at once, from anywhere in the shards, and never from the page cache.
static Status probe_shards(std::span<const Shard> shards, double* rate) {
    constexpr int64_t kReads = kProbeBytes / kReadBytes, kSlotBytes = kReadBytes + kBlockBytes;
    constexpr uint64_t kMostReads = 256;
    std::vector<const Shard*> probed;
    for (const Shard& shard : shards)
        if (is_worth_probing(shard)) probed.push_back(&shard);
    if (probed.empty()) return fail("its files take no room on it");
    Mapping memory;
    TRY(map_memory(kReads * kSlotBytes, &memory));
    std::fill_n(memory.get(), kReads * kSlotBytes, 0);
    Read reads[kReads];
    Reader reader;
    TRY(reader_open(shards, &reader));
    if (!reads_directly(reader))
        for (const Shard* shard : probed) posix_fadvise(shard->file.fd, 0, 0, POSIX_FADV_DONTNEED);
    const double start_seconds = now_seconds();
    for (uint64_t i = 0; i < kMostReads && now_seconds() < start_seconds + 1; i++) {
        const Shard& shard = *probed[random_bits(1, i) % probed.size()];
        const uint8_t* bytes = shard.mapping.get() + random_bits(2, i) % (shard.file_bytes - kReadBytes);
        TRY(read_wait(reader, reads[i % kReads]));
        read_start(reader, reads[i % kReads],
                   read_request(Weight{Format::f32, bytes, nullptr, 1, kReadBytes / 4}),
                   memory.get() + i % kReads * kSlotBytes, Urgency::needed);
    }
    for (const Read& read : reads) TRY(read_wait(reader, read));
    const ReadCounts counts = read_counts(reader);
    *rate = double(counts.bytes) / counts.busy_seconds;
    return {};
}

static Status probe_folder(const std::string& folder, double* rate) {
    Shard shard = {.file_bytes = kProbeBytes};
    TRY(make_folders(folder));
    TRY(file_open(strf("%s/probe.%d", folder.c_str(), getpid()), O_RDWR | O_CREAT | O_TRUNC, &shard.file));
    unlink(shard.file.path.c_str());
    std::vector<uint64_t> noise(kReadBytes / sizeof(uint64_t));  // which no filesystem can compress
    for (size_t i = 0; i < noise.size(); i++) noise[i] = random_bits(0, i);
    for (int64_t offset = 0; offset < kProbeBytes; offset += kReadBytes)
        TRY(file_write_at(shard.file, offset, {reinterpret_cast<const char*>(noise.data()), kReadBytes}));
    fdatasync(shard.file.fd);
    TRY(map_file(shard.file, kProbeBytes, &shard.mapping));
    return probe_shards({&shard, 1}, rate);
}

// The drives that the shards really lie on; none if there is nothing to probe.
static std::set<dev_t> drives_of(std::span<const Shard> shards) {
    std::set<dev_t> drives;
    for (const Shard& shard : shards)
        if (struct stat info; is_worth_probing(shard) && fstat(shard.file.fd, &info) == 0)
            drives.insert(info.st_dev);
    return drives;
}

int64_t probe_ram_bytes(const PlanSettings& settings, int64_t work_bytes) {
    constexpr int64_t kGiB = 1 << 30;
    return std::min({std::clamp(work_bytes, kGiB, 4 * kGiB), available_ram_bytes() / 4,
                     settings.ram_bytes ? settings.ram_bytes / 4 : INT64_MAX});
}

Status measure_rates(Machine& machine, const Model& model, const TierUse& use,
                     const std::string& cache_folder, Recall how, const Monitor& monitor, Rates* rates) {
    RateCache cache = rate_cache_open(cache_folder, how);
    const Device& cpu = machine.devices.back();
    const int64_t ram_bytes = use.probe_ram_bytes;
    TRY(recall_rate(cache, strf("%s, %ld MiB", rate_key(machine, cpu).c_str(), ram_bytes >> 20), &rates->ram,
                    [&] { return cpu.table->read_rate(cpu.self(), ram_bytes, &rates->ram); }));
    double vram_bytes = 0, vram_seconds = 0;  // several GPUs are read one after another
    for (int i = 0; i < host_of(machine); i++) {
        const Device& gpu = machine.devices[i];
        const auto bytes = double(use.gpu_bytes[i]);
        double rate = 0;
        if (bytes == 0) continue;
        TRY(recall_rate(cache, rate_key(machine, gpu), &rate,
                        [&] { return gpu.table->read_rate(gpu.self(), ram_bytes, &rate); }));
        vram_bytes += bytes;
        vram_seconds += bytes / rate;
        rates->vram = vram_bytes / vram_seconds;
    }

    if (use.reads_drive) {
        const std::set<dev_t> drives = drives_of(model.checkpoint.shards);
        std::string key = drives.empty() ? "the drive of this folder" : "drives";
        for (const dev_t drive : drives) key += strf(" %lu", drive);
        const Status status = recall_rate(cache, key, &rates->disk, [&] {
            return drives.empty() ? probe_folder(cache_folder, &rates->disk)
                                  : probe_shards(model.checkpoint.shards, &rates->disk);
        });
        if (!status.ok()) notice(monitor, "the drive's rate is unknown: " + status.message);
    }
    rate_cache_save(cache, monitor);
    return {};
}

Status calibrate(Machine& machine, const Model& model, const Plan& plan, const std::string& cache_folder,
                 Recall how, const Monitor& monitor, Rates* rates) {
    TierUse use = {probe_ram_bytes(plan.settings), {}, token_bytes(plan).disk > 0};
    for (const GpuMemory& gpu : plan.gpus) use.gpu_bytes.push_back(gpu.all_bytes);
    return measure_rates(machine, model, use, cache_folder, how, monitor, rates);
}

static double seconds(int64_t bytes, double rate) { return bytes == 0 ? 0 : double(bytes) / rate; }

// What comes from a drive is read from RAM as well.
double limit_seconds(const Placed& trunk, const Placed& experts, const Rates& r) {
    const double in_turn =
        seconds(trunk.vram, r.vram) + seconds(trunk.ram + trunk.disk, r.ram) +
        std::max({seconds(experts.vram, r.vram), seconds(experts.ram + experts.disk, r.ram),
                  seconds(experts.disk, r.disk)});
    return trunk.disk > 0 ? std::max(seconds(trunk.disk + experts.disk, r.disk), in_turn) : in_turn;
}

double expert_growth(const Profile& profile, int64_t rows) {
    const double unchosen =
        1 - double(profile.routed_token_bytes) / double(std::max<int64_t>(1, profile.routed_bytes));
    double growth = 0;
    for (int64_t row = 0; row < rows; row++) growth = 1 + unchosen * growth;
    return growth;
}

static Rates at_share(const Rates& rates, const Rates& share) {
    return {share.vram * rates.vram, share.ram * rates.ram, share.disk * rates.disk};
}

// What the routed experts add to a token that ranks share. A layer ends with the slowest of them, so this is
// the mean over many draws of who owns its chosen experts.
static double shared_experts_seconds(const Plan& plan, const Rates& own_rates, const Rates& reached) {
    constexpr int64_t kDraws = 2048;
    const Profile& profile = plan.profile;
    const int64_t layers = std::ranges::count_if(
        profile.groups, [](const ExpertGroup& group) { return group.is_routed && !group.is_drafting; });
    const auto row_bytes = double(expert_row_bytes(profile.groups));
    std::vector<double> start_seconds, pair_seconds, share_ends;
    for (size_t rank = 0; rank < plan.ranks.size(); rank++) {
        const RankOffer& offer = plan.settings.ranks[rank];
        const RankPlan& own = plan.ranks[rank];
        const Rates rates = at_share(rank == 0 ? own_rates : offer.rates, reached);
        const double row_seconds = rank == 0 ? 0 : row_bytes / offer.link.rate,
                     pairs = own.share * double(layers * profile.top_k);
        start_seconds.push_back(rank == 0 ? seconds(overlapped_bytes(plan), rates.ram) / double(layers)
                                          : offer.link.round_trip_seconds + row_seconds);
        pair_seconds.push_back(pairs > 0 ? limit_seconds({}, own.token_experts, rates) / pairs + row_seconds
                                         : 0);
        share_ends.push_back(own.share + (rank == 0 ? 0 : share_ends.back()));
    }
    double sum_seconds = 0;
    std::vector<int> chosen;
    for (int64_t draw = 0; draw < kDraws; draw++) {
        chosen.assign(plan.ranks.size(), 0);
        for (int64_t pair = 0; pair < profile.top_k; pair++)
            chosen[std::ranges::lower_bound(share_ends, random_unit(draw, pair) * share_ends.back()) -
                   share_ends.begin()]++;
        double slowest_seconds = start_seconds[0];
        for (size_t rank = 0; rank < chosen.size(); rank++)
            if (chosen[rank] > 0)
                slowest_seconds =
                    std::max(slowest_seconds, start_seconds[rank] + chosen[rank] * pair_seconds[rank]);
        sum_seconds += slowest_seconds - start_seconds[0];
    }
    return sum_seconds / kDraws * double(layers);
}

static double reading_seconds(const Plan& plan, const Rates& rates, const Rates& reached, int64_t rows) {
    const double growth = expert_growth(plan.profile, rows);
    if (!plan.ranks.empty() && plan.ranks[0].share < 1)
        return limit_seconds(plan.token_trunk, {}, at_share(rates, reached)) +
               growth * shared_experts_seconds(plan, rates, reached);
    Placed experts = plan.token_experts;
    for (int64_t* bytes : {&experts.vram, &experts.ram, &experts.disk})
        *bytes = int64_t(double(*bytes) * growth);
    return limit_seconds(plan.token_trunk, experts, at_share(rates, reached));
}

double limit_decode_rate(const Plan& plan, const Rates& rates) {
    return 1 / reading_seconds(plan, rates, {1, 1, 1}, 1);
}

double expected_decode_rate(const Plan& plan, const Rates& rates, int64_t rows) {
    const auto on_gpu = double(gpu_layers(plan));
    const double routed_seconds = kRoutingSeconds + (plan.placement.holds_experts ? 0 : kRoundTripSeconds);
    return 1 / (reading_seconds(plan, rates, kReachedShare, rows) + on_gpu * kLayerSeconds +
                std::min(on_gpu, double(plan.profile.routed_layers)) * routed_seconds);
}

}  // namespace spillway
