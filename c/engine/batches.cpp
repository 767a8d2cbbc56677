#include "engine/batches.h"

namespace spillway {

struct BatchCutter {
    const Network& network;
    const Plan& plan;
    const IndexerScratch& indexer;
    PassBatches& pass;
};

static BatchLists& next_lists(PassBatches& pass) {
    if (pass.lists.size() == pass.batches.size()) pass.lists.emplace_back();
    BatchLists& lists = pass.lists[pass.batches.size()];
    lists.spans.clear();
    lists.tokens.clear();
    lists.output_rows.clear();
    lists.span_rows.clear();
    return lists;
}

// All of a batch's indexers slice their scores alike. A short pass has room for the whole context, so that
// its shape does not change as the context grows.
static void add_batch(const BatchCutter& c, const BatchLists& lists, bool follows,
                      int64_t depth = kAllLayers) {
    PassBatches& pass = c.pass;
    const Paged& keys = c.plan.profile.indexer_keys;
    const int64_t rows = std::ssize(lists.tokens), budget_bytes = c.plan.indexer_budget_bytes;
    Batch batch = {lists.spans, lists.tokens,        lists.output_rows,
                   c.indexer,   pass.shape.is_short, lists.span_rows};
    if (keys.width > 0 && !follows) {
        int64_t longest = 0;
        for (const Span& span : lists.spans) longest = std::max(longest, span.position + span.rows);
        const Slicing slicing = slice_scores(rows, longest / keys.ratio, budget_bytes);
        batch.indexer.slice_rows = slicing.slice_rows;
        batch.indexer.row_stride = slicing.row_bytes / int64_t(sizeof(float));
        pass.indexer_slices = std::max(pass.indexer_slices, slicing.slices);
        const int64_t bytes =
            pass.shape.is_short ? score_buffer_bytes(rows, c.plan.settings.context / keys.ratio, budget_bytes)
                                : slicing.slice_rows * slicing.row_bytes;
        assert(bytes <= c.plan.score_bytes);
        pass.shape.score_bytes = std::max(pass.shape.score_bytes, bytes);
    }
    pass.batches.push_back(batch);
    pass.shape.batches.push_back({rows, std::ssize(lists.spans), std::ssize(lists.output_rows),
                                  batch.indexer.slice_rows, follows, depth});
}

static const BatchLists& add_part(const BatchCutter& c, const BatchLists& all, int64_t first, int64_t end) {
    BatchLists& part = next_lists(c.pass);
    part.tokens.assign(all.tokens.begin() + first, all.tokens.begin() + end);
    for (const int32_t row : all.output_rows)
        if (row >= first && row < end) part.output_rows.push_back(int32_t(row - first));
    int64_t skipped_layers = c.network.layers;
    for (size_t i = 0; i < all.spans.size(); i++) {
        Span span = all.spans[i];
        const int64_t begin = std::max(first, span.first_row), skipped = begin - span.first_row;
        const auto whole_rows = int32_t(span.rows);
        span.rows = std::min(end, span.first_row + span.rows) - begin;
        span.first_row = begin - first;
        span.position += skipped;
        if (skipped > 0) span.committed = span.position;
        if (span.rows <= 0) continue;
        part.spans.push_back(span);
        part.span_rows.insert(part.span_rows.end(), span.rows, whole_rows);
        const int64_t distance =
            whole_rows <= kShortSpanRows ? 0 : all.wanted_positions[i] - (span.position + span.rows - 1);
        skipped_layers = std::min(skipped_layers, skippable_layers(c.network, distance));
    }
    add_batch(c, part, false, skipped_layers > 0 ? c.network.layers - skipped_layers : kAllLayers);
    return part;
}

// Adds the batch that fills an MTP head's cache. It has the part's tokens, each one position earlier, so it
// lacks the token at position 0. Its output rows pick the matching hidden states from the part's rows.
static void add_follower(const BatchCutter& c, const BatchLists& part) {
    BatchLists& follower = next_lists(c.pass);
    for (Span span : part.spans) {
        const int64_t skipped = span.position == 0, first_row = span.first_row + skipped;
        span.first_row = std::ssize(follower.tokens);
        span.position += skipped - 1;
        span.rows -= skipped;
        for (int64_t row = first_row; row < first_row + span.rows; row++) {
            follower.tokens.push_back(part.tokens[row]);
            follower.output_rows.push_back(int32_t(row));
        }
        if (span.rows > 0) follower.spans.push_back(span);
    }
    if (!follower.spans.empty()) add_batch(c, follower, true);
}

static bool overlap_pays(const Plan& plan, int64_t rows) {
    constexpr int64_t kVramOverRam = 20;  // about the ratio of their rates
    const auto is_posted = [](const ExpertGroup& group) { return group.is_drafting || has_mailbox(group); };
    return !plan.streaming.is_used && !plan.placement.holds_experts &&
           std::ranges::all_of(plan.placement.groups, is_posted) &&
           rows * plan.token_experts.ram * kVramOverRam > 2 * plan.token_trunk.vram;
}

// A chunk runs all the layers that its last row needs, so it should end before the first row that needs an
// upper layer. The rows from there on are cut into three chunks of rising depth, unless the GPUs hold the
// experts: then every chunk would read the experts again.
static int64_t end_for_skipping(const BatchCutter& c, const BatchLists& all, int64_t first, int64_t end) {
    const auto [first_layer, look_back] = c.network.upper;
    const int64_t pieces = c.plan.placement.holds_experts ? 1 : 3;
    const int64_t upper_layers = c.network.layers - first_layer;
    for (size_t i = 0; i < all.spans.size() && look_back > 0; i++) {
        const Span& span = all.spans[i];
        const int64_t wanted_row = span.first_row + all.wanted_positions[i] - span.position;
        const int64_t least_rows = std::max(kShortSpanRows + 1, upper_layers * look_back / pieces / 2);
        for (int64_t piece = 1; piece <= pieces; piece++) {
            const int64_t skipped = ceil_div(upper_layers * piece, pieces);
            const int64_t cut = wanted_row - std::max<int64_t>(skipped - 1, 1) * look_back;
            if (cut - std::max(first, span.first_row) >= least_rows && cut < span.first_row + span.rows)
                end = std::min(end, cut);
        }
    }
    return end;
}

// Chunks are as even as whole pages allow, and a speculative span is never cut.
static int64_t part_end(const BatchCutter& c, const BatchLists& all, bool is_short, int64_t first) {
    const Plan& plan = c.plan;
    const int64_t rows = std::ssize(all.tokens);
    if (is_short) {
        const bool has_groups = first == 0 && all.spans.size() > 1 && overlap_pays(plan, rows);
        return has_groups ? all.spans[all.spans.size() / 2].first_row : rows;
    }
    const int64_t even_rows = round_up(ceil_div(rows, ceil_div(rows, plan.chunk_rows)), kPageRows);
    int64_t end = std::min(rows, first + std::min(even_rows, plan.chunk_rows));
    for (const Span& span : all.spans)
        if (span.speculative && span.first_row < end && end < span.first_row + span.rows)
            end = span.first_row;
    return end_for_skipping(c, all, first, end);
}

void cut_batches(const Network& network, const Plan& plan, PassKind kind, const BatchLists& all,
                 const IndexerScratch& indexer, PassBatches& pass) {
    const BatchCutter c = {network, plan, indexer, pass};
    const bool is_short = kind != PassKind::forward || std::ranges::all_of(all.spans, [](const Span& span) {
                              return span.rows <= kShortSpanRows;
                          });
    pass.batches.clear();
    pass.shape = {.kind = kind, .is_short = is_short};
    if (kind != PassKind::forward) return add_batch(c, all, false);
    for (int64_t first = 0; first < std::ssize(all.tokens);) {
        const int64_t end = part_end(c, all, is_short, first);
        const BatchLists& part = add_part(c, all, first, end);
        if (network.head.follow) add_follower(c, part);
        first = end;
    }
}

}  // namespace spillway
