#include "text/answer_tokens.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <functional>

#include "base/file.h"

namespace spillway {

using Ids = std::span<const int32_t>;
using Words = std::vector<uint32_t>;
using HashWords = std::array<uint32_t, SHA256_DIGEST_LENGTH / 4>;

constexpr int64_t kGenerationWords = 1 << 18;
constexpr int64_t kEntryWords = 24;  // what an entry costs beside its ids
constexpr std::string_view kMagic = "spillway answer tokens 1";

static HashWords hash_after(const HashWords& before, std::string_view bytes) {
    std::string input(reinterpret_cast<const char*>(before.data()), sizeof before);
    input += bytes;
    HashWords digest;
    SHA256(reinterpret_cast<const uint8_t*>(input.data()), input.size(),
           reinterpret_cast<uint8_t*>(digest.data()));
    return digest;
}

static uint64_t key_of(const HashWords& digest) {
    const HashWords key = hash_after(digest, "key");
    return uint64_t(key[0]) << 32 | key[1];
}

// XORs the words with a stream that is derived from the digest, so masking twice restores them.
static Words masked(const HashWords& digest, Words words) {
    HashWords mask = {};
    for (size_t i = 0; i < words.size(); i++) {
        if (i % mask.size() == 0) mask = hash_after(digest, strf("mask %zu", i));
        words[i] ^= mask[i % mask.size()];
    }
    return words;
}

static std::string text_of(const Tokenizer& tokenizer, Ids ids) {
    std::string text;
    for (const int32_t id : ids) text += token_bytes(tokenizer, id);
    return text;
}

namespace {

struct TextRun {
    int64_t begin, end;  // among the ids
    std::string text;
    HashWords digest;
};

}  // namespace

static void for_each_run(const Tokenizer& tokenizer, Ids ids,
                         const std::function<void(const TextRun&)>& visit) {
    HashWords digest = {};
    for (int64_t begin = 0, end = 0; begin < std::ssize(ids); begin = end + 1) {
        end = begin;
        while (end < std::ssize(ids) && !is_control(tokenizer, ids[end])) end++;
        std::string text = text_of(tokenizer, ids.subspan(begin, end - begin));
        // UTF-8 never holds 0xFF, so no text can hash as the id of a control token.
        digest = hash_after(digest, strf("\xFF%d\xFF", begin > 0 ? ids[begin - 1] : kNoToken) + text);
        if (end > begin) visit({begin, end, std::move(text), digest});
    }
}

static void insert(AnswerTokens& store, uint64_t key, Words words) {
    if (store.recent_words > kGenerationWords) {
        store.older = std::exchange(store.recent, {});
        store.recent_words = 0;
    }
    store.recent_words += std::ssize(words) + kEntryWords;
    store.older.erase(key);
    store.recent[key] = std::move(words);
}

void remember_answer(AnswerTokens& store, const Tokenizer& tokenizer, Ids prompt, Ids answer) {
    std::vector<int32_t> all(prompt.begin(), prompt.end());
    all.insert(all.end(), answer.begin(), answer.end());
    for_each_run(tokenizer, all, [&](const TextRun& run) {
        std::vector<int32_t> canonical;
        if (run.end <= std::ssize(prompt) || !encode(tokenizer, run.text, &canonical).ok()) return;
        const Ids ids = Ids(all).subspan(run.begin, run.end - run.begin);
        const uint64_t key = key_of(run.digest);
        const std::lock_guard lock(store.mutex);
        if (!std::ranges::equal(ids, canonical)) {
            insert(store, key, masked(run.digest, {ids.begin(), ids.end()}));
            store.is_saved = false;
        } else if (store.recent.erase(key) + store.older.erase(key) > 0) {
            store.is_saved = false;
        }
    });
}

// The ids that were remembered for this run. Empty if there are none, or if they do not spell its text in
// ordinary tokens.
static std::vector<int32_t> recall_run(AnswerTokens& store, const Tokenizer& tokenizer, const TextRun& run) {
    const uint64_t key = key_of(run.digest);
    const std::lock_guard lock(store.mutex);
    if (store.older.contains(key)) insert(store, key, store.older.at(key));
    if (!store.recent.contains(key)) return {};
    const Words words = masked(run.digest, store.recent.at(key));
    std::vector<int32_t> ids(words.begin(), words.end());
    const auto is_text = [&](int32_t id) {
        return !token_bytes(tokenizer, id).empty() && !is_control(tokenizer, id);
    };
    if (!std::ranges::all_of(ids, is_text) || text_of(tokenizer, ids) != run.text) ids.clear();
    return ids;
}

void recall_answers(AnswerTokens& store, const Tokenizer& tokenizer, Prompt& prompt) {
    const Prompt marks = {.system_end = prompt.system_end, .turns_end = prompt.turns_end};
    std::vector<int32_t> ids;
    int64_t copied = 0;
    for_each_run(tokenizer, prompt.ids, [&](const TextRun& run) {
        const std::vector<int32_t> own = recall_run(store, tokenizer, run);
        if (own.empty()) return;
        ids.insert(ids.end(), prompt.ids.begin() + copied, prompt.ids.begin() + run.begin);
        ids.insert(ids.end(), own.begin(), own.end());
        copied = run.end;
        for (const auto mark : {&Prompt::system_end, &Prompt::turns_end})
            if (marks.*mark > run.begin)
                prompt.*mark = std::ssize(ids) + std::max<int64_t>(marks.*mark - run.end, 0);
    });
    ids.insert(ids.end(), prompt.ids.begin() + copied, prompt.ids.end());
    prompt.ids = std::move(ids);
}

// After the magic come the entries, from the older to the recent: two words of key, a count, and the ids.
void answer_tokens_load(AnswerTokens& store) {
    std::string bytes;
    if (store.path.empty() || !read_file(store.path, &bytes).ok() || !bytes.starts_with(kMagic)) return;
    Words words((bytes.size() - kMagic.size()) / 4);
    std::copy_n(bytes.data() + kMagic.size(), 4 * words.size(), reinterpret_cast<char*>(words.data()));
    const std::lock_guard lock(store.mutex);
    for (std::span<const uint32_t> rest = words; rest.size() >= 3 && rest.size() - 3 >= rest[2];) {
        const std::span<const uint32_t> ids = rest.subspan(3, rest[2]);
        insert(store, uint64_t(rest[0]) << 32 | rest[1], {ids.begin(), ids.end()});
        rest = rest.subspan(3 + ids.size());
    }
}

Status answer_tokens_save(AnswerTokens& store) {
    const std::lock_guard lock(store.mutex);
    if (store.path.empty() || store.is_saved) return {};
    store.is_saved = true;
    Words words;
    for (const auto* generation : {&store.older, &store.recent}) {
        for (const auto& [key, ids] : *generation) {
            words.insert(words.end(), {uint32_t(key >> 32), uint32_t(key), uint32_t(ids.size())});
            words.insert(words.end(), ids.begin(), ids.end());
        }
    }
    TRY(make_private_folder(store.path.substr(0, store.path.rfind('/'))));
    return write_file(store.path, std::string(kMagic).append(reinterpret_cast<const char*>(words.data()),
                                                             4 * words.size()));
}

}  // namespace spillway
