#include "text/grammar.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/memory.h"
#include "base/os.h"

namespace spillway {

// The library's packages carry no header, so what is used of its C interface is declared here.
namespace {

struct TokenizerInit {  // LlgTokenizerInitV2
    size_t struct_bytes = sizeof(TokenizerInit);
    uint32_t vocab = 0;
    int32_t first_stop = 0;
    const uint32_t* lengths = nullptr;
    const char* bytes = nullptr;
    const char* json = nullptr;
    bool tokenize_takes_text = false;
    void* tokenize = nullptr;
    bool tokenize_greedily = true;
    void* tokenize_context = nullptr;
    const char* const* slices = nullptr;
    const int32_t* other_stops = nullptr;
    uint32_t other_stop_count = 0;
};

struct MatcherInit {  // LlgConstraintInit
    const void* tokenizer;
    uint32_t buffer_log_level, stderr_log_level;
    uint64_t limits[64];  // left at their defaults, with room to grow
};

}  // namespace

struct Llguidance {
    void* (*new_tokenizer)(const TokenizerInit*, char* error, size_t error_bytes);
    void (*free_tokenizer)(void* tokenizer);
    void (*set_defaults)(MatcherInit*, const void* tokenizer);
    void* (*new_matcher)(const MatcherInit*, const char* dialect, const char* grammar);
    void (*free_matcher)(void* matcher);
    const char* (*error)(void* matcher);
    int32_t (*consume)(void* matcher, const int32_t* ids, size_t count);
    int32_t (*rollback)(void* matcher, size_t count);
    int32_t (*compute_mask)(void* matcher);
    const uint32_t* (*mask)(void* matcher);
};

static std::optional<Llguidance> load_library() {
    void* handle = dlopen((executable_folder() + "/libllguidance.so").c_str(), RTLD_NOW);
    const auto bind = [&]<class Function>(Function*& function, const char* name) {
        function = reinterpret_cast<Function*>(dlsym(handle, name));
        return function != nullptr;
    };
    Llguidance l = {};
    const bool whole =
        handle && bind(l.new_tokenizer, "llg_new_tokenizer_v2") &&
        bind(l.free_tokenizer, "llg_free_tokenizer") &&
        bind(l.set_defaults, "llg_constraint_init_set_defaults") && bind(l.new_matcher, "llg_new_matcher") &&
        bind(l.free_matcher, "llg_free_matcher") && bind(l.error, "llg_matcher_get_error") &&
        bind(l.consume, "llg_matcher_consume_tokens") && bind(l.rollback, "llg_matcher_rollback") &&
        bind(l.compute_mask, "llg_matcher_compute_mask") && bind(l.mask, "llg_matcher_get_mask");
    return whole ? std::optional(l) : std::nullopt;
}

Status grammars_open(const Tokenizer& tokenizer, std::span<const int32_t> stop_ids, Grammars* grammars) {
    static const std::optional<Llguidance> library = load_library();
    if (!library) return fail("libllguidance.so is not beside the program; `make grammar` adds it");
    if (stop_ids.empty()) return fail("the model has no stop token");

    std::string bytes;
    std::vector<uint32_t> lengths;
    for (int32_t id = 0; id < token_count(tokenizer); id++) {
        const size_t before = bytes.size();
        if (is_control(tokenizer, id)) bytes += '\xFF';  // so that no text in a grammar matches it
        bytes += token_bytes(tokenizer, id);
        lengths.push_back(uint32_t(bytes.size() - before));
    }
    const TokenizerInit init = {.vocab = uint32_t(lengths.size()),
                                .first_stop = stop_ids[0],
                                .lengths = lengths.data(),
                                .bytes = bytes.data(),
                                .other_stops = stop_ids.data() + 1,
                                .other_stop_count = uint32_t(stop_ids.size() - 1)};
    char error[256] = "";
    *grammars = {&*library,
                 {library->new_tokenizer(&init, error, sizeof error), library->free_tokenizer},
                 ceil_div(init.vocab, 32)};
    return grammars->tokenizer ? Status{} : fail("llguidance cannot use the tokenizer: %s", error);
}

// A matcher's error is permanent. Only its first line is kept, since the rest quotes the grammar.
static Status last_error(const Matcher& matcher) {
    const char* error = matcher.grammars->library->error(matcher.state.get());
    return error ? fail("%.300s", std::string(error, strcspn(error, "\n")).c_str()) : Status{};
}

Status matcher_open(const Grammars& grammars, const std::string& lark, Matcher* matcher) {
    const Llguidance& l = *grammars.library;
    MatcherInit init = {};
    l.set_defaults(&init, grammars.tokenizer.get());
    init.buffer_log_level = init.stderr_log_level = 0;
    *matcher = {&grammars, {l.new_matcher(&init, "lark", lark.c_str()), l.free_matcher}};
    return last_error(*matcher);
}

Status matcher_accept(Matcher& matcher, int32_t id) {
    matcher.grammars->library->consume(matcher.state.get(), &id, 1);
    return last_error(matcher);
}

Status matcher_fill(Matcher& matcher, std::span<const int32_t> drafts, std::span<uint32_t> allowed) {
    const Llguidance& l = *matcher.grammars->library;
    void* state = matcher.state.get();
    if (!drafts.empty()) l.consume(state, drafts.data(), drafts.size());
    std::ranges::fill(allowed, 0);
    if (l.compute_mask(state) == 0)
        std::copy_n(l.mask(state), std::min(std::ssize(allowed), matcher.grammars->mask_words),
                    allowed.begin());
    if (!drafts.empty()) l.rollback(state, drafts.size());
    return last_error(matcher);
}

}  // namespace spillway
