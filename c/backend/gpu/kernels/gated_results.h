// Stages a block's gated results, which are one group of the next matmul's inputs for each token. A kernel
// includes this after `results`, its shared array of [kTokens, kBlockRows].

DEVICE vec4 four_results(int at) {
    return vec4(results[at], results[at + 1], results[at + 2], results[at + 3]);
}

// By the whole block.
DEVICE void stage_results(BlockTile s) {
    barrier();
    if (thread_index() >= 32) return;
    const int token = min(thread_index() / 4, kTokens - 1), col = thread_index() % 4 * 8,
              at = token * kBlockRows + col;
    stage_eight(row_of(a.staged.rows, s.first + token), a.matrices[0].rows, s.first_row + col,
                four_results(at), four_results(at + 4), a.staged.staging,
                thread_index() / 4 < s.count && s.first_row + col < a.matrices[0].rows);
}
