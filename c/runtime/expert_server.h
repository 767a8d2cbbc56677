// A rank other than 0. It runs no pass: it keeps a share of the routed experts in its VRAM and RAM, reads the
// rest from its drive, and answers rank 0's calls.
#pragma once

#include "plan/shares.h"

namespace spillway {

struct ExpertServerSettings {
    bool exact = false;
    int64_t step_rows = 0, short_rows = 0;  // the most in a call, and in one of short spans
    int64_t ram_bytes = 0;                  // for experts and calls
    int rank = 0;
    std::vector<double> shares = {};  // of every rank
    std::string heat_path = {};       // the caches start with the hot experts that are saved there, if any
};

struct ExpertServer {
    const Checkpoint* checkpoint = nullptr;  // borrowed
    int64_t short_rows = 0;
    CallSizes sizes = {};
    Mapping x, outputs;
    std::vector<int32_t> ids, guesses, span_rows;
    std::vector<float> weights;  // all zero: jobs name them, but rank 0 applies the real ones
    Status files;                // as they were last checked
    Streamer streamer;
    ExpertService service;
};

// The first so many routed layers of the model.
std::vector<ExpertGroup> routed_groups(const Model& model, bool exact, int64_t layers = INT64_MAX);

// The memory that this machine can give to experts and to calls of short_rows, if the process is to stay
// under `ram_bytes`. It uses only the first GPU that matches the CPU's arithmetic.
Status offer_memory(const Machine& machine, const Model& model, std::span<const ExpertGroup> groups,
                    const ExpertServerSettings& settings, int64_t ram_bytes, RankOffer* offer);
int expert_server_gpu(const Machine& machine, std::span<const ExpertGroup> groups, bool exact);  // or kOnHost

// Also reads this rank's share into RAM, if it fits.
Status expert_server_open(Machine& machine, const Model& model, std::vector<ExpertGroup> groups,
                          const ExpertServerSettings& settings, const Monitor& monitor, ExpertServer* server);

// After Order::call. If the experts cannot be computed, rank 0 is told why; a failure is the channel's.
Status answer_call(ExpertServer& server, RankChannel& channel);

}  // namespace spillway
