// The row ops that need nothing but their own row.

DEVICE void run_embed(IN(EmbedRow) op) {
    WeightRow w = weight_row(op.table.shape, op.table.first, op.table.phase, about[0].token);
    Floats y = row_of(op.y, block_x());
    const int cols = op.y.cols, step = thread_count();
    if (op.table.shape.format != kBf16) {
        ROLLED for (int col = thread_index(); col < cols; col += step) {
            AT(y, col) = op.scale * weight_at(op.table.shape.format, w, col);
        }
        return;
    }
    ROLLED for (int col = thread_index(); col < cols; col += 2 * kBatch * step) {  // the usual case
        uint codes[2 * kBatch];
        UNROLLED (b, 2 * kBatch)
            codes[b] = col + b * step < cols ? uint(AT(Halves(w.codes), col + b * step)) : 0u;
        UNROLLED (b, 2 * kBatch)
            if (col + b * step < cols) AT(y, col + b * step) = op.scale * bf16(codes[b]);
    }
}

DEVICE void run_pick_outputs(IN(PickOutputsRow) op) {
    scale_row(here(op.y), row_at(row_of(op.x, about[0].output_row), op.x.cols), 1.0f, false);
}

DEVICE void run_scale(IN(ScaleRow) op) { scale_row(here(op.y), here(op.x), op.scale, op.add); }

DEVICE void run_words(IN(WordsRow) op) {
    ROLLED for (int i = thread_index(); i < op.words; i += thread_count()) AT(op.to, i) = AT(op.from, i);
}

DEVICE int gate_col(IN(GateRow) op, int col) {
    return op.skipped_cols == 0 ? col : col + (col / op.head_cols + 1) * op.skipped_cols;
}

// The gates of four columns. `col` counts within the whole row, not the block's part.
DEVICE vec4 load_gates(IN(GateRow) op, int col) {
    Row gate = row_at(row_of(op.gate, block_x()), op.gate.cols);
    if (gate.count == 1) return vec4(AT(gate.data, 0));
    if (kAligned) return load(gate, gate_col(op, col));
    vec4 gates;
    UNROLLED (i, 4) gates[i] = AT(gate.data, min(gate_col(op, col + i), gate.count - 1));
    return gates;
}

DEVICE void run_gate(IN(GateRow) op) {
    Row y = here(op.y);
    ROLLED for (int at = own_col(); at < y.count; at += kBatch * col_step()) {
        vec4 values[kBatch], gates[kBatch];
        UNROLLED (b, kBatch) {
            values[b] = load(y, at + b * col_step());
            gates[b] = load_gates(op, first_col() + at + b * col_step());
        }
        UNROLLED (b, kBatch)
            if (op.is_silu) values[b] = values[b] * gates[b];
        UNROLLED (b, kBatch)
            if (at + b * col_step() < y.count) store(y, at + b * col_step(), values[b] * sigmoids(gates[b]));
    }
}

// Runs are numbered through the whole row.
DEVICE Row run_of(IN(RmsNormRow) op, Floats row, int run_step, int index) {
    return row_at(row + index * run_step, op.width);
}

DEVICE void store_normed(IN(RmsNormRow) op, int index, int at, vec4 normed) {
    store(run_of(op, row_of(op.y, block_x()), op.width, index), at, normed);
    store_staged(op.staged, block_x(), index * op.width + at, normed);
}

// One run, by the whole block or by one warp. The first batch is on its way during the sum.
DEVICE void normalise(IN(RmsNormRow) op, int index, bool by_block) {
    const int width = op.width, first = by_block ? own_col() : 4 * lane_index();
    const int step = by_block ? col_step() : 4 * kWarpSize;
    Row x = run_of(op, row_of(op.x, block_x()), op.x_step, index);
    Row gain = {op.gain + index * op.gain_step, IS_SET(op.gain) ? width : 0};
    vec4 values[kBatch], gains[kBatch];
    float squares = 0.0f;
    UNROLLED (b, kBatch) {
        values[b] = load(x, first + b * step);
        gains[b] = load(gain, first + b * step);
    }
    UNROLLED (b, kBatch) squares = add_dot(values[b], values[b], squares);
    ROLLED for (int at = first + kBatch * step; at < width; at += step) {
        squares = add_dot(load(x, at), load(x, at), squares);
    }
    const float scale =
        inverse_rms(by_block ? block_sum(squares) : warp_sum(squares, kWarpSize), width, op.eps);
    ROLLED for (int done = 0; first + done * step < width; done++) {
        const int at = first + done * step;
        const vec4 given = done < kBatch ? values[0] : load(x, at);
        const vec4 factor = gain.count == 0 ? vec4(1.0f) : done < kBatch ? gains[0] : load(gain, at);
        store_normed(op, index, at, factor * (given * scale));
        UNROLLED (b, kBatch - 1) {  // a rolled loop cannot index registers
            values[b] = values[b + 1];
            gains[b] = gains[b + 1];
        }
    }
}

// A batch of wide runs, by the whole block, so that all their loads are in flight together.
DEVICE void normalise_batch(IN(RmsNormRow) op, int first, int runs) {
    Floats x = row_of(op.x, block_x());
    float sums[kBatch];
    UNROLLED (b, kBatch) sums[b] = 0.0f;
    ROLLED for (int at = own_col(); at < op.width; at += col_step()) UNROLLED (b, kBatch) {
        const vec4 values = load(run_of(op, x, op.x_step, min(first + b, runs - 1)), at);
        sums[b] = add_dot(values, values, sums[b]);
    }
    UNROLLED (b, kBatch) sums[b] = inverse_rms(block_sum(sums[b]), op.width, op.eps);
    ROLLED for (int at = own_col(); at < op.width; at += col_step()) {
        vec4 normed[kBatch];
        UNROLLED (b, kBatch) {
            const int index = min(first + b, runs - 1);
            Row gain = {op.gain + index * op.gain_step, IS_SET(op.gain) ? op.width : 0};
            const vec4 gains = load(gain, at), values = load(run_of(op, x, op.x_step, index), at) * sums[b];
            normed[b] = gain.count == 0 ? values : gains * values;
        }
        UNROLLED (b, kBatch)
            if (first + b < runs) store_normed(op, first + b, at, normed[b]);
    }
}

DEVICE void run_rms_norm(IN(RmsNormRow) op) {
    const int first = first_col() / op.width, end = first + here(op.y).count / op.width;
    if (op.width <= kPartCols) {
        ROLLED for (int index = first + warp_index(); index < end; index += warp_count())
            normalise(op, index, false);
    } else if (end == 1) {
        normalise(op, 0, true);
    } else {
        ROLLED for (int index = 0; index < end; index += kBatch) normalise_batch(op, index, end);
    }
}

DEVICE void run_layer_norm(IN(LayerNormRow) op) {
    Floats x = row_of(op.x, block_x());
    const int cols = op.x.cols;
    float sum = 0.0f, squares = 0.0f;
    ROLLED for (int col = thread_index(); col < cols; col += thread_count()) sum += AT(x, col);
    const float mean = block_sum(sum) / float(cols);
    ROLLED for (int col = thread_index(); col < cols; col += thread_count()) {
        squares += (AT(x, col) - mean) * (AT(x, col) - mean);
    }
    const float scale = inverse_rms(block_sum(squares), cols, op.eps);
    ROLLED for (int col = thread_index(); col < cols; col += thread_count()) {
        AT(row_of(op.y, block_x()), col) =
            AT(op.gain, col) * ((AT(x, col) - mean) * scale) + AT(op.bias, col);
    }
}

DEVICE void run_copy_head_tails(IN(CopyHeadTailsRow) op) {
    const int width = op.width, x_cols = op.x.cols / op.heads, y_cols = op.y.cols / op.heads;
    Floats x = row_of(op.x, block_x()) + (x_cols - width), y = row_of(op.y, block_x()) + (y_cols - width);
    ROLLED for (int i = thread_index(); i < op.heads * width; i += thread_count())
        AT(y, i / width * y_cols + i % width) = AT(x, i / width * x_cols + i % width);
}

// Leaves the cosines of a position, and then its sines, at the start of the scratch. A negative position
// rotates backwards.
DEVICE void find_turns(GpuRotation rotation, int at_position) {
    ROLLED for (int i = thread_index(); i < rotation.pairs; i += thread_count()) {
        const vec2 turned = cosine_and_sine(at_position, AT(rotation.frequencies, i));
        scratch[i] = turned.x;
        scratch[rotation.pairs + i] = turned.y;
    }
    barrier();
}

// The columns of a pair, which is numbered through all heads.
DEVICE int first_of_pair(GpuRotation rotation, int pair) {
    const int head = int(uint(pair) / uint(rotation.pairs)), i = pair - head * rotation.pairs;
    return head * rotation.head_cols + rotation.first_col + (rotation.interleaved ? 2 * i : i);
}

DEVICE int partner_offset(GpuRotation rotation) { return rotation.interleaved ? 1 : rotation.pairs; }

DEVICE vec2 turn(GpuRotation rotation, int pair, vec2 v) {
    const uint i = uint(pair) % uint(rotation.pairs);
    const float cosine = scratch[i], sine = scratch[uint(rotation.pairs) + i];
    return vec2(v.x * cosine - v.y * sine, v.y * cosine + v.x * sine);
}

DEVICE void run_rope(IN(RopeRow) op) {
    GpuRotation rotation = op.rotation;
    Row x = here(op.x);
    const int pairs = x.count / rotation.head_cols * rotation.pairs, partner = partner_offset(rotation);
    find_turns(rotation, op.backwards ? -position() : position());
    ROLLED for (int first = thread_index(); first < pairs; first += 2 * thread_count()) {
        int cols[2];
        vec2 values[2];
        UNROLLED (b, 2) {
            cols[b] = first_of_pair(rotation, min(first + b * thread_count(), pairs - 1));
            values[b] = vec2(AT(x.data, cols[b]), AT(x.data, cols[b] + partner));
        }
        UNROLLED (b, 2) {
            if (first + b * thread_count() >= pairs) break;
            const vec2 turned = turn(rotation, first + b * thread_count(), values[b]);
            AT(x.data, cols[b]) = turned.x;
            AT(x.data, cols[b] + partner) = turned.y;
        }
    }
}

// The largest magnitude is brought to a little over 2^14 for F16, and 2^7 for FP8.
DEVICE void run_unit_stage(IN(UnitStageRow) op) {
    const Staging staging = op.y.staging;
    Row x = here(op.x);
    Address y = row_of(op.y.rows, block_x());
    const uint top_bits = staging.form == kAsF16 ? 14u : 7u;
    float largest = 0.0f;
    ROLLED for (int at = own_col(); at < x.count; at += kBatch * col_step()) {
        UNROLLED (b, kBatch)
            largest = max(largest, uintBitsToFloat(uint(largest_magnitude(load(x, at + b * col_step())))));
    }
    const uint exponent = max(floatBitsToUint(block_max(largest)) >> 23, 15u);
    const float factor = e8m0(254u + top_bits - exponent);
    if (thread_index() == 0)
        AT(Floats(y + (int(op.y.rows.stride_bytes) - kUnitBytes)), 0) = e8m0(exponent - top_bits);
    ROLLED for (int at = 2 * own_col(); at < x.count; at += 2 * col_step()) {
        const vec4 low = load(x, at) * factor, high = load(x, at + 4) * factor;
        if (staging.form == kAsF16) {
            AT(Uvec4s(y), at / 8) = f16_pairs(low, high);
            continue;
        }
        stage_fp8(y, at, low, staging);
        stage_fp8(y, at + 4, high, staging);
    }
}

DEVICE void run_stage(IN(StageRow) op) {
    const Staging staging = op.y.staging;
    Row x = part_of(row_of(op.x, AT_OR(Ints, op.token_of, block_x(), block_x())), op.x.cols);
    Address y = row_of(op.y.rows, block_x());
    ROLLED for (int first = 0; first < x.count; first += 2 * col_step()) {
        const int at = first + 2 * own_col();
        const vec4 low = load(x, at), high = load(x, at + 4);
        if (staging.form != kAsBf16)
            stage_eight(y, op.x.cols, first_col() + at, low, high, staging, at < x.count);
        else if (at < x.count)
            stage_bf16(y, op.x.cols, first_col() + at, low, high, staging, op.terms);
    }
}
