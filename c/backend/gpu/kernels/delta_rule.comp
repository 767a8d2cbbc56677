// The delta rule, row by row. The columns of a head's state do not depend on each other, so a block takes
// kDeltaCols of them, and holds those in its registers for a whole span: the state crosses memory once. Eight
// neighbouring threads share four columns, and split the keys. That is half of the block. The other half
// prepares the next chunk of rows meanwhile.
#include "backend/gpu/kernels/delta_rule.h"
#include "backend/gpu/kernels/device.h"

KERNEL_BEGIN(delta_rule, DeltaRule)
CONSTANT(0, int, kDim);         // zeros pad the head's dimension to this
CONSTANT(1, bool, kIsWhole);    // it needs none, and all rows are aligned
CONSTANT(2, int, kLongBlocks);  // if not 0, no span is speculative, and so many blocks share a multiprocessor
LAUNCH_BOUNDS(kDeltaThreads, kLongBlocks > 0 ? kLongBlocks : kDim > 128 ? 1 : 2);

CONST int kHolders = kDeltaThreads / 2, kParts = 8, kRowFours = kDim / 4;
CONST int kFours = kRowFours / kParts;  // of keys, in a thread that holds state
CONST int kTeam = kWarpSize < 16 ? kWarpSize : 16, kLaneFours = kRowFours / kTeam;  // a team prepares a row
CONST int kChunkRows = 1024 / kDim, kRingRows = 2 * kChunkRows;

BLOCK_SHARED(vec4, decays, kRingRows* kRowFours);
BLOCK_SHARED(vec4, keys, kRingRows* kRowFours);
BLOCK_SHARED(vec4, queries, kRingRows* kRowFours);
BLOCK_SHARED(vec4, values, kRingRows* kDeltaCols / 4);
BLOCK_SHARED(float, betas, kRingRows);
BLOCK_SHARED(float, overlaps, kRingRows);  // of a row's key with its query

BatchRow span;
vec4 state[4 * kFours];  // the thread's columns, for each of its keys

DEVICE int part() { return thread_index() % kParts; }
DEVICE int own_four(int f) { return f * kParts + part(); }
DEVICE int own_key(int i) { return own_four(i / 4) * 4 + i % 4; }
DEVICE int own_col() { return block_z() * kDeltaCols + thread_index() / kParts * 4; }
DEVICE bool is_real(int i) { return kIsWhole || (own_key(i) < a.dim && own_col() < a.dim); }

DEVICE Floats stored_row(int key) {
    return Floats(span.fixed_block + uint64_t(a.offset_bytes)) + (block_x() * a.dim + key) * a.dim;
}

DEVICE Floats logged(int position) {
    return Floats(span.fixed_block + uint64_t(a.log_offset_bytes)) +
           (block_x() * a.log_rows + position % a.log_rows) * 3 * a.dim;
}

// Four columns from `col` on, of a head that starts at `row`.
DEVICE vec4 load_columns(Floats row, int col) {
    if (!kIsWhole) return load_some(row, col, a.dim);
    return AT(Vec4s(row + col), 0);
}

DEVICE void store_state() {
    UNROLLED (i, 4 * kFours) {
        if (kIsWhole) AT(Vec4s(stored_row(own_key(i)) + own_col()), 0) = state[i];
        if (!kIsWhole && is_real(i)) store_some(stored_row(own_key(i)), own_col(), a.dim, state[i]);
    }
}

// With the logged updates that have since been committed.
DEVICE void load_state() {
    UNROLLED (i, 4 * kFours) {
        state[i] = vec4(0.0f);
        if (span.committed > 0 && is_real(i)) state[i] = load_columns(stored_row(own_key(i)), own_col());
    }
    ROLLED for (int position = span.committed; position < span.position; position++) {
        Floats update = logged(position);
        const vec4 u = load_some(update + 2 * a.dim, own_col(), a.dim);
        UNROLLED (i, 4 * kFours)
            if (is_real(i))
                state[i] = multiply_add(u, AT(update, a.dim + own_key(i)), state[i] * AT(update, own_key(i)));
    }
    if (span.speculative && span.committed < span.position) store_state();
}

DEVICE float decay_of(float z, float rate) {
    return exp(a.lower_bound != 0.0f ? a.lower_bound * sigmoid(rate * z) : -rate * softplus(z));
}

// One team of kTeam threads prepares the span's i-th row, or past the span's end its last row again. It also
// prefetches the row that it will prepare later.
DEVICE void prepare_row(int i) {
    const int head = block_x(), row = span.first_row + min(i, span.rows - 1), slot = i % kRingRows;
    const int first = head * a.dim, first_of_key = head / (a.v.cols / a.k.cols) * a.dim,
              member = thread_index() % kTeam;
    const bool decays_alike = a.decay.cols == a.heads;
    const float rate = exp(AT(a.a_log, head)), beta = AT(row_of(a.beta, row), head);
    const float head_z = AT(row_of(a.decay, row), head) + AT(a.decay_bias, head);
    Floats k_row = row_of(a.k, row) + first_of_key, q_row = row_of(a.q, row) + first_of_key;
    Floats v_row = row_of(a.v, row) + first, decay_row = row_of(a.decay, row) + (decays_alike ? head : first);
    vec4 k[kLaneFours], q[kLaneFours], v[kDeltaCols / 4 / kTeam], z[kLaneFours];
    float k_squares = 0.0f, q_squares = 0.0f, overlap = 0.0f;
    UNROLLED (j, kDeltaCols / 4 / kTeam)
        v[j] = load_columns(v_row, block_z() * kDeltaCols + 4 * (j * kTeam + member));
    UNROLLED (j, kLaneFours) {
        const int col = 4 * (j * kTeam + member);
        k[j] = load_columns(k_row, col);
        q[j] = load_columns(q_row, col);
        z[j] = load_columns(decays_alike ? k_row : decay_row, col) +
               load_columns(decays_alike ? k_row : a.decay_bias + first, col);
    }
    if (kPrefetches && kIsWhole && i + kRingRows < span.rows) {
        const int which = member / 4;
        Floats later = which == 0   ? k_row + kRingRows * a.k.stride
                       : which == 1 ? q_row + kRingRows * a.q.stride
                       : which == 2 ? v_row + kRingRows * a.v.stride
                                    : decay_row + kRingRows * a.decay.stride;
        prefetch(Address(later + (which == 3 && decays_alike ? 0 : member % 4 * 32)));
        prefetch(Address(row_of(a.beta, row + kRingRows) + head));
    }
    UNROLLED (j, kLaneFours) {
        k_squares = add_dot(k[j], k[j], k_squares);
        q_squares = add_dot(q[j], q[j], q_squares);
        overlap = add_dot(k[j], q[j], overlap);
    }
    const float k_scale = inversesqrt(warp_sum(k_squares, kTeam) + 1e-6f);
    const float q_scale = inversesqrt((warp_sum(q_squares, kTeam) + 1e-6f) * float(a.dim));
    overlap = warp_sum(overlap, kTeam) * k_scale * q_scale;
    if (member == 0) betas[slot] = sigmoid(beta);
    if (member == 0) overlaps[slot] = overlap;
    UNROLLED (j, kDeltaCols / 4 / kTeam) values[slot * (kDeltaCols / 4) + j * kTeam + member] = v[j];
    if (decays_alike) {
        const float decay = decay_of(head_z, rate);
        UNROLLED (j, kLaneFours) z[j] = vec4(decay);
    } else {
        UNROLLED (j, 4 * kLaneFours) z[j / 4][j % 4] = decay_of(z[j / 4][j % 4], rate);
    }
    UNROLLED (j, kLaneFours) {
        const int at = slot * kRowFours + j * kTeam + member;
        decays[at] = z[j];
        keys[at] = k[j] * k_scale;
        queries[at] = q[j] * q_scale;
    }
}

DEVICE float component(vec4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// With the neighbour that is `distance` away: the lower of the two gets the sum of `lower`, and the other
// that of `upper`.
DEVICE float sum_both(float lower, float upper, int distance) {
    const bool is_upper = (thread_index() & distance) != 0;
    return (is_upper ? upper : lower) + exchange(is_upper ? lower : upper, distance);
}

// The span's i-th row. `y` is the head's part of it. The query reads the state before the update, while the
// threads add up what the key has read, and the update's part is added afterwards.
DEVICE void advance(int i, Floats y) {
    const int slot = i & (kRingRows - 1), first = slot * kRowFours;
    vec4 k[kFours], u = vec4(0.0f), outputs = vec4(0.0f);
    UNROLLED (f, kFours) {
        const vec4 decay = decays[first + own_four(f)];
        k[f] = keys[first + own_four(f)];
        UNROLLED (j, 4) {
            state[4 * f + j] = state[4 * f + j] * decay[j];
            u = multiply_add(state[4 * f + j], k[f][j], u);
        }
    }
    const vec4 v = values[slot * (kDeltaCols / 4) + thread_index() / kParts];
    UNROLLED (c, 4) u[c] = betas[slot] * (v[c] - warp_sum(u[c], kParts));
    UNROLLED (f, kFours) {
        const vec4 q = queries[first + own_four(f)];
        UNROLLED (j, 4) outputs = multiply_add(state[4 * f + j], q[j], outputs);
    }
    const float sum =
        warp_sum(sum_both(sum_both(outputs.x, outputs.z, 4), sum_both(outputs.y, outputs.w, 4), 2), 2);
    UNROLLED (f, kFours)
        UNROLLED (j, 4) state[4 * f + j] = multiply_add(u, k[f][j], state[4 * f + j]);
    const int col = own_col() + part() / 2;
    if (!kIsWhole && col >= a.dim) return;
    AT(y, col) = fma(component(u, part() / 2), overlaps[slot], sum);  // two threads have the same
    if (kLongBlocks > 0 || !span.speculative) return;
    Floats log_row = logged(span.position + i);
    AT(log_row, col) = component(decays[first + col / 4], col % 4);
    AT(log_row, a.dim + col) = component(keys[first + col / 4], col % 4);
    AT(log_row, 2 * a.dim + col) = component(u, col % 4);
}

DEVICE void run() {
    span = AT(a.spans, block_y());
    const bool holds_state = thread_index() < kHolders;
    UNROLLED (i, kStartsEarly ? 2 * kDim / kDeltaThreads : 0) {
        const int line = i * kDeltaThreads + thread_index(), col = block_z() * kDeltaCols + line % 2 * 32;
        if (line / 2 < a.dim && col < a.dim) prefetch(Address(stored_row(line / 2) + col));
    }
    await_inputs();
    if (holds_state) load_state();
    ROLLED for (int first = -kChunkRows; first < span.rows; first += kChunkRows) {
        const int end = min(first + kChunkRows, span.rows), team = (thread_index() - kHolders) / kTeam;
        if (holds_state) {
            Floats y = row_of(a.y, span.first_row + max(first, 0)) + block_x() * a.dim;
            if (kLongBlocks > 0 && first >= 0 && end == first + kChunkRows) {
                UNROLLED_TWICE for (int i = 0; i < kChunkRows; i++) advance(first + i, y + i * a.y.stride);
            } else {
                ROLLED for (int i = max(first, 0); i < end; i++) advance(i, y + (i - first) * a.y.stride);
            }
        } else if (end < span.rows && team < kChunkRows) {
            prepare_row(end + team);
        }
        barrier();
    }
    if (holds_state && !span.speculative) store_state();
}
KERNEL_END
