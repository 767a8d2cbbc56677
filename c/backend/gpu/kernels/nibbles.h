// nibble_levels(codes): eight nibbles of the format kFormat as int8 values, MXFP4's doubled. The first word
// has the first four or, if kSplitsNibbles, the even ones. A kernel calls prepare_levels() first, with its
// whole block.

#ifdef __cplusplus
static constexpr __host__ __device__ uint four_levels(uint first) {
    uint bytes = 0;
    for (uint i = 0; i < 4; i++)
        bytes |= uint(uint8_t(kFormat == kQ4 ? q4_level(first + i) : e2m1_doubled(first + i))) << 8 * i;
    return bytes;
}

DEVICE void prepare_levels() {}

DEVICE uvec2 nibble_levels(uint codes) {
    constexpr uint kLevels[] = {four_levels(0), four_levels(4), four_levels(8), four_levels(12)};
    return look_up_nibbles(codes, kLevels[0], kLevels[1], kLevels[2], kLevels[3]);
}
#else
// GLSL has no instruction that picks bytes. So q4 has a table for each byte of codes, and MXFP4 is computed.
shared uint level_pairs[kFormat == kQ4 ? 256 : 1];

void prepare_levels() {
    if (kFormat != kQ4) return;
    for (int i = thread_index(); i < 256; i += thread_count())
        level_pairs[i] = uint((q4_level(i) & 255) | (q4_level(i >> 4) & 255) << 16);
    barrier();
}

uvec2 nibble_levels(uint codes) {
    if (kFormat == kQ4) {
        const uint low = level_pairs[codes & 255u] | level_pairs[codes >> 8 & 255u] << 8;
        const uint high = level_pairs[codes >> 16 & 255u] | level_pairs[codes >> 24] << 8;
        return uvec2(low_halves(low, high), high_halves(low, high));
    }
    // The magnitudes 0 1 2 3 4 6 8 12 are the code, plus its low two bits if it exceeds 3, plus 2 for 7.
    const uint extra = codes & (codes >> 2 & 0x11111111u) * 3u;
    const uint magnitudes = (codes & 0x77777777u) + extra + (extra & extra * 2u & 0x22222222u);
    const uint negative = (codes >> 3 & 0x11111111u) * 15u;
    const uvec2 m = uvec2(magnitudes, magnitudes >> 4), n = uvec2(negative, negative >> 4);
    return 0x80808080u + (m & ~n & 0x0f0f0f0fu) - (m & n & 0x0f0f0f0fu) ^ 0x80808080u;
}
#endif
