// The row ops that write state, or look back at earlier rows.

DEVICE void run_append(IN(AppendRow) op) {
    const GpuCache cache = op.cache;
    const int head_bytes = cache.row_bytes << cache.page_row_bits;
    Address first_head = cached_row(cache, about[0], 0, position());
    Floats x = row_of(op.x, block_x());
    ROLLED for (int first = thread_index(); first < op.x.cols; first += 2 * thread_count()) {
        float values[2];
        UNROLLED (b, 2) values[b] = AT(x, min(first + b * thread_count(), op.x.cols - 1));
        UNROLLED (b, 2) {
            const int col = first + b * thread_count(), head = col / cache.width;
            if (col < op.x.cols)
                set_cached_value(first_head + head * head_bytes, cache.format, col - head * cache.width,
                                 values[b]);
        }
    }
}

DEVICE void run_remember(IN(RememberRow) op) {
    if (about[0].first_row + about[0].rows - block_x() > op.recent.ring_rows) return;
    scale_row(part_of(ring_row(op.recent, about[0], position()), op.recent.x.cols), here(op.recent.x), 1.0f,
              false);
}

DEVICE void run_previous(IN(PreviousRow) op) {
    Floats before = recent_row(op.recent, about[0], max(position() - 1, 0));
    scale_row(here(op.y), row_at(before, position() == 0 ? 0 : op.y.cols), 1.0f, false);
}

// One channel of the `count` sources, the first of which is at `first`. The softmax is brought up to date
// position by position.
DEVICE float pool(IN(CompressRow) op, int channel, int first, int count) {
    const int ratio = 1 << op.cache.ratio_bits, cols = op.values.x.cols;
    float top = -INFINITY, total = 0.0f, sum = 0.0f;
    ROLLED for (int done = 0; done < count; done += 2 * kBatch) {
        float gates[2 * kBatch], values[2 * kBatch];
        UNROLLED (b, 2 * kBatch) {
            const int i = min(done + b, count - 1),
                      col = channel + (i < count - ratio ? 0 : cols - op.cache.width);
            Floats gate_row = Floats(sources[2 * i]);
            gates[b] = AT_OR(Floats, gate_row, col, 0.0f) +
                       AT_OR(Floats, op.position_bias, ((first + i) & (ratio - 1)) * cols + col, 0.0f);
            values[b] = AT(Floats(sources[2 * i + 1]), col);
        }
        UNROLLED (b, 2 * kBatch) {
            const float gate = done + b < count ? gates[b] : -INFINITY;
            const float higher = max(top, gate), keep = exp(top - higher), share = exp(gate - higher);
            total = total * keep + share;
            sum = sum * keep + share * values[b];
            top = higher;
        }
    }
    return quick_divide(sum, total);
}

// The row that completes a block pools it.
DEVICE void run_compress(IN(CompressRow) op) {
    const int ratio = 1 << op.cache.ratio_bits, width = op.cache.width, end = position() + 1,
              start = end - ratio;
    const int y_cols = op.y.cols;
    Floats y = row_of(op.y, block_x());
    if ((end & (ratio - 1)) != 0) {
        ROLLED for (int c = thread_index(); c < y_cols; c += thread_count()) AT(y, c) = 0.0f;
        return;
    }
    const int first = op.is_pooled ? end - 1 : op.values.x.cols > width && start > 0 ? start - ratio : start;
    if (first + thread_index() < end) {
        sources[2 * thread_index()] =
            IS_SET(op.gates.x.data) ? uint64_t(recent_row(op.gates, about[0], first + thread_index())) : 0ul;
        sources[2 * thread_index() + 1] = uint64_t(recent_row(op.values, about[0], first + thread_index()));
    }
    barrier();
    const int kPooled = kMostRotatedCols;  // in the scratch, after the turns
    float squares = 0.0f;
    ROLLED for (int c = thread_index(); c < width; c += thread_count()) {
        const float pooled = pool(op, c, first, end - first);
        scratch[kPooled + c] = pooled;
        squares += pooled * pooled;
    }
    const float inverse = inverse_rms(block_sum(squares), width, op.eps),
                scale = IS_SET(op.gain) ? inverse : 1.0f;
    ROLLED for (int c = thread_index(); c < width; c += thread_count()) {
        scratch[kPooled + c] = AT_OR(Floats, op.gain, c, 1.0f) * (scratch[kPooled + c] * scale);
        if (c < y_cols) AT(y, c) = scratch[kPooled + c];
    }
    GpuRotation rotation = op.rotation;
    find_turns(rotation, start);
    ROLLED for (int pair = thread_index(); pair < width / max(rotation.head_cols, 1) * rotation.pairs;
                pair += thread_count()) {
        const int at = kPooled + first_of_pair(rotation, pair), partner = at + partner_offset(rotation);
        const vec2 turned = turn(rotation, pair, vec2(scratch[at], scratch[partner]));
        scratch[at] = turned.x;
        scratch[partner] = turned.y;
    }
    barrier();
    Address to = cached_row(op.cache, about[0], 0, start >> op.cache.ratio_bits);
    ROLLED for (int c = thread_index(); c < width; c += thread_count())
        set_cached_value(to, op.cache.format, c, scratch[kPooled + c]);
}

DEVICE void run_short_conv(IN(ShortConvRow) op) {
    const int cols = op.y.cols, n = op.tap_count, first = position() - (n - 1) * op.dilation;
    if (thread_index() < n)
        sources[thread_index()] =
            uint64_t(recent_row(op.x, about[0], max(first + thread_index() * op.dilation, 0)));
    barrier();
    Row y = here(op.y), taps = {op.taps + first_col() * n, y.count * n};
    ROLLED for (int at = own_col(); at < y.count; at += col_step()) {
        vec4 sum = vec4(0.0f);
        if (n == 4 && first >= 0) {  // a channel's taps are one load
            vec4 x[4];
            UNROLLED (j, 4) x[j] = load(part_of(Floats(sources[j]), cols), at);
            UNROLLED (i, 4)
                sum[i] = add_dot(load(taps, 4 * (at + i)), vec4(x[0][i], x[1][i], x[2][i], x[3][i]), 0.0f);
        } else {
            ROLLED for (int j = (max(0, -first) + op.dilation - 1) / op.dilation; j < n; j++) {
                const vec4 x = load(part_of(Floats(sources[j]), cols), at);
                UNROLLED (i, 4) sum[i] = fma(AT(taps.data, min(at + i, y.count - 1) * n + j), x[i], sum[i]);
            }
        }
        store(y, at, sum * sigmoids(sum));
    }
}
