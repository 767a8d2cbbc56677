#include "plan/profile.h"

#include <cmath>
#include <set>

#include "device/operands.h"
#include "plan/recording.h"

namespace spillway {

struct Profiler {
    Profile profile;
    std::set<std::tuple<int64_t, bool, const void*, int64_t>> counted =
        {};  // by layer, use, address and size
    int64_t layer = 0;
    bool is_drafting = false, is_for_token = false, is_in_head = false;
};

// Whether this is the layer's first use of those weights.
static bool count_once(Profiler& p, int64_t LayerProfile::*total, const void* address, int64_t bytes) {
    const bool is_new =
        p.counted.emplace(p.layer, total == &LayerProfile::table_bytes, address, bytes).second;
    if (is_new) p.profile.layers[p.layer].*total += round_up(bytes, kSlotAlignBytes);
    return is_new;
}

// `share` of it is read.
static void note_trunk(Profiler& p, const ReadRequest& request, bool is_mlp, double share = 1) {
    p.profile.trunk.push_back({request, p.layer, is_mlp});
    for (const Weight& w : std::span(request.matrices).first(is_mlp ? 3 : 1)) {
        if (!p.is_for_token) continue;
        p.profile.trunk_bytes += std::llround(share * double(weight_bytes(w)));
        (p.is_in_head ? p.profile.head_flops : p.profile.token_flops) += 2 * share * double(w.rows * w.cols);
    }
}

static void note_experts(Profiler& p, const ExpertsOp& op) {
    Profile& profile = p.profile;
    const Expert& expert = op.experts[0];
    const int64_t count = std::ssize(op.experts);
    const bool is_routed = op.ids != nullptr;
    const bool is_new = count_once(p, is_routed ? &LayerProfile::expert_bytes : &LayerProfile::weight_bytes,
                                   op.experts.data(), count * slot_bytes(expert));
    if (!is_new) return;
    profile.groups.push_back({op.experts, p.layer, op.top_k, is_routed, p.is_drafting});
    if (!is_routed) return note_trunk(p, read_request(expert), true);
    profile.routed_bytes += count * expert_bytes(expert);
    profile.routed_layers++;
    profile.routed_experts += count;
    profile.top_k = op.top_k;
    if (!p.is_for_token) return;
    profile.routed_token_bytes += op.top_k * expert_bytes(expert);
    profile.token_flops += 2 * double(op.top_k * 3 * expert.gate.rows * expert.gate.cols);
}

static void note_op(Profiler& p, Op& op) {
    const Operands operands = operands_of(op);
    const auto* heads = std::get_if<HeadMatmulOp>(&op);
    p.is_in_head |= std::holds_alternative<PickOutputsOp>(op);
    for (const Weight* w : operands.matrices) {
        if (std::holds_alternative<EmbedOp>(op)) {
            const bool is_new = count_once(p, &LayerProfile::table_bytes, w->codes, slot_bytes(*w));
            if (is_new) p.profile.tables.push_back(*w);
            continue;
        }
        count_once(p, &LayerProfile::weight_bytes, w->codes, slot_bytes(*w));
        note_trunk(p, read_request(*w), false,
                   heads ? double(heads->heads * heads->rows) / double(w->rows) : 1);
    }
    for (const Vector* v : operands.vectors)
        count_once(p, &LayerProfile::weight_bytes, v->data(), int64_t(v->size_bytes()));
    if (const RouteOp* route = operands.token_table)
        count_once(p, &LayerProfile::weight_bytes, route->table, token_table_bytes(*route));
    if (operands.experts) note_experts(p, *operands.experts);
    for (const StateUse& use : operands.state) {
        LayerProfile& layer = p.profile.layers[p.layer];
        StateOffsets& offsets = use.is_paged ? layer.pages : layer.blocks;
        offsets = {std::min(offsets.first, use.offset_bytes), std::max(offsets.last, use.offset_bytes)};
    }
    if (const auto* lookup = std::get_if<LookupOp>(&op)) p.profile.ngram_tables.push_back(lookup->table);
    const auto* indexer = std::get_if<IndexerOp>(&op);
    Paged& keys = p.profile.indexer_keys;
    if (indexer && (keys.width == 0 || indexer->keys.ratio < keys.ratio)) keys = indexer->keys;
}

SlotLayout ram_slots(std::span<const ExpertGroup> groups) {
    int64_t least_slots = 8;
    std::vector<std::span<const Expert>> layers;
    for (const ExpertGroup& group : groups) {
        if (!group.is_routed) continue;
        layers.push_back(group.experts);
        least_slots = std::max(least_slots, 2 * group.top_k);
    }
    return lay_out_slots(layers, least_slots);
}

Profile profile_model(const Network& network, bool exact) {
    Profiler p;
    p.profile.layers.resize(network.layers);
    for (const PassShape& shape : token_passes(network)) {
        Recording r = record_pass(network, shape, exact);
        p.is_drafting = shape.kind != PassKind::forward;
        if (!p.is_drafting) p.profile.routers = r.program.routers;
        for (size_t i = 0; i < r.program.ops.size(); i++) {
            p.layer = std::min<int64_t>(r.program.layer_of_op[i], network.layers - 1);
            p.is_for_token = !p.is_drafting && i < r.sections[0].end_op;
            note_op(p, r.program.ops[i]);
        }
    }
    p.profile.slots = ram_slots(p.profile.groups);
    return std::move(p.profile);
}

}  // namespace spillway
