// The delta rule. A block holds one head's state in its registers for a whole span, so the state
// crosses memory once. Eight neighbouring threads share some columns of the state, and split its keys.
// Short spans take the plain recurrence row by row. Long ones take a chunk of rows at a time, by the
// equations in cpu/delta_rule.cpp. Columns do not depend on each other, so where heads are few, several
// blocks each take a share of them. All of a block's threads prepare the rows, and those of its share do the
// rest.
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/device.h"

KERNEL_BEGIN(delta_rule, DeltaRule)
CONSTANT(0, int, kDim);  // zeros pad the head's dimension to this
CONSTANT(1, int, kChunkRows);
LAUNCH_BOUNDS(kDeltaThreads, 1);

CONST int kParts = 8, kRowFours = kDim / 4;
CONST int kFours = kRowFours / kParts, kCols = kDim * kParts / kDeltaThreads;  // of the state, in a thread
CONST int kLaneFours = kRowFours / kWarpSize;                                  // of a row that a warp has

BLOCK_SHARED(vec4, decays, kChunkRows* kRowFours);
BLOCK_SHARED(vec4, keys, kChunkRows* kRowFours);
BLOCK_SHARED(vec4, queries, kChunkRows* kRowFours);
BLOCK_SHARED(float, values, kChunkRows* kDim);
BLOCK_SHARED(float, betas, kChunkRows);

// For long spans.
BLOCK_SHARED(float, key_overlaps, kChunkRows* kChunkRows);
BLOCK_SHARED(float, query_overlaps, kChunkRows* kChunkRows);
BLOCK_SHARED(float, recalled, kChunkRows* kDim);
BLOCK_SHARED(vec4, whole_decay, kRowFours);

vec4 state[kCols * kFours];

DEVICE int part() { return thread_index() % kParts; }
DEVICE int own_four(int f) { return f * kParts + part(); }
DEVICE int own_col(int c) { return thread_index() / kParts * kCols + c; }

DEVICE bool is_in_share(int col) { return col * a.shares / kDim == block_z(); }
DEVICE bool holds_state() { return is_in_share(own_col(0)); }  // alike within a warp

// The i-th value of the state that this thread holds.
DEVICE int key_of(int i) { return own_four(i / kCols / 4) * 4 + i / kCols % 4; }
DEVICE bool is_real(int i) { return key_of(i) < a.dim && own_col(i % kCols) < a.dim && holds_state(); }
#define STATE_VALUE(i) state[(i) % kCols * kFours + (i) / kCols / 4][(i) / kCols % 4]

DEVICE void store_state(Floats stored) {
    UNROLLED (i, 4 * kFours * kCols)
        if (is_real(i)) AT(stored, key_of(i) * a.dim + own_col(i % kCols)) = STATE_VALUE(i);
}

// By a warp: row i of the chunk.
DEVICE void prepare_row(int i, int row, int head) {
    const int dim = a.dim, first = head * dim, first_of_key = head / (a.v.cols / a.k.cols) * dim;
    const bool decays_alike = a.decay.cols == a.heads;
    const float rate = exp(AT(a.a_log, head));
    const float head_z = AT(row_of(a.decay, row), head) + AT(a.decay_bias, head);
    Floats decay_row = row_of(a.decay, row) + (decays_alike ? 0 : first);
    Floats decay_bias = a.decay_bias + (decays_alike ? 0 : first);
    const int decay_cols = decays_alike ? 0 : dim;
    vec4 k[kLaneFours], q[kLaneFours], v[kLaneFours], z[kLaneFours];
    float k_squares = 0.0f, q_squares = 0.0f;
    UNROLLED (j, kLaneFours) {
        const int col = 4 * (j * kWarpSize + lane_index());
        k[j] = load_some(row_of(a.k, row) + first_of_key, col, dim);
        q[j] = load_some(row_of(a.q, row) + first_of_key, col, dim);
        v[j] = load_some(row_of(a.v, row) + first, col, dim);
        z[j] = load_some(decay_row, col, decay_cols) + load_some(decay_bias, col, decay_cols);
        if (decays_alike) z[j] = vec4(head_z);
        k_squares = add_dot(k[j], k[j], k_squares);
        q_squares = add_dot(q[j], q[j], q_squares);
    }
    if (lane_index() == 0) betas[i] = sigmoid(AT(row_of(a.beta, row), head));
    const float k_scale = 1.0f / sqrt(warp_sum(k_squares, kWarpSize) + 1e-6f);
    const float q_scale = 1.0f / sqrt((warp_sum(q_squares, kWarpSize) + 1e-6f) * float(dim));
    UNROLLED (j, kLaneFours) {
        const int at = i * kRowFours + j * kWarpSize + lane_index();
        vec4 decay;
        UNROLLED (c, 4) {
            decay[c] = exp(a.lower_bound != 0.0f ? a.lower_bound * sigmoid(rate * z[j][c])
                                                 : -rate * softplus(z[j][c]));
            values[4 * at + c] = v[j][c];
        }
        decays[at] = decay;
        keys[at] = k[j] * k_scale;
        queries[at] = q[j] * q_scale;
    }
}

DEVICE float component(vec4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Row i of the chunk. `y` and `log_row` are the head's; the latter may be null.
DEVICE void advance(int i, Floats y, Floats log_row) {
    vec4 k[kFours];
    float u[kCols], outputs[kCols];
    UNROLLED (c, kCols) {
        u[c] = 0.0f;
        outputs[c] = 0.0f;
    }
    UNROLLED (f, kFours) {
        const vec4 decay = decays[i * kRowFours + own_four(f)];
        k[f] = keys[i * kRowFours + own_four(f)];
        UNROLLED (c, kCols) {
            state[c * kFours + f] = state[c * kFours + f] * decay;
            u[c] = add_dot(state[c * kFours + f], k[f], u[c]);
        }
    }
    UNROLLED (c, kCols) u[c] = betas[i] * (values[i * kDim + own_col(c)] - warp_sum(u[c], kParts));
    UNROLLED (f, kFours) {
        const vec4 q = queries[i * kRowFours + own_four(f)];
        UNROLLED (c, kCols) {
            state[c * kFours + f] = multiply_add(k[f], u[c], state[c * kFours + f]);
            outputs[c] = add_dot(state[c * kFours + f], q, outputs[c]);
        }
    }
    UNROLLED (c, kCols) {
        const int col = own_col(c);
        const float sum = warp_sum(outputs[c], kParts);
        if (part() > 0 || col >= a.dim) continue;
        AT(y, col) = sum;
        if (!IS_SET(log_row)) continue;
        AT(log_row, col) = component(decays[i * kRowFours + col / 4], col % 4);
        AT(log_row, a.dim + col) = component(keys[i * kRowFours + col / 4], col % 4);
        AT(log_row, 2 * a.dim + col) = u[c];
    }
}

// Over each `width` neighbours: the lower half of them get the sum of `lower`, and the upper half that of
// `upper`.
DEVICE float sum_both(float lower, float upper, int width) {
    const bool is_upper = (thread_index() & width / 2) != 0;
    return warp_sum((is_upper ? upper : lower) + exchange(is_upper ? lower : upper, width / 2), width / 2);
}

// Warp j follows key j through the later rows. Afterwards keys and queries are decayed from the chunk's start
// to their row, and `decays` holds each key decayed to the chunk's end.
DEVICE void find_overlaps(int count) {
    const int j = warp_index(), first = lane_index() * kLaneFours;
    vec4 key[kLaneFours], so_far[kLaneFours];
    UNROLLED (f, kLaneFours) {
        if (j >= count) break;
        key[f] = keys[j * kRowFours + first + f];
        so_far[f] = decays[first + f];
        for (int i = 1; i <= j; i++) so_far[f] = so_far[f] * decays[i * kRowFours + first + f];
    }
    UNROLLED_TWICE for (int i = j; i < count; i++) {
        float with_key = 0.0f, with_query = 0.0f;
        UNROLLED (f, kLaneFours) {
            const int at = i * kRowFours + first + f;
            if (i > j) key[f] = key[f] * decays[at];
            with_key = add_dot(key[f], keys[at], with_key);
            with_query = add_dot(key[f], queries[at], with_query);
        }
        const float overlap = sum_both(with_key, with_query, kWarpSize);
        if (lane_index() == 0) key_overlaps[i * kChunkRows + j] = overlap;
        if (lane_index() == kWarpSize / 2) query_overlaps[i * kChunkRows + j] = overlap;
    }
    barrier();
    UNROLLED (f, kLaneFours) {
        if (j >= count) break;
        const int at = j * kRowFours + first + f;
        keys[at] = keys[at] * so_far[f];
        queries[at] = queries[at] * so_far[f];
        decays[at] = key[f];
        if (j + 1 == count) whole_decay[first + f] = so_far[f];
    }
}

// What the state gives for each row's key is taken off its value, and what it gives for its query is kept.
DEVICE void recall(int count) {
    UNROLLED_TWICE for (int i = 0; i < count; i++) {
        float of_key[kCols], of_query[kCols];
        UNROLLED (f, kFours) {
            const vec4 k = keys[i * kRowFours + own_four(f)], q = queries[i * kRowFours + own_four(f)];
            UNROLLED (c, kCols) {
                of_key[c] = add_dot(state[c * kFours + f], k, f == 0 ? 0.0f : of_key[c]);
                of_query[c] = add_dot(state[c * kFours + f], q, f == 0 ? 0.0f : of_query[c]);
            }
        }
        UNROLLED (c, kCols) {
            const float sum = sum_both(of_key[c], of_query[c], kParts);
            if (part() == 0) values[i * kDim + own_col(c)] -= sum;
            if (part() == kParts / 2) recalled[i * kDim + own_col(c)] = sum;
        }
    }
}

// A thread for each column turns the values into u, and writes y.
DEVICE void solve(int count, Floats y) {
    const int col = thread_index();
    float u[kChunkRows];
    UNROLLED (i, kChunkRows) {
        if (i >= count || col >= a.dim || !is_in_share(col)) return;
        float left = values[i * kDim + col], sum = recalled[i * kDim + col];
        UNROLLED (j, kChunkRows) {
            if (j >= i) break;
            left = fma(-key_overlaps[i * kChunkRows + j], u[j], left);
            sum = fma(query_overlaps[i * kChunkRows + j], u[j], sum);
        }
        u[i] = betas[i] * left;
        values[i * kDim + col] = u[i];
        AT(y, i * a.y.stride + col) = fma(query_overlaps[i * kChunkRows + i], u[i], sum);
    }
}

DEVICE void advance_chunk(int count, Floats y) {
    find_overlaps(count);
    barrier();
    if (holds_state()) recall(count);
    barrier();
    solve(count, y);
    barrier();
    if (!holds_state()) return;
    UNROLLED (i, kFours * kCols) state[i] = state[i] * whole_decay[own_four(i % kFours)];
    UNROLLED_TWICE for (int j = 0; j < count; j++) UNROLLED (i, kFours * kCols) state[i] = multiply_add(
        decays[j * kRowFours + own_four(i % kFours)], values[j * kDim + own_col(i / kFours)], state[i]);
}

DEVICE Floats logged(BatchRow span, int position) {
    return Floats(span.fixed_block + uint64_t(a.log_offset_bytes)) +
           (block_x() * a.log_rows + position % a.log_rows) * 3 * a.dim;
}

DEVICE void run() {
    BatchRow span = AT(a.spans, block_y());
    const int head = block_x(), dim = a.dim;
    Floats stored = Floats(span.fixed_block + uint64_t(a.offset_bytes)) + head * dim * dim;
    for (int at = thread_index() * 32; kStartsEarly && at < dim * dim; at += kDeltaThreads * 32)
        prefetch(Address(stored + at));
    await_inputs();
    UNROLLED (i, 4 * kFours * kCols)
        STATE_VALUE(i) =
            span.committed > 0 && is_real(i) ? AT(stored, key_of(i) * dim + own_col(i % kCols)) : 0.0f;
    for (int position = span.committed; position < span.position; position++) {
        Floats update = logged(span, position);
        UNROLLED (i, 4 * kFours * kCols)
            if (is_real(i))
                STATE_VALUE(i) = fma(AT(update, dim + key_of(i)), AT(update, 2 * dim + own_col(i % kCols)),
                                     STATE_VALUE(i) * AT(update, key_of(i)));
    }
    if (span.speculative && span.committed < span.position) store_state(stored);
    for (int first = 0; first < span.rows; first += kChunkRows) {
        const int count = min(kChunkRows, span.rows - first), row = span.first_row + first;
        barrier();
        if (warp_index() < count) prepare_row(warp_index(), row + warp_index(), head);
        barrier();
        Floats y = row_of(a.y, row) + head * dim;
        if (span.rows > a.short_rows) advance_chunk(count, y);
        for (int i = 0; i < count && span.rows <= a.short_rows && holds_state(); i++)
            advance(i, y + i * a.y.stride,
                    span.speculative ? logged(span, span.position + first + i) : Floats(0ul));
    }
    if (!span.speculative) store_state(stored);
}
KERNEL_END
