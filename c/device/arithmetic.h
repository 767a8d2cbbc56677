// The rounding and the order of summation with which the CPU multiplies an expert. A GPU that follows them
// gets the same bits, so an answer does not depend on which device computed an expert. elementwise.h does the
// same for the activation function.
#pragma once

#include "device/expert.h"

namespace spillway {

// A dot product is split over `lanes` running sums, each of which adds its terms in order with fused
// multiply-adds. This says which terms lane l of L gets:
enum class Terms : uint8_t {
    unknown,  // no GPU kernel reproduces this one
    singles,  // column l of every L
    pairs,    // columns 2l + 1 and 2l of every 2L
    // Four pairs of unscaled e4m3 codes in every 128 columns; their sum is then scaled. With MXFP8, the four
    // pairs lie in one group.
    block_pairs,
    // The l-th 16 bytes of every 16 L bytes of codes, as one exact integer. Inputs are rounded to int8, with
    // one scale for each 32 columns.
    integer_groups,
    // For a quant: group l of every L, against int8 inputs as above. A group has one or two parts, each with
    // a scale. Its term is the inputs' scale times the sum over the parts of scale * (the exact integer dot
    // product) - minimum * (the sum of the inputs).
    quant_groups,
    float_groups,  // for a quant: the columns of group l of every L, one by one, in float32
};

// After each `chunk_cols` columns the lanes are added in a tree, and that is added to the row's total.
struct Arithmetic {
    Terms terms = Terms::unknown;
    bool rounds_to_bf16 = false;  // the inputs are rounded to BF16 first
    uint8_t lanes = 0;
    int32_t chunk_cols = 0;
};

constexpr int kQuantLanes = 16;  // on every processor; a row is one chunk

struct ExpertArithmetic {
    Arithmetic up, down;  // the gate projection uses `up` too
};

inline bool gpu_can_follow(const Arithmetic& arithmetic, const Weight& w) {
    if (arithmetic.terms == Terms::integer_groups) return w.cols % kGroupCols == 0;
    return arithmetic.terms == Terms::singles || (arithmetic.terms != Terms::unknown && w.cols % 2 == 0);
}

inline bool gpu_can_follow(const ExpertArithmetic& arithmetic, const Expert& e) {
    return has_joint_gate(e) && gpu_can_follow(arithmetic.up, e.up) &&
           gpu_can_follow(arithmetic.down, e.down);
}

}  // namespace spillway
