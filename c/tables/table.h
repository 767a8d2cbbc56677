// An n-gram table: embeddings that are chosen by hashes of the last few tokens. It may take a hundred
// gigabytes, of which a token reads a few rows, so it stays on the drive.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "format/weight.h"

namespace spillway {

constexpr int64_t kMaxNgramSize = 8, kMaxNgramHeads = 256;
constexpr int64_t kMaxTableRows = INT32_MAX;

struct HashHead {  // has the rows from first_row on
    int64_t first_row, prime;
};

// With t[b] the class of the token b places back, the n-gram of n tokens has the hash
//   t[0] multipliers[0] xor ... xor t[n - 1] multipliers[n - 1]
// The heads are dealt in equal runs to n = 2, 3 and so on, and each takes the hash modulo its prime.
struct NgramTable {
    std::vector<uint64_t> multipliers;
    std::vector<HashHead> heads;
    std::vector<int32_t> classes;  // for each token; empty if each is its own
    int32_t padding = 0;           // the token that stands before position 0
    bool padding_cuts = false;     // an earlier padding token makes all before it count as padding

    std::vector<Weight> parts;  // of equal shapes, one after another. FP8 has no scales here
    float scale = 1;            // of every value
};

inline int64_t lookup_cols(const NgramTable& table) { return std::ssize(table.heads) * table.parts[0].cols; }

// A row for each head, for the last of the tokens. They begin at position 0.
void choose_rows(const NgramTable& table, std::span<const int32_t> tokens, int32_t* rows);

// `count` heads, whose sizes are the consecutive primes from `least_prime` on.
std::vector<HashHead> prime_heads(int64_t least_prime, int64_t count);
inline int64_t head_rows(std::span<const HashHead> heads) {
    return heads.back().first_row + heads.back().prime;
}

}  // namespace spillway
