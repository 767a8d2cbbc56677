#include "tables/table.h"

namespace spillway {

void choose_rows(const NgramTable& table, std::span<const int32_t> tokens, int32_t* rows) {
    const size_t size = table.multipliers.size(), heads_per_size = table.heads.size() / (size - 1);
    uint64_t hash = 0;
    bool is_cut = false;
    for (size_t back = 0; back < size; back++) {
        const int32_t token =
            is_cut || back >= tokens.size() ? table.padding : tokens[tokens.size() - 1 - back];
        hash ^= uint64_t(table.classes.empty() ? token : table.classes[token]) * table.multipliers[back];
        if (back == 0) continue;
        is_cut = table.padding_cuts && token == table.padding;
        for (const HashHead& head :
             std::span(table.heads).subspan((back - 1) * heads_per_size, heads_per_size))
            *rows++ = int32_t(head.first_row + hash % uint64_t(head.prime));
    }
}

static bool is_prime(int64_t n) {
    for (int64_t divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) return false;
    return n > 1;
}

std::vector<HashHead> prime_heads(int64_t least_prime, int64_t count) {
    std::vector<HashHead> heads;
    for (int64_t n = least_prime; std::ssize(heads) < count; n++)
        if (is_prime(n)) heads.push_back({heads.empty() ? 0 : head_rows(heads), n});
    return heads;
}

}  // namespace spillway
