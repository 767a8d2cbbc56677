#include "server/worker.h"

namespace spillway {

void worker_submit(Worker& worker, Job& job) {
    const std::lock_guard lock(worker.mutex);
    if (worker.is_closed) {
        job.request.status = cancelled();
        return job_finish(job);
    }
    worker.totals.unfinished++;
    worker.inbox.push_back(&job);
    worker.woken.notify_one();
}

Totals worker_totals(Worker& worker) {
    const std::lock_guard lock(worker.mutex);
    return worker.totals;
}

static void count(Totals& totals, const Job& job) {
    const Status& status = job.request.status;
    const Statistics& s = job.request.statistics;
    totals.unfinished--;
    (status.ok()                            ? totals.completed
     : status.outcome == Outcome::cancelled ? totals.cancelled
                                            : totals.failed)++;
    if (status.outcome != Outcome::cancelled && !job.grammar_failed)
        totals.failed_in_a_row = status.ok() ? 0 : totals.failed_in_a_row + 1;
    if (s.generated_tokens == 0) return;  // then it is not known how much of the prompt was read
    totals.sum.prompt_tokens += s.prompt_tokens;
    totals.sum.cached_tokens += s.cached_tokens;
    totals.sum.generated_tokens += s.generated_tokens;
    totals.sum.prefill_seconds += s.prefill_seconds;
    totals.sum.decode_seconds += s.decode_seconds;
}

static void end_job(Worker& worker, const Monitor& monitor, Job& job) {
    const Request& request = job.request;
    notice(monitor, request.status.ok()  ? summarise(request.statistics)
                    : job.grammar_failed ? "a request's grammar could not be enforced"
                                         : "a request ended early: " + request.status.message);
    const std::lock_guard lock(worker.mutex);
    count(worker.totals, job);
    job_finish(job);
}

// Closes the inbox if the monitor has cancelled.
static std::vector<Job*> take_inbox(Worker& worker, const Monitor& monitor, bool is_idle) {
    std::unique_lock lock(worker.mutex);
    if (is_idle)
        worker.woken.wait_for(lock, std::chrono::milliseconds(100), [&] { return !worker.inbox.empty(); });
    worker.is_closed = is_cancelled(monitor);
    return std::exchange(worker.inbox, {});
}

void worker_run(Worker& worker, Scheduler& scheduler, Prefixes& prefixes, Live& live,
                const Monitor& monitor) {
    for (bool is_busy = false, is_saving = false; is_busy || !worker.is_closed;) {
        if (!is_busy && is_saving) prefixes_wait(prefixes);
        for (Job* job : take_inbox(worker, monitor, !is_busy && !is_saving)) {
            job->generated_tokens = &live.step_tokens;
            job->on_finish = [&, job] { end_job(worker, monitor, *job); };
            job->request.status = scheduler_submit(scheduler, job->request);
            if (!job->request.status.ok()) end_job(worker, monitor, *job);
        }
        live_begin_step(live);
        is_busy = scheduler_step(scheduler);
        live_end_step(live, is_busy);
        is_saving = prefixes_save_some(prefixes);
    }
    prefixes_save_all(prefixes);
}

}  // namespace spillway
