// Compact verification against the plain algorithm, and the distribution that it keeps.
#include "engine/sampler.h"

#include <numbers>
#include <numeric>

#include "numeric.h"

namespace spillway {

using Masses = std::vector<int32_t>;
using Floats = std::vector<float>;

constexpr int64_t kStride = 6;  // an anchor and five drafts

struct Verified {  // one request
    Sampling sampling;
    int64_t rows;
    std::vector<int32_t> text = {5, 9, 9, 40, 7, 40}, drafts = {};
    Floats logits = {};                  // [rows, vocab]
    Masses draft_masses = {};            // [kStride - 1, vocab], or none
    std::vector<uint32_t> allowed = {};  // [rows, mask_words], or none
};

constexpr int64_t kPromptTokens = 3;

static Candidates candidates_of(Verified& r, int64_t vocab) {
    return {&r.sampling,
            r.text,
            kPromptTokens,
            {r.logits.data(), r.rows, vocab, vocab},
            r.drafts,
            r.allowed.empty() ? nullptr : r.allowed.data(),
            r.draft_masses.empty() ? nullptr : r.draft_masses.data(),
            vocab};
}

static int32_t plain_mass(float weight) { return int32_t(std::floor(weight + 0.5f)); }

static int64_t sum(const Masses& masses) { return std::accumulate(masses.begin(), masses.end(), int64_t(0)); }

// Row j of the strided layout, which is zeros if it is padding, after the penalties, the bias and the mask.
static Floats adjusted_row(const Verified& r, int64_t j, int64_t vocab) {
    const Sampling& s = r.sampling;
    Floats x(vocab), offsets(vocab);
    if (j < r.rows) std::copy_n(&r.logits[j * vocab], vocab, x.begin());
    std::vector<int32_t> text = r.text;
    text.insert(text.end(), r.drafts.begin(), r.drafts.begin() + j);
    for (auto at = text.begin(); at != text.end(); ++at) {
        const auto penalty = float(s.repetition_penalty);
        if (std::find(text.begin(), at, *at) == at) x[*at] = x[*at] > 0 ? x[*at] / penalty : x[*at] * penalty;
        if (at < text.begin() + kPromptTokens) continue;
        if (std::find(text.begin() + kPromptTokens, at, *at) == at) offsets[*at] -= float(s.presence_penalty);
        offsets[*at] -= float(s.frequency_penalty);
    }
    for (const LogitBias& entry : s.bias) offsets[entry.id] += entry.bias;
    for (int64_t id = 0; id < vocab; id++) {
        const bool masked =
            j < r.rows && !r.allowed.empty() && !(r.allowed[j * mask_words(vocab) + id / 32] >> id % 32 & 1);
        x[id] = masked ? -INFINITY : x[id] + offsets[id];
    }
    return x;
}

static Masses plain_masses(const Floats& x, const Sampling& s) {
    const auto best = std::ranges::max_element(x);
    Masses masses(x.size());
    if (s.temperature == 0) {
        masses[best - x.begin()] = 1;
        return masses;
    }
    Floats weights;
    for (const float logit : x) {
        const float depth = std::min((*best - logit) * float(std::numbers::log2e / s.temperature), kMaxDepth);
        float series = 0;
        for (const float term : kHalvingSeries) series = series * (depth - std::floor(depth)) + term;
        weights.push_back(std::ldexp(series, kTopWeightBits - int(depth)));
    }
    Floats sorted = weights;
    std::ranges::sort(sorted, std::greater());
    float threshold = s.top_k ? sorted[s.top_k - 1] : 0;
    int64_t total = 0, kept = 0;
    for (const float weight : sorted) total += weight >= threshold ? plain_mass(weight) : 0;
    for (size_t i = 0; s.top_p < 1 && double(kept) < std::max(1.0, s.top_p * double(total)); i++)
        kept += plain_mass(threshold = sorted[i]);
    threshold = std::max(threshold, std::ldexp(float(s.min_p), kTopWeightBits));
    for (size_t id = 0; id < x.size(); id++)
        masses[id] = weights[id] >= threshold ? plain_mass(weights[id]) : 0;
    return masses;
}

static int32_t plain_draw(const Masses& masses, uint64_t random) {
    auto left = int64_t(__uint128_t(random) * uint64_t(sum(masses)) >> 64);
    int32_t id = 0;
    for (; left >= masses[id]; id++) left -= masses[id];
    return id;
}

struct Plain {
    std::vector<Masses> rows;
    int64_t correct_len, cap_trim;
    int32_t bonus;
};

// Filters every row, padding included; accepts along all of them; and caps the result afterwards.
static Plain plain_verify(const Verified& r, int64_t vocab) {
    Plain plain = {};
    for (int64_t j = 0; j < kStride; j++)
        plain.rows.push_back(plain_masses(adjusted_row(r, j, vocab), r.sampling));
    std::vector<int32_t> out;
    int64_t raw = 0;
    for (;; raw++) {
        const int64_t position = std::ssize(r.text) + raw;
        const uint64_t random = random_bits(r.sampling.seed, random_counter(Purpose::token, position));
        Masses p = plain.rows[raw];
        if (raw < kStride - 1 && !r.draft_masses.empty() && r.sampling.temperature > 0) {
            const Masses q(r.draft_masses.begin() + raw * vocab, r.draft_masses.begin() + (raw + 1) * vocab);
            const double u = random_unit(r.sampling.seed, random_counter(Purpose::acceptance, position));
            const auto p_total = double(sum(p)), q_total = double(sum(q));
            const int32_t d = r.drafts[raw];
            const bool accepted = u * (q[d] / q_total) < p[d] / p_total;
            for (int64_t id = 0; id < vocab; id++)
                p[id] =
                    accepted
                        ? id == d
                        : plain_mass(std::max(0.0f, float(p[id]) - float(q[id]) * float(p_total / q_total)));
        }
        out.push_back(plain_draw(p, random));
        if (raw == kStride - 1 || out.back() != r.drafts[raw]) break;
    }
    plain.correct_len = std::min(raw, r.rows - 1);
    plain.cap_trim = raw - plain.correct_len;
    plain.bonus = out[plain.correct_len];
    return plain;
}

static std::vector<Plain> compare_with_plain(std::vector<Verified>& requests, int64_t vocab) {
    std::vector<Plain> want;
    std::vector<Candidates> candidates;
    for (Verified& r : requests) {
        want.push_back(plain_verify(r, vocab));
        candidates.push_back(candidates_of(r, vocab));
    }
    Lab lab;
    for (const Device& device : lab.cpus()) {
        INFO(device.description);
        Sampler sampler;
        REQUIRE_OK(verify(device, sampler, candidates));
        size_t row = 0;
        for (size_t i = 0; i < requests.size(); i++) {
            const Verdict& verdict = sampler.verdicts[i];
            CHECK((verdict.correct_len == want[i].correct_len && verdict.bonus == want[i].bonus &&
                   verdict.cut == (want[i].cap_trim > 0)));
            for (int64_t j = 0; j < requests[i].rows; j++) {
                Masses masses(vocab);
                SampleRow again = sampler.rows[row++];
                again.masses = masses.data();
                int32_t token;
                REQUIRE_OK(device.table->sample(device.self(), {&again, 1}, &token));
                CHECK((again.scale == 0 ? want[i].rows[j][token] == 1 : masses == want[i].rows[j]));
            }
        }
        CHECK(row == sampler.rows.size());  // no padding reached the device
    }
    return want;
}

// The likeliest (0), second (1) or third (2) token in row j of request i.
static int32_t likely(size_t i, int64_t j, int which) { return int32_t(1000 + 100 * i + 10 * j + which); }

static std::vector<Verified> worked_case(int64_t vocab, uint64_t seed) {
    std::vector<Verified> requests = {{{.temperature = 1, .top_p = 0.95}, 6},
                                      {{.temperature = 0.7, .top_p = 0.9}, 3},
                                      {{.temperature = 1, .top_p = 0.85}, 1},
                                      {{.temperature = 1.3, .top_p = 0.8}, 4}};
    for (size_t i = 0; i < requests.size(); i++) {
        Verified& r = requests[i];
        r.sampling.seed = seed + i;
        for (int64_t at = 0; at < r.rows * vocab; at++)
            r.logits.push_back(float(random_unit(seed + i, at) - 0.5));
        for (int64_t j = 0; j < r.rows; j++)
            for (int which = 0; const float p : {0.6f, 0.37f, 0.03f})
                r.logits[j * vocab + likely(i, j, which++)] = 25 + std::log(p);
        for (int64_t j = 0; j < kStride - 1; j++) r.drafts.push_back(likely(i, j, i < 2 && j == 2 ? 2 : 0));
        r.draft_masses.assign((kStride - 1) * vocab, 1 << kTopWeightBits);
    }
    return requests;
}

TEST_CASE("compact verification gives the worked case's results") {
    for (const int64_t vocab : {32000, 129280}) {
        std::vector<Verified> requests = worked_case(vocab, vocab);
        const std::vector<Plain> got = compare_with_plain(requests, vocab);
        const int64_t correct_lens[] = {2, 2, 0, 3}, cap_trims[] = {0, 0, 5, 2};
        for (size_t i = 0; i < 4; i++) {
            CHECK((got[i].correct_len == correct_lens[i] && got[i].cap_trim == cap_trims[i]));
            const int32_t a = likely(i, correct_lens[i], 0);
            CHECK((got[i].bonus == a || (i < 2 && got[i].bonus == a + 1)));
        }
    }
}

TEST_CASE("compact verification equals the strided, padded algorithm under every setting") {
    for (const int64_t vocab : {32000, 129280, 2051}) {
        for (uint64_t round = 0; round < (vocab > 10000 ? 2 : 40); round++) {
            std::vector<Verified> requests = worked_case(vocab, 4 * round);
            for (size_t i = 0; i < requests.size(); i++) {
                Verified& r = requests[i];
                Sampling& s = r.sampling;
                // Each setting is on in one of two rounds and off in the other.
                const auto on = [&](int setting) {
                    return (random_bits(round / 2, i) >> setting ^ round) & 1;
                };
                for (float& logit : r.logits)
                    logit = logit > 20 ? logit - (on(0) ? 12.0f : 21.0f) : logit * (on(1) ? 8.0f : 0.0f);
                if (on(2)) s.top_k = 1 + int64_t(random_bits(round, i) % 900);
                if (on(3)) s.bias = {{77, 9}, {likely(i, 1, 1), -3}, {9, 4}};
                if (on(4)) {
                    s.repetition_penalty = 1.3;
                    s.presence_penalty = -2.5;
                    s.frequency_penalty = 0.7;
                }
                if (on(5)) r.draft_masses.clear();
                if (on(6) && on(7)) s.min_p = 0.02;
                if (on(8) && on(9) && on(10)) s.temperature = 0;
                for (int64_t word = 0; on(11) && word < r.rows * mask_words(vocab); word++)
                    r.allowed.push_back(uint32_t(random_bits(i, word) | random_bits(round + 9, word)));
            }
            compare_with_plain(requests, vocab);
        }
    }
}

static Floats logits_of(const Doubles& probabilities) {
    Floats logits;
    for (const double p : probabilities) logits.push_back(p > 0 ? float(std::log(p)) : -1000);
    return logits;
}

static int32_t first_token(const Device& cpu, Verified& r) {
    Sampler sampler;
    const Candidates candidates = candidates_of(r, std::ssize(r.logits));
    REQUIRE_OK(verify(cpu, sampler, {&candidates, 1}));
    return sampler.verdicts[0].bonus;
}

// Of the tokens that token(seed) gives. Over 30 has a chance of one in 200,000 with five likely tokens.
template <class TokenOf>
static double chi_square(const Doubles& want, const TokenOf& token) {
    constexpr int kDraws = 10000;
    Doubles seen(want.size());
    for (int seed = 0; seed < kDraws; seed++) seen.at(token(seed))++;
    double total = 0;
    for (size_t id = 0; id < want.size(); id++)
        total += std::pow(seen[id] - kDraws * want[id], 2) / std::max(kDraws * want[id], 1e-9);
    return total;
}

TEST_CASE("the sampler draws from the filtered distribution, and keeps ties") {
    Lab lab(1);
    const std::vector<Device> cpus = lab.cpus();
    const std::pair<Sampling, Doubles> cases[] = {
        {{.temperature = 0}, {0, 1, 0, 0, 0, 0}},
        {{.temperature = 1e-300}, {0, 1, 0, 0, 0, 0}},
        {{.temperature = 1}, {0.05, 0.5, 0.15, 0.15, 0.15, 0}},
        {{.temperature = 0.5}, {1 / 128.0, 100 / 128.0, 9 / 128.0, 9 / 128.0, 9 / 128.0, 0}},
        {{.temperature = 1, .top_k = 2}, {0, 10 / 19.0, 3 / 19.0, 3 / 19.0, 3 / 19.0, 0}},
        {{.temperature = 1, .top_p = 0.6}, {0, 10 / 19.0, 3 / 19.0, 3 / 19.0, 3 / 19.0, 0}},
        {{.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0, 0}},
        {{.temperature = 1, .min_p = 0.4}, {0, 1, 0, 0, 0, 0}},
    };
    for (const auto& [sampling, want] : cases) {
        Verified r = {.sampling = sampling, .rows = 1, .logits = logits_of({0.05, 0.5, 0.15, 0.15, 0.15, 0})};
        CHECK(chi_square(want, [&](int seed) {
                  r.sampling.seed = seed;
                  return first_token(cpus[0], r);
              }) < 30);
    }
}

TEST_CASE("drawn drafts keep the target's distribution, and a broken accept rule does not") {
    Lab lab(1);
    const std::vector<Device> cpus = lab.cpus();
    const Device& cpu = cpus[0];
    const Doubles p = {0.1, 0.4, 0.2, 0.25, 0.05};
    const Floats draft_logits = logits_of({0.3, 0.1, 0.2, 0.1, 0.3});
    const auto misfit = [&](const auto& tamper) {
        return chi_square(p, [&](int seed) {
            Verified r = {.sampling = {.temperature = 1, .seed = uint64_t(seed)},
                          .rows = 1,
                          .drafts = {0},
                          .logits = logits_of(p),
                          .draft_masses = Masses(p.size())};
            const SampleRow draft =
                draft_row(r.sampling, std::ssize(r.text), draft_logits, r.draft_masses.data());
            REQUIRE_OK(cpu.table->sample(cpu.self(), {&draft, 1}, r.drafts.data()));
            tamper(r);
            return first_token(cpu, r);
        });
    };
    CHECK(misfit([](Verified&) {}) < 30);
    CHECK(misfit([](Verified& r) { r.draft_masses.clear(); }) < 30);
    CHECK(misfit([](Verified& r) { r.draft_masses[r.drafts[0]] /= 2; }) > 100);  // accepts too readily
}

TEST_CASE("masses are the softmax, to float32's precision") {
    Lab lab(1);
    const Tensor x = lab.random(1, 5000, 5);
    const float best = *std::max_element(x.data, x.data + x.cols);
    const Masses masses = plain_masses({x.data, x.data + x.cols}, {.temperature = 0.8});
    for (int64_t id = 0; id < x.cols; id++) {
        const double want = std::ldexp(std::exp((double(x.data[id]) - best) / 0.8), kTopWeightBits);
        REQUIRE(std::abs(masses[id] - want) < 0.5 + 3e-6 * want);
    }
}

TEST_CASE("logits that are not finite, an empty mask and settings out of range are refused") {
    Lab lab(1);
    for (const Device& cpu : lab.cpus()) {
        for (const float damage : {NAN, INFINITY, -INFINITY}) {
            for (const int at : {0, 20, 49}) {
                Verified r = {.rows = 1, .logits = Floats(50)};
                r.logits[at] = damage;
                CHECK(first_token(cpu, r) == kNotFinite);
            }
        }
        Verified r = {.rows = 1, .logits = Floats(50), .allowed = {0, 1U << 18}};
        CHECK(first_token(cpu, r) == kNothingAllowed);
    }
    CHECK_FAILS(check_sampling({.temperature = NAN}, 10), "temperature");
    CHECK_FAILS(check_sampling({.bias = {{10, 1}}}, 10), "outside the vocabulary");
}

TEST_CASE("log-probabilities come likeliest first") {
    Logprob likeliest[3];
    CHECK(log_probabilities(logits_of({0.1, 0.2, 0.4, 0.3}), 0, likeliest) == doctest::Approx(std::log(0.1)));
    CHECK((likeliest[0].id == 2 && likeliest[1].id == 3 && likeliest[2].id == 1));
    CHECK(likeliest[1].logprob == doctest::Approx(std::log(0.3)));
}

}  // namespace spillway
