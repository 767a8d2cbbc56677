// The GPUs' copies of their layers' weights.
#include <bit>

#include "runtime/runtime.h"

namespace spillway {

using WeightKey = std::pair<const void*, int64_t>;  // the address on the host, and the size

// One upload: some matrices, or else a table of the addresses of the `listed` experts' matrices.
struct Contents {
    std::vector<Weight> matrices;
    std::span<const Expert> listed = {};
};

static Weight as_words(const void* words, int64_t bytes) {
    return {Format::f32, static_cast<const uint8_t*>(words), nullptr, 1, bytes / int64_t(sizeof(float))};
}

// The matrix as kernels find it. copy_of(key, contents_of) returns the address of a copy of contents_of().
template <class CopyOf>
static Weight find_matrix(const GpuRuntime& gpu, const Weight& w, const CopyOf& copy_of) {
    const auto copied = [&](const Weight& part) {
        return in_slot(part, copy_of({part.codes, slot_bytes(part)}, [&] { return Contents{{part}}; }));
    };
    if (w.format == Format::nvfp4) return copied(w);  // its tensor scale must follow its scales
    Weight found = w;
    found.codes = address_in_place(gpu.in_place, w.codes, code_bytes(w));
    if (!found.codes || scale_bytes(w) % int64_t(sizeof(float)) != 0) return copied(w);
    if (scale_bytes(w) == 0) return found;
    found.scales = address_in_place(gpu.in_place, w.scales, scale_bytes(w));
    if (!found.scales) found.scales = copied(as_words(w.scales, scale_bytes(w))).codes;
    return found;
}

static std::vector<Weight> matrices_of(std::span<const Expert> experts) {
    std::vector<Weight> matrices;
    for (const Expert& e : experts) matrices.insert(matrices.end(), {e.gate, e.up, e.down});
    return matrices;
}

// Gives an op the GPU's addresses for all its weights.
template <class CopyOf>
static void replace_weights(const Placement& placement, const GpuRuntime& gpu, const Operands& operands,
                            const CopyOf& copy_of) {
    const auto of_words = [&](const void* words, int64_t bytes) {
        return find_matrix(gpu, as_words(words, bytes), copy_of).codes;
    };
    for (Weight* w : operands.matrices) *w = find_matrix(gpu, *w, copy_of);
    for (Vector* v : operands.vectors)
        *v = {reinterpret_cast<const float*>(of_words(v->data(), int64_t(v->size_bytes()))), v->size()};
    if (RouteOp* route = operands.token_table)
        route->table = of_words(route->table, token_table_bytes(*route));
    ExpertsOp* op = operands.experts;
    if (!op || find_group(placement, op->experts)) return;

    const auto is_in_place = [&](const Expert& e) {
        return address_in_place(gpu.in_place, e.gate.codes, code_bytes(e.gate)) != nullptr;
    };
    if (!gpu.in_place.runs.empty() && std::ranges::any_of(op->experts, is_in_place)) {
        const int64_t bytes = round_up(std::ssize(op->experts) * kListedExpertBytes, kSlotAlignBytes);
        op->banks = {{copy_of({op->experts.data(), bytes},
                              [&] {
                                  return Contents{{}, op->experts};
                              })},
                     std::countr_zero(uint64_t(kMaxExperts)),
                     true};
        return;
    }

    // A bank that is too large for the GPU is refused when its memory is taken.
    const int64_t count = std::ssize(op->experts), bytes = slot_bytes(op->experts[0]);
    const auto fitting = int64_t(
        std::bit_floor(uint64_t(std::clamp(gpu.device->piece_bytes / bytes, int64_t(1), kMaxExperts))));
    const int64_t bank_experts =
        std::max(fitting, int64_t(std::bit_ceil(uint64_t(ceil_div(count, ExpertBanks::kMost)))));
    op->banks.bits = std::countr_zero(uint64_t(bank_experts));
    for (int64_t first = 0; first < count; first += bank_experts) {
        const std::span<const Expert> bank =
            op->experts.subspan(first, std::min(bank_experts, count - first));
        op->banks.starts[first / bank_experts] =
            copy_of({bank.data(), std::ssize(bank) * bytes}, [&] { return Contents{matrices_of(bank)}; });
    }
}

Status bind_weights(const Runtime& r, int index, const Operands& operands) {
    const GpuRuntime& gpu = r.gpus[index];
    bool has_all = true;
    replace_weights(r.plan->placement, gpu, operands, [&](const WeightKey& key, const auto&) {
        const auto found = gpu.uploads.find(key);
        has_all &= found != gpu.uploads.end();
        return has_all ? found->second : nullptr;
    });
    return has_all ? Status{} : fail("an op uses weights that were not planned for the GPU");
}

// ---- Uploading

struct WeightUpload {
    WeightKey key;
    Contents contents;
    int64_t layer;
};

static std::vector<WeightUpload> list_uploads(Runtime& r, int index) {
    const Network& network = r.model->network;
    const Placement& placement = r.plan->placement;
    GpuRuntime& gpu = r.gpus[index];
    std::vector<WeightUpload> uploads;
    gpu.uploads.clear();
    for (const PassShape& shape : token_passes(network)) {
        Program program = record_pass(network, shape, r.plan->settings.exact).program;
        for (size_t i = 0; i < program.ops.size(); i++) {
            const int64_t layer = program.layer_of_op[i];
            if (device_of_op(placement, program.ops[i], layer) != index) continue;
            const auto add = [&](const WeightKey& key, const auto& contents_of) {
                const auto [copy, is_new] = gpu.uploads.try_emplace(key);
                if (is_new) uploads.push_back({key, contents_of(), layer});
                return copy->second;
            };
            const size_t known = uploads.size();
            replace_weights(placement, gpu, operands_of(program.ops[i]), add);
            if (uploads.size() == known) continue;
            for (const Weight& w : matrices_of(uploads.back().contents.listed)) find_matrix(gpu, w, add);
        }
    }
    return uploads;
}

static std::vector<WeightUpload> choose_uploads(Runtime& r, int index) {
    std::vector<WeightUpload> uploads = list_uploads(r, index);
    std::vector<Weight> matrices;
    for (const WeightUpload& upload : uploads)
        matrices.insert(matrices.end(), upload.contents.matrices.begin(), upload.contents.matrices.end());
    map_in_place(r.model->checkpoint, matrices, r.gpus[index]);
    return r.gpus[index].in_place.runs.empty() ? uploads : list_uploads(r, index);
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
    std::vector<const uint8_t*> addresses;
    for (const Weight& w : matrices_of(upload.contents.listed)) {
        const Weight found =
            find_matrix(gpu, w, [&](const WeightKey& key, const auto&) { return gpu.uploads.at(key); });
        addresses.insert(addresses.end(), {found.codes, found.scales});
    }
    const Weight list = as_words(addresses.data(), std::ssize(upload.contents.listed) * kListedExpertBytes);
    const std::span<const Weight> matrices =
        addresses.empty() ? std::span(upload.contents.matrices) : std::span(&list, 1);
    uint8_t* to = gpu.uploads.at(upload.key);
    for (size_t first = 0; first < matrices.size(); first += kMatrices) {
        const auto some = matrices.subspan(first, std::min(kMatrices, matrices.size() - first));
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
        const std::vector<WeightUpload> uploads = choose_uploads(r, index);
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
