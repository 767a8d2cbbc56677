#include "device/build_id.h"

const char* spillway_build_id() {
    return SPILLWAY_VERSION "-"
#include "source_hash.inc"
        ;
}
