#include "experts/streamer.h"

namespace spillway {

// Each wrong guess costs a read, so they are taken by rank, the likeliest first.
static void list_guesses(const CallState& t, int64_t next_layer) {
    std::vector<int32_t>&guesses = t.chain.streamer->guesses, &listed = t.chain.streamer->wanted;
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
static void lease_guesses(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    if (streamer.guesses.empty()) return;
    lease_experts(streamer.experts, next_routed_layer(t), streamer.guesses,
                  t.call.short_spans ? Urgency::guessed : Urgency::ahead, Borrow::yes);
}

void read_first_layer(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    streamer.guesses.clear();
    release_all(streamer.experts);
    list_guesses(t, next_routed_layer(t));
    lease_guesses(t);
}

void begin_call(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    if (t.call.experts.size() == 1) return;
    streamer.at_hand.resize(t.chain.limits.tasks);
    streamer.next_at_hand.resize(t.chain.limits.tasks);
    streamer.in_use.clear();
    streamer.guesses.clear();
    release_all(streamer.experts, t.layer, t.chain.uses);
    if (t.call.next_ids) list_guesses(t, next_routed_layer(t));
}

// A dense or shared MLP belongs to the trunk, unless the plan gave it to a GPU.
static Status gather_mlp(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    std::swap(t.chain.ready, t.chain.waiting);
    if (holder_of(t.chain, t.layer, 0)) return {};
    ReadRequest request = read_request(t.call.experts[0]);
    streamer.used_mapping = !is_in_trunk(streamer.trunk, request);
    TRY(trunk_lease(streamer.trunk, request));
    streamer.at_hand.resize(std::max<size_t>(streamer.at_hand.size(), 1));
    t.chain.ready[0].expert = &(streamer.at_hand[0] = expert_of(request));
    return {};
}

static RamSlot* lease_on(const CallState& t, int32_t id) {
    RamSlot* slot = slot_of(t.chain.streamer->experts, t.layer, id);
    return slot && slot->leased ? slot : nullptr;
}

// The guesses have their turn once every waiting expert is on its way.
static void lease_wanted(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    const auto is_leased = [&](int32_t id) { return lease_on(t, id) != nullptr; };
    const Borrow borrow = t.call.x.rows > kShortSpanRows ? Borrow::yes : Borrow::no;
    streamer.wanted.clear();
    for (const ExpertTask& task : t.chain.waiting)
        if (!holder_of(t.chain, t.layer, id_of(t, task))) streamer.wanted.push_back(id_of(t, task));
    lease_experts(streamer.experts, t.layer, streamer.wanted, Urgency::needed, borrow);
    if (std::ranges::all_of(streamer.wanted, is_leased)) {
        lease_guesses(t);
    } else if (std::ranges::none_of(streamer.wanted,
                                    is_leased)) {  // a GPU has failed, and guesses hold every slot
        release_all(streamer.experts);
        lease_experts(streamer.experts, t.layer, streamer.wanted, Urgency::needed, borrow);
    }
}

// A round of a long step has its fixed costs, so it waits for several experts.
static Status await_reads(const CallState& t) {
    constexpr int64_t kLongRoundExperts = 8;
    Streamer& streamer = *t.chain.streamer;
    int64_t missing = t.call.short_spans ? 1 : kLongRoundExperts;
    missing -= std::ssize(t.chain.waiting) - std::ssize(streamer.wanted);
    for (const int32_t id : streamer.wanted)
        if (const RamSlot* slot = lease_on(t, id)) missing -= is_complete(slot->read);
    for (const int32_t id : streamer.wanted) {
        const RamSlot* slot = lease_on(t, id);
        if (!slot || (!is_complete(slot->read) && missing-- <= 0)) continue;
        Status status = read_wait(streamer.reader, slot->read);
        if (!status.ok()) {
            release_all(streamer.experts);  // a new lease reads again
            return status;
        }
    }
    return {};
}

static void take_completed(const CallState& t, ExpertTask task, RamSlot& slot) {
    Streamer& streamer = *t.chain.streamer;
    if (is_counted(t) && slot.fresh) {
        Traffic& traffic = t.chain.counts.traffic;
        traffic.drive += expert_bytes(*task.expert);
        traffic.ram -= expert_bytes(*task.expert);
        traffic.prefetched += slot.prefetched ? expert_bytes(*task.expert) : 0;
    }
    mark_used(streamer.experts, slot);
    streamer.in_use.push_back(&slot);
    task.expert = &(streamer.at_hand[slot.id] = expert_of(slot.read.request));
    t.chain.ready.push_back(task);
}

Status gather_ready(const CallState& t) {
    if (t.call.experts.size() == 1) return gather_mlp(t);
    Streamer& streamer = *t.chain.streamer;
    for (RamSlot* slot : streamer.in_use) release(streamer.experts, *slot);
    streamer.in_use.clear();
    lease_wanted(t);
    TRY(await_reads(t));
    // A round leaves slots for the drives to fill meanwhile.
    const size_t most_slots = std::max<size_t>(1, streamer.experts.slots.size() / 4);
    std::erase_if(t.chain.waiting, [&](const ExpertTask& task) {
        if (holder_of(t.chain, t.layer, id_of(t, task))) {
            t.chain.ready.push_back(task);
            return true;
        }
        RamSlot* slot = lease_on(t, id_of(t, task));
        if (!slot || !is_complete(slot->read) || !slot->read.status.ok() ||
            streamer.in_use.size() == most_slots)
            return false;
        take_completed(t, task, *slot);
        return true;
    });
    if (t.chain.waiting.empty()) lease_wanted(t);
    return {};
}

// The last round's leases stand until the next call, for its device may still be reading them.
void end_call(const CallState& t) {
    Streamer& streamer = *t.chain.streamer;
    if (std::exchange(streamer.used_mapping, false)) checkpoint_unmap_pages(*streamer.checkpoint);
}

}  // namespace spillway
