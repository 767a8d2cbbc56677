// The host's side of a Mailbox: the experts that a GPU lacks, in a short step.
#include "base/os.h"
#include "experts/calls.h"

namespace spillway {

// An expert that both groups of a step choose counts once.
static void count_traffic(ExpertService& s, const OpenCall& c, bool is_first) {
    const int64_t bytes = expert_bytes(c.call.experts[0]);
    if (is_first) s.earlier_uses.assign(c.uses.size(), 0);
    int64_t chosen = 0, missed = 0, remote = 0;
    for (size_t id = 0; id < c.uses.size(); id++) chosen += c.uses[id] > 0 && s.earlier_uses[id] == 0;
    for (const Assignment& a : c.assignments)
        (a.rank == kLocal ? missed : remote) += s.earlier_uses[a.id] == 0;
    s.earlier_uses = c.uses;
    s.counts.traffic.ram += missed * bytes;
    s.counts.traffic.vram += (chosen - missed - remote) * bytes;
}

// Publishes the uploads that have ended. If they were expected to end later, or some that should have ended
// have not, the bus's rate was misjudged.
static Status watch_bus(ExpertGpu& gpu) {
    constexpr double kStep = 1.02;
    if (gpu.cache.fills.empty()) return {};
    const bool was_due = gpu.bus_busy_until <= now_seconds();
    TRY(publish_fills(gpu));
    if (was_due != gpu.cache.fills.empty()) set_bus_rate(gpu, gpu.bus_rate * (was_due ? 1 / kStep : kStep));
    return {};
}

// How many of the missing experts should cross the bus while the CPU computes the others. With two groups the
// bus may go on for a part of the other's turn.
static int64_t count_crossing(const ExpertService& s, const OpenCall& c, const ExpertGpu& gpu,
                              bool has_groups) {
    constexpr double kGpuSeconds = 30e-6;  // to start an upload, and to multiply after it
    const auto bytes = double(expert_bytes(c.call.experts[0]));
    const double delay_seconds = std::max(0.0, gpu.bus_busy_until - now_seconds()) + kGpuSeconds;
    const int64_t missing = std::ranges::count(c.assignments, kLocal, &Assignment::rank);
    const double cpu_seconds = bytes * s.cpu_seconds_per_byte * (has_groups ? 1.4 : 1);
    int64_t count = 0;
    while (count < missing &&
           delay_seconds + double(count + 1) * bytes / gpu.bus_rate < double(missing - count) * cpu_seconds)
        count++;
    return count;
}

struct Crossing {
    std::vector<ExpertTask> tasks;
    std::vector<int32_t> admitted;  // those that got a slot of the cache; the others use the pass's slots
};

// Chooses the experts to upload: the hottest, since the cache may want them anyway. While one group is
// served, the GPU may be using the other group's half of the pass's slots. It may be using any slot of the
// cache until the last group has posted.
static Crossing choose_crossing(ExpertService& s, OpenCall& c, const Post& post) {
    const int owner = s.groups[c.group].owner;
    ExpertGpu& gpu = s.gpus[owner];
    if (gpu.memory.ahead.empty() || c.assignments.empty()) return {};
    const bool has_groups = post.is_first != post.is_last;
    const int64_t bytes = slot_bytes(c.call.experts[0]), count = count_crossing(s, c, gpu, has_groups);
    const size_t half_bytes = gpu.memory.ahead.size() / 2 / kSlotAlignBytes * kSlotAlignBytes;
    Bytes slots = gpu.memory.ahead;
    if (has_groups) slots = slots.subspan(post.is_first ? 0 : half_bytes, half_bytes);
    std::ranges::stable_sort(c.assignments, {}, [&](const Assignment& a) {
        return std::pair(a.rank != kLocal, -s.layers[c.group].heat[a.id]);
    });
    Crossing crossing;
    for (Assignment& a : std::span(c.assignments).first(count)) {
        if (gpu.cache.layers[c.group].slot_of[a.id] || !is_pinned(gpu, *a.task.expert)) continue;
        a.task.slot = post.is_last ? admit(s, c, a.id, *a.task.expert) : nullptr;
        if (a.task.slot) {
            crossing.admitted.push_back(a.id);
        } else {
            if (std::ssize(slots) < bytes) break;
            a.task.slot = slots.data();
            slots = slots.subspan(bytes);
        }
        a.device = owner;
        a.is_done = true;
        crossing.tasks.push_back(a.task);
    }
    return crossing;
}

static Status answer_after_crossing(ExpertGpu& gpu) {
    if (!gpu.unanswered) return {};
    TRY(publish_fills(gpu, gpu.fills_since_crossing));
    answer(*gpu.device, std::exchange(gpu.unanswered, nullptr));
    return {};
}

// One worker starts the uploads and answers the other group, and then joins those that compute.
static Status run_beside_bus(ExpertService& s, OpenCall& c, const Crossing& crossing,
                             const Mailbox& mailbox) {
    ExpertGpu& gpu = s.gpus[s.groups[c.group].owner];
    Status on_bus, on_cpu;
    const auto tend_bus = [&] {
        if (!crossing.tasks.empty()) start_fill(gpu, c.group, crossing.tasks, crossing.admitted);
        on_bus = answer_after_crossing(gpu);
        gpu.fills_since_crossing = 0;
    };
    side_by_side(*s.pool, tend_bus, [&] { on_cpu = run_rounds(s, c); });
    const int64_t bytes = std::ssize(crossing.tasks) * expert_bytes(c.call.experts[0]);
    s.counts.uploaded_bytes += bytes;
    s.counts.traffic.uploaded += bytes;
    s.counts.traffic.shared_with_bus += bytes;
    for (const ExpertTask& task : crossing.tasks) {
        for (const int32_t pair : std::span(&c.pairs[task.first], task.count)) {
            c.row_of[pair] = Mailbox::kUploaded;
            mailbox.uploaded_slots[pair] = task.slot;
        }
    }
    return on_cpu.ok() ? on_bus : on_cpu;
}

Status serve_mailbox(ExpertService& s, const Post& post, bool other_group_follows) {
    const DispatchOp& op = post.op;
    const Mailbox& mailbox = op.mailbox;
    const ExpertsOp& posted = op.call;
    const int64_t pairs = posted.x.rows * posted.top_k, fallbacks = s.counts.fallbacks;
    if (std::ranges::count(std::span(mailbox.ids, pairs), -1) > 0) return damaged_router(posted.layer);
    OpenCall& c = s.routed;
    open_call(s, c,
              {.x = mailbox.x,
               .experts = posted.experts,
               .activation = posted.activation,
               .top_k = posted.top_k,
               .ids = mailbox.ids,
               .short_spans = true,
               .next_ids = op.next_ids ? mailbox.next_ids : nullptr});
    c.outputs = mailbox.host_outputs;
    group_pairs(s, c, mailbox.row_of);
    assign_ranks(c);
    offer_rows(s, c, posted.x.rows);
    count_traffic(s, c, post.is_first);
    if (s.streamer) {
        TRY(await_readers(s));
        start_reads(s, c);
    }
    ExpertGpu& owner = s.gpus[s.groups[c.group].owner];
    TRY(watch_bus(owner));
    const Crossing crossing = choose_crossing(s, c, post);
    const bool uses_bus = !crossing.tasks.empty() || owner.unanswered;
    TRY(uses_bus ? run_beside_bus(s, c, crossing, mailbox) : run_rounds(s, c));
    std::ranges::copy(c.row_of, mailbox.row_of);
    if (crossing.tasks.empty()) {
        answer(*owner.device, mailbox.answered);
    } else {
        owner.unanswered = mailbox.answered;
        TRY(watch_bus(owner));
        if (!other_group_follows || owner.cache.fills.empty()) TRY(answer_after_crossing(owner));
    }

    const int64_t taken = pairs - std::ssize(c.pairs);
    owner.pairs += taken;
    s.counts.pairs[int(owner.device->backend)] += taken;
    count_pairs(s, c, fallbacks);
    if (post.is_last) admit_hot_experts(s, c);
    c.assignments.clear();
    return {};
}

}  // namespace spillway
