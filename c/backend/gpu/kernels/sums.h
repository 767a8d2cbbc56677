// Sums over a warp or a block. It is included once for each type, which is named by the macro `Value`.

// Over each `width` neighbours, a power of two.
DEVICE Value warp_sum(Value value, int width) {
    UNROLLED (step, 5)
        if (16 >> step < width) value += exchange(value, 16 >> step);
    return value;
}

SHARED Value JOIN(shared_, Value)[kWarpsPerLane * kWarpSize];

DEVICE void share_warps(Value value) {
    barrier();  // the last call's values have been read
    if (lane_index() == 0) JOIN(shared_, Value)[warp_index()] = value;
    barrier();
}

// What that warp has shared, or `none` if the block has no such warp.
DEVICE Value of_warp(int warp, Value none) { return warp < warp_count() ? JOIN(shared_, Value)[warp] : none; }

// Every thread gives its warp's value.
DEVICE Value sum_of_warps(Value value, int end_warp) {
    share_warps(value);
    Value sum = Value(0);
    UNROLLED (i, kWarpsPerLane)
        if (i * kWarpSize + lane_index() < end_warp)
            sum += JOIN(shared_, Value)[i * kWarpSize + lane_index()];
    return warp_sum(sum, kWarpSize);
}

DEVICE Value block_sum(Value value) { return sum_of_warps(warp_sum(value, kWarpSize), warp_count()); }

// The sum of the values of the threads before this one.
DEVICE Value block_exclusive_scan(Value value) {
    Value before = Value(0);
    UNROLLED (step, 5) {
        if (1 << step >= kWarpSize) break;
        const Value other = exchange(value, 1 << step);
        if ((thread_index() >> step & 1) != 0) before += other;
        value += other;
    }
    return before + sum_of_warps(value, warp_index());
}

#undef Value
