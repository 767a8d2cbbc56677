// Residual streams that are more than a sum: attention over depth, and hyper-connections.

CONST int kUsualStreams = 4, kMostStreams = 16;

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
        scratch[i] = i < m ? sigmoid(logit) + op.eps : i < 2 * m ? 2.0f * sigmoid(logit) : logit;
        AT(mix_row, i) = scratch[i];
    }
    barrier();
    weighted_sum(here(op.y), streams.data, m, streams.data, m);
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
    Floats c = row_of(op.mix, block_x()) + 2 * m;
    if (m <= kUsualStreams) {
        if (i == 0) balance_few(c, m, op.rounds, op.eps);
        return;
    }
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

DEVICE Row stream_row(IN(WriteStreamsRow) op, int j) {
    Row row = part_of(row_of(op.streams, block_x()) + j * op.x.cols, op.x.cols);
    return row_at(row.data, j < op.count ? row.count : 0);
}

// The streams are rewritten in place, so a thread holds them all: the usual few at four columns, or else at
// one.
DEVICE void run_write_streams(IN(WriteStreamsRow) op) {
    const int m = op.count;  // the scratch has `post`, and then C
    Row x = here(op.x);
    Floats post = row_of(op.mix, block_x()) + m;
    ROLLED for (int first = 0; first < x.count; first += col_step()) {
        const int at = first + own_col();
        const vec4 added = load(x, at);
        vec4 old[kUsualStreams];
        UNROLLED (j, kUsualStreams) old[j] = load(stream_row(op, j), at);
        if (first == 0) {  // while those are on their way
            ROLLED for (int i = thread_index(); i < m + m * m; i += thread_count()) scratch[i] = AT(post, i);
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
