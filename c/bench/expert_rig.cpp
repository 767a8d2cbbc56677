#include "bench/expert_rig.h"

namespace spillway {

static Status add_gpu(ExpertService& service, int index, const Device& device, const JobLimits& limits,
                      int64_t cache_bytes) {
    const int64_t job_bytes =
        device.table->job_bytes ? round_up(device.table->job_bytes(limits), kSlotAlignBytes) : 0;
    Capacity capacity;
    CacheMemory memory;
    TRY(device.table->measure(device.self(), limits, &capacity));
    TRY(device.table->reserve(device.self(), limits));
    TRY(device.table->allocate(device.self(), job_bytes, &service.gpus[index].memory.job));
    TRY(allocate_region(device, std::min(cache_bytes, capacity.usable_bytes - job_bytes), &memory.experts));
    memory.window = {0, memory.experts.bytes};
    TRY(service_add_gpu(service, index, device, false, memory));
    return {};
}

Status rig_open(Pool& pool, std::span<const Device> devices, std::span<const std::span<const Expert>> layers,
                const RigSettings& settings, ExpertRig* rig) {
    const int gpus = int(devices.size()) - 1;
    std::vector<ExpertGroup> groups;
    JobLimits limits;
    int64_t all_bytes = 0;
    for (const std::span<const Expert> experts : layers) {
        ExpertGroup group = {experts, std::ssize(groups), settings.top_k};
        for (int i = 0; i < gpus; i++)
            if (takes_experts(devices[i], experts)) group.caches.push_back(i);
        group.is_declined = std::ssize(group.caches) < gpus;
        if (!group.caches.empty()) group.takers = {group.caches[0]};
        groups.push_back(group);
        widen_limits(limits, experts, settings.rows, settings.top_k);
        all_bytes += std::ssize(experts) * slot_bytes(experts[0]);
    }
    ExpertService& service = rig->service;
    service.exact = settings.exact;
    service.monitor = settings.monitor;
    service_open(service, groups, devices.back(), pool, gpus);
    for (int i = 0; i < gpus; i++) {
        const Status added =
            add_gpu(service, i, devices[i], limits, std::min(all_bytes, settings.cache_bytes));
        if (!added.ok()) leave_out_gpu(service, devices[i], added);
    }
    const int64_t output_bytes = limits.pair_values * int64_t(sizeof(float));
    TRY(map_memory(output_bytes, &rig->outputs));
    service.host_memory.outputs = {rig->outputs.get(), size_t(output_bytes)};
    return {};
}

void give_all_to_gpu(ExpertRig& rig) {
    for (std::vector<int>& gpu_of : rig.service.gpu_of) std::ranges::fill(gpu_of, 0);
}

Status rig_call(ExpertRig& rig, const ExpertCall& call) {
    TRY(begin_call(rig.service, call));
    return finish_call(rig.service);
}

}  // namespace spillway
