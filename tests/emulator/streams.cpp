// Streams and events. Work runs within the call that queues it, or else within any later call of these.
#include <cuda_runtime.h>

#include <deque>
#include <list>
#include <memory>
#include <mutex>

namespace emulator {

struct Stream {
    std::deque<Work> queue;
    cudaGraph_t recording = nullptr;
};

struct Event {
    std::shared_ptr<bool> is_reached = std::make_shared<bool>(true);  // as it was last recorded
};

static std::mutex mutex;
static std::list<Stream> streams;

static void run_what_can_run() {
    for (bool has_run = true; has_run;) {
        has_run = false;
        for (Stream& stream : streams) {
            for (; !stream.queue.empty() && stream.queue.front()(); stream.queue.pop_front()) has_run = true;
        }
    }
}

void enqueue(Stream* stream, Work work) {
    const std::scoped_lock lock(mutex);
    if (stream->recording) return stream->recording->push_back(std::move(work));
    stream->queue.push_back(std::move(work));
    if (stream->queue.size() == 1) run_what_can_run();
}

template <class IsDone>
static cudaError_t query(const IsDone& is_done) {
    const std::scoped_lock lock(mutex);
    run_what_can_run();
    return is_done() ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    streams.remove_if([&](const Stream& other) { return &other == stream; });
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return query([&] { return stream->queue.empty(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int) {
    enqueue(stream, [is_reached = event->is_reached] { return *is_reached; });
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    stream->recording = new std::vector<Work>;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    *graph = std::exchange(stream->recording, nullptr);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
    *event = new Event;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->is_reached = std::make_shared<bool>(false);
    enqueue(stream, [is_reached = event->is_reached] {
        *is_reached = true;
        return true;
    });
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return query([&] { return *event->is_reached; });
}
