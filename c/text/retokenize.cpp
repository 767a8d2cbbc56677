#include "text/retokenize.h"

#include <algorithm>

namespace spillway {

std::vector<int32_t> retokenize(const Tokenizer& tokenizer, std::span<const int32_t> known,
                                std::span<const int32_t> prompt) {
    const std::span<const int32_t> lists[2] = {known, prompt};
    size_t next[2] = {}, agreed[2] = {};
    std::string_view unmatched[2];  // the rest of each side's current token
    while (true) {
        if (unmatched[0].empty() && unmatched[1].empty()) {
            while (next[0] < known.size() && next[1] < prompt.size() && known[next[0]] == prompt[next[1]]) {
                next[0]++;
                next[1]++;
            }
            agreed[0] = next[0];
            agreed[1] = next[1];
        }
        const int side = unmatched[0].empty() ? 0 : 1;
        if (next[side] == lists[side].size() || is_control(tokenizer, lists[side][next[side]])) break;
        unmatched[side] = token_bytes(tokenizer, lists[side][next[side]++]);
        const size_t common = std::min(unmatched[0].size(), unmatched[1].size());
        if (unmatched[side].empty() || unmatched[0].substr(0, common) != unmatched[1].substr(0, common))
            break;
        for (std::string_view& rest : unmatched) rest.remove_prefix(common);
    }
    std::vector<int32_t> ids(known.begin(), known.begin() + int64_t(agreed[0]));
    ids.insert(ids.end(), prompt.begin() + int64_t(agreed[1]), prompt.end());
    return ids;
}

}  // namespace spillway
