// The forms in which matmuls read their inputs. To *stage* an input is to convert it from float32 to its
// form.
#ifndef SPILLWAY_KERNELS_STAGING_H
#define SPILLWAY_KERNELS_STAGING_H

#include "backend/gpu/kernels/language.h"

NAMESPACE_BEGIN

CONST int kAsFloats = 0;
CONST int kAsRoundedFloats = 1;  // to the precision of BF16
CONST int kAsInt8 = 2;           // the row's values, and then a float scale for each group of 32
// Columns i and i + 4 of every eight make a pair. The values are scaled to fill the range, and the row's
// *unit*, the float that undoes the scaling, is at the start of its last kUnitBytes.
CONST int kAsF16 = 3;
CONST int kAsBf16 = 4;  // for the kernels of nvidia/, whose staging.h has the order
CONST int kAsFp8 = 5;   // likewise, as e4m3, and with a unit as in kAsF16
CONST int kUnitBytes = 16;

SHARED_CONSTEXPR bool has_unit(int form) { return form == kAsF16 || form == kAsFp8; }

struct Staging {
    int form;
    Flag nibbles;  // the weights have them, which may change the order of the columns

    // Of kAsBf16 and kAsFp8.
    int lane_cols;
    Flag tiled;
};

struct Rows {  // of inputs or results
    Address data;
    int64_t stride_bytes;
};

SHARED_FUNCTION Address row_of(Rows rows, int row) { return rows.data + uint64_t(row * rows.stride_bytes); }

// A kernel that makes a matmul's input may stage it too, which saves a level.
struct StagedResults {
    Rows rows;  // null for none
    Staging staging;
};

NAMESPACE_END
#endif
