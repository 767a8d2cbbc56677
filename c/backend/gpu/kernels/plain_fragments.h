// Fragments without matrix cores. Nothing passes between lanes, so a wave is any 64 threads: each has four
// neighbouring sums, and all of the row and the columns that make them.

CONST int kWaveSize = 64;

struct Left {
    uvec4 halves[2];
};

struct Right {
    Left columns[4];
};

struct Sums {
    vec4 values;
};

DEVICE int own_row() { return thread_index() % kWaveSize / 4; }
DEVICE int own_four() { return thread_index() % 4; }

DEVICE Left load_row(int at) {
    const Left row = {{tile[at], tile[at + 1]}};
    return row;
}

DEVICE Left load_left(int at, int stride) { return load_row(at + own_row() * stride); }

DEVICE Right load_right(int at, int stride) {
    Right right;
    UNROLLED (n, 4) right.columns[n] = load_row(at + (4 * own_four() + n) * stride);
    return right;
}

DEVICE Right load_right_by_rows(int at, int stride) {
    Right right;
    UNROLLED (pair, 8) {
        const uvec4 even = tile[at + 2 * pair * stride + own_four() / 2];
        const uvec4 odd = tile[at + (2 * pair + 1) * stride + own_four() / 2];
        UNROLLED (n, 4) {
            const uint first = own_four() % 2 == 0 ? even[n / 2] : even[2 + n / 2];
            const uint second = own_four() % 2 == 0 ? odd[n / 2] : odd[2 + n / 2];
            right.columns[n].halves[pair / 4][pair % 4] =
                n % 2 == 0 ? low_halves(first, second) : high_halves(first, second);
        }
    }
    return right;
}

DEVICE Sums sums_of(vec4 values) {
    const Sums sums = {values};
    return sums;
}

DEVICE Sums zero_sums() { return sums_of(vec4(0.0f)); }
DEVICE Sums load_sums(int at, int stride) {
    return sums_of(as_floats(tile[at + own_row() * stride + own_four()]));
}
DEVICE void store_sums(Sums sums, int at, int stride) {
    tile[at + own_row() * stride + own_four()] = as_words(sums.values);
}
DEVICE Sums scaled(Sums sums, float factor) { return sums_of(sums.values * factor); }
DEVICE Sums scaled(Sums sums, Sums factors) { return sums_of(sums.values * factors.values); }

DEVICE Sums multiply_add(Left left, Right right, Sums sums) {
    UNROLLED (pair, 8)
        UNROLLED (n, 4)
            sums.values[n] = dot_f16(left.halves[pair / 4][pair % 4],
                                     right.columns[n].halves[pair / 4][pair % 4], sums.values[n]);
    return sums;
}
