// The engine's thread: it takes jobs from the clients' threads, steps them, and saves prefixes in between.
#pragma once

#include "engine/api.h"
#include "server/job.h"
#include "server/live.h"

namespace spillway {

struct Totals {
    int64_t unfinished = 0, completed = 0, cancelled = 0, failed = 0;
    int64_t failed_in_a_row = 0;
    Statistics sum;
};

struct Worker {
    int64_t slots = 1;

    std::mutex mutex;  // guards the rest
    std::condition_variable woken;
    std::vector<Job*> inbox;
    bool is_closed = false;
    Totals totals;
};

// The job is finished sooner or later, even if the worker has closed, and must stay in place until then.
void worker_submit(Worker& worker, Job& job);
Totals worker_totals(Worker& worker);

// Returns once the monitor has cancelled, every job has finished and every prefix is saved. The monitor gets
// a log line for each job, without any text of the request.
void worker_run(Worker& worker, Scheduler& scheduler, Prefixes& prefixes, Live& live, const Monitor& monitor);

}  // namespace spillway
