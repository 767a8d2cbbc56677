// Every op on every backend, against the CPU's exact arithmetic, which backend/ops_test.cpp holds against the
// contracts. Each runs on long spans, short ones and single rows, the last often enough to be replayed.
#include "engine/self_test.h"
#include "format/quants.h"
#include "gpu/script.h"
#include "runner.h"

namespace spillway {

struct OpCase {
    std::string name;
    std::function<void(Script&)> write;
    int64_t first_rows = 19;  // over a page for those with a cache
};

static void norms(Script& t, int64_t width) {
    const Vector gain = t.lab.vector(width), bias = t.lab.vector(width);
    t.record = [=, &t](Step& s) {
        const Tensor x = t.input(s, 3 * width, 20), gate = t.input(s, 3 * width, 9),
                     part = columns(x, width, width);
        const Tensor y = rmsnorm(s, x, gain, 0.5f);
        sigmoid_gate(s, y, gate);
        add(s, y, x, 0.25f);
        assign(s, columns(gate, 0, width), part, -2);
        for (const Tensor& result :
             {y, gate, rms(s, x, x.cols, 0.1f), layernorm(s, part, gain, bias, 0.1f), pick_outputs(s, y),
              mix_residuals(s, columns(y, 0, 2 * width), columns(gate, 0, width), gain, bias, 40)})
            t.expect(result);
    };
}

static void streams(Script& t, int64_t m, int64_t width) {
    const Vector base = t.lab.vector(m * (m + 2)), scale = t.lab.vector(3);
    t.record = [=, &t](Step& s) {
        const Tensor all = t.input(s, m * width), mix = t.input(s, m * (m + 2), 3),
                     only_pre = t.input(s, m, 3);
        const Tensor x = read_streams(s, {{}, all, mix, base, scale, 7, 1e-6f, 0.1f}, width);
        write_streams(s, all, x, mix);
        for (const Tensor& result :
             {x, mix, all, read_streams(s, {{}, all, only_pre, base, scale, 7, 1e-6f, 0.1f}, width)})
            t.expect(result);
    };
}

// As Qwen has them: a gain for each run, queries and gates that take turns, and other kinds of gate.
static void heads_and_gates(Script& t, int64_t heads, int64_t width) {
    const Vector gain = t.lab.vector(width), row_gain = t.lab.vector(heads * width);
    t.record = [=, &t](Step& s) {
        const Tensor both = t.input(s, 2 * heads * width, 5), x = t.input(s, heads * width, 3),
                     one = t.input(s, 1, 3);
        const Tensor q = rmsnorm_heads(s, both, heads, width, gain, 0.5f),
                     y = rms(s, x, width, 0.5f, row_gain);
        sigmoid_gate(s, q, both, heads);
        silu_gate(s, y, x);
        sigmoid_gate(s, x, one);
        for (const Tensor& result : {q, y, x}) t.expect(result);
    };
}

static void unmixed_streams(Script& t, int64_t m, int64_t width) {
    const Vector base = t.lab.vector(2 * m), scale = t.lab.vector(2), gain = t.lab.vector(m * width),
                 key_gain = t.lab.vector(m * width);
    t.record = [=, &t](Step& s) {
        const Tensor all = t.input(s, m * width), wide = t.input(s, m * width, 4), x = t.input(s, width),
                     mix = t.input(s, 2 * m, 3), logits = t.input(s, m, 3);
        read_streams(s, {{}, all, mix, base, scale, 0, 0.01f, 0.1f, 1.5f, 0.02f}, width, true);
        write_streams(s, all, x, mix);
        write_streams(s, all, x, logits);
        // With the streams as their own keys, no gate comes near the root's steep part.
        for (const Tensor& result :
             {mix, sum_streams(s, all, width), sum_streams(s, all, width, columns(mix, 0, m)),
              sum_streams(s, all, width, wide), gate_streams(s, {{}, wide, wide, x, gain, gain, 9, false}),
              gate_streams(s, {{}, all, wide, x, gain, key_gain, 0.1f, true})})
            t.expect(result);
    };
}

static void products(Script& t, Format format, int64_t cols, int64_t rows) {
    const Weight a = t.lab.weight(format, rows, cols),
                 b = weight_rows(t.lab.weight(format, 140, cols), 119, 21);
    const Weight table = t.lab.weight(format, Script::kVocab, cols),
                 by_head = t.lab.weight(format, 3 * 50, cols);
    t.record = [=, &t](Step& s) {
        const Tensor x = t.input(s, cols), raw = t.input(s, 3 * cols), short_heads = t.input(s, 3 * 38),
                     heads = rms(s, raw, cols, 0.1f);
        const Tensor results[] = {
            linear(s, x, a),
            linear(s, x, b),
            exact_linear(s, x, b),
            embed(s, table, 2),
            head_linear(s, heads, {by_head, 3, 13, 37}),
            head_linear_transposed(s, short_heads, {by_head, 3, 5, cols % 2 ? 13 : 32}, 6)};
        for (const Tensor& result : results) t.expect(result);
    };
}

// An embedding shows each value that a decoder gives.
static void quant_tables(Script& t) {
    std::vector<Weight> tables;
    for (const GgmlType& type : kQuantTypes)
        tables.push_back(t.lab.weight(type.format, Script::kVocab, type.format == Format::nvfp4 ? 96 : 512));
    t.record = [=, &t](Step& s) {
        for (const Weight& table : tables) t.expect(embed(s, table, 2));
    };
}

// As a GGUF file has the keys of latent attention: the heads use only the first columns of their slices.
static void wide_heads(Script& t, Format format, int64_t cols) {
    const Weight by_head = t.lab.weight(format, 3 * 40, cols);
    t.record = [=, &t](Step& s) {
        t.expect(head_linear(s, t.input(s, 3 * (cols + 6)), {by_head, 3, 0, 40}));
        t.expect(head_linear(s, t.input(s, 3 * cols), {by_head, 3, 0, 40}));
    };
}

static void mixed_experts(Script& t, Format format, Format up_format, Format down_format, int64_t width,
                          int64_t hidden) {
    auto all = std::make_shared<std::vector<Expert>>();
    while (all->size() < 5) {
        Expert& e = all->emplace_back(t.lab.expert(format, width, hidden));
        if (up_format != format) e.up = t.lab.weight(up_format, hidden, width);
        if (down_format != format) e.down = t.lab.weight(down_format, width, hidden);
    }
    const Weight router = t.lab.weight(Format::f32, 4, width);
    t.record = [=, &t](Step& s) {
        const Tensor x = rms(s, t.input(s, width), width, 0.1f);
        const Choice choice = route(s, x, router, {}, {Scoring::softmax, 2, true, 1});
        t.expect(combine_experts(s, dispatch_experts(s, x, std::span(*all).first(4), {4, 25, 5}, choice)));
        t.expect(mlp(s, x, all->back(), {}));
    };
}

static void experts(Script& t, Format format, int64_t width, int64_t hidden) {
    mixed_experts(t, format, format, format, width, hidden);
}

static void routing(Script& t, int64_t count, Routing how, bool by_token) {
    const Weight router = t.lab.weight(Format::f32, count, 9);
    const Vector bias = t.lab.vector(count);
    auto table = std::make_shared<std::vector<int64_t>>(Script::kVocab * how.top_k);
    for (size_t i = 0; i < table->size(); i++) (*table)[i] = int64_t(random_bits(5, i) % count);
    t.record = [=, &t](Step& s) {
        const Choice choice = route(s, t.input(s, 9, 2), router, bias, how,
                                    by_token ? reinterpret_cast<const uint8_t*>(table->data()) : nullptr);
        t.expect({const_cast<float*>(choice.weights), s.rows, how.top_k, how.top_k});
        t.expect(choice.ids, s.rows, how.top_k);
    };
}

static void attention(Script& t, int64_t heads, int64_t cached, int64_t width, int64_t value_width) {
    const Paged keys = declare_paged(t.state, cached, width),
                values = cached > 1 ? declare_paged(t.state, cached, width) : keys;
    const Vector frequencies = t.lab.vector(5);
    t.record = [=, &t](Step& s) {
        const Tensor q = t.input(s, heads * width, 2), k = t.input(s, cached * width),
                     v = t.input(s, cached * width);
        rope(s, q, {frequencies, width, width - 10, true});
        rope(s, k, {frequencies, width, 0, false});
        append(s, keys, k);
        if (cached > 1) append(s, values, v);
        t.expect(attend(s, q, keys, values, value_width, 3 / std::sqrt(float(width))));
    };
}

struct RisingKeys {  // that an indexer tells apart in any format
    Paged keys;
    Ring ring;
};

// Each row gets the oldest or the newest.
static Selection select_ends(Script& t, Step& s, const RisingKeys& rising, int64_t top_k, int64_t pool = 1) {
    static constexpr float kOnes[] = {1, 1}, kFirst[] = {1, 0}, kSecond[] = {0, 1}, kTurn[] = {0.003f},
                           kNoBias[8] = {};
    const Recent ones = {t.constant(s, kOnes), rising.ring};
    compress(s, {ones, ones, kNoBias, kFirst, 1e-6f, {kTurn, 2, 0, true}, rising.keys});
    const Tensor q = t.constant(s, kSecond), weights = t.whole_input(s, 1);
    const Selection selection = blank_selection(s, top_k, pool);
    select_keys(s, {selection, q, weights, rising.keys});
    return selection;
}

// Over three pools of four positions and a tail. One cached head is a latent one.
static void pooled_attention(Script& t, int64_t heads, int64_t cached, int64_t width) {
    const Paged keys = declare_paged(t.state, cached, width),
                values = cached > 1 ? declare_paged(t.state, cached, width) : keys;
    const RisingKeys rising = {declare_paged(t.state, 1, 2, 4), declare_ring(t.state, 8, 2)};
    t.record = [=, &t](Step& s) {
        const Tensor q = t.input(s, heads * width, 2), k = t.input(s, cached * width),
                     v = t.input(s, cached * width);
        const Selection selection = select_ends(t, s, rising, 3, 4);
        const float scale = 3 / std::sqrt(float(width));
        append(s, keys, k);
        if (cached > 1) append(s, values, v);
        t.expect(cached > 1
                     ? attend(s, q, keys, values, width, scale, selection)
                     : attend_sparsely(
                           s, {.q = q, .heads = heads, .cache = keys, .selection = selection, .scale = scale},
                           width));
    };
}

// A plain mean, and then a second cache of its results, which attention reads.
static void pooling(Script& t, int64_t width, int64_t ratio) {
    const Paged first = declare_paged(t.state, 1, width, ratio),
                second = declare_paged(t.state, 1, width, ratio);
    const Ring open = declare_ring(t.state, ratio - 1, width), window = declare_ring(t.state, 0, width);
    const Vector gain = t.lab.vector(width), frequencies = t.lab.vector(3);
    t.record = [=, &t](Step& s) {
        const Tensor x = t.input(s, width), q = t.input(s, width), y = blank(s, width);
        compress(s, {.values = {x, open}, .cache = first, .y = y});
        compress(s, {.values = {y},
                     .gain = gain,
                     .eps = 0.1f,
                     .rotation = {frequencies, width, 2, true},
                     .cache = second,
                     .is_pooled = true});
        for (const Paged& cache : {first, second})
            t.expect(attend_sparsely(
                s,
                {.q = q, .heads = 1, .cache = cache, .window = {x, window}, .window_rows = 1, .scale = 0.5f},
                width));
        add(s, y, x);  // since a row of zeros has no relative error
        t.expect(y);
    };
}

constexpr int64_t kUnseenHeads =
    18;  // only a matmul reads the results of so many, which may then never be stored

// As DeepSeek V4 has it: a window, and compressed rows of which an indexer may pick some.
static void sparse_attention(Script& t, int64_t heads, int64_t width, int64_t ratio, int64_t top_k) {
    const int64_t cols = (ratio == 4 ? 2 : 1) * width, window = 40;
    const Paged cache = ratio ? declare_paged(t.state, 1, width, ratio) : Paged{};
    const Ring ring = declare_ring(t.state, window - 1, width),
               open_values = declare_ring(t.state, 2 * ratio, cols),
               open_gates = declare_ring(t.state, 2 * ratio, cols);
    const RisingKeys rising = {declare_paged(t.state, 1, 2, 4), declare_ring(t.state, 8, 2)};
    const Weight by_head = t.lab.weight(top_k ? Format::fp8 : Format::bf16, heads * 64, width),
                 out = t.lab.weight(Format::bf16, 40, heads * 64);
    const Vector sinks = t.lab.vector(heads), bias = t.lab.vector(std::max<int64_t>(ratio, 1) * cols),
                 gain = t.lab.vector(width), frequencies = t.lab.vector(3);
    t.record = [=, &t](Step& s) {
        const Tensor q = t.input(s, heads * width, 2), recent = t.input(s, width), values = t.input(s, cols),
                     gates = t.input(s, cols, 4);
        const Selection selection = top_k ? select_ends(t, s, rising, top_k) : Selection{};
        if (ratio)
            compress(s, {{values, open_values},
                         {gates, open_gates},
                         bias,
                         gain,
                         1e-6f,
                         {frequencies, width, width - 6, true},
                         cache});
        SparseAttentionOp op = {{},
                                q,
                                heads,
                                cache,
                                selection,
                                {recent, ring},
                                window,
                                sinks,
                                3 / std::sqrt(float(width)),
                                ratio == 0,
                                heads != 2,
                                0.5f,
                                {frequencies, width, width - 6, true}};
        const Tensor y = attend_sparsely(s, op, width);
        if (heads == kUnseenHeads)
            t.temporary = y;
        else
            t.expect(y);
        t.expect(linear(s, head_linear(s, y, {by_head, heads, 0, 64}), out));
        if (op.sees_span) remember(s, op.window);
    };
}

static void indexer(Script& t, int64_t heads, int64_t width, int64_t top_k) {
    const Paged keys = declare_paged(t.state, 1, width);
    t.record = [=, &t](Step& s) {
        const Tensor q = t.whole_input(s, heads * width), weights = t.whole_input(s, heads),
                     k = t.whole_input(s, width);
        const Selection selection = blank_selection(s, top_k);
        append(s, keys, k);
        select_keys(s, {selection, q, weights, keys});
        t.expect(selection.rows, s.rows, top_k);
    };
}

// The first indexer has no weights, and lists candidates for the second.
static void candidates(Script& t, int64_t heads, int64_t width, int64_t pool) {
    const Paged keys = declare_paged(t.state, 1, width);
    t.record = [=, &t](Step& s) {
        const Tensor q = t.whole_input(s, heads * width), weights = t.whole_input(s, heads),
                     k = t.whole_input(s, width);
        const Selection first = blank_selection(s, 5), listed = blank_selection(s, 3, pool, 1),
                        second = blank_selection(s, 5);
        append(s, keys, k);
        select_keys(s, {first, q, {.cols = heads}, keys, listed});
        select_keys(s, {second, q, weights, keys, {}, listed});
        for (const Selection& selection : {first, listed, second})
            t.expect(selection.rows, s.rows, selection.top_k);
    };
}

// Two heads share each query and key, and a head has one decay.
static void delta_net(Script& t, int64_t dim, int64_t taps) {
    const int64_t heads = 4, width = heads * dim, dilation = 3;
    const Ring ring = declare_ring(t.state, (taps - 1) * dilation, width);
    const Recurrent state = declare_recurrent(t.state, heads, dim);
    const Vector weights = t.lab.vector(width * taps), bias = t.lab.vector(heads),
                 a_log = t.lab.vector(heads);
    t.record = [=, &t](Step& s) {
        const Tensor x = t.input(s, width), q = t.input(s, width / 2), k = t.input(s, width / 2),
                     decay = t.input(s, heads, 6), beta = t.input(s, heads, 3);
        const Tensor v = short_conv(s, x, weights, ring, dilation);
        t.expect(v);
        t.expect(delta_rule(s, {{}, q, k, v, decay, beta, bias, a_log, 0, state}));
    };
}

static void recurrence(Script& t, int64_t dim, int64_t taps, float lower_bound) {
    const int64_t heads = 2, width = heads * dim;
    const Ring ring = declare_ring(t.state, taps - 1, width);
    const Recurrent state = declare_recurrent(t.state, heads, dim);
    const Vector weights = t.lab.vector(width * taps), bias = t.lab.vector(width),
                 a_log = t.lab.vector(heads);
    t.record = [=, &t](Step& s) {
        const Tensor x = t.input(s, width), k = t.input(s, width), v = t.input(s, width),
                     decay = t.input(s, width, 12), beta = t.input(s, heads, 3);
        const Tensor before = previous(s, {x, ring});
        const Tensor q = short_conv(s, x, weights, ring);
        for (const Tensor& result :
             {before, q, delta_rule(s, {{}, q, k, v, decay, beta, bias, a_log, lower_bound, state})})
            t.expect(result);
    };
}

static std::vector<OpCase> op_cases() {
    std::vector<OpCase> cases;
    const auto add = [&](const char* name, int64_t first_rows, auto write, auto... shape) {
        cases.push_back(
            {strf("%s %zu", name, cases.size()), [=](Script& t) { write(t, shape...); }, first_rows});
    };
    for (const int64_t width : {77, 512, 2500}) add("norms", 19, norms, width);
    add("streams", 19, streams, 4, 2100);
    add("streams", 19, streams, 4, 1024);
    add("streams", 19, streams, 3, 33);
    add("streams", 19, streams, 7, 12);
    add("streams", 19, streams, kMaxStreams, 12);
    for (const Format format : kAllFormats) {
        add("products", 19, products, format, 91, 7);
        add("products", 35, products, format, 256, 70);
        add("experts", 19, experts, format, 33, 37);
    }
    add("products", 19, products, Format::f32, 4104, 5);
    add("products", 19, products, Format::bf16, 2112, 5);
    for (const Format format : {Format::f32, Format::bf16}) add("products", 19, products, format, 2048, 5);
    add("products", 19, products, Format::bf16, 2560, 5);
    add("products", 19, products, Format::mxfp4, 7168, 5);
    add("experts", 19, experts, Format::fp8, 1024, 64);
    add("products in tiles", 131, products, Format::fp8, 128, 261);
    add("products in tiles", 19, products, Format::mxfp8, 256, 37);
    for (const Format format :
         {Format::bf16, Format::fp8, Format::mxfp4, Format::q8, Format::q4, Format::mxfp8})
        add(has_nibbles(format) ? "experts in tiles" : "experts", 19, experts, format, 256, 256);
    add("products", 131, products, Format::q8, 1152, 5);
    add("products", 131, products, Format::q4, 2304, 5);
    add("experts", 131, experts, Format::fp8, 128, 128);
    add("routing", 19, routing, 701, Routing{Scoring::sigmoid, 16, true, 2.5f}, false);
    add("routing", 19, routing, 30, Routing{Scoring::sigmoid, 3, true, 1, 5, 2}, false);
    add("routing", 19, routing, 7, Routing{Scoring::softmax, 2, false, 1}, false);
    add("routing", 19, routing, 9, Routing{Scoring::sqrt_softplus, 3, true, 1.5f}, true);
    add("attention", 131, attention, 6, 2, 22, 19);
    add("attention", 131, attention, 6, 2, 64, 64);
    add("attention in tiles", 70, attention, 2, 2, 128, 128);
    add("attention", 70, attention, 3, 1, 576, 512);
    add("attention in tiles", 19, attention, 19, 1, 576, 512);
    add("sparse attention", 131, sparse_attention, 3, 21, 4, 5);
    add("sparse attention", 131, sparse_attention, 3, 20, 128, 0);
    add("sparse attention", 131, sparse_attention, 2, 64, 4, 27);
    add("sparse attention", 19, sparse_attention, 2, 64, 0, 0);
    add("sparse attention", 27, sparse_attention, 5, 512, 4, 3);
    add("sparse attention", 19, sparse_attention, kUnseenHeads, 512, 4, 0);
    add("indexer", 131, indexer, 3, 10, 100);
    add("indexer in tiles", 50, indexer, 64, 128, 37);
    add("indexer", 19, indexer, 19, 128, 5);
    add("indexer", 70, indexer, 32, 128, 5);
    add("recurrence", 41, recurrence, 128, 4, -5.0f);
    add("recurrence", 19, recurrence, 35, 3, 0.0f);
    add("recurrence", 19, recurrence, 256, 2, -5.0f);
    add("delta net", 19, delta_net, 128, 4);
    add("delta net", 19, delta_net, 9, 2);
    add("heads and gates", 19, heads_and_gates, 3, 7);
    add("heads and gates", 19, heads_and_gates, 4, 256);
    add("heads and gates", 19, heads_and_gates, 5, 600);
    add("unmixed streams", 19, unmixed_streams, 4, 1024);
    add("unmixed streams", 19, unmixed_streams, 5, 33);
    add("attention in tiles", 19, attention, 4, 2, 256, 256);
    add("pooled attention", 41, pooled_attention, 6, 2, 22);
    add("pooled attention in tiles", 27, pooled_attention, 6, 2, 256);
    add("pooled attention", 19, pooled_attention, 4, 2, 64);
    add("pooled attention", 19, pooled_attention, 3, 1, 512);
    add("pooling", 19, pooling, 20, 1);
    add("pooling", 19, pooling, 21, 2);
    add("candidates", 41, candidates, 3, 10, 3);
    add("candidates in tiles", 41, candidates, 4, 128, 8);
    add("quant tables", 19, quant_tables);
    add("quant products in tiles", 19, products, Format::q2_k, 256, 70);
    add("quant products", 131, products, Format::q8_0, 192, 7);
    add("quant products", 19, products, Format::nvfp4, 96, 37);
    add("quant heads", 19, wide_heads, Format::q8_0, 192);
    add("quant experts", 19, mixed_experts, Format::iq2_xxs, Format::q4_k, Format::q8_0, 256, 64);
    add("quant experts", 19, experts, Format::nvfp4, 64, 64);
    add("quant experts", 19, mixed_experts, Format::nvfp4, Format::nvfp4, Format::bf16, 96, 64);
    return cases;
}

static void compare(const ScriptRunner& got, const ScriptRunner& want, double tolerance) {
    int64_t stray_writes = 0;
    for (size_t i = 0; i < want.arena().size(); i++)
        stray_writes += want.arena()[i] == ScriptRunner::kGuard && got.arena()[i] != ScriptRunner::kGuard;
    CHECK(stray_writes == 0);
    for (size_t i = 0; i < want.script.results.size(); i++) {
        double worst = 0;
        for (int64_t row = 0; row < want.script.results[i].rows; row++) {
            const double off =
                error(row_of(got.script.results[i], row), doubles(want.script.results[i], row));
            worst = std::isnan(off) ? INFINITY : std::max(worst, off);
        }
        INFO("result ", i);
        CHECK(worst < tolerance);
    }
    for (size_t i = 0; i < want.script.choices.size(); i++)
        CHECK(std::ranges::equal(bytes_of(got.script.choices[i]), bytes_of(want.script.choices[i])));
}

TEST_CASE("every op gives the CPU's results on every backend, and writes nothing else") {
    std::vector<MachineSettings> machines = layer_machines();
    for (const std::string& kernels : cpu_kernel_names())
        machines.push_back({.threads = 2, .cpu_kernels = kernels});
    for (const OpCase& c : op_cases()) {
        SUBCASE(c.name.c_str())
        for (const MachineSettings& machine : machines) {
            for (const bool exact : {true, false}) {
                PlanSettings settings = {
                    .exact = true, .context = 256, .step_rows = c.first_rows + 17, .sequences = 2};
                ScriptRunner want(c.write, {.threads = 1}, settings);
                settings.exact = exact;
                ScriptRunner got(c.write, machine, settings);
                std::vector<std::vector<int64_t>> passes = {
                    {c.first_rows, 17}, {3, 16}, {5}, {1, 1}, {1}, {1}, {1}};
                if (c.name.starts_with("sparse"))
                    passes.push_back({17});  // a lone span stages its own results
                for (const std::vector<int64_t>& rows : passes) {
                    INFO(c.name, " on ", got.machine.devices[0].description, ", exact ", exact, ", pass ",
                         want.passes);
                    for (ScriptRunner* runner : {&want, &got}) runner->feed_guarded(rows, rows[0] == 5);
                    compare(got, want, exact ? 2e-5 : machine.gpus.empty() ? 5e-2 : 1.5e-2);
                }
            }
        }
    }
}

TEST_CASE("a sound GPU passes the self-test of every family") {
    for (const MachineSettings& on : layer_machines()) {
        for (const std::string name : {"kimi_k3", "glm5", "deepseek_v4", "deepseek_v41", "glm5_next", "hy_v4",
                                       "qwen3_moe", "qwen4_exp"}) {
            Model model;
            Machine machine;
            const Synthetic files(fixture(name));
            REQUIRE_OK(open_model(files.path, &model));
            REQUIRE_OK(machine_open(on, {}, &machine));
            const Monitor monitor = {
                .on_notice = [](void*, std::string_view line) { FAIL_CHECK(std::string(line)); }};
            test_gpus(machine, model.network, false, "", monitor);
            CHECK((host_of(machine) > 0 && machine.devices[0].follows_cpu));
        }
    }
}

TEST_CASE("a GPU's indexer takes 4,096 rows of a million keys within 1 GiB, to the bit" *
          doctest::test_suite("wide")) {
    constexpr int64_t kRows[] = {4096}, kContext = 1 << 20, kHeads = 32, kWidth = 128, kTopK = 2048;
    const auto write = [&](Script& t) {
        const Paged keys = declare_paged(t.state, 1, kWidth);
        const Vector frequencies = t.lab.vector(kWidth / 2);
        t.record = [=, &t](Step& s) {
            const Tensor k = t.input(s, kWidth), q = t.input(s, kHeads * kWidth),
                         weights = t.input(s, kHeads);
            rope(s, k, {frequencies, kWidth, 0, true});
            append(s, keys, k);
            const Selection selection = blank_selection(s, kTopK);
            if (s.output_rows > 0) select_keys(s, {selection, q, weights, keys});
            t.expect(selection.rows, s.rows, kTopK);
        };
    };
    for (const MachineSettings& machine : layer_machines()) {
        PlanSettings settings = {.context = kContext, .step_rows = kRows[0], .indexer_fraction = 0.5};
        ScriptRunner roomy(write, machine, settings);
        settings.indexer_fraction = double(1 << 30) / double(roomy.engine.plan.budget.vram);
        ScriptRunner tight(write, machine, settings);
        for (ScriptRunner* runner : {&roomy, &tight}) {
            for (int64_t done = kRows[0]; done < kContext; done += kRows[0])
                runner->feed(kRows, false, Outputs::none);
            runner->feed_guarded(kRows);
        }
        MESSAGE("slices: ", roomy.engine.counts.indexer_slices, " and ", tight.engine.counts.indexer_slices);
        CHECK(tight.engine.plan.score_bytes <= 1 << 30);
        CHECK(tight.engine.counts.indexer_slices > roomy.engine.counts.indexer_slices);
        CHECK(std::ranges::equal(bytes_of(tight.script.choices[0]), bytes_of(roomy.script.choices[0])));
        const std::span last_row(
            reinterpret_cast<const int32_t*>(tight.script.choices[0].data) + (kRows[0] - 1) * kTopK, kTopK);
        CHECK((std::ranges::adjacent_find(last_row, std::greater_equal()) == last_row.end() &&
               last_row.back() > kContext * 0.99));
    }
}

}  // namespace spillway
