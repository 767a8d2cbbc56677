// How the CPU rounds and adds when it multiplies an expert. A GPU that does the same gives the same bits, so
// it then makes no difference to an answer which of the two had the expert. elementwise.h has the
// activation.
#pragma once

#include "device/expert.h"

namespace spillway {

// A row's terms are dealt to `lanes` running sums, each of which takes its terms in order by fused
// multiply-adds. Lane l of L has these terms:
enum class Terms : uint8_t {
    unknown,  // no GPU can follow this kernel
    singles,  // column l of every L
    pairs,    // columns 2l + 1 and 2l of every 2L
    // e4m3 codes, unscaled: four pairs of every 128 columns, whose sum is then scaled. Those of MXFP8 lie in
    // one group.
    block_pairs,
    // The l-th 16 bytes of every 16 L bytes of codes, as one exact integer. Inputs are rounded to int8, with
    // a step for each 32.
    integer_groups,
    // Of a quant, group l of every L, against such inputs. Its term is the sum, over the parts that have a
    // scale, of scale * (the exact integer) - minimum * (the sum of the inputs); and then times the step.
    quant_groups,
    float_groups,  // of a quant, the columns of group l of every L, one by one
};

// After each `chunk_cols` columns the lanes are added in a tree, and that is added to the row's total.
struct Arithmetic {
    Terms terms = Terms::unknown;
    bool rounds_to_bf16 = false;  // the inputs
    uint8_t lanes = 0;
    int32_t chunk_cols = 0;
};

constexpr int kQuantLanes = 16;  // on every processor; a row is one chunk

struct ExpertArithmetic {
    Arithmetic up, down;  // the gate's is up's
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
