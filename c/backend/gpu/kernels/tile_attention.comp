// Attention on fragments. Queries stay in registers, and keys pass through shared memory 16 at a time. A head
// of over 128 columns is too wide for one wave, so two or four share 16 queries: each scores a slice of the
// columns, the softmax adds up their scores, and each then sums a slice of the values. Scores are scaled for
// exp2.
#include "backend/gpu/kernels/attention_results.h"

KERNEL_BEGIN(tile_attention, Attention)
CONSTANT(0, int, kKeyCols);

CONST bool kIsLatent = kKeyCols >= 512;  // its values are its keys' first 512 columns
CONST int kValueCols = kIsLatent ? 512 : kKeyCols, kSlices = kIsLatent ? 4 : kKeyCols > 128 ? 2 : 1;
CONST int kTileKeys = 16, kQueries = 16 * 8 / kSlices;
CONST int kKeySteps = kKeyCols / 16 / kSlices, kValueSteps = kValueCols / 16 / kSlices;  // of a wave

// The tile holds keys, each followed by its value unless latent; a fragment of floats for each wave; and the
// softmax's shares.
CONST int kKeyVectors = kKeyCols / 8, kRowVectors = kIsLatent ? kKeyVectors : 2 * kKeyVectors;
CONST int kStride = kRowVectors + 1, kScoreStride = 5, kShareStride = 3;
CONST int kScoresAt = kTileKeys * kStride, kSharesAt = kScoresAt + 8 * 16 * kScoreStride;
BLOCK_SHARED(uvec4, tile, kSharesAt + kQueries * kShareStride);
BLOCK_SHARED(float, tops, kQueries);
BLOCK_SHARED(float, totals, kQueries);
BLOCK_SHARED(int, last_rescaled, kQueries / 16);  // the key at which a fragment was last rescaled
#include "backend/gpu/kernels/fragments.h"
LAUNCH_BOUNDS(kThreads, kLeastBlocks);

CONST int kKeyThreads = kThreads / kTileKeys, kKeyLoads = (kRowVectors + kKeyThreads - 1) / kKeyThreads;

// The top only rises when a score exceeds it by this much, which the shares' F16 has room for.
CONST float kHeadroom = 8.0f;

int first_query, last_row, end;
BatchRow about;
Keys keys;
Address next_key;
uvec4 fetched[kKeyLoads];
Left q[kKeySteps];
Sums outputs[kValueSteps];

struct Query {
    int row, head;
    bool is_real;
    int end;  // of the keys that it sees
};

DEVICE Query query_at(int index) {
    const int number = first_query + index, row = a.first_row + number / a.row_queries,
              head = number % a.row_queries;
    const Query query = {min(row, last_row), block_y() * a.group + min(head, a.group - 1),
                         row <= last_row && head < a.group, end - max(last_row - row, 0)};
    return query;
}

DEVICE int own_key() { return thread_index() / kKeyThreads; }
DEVICE int own_vector(int i) { return i * kKeyThreads + thread_index() % kKeyThreads; }
DEVICE uvec4 load_narrowed(Floats row, int vector) {
    return narrow_eight(AT(Vec4s(row), 2 * vector), AT(Vec4s(row), 2 * vector + 1));
}

// Past the end it is the last key again, which is masked.
DEVICE Address find_key(int first) {
    return key_row(a, about, keys, last_row, block_y(), min(first + own_key(), end - 1));
}

// A key is found a tile before it is fetched.
DEVICE void fetch(int first) {
    Address key = next_key, value = key + int(a.values.offset_bytes - a.keys.offset_bytes);
    if (first + kTileKeys < end) next_key = find_key(first + kTileKeys);
    if (min(first + own_key(), end - 1) < keys.in_window) {
        UNROLLED (i, kKeyLoads) fetched[i] = load_narrowed(Floats(key), own_vector(i) % kKeyVectors);
        return;
    }
    UNROLLED (i, kKeyLoads)
        fetched[i] = AT(Uvec4s(own_vector(i) < kKeyVectors ? key : value), own_vector(i) % kKeyVectors);
}

DEVICE void fetch_queries(int fragment) {
    const Query query = query_at(fragment * 16 + own_key());
    Floats from = row_of(a.q, query.row) + query.head * kKeyCols;
    UNROLLED (i, kKeyLoads) fetched[i] = load_narrowed(from, own_vector(i) % kKeyVectors);
}

DEVICE void share_fetched() {
    UNROLLED (i, kKeyLoads)
        if (own_vector(i) < kRowVectors) tile[own_key() * kStride + own_vector(i)] = fetched[i];
    barrier();
}

// The queries pass through the keys' part of the tile, 16 at a time, and then the first keys are fetched.
// Each wave starts with the first 16 queries, so that a wave without real ones still has finite values.
DEVICE void load_queries(int first_key) {
    const int fragments = min(kQueries, (a.spans_rows ? a.rows * a.group - first_query : a.group) + 15) / 16;
    fetch_queries(0);
    ROLLED for (int fragment = 0; fragment < fragments; fragment++) {
        share_fetched();
        if (fragment + 1 < fragments)
            fetch_queries(fragment + 1);
        else
            fetch(first_key);
        if (fragment == 0 || wave_index() / kSlices == fragment)
            UNROLLED (k, kKeySteps) q[k] = load_left(2 * (wave_index() % kSlices * kKeySteps + k), kStride);
        barrier();
    }
}

DEVICE int scores_at(int wave) { return kScoresAt + wave * 16 * kScoreStride; }

// Turns scores into shares, with four neighbouring threads for each query. What the sums so far must be
// multiplied by takes the place of the first slice's scores.
DEVICE void soften(int first) {
    for (int i = thread_index(); i < 4 * kQueries; i += kThreads) {
        const int index = i / 4, four = i % 4,
                  at = scores_at(index / 16 * kSlices) + index % 16 * kScoreStride + four;
        const int visible = (a.spans_rows ? query_at(index).end : end) - first - 4 * four;
        vec4 scores = as_floats(tile[at]);
        UNROLLED (slice, kSlices - 1) scores = scores + as_floats(tile[at + (slice + 1) * 16 * kScoreStride]);
        UNROLLED (j, 4) scores[j] = j < visible ? scores[j] * (a.scale * kLog2E) : -INFINITY;
        const float old_top = tops[index], highest = warp_max(max_of(scores), 4);
        const bool rises = highest > old_top + kHeadroom;
        const float top = rises ? highest : old_top, keep = rises ? exp2(old_top - top) : 1.0f;
        UNROLLED (j, 4) scores[j] = exp2(scores[j] - top);
        const float total = warp_sum(sum_of(scores), 4);
        const uint low = f16_pair(scores.x, scores.y), high = f16_pair(scores.z, scores.w);
        const uvec4 shares = uvec4(low, high, uint(exchange(int(low), 1)), uint(exchange(int(high), 1)));
        if (four % 2 == 0) tile[kSharesAt + index * kShareStride + four / 2] = shares;
        tile[at] = as_words(vec4(keep));
        if (four > 0) continue;
        tops[index] = top;
        totals[index] = fma(totals[index], keep, total);
        if (rises) last_rescaled[index / 16] = first;
    }
}

DEVICE void attend_tile(int first) {
    const int fragment = wave_index() / kSlices, slice = wave_index() % kSlices;
    share_fetched();
    if (first + kTileKeys < end) fetch(first + kTileKeys);
    Sums scores = zero_sums();
    UNROLLED (k, kKeySteps)
        scores = multiply_add(q[k], load_right(2 * (slice * kKeySteps + k), kStride), scores);
    store_sums(scores, scores_at(wave_index()), kScoreStride);
    barrier();
    soften(first);
    barrier();
    if (last_rescaled[fragment] == first) {
        const Sums keep = load_sums(scores_at(fragment * kSlices), kScoreStride);
        UNROLLED (n, kValueSteps) outputs[n] = scaled(outputs[n], keep);
    }
    const Left shares = load_left(kSharesAt + fragment * 16 * kShareStride, kShareStride);
    const int values_at = (kIsLatent ? 0 : kKeyVectors) + 2 * slice * kValueSteps;
    UNROLLED (n, kValueSteps)
        outputs[n] = multiply_add(shares, load_right_by_rows(values_at + 2 * n, kStride), outputs[n]);
    barrier();
}

// Each wave's fragments pass through the place of its scores, one after another.
DEVICE void store_results() {
    const int kFours = (8 * 64 + kThreads - 1) / kThreads;
    Floats to[kFours];
    float scales[kFours];
    UNROLLED (j, kFours) {
        const int i = j * kThreads + thread_index(), wave = i / 64, index = wave / kSlices * 16 + i % 64 / 4;
        const Query query = query_at(index);
        Floats result = result_of(a, query.row, query.head, block_z());
        const int col = wave % kSlices * kValueSteps * 16 + i % 4 * 4;
        if (query.is_real && col == 0) store_softmax(a, result, tops[index], totals[index]);
        to[j] = query.is_real ? result + col : Floats(0ul);
        scales[j] = result_scale(a, query.head, tops[index], totals[index]);
    }
    ROLLED for (int n = 0; n < kValueSteps; n++) {
        store_sums(outputs[0], scores_at(wave_index()), kScoreStride);
        UNROLLED (i, kValueSteps - 1)  // a rolled loop cannot index registers
            outputs[i] = outputs[i + 1];
        barrier();
        UNROLLED (j, kFours) {
            const int i = j * kThreads + thread_index();
            if (IS_SET(to[j]))
                AT(Vec4s(to[j]), 4 * n) =
                    as_floats(tile[kScoresAt + i / 4 * kScoreStride + i % 4]) * scales[j];
        }
        barrier();
    }
}

// Late rows see the most, so their blocks start first.
DEVICE void run() {
    first_query = (grid_x() - 1 - block_x()) * kQueries;
    last_row = a.first_row + min((first_query + kQueries - 1) / a.row_queries, a.rows - 1);
    about = AT(a.batch, last_row);
    keys = keys_of(a, about, last_row);
    const int first = block_z() * chunk_keys(a, keys.count);
    end = min(keys.count, first + chunk_keys(a, keys.count));
    if (first >= end) return;
    await_inputs();
    next_key = find_key(first);
    for (int i = thread_index(); i < kQueries; i += kThreads) {
        tops[i] = -INFINITY;
        totals[i] = 0.0f;
        last_rescaled[i / 16] = -1;
    }
    load_queries(first);
    UNROLLED (n, kValueSteps) outputs[n] = zero_sums();
    ROLLED for (int key = first; key < end; key += kTileKeys) attend_tile(key);
    store_results();
}
KERNEL_END
