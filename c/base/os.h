// What the operating system says about time, processors and memory.
#pragma once

#include <cstdint>
#include <string>

namespace spillway {

double now_seconds();  // monotonic

// These two read /proc and /sys under `root`.
// The threads worth starting: one for each core, or fewer under a cgroup CPU quota.
int default_threads(int64_t cores, const std::string& root = "");
// Memory that can be used without paging, within the cgroup's limit.
int64_t available_ram_bytes(const std::string& root = "");

// What this process has had to read from drives, the page cache aside.
int64_t disk_read_bytes();

// Blocks SIGINT, SIGTERM and SIGHUP here and in child threads, so they interrupt the main thread's reads.
void leave_signals_to_main_thread();

std::string cpu_name();
std::string executable_folder();

}  // namespace spillway
