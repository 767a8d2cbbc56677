// The program and each backend's shared object have their own copy of this function, so that a library from
// another build can be refused.
#pragma once

// The version, and a hash of the sources.
extern "C" [[gnu::visibility("default")]] const char* spillway_build_id();
