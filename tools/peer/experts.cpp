// Times Kimi K3's routed experts in ggml: MXFP4 gate and up, SwiGLU, down.
//
//     experts cpu|cuda THREADS [EXPERTS]
//
// Prints a JSON array with one entry for each weight layout and token count. `rms` is that of the first
// output, which has the same inputs everywhere, so entries of one token count must agree on it.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

namespace {

constexpr int WIDTH = 3584, HIDDEN = 3072, CHOSEN = 16, DEFAULT_EXPERTS = 64, MAX_EXPERTS = 896;
constexpr size_t BLOCK_BYTES = 17;  // a scale byte, then 32 codes

struct Layout {
    const char* name;
    ggml_backend_buffer_type_t memory;
};

struct Weights {
    ggml_context_ptr context;
    ggml_backend_buffer_ptr buffer;
    ggml_tensor *gate, *up, *down;
};

struct Timing {
    double median_s, best_s, rms;
};

ggml_context_ptr new_context() {
    size_t bytes = 16 * ggml_tensor_overhead() + ggml_graph_overhead();
    return ggml_context_ptr(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

ggml_backend_buffer_ptr allocate(ggml_context* context, ggml_backend_buffer_type_t memory) {
    ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(context, memory));
    GGML_ASSERT(buffer && "out of memory");
    return buffer;
}

Weights random_weights(ggml_backend_buffer_type_t memory, int experts) {
    Weights w{};
    w.context = new_context();
    w.gate = ggml_new_tensor_3d(w.context.get(), GGML_TYPE_MXFP4, WIDTH, HIDDEN, experts);
    w.up = ggml_new_tensor_3d(w.context.get(), GGML_TYPE_MXFP4, WIDTH, HIDDEN, experts);
    w.down = ggml_new_tensor_3d(w.context.get(), GGML_TYPE_MXFP4, HIDDEN, WIDTH, experts);
    w.buffer = allocate(w.context.get(), memory);
    ggml_backend_buffer_set_usage(w.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    std::mt19937_64 random(1);
    std::vector<uint8_t> blocks(ggml_nbytes(w.gate));
    size_t drawn = std::min(experts, DEFAULT_EXPERTS) * w.gate->nb[2];  // the rest are copies, to save time
    for (ggml_tensor* matrix : {w.gate, w.up, w.down}) {
        for (size_t at = 0; at < drawn; at += BLOCK_BYTES) {
            uint64_t codes[] = {random(), random()};
            blocks[at] = 120 + codes[0] % 3;
            memcpy(&blocks[at + 1], codes, sizeof codes);
        }
        for (size_t at = drawn; at < blocks.size(); at += drawn)
            memcpy(&blocks[at], blocks.data(), std::min(drawn, blocks.size() - at));
        ggml_backend_tensor_set(matrix, blocks.data(), 0, blocks.size());
    }
    return w;
}

// One token takes the next experts in turn, so that none is still cached; a batch draws at random.
std::vector<int32_t> choose_experts(int experts, int tokens, int repetition) {
    std::mt19937_64 random(repetition);
    std::vector<int32_t> order(experts), ids;
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.begin() + repetition * CHOSEN % experts, order.end());
    for (int t = 0; t < tokens; t++) {
        if (tokens > 1) std::shuffle(order.begin(), order.end(), random);
        ids.insert(ids.end(), order.begin(), order.begin() + CHOSEN);
    }
    return ids;
}

void fill_normal(ggml_tensor* x) {
    std::mt19937_64 random(2);
    std::normal_distribution<float> normal;
    std::vector<float> values(ggml_nelements(x));
    for (float& v : values) v = normal(random);
    ggml_backend_tensor_set(x, values.data(), 0, ggml_nbytes(x));
}

double root_mean_square(const ggml_tensor* y) {
    std::vector<float> values(ggml_nelements(y));
    ggml_backend_tensor_get(y, values.data(), 0, ggml_nbytes(y));
    return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size());
}

// Repeats for a second and at least three times, after a warm-up in which CUDA records its graph.
Timing time_experts(ggml_backend_t backend, const Weights& w, int tokens) {
    ggml_context_ptr context = new_context();
    ggml_context* c = context.get();
    ggml_tensor* x = ggml_new_tensor_3d(c, GGML_TYPE_F32, WIDTH, 1, tokens);
    ggml_tensor* ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, CHOSEN, tokens);
    ggml_tensor* gate = ggml_mul_mat_id(c, w.gate, x, ids);
    ggml_tensor* up = ggml_mul_mat_id(c, w.up, x, ids);
    ggml_tensor* y = ggml_mul_mat_id(c, w.down, ggml_swiglu_split(c, gate, up), ids);
    ggml_cgraph* graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, y);
    ggml_backend_buffer_ptr buffer = allocate(c, ggml_backend_get_default_buffer_type(backend));
    fill_normal(x);

    int repetition = 0;
    auto run = [&] {
        std::vector<int32_t> chosen = choose_experts(int(w.gate->ne[2]), tokens, repetition++);
        ggml_backend_tensor_set(ids, chosen.data(), 0, ggml_nbytes(ids));
        auto start = std::chrono::steady_clock::now();
        ggml_status status = ggml_backend_graph_compute(backend, graph);  // waits for the device
        GGML_ASSERT(status == GGML_STATUS_SUCCESS);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    double first_s = run();
    double rms = root_mean_square(y);
    bool on_host = ggml_backend_buffer_is_host(buffer.get());
    for (double spent = on_host ? first_s : 0; spent < 0.3;) spent += run();

    std::vector<double> seconds;
    for (double spent = 0; spent < 1 || seconds.size() < 3; spent += seconds.back()) seconds.push_back(run());
    std::sort(seconds.begin(), seconds.end());
    return {.median_s = seconds[seconds.size() / 2], .best_s = seconds[0], .rms = rms};
}

// Null if the backend has no such function.
template <typename Function>
Function* extension(ggml_backend_dev_t device, const char* name) {
    void* address = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name);
    return reinterpret_cast<Function*>(address);
}

// The pool lasts as long as the process, so that no repetition pays for starting threads.
void start_threads(ggml_backend_t cpu, int threads) {
    ggml_backend_dev_t device = ggml_backend_get_device(cpu);
    ggml_threadpool_params params = ggml_threadpool_params_default(threads);
    params.poll = 100;
    auto* pool = extension<ggml_threadpool*(ggml_threadpool_params*)>(device, "ggml_threadpool_new")(&params);
    extension<void(ggml_backend_t, ggml_threadpool*)>(device, "ggml_backend_cpu_set_threadpool")(cpu, pool);
    extension<void(ggml_backend_t, int)>(device, "ggml_backend_set_n_threads")(cpu, threads);
}

std::vector<Layout> layouts(ggml_backend_dev_t device) {
    std::vector<Layout> found = {{"plain", ggml_backend_dev_buffer_type(device)}};
    using Extras = ggml_backend_buffer_type_t*(ggml_backend_dev_t);
    if (Extras* extras = extension<Extras>(device, "ggml_backend_dev_get_extra_bufts"))
        for (ggml_backend_buffer_type_t* memory = extras(device); *memory; memory++)
            if (strcmp(ggml_backend_buft_name(*memory), "CPU_REPACK") == 0)
                found.push_back({"repacked", *memory});
    return found;
}

}  // namespace

int main(int argc, char** argv) {
    std::string_view name = argc == 3 || argc == 4 ? argv[1] : "";
    int threads = argc >= 3 ? atoi(argv[2]) : 0, experts = argc == 4 ? atoi(argv[3]) : DEFAULT_EXPERTS;
    if ((name != "cpu" && name != "cuda") || threads < 1 || threads > GGML_MAX_N_THREADS ||
        experts < CHOSEN || experts > MAX_EXPERTS) {
        fprintf(stderr, "usage: experts cpu|cuda THREADS [EXPERTS]\n");
        return 2;
    }
    ggml_backend_ptr backend(ggml_backend_init_by_name(name == "cpu" ? "CPU" : "CUDA0", nullptr));
    if (!backend) {
        fprintf(stderr, "this build of ggml finds no %s device\n", argv[1]);
        return 1;
    }
    if (name == "cpu") start_threads(backend.get(), threads);

    const char* separator = "[";
    for (Layout layout : layouts(ggml_backend_get_device(backend.get()))) {
        Weights weights = random_weights(layout.memory, experts);
        for (int tokens : {1, 512}) {
            Timing t = time_experts(backend.get(), weights, tokens);
            printf(R"(%s{"backend": "%s", "layout": "%s", "tokens": %d, )", separator, argv[1], layout.name,
                   tokens);
            printf(R"("median_s": %.6g, "best_s": %.6g, "rms": %.6g})", t.median_s, t.best_s, t.rms);
            separator = ",\n ";
        }
    }
    puts("]");
}
