#include "base/os.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <set>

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

// The smallest positive limit in `file` of our cgroup or its ancestors; 0 if none is set.
static double cgroup_limit(const std::string& mount, std::string_view label, const char* file,
                           double (*parse)(const std::string&)) {
    std::string group = after(kernel_file("/proc/self/cgroup"), label);
    double least = 0;
    while (true) {
        const double limit = parse(kernel_file(mount + group + "/" + file));
        if (limit > 0 && (least == 0 || limit < least)) least = limit;
        const size_t slash = group.rfind('/');
        if (slash == std::string::npos) return least;
        group.resize(slash);
    }
}

double now_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::vector<int> physical_cores() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {0};
    std::vector<int> cores;
    std::set<std::string> seen;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        const std::string siblings =
            kernel_file(strf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu));
        if (siblings.empty() || seen.insert(siblings).second) cores.push_back(cpu);
    }
    return cores;
}

int default_threads() {
    const double quota = cgroup_limit("/sys/fs/cgroup", "0::", "cpu.max", [](const std::string& line) {
        return double(leading_number(line)) / double(std::max<int64_t>(1, leading_number(after(line, " "))));
    });
    const auto cores = int(physical_cores().size());
    return quota > 0 ? std::clamp(int(quota), 1, cores) : cores;
}

int64_t available_ram_bytes() {
    const auto parse = [](const std::string& line) { return double(leading_number(line)); };
    double bytes = 1024 * parse(after(kernel_file("/proc/meminfo"), "MemAvailable:"));
    for (const double limit :
         {cgroup_limit("/sys/fs/cgroup", "0::", "memory.max", parse),
          cgroup_limit("/sys/fs/cgroup/memory", ":memory:", "memory.limit_in_bytes", parse)})
        if (limit > 0) bytes = std::min(bytes, limit);
    return int64_t(bytes);
}

int64_t mapped_file_bytes() {
    const std::string status = kernel_file("/proc/self/status");
    return 1024 * (leading_number(after(status, "RssFile:")) + leading_number(after(status, "RssShmem:")));
}

int64_t disk_read_bytes() { return leading_number(after(kernel_file("/proc/self/io"), "\nread_bytes:")); }

std::string cpu_name() { return after(kernel_file("/proc/cpuinfo"), "model name\t: "); }

std::string executable_folder() {
    std::error_code ignored;
    return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

}  // namespace spillway
