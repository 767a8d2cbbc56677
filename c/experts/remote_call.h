// What passes between rank 0 and another rank for one layer.
#pragma once

#include "device/expert.h"

namespace spillway {

// It follows Order::call. Only the tokens that have chosen one of the rank's experts count as rows. Then come
//   ids        [rows, top_k], with -1 for the experts of other ranks
//   guesses    likewise, at the next layer's; if it has any
//   span_rows  [rows]; if the CPU may use its GEMM
//   x          [rows, width]
struct CallHeader {
    int32_t layer;  // among the routed ones
    int32_t rows;
    int32_t short_spans, has_guesses, has_span_rows;
    Activation activation;
};

// There is one for each expert, in any order. The outputs of its pairs follow, in rising order and
// padded_stride(width) apart. After kFailedCall a text follows instead, and nothing more.
struct ReplyHeader {
    int32_t id;
    float compute_seconds;  // of the call so far
};

constexpr int32_t kFailedCall = -1;

}  // namespace spillway
