// The kernel that waits for a mailbox's answer.
#include "backend/gpu/driver.h"
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/mailbox.h"

namespace spillway {

struct Awaiting {
    LaunchOrder order;
    const volatile uint32_t* answered;
    const int32_t* host_row_of;
    int pairs;
};

// One thread polls, since each read of the host's memory slows the uploads that are being waited for.
static __global__ __launch_bounds__(kWarpSize) void await_answer(const IN_PLACE Awaiting a) {
    const DependentLaunch dependency(a.order);
    dependency.await();
    int host_pairs = 0;
    ROLLED for (int pair = thread_index(); pair < a.pairs; pair += kWarpSize) host_pairs +=
        load_fresh(a.host_row_of + pair) != kTaken;
    if (warp_sum(host_pairs, kWarpSize) > 0 && thread_index() == 0) await_flag(a.answered);
}

Launch await_host(const volatile uint32_t* answered, const int32_t* host_row_of, int64_t pairs) {
    return launch_of(handle_of(await_answer), {{1}, kWarpSize},
                     Awaiting{{}, answered, host_row_of, int(pairs)});
}

}  // namespace spillway
