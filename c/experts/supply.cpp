#include "experts/supply.h"

namespace spillway {

// Each wrong guess costs a read, so they are taken by rank, the likeliest first.
static void list_guesses(const Turn& t, int64_t next_layer) {
    std::vector<int32_t>&guesses = t.chain.supply->guesses, &listed = t.chain.supply->wanted;
    listed.assign(t.chain.layers[next_layer].experts.size(), false);
    for (int64_t rank = 0; rank < t.call.top_k; rank++) {
        for (int64_t row = 0; row < t.call.x.rows; row++) {
            const int32_t id = t.call.next_ids[row * t.call.top_k + rank];
            if (id >= 0 && id < std::ssize(listed) && !std::exchange(listed[id], true) &&
                !holder_of(t.chain, next_layer, id))
                guesses.push_back(id);
        }
    }
}

// Among the many rows of a long step, nearly every guess is right for some row.
static void lease_guesses(const Turn& t) {
    Supply& supply = *t.chain.supply;
    if (supply.guesses.empty()) return;
    lease_experts(supply.experts, next_routed_layer(t), supply.guesses,
                  t.call.short_spans ? Urgency::guessed : Urgency::ahead, Borrow::yes);
}

void read_first_layer(const Turn& t) {
    Supply& supply = *t.chain.supply;
    supply.guesses.clear();
    release_all(supply.experts);
    list_guesses(t, next_routed_layer(t));
    lease_guesses(t);
}

void begin_call(const Turn& t) {
    Supply& supply = *t.chain.supply;
    if (t.call.experts.size() == 1) return;
    supply.at_hand.resize(t.chain.limits.tasks);
    supply.next_at_hand.resize(t.chain.limits.tasks);
    supply.in_use.clear();
    supply.guesses.clear();
    release_all(supply.experts, t.layer, t.chain.uses);
    if (t.call.next_ids) list_guesses(t, next_routed_layer(t));
}

// A dense or shared MLP belongs to the trunk, unless the plan gave it to a GPU.
static Status gather_mlp(const Turn& t) {
    Supply& supply = *t.chain.supply;
    std::swap(t.chain.ready, t.chain.waiting);
    if (holder_of(t.chain, t.layer, 0)) return {};
    Parcel parcel = parcel_of(t.call.experts[0]);
    supply.used_mapping = !is_in_trunk(supply.trunk, parcel);
    TRY(trunk_lease(supply.trunk, parcel));
    supply.at_hand.resize(std::max<size_t>(supply.at_hand.size(), 1));
    t.chain.ready[0].expert = &(supply.at_hand[0] = expert_of(parcel));
    return {};
}

static RamSlot* lease_on(const Turn& t, int32_t id) {
    RamSlot* slot = slot_of(t.chain.supply->experts, t.layer, id);
    return slot && slot->leased ? slot : nullptr;
}

// The guesses have their turn once every waiting expert is on its way.
static void lease_wanted(const Turn& t) {
    Supply& supply = *t.chain.supply;
    const auto is_leased = [&](int32_t id) { return lease_on(t, id) != nullptr; };
    const Borrow borrow = t.call.x.rows > kShortSpanRows ? Borrow::yes : Borrow::no;
    supply.wanted.clear();
    for (const ExpertTask& task : t.chain.waiting)
        if (!holder_of(t.chain, t.layer, id_of(t, task))) supply.wanted.push_back(id_of(t, task));
    lease_experts(supply.experts, t.layer, supply.wanted, Urgency::needed, borrow);
    if (std::ranges::all_of(supply.wanted, is_leased)) {
        lease_guesses(t);
    } else if (std::ranges::none_of(supply.wanted,
                                    is_leased)) {  // a GPU has failed, and guesses hold every slot
        release_all(supply.experts);
        lease_experts(supply.experts, t.layer, supply.wanted, Urgency::needed, borrow);
    }
}

// A round of a long step has its fixed costs, so it waits for several experts.
static Status await_landing(const Turn& t) {
    constexpr int64_t kLongRoundExperts = 8;
    Supply& supply = *t.chain.supply;
    int64_t missing = t.call.short_spans ? 1 : kLongRoundExperts;
    missing -= std::ssize(t.chain.waiting) - std::ssize(supply.wanted);
    for (const int32_t id : supply.wanted)
        if (const RamSlot* slot = lease_on(t, id)) missing -= has_landed(slot->read);
    for (const int32_t id : supply.wanted) {
        const RamSlot* slot = lease_on(t, id);
        if (!slot || (!has_landed(slot->read) && missing-- <= 0)) continue;
        if (Status status = read_wait(supply.reader, slot->read); !status.ok()) {
            release_all(supply.experts);  // a new lease reads again
            return status;
        }
    }
    return {};
}

static void take_landed(const Turn& t, ExpertTask task, RamSlot& slot) {
    Supply& supply = *t.chain.supply;
    if (is_counted(t) && slot.fresh) {
        Traffic& traffic = t.chain.counts.traffic;
        traffic.drive += expert_bytes(*task.expert);
        traffic.ram -= expert_bytes(*task.expert);
        traffic.foreseen += slot.foreseen ? expert_bytes(*task.expert) : 0;
    }
    mark_used(supply.experts, slot);
    supply.in_use.push_back(&slot);
    task.expert = &(supply.at_hand[slot.id] = expert_of(slot.read.parcel));
    t.chain.ready.push_back(task);
}

Status gather_ready(const Turn& t) {
    if (t.call.experts.size() == 1) return gather_mlp(t);
    Supply& supply = *t.chain.supply;
    for (RamSlot* slot : supply.in_use) release(supply.experts, *slot);
    supply.in_use.clear();
    lease_wanted(t);
    TRY(await_landing(t));
    // A round leaves slots for the drives to fill meanwhile.
    const size_t most_slots = std::max<size_t>(1, supply.experts.slots.size() / 4);
    std::erase_if(t.chain.waiting, [&](const ExpertTask& task) {
        if (holder_of(t.chain, t.layer, id_of(t, task))) return t.chain.ready.push_back(task), true;
        RamSlot* slot = lease_on(t, id_of(t, task));
        if (!slot || !has_landed(slot->read) || !slot->read.status.ok() || supply.in_use.size() == most_slots)
            return false;
        take_landed(t, task, *slot);
        return true;
    });
    if (t.chain.waiting.empty()) lease_wanted(t);
    return {};
}

// The last round's leases stand until the next call, for its home may still be reading them.
void end_call(const Turn& t) {
    Supply& supply = *t.chain.supply;
    if (std::exchange(supply.used_mapping, false)) checkpoint_unmap_pages(*supply.checkpoint);
}

}  // namespace spillway
