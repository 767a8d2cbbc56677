// A call's experts on their way from the drives.
#include "experts/streamer.h"

#include "experts/calls.h"
#include "experts/replay.h"

namespace spillway {

// Lists the experts to prefetch. Each wrong guess costs a read, so a short step takes the router's first
// choices first. In a long step nearly every guess is right for some row, so they are sorted by id, the order
// of their use.
static void list_guesses(ExpertService& s, int64_t group, const int32_t* ids, int64_t rows,
                         bool short_spans) {
    Streamer& streamer = *s.streamer;
    std::vector<int32_t>& is_listed = streamer.wanted;
    const int64_t top_k = s.groups[group].top_k;
    is_listed.assign(s.groups[group].experts.size(), false);
    streamer.guessed_group = group;
    const bool gpus_take_any = !short_spans && !s.groups[group].takers.empty();  // whichever rank owns them
    for (int64_t i = 0; i < rows * top_k; i++) {
        const int32_t id = ids[i % rows * top_k + i / rows];
        if (id < 0 || id >= std::ssize(is_listed) || is_listed[id]) continue;
        is_listed[id] = true;
        const bool is_needed = gpus_take_any || rank_of(s.layers[group], id) == kLocal;
        if (is_needed && !is_in_vram(s, group, id)) streamer.guesses.push_back(id);
    }
    if (!short_spans) std::ranges::sort(streamer.guesses);
}

static void lease_guesses(Streamer& streamer, bool short_spans) {
    if (streamer.guesses.empty()) return;
    lease_experts(streamer.experts, streamer.guessed_group, streamer.guesses,
                  short_spans ? Urgency::guessed : Urgency::ahead, Borrow::yes);
}

Status prefetch_first_layer(ExpertService& s, const int32_t* ids, int64_t rows, bool short_spans) {
    const int64_t group = next_routed_group(s, -1);
    const ExpertGroup& first = s.groups[group];
    TRY(await_readers(s));
    if (s.replay) ids = replay_guess(*s.replay, group, std::ssize(first.experts), first.top_k, rows);
    s.streamer->guesses.clear();
    release_all(s.streamer->experts);
    list_guesses(s, group, ids, rows, short_spans);
    lease_guesses(*s.streamer, short_spans);
    return {};
}

static RamSlot* lease_on(const Streamer& streamer, int64_t group, int32_t id) {
    RamSlot* slot = slot_of(streamer.experts, group, id);
    return slot && slot->leased ? slot : nullptr;
}

static Borrow borrowing(const OpenCall& c) {
    return c.call.x.rows > kShortSpanRows ? Borrow::yes : Borrow::no;
}

// Starts the reads that the call needs. Prefetches start only once all of those have started.
static void lease_wanted(Streamer& streamer, const OpenCall& c) {
    streamer.wanted.clear();
    for (const Assignment& a : c.assignments)
        if (!a.is_done && !a.is_ready && needs_ram(a)) streamer.wanted.push_back(a.id);
    lease_experts(streamer.experts, c.group, streamer.wanted, Urgency::needed, borrowing(c));
    if (std::ranges::all_of(streamer.wanted, [&](int32_t id) { return lease_on(streamer, c.group, id); }))
        lease_guesses(streamer, c.call.short_spans);
}

void start_reads(ExpertService& s, OpenCall& c) {
    Streamer& streamer = *s.streamer;
    const int64_t next = next_routed_group(s, c.group);
    streamer.at_hand.resize(std::max(streamer.at_hand.size(), c.call.experts.size()));
    streamer.in_use.clear();
    streamer.guesses.clear();
    release_all(streamer.experts, c.group, c.uses);
    if (c.call.next_ids && next >= 0)
        list_guesses(s, next, c.call.next_ids, c.call.x.rows, c.call.short_spans);
    lease_wanted(streamer, c);
}

static Status await_read(Streamer& streamer, const RamSlot& slot) {
    Status status = read_wait(streamer.reader, slot.read);
    if (!status.ok()) release_all(streamer.experts);  // a new lease reads again
    return status;
}

// A round of a long step has its fixed costs, so it waits for several experts.
static Status await_reads(Streamer& streamer, const OpenCall& c) {
    constexpr int64_t kLongRoundExperts = 8;
    int64_t missing = c.call.short_spans ? 1 : kLongRoundExperts;
    for (const Assignment& a : c.assignments) {
        const RamSlot* slot = lease_on(streamer, c.group, a.id);
        missing -= !a.is_done && (!needs_ram(a) || (slot && is_complete(slot->read)));
    }
    for (const int32_t id : streamer.wanted) {
        const RamSlot* slot = lease_on(streamer, c.group, id);
        if (!slot || (!is_complete(slot->read) && missing <= 0)) continue;
        missing -= !is_complete(slot->read);
        TRY(await_read(streamer, *slot));
    }
    return {};
}

static void take_completed(ExpertService& s, const OpenCall& c, Assignment& a, RamSlot& slot) {
    Streamer& streamer = *s.streamer;
    if (is_decoding(c) && slot.fresh) {
        Traffic& traffic = s.counts.traffic;
        const int64_t bytes = expert_bytes(*a.task.expert);
        traffic.drive += bytes;
        traffic.ram -= bytes;
        traffic.prefetched += slot.prefetched ? bytes : 0;
    }
    mark_used(streamer.experts, slot);
    // A GPU will keep it, or another rank does.
    set_spare(streamer.experts, slot, a.task.upload || rank_of(s.layers[c.group], a.id) != kLocal);
    streamer.in_use.push_back(&slot);
    streamer.at_hand[a.id] = expert_of(slot.read.request);
    a.task.expert = &streamer.at_hand[a.id];
}

// A GPU adds to its sum by rising id, so an expert that it must wait for holds up its later ones. A round
// leaves slots for the drives to fill meanwhile.
static bool mark_ready(ExpertService& s, OpenCall& c) {
    Streamer& streamer = *s.streamer;
    const size_t most_slots = std::max<size_t>(1, streamer.experts.slots.size() / 4);
    uint64_t held_up = 0;  // a bit for each GPU
    bool has_any = false;
    for (Assignment& a : c.assignments) {
        if (a.is_done || (a.is_summed && held_up >> a.device & 1)) continue;
        RamSlot* slot = lease_on(streamer, c.group, a.id);
        a.is_ready = !needs_ram(a) || (slot && is_complete(slot->read) && slot->read.status.ok() &&
                                       streamer.in_use.size() < most_slots);
        if (a.is_ready && needs_ram(a)) take_completed(s, c, a, *slot);
        if (!a.is_ready && a.is_summed) held_up |= uint64_t(1) << a.device;
        has_any |= a.is_ready;
    }
    return has_any;
}

Status gather_ready(ExpertService& s, OpenCall& c) {
    Streamer& streamer = *s.streamer;
    for (RamSlot* slot : streamer.in_use) release(streamer.experts, *slot);
    streamer.in_use.clear();
    lease_wanted(streamer, c);
    TRY(await_reads(streamer, c));
    const bool has_any = mark_ready(s, c);
    if (!has_any) {  // guesses or later experts have every slot, so make room for the first
        const int32_t first = streamer.wanted[0];
        if (!lease_on(streamer, c.group, first)) release_all(streamer.experts);
        lease_experts(streamer.experts, c.group, {&first, 1}, Urgency::needed, borrowing(c));
        TRY(await_read(streamer, *lease_on(streamer, c.group, first)));
        mark_ready(s, c);
    }
    if (std::ranges::all_of(c.assignments, [](const Assignment& a) { return a.is_done || a.is_ready; }))
        lease_guesses(streamer, c.call.short_spans);
    return {};
}

const Expert* expert_at_hand(ExpertService& s, int64_t group, int32_t id) {
    if (!s.streamer) return &s.groups[group].experts[id];
    Streamer& streamer = *s.streamer;
    const RamSlot* slot = slot_of(streamer.experts, group, id);
    if (!slot || !is_complete(slot->read) || !slot->read.status.ok()) return nullptr;
    lease_experts(streamer.experts, group, {&id, 1}, Urgency::needed, Borrow::no);
    streamer.at_hand.resize(std::max(streamer.at_hand.size(), s.groups[group].experts.size()));
    streamer.at_hand[id] = expert_of(slot->read.request);
    return &streamer.at_hand[id];
}

}  // namespace spillway
