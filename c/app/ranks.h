// Under a launcher: how rank 0 sets the other ranks up, and how they follow it. Orders and their answers are
// JSON objects. An order's "do" is one of these, and an answer may be only {"error"}.
//
//   open    find the model; the answer has digests of its config, its shards and the CPU's kernels
//   start   start the threads and the GPUs
//   offer   measure the machine; the answer is a RankOffer
//   ping    time the link
//   load    take a share of the experts; calls follow
//   stop    the answer is {"has_stopped"}
#pragma once

#include "app/app.h"
#include "bench/timing.h"

namespace spillway {

// ---- launch.cpp

// Does nothing unless a launcher has started several ranks of a command that runs a model.
Status join_cluster(App& app);
// Last of all. If a rank has been lost, this ends the job, and so the process too.
void leave_cluster(App& app, int exit_status);

// ---- ranks.cpp, on rank 0 and in this order

Status have_ranks_open(App& app, const PlanSettings& settings);
// Fails, naming the rank and the file, unless all have these weights. Chooses kernels that all can run.
Status compare_ranks(App& app, const ModelConfig& config, const Model& model, std::string* cpu_kernels);
// Replaces a plan for this machine alone.
Status plan_with_ranks(App& app, LoadedModel& loaded, Plan* plan);
Status have_ranks_load(App& app, const Plan& plan);
Status await_ranks(App& app);
// Whether all of them have.
bool stop_ranks(App& app);

// Of one plain MPI message of so many bytes to that rank, and one back.
Status time_ping_pong(App& app, int rank, int64_t out_bytes, int64_t back_bytes, Timing* timing);

// ---- other_rank.cpp

// The answer to "open", which rank 0 compares with its own.
Status describe_model(const App& app, const ModelConfig& config, const Model& model, Json* description);
// Until rank 0 has ended its command.
Status serve_rank_0(App& app);

}  // namespace spillway
