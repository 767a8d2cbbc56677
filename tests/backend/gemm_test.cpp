// The CPU's GEMMs for long spans, beside its ordered kernels.
#include "backend/amx_model.h"
#include "backend/cpu/cpu.h"
#include "numeric.h"

namespace spillway {

// Calls check(cpu) with each instruction set that runs here, and with the model of AMX wherever that runs.
template <class Check>
static void on_every_cpu(Pool& pool, const Check& check) {
    std::vector<Kernels> all;
    for (const Kernels* kernels : usable_kernels()) {
        all.push_back(*kernels);
#ifdef __x86_64__
        if (kernels->name == kAvx512Bf16Kernels.name) all.push_back(modelled_amx_kernels());
#endif
    }
    for (const Kernels& kernels : all) {
        INFO(std::string(kernels.name));
        Cpu cpu = {pool, kernels};
        REQUIRE_OK(map_memory(kScratchBytes, &cpu.scratch));
        check(cpu);
    }
}

static std::vector<int32_t> rows_of_spans(std::initializer_list<int32_t> spans) {
    std::vector<int32_t> span_rows;
    for (const int32_t rows : spans) span_rows.insert(span_rows.end(), rows, rows);
    return span_rows;
}

static Tensor product(Lab& lab, const Cpu& cpu, const Tensor& x, const Weight& w, bool exact,
                      std::span<const int32_t> span_rows) {
    const Tensor y = lab.poisoned(x.rows, w.rows);
    run(cpu, {.span_rows = span_rows}, MatmulOp{.x = x, .y = {y}, .w = {w}, .matrices = 1, .exact = exact});
    return y;
}

static Tensor some_rows(const Tensor& t, int64_t first, int64_t count) {
    return {row_of(t, first), count, t.cols, t.stride};
}

static bool same_rows(const Tensor& a, const Tensor& b) {
    for (int64_t row = 0; row < a.rows; row++)
        if (!same_bits(row_of(a, row), row_of(b, row), a.cols)) return false;
    return true;
}

TEST_CASE("a GEMM rounds no weight, in any format, row or column") {
    Lab lab;
    constexpr int64_t kRows = 135, kCols = 302;
    const Tensor x = lab.poisoned(kCols, kCols);
    for (int64_t i = 0; i < kCols * kCols; i++)
        row_of(x, i / kCols)[i % kCols] = i / kCols == i % kCols ? 127 : 0;
    for (const Format format : kAllFormats) {
        const Weight w = weight_rows(lab.weight(format, kRows + 3, kCols), 3, kRows);
        on_every_cpu(lab.pool, [&](const Cpu& cpu) {
            for (const bool exact : {false, true}) {
                const Tensor y = product(lab, cpu, x, w, exact, rows_of_spans({kCols}));
                int64_t wrong = 0;
                for (int64_t i = 0; i < kRows * kCols; i++) {
                    const double want = 127.0 * weight_at(w, i / kCols, i % kCols);
                    wrong += !(std::abs(row_of(y, i % kCols)[i / kCols] - want) <= 0x1p-22 * std::abs(want));
                }
                CHECK_MESSAGE(wrong == 0, "format ", int(format), ", exact ", exact);
            }
        });
    }
}

TEST_CASE("a GEMM's MXFP4 scale bytes 0 and 255 mean 0 and infinity") {
    Lab lab;
    constexpr int64_t kTokens = 64, kRows = 256;
    const std::vector<uint8_t> codes(kRows * 16, 0x11);  // all halves
    std::vector<uint8_t> scales(kRows, 127);
    scales[0] = 0;
    scales[1] = 255;
    const Tensor x = lab.poisoned(kTokens, 32);
    for (int64_t row = 0; row < kTokens; row++) std::fill_n(row_of(x, row), 32, 127.0f);
    on_every_cpu(lab.pool, [&](const Cpu& cpu) {
        const Tensor y = product(lab, cpu, x, {Format::mxfp4, codes.data(), scales.data(), kRows, 32}, false,
                                 rows_of_spans({kTokens}));
        CHECK(doubles(columns(y, 0, 3), kTokens - 1) == Doubles{0, INFINITY, 16 * 127});
    });
}

// One thread takes the first shapes in several slabs, and in several bands.
TEST_CASE(
    "a GEMM matches the scalar reference, with bits that depend neither on the threads nor on the nodes") {
    Lab lab(1);
    Pool three_nodes;
    REQUIRE_OK(pool_start(three_nodes, 3, {.nodes = {0, 0, 0}}));
    const int64_t shapes[][3] = {{49, 9000, 35}, {250, 1100, 330}, {65, 37, 65}, {300, 96, 32}};
    for (const Format format : kAllFormats) {
        for (const auto& shape : shapes) {
            const int64_t tokens = shape[0], cols = shape[1], rows = shape[2];
            INFO("format ", int(format), ", shape ", tokens, " ", cols, " ", rows);
            const Tensor x = lab.random(tokens, cols);
            const Weight w = lab.weight(format, rows, cols);
            const std::vector<int32_t> span_rows = rows_of_spans({int32_t(tokens)});
            const Doubles first = reference_product(w, doubles(x, 0)),
                          last = reference_product(w, doubles(x, tokens - 1));
            on_every_cpu(lab.pool, [&](Cpu& cpu) {
                const Tensor y = product(lab, cpu, x, w, false, span_rows);
                CHECK(std::max(error(y.data, first), error(row_of(y, x.rows - 1), last)) < 6e-3);
                CHECK(std::isnan(y.data[y.cols]));  // the gap between rows
                CHECK(same_rows(y, product(lab, {three_nodes, cpu.kernels, std::move(cpu.scratch)}, x, w,
                                           false, span_rows)));
            });
        }
    }
}

TEST_CASE("a span has the bits that it would have alone, in matmuls and in experts") {
    Lab lab;
    const std::vector<int32_t> span_rows = rows_of_spans({3, 70, 16, 17, 1});
    const Tensor x = lab.random(std::ssize(span_rows), 160);
    for (const Format format : {Format::mxfp4, Format::fp8}) {
        const Expert experts[] = {lab.expert(format, 160, 64), lab.expert(format, 160, 64)};
        // Every token chooses both experts.
        const auto run_experts = [&](const Cpu& cpu, const Tensor& rows, std::span<const int32_t> spans) {
            const auto count = int32_t(rows.rows);
            std::vector<int32_t> pairs(2 * count);
            for (int32_t i = 0; i < 2 * count; i++) pairs[i] = 2 * (i % count) + i / count;
            const ExpertTask tasks[] = {{experts, 0, count}, {experts + 1, count, count}};
            const Tensor outputs = lab.poisoned(2 * count, rows.cols);
            run_job(cpu, {.x = rows,
                          .top_k = 2,
                          .pairs = pairs.data(),
                          .tasks = tasks,
                          .outputs = outputs,
                          .span_rows = spans,
                          .layer_experts = 2});
            return some_rows(outputs, count, count);
        };
        const auto run_matmul = [&](const Cpu& cpu, const Tensor& rows, std::span<const int32_t> spans) {
            return product(lab, cpu, rows, experts[0].up, false, spans);
        };
        const auto check = [&](const Cpu& cpu, const auto& compute) {
            const Tensor together = compute(cpu, x, span_rows), ordered = compute(cpu, x, {});
            for (int64_t first = 0; first < x.rows; first += span_rows[first]) {
                const int64_t rows = span_rows[first];
                const Tensor alone =
                    compute(cpu, some_rows(x, first, rows), std::span(span_rows).subspan(first, rows));
                CHECK(same_rows(alone, some_rows(together, first, rows)));
                if (rows <= kShortSpanRows) CHECK(same_rows(alone, some_rows(ordered, first, rows)));
                CHECK(error(alone.data, doubles(ordered, first)) < 3e-2);
            }
            CHECK_FALSE(same_rows(together, ordered));  // so the GEMM ran
        };
        on_every_cpu(lab.pool, [&](const Cpu& cpu) {
            check(cpu, run_matmul);
            check(cpu, run_experts);
        });
    }
}

}  // namespace spillway
