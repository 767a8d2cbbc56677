// As `exchange`, among any 32 neighbours. The whole block must call it, since they may be several warps.
#ifndef SPILLWAY_KERNELS_WIDE_EXCHANGE_H
#define SPILLWAY_KERNELS_WIDE_EXCHANGE_H

#include "backend/gpu/kernels/device.h"

DEVICE_CODE_BEGIN

SHARED float exchanged[kWarpSize < 32 ? 512 : 1];

DEVICE float exchange_in_block(float value, int mask) {
    if (kWarpSize == 32 || mask < kWarpSize) return exchange(value, mask);
    barrier();
    exchanged[thread_index()] = value;
    barrier();
    return exchanged[thread_index() ^ mask];
}

DEVICE_CODE_END
#endif
