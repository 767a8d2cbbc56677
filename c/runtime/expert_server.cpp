#include "runtime/expert_server.h"

#include "base/os.h"
#include "experts/calls.h"

namespace spillway {

// ---- Opening

std::vector<ExpertGroup> routed_groups(const Model& model, bool exact, int64_t layers) {
    std::vector<ExpertGroup> groups = profile_model(model.network, exact).groups;
    std::erase_if(groups, [](const ExpertGroup& group) { return !group.is_routed; });
    groups.resize(std::min(layers, std::ssize(groups)));
    return groups;
}

// The group with that GPU as its owner, if the GPU matches the CPU's arithmetic for it; else unchanged.
static ExpertGroup group_on(const Machine& machine, int gpu, const ExpertGroup& group, bool exact) {
    const Device& device = machine.devices[gpu];
    if (!device.table->layers || device.shares_ram || !takes_experts(device, group.experts)) return group;
    ExpertGroup owned = group;
    set_owner(machine, gpu, exact, owned);
    owned.caches = {gpu};
    return owned.has_same_bits && group.experts.size() > 1 ? owned : group;
}

int expert_server_gpu(const Machine& machine, std::span<const ExpertGroup> groups, bool exact) {
    for (int gpu = 0; gpu < host_of(machine); gpu++)
        for (const ExpertGroup& group : groups)
            if (group_on(machine, gpu, group, exact).has_same_bits) return gpu;
    return kOnHost;
}

namespace {

struct GpuSizes {
    JobLimits limits = {.has_host_jobs = false};
    int64_t x_bytes = 0, output_bytes = 0, job_bytes = 0, cache_bytes = 0;
    int64_t host_bytes = 0;
};

}  // namespace

static Status size_server_gpu(const Device& gpu, std::span<const ExpertGroup> groups, int64_t rows,
                              GpuSizes* sizes) {
    constexpr int64_t kPageTableShare = 64;  // of the VRAM, for the RAM cache that is pinned
    int64_t all_bytes = 0;
    for (const ExpertGroup& group : groups) {
        widen_limits(sizes->limits, group.experts, rows, group.top_k);
        all_bytes += std::ssize(group.experts) * slot_bytes(group.experts[0]);
    }
    Capacity capacity;
    TRY(gpu.table->measure(gpu.self(), sizes->limits, &capacity));
    sizes->x_bytes = round_up(rows * expert_row_bytes(groups), kSlotAlignBytes);
    sizes->output_bytes = round_up(sizes->limits.pairs * expert_row_bytes(groups), kSlotAlignBytes);
    sizes->job_bytes =
        gpu.table->job_bytes ? round_up(gpu.table->job_bytes(sizes->limits), kSlotAlignBytes) : 0;
    const int64_t left_bytes = capacity.usable_bytes - capacity.usable_bytes / kPageTableShare -
                               capacity.workspace_bytes - sizes->x_bytes - sizes->output_bytes -
                               sizes->job_bytes;
    sizes->cache_bytes = std::clamp<int64_t>(left_bytes, 0, all_bytes) / kSlotAlignBytes * kSlotAlignBytes;
    sizes->host_bytes = capacity.host_bytes;
    return {};
}

Status offer_memory(const Machine& machine, const Model& model, std::span<const ExpertGroup> groups,
                    const ExpertServerSettings& settings, int64_t ram_bytes, RankOffer* offer) {
    const Device& cpu = machine.devices.back();
    const int gpu = expert_server_gpu(machine, groups, settings.exact);
    Capacity capacity;
    GpuSizes sizes;
    TRY(cpu.table->measure(cpu.self(), {}, &capacity));
    if (gpu != kOnHost) TRY(size_server_gpu(machine.devices[gpu], groups, settings.short_rows, &sizes));
    offer->vram_bytes = sizes.cache_bytes;
    offer->ram_bytes =
        ram_bytes - program_bytes(model) - model.small_bytes - capacity.host_bytes - sizes.host_bytes;
    return {};
}

static Status open_server_gpu(ExpertServer& server, int index, const Device& gpu) {
    ExpertService& s = server.service;
    CallMemory& calls = s.gpus[index].memory;
    GpuSizes sizes;
    CacheMemory memory;
    TRY(size_server_gpu(gpu, s.groups, server.short_rows, &sizes));
    TRY(gpu.table->reserve(gpu.self(), sizes.limits));
    TRY(gpu.table->allocate(gpu.self(), sizes.x_bytes, &calls.x));
    TRY(gpu.table->allocate(gpu.self(), sizes.output_bytes, &calls.outputs));
    TRY(gpu.table->allocate(gpu.self(), sizes.job_bytes, &calls.job));
    TRY(allocate_region(gpu, sizes.cache_bytes, &memory.experts));
    memory.window = {0, memory.experts.bytes};
    return service_add_gpu(s, index, gpu, false, memory);
}

static void use_gpu(ExpertServer& server, const Machine& machine, int index) {
    ExpertService& s = server.service;
    const std::vector<ExpertGroup> on_cpu = s.groups;
    for (ExpertGroup& group : s.groups) group = group_on(machine, index, group, s.exact);
    const Status opened = open_server_gpu(server, index, machine.devices[index]);
    if (opened.ok()) return;
    leave_out_gpu(s, machine.devices[index], opened);
    s.groups = on_cpu;
}

// The cache may grow beyond the share, for the experts of a rank that is lost.
static Status open_cache(ExpertServer& server, const ExpertServerSettings& settings) {
    ExpertService& s = server.service;
    Streamer& streamer = server.streamer;
    const SlotLayout layout = ram_slots(s.groups);
    const int64_t slots =
        std::max(layout.least_slots, slots_within(layout, settings.ram_bytes - server.sizes.bytes));
    streamer.checkpoint = server.checkpoint;
    TRY(reader_open(server.checkpoint->shards, &streamer.reader));
    TRY(ram_cache_open(streamer.reader, s.layers, layout, slots, &streamer.experts));
    s.streamer = &streamer;
    service_pin(s, {streamer.experts.slab.get(), size_t(layout.starts[slots])});
    if (!settings.heat_path.empty()) load_heat(s.layers, settings.heat_path);
    TRY(service_warm(s));
    return ram_cache_preload(streamer.experts, s.monitor);
}

Status expert_server_open(Machine& machine, const Model& model, std::vector<ExpertGroup> groups,
                          const ExpertServerSettings& settings, const Monitor& monitor,
                          ExpertServer* server) {
    ExpertService& s = server->service;
    const int gpu = expert_server_gpu(machine, groups, settings.exact);
    server->checkpoint = &model.checkpoint;
    server->short_rows = settings.short_rows;
    server->sizes = size_rank_calls(groups, settings.step_rows, settings.short_rows);
    TRY(map_memory(server->sizes.rows * expert_row_bytes(groups), &server->x));
    TRY(map_memory(server->sizes.output_rows * expert_row_bytes(groups), &server->outputs));
    s.exact = settings.exact;
    s.monitor = monitor;
    service_open(s, std::move(groups), machine.devices.back(), machine.pool, host_of(machine));
    service_share(s, settings.shares, settings.rank);
    if (gpu != kOnHost) use_gpu(*server, machine, gpu);
    return open_cache(*server, settings);
}

// ---- Calls

static Tensor rows_at(uint8_t* memory, int64_t rows, int64_t cols) {
    return {reinterpret_cast<float*>(memory), rows, cols, padded_stride(cols)};
}

static Status read_list(RankChannel& channel, int64_t count, std::vector<int32_t>* list) {
    list->resize(count);
    return channel_read(channel, bytes_of(list->data(), count));
}

static Status read_call(ExpertServer& server, RankChannel& channel, ExpertCall* call) {
    const std::vector<ExpertGroup>& groups = server.service.groups;
    CallHeader header = {};
    TRY(channel_read(channel, bytes_of(&header, 1)));
    if (header.layer < 0 || header.layer >= std::ssize(groups) || header.rows < 1 ||
        header.rows > server.sizes.rows)
        return fail("rank 0 asks for %d rows of layer %d, which this rank was not prepared for", header.rows,
                    header.layer);
    const ExpertGroup& group = groups[header.layer];
    const int64_t pairs = header.rows * group.top_k;
    const Tensor x = rows_at(server.x.get(), header.rows, group.experts[0].gate.cols);
    TRY(read_list(channel, pairs, &server.ids));
    TRY(read_list(channel, header.has_guesses ? pairs : 0, &server.guesses));
    TRY(read_list(channel, header.has_span_rows ? header.rows : 0, &server.span_rows));
    for (int64_t row = 0; row < x.rows; row++) TRY(channel_read(channel, bytes_of(row_of(x, row), x.cols)));
    if (std::ranges::max(server.ids) >= std::ssize(group.experts))
        return fail("rank 0 asks for an expert that layer %d does not have", header.layer);
    server.weights.resize(std::max<size_t>(server.weights.size(), pairs));
    *call = {.x = x,
             .experts = group.experts,
             .activation = header.activation,
             .top_k = group.top_k,
             .ids = server.ids.data(),
             .weights = server.weights.data(),
             .short_spans = header.short_spans != 0,
             .next_ids = header.has_guesses ? server.guesses.data() : nullptr,
             .device = header.short_spans && x.rows <= server.short_rows ? group.owner : kOnHost,
             .span_rows = server.span_rows};
    return {};
}

// Whatever rank 0 asks for belongs to this rank's share from then on.
static Status begin_answer(ExpertServer& server, const ExpertCall& call) {
    ExpertService& s = server.service;
    OpenCall& c = s.routed;
    TRY(server.files);
    TRY(begin_call(s, call));
    for (const Assignment& a : c.assignments) s.layers[c.group].rank_of[a.id] = kLocal;
    c.call.span_rows = call.span_rows;
    c.outputs = rows_at(server.outputs.get(), server.sizes.output_rows, call.x.cols);
    c.slice_rows = c.outputs.rows;
    if (call.device == kOnHost) {
        // A short call's outputs leave a message at a time, so that only the last is not hidden by computing.
        const int64_t message_rows =
            kMessageBytes / (code_bytes(Format::f32, c.outputs.stride) + int64_t(sizeof(ReplyHeader)));
        if (call.short_spans) c.slice_rows = std::min(c.slice_rows, std::max(call.x.rows, message_rows));
        return {};
    }
    const ExpertGpu& gpu = s.gpus[call.device];
    c.call.x = rows_at(gpu.memory.x.data(), call.x.rows, call.x.cols);
    gpu.device->table->layers->send(gpu.device->self(),
                                    {server.x.get(), gpu.memory.x.data(), std::ssize(bytes_of(call.x))});
    return {};
}

// Afterwards the outputs hold the CPU's rows of this round, and then the GPU's.
static Status compute_round(ExpertService& s, OpenCall& c) {
    c.cpu_rows = c.gpu_rows = 0;
    TRY(run_next_round(s, c));
    if (c.gpu_rows == 0) return {};
    const ExpertGpu& gpu = s.gpus[c.call.device];
    const Bytes rows = bytes_of(row_of(c.outputs, c.cpu_rows), c.gpu_rows * c.outputs.stride);
    const Transfer outputs = {rows.data(), gpu.memory.outputs.data(), std::ssize(rows)};
    return gpu.device->table->layers->fetch(gpu.device->self(), {&outputs, 1});
}

static Status send_round(const ExpertService& s, const OpenCall& c, double compute_seconds,
                         RankChannel& channel) {
    int64_t row = 0;
    const auto send = [&](std::span<const ExpertTask> tasks) {
        for (const ExpertTask& task : tasks) {
            const ReplyHeader header = {c.call.ids[c.pairs[task.first]], float(compute_seconds)};
            TRY(channel_write(channel, bytes_of(&header, 1)));
            TRY(channel_write(channel, bytes_of(row_of(c.outputs, row), task.count * c.outputs.stride)));
            row += task.count;
        }
        return Status{};
    };
    TRY(send(c.cpu_tasks));
    if (c.gpu_rows > 0) TRY(send(s.gpus[c.call.device].separate));
    return channel_flush(channel);
}

static Status report_failure(ExpertService& s, const Status& why, RankChannel& channel) {
    abandon_call(s);
    if (why.outcome == Outcome::cancelled) return why;
    const ReplyHeader header = {kFailedCall, 0};
    TRY(channel_write(channel, bytes_of(&header, 1)));
    return channel_write_text(channel, why.message);
}

// Each round's outputs cross while the next round is computed. The files are checked once a token, while rank
// 0 is not waiting.
Status answer_call(ExpertServer& server, RankChannel& channel) {
    ExpertService& s = server.service;
    OpenCall& c = s.routed;
    ExpertCall call = {};
    TRY(read_call(server, channel, &call));
    const int64_t last_group = c.group;
    Status computed = begin_answer(server, call);
    for (double compute_seconds = 0; computed.ok() && has_work_left(c);) {
        const double start_seconds = now_seconds();
        computed = compute_round(s, c);
        compute_seconds += now_seconds() - start_seconds;
        if (computed.ok()) TRY(send_round(s, c, compute_seconds, channel));
    }
    if (!computed.ok()) return report_failure(s, computed, channel);
    TRY(channel_drain(channel));
    if (c.group <= last_group) server.files = checkpoint_check(*server.checkpoint);
    if (call.device != kOnHost) admit_hot_experts(s, c);
    c.assignments.clear();
    return {};
}

}  // namespace spillway
