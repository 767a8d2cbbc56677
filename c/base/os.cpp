#include "base/os.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <vector>

#include "base/file.h"

namespace spillway {

// A file under /proc or /sys; empty where this kernel has none.
static std::string kernel_file(const std::string& path) {
    std::string data;
    return read_file(path, &data).ok() ? data : "";
}

// The rest of the line that holds `label`.
static std::string after(const std::string& lines, std::string_view label) {
    const size_t at = lines.find(label);
    if (at == std::string::npos) return "";
    const size_t start = at + label.size();
    return lines.substr(start, lines.find('\n', start) - start);
}

static int64_t leading_number(const std::string& text) { return strtoll(text.c_str(), nullptr, 10); }

// The folders of this process's cgroup and of its ancestors, each ending in a slash.
static std::vector<std::string> cgroup_folders(const std::string& root, const char* mount,
                                               std::string_view label) {
    std::vector<std::string> folders;
    for (std::string group = after(kernel_file(root + "/proc/self/cgroup"), label);;
         group.resize(group.rfind('/'))) {
        folders.push_back(strf("%s%s%s/", root.c_str(), mount, group.c_str()));
        if (group.find('/') == std::string::npos) return folders;
    }
}

double now_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int default_threads(int64_t cores, const std::string& root) {
    int64_t threads = cores;
    for (const std::string& folder : cgroup_folders(root, "/sys/fs/cgroup", "0::")) {
        const std::string line = kernel_file(folder + "cpu.max");
        if (const int64_t quota = leading_number(line); quota > 0)
            threads = std::clamp<int64_t>(quota / std::max<int64_t>(1, leading_number(after(line, " "))), 1,
                                          threads);
    }
    return int(threads);
}

// The room under the tightest cgroup limit. Page cache counts as free, since it can be reclaimed.
static int64_t cgroup_room_bytes(const std::string& root, const char* mount, std::string_view label,
                                 const char* file, std::string_view used_label) {
    int64_t least = INT64_MAX;
    for (const std::string& folder : cgroup_folders(root, mount, label))
        if (const int64_t limit = leading_number(kernel_file(folder + file)); limit > 0)
            least = std::min(
                least, limit - leading_number(after("\n" + kernel_file(folder + "memory.stat"), used_label)));
    return least;
}

int64_t available_ram_bytes(const std::string& root) {
    return std::min({1024 * leading_number(after(kernel_file(root + "/proc/meminfo"), "MemAvailable:")),
                     cgroup_room_bytes(root, "/sys/fs/cgroup", "0::", "memory.max", "\nanon "),
                     cgroup_room_bytes(root, "/sys/fs/cgroup/memory", ":memory:", "memory.limit_in_bytes",
                                       "\ntotal_rss ")});
}

int64_t disk_read_bytes() { return leading_number(after(kernel_file("/proc/self/io"), "\nread_bytes:")); }

void leave_signals_to_main_thread() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

std::string cpu_name() {
    const std::string info = kernel_file("/proc/cpuinfo"), name = after(info, "model name\t: ");
    return name.empty() ? "Arm part " + after(info, "CPU part\t: ") : name;
}

std::string executable_folder() {
    std::error_code ignored;
    return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

}  // namespace spillway
