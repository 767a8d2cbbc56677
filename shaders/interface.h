// What the host and the shaders hand each other, in what C++ and GLSL have in common. Every struct has the
// same layout in both.
#ifndef SPILLWAY_SHADERS_INTERFACE_H
#define SPILLWAY_SHADERS_INTERFACE_H

#ifdef __cplusplus
#include <cstdint>

#include "format/decode.h"
namespace spillway {
#endif

// A driver limits the size of a buffer, so memory is a table of pages, and an "offset" counts through all of
// them. A page runs on into a copy of the next one's first bytes, so the row of any matrix is whole in the
// page where it starts. An "address" is the device's own.
const uint kPageBits = 29u;

const uint kThreads = 128u;                              // of a workgroup, but for multiply_many
const uint kFewRows = 32u, kFewTokens = 4u;              // a workgroup's share in multiply_few
const uint kManyRows = 128u, kManyTokens = 64u;          // and in multiply_many
const uint kInputPadCols = 128u, kPreparedCols = 1024u;  // the second for a workgroup
const uint kReadBytes = 16384u;                          // for a workgroup

// How a matmul loads codes: from rows aligned to 16 bytes or to 4 that end with a whole load, or from any.
const uint kLoadVectors = 0u, kLoadWords = 1u, kLoadBytes = 2u;

struct Rows {
    uint64_t offset, stride_bytes;
};

// One expert's matrix, and the rows of y that it computes.
struct Tile {
    uint64_t codes, scales;  // offsets
    uint first, count;
};

// y[i] = x[token_of[i]] w^T, or without that table x[i] w^T, for the rows i of each tile.
struct MultiplyArguments {
    uint64_t pages, tiles, token_of;  // addresses
    Rows x, y;
    uint rows, cols, phase;
    uint row_code_bytes, row_scale_bytes;
    uint padded_cols;  // of x
};

// A prepared row is padded with zeros. It is floats, or else int8 codes followed by a step for each 32.
// For MXFP4 each eight codes lie as the even columns and then the odd ones, which is how nibbles unpack.
const uint kAsFloats = 0u, kAsBytes = 1u, kAsSplitBytes = 2u;

// prepared = x, or act(x, up) if `up` has a stride. Their rows may be read up to a multiple of 8 columns.
struct PrepareArguments {
    uint64_t pages;
    Rows x, up, prepared;
    uint rows, cols, padded_cols, form;
    float gate_cap, up_cap, limit;
};

struct Term {
    uint64_t address;  // of a row of floats, or 0 for none
    float weight;
};

// sum[t] = the terms [t, rank] in order, added to what it holds if `continues`
struct SumArguments {
    uint64_t terms, sum;  // addresses
    uint rows, cols, top_k, continues;
};

struct CopyArguments {
    uint64_t from, to;  // addresses
    uint words;         // of 16 bytes
};

struct ReadArguments {
    uint64_t address;  // where no word is zero
};

#ifdef __cplusplus
}  // namespace spillway
#endif
#endif
