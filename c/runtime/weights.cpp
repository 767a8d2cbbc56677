// The GPUs' copies of their layers' weights.
#include <bit>

#include "runtime/runtime.h"

namespace spillway {

using WeightKey = std::pair<const void*, int64_t>;  // the address on the host, and the size

// Calls copy_of(key, matrices_of) for each run of an op's weights that lies together on a GPU, and gives the
// op the address that this returns. matrices_of() lists that run.
template <class CopyOf>
static void replace_weights(const Placement& placement, const Device& gpu, const Operands& operands,
                            const CopyOf& copy_of) {
    const auto of_matrix = [&](const Weight& w) {
        return copy_of({w.codes, slot_bytes(w)}, [&] { return std::vector{w}; });
    };
    const auto of_words = [&](const void* words, int64_t bytes) {
        return of_matrix(
            {Format::f32, static_cast<const uint8_t*>(words), nullptr, 1, bytes / int64_t(sizeof(float))});
    };
    for (Weight* w : operands.matrices) *w = in_slot(*w, of_matrix(*w));
    for (Vector* v : operands.vectors)
        *v = {reinterpret_cast<const float*>(of_words(v->data(), int64_t(v->size_bytes()))), v->size()};
    if (RouteOp* route = operands.token_table)
        route->table = of_words(route->table, token_table_bytes(*route));
    ExpertsOp* op = operands.experts;
    if (!op || find_group(placement, op->experts)) return;

    // A bank that is too large for the GPU is refused when its memory is taken.
    const int64_t count = std::ssize(op->experts), bytes = slot_bytes(op->experts[0]);
    const auto fitting =
        int64_t(std::bit_floor(uint64_t(std::clamp(gpu.piece_bytes / bytes, int64_t(1), kMaxExperts))));
    const int64_t bank_experts =
        std::max(fitting, int64_t(std::bit_ceil(uint64_t(ceil_div(count, ExpertBanks::kMost)))));
    op->banks.bits = std::countr_zero(uint64_t(bank_experts));
    for (int64_t first = 0; first < count; first += bank_experts) {
        const std::span<const Expert> bank =
            op->experts.subspan(first, std::min(bank_experts, count - first));
        op->banks.starts[first / bank_experts] = copy_of({bank.data(), std::ssize(bank) * bytes}, [&] {
            std::vector<Weight> matrices;
            for (const Expert& e : bank) matrices.insert(matrices.end(), {e.gate, e.up, e.down});
            return matrices;
        });
    }
}

Status bind_weights(const Runtime& r, int index, const Operands& operands) {
    const GpuRuntime& gpu = r.gpus[index];
    bool has_all = true;
    replace_weights(r.plan->placement, *gpu.device, operands, [&](const WeightKey& key, const auto&) {
        const auto found = gpu.uploads.find(key);
        has_all &= found != gpu.uploads.end();
        return has_all ? found->second : nullptr;
    });
    return has_all ? Status{} : fail("an op uses weights that were not planned for the GPU");
}

// ---- Uploading

struct WeightUpload {
    WeightKey key;
    std::vector<Weight> matrices;
    int64_t layer;
};

static std::vector<WeightUpload> list_uploads(Runtime& r, int index) {
    const Network& network = r.model->network;
    const Placement& placement = r.plan->placement;
    GpuRuntime& gpu = r.gpus[index];
    std::vector<WeightUpload> uploads;
    for (const PassShape& shape : token_passes(network)) {
        Program program = record_pass(network, shape, r.plan->settings.exact).program;
        for (size_t i = 0; i < program.ops.size(); i++) {
            const int64_t layer = program.layer_of_op[i];
            if (device_of_op(placement, program.ops[i], layer) != index) continue;
            replace_weights(placement, *gpu.device, operands_of(program.ops[i]),
                            [&](const WeightKey& key, const auto& matrices_of) {
                                const auto [copy, is_new] = gpu.uploads.try_emplace(key);
                                if (is_new) uploads.push_back({key, matrices_of(), layer});
                                return copy->second;
                            });
        }
    }
    return uploads;
}

// Each allocation is just as large as the run of uploads that fits it.
static Status place_uploads(GpuRuntime& gpu, std::span<const WeightUpload> uploads) {
    while (!uploads.empty()) {
        size_t count = 1;
        int64_t bytes = uploads[0].key.second;
        for (; count < uploads.size() && bytes + uploads[count].key.second <= gpu.device->piece_bytes;
             count++)
            bytes += uploads[count].key.second;
        Bytes memory;
        TRY(gpu.device->table->allocate(gpu.device->self(), bytes, &memory));
        for (const WeightUpload& upload : uploads.first(count)) {
            gpu.uploads[upload.key] = memory.data();
            memory = memory.subspan(upload.key.second);
        }
        uploads = uploads.subspan(count);
    }
    return {};
}

// A few matrices at a time, which is how they fill the staging buffers best.
static Status send_upload(const GpuRuntime& gpu, const WeightUpload& upload) {
    constexpr size_t kMatrices = 3;
    uint8_t* to = gpu.uploads.at(upload.key);
    for (size_t first = 0; first < upload.matrices.size(); first += kMatrices) {
        const auto some =
            std::span(upload.matrices).subspan(first, std::min(kMatrices, upload.matrices.size() - first));
        TRY(gpu.device->table->layers->upload(gpu.device->self(), to, some));
        for (const Weight& w : some) to += slot_bytes(w);
    }
    return {};
}

Status upload_weights(Runtime& r) {
    int64_t done_bytes = 0, total_bytes = 0;
    for (const GpuLayers& gpu : r.plan->placement.gpus) total_bytes += gpu.weight_bytes;
    const auto report = [&](int64_t bytes) {
        checkpoint_unmap_pages(r.model->checkpoint);  // what has been uploaded is not read again
        progress(r.monitor, "loading the GPU", bytes, total_bytes, Unit::bytes);
    };
    for (int index = 0; index < std::ssize(r.gpus); index++) {
        if (r.plan->placement.gpus[index].layers == 0) continue;
        const std::vector<WeightUpload> uploads = list_uploads(r, index);
        Status status = place_uploads(r.gpus[index], uploads);
        for (size_t i = 0; i < uploads.size() && status.ok(); i++) {
            if (i == 0 || uploads[i].layer != uploads[i - 1].layer) report(done_bytes);
            if (is_cancelled(r.monitor)) return cancelled();
            status = send_upload(r.gpus[index], uploads[i]);
            done_bytes += uploads[i].key.second;
        }
        if (!status.ok()) r.failed_gpu = index;
        TRY(status);
    }
    if (gpu_layers(*r.plan) > 0) report(total_bytes);
    return {};
}

}  // namespace spillway
