// Each op of the CPU backend, with each instruction set, against its contract written out in doubles.
#include <numeric>

#include "numeric.h"
#include "state/sequence.h"

namespace spillway {

static void run_op(const Device& cpu, const Op& op, const Batch& batch = {}) {
    cpu.table->run(cpu.self(), {&op, 1}, batch);
}

static Tensor rows_of(const Tensor& t, const Span& span) {
    return {row_of(t, span.position), span.rows, t.cols, t.stride};
}

// Calls step(span) for consecutive spans of a new sequence.
template <class Step>
static void in_spans(const StateLayout& layout, std::initializer_list<int64_t> lengths, const Step& step) {
    PagePool pool;
    REQUIRE_OK(page_pool_open(layout, 512, 4, 1, &pool));
    Sequence sequence;
    REQUIRE_OK(sequence_open(pool, &sequence));
    for (const int64_t rows : lengths) {
        Span span;
        REQUIRE_OK(sequence_extend(sequence, std::vector<int32_t>(rows), false, &span));
        step(span, Batch{{&span, 1}});
    }
}

static Doubles slice(const Tensor& t, int64_t row, int64_t index, int64_t size) {
    return doubles(columns(t, index * size, size), row);
}
static double dot(const Doubles& a, const Doubles& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

static Doubles normed(Doubles x, Vector gain, double eps) {
    const double scale = 1 / std::sqrt(dot(x, x) / double(x.size()) + eps);
    for (size_t i = 0; i < x.size(); i++) x[i] *= scale * gain[i];
    return x;
}

static Doubles softmax_mix(const Doubles& scores, const std::vector<Doubles>& values) {
    Doubles y(values[0].size());
    double total = 0;
    for (const double score : scores) total += std::exp(score);
    for (size_t i = 0; i < scores.size(); i++)
        for (size_t c = 0; c < y.size(); c++) y[c] += std::exp(scores[i]) / total * values[i][c];
    return y;
}

TEST_CASE("norms, gates and residual mixes") {
    Lab lab;
    const int64_t width = 77;
    const Tensor x = lab.random(2, 3 * width, 20), gate = lab.random(2, 3 * width, 100);
    const Vector gain = lab.vector(width), query = lab.vector(width);
    for (const Device& cpu : lab.cpus()) {
        const Tensor y = lab.poisoned(2, 3 * width), mixed = lab.poisoned(2, width);
        run_op(cpu, RmsNormOp{y, x, width, gain, 0.5f});
        CHECK(error(row_of(y, 1) + width, normed(slice(x, 1, 1, width), gain, 0.5)) < 1e-6);

        Doubles want = doubles(y, 1);
        for (int64_t c = 0; c < y.cols; c++)
            want[c] = want[c] * sigmoid(row_of(gate, 1)[c]) + 0.25 * row_of(x, 1)[c];
        run_op(cpu, GateOp{y, gate});
        run_op(cpu, ScaleOp{y, x, 0.25f, true});
        CHECK(error(row_of(y, 1), want) < 1e-6);

        run_op(cpu, MixResidualsOp{mixed, columns(x, 0, 2 * width), columns(x, 2 * width, width), gain, query,
                                   0.5f});
        Doubles scores;
        std::vector<Doubles> values;
        for (int64_t block = 0; block < 3; block++) {
            values.push_back(slice(x, 1, block, width));
            scores.push_back(dot(normed(values.back(), gain, 0.5), {query.begin(), query.end()}));
        }
        CHECK(error(row_of(mixed, 1), softmax_mix(scores, values)) < 1e-5);
    }
}

TEST_CASE("streams are summed through gates, and get a value by their agreement with its keys") {
    Lab lab;
    const int64_t m = 3, width = 300;
    const Tensor streams = lab.random(1, m * width), other = lab.random(1, m * width, 4),
                 value = lab.random(1, width);
    const Vector gain = lab.vector(m * width), key_gain = lab.vector(m * width);
    for (const Device& cpu : lab.cpus()) {
        const Tensor sum = lab.poisoned(1, width), gated = lab.poisoned(1, m * width);
        run_op(cpu, SumStreamsOp{sum, streams, other});
        Doubles want(width);
        for (int64_t i = 0; i < m * width; i++) want[i % width] += streams.data[i] * sigmoid(other.data[i]);
        CHECK(error(sum.data, want) < 1e-6);

        run_op(cpu, GateStreamsOp{gated, streams, other, value, gain, key_gain, 0.5f, false});
        for (int64_t j = 0; j < m; j++) {
            const double a = dot(normed(slice(streams, 0, j, width), gain.subspan(j * width), 0.5),
                                 normed(slice(other, 0, j, width), key_gain.subspan(j * width), 0.5)) /
                             std::sqrt(width);
            want = doubles(value, 0);
            for (double& v : want) v *= sigmoid(std::copysign(std::sqrt(std::abs(a)), a));
            CHECK(error(gated.data + j * width, want) < 1e-5);
        }
    }
}

TEST_CASE("embeddings and per-head products, in every format") {
    Lab lab;
    const int64_t heads = 3, head_rows = 11, first = 4, rows = 7, cols = 90;
    const Tensor x = lab.random(50, heads * cols);
    for (const Format format : kAllFormats) {
        const Weight w = lab.weight(format, heads * head_rows, cols),
                     last = weight_rows(w, 2 * head_rows + first, rows);
        for (const Device& cpu : lab.cpus()) {
            const Tensor y = lab.poisoned(50, heads * rows), back = lab.poisoned(50, heads * cols),
                         one = lab.poisoned(1, cols);
            run_op(cpu, HeadMatmulOp{y, x, w, heads, first, rows, false, true});
            CHECK(error(row_of(y, 49) + 2 * rows, reference_product(last, slice(x, 49, 2, cols))) < 1e-5);

            run_op(cpu, HeadMatmulOp{back, y, w, heads, first, rows, true, true});
            Doubles want(cols);
            for (int64_t i = 0; i < rows * cols; i++)
                want[i % cols] += row_of(y, 49)[2 * rows + i / cols] * weight_at(last, i / cols, i % cols);
            CHECK(error(row_of(back, 49) + 2 * cols, want) < 1e-5);

            const int32_t token = 5;
            run_op(cpu, EmbedOp{one, w, 2}, {{}, {&token, 1}});
            for (int64_t c = 0; c < cols; c++) REQUIRE(one.data[c] == 2 * weight_at(w, token, c));
        }
    }
}

TEST_CASE("routing chooses by biased score, weighs without the bias, and breaks ties towards the lower id") {
    Lab lab;
    float logits[2][5] = {{1, 0, 1, 1, -1}, {0, 1, NAN, 0, 0}};
    const float bias[] = {0, 0, 0, 0, 9};
    for (const Device& cpu : lab.cpus()) {
        std::vector<int32_t> ids(6);
        float weights[6];
        run_op(cpu, RouteOp{ids.data(), weights, {logits[0], 2, 5, 5}, bias, {Scoring::sigmoid, 3, true, 2}});
        CHECK(ids == std::vector<int32_t>{4, 0, 2, -1, -1, -1});
        const double total = (sigmoid(-1) + 2 * sigmoid(1)) / 2;
        CHECK(error(weights, {sigmoid(-1) / total, sigmoid(1) / total, sigmoid(1) / total}) < 1e-6);

        run_op(cpu, RouteOp{ids.data(), weights, {logits[0], 1, 5, 5}, {}, {Scoring::softmax, 1, false, 1}});
        CHECK(error(weights, {M_E / (3 * M_E + 1 + 1 / M_E)}) < 1e-6);
    }
}

TEST_CASE("routing keeps to the best groups, or to the token's table") {
    Lab lab;
    float logits[] = {9, -9, 1, 2, 0, 0};  // the best expert is not in the best pair
    const int64_t table[2][2] = {{5, 5}, {0, 6}};
    const int32_t tokens[] = {0, 1};
    std::vector<int32_t> ids(4);
    float weights[4];
    const Device cpu = std::move(lab.cpus()[0]);
    run_op(cpu, RouteOp{ids.data(), weights, {logits, 1, 6, 6}, {}, {Scoring::sigmoid, 2, true, 1, 3, 1}});
    CHECK((ids[0] == 3 && ids[1] == 2));
    const Routing by_token = {Scoring::sqrt_softplus, 2, false, 1};
    run_op(cpu,
           RouteOp{
               ids.data(), weights, {logits, 2, 6, 0}, {}, by_token, reinterpret_cast<const uint8_t*>(table)},
           {{}, tokens});
    CHECK(ids == std::vector<int32_t>{5, 5, -1, -1});
    CHECK(error(weights, {std::sqrt(M_LN2), std::sqrt(M_LN2)}) < 1e-6);
}

// Whole numbers make every score exact, and ties common.
TEST_CASE("the indexer picks the best keys, the lower on a tie, however its scores are sliced") {
    Lab lab;
    const int64_t length = 300, heads = 3, width = 10, top_k = 7, stride = 512;
    const Tensor q = lab.random(length, heads * width, 2), weights = lab.random(length, heads, 2),
                 keys = lab.random(length, width, 2);
    for (const Tensor& t : {q, weights, keys})
        for (int64_t i = 0; i < t.rows * t.cols; i++)
            row_of(t, i / t.cols)[i % t.cols] = std::round(row_of(t, i / t.cols)[i % t.cols]);
    std::vector<int32_t> want(length * top_k);
    for (int64_t t = 0; t < length; t++) {
        Doubles scores(t + 1);
        for (int64_t i = 0; i < (t + 1) * heads; i++)
            scores[i / heads] += row_of(weights, t)[i % heads] *
                                 std::max(0.0, dot(slice(q, t, i % heads, width), doubles(keys, i / heads)));
        std::vector<int32_t> order(t + 1);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater(), [&](int32_t s) { return scores[s]; });
        order.resize(std::min(t + 1, top_k));
        std::ranges::sort(order);
        std::ranges::copy(order, &want[t * top_k]);
    }
    StateLayout layout;
    const Paged cache = declare_paged(layout, 1, width);
    for (const Device& cpu : lab.cpus()) {
        for (const int64_t slice_rows : {1, 37, 300}) {
            std::vector<int32_t> got(length * top_k);
            std::vector<uint8_t> gathered(length * width * 2);
            std::vector<float> scores(slice_rows * stride);
            in_spans(layout, {3, 280, 16, 1}, [&](const Span& span, Batch batch) {
                batch.indexer = {gathered.data(), scores.data(), slice_rows, stride};
                run_op(cpu, AppendOp{rows_of(keys, span), cache}, batch);
                run_op(cpu,
                       IndexerOp{{&got[span.position * top_k], top_k},
                                 rows_of(q, span),
                                 rows_of(weights, span),
                                 cache},
                       batch);
            });
            CHECK((got == want));
        }
    }
}

TEST_CASE("sparse attention joins a window, selected rows and a sink") {
    Lab lab;
    const int64_t length = 200, heads = 3, width = 20, window = 150, top_k = 2;
    const Tensor q = lab.random(length, heads * width, 3), recent = lab.random(length, width),
                 cached = lab.random(length, width);
    const Vector sinks = lab.vector(heads);
    std::vector<int32_t> chosen;
    for (int32_t t = 0; t < length; t++) chosen.insert(chosen.end(), {t / 2, t});
    StateLayout layout = {Format::f32};
    const Paged cache = declare_paged(layout, 1, width);
    const Ring ring = declare_ring(layout, window - 1, width);
    for (const Device& cpu : lab.cpus()) {
        const Tensor y = lab.poisoned(length, heads * width);
        in_spans(layout, {1, 170, 28, 1}, [&](const Span& span, const Batch& batch) {
            const Recent both = {rows_of(recent, span), ring};
            run_op(cpu, AppendOp{rows_of(cached, span), cache}, batch);
            run_op(cpu,
                   SparseAttentionOp{rows_of(y, span),
                                     rows_of(q, span),
                                     heads,
                                     cache,
                                     {&chosen[span.position * top_k], top_k},
                                     both,
                                     window,
                                     sinks,
                                     0.7f},
                   batch);
            run_op(cpu, RememberOp{both}, batch);
        });
        for (const int64_t t : {1, 149, 150, 171, 199}) {
            std::vector<Doubles> values = {doubles(cached, t / 2), doubles(cached, t)};
            for (int64_t s = std::max<int64_t>(0, t - window + 1); s <= t; s++)
                values.push_back(doubles(recent, s));
            Doubles scores(values.size());
            for (size_t i = 0; i < values.size(); i++)
                scores[i] = 0.7 * dot(slice(q, t, 2, width), values[i]);
            scores.push_back(sinks[2]);
            values.emplace_back(width);
            CHECK(error(row_of(y, t) + 2 * width, softmax_mix(scores, values)) < 1e-5);
        }
    }
}

TEST_CASE("attention over several pages, with shared heads and values narrower than keys") {
    Lab lab;
    const int64_t length = 2 * kPageRows + 20, heads = 6, cached = 2, width = 22, value_width = 19;
    const Tensor q = lab.random(length, heads * width, 3), kv = lab.random(length, cached * width);
    for (const Format format : {Format::f32, Format::f16}) {
        StateLayout layout = {format};
        const Paged cache = declare_paged(layout, cached, width);
        for (const Device& cpu : lab.cpus()) {
            const Tensor y = lab.poisoned(length, heads * value_width);
            in_spans(layout, {1, 150, length - 152, 1}, [&](const Span& span, const Batch& batch) {
                run_op(cpu, AppendOp{rows_of(kv, span), cache}, batch);
                run_op(cpu, AttentionOp{rows_of(y, span), rows_of(q, span), cache, cache, 0.7f}, batch);
            });
            for (const int64_t t : {int64_t(0), kPageRows - 1, kPageRows, length - 2, length - 1}) {
                const int64_t head = t % heads;
                Doubles scores;
                std::vector<Doubles> values;
                for (int64_t s = 0; s <= t; s++) {
                    values.push_back(slice(kv, s, head / (heads / cached), width));
                    scores.push_back(0.7 * dot(slice(q, t, head, width), values.back()));
                    values.back().resize(value_width);
                }
                CHECK(error(row_of(y, t) + head * value_width, softmax_mix(scores, values)) <
                      (format == Format::f32 ? 1e-5 : 2e-3));
            }
        }
    }
}

TEST_CASE("rope turns split halves by the position") {
    Lab lab;
    const float frequencies[] = {1, 0.01f};
    float x[] = {9, 9, 9, 9, 1, 0, 0, 2};
    const Span span = {.rows = 1, .position = 3};
    run_op(lab.cpus()[0], RopeOp{{x, 1, 8, 8}, {frequencies, 4, 0, false}}, {{&span, 1}});
    CHECK(error(x + 4, {std::cos(3), -2 * std::sin(0.03), std::sin(3), 2 * std::cos(0.03)}) < 1e-6);
}

TEST_CASE("the short convolution remembers across spans") {
    Lab lab;
    const int64_t channels = 531, taps = 4, length = 12;
    const Tensor x = lab.random(length, channels);
    const Vector w = lab.vector(channels * taps);
    StateLayout layout;
    const Ring ring = declare_ring(layout, taps - 1, channels);
    for (const Device& cpu : lab.cpus()) {
        const Tensor y = lab.poisoned(length, channels);
        in_spans(layout, {2, 1, 7, 2}, [&](const Span& span, const Batch& batch) {
            run_op(cpu, ShortConvOp{rows_of(y, span), {rows_of(x, span), ring}, w}, batch);
            run_op(cpu, RememberOp{{rows_of(x, span), ring}}, batch);
        });
        for (int64_t t = 0; t < length; t++) {
            Doubles want(channels);
            for (int64_t c = 0; c < channels; c++) {
                for (int64_t j = std::max<int64_t>(0, 3 - t); j < taps; j++)
                    want[c] += w[c * taps + j] * row_of(x, t - 3 + j)[c];
                want[c] *= sigmoid(want[c]);
            }
            CHECK(error(row_of(y, t), want) < 1e-6);
        }
    }
}

// One position of one head; s is [key, value].
static Doubles reference_delta_rule(const DeltaRuleOp& op, int64_t t, int64_t head, Doubles& s) {
    const int64_t d = op.state.dim;
    const Doubles q = slice(op.q, t, head, d), k = slice(op.k, t, head, d), z = slice(op.decay, t, head, d);
    const double q_scale = 1 / std::sqrt((dot(q, q) + 1e-6) * double(d)),
                 k_scale = 1 / std::sqrt(dot(k, k) + 1e-6);
    Doubles u = slice(op.v, t, head, d), y(d);
    for (int64_t j = 0; j < d; j++) {
        const double rate = std::exp(double(op.a_log[head])), biased = z[j] + op.decay_bias[head * d + j];
        const double g = op.lower_bound != 0 ? op.lower_bound * sigmoid(rate * biased)
                                             : -rate * std::log1p(std::exp(biased));
        for (int64_t c = 0; c < d; c++) u[c] -= (s[j * d + c] *= std::exp(g)) * k[j] * k_scale;
    }
    for (int64_t i = 0; i < d * d; i++) {
        s[i] += k[i / d] * k_scale * sigmoid(row_of(op.beta, t)[head]) * u[i % d];
        y[i % d] += s[i] * q[i / d] * q_scale;
    }
    return y;
}

TEST_CASE("the delta rule, in chunks and in single steps, with decays from none to total") {
    Lab lab;
    const int64_t heads = 2, d = 70, length = 64;
    StateLayout layout;
    DeltaRuleOp whole = {{},
                         lab.random(length, heads * d),
                         lab.random(length, heads * d),
                         lab.random(length, heads * d),
                         lab.random(length, heads * d, 40),
                         lab.random(length, heads, 3),
                         lab.vector(heads * d),
                         lab.vector(heads),
                         0,
                         declare_recurrent(layout, heads, d)};
    for (int64_t t = 0; t < length; t++)
        std::fill_n(row_of(whole.decay, t) + d, d / 2, -6.0f);  // long memory
    for (const float lower_bound : {-5.0f, 0.0f}) {
        whole.lower_bound = lower_bound;
        for (const Device& cpu : lab.cpus()) {
            whole.y = lab.poisoned(length, heads * d);
            in_spans(layout, {3, 41, 1, 19}, [&](const Span& span, const Batch& batch) {
                DeltaRuleOp op = whole;
                for (Tensor* t : {&op.y, &op.q, &op.k, &op.v, &op.decay, &op.beta}) *t = rows_of(*t, span);
                run_op(cpu, op, batch);
            });
            Doubles state(d * d);
            for (int64_t t = 0; t < length; t++)
                REQUIRE(error(row_of(whole.y, t) + d, reference_delta_rule(whole, t, 1, state)) < 1e-5);
        }
    }
}

}  // namespace spillway
