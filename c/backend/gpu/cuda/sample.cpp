// The sampler. Logits that are results of the last pass are read where they lie, and the tokens come to
// pinned memory, so a plain row needs no copy in either direction. All else that a row has goes through the
// scratch.
#include "backend/gpu/cuda/sample.h"

#include "backend/gpu/gpu.h"

namespace spillway {

constexpr int32_t kPending = kNothingAllowed - 1;  // below all that a row can give

// The scratch is filled from both ends: its start by one upload, and its end by the kernels.
struct SampleScratch {
    uint8_t *start, *end;
    std::vector<uint8_t> image = {};
};

template <class T>
static T* stage(SampleScratch& s, const T* values, int64_t count) {
    if (!values) return nullptr;
    const Bytes bytes = bytes_of(values, count);
    const int64_t offset = round_up(std::ssize(s.image), alignof(SampleExtras));
    s.image.resize(offset);
    s.image.insert(s.image.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<T*>(s.start + offset);
}

template <class T>
static T* set_aside(SampleScratch& s, int64_t count) {
    return reinterpret_cast<T*>(s.end -= round_up(count * int64_t(sizeof(T)), alignof(SampleWork)));
}

static bool is_resident(const Gpu& gpu, const SampleRow& row) {
    const Transfer& results = gpu.pass.memory.results;
    return uintptr_t(row.logits.data()) - uintptr_t(results.host) < uintptr_t(results.bytes);
}

static bool is_edited(const SampleRow& row) { return row.allowed || !row.adjustments.empty(); }

static int64_t scratch_bytes(const Gpu& gpu, const SampleRow& row) {
    const int64_t n = std::ssize(row.logits),
                  copies = !is_resident(gpu, row) + is_edited(row) + !!row.masses + !!row.draft_masses;
    return kSampleWorkBytes + copies * n * 4 + (row.allowed ? n / 8 : 0) +
           int64_t(row.adjustments.size_bytes());
}

static SampleJob::Row place(const Gpu& gpu, const SampleRow& row, SampleScratch& s, int32_t* masses) {
    const int64_t n = std::ssize(row.logits);
    const Transfer& results = gpu.pass.memory.results;
    float* logits = is_resident(gpu, row) ? reinterpret_cast<float*>(results.device) +
                                                (row.logits.data() - reinterpret_cast<float*>(results.host))
                                          : stage(s, row.logits.data(), n);
    const SampleExtras extras = {is_edited(row) ? logits : nullptr,
                                 stage(s, row.adjustments.data(), std::ssize(row.adjustments)),
                                 stage(s, row.allowed, ceil_div(n, 32)),
                                 masses,
                                 stage(s, row.draft_masses, n),
                                 int32_t(row.adjustments.size()),
                                 row.draft,
                                 row.acceptance};
    return {is_edited(row) ? set_aside<float>(s, n) : logits,
            is_edited(row) || masses || row.draft_masses ? stage(s, &extras, 1) : nullptr,
            int32_t(n),
            int32_t(row.top_k < n ? row.top_k : 0),
            row.scale,
            row.min_p * (1 << kTopWeightBits),
            row.top_p,
            row.random};
}

// The caller has checked that the rows fit in the scratch.
static Status sample_together(Gpu& gpu, std::span<const SampleRow> rows, int32_t* tokens) {
    SampleScratch scratch = {gpu.sample_scratch.data(),
                             gpu.sample_scratch.data() + gpu.sample_scratch.size()};
    volatile uint32_t* const arriving = gpu.bus.words->tokens;
    SampleJob job = {.work = set_aside<SampleWork>(scratch, std::ssize(rows)), .tokens = arriving};
    std::vector<Transfer> results;
    for (const SampleRow& row : rows) {
        const int64_t n = std::ssize(row.logits);
        int32_t* masses = row.masses && row.scale != 0 ? set_aside<int32_t>(scratch, n) : nullptr;
        if (masses) results.push_back({bytes_of(row.masses, n).data(), bytes_of(masses, n).data(), n * 4});
        job.judges_drafts |= row.draft_masses != nullptr;
        arriving[job.count] = uint32_t(kPending);
        job.rows[job.count++] = place(gpu, row, scratch, masses);
    }
    TRY(upload(gpu.bus, scratch.start, scratch.image));
    TRY(start_sampling(*gpu.driver, job));
    if (!results.empty()) TRY(fetch(gpu.bus, results));
    for (int i = 0; i < job.count; i++) {
        TRY(await_word(gpu.bus, arriving[i], uint32_t(kPending + 1)));
        tokens[i] = int32_t(arriving[i]);
    }
    return {};
}

Status sample_rows(void* self, std::span<const SampleRow> rows, int32_t* tokens) {
    Gpu& gpu = gpu_of(self);
    TRY(gpu.failure);
    while (!rows.empty()) {
        int64_t count = 0;
        int64_t free_bytes = std::ssize(gpu.sample_scratch);
        for (; count < std::min(std::ssize(rows), kSampledTogether); count++) {
            free_bytes -= scratch_bytes(gpu, rows[count]);
            if (free_bytes < 0 || std::ssize(rows[count].logits) > int64_t(kChoices) * kChoices) break;
        }
        if (count == 0) return fail("the GPU has no room to sample from %zu logits", rows[0].logits.size());
        gpu.failure = sample_together(gpu, rows.first(count), tokens);
        TRY(gpu.failure);
        rows = rows.subspan(count);
        tokens += count;
    }
    return {};
}

}  // namespace spillway
