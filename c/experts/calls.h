// What the expert service's own files share.
#pragma once

#include "experts/service.h"

namespace spillway {

constexpr int kMaxFailures = 3;  // in a row; then a GPU without layers is dropped

inline bool is_available(const ExpertGpu& gpu) { return gpu.device && gpu.failures < kMaxFailures; }
inline bool is_pinned(const ExpertGpu& gpu, const Expert& e) { return any_holds(gpu.pinned, e.gate.codes); }

// Updates a cost estimate. Page faults and other programs only ever slow a job down, and a CPU that seems
// slow gets less work to be measured by, so a slow sample is capped.
inline void learn(double& cost, double sample, double weight) {
    constexpr double kMostGrowth = 2;
    cost += weight * (std::min(sample, kMostGrowth * cost) - cost);
}

inline void set_bus_rate(ExpertGpu& gpu, double rate) {
    constexpr double kLeastShare = 0.4;
    gpu.bus_rate = std::clamp(rate, kLeastShare * gpu.peak_bus_rate, gpu.peak_bus_rate);
}

// Whether its traffic is counted.
inline bool is_decoding(const OpenCall& c) { return c.call.short_spans && c.call.ids; }

int64_t next_routed_group(const ExpertService& s, int64_t group);  // of the same pass, or -1

// Where the expert was uploaded ahead of this call, or null.
inline uint8_t* ahead_slot(const ExpertGpu& gpu, const OpenCall& c, int32_t id) {
    return !c.call.short_spans && gpu.ahead_group == c.group ? gpu.ahead_slot_of[id] : nullptr;
}

bool is_in_vram(const ExpertService& s, int64_t group, int32_t id);

inline bool has_work_left(const OpenCall& c) {
    return !std::ranges::all_of(c.assignments, &Assignment::is_done);
}

// setup.cpp. A fixed shuffle of the ids. The shares of GPUs and ranks are runs of it, since neighbouring ids
// may be alike in popularity.
std::vector<int32_t> shuffled_ids(const ExpertGroup& group);

// service.cpp
void open_call(ExpertService& s, OpenCall& c, const ExpertCall& call);
// Gives each pair that has no row of the outputs yet the next one.
void number_rows(OpenCall& c, std::span<const int32_t> pairs, int64_t& next_row);
// Computes some of the assignments that are not done yet, after waiting for their reads if need be.
Status run_next_round(ExpertService& s, OpenCall& c);
// Computes all of them, and takes in what other ranks compute.
Status run_rounds(ExpertService& s, OpenCall& c);
void count_pairs(ExpertService& s, const OpenCall& c, int64_t fallbacks_before);

// assign.cpp
// Groups the pairs by expert, and adds their heat. With `row_of`, those where it is -1 get no assignment.
void group_pairs(ExpertService& s, OpenCall& c, const int32_t* row_of = nullptr);
void assign_devices(ExpertService& s, OpenCall& c);
double expected_cpu_seconds(const ExpertService& s, const ExpertTask& task);
void learn_cpu_cost(ExpertService& s, std::span<const ExpertTask> tasks, double seconds);

// After a long call that the CPU and the bus shared, and in which the bus ended `late_seconds` after the CPU.
void learn_bus_rate(ExpertGpu& gpu, int64_t bytes, double seconds, double late_seconds);

// remote.cpp. If a rank fails or does not answer in time, it is lost, and its unanswered assignments return
// to this rank. assign_ranks gives each of the CPU's assignments to the rank that owns the expert.
void assign_ranks(OpenCall& c);
// Call it once the host has so many of the call's rows of x, and their choices.
void offer_rows(ExpertService& s, OpenCall& c, int64_t ready_rows);
bool expects_replies(const ExpertService& s);
// Receives what has arrived, and sends each rank that owes nothing the rows that it has not had. Only the
// time during which this rank `is_idle` counts towards the others' timeout.
void poll_ranks(ExpertService& s, OpenCall& c, bool is_idle);
void drop_replies(ExpertService& s, OpenCall& c);

// residency.cpp
// Sets the task's slot on that GPU: where it has the expert, or else where it will keep it, or else none.
void find_slot(ExpertService& s, const OpenCall& c, int gpu, Assignment& a);
// An empty slot of the layer's own GPU, or else that of a much colder expert, or null. The GPU must have
// finished with the slots of experts that the call has not chosen.
uint8_t* admit(ExpertService& s, const OpenCall& c, int32_t id, const Expert& at_hand);
// Starts these uploads; `ids` are those of the experts that were admitted.
void start_fill(ExpertGpu& gpu, int64_t group, std::span<const ExpertTask> tasks, std::vector<int32_t> ids);
// Lets the mailboxes use the experts whose uploads have ended, after waiting until at most `most_open` have
// not.
Status publish_fills(ExpertGpu& gpu, int64_t most_open = INT64_MAX);
// After a short call: starts to upload what the CPU has computed, if that has become hot.
void admit_hot_experts(ExpertService& s, const OpenCall& c);
// A long step is bound by the bus, which would idle during attention. So this starts to upload some of the
// group's experts before its router has run.
void upload_ahead(ExpertService& s, int64_t group);

// streamer.cpp. A call's reads start when it begins. Each round then marks some assignments ready, with their
// experts in a GPU or at hand, and waits for the drives if need be. No job may still be reading the RAM.
void start_reads(ExpertService& s, OpenCall& c);
Status gather_ready(ExpertService& s, OpenCall& c);
// The expert where it lies in RAM, until the next call begins; null if that would need a read.
const Expert* expert_at_hand(ExpertService& s, int64_t group, int32_t id);

}  // namespace spillway
