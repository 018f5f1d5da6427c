#include "platform/affinity.hpp"

#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace pytbbobs {

Affinity::Affinity(const std::vector<int>& cpus)
    : sets_(cpus.empty() ? 0 : static_cast<std::size_t>(std::ranges::max(cpus) / CPU_SETSIZE + 1)) {
    for (int cpu : cpus)
        CPU_SET_S(cpu, bytes(), sets_.data());
}

void Affinity::read(pid_t thread) {
    if (sets_.empty())
        sets_.resize(1);
    // The kernel refuses a mask that is smaller than its own.
    while (sched_getaffinity(thread, bytes(), sets_.data()) != 0 && errno == EINVAL)
        sets_.resize(2 * sets_.size());
}

Affinity Affinity::of_thread(pid_t thread) {
    Affinity affinity;
    affinity.read(thread);
    return affinity;
}

const Affinity& Affinity::of_process() {
    // Never destroyed: threads left behind at exit still use it.
    static const Affinity& process = *new Affinity(of_thread(getpid()));
    return process;
}

Affinity Affinity::of_all_threads() {
    Affinity all = of_process(), each = all;
    if (DIR* threads = opendir("/proc/self/task")) {
        while (const dirent* entry = readdir(threads)) {
            each.read(std::atoi(entry->d_name));
            CPU_OR_S(all.bytes(), all.sets_.data(), all.sets_.data(), each.sets_.data());
        }
        closedir(threads);
    }
    return all;
}

std::vector<int> Affinity::cpus() const {
    std::vector<int> cpus;
    for (std::size_t cpu = 0; cpu < 8 * bytes(); ++cpu)
        if (CPU_ISSET_S(cpu, bytes(), sets_.data()))
            cpus.push_back(static_cast<int>(cpu));
    return cpus;
}

} // namespace pytbbobs
