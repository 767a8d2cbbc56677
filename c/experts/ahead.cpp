// Uploading ahead. A long step is bound by the bus, which would idle while the device computes attention. So
// the next layer's busiest experts cross meanwhile, into its empty slots and then into some that all layers
// lend.
#include "experts/streamer.h"

namespace spillway {

constexpr int64_t kSlotsPerLoan = 4;  // of each layer's

static void clear_loan(Tier& tier, Loan& loan) {
    if (loan.layer >= 0) tier.layers[std::exchange(loan.layer, -1)].slot_of[loan.id] = nullptr;
}

void return_loans(Tier& tier) {
    for (Loan& loan : tier.loans) {
        clear_loan(tier, loan);
        tier.layers[loan.lender].empty.push_back(loan.slot);
    }
    tier.loans.clear();
}

// The loan goes on with the slot of a colder expert, if there is one.
static void keep_if_hot(const CallState& t, Tier& tier, Loan& loan) {
    Residency& residency = tier.layers[t.layer];
    const ExpertLayer& layer = t.chain.layers[t.layer];
    if (residency.empty.empty()) {
        const int64_t victim = coldest_resident(residency, layer, t.chain.uses);
        if (victim < 0 || layer.heat[victim] >= layer.heat[loan.id] ||
            !give_up(t.chain, tier, t.layer, victim))
            return;
    }
    std::swap(loan.slot, residency.empty.back());
    admit(t.chain, tier, t.layer, loan.id);
    loan.layer = -1;
}

void settle_loans(const CallState& t, Tier& tier) {
    if (t.call.short_spans) return return_loans(tier);
    for (Loan& loan : tier.loans)
        if (loan.layer != t.layer || t.chain.uses[loan.id] == 0) clear_loan(tier, loan);
    for (Loan& loan : tier.loans)
        if (loan.layer >= 0) keep_if_hot(t, tier, loan);
}

static bool lend(Chain& chain, Tier& owner, int64_t lender) {
    Residency& residency = owner.layers[lender];
    const int64_t lent = std::ranges::count(owner.loans, lender, &Loan::lender);
    if ((lent + 1) * kSlotsPerLoan > residency.slots) return false;
    if (residency.empty.empty()) {
        const int64_t id = coldest_resident(residency, chain.layers[lender], {});
        if (id < 0 || !give_up(chain, owner, lender, id)) return false;
    }
    owner.loans.push_back({residency.empty.back(), lender});
    residency.empty.pop_back();
    return true;
}

// From the layers in turn, until there are so many loans or none will lend.
static void borrow(Chain& chain, Tier& owner, int64_t loans, int64_t bytes) {
    for (int64_t had = -1; had < std::ssize(owner.loans);) {
        had = std::ssize(owner.loans);
        for (int64_t i = 0; i < std::ssize(chain.layers) && std::ssize(owner.loans) < loans; i++)
            if (is_routed(chain.layers[i]) && slot_bytes(chain.layers[i].experts[0]) == bytes)
                lend(chain, owner, i);
    }
}

// Where the expert lies in RAM, or null.
static const Expert* at_hand(Chain& chain, int64_t layer, int32_t id) {
    if (!chain.streamer) return &chain.layers[layer].experts[id];
    const RamSlot* slot = slot_of(chain.streamer->experts, layer, id);
    if (!slot || !slot->leased || !is_complete(slot->read) || !slot->read.status.ok()) return nullptr;
    return &(chain.streamer->next_at_hand[id] = expert_of(slot->read.request));
}

// Into next_order: the guesses that the device could take, the busiest first.
static void list_guesses(const CallState& t, const Tier& owner, int64_t layer) {
    Chain& chain = t.chain;
    const std::span<const Expert> experts = chain.layers[layer].experts;
    chain.next_uses.assign(experts.size(), 0);
    chain.next_order.clear();
    for (const int32_t id : std::span(t.call.next_ids, t.call.x.rows * t.call.top_k)) {
        if (id < 0 || id >= std::ssize(experts) || chain.next_uses[id]++ > 0 || holder_of(chain, layer, id))
            continue;
        const Expert* expert = at_hand(chain, layer, id);
        if (expert && is_shared(owner, *expert) && takes_expert(*owner.device, *expert, experts[0]))
            chain.next_order.push_back(id);
    }
    std::ranges::sort(chain.next_order, {}, [&](int32_t id) { return std::pair(-chain.next_uses[id], id); });
}

// How many of them cross before the CPU would have computed the others; at most half of the layer's.
static size_t paying_guesses(const Chain& chain, const Tier& owner, const CostEstimate& cpu) {
    const auto cpu_seconds = [&](int32_t id) { return cpu.seconds * cpu_units(1, chain.next_uses[id]); };
    Loads loads;  // for a byte of each
    for (const int32_t id : chain.next_order) loads.cpu_seconds += cpu_seconds(id);
    size_t count = 0;
    for (const int32_t id : chain.next_order) {
        loads = {loads.cpu_seconds - cpu_seconds(id), loads.bus_seconds + owner.bus[false].done.seconds};
        if (loads.bus_seconds > loads.cpu_seconds) break;
        count++;
    }
    return std::min(count, chain.next_uses.size() / 2);
}

void upload_ahead(const CallState& t, Tier& owner, const CostEstimate& cpu) {
    if (t.call.short_spans || !t.call.next_ids || !is_available(owner)) return;
    Chain& chain = t.chain;
    const int64_t layer = next_routed_layer(t), bytes = slot_bytes(chain.layers[layer].experts[0]);
    Residency& residency = owner.layers[layer];
    for (Loan& loan : owner.loans) clear_loan(owner, loan);
    if (!owner.loans.empty() && slot_bytes(chain.layers[owner.loans[0].lender].experts[0]) != bytes)
        return_loans(owner);
    owner.fills.clear();
    list_guesses(t, owner, layer);
    chain.next_order.resize(paying_guesses(chain, owner, cpu));
    borrow(chain, owner, std::ssize(chain.next_order) - std::ssize(residency.empty), bytes);
    for (auto loan = owner.loans.begin(); const int32_t id : chain.next_order) {
        if (residency.empty.empty() && loan == owner.loans.end()) break;
        if (chain.streamer) mark_used(chain.streamer->experts, *slot_of(chain.streamer->experts, layer, id));
        if (residency.empty.empty()) {
            loan->layer = layer;
            loan->id = id;
            residency.slot_of[id] = loan++->slot;
        } else {
            admit(chain, owner, layer, id);
        }
        owner.fills.push_back({at_hand(chain, layer, id), 0, 0, residency.slot_of[id], true});
        chain.counts.uploaded_bytes += expert_bytes(*owner.fills.back().expert);
    }
    if (owner.fills.empty()) return;
    owner.device->table->layers->fill(owner.device->self(), owner.fills);
    note_uploads(owner, false, std::ssize(owner.fills) * bytes);
}

}  // namespace spillway
