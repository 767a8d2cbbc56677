// Residual streams that are more than a sum: attention over depth, and hyper-connections.

CONST int kMostStreams = 16;

// y = the sum over j of scratch[j] * source j, which are the `count` blocks of `bank` and then `last`.
DEVICE void weighted_sum(Row y, Floats bank, int count, Floats last, int terms) {
    ROLLED for (int at = own_col(); at < y.count; at += col_step()) {
        vec4 sum = vec4(0.0f);
        ROLLED for (int first = 0; first < terms; first += kBatch) {
            vec4 values[kBatch];
            UNROLLED (b, kBatch) {
                const int j = first + b;
                values[b] = load(row_at(j < count ? bank + j * y.count : last, j < terms ? y.count : 0), at);
            }
            UNROLLED (b, kBatch) sum = multiply_add(values[b], scratch[min(first + b, terms - 1)], sum);
        }
        store(y, at, sum);
    }
}

DEVICE void run_mix_residuals(IN(MixResidualsRow) op) {
    const int width = op.x.cols, count = op.bank.cols / width, kScores = 2048;  // in the scratch
    Floats bank = row_of(op.bank, block_x()), last = row_of(op.x, block_x());
    Row gain = {op.gain, width}, query = {op.query, width};
    ROLLED for (int j = 0; j <= count; j++) {
        Row source = row_at(j < count ? bank + j * width : last, width);
        float squares = 0.0f, score = 0.0f;
        ROLLED for (int at = own_col(); at < width; at += kBatch * col_step()) UNROLLED (b, kBatch) {
            const int col = at + b * col_step();
            const vec4 values = load(source, col);
            squares = add_dot(values, values, squares);
            score = add_dot(values, load(gain, col) * load(query, col), score);
        }
        score = block_sum(score) * inverse_rms(block_sum(squares), width, op.eps);
        if (thread_index() == 0) scratch[kScores + j] = score;
    }
    barrier();
    float top = -INFINITY, total = 0.0f;
    ROLLED for (int j = 0; j <= count; j++) top = max(top, scratch[kScores + j]);
    ROLLED for (int j = 0; j <= count; j++) total += exp(scratch[kScores + j] - top);
    ROLLED for (int j = thread_index(); j <= count; j += thread_count()) {
        scratch[j] = quick_divide(exp(scratch[kScores + j] - top), total);
    }
    barrier();
    weighted_sum(here(op.y), bank, count, last, count + 1);
}

DEVICE void run_read_streams(IN(ReadStreamsRow) op) {
    const int m = op.count, i = min(thread_index(), op.mix.cols - 1);
    Floats mix_row = row_of(op.mix, block_x());
    Row streams = here(op.streams);
    const float raw = AT(mix_row, i) * AT(op.scale, i < m ? 0 : i < 2 * m ? 1 : 2), base = AT(op.base, i);
    const float squares = block_sum(own_squares(streams, own_col(), col_step()));
    const float logit = raw * inverse_rms(squares, streams.count, op.norm_eps) + base;
    if (thread_index() < op.mix.cols) {
        scratch[i] = i < m       ? sigmoid(logit) + op.eps
                     : i < 2 * m ? op.post_scale * sigmoid(logit) + op.post_eps
                                 : logit;
        AT(mix_row, i) = scratch[i];
    }
    barrier();
    if (IS_SET(op.y.data)) weighted_sum(here(op.y), streams.data, m, streams.data, m);
}

// What pads the matrix stays zero, even if eps is.
DEVICE float inverse_sum(float sum, float eps) { return quick_divide(1.0f, max(sum + eps, 1e-37f)); }

// Up to kUsualStreams: each thread has all of C in its registers.
DEVICE void balance_few(Floats c, int m, int rounds, float eps) {
    vec4 rows[kUsualStreams];
    UNROLLED (j, kUsualStreams) {
        UNROLLED (k, kUsualStreams) rows[j][k] = k < m ? AT(c, min(j, m - 1) * m + k) : -INFINITY;
        const float top = max_of(rows[j]);
        UNROLLED (k, kUsualStreams) rows[j][k] = exp(rows[j][k] - top);
        const float total = sum_of(rows[j]);
        UNROLLED (k, kUsualStreams)
            rows[j][k] = j < m && k < m ? quick_divide(rows[j][k], total) + eps : 0.0f;
    }
    ROLLED for (int done = 0; done < rounds; done++) {
        UNROLLED (j, kUsualStreams)
            if (done > 0) rows[j] = rows[j] * inverse_sum(sum_of(rows[j]), eps);
        vec4 scales = (rows[0] + rows[1]) + (rows[2] + rows[3]);
        UNROLLED (k, kUsualStreams) scales[k] = inverse_sum(scales[k], eps);
        UNROLLED (j, kUsualStreams) rows[j] = rows[j] * scales;
    }
    UNROLLED (j, kUsualStreams)
        if (j < m) store_some(c + j * m, 0, m, rows[j]);
}

// C lies in the scratch, where thread i normalises the m values from i * `first_step` on, `step` apart.
DEVICE void normalise_lines(int m, int first_step, int step, float eps) {
    const int first = thread_index() * first_step;
    float total = 0.0f;
    ROLLED for (int i = 0; i < m && thread_index() < m; i++) total += scratch[first + i * step];
    ROLLED for (int i = 0; i < m && thread_index() < m; i++) {
        scratch[first + i * step] *= inverse_sum(total, eps);
    }
    barrier();
}

DEVICE void run_balance(IN(BalanceRow) op) {
    const int m = op.count, i = thread_index();
    if (m <= kUsualStreams) {
        const int row = block_x() * op.block_rows + i;
        if (i < op.block_rows && row < op.mix.rows)
            balance_few(row_of(op.mix, row) + 2 * m, m, op.rounds, op.eps);
        return;
    }
    Floats c = row_of(op.mix, block_x()) + 2 * m;
    float top = -INFINITY, total = 0.0f;
    ROLLED for (int k = 0; k < m && i < m * m; k++) top = max(top, AT(c, i / m * m + k));
    ROLLED for (int k = 0; k < m && i < m * m; k++) total += exp(AT(c, i / m * m + k) - top);
    if (i < m * m) scratch[i] = quick_divide(exp(AT(c, i) - top), total) + op.eps;
    barrier();
    ROLLED for (int done = 0; done < op.rounds; done++) {
        if (done > 0) normalise_lines(m, m, 1, op.eps);
        normalise_lines(m, 1, m, op.eps);
    }
    if (i < m * m) AT(c, i) = scratch[i];
}

// The block's part of stream j; empty if there is none.
DEVICE Row stream_of(GpuTensor streams, int width, int j) {
    Row row = part_of(row_of(streams, block_x()) + j * width, width);
    return row_at(row.data, j * width < streams.cols ? row.count : 0);
}

DEVICE Row stream_row(IN(WriteStreamsRow) op, int j) { return stream_of(op.streams, op.x.cols, j); }

// The i-th of post and then C.
DEVICE float write_weight(IN(WriteStreamsRow) op, int i) {
    const int m = op.count, cols = op.mix.cols;
    const float given = AT(row_of(op.mix, block_x()), min(cols == m ? i : m + i, cols - 1));
    if (i < m) return cols == m ? 2.0f * sigmoid(given) : given;
    return cols > 2 * m ? given : (i - m) % (m + 1) == 0 ? 1.0f : 0.0f;
}

// The streams are rewritten in place, so a thread holds them all: the usual few at four columns, or else at
// one.
DEVICE void run_write_streams(IN(WriteStreamsRow) op) {
    const int m = op.count;  // the scratch has `post`, and then C
    Row x = here(op.x);
    ROLLED for (int first = 0; first < x.count; first += col_step()) {
        const int at = first + own_col();
        const vec4 added = load(x, at);
        vec4 old[kUsualStreams];
        UNROLLED (j, kUsualStreams) old[j] = load(stream_row(op, j), at);
        if (first == 0) {  // while those are on their way
            ROLLED for (int i = thread_index(); i < m + m * m; i += thread_count()) scratch[i] =
                write_weight(op, i);
            barrier();
        }
        if (m > kUsualStreams) break;
        ROLLED for (int k = 0; k < m; k++) {
            vec4 sum = added * scratch[k];
            UNROLLED (j, kUsualStreams)
                if (j < m) sum = multiply_add(old[j], scratch[m + j * m + k], sum);
            store(stream_row(op, k), at, sum);
        }
    }
    ROLLED for (int col = thread_index(); col < x.count && m > kUsualStreams; col += thread_count()) {
        float old[kMostStreams];
        UNROLLED (j, kMostStreams) old[j] = j < m ? AT(stream_row(op, j).data, col) : 0.0f;
        ROLLED for (int k = 0; k < m; k++) {
            float sum = AT(x.data, col) * scratch[k];
            UNROLLED (j, kMostStreams)
                if (j < m) sum = fma(old[j], scratch[m + j * m + k], sum);
            AT(stream_row(op, k).data, col) = sum;
        }
    }
}

DEVICE void run_sum_streams(IN(SumStreamsRow) op) {
    const int m = op.count, width = op.y.cols;
    const bool has_gates = op.weights.cols > m;
    Row y = here(op.y);
    Floats weights = row_of(op.weights, block_x());
    ROLLED for (int at = own_col(); at < y.count; at += col_step()) {
        vec4 sum = vec4(0.0f);
        ROLLED for (int first = 0; first < m; first += kBatch) {
            vec4 values[kBatch], factors[kBatch];
            UNROLLED (b, kBatch) {
                const int j = min(first + b, m - 1);
                values[b] = load(stream_of(op.streams, width, first + b), at);
                if (has_gates)
                    factors[b] = load(stream_of(op.weights, width, j), at);
                else
                    factors[b] = vec4(AT_OR(Floats, weights, j, 1.0f / float(m)));
            }
            UNROLLED (b, kBatch) sum = sum + values[b] * (has_gates ? sigmoids(factors[b]) : factors[b]);
        }
        store(y, at, sum);
    }
}

DEVICE void run_gate_streams(IN(GateStreamsRow) op) {
    const int width = op.value.cols;
    ROLLED for (int j = 0; j * width < op.y.cols; j++) {
        Row x = stream_of(op.streams, width, j), key = stream_of(op.keys, width, j);
        Row x_gain = {op.stream_gain + j * width, width}, key_gain = {op.key_gain + j * width, width};
        float x_squares = 0.0f, key_squares = 0.0f, product = 0.0f;
        ROLLED for (int at = own_col(); at < width; at += col_step()) {
            const vec4 own = load(x, at), keyed = load(key, at);
            x_squares = add_dot(own, own, x_squares);
            key_squares = add_dot(keyed, keyed, key_squares);
            product = add_dot(own * load(x_gain, at), keyed * load(key_gain, at), product);
        }
        float score = block_sum(product) * inversesqrt(float(width));
        score *= inverse_rms(block_sum(x_squares), width, op.eps);
        score *= inverse_rms(block_sum(key_squares), width, op.eps);
        const float root = sqrt(max(abs(score), 1e-6f));
        scale_row(stream_of(op.y, width, j), here(op.value),
                  sigmoid(score > 0.0f   ? root
                          : score < 0.0f ? -root
                                         : score),
                  op.add);
    }
}
