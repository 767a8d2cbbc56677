// Seeded data, scalar references and devices for the numeric tests.
#pragma once

#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

#include "base/random.h"
#include "device/device.h"
#include "store/synthetic.h"
#include "support.h"

namespace spillway {

using Doubles = std::vector<double>;

// Whether SPILLWAY_TEST_BACKENDS names it.
bool is_demanded(Backend backend);
// A backend that is demanded must open, and the run's last line lists those that did.
bool open_for_tests(Backend backend, const DeviceSettings& settings, Device* device);

// Owns what a test makes. Every buffer has its exact size, so the sanitizers see any overrun.
struct Lab {
    Pool pool;
    uint64_t seed = 1;
    std::deque<std::vector<float>> floats;
    std::deque<std::vector<uint8_t>> bytes;

    explicit Lab(int threads = 3) { REQUIRE_OK(pool_start(pool, threads)); }

    // NaN, which no forgotten output survives.
    Tensor poisoned(int64_t rows, int64_t cols) {
        return {floats.emplace_back((rows - 1) * (cols + 3) + cols, NAN).data(), rows, cols, cols + 3};
    }

    Tensor random(int64_t rows, int64_t cols, double limit = 1) {
        const Tensor t = poisoned(rows, cols);
        seed++;
        for (int64_t i = 0; i < rows * cols; i++)
            row_of(t, i / cols)[i % cols] = float(limit * (2 * random_unit(seed, i) - 1));
        return t;
    }

    Vector vector(int64_t size) { return {random(1, size).data, size_t(size)}; }

    // At an odd address.
    Weight weight(Format format, int64_t rows, int64_t cols) {
        uint8_t* memory =
            bytes.emplace_back(1 + weight_bytes({format, nullptr, nullptr, rows, cols})).data() + 1;
        return synthesize(pool, format, rows, cols, seed++, memory);
    }

    Expert expert(Format format, int64_t width, int64_t hidden) {
        return {weight(format, hidden, width), weight(format, hidden, width), weight(format, width, hidden)};
    }

    std::vector<Device> cpus() {
        std::vector<Device> devices;
        for (const std::string& name : cpu_kernel_names())
            REQUIRE_OK(cpu_open({&pool, 0, name}, &devices.emplace_back()));
        return devices;
    }

    // Each GPU that works here, then the CPU with each instruction set. For `make test-vulkan`, only the
    // Vulkan device, even if it is software, and with slots like a card.
    std::vector<Device> devices() {
        std::vector<Device> all;
        if (getenv("SPILLWAY_TEST_VULKAN_ALONE")) {
            const DeviceSettings settings = {.pool = &pool, .vram_bytes = 1 << 30, .named = true};
            open_for_tests(Backend::vulkan, settings, &all.emplace_back());
            return all;
        }
        all = cpus();
        for (const Backend backend : {Backend::cuda, Backend::hip, Backend::vulkan})
            if (Device gpu; open_for_tests(backend, {.pool = &pool, .named = is_demanded(backend)}, &gpu))
                all.insert(all.begin(), std::move(gpu));
        return all;
    }
};

inline Doubles doubles(const Tensor& t, int64_t row) { return {row_of(t, row), row_of(t, row) + t.cols}; }

// Relative L2; NaN if anything is not finite.
inline double error(const float* got, const Doubles& want) {
    double difference = 0, size = 1e-300;
    for (size_t i = 0; i < want.size(); i++) {
        difference += std::pow(got[i] - want[i], 2);
        size += want[i] * want[i];
    }
    return std::sqrt(difference / size);
}

inline bool same_bits(const float* a, const float* b, int64_t count) {
    return memcmp(static_cast<const void*>(a), static_cast<const void*>(b), size_t(count) * sizeof(float)) ==
           0;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// w x
inline Doubles reference_product(const Weight& w, const Doubles& x) {
    Doubles y(w.rows);
    for (int64_t row = 0; row < w.rows; row++)
        for (int64_t col = 0; col < w.cols; col++) y[row] += weight_at(w, row, col) * x[col];
    return y;
}

inline double reference_activation(double gate, double up, Activation activation) {
    const auto cap = [](double v, double c) { return c == 0 ? v : c * std::tanh(v / c); };
    const double limit = activation.limit == 0 ? INFINITY : activation.limit, g = std::min(gate, limit);
    return cap(g, activation.gate_cap) * sigmoid(g) * cap(std::clamp(up, -limit, limit), activation.up_cap);
}

inline Doubles reference_expert(const Expert& e, const Doubles& x, Activation activation) {
    Doubles h = reference_product(e.gate, x);
    const Doubles up = reference_product(e.up, x);
    for (size_t i = 0; i < h.size(); i++) h[i] = reference_activation(h[i], up[i], activation);
    return reference_product(e.down, h);
}

constexpr Format kAllFormats[] = {Format::f32, Format::f16, Format::bf16, Format::mxfp4,
                                  Format::fp8, Format::q8,  Format::q4,   Format::mxfp8};

}  // namespace spillway
