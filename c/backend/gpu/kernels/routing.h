// Choosing a row's experts, and adding up what they give.

// Among the `count` values from `first` on in the scratch, how many come before the i-th: the higher, and the
// lower index on a tie. It stops counting at `enough`. The values are padded to whole runs of 16 with -inf.
DEVICE int rank_of(int first, int count, int i, int enough) {
    const float mine = scratch[first + i];
    int rank = 0;
    ROLLED for (int at = 0; at < count && rank < enough; at += 16) UNROLLED (j, 16) {
        const float other = scratch[first + at + j];
        rank += other > mine || (other == mine && at + j < i) ? 1 : 0;
    }
    return rank;
}

DEVICE int padded(int count) { return (count + 15) & ~15; }

// The experts' biased scores begin the scratch, and the groups' merits follow them.
DEVICE void drop_groups(int experts, int groups, int kept_groups) {
    const int size = experts / groups;
    ROLLED for (int g = thread_index(); g < padded(groups); g += thread_count()) {
        float best = -INFINITY, second = -INFINITY;
        ROLLED for (int e = g * size; e < (g + 1) * size && g < groups; e++) {
            second = max(second, min(best, scratch[e]));
            best = max(best, scratch[e]);
        }
        scratch[kExperts + g] = best + second;
    }
    barrier();
    ROLLED for (int e = thread_index(); e < experts; e += thread_count()) {
        if (rank_of(kExperts, groups, e / size, groups) >= kept_groups) scratch[e] = -INFINITY;
    }
    barrier();
}

// `top` and `total` are the softmax's.
DEVICE float score_of(Scoring scoring, float logit, float top, float total) {
    if (scoring == kSigmoid) return sigmoid(logit);
    return scoring == kSoftmax ? quick_divide(exp(logit - top), total) : sqrt(softplus(logit));
}

DEVICE void run_route(IN(RouteRow) op) {
    const int experts = op.logits.cols, top_k = op.top_k, step = thread_count();
    Floats logits = row_of(op.logits, block_x());
    const Scoring scoring = op.scoring;
    float top = -INFINITY, total = 0.0f;
    if (scoring == kSoftmax) {
        ROLLED for (int e = thread_index(); e < experts; e += step) top = max(top, AT(logits, e));
        top = block_max(top);
        ROLLED for (int e = thread_index(); e < experts; e += step) total += exp(AT(logits, e) - top);
        total = block_sum(total);
    }
    const bool by_table = IS_SET(op.table);
    Longs table = op.table + (by_table ? about[0].token * top_k : 0);
    bool is_bad = false;
    ROLLED for (int e = thread_index(); e < padded(experts); e += step) {
        scratch[e] = -INFINITY;
        if (e >= experts) continue;
        const float logit = AT(logits, e), bias = AT_OR(Floats, op.bias, e, 0.0f);
        scratch[e] = score_of(scoring, logit, top, total) + bias;
        if (!is_finite(logit) || !is_finite(scratch[e])) is_bad = true;
        if (by_table && e < top_k && uint64_t(AT(table, e)) >= uint64_t(experts)) is_bad = true;
    }
    Ints ids = op.ids + block_x() * top_k;
    Floats weights = op.weights + block_x() * top_k;
    if (block_any(is_bad)) {
        ROLLED for (int i = thread_index(); i < top_k; i += step) AT(ids, i) = -1;
        return;
    }
    if (op.groups > 1) drop_groups(experts, op.groups, op.kept_groups);
    float chosen = 0.0f;
    ROLLED for (int e = thread_index(); e < (by_table ? top_k : experts); e += step) {
        const int rank = by_table ? e : rank_of(0, experts, e, top_k), id = by_table ? int(AT(table, e)) : e;
        if (rank >= top_k) continue;
        const float score = score_of(scoring, AT(logits, id), top, total);
        AT(ids, rank) = id;
        AT(weights, rank) = score;
        chosen += score;
    }
    memory_barrier();
    chosen = block_sum(chosen) + 1e-20f;
    ROLLED for (int i = thread_index(); i < top_k; i += step) {
        AT(weights, i) = AT(weights, i) / (op.normalizes ? chosen : 1.0f) * op.scale;
    }
}

// The row of `outputs` for this rank of the block's token; negative if it is left out.
DEVICE int output_of(IN(SumRow) op, int rank) {
    const int pair = block_x() * op.top_k + rank, number = AT_OR(Ints, op.number_of, pair, pair);
    return op.end_number == 0 || number < op.end_number ? number - op.first_number : -1;
}

DEVICE void run_sum(IN(SumRow) op) {
    const int kTerms = 6, top_k = op.top_k;
    Row y = here(op.y), outputs = part_of(row_of(op.outputs, 0), op.y.cols);
    bool changes = uint64_t(op.start.data) != uint64_t(op.y.data);
    ROLLED for (int rank = 0; rank < top_k && !changes; rank++) changes = output_of(op, rank) >= 0;
    if (!changes) return;
    const bool is_damaged = AT_OR(Ints, op.ids, block_x() * top_k, 0) < 0;
    ROLLED for (int at = own_col(); at < y.count; at += col_step()) {
        vec4 sum = IS_SET(op.start.data) ? load(here(op.start), at) : vec4(0.0f);
        ROLLED for (int first = 0; first < top_k; first += kTerms) {
            int rows[kTerms];
            vec4 values[kTerms];
            float weights[kTerms];
            UNROLLED (b, kTerms) rows[b] = first + b < top_k ? output_of(op, first + b) : -1;
            UNROLLED (b, kTerms) {
                values[b] = load(row_at(outputs.data + wide_product(max(rows[b], 0), op.outputs.stride),
                                        rows[b] < 0 ? 0 : y.count),
                                 at);
                weights[b] =
                    rows[b] < 0 ? 0.0f : AT_OR(Floats, op.weights, block_x() * top_k + first + b, 1.0f);
            }
            UNROLLED (b, kTerms)
                if (!is_damaged) sum = multiply_add(values[b], weights[b], sum);
        }
        store(y, at, sum);
    }
    if (is_damaged && thread_index() == 0 && load_fresh(op.damaged_layer) < 0)
        AT(op.damaged_layer, 0) = op.layer;
}
