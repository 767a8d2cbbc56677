// Prefix reuse: snapshots of sequences, kept as forks in the page pool and as files. Like the scheduler, it
// belongs to the engine's thread.
#pragma once

#include "engine/scheduler.h"

namespace spillway {

struct PrefixSettings {
    std::string folder;  // empty keeps nothing on disk
    int64_t max_disk_bytes = 0;
    std::string identity;  // of the weights and the arithmetic
};

struct PrefixState;

struct Prefixes {
    std::unique_ptr<PrefixState, void (*)(PrefixState*)> state = {nullptr, nullptr};
};

// So many of the plan's snapshots are not forks of the store. One is the scheduler's undo fork, and one pays
// for the buffer that files pass through.
constexpr int64_t kReservedSnapshots = 2;

// Trouble with the disk is a notice to the engine's monitor, never a failure: what is lost is recomputed.
Status prefixes_open(Engine& engine, const PrefixSettings& settings, Prefixes* prefixes);
PrefixStore prefixes_store(Prefixes& prefixes);

// The lengths for Request::snapshots, given the lengths that later prompts are likely to share.
std::vector<int64_t> choose_snapshots(const Engine& engine, int64_t prompt_tokens,
                                      std::initializer_list<int64_t> shared);

// Call it between steps. If the last write has ended, it copies a few megabytes for another thread to write.
// True while anything is unsaved.
bool prefixes_save_some(Prefixes& prefixes);
// Waits for the write in progress, for a moment at most.
void prefixes_wait(Prefixes& prefixes);
void prefixes_save_all(Prefixes& prefixes);

}  // namespace spillway
