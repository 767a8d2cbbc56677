// The AMX kernels on a software model of the tile instructions, so that processors without AMX test them too.
#include "backend/cpu/simd/isa_avx512.h"

#include "backend/amx_model.h"

namespace spillway {
namespace {

thread_local uint32_t registers[8][16][16];
thread_local bool is_configured = false;

void tiles_begin() { is_configured = true; }
void tiles_end() { is_configured = false; }

template <int Tile>
void tile_zero() {
    __builtin_memset(registers[Tile], 0, sizeof registers[Tile]);
}

template <int Tile>
void tile_load(const void* rows, int64_t stride) {
    for (int r = 0; r < 16; r++)
        __builtin_memcpy(registers[Tile][r], static_cast<const char*>(rows) + r * stride, 64);
}

template <int Tile>
void tile_store(void* rows, int64_t stride) {
    for (int r = 0; r < 16; r++)
        __builtin_memcpy(static_cast<char*>(rows) + r * stride, registers[Tile][r], 64);
}

template <int Sums, int A, int B>
void tile_dot() {
    if (!is_configured) __builtin_trap();  // as the processor does
    for (int m = 0; m < 16; m++) {
        __m512 sums = _mm512_loadu_ps(registers[Sums][m]);
        for (int k = 0; k < 16; k++)
            sums = _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_epi32(int(registers[A][m][k]))),
                                    __m512bh(_mm512_loadu_si512(registers[B][k])));
        _mm512_storeu_ps(registers[Sums][m], sums);
    }
}

}  // namespace
}  // namespace spillway

#include "backend/cpu/simd/gemm_amx.h"

spillway::Kernels spillway::modelled_amx_kernels() { return with_amx(kAvx512Bf16Kernels); }
