// Matrices that are needed together, and so are read together: an expert's three, or a single one.
#pragma once

#include <array>

#include "device/expert.h"

namespace spillway {

constexpr int64_t kBlockBytes = 4096;  // direct reads start and end on its multiples

struct ReadRequest {
    static constexpr size_t kMatrices = 3;
    std::array<Weight, kMatrices> matrices = {};  // those not in use have no rows
};

inline ReadRequest read_request(const Weight& w) { return {{w}}; }
inline ReadRequest read_request(const Expert& e) { return {{e.gate, e.up, e.down}}; }
inline Expert expert_of(const ReadRequest& p) { return {p.matrices[0], p.matrices[1], p.matrices[2]}; }

// Address and rows. The address alone would not tell a matrix from a slice of its first rows.
using ReadKey = std::pair<const uint8_t*, int64_t>;
inline ReadKey key_of(const ReadRequest& p) { return {p.matrices[0].codes, p.matrices[0].rows}; }

// Calls visit(pointer, bytes) for each plane: the codes, and the scales, of each matrix.
template <class SomeRequest, class Visit>
void for_planes(SomeRequest& request, const Visit& visit) {
    for (auto& w : request.matrices) {
        if (code_bytes(w) > 0) visit(w.codes, code_bytes(w));
        if (scale_bytes(w) > 0) visit(w.scales, scale_bytes(w));
    }
}

// The memory that a read of it takes at most, wherever its planes lie in their files.
inline int64_t read_buffer_bytes(const ReadRequest& request) {
    int64_t total = 0;
    for_planes(request,
               [&](const uint8_t*, int64_t bytes) { total += round_up(bytes, kBlockBytes) + kBlockBytes; });
    return total;
}

}  // namespace spillway
