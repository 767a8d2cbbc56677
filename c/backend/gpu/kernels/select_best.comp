// The indexer's choice: a block for each row finds the lowest score that is chosen, and then lists the keys.
#include "backend/gpu/kernels/device.h"
#include "backend/gpu/kernels/indexer.h"

KERNEL_BEGIN(select_best, Indexing)
CONSTANT(0, bool, kSelectsPools);  // of candidates, which count by their best keys
CONST int kThreads = 512, kBatch = 4, kThreadBins = 4, kBins = kThreadBins * kThreads;
LAUNCH_BOUNDS(kThreads, 1);

struct Bar {  // all merits above it are chosen, and the first `ties` that equal it
    uint merit;
    int ties;
};

BLOCK_SHARED(int, bins, kBins);
BLOCK_SHARED(Bar, found, 1);

Floats scores;
uint merits[4 * kBatch];

// Of four neighbouring keys, or pools of them.
DEVICE vec4 load_scores(int first, int end) {
    if (!kSelectsPools) return first < end ? AT(Vec4s(scores + first), 0) : vec4(0.0f);
    vec4 best = vec4(-INFINITY);
    ROLLED for (int i = 0; i < a.selection.pool && first < end; i++) {
        UNROLLED (j, 4) best[j] = max(best[j], AT(scores, min(first + j, end - 1) * a.selection.pool + i));
    }
    return best;
}

// Loads the merits of four keys at `first`, and at each `step` from there. A *merit* is a score's bits as an
// integer that sorts as the score does, with -0 equal to +0.
DEVICE void load_merits(int first, int end, int step) {
    UNROLLED (b, kBatch) {
        const vec4 four = load_scores(first + b * step, end);
        UNROLLED (j, 4) {
            const uint bits = floatBitsToUint(four[j]);
            merits[4 * b + j] = bits > 0x80000000u ? ~bits : bits | 0x80000000u;
        }
    }
}

// A radix selection: each pass counts the next 11 bits of the merits that match the bar so far.
DEVICE Bar find_bar(int count, int top_k) {
    Bar bar = {0u, top_k};
    for (int known = 32; known > 0; known -= 11) {
        const int shift = max(known - 11, 0), high = kBins - 1 - kThreadBins * thread_index();
        for (int i = 0; i < kThreadBins; i++) bins[high - i] = 0;
        barrier();
        ROLLED for (int first = 4 * thread_index(); first < count; first += 4 * kBatch * kThreads) {
            load_merits(first, count, 4 * kThreads);
            UNROLLED (i, 4 * kBatch) {
                const uint offset = (merits[i] - bar.merit) >> shift;
                if (first + i / 4 * 4 * kThreads + i % 4 < count && offset < 1u << (known - shift))
                    ATOMIC_ADD(bins[offset], 1);
            }
        }
        barrier();
        int mine = 0;
        for (int i = 0; i < kThreadBins; i++) mine += bins[high - i];
        int above = block_exclusive_scan(mine);
        for (int bin = high; bin > high - kThreadBins; bin--) {
            const Bar lower = {bar.merit | uint(bin) << shift, bar.ties - above};
            if (above < bar.ties && above + bins[bin] >= bar.ties) found[0] = lower;
            above += bins[bin];
        }
        barrier();
        bar = found[0];
    }
    return bar;
}

// To keep the order, each thread takes a run of neighbouring keys: once to count, and once to list them.
DEVICE void run() {
    const int row = a.first_row + block_x(), top_k = a.selection.top_k;
    const ScoredKeys scored = scored_keys(a, row);
    const int count = kSelectsPools ? whole_pools(a.selection, scored.count) : scored.count;
    Ints chosen = a.selection.rows + wide_product(row, top_k);
    scores = scores_of(a, row);
    await_inputs();
    if (count <= top_k) {
        for (int k = thread_index(); k < count; k += kThreads) AT(chosen, k) = k;
        return;
    }
    const Bar bar = find_bar(count, top_k);
    const int keys = (count + 4 * kThreads - 1) / (4 * kThreads) * 4, start = thread_index() * keys;
    const int end = min(count, start + keys);
    int above = 0, ties = 0;
    UNROLLED (lists, 2) {
        ROLLED for (int first = start; first < end; first += 4 * kBatch) {
            load_merits(first, end, 4);
            UNROLLED (i, 4 * kBatch) {
                const bool is_above = first + i < end && merits[i] > bar.merit;
                const bool is_tie = first + i < end && merits[i] == bar.merit;
                if (lists > 0 && (is_above || (is_tie && ties < bar.ties)))
                    AT(chosen, above + min(ties, bar.ties)) = first + i;
                above += is_above ? 1 : 0;
                ties += is_tie ? 1 : 0;
            }
        }
        if (lists > 0) break;
        above = block_exclusive_scan(above);
        ties = block_exclusive_scan(ties);
    }
    if (scored.dropped == 0) return;
    memory_barrier();
    for (int k = thread_index(); k < top_k; k += kThreads)
        AT(chosen, k) = selected_row(a.among, row, scored.dropped, AT(chosen, k));
}
KERNEL_END
