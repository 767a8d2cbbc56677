// kernels/fragments.h on cooperative matrices.

const int kWaveSize = kSubgroupSize;

#define Left coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>

Left load_left(int at, int stride) {
    Left left;
    coopMatLoad(left, tile, at, stride, gl_CooperativeMatrixLayoutRowMajor);
    return left;
}

Right load_right(int at, int stride) {
    Right right;
    coopMatLoad(right, tile, at, stride, gl_CooperativeMatrixLayoutColumnMajor);
    return right;
}

Right load_right_by_rows(int at, int stride) {
    Right right;
    coopMatLoad(right, tile, at, stride, gl_CooperativeMatrixLayoutRowMajor);
    return right;
}

Sums load_sums(int at, int stride) {
    Sums sums;
    coopMatLoad(sums, tile, at, stride, gl_CooperativeMatrixLayoutRowMajor);
    return sums;
}

Sums multiply_add(Left left, Right right, Sums sums) { return coopMatMulAdd(left, right, sums); }

#define zero_sums() Sums(0.0)
#define store_sums(sums, at, stride) coopMatStore(sums, tile, at, stride, gl_CooperativeMatrixLayoutRowMajor)
#define scaled(sums, factor) ((sums) * (factor))
