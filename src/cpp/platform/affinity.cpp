#include "platform/affinity.hpp"

#include <unistd.h>

namespace pytbbobs {

Affinity::Affinity(const std::vector<int>& cpus) : Affinity() {
    for (int cpu : cpus)
        CPU_SET(cpu, &mask_);
}

Affinity Affinity::of_thread(pid_t thread) {
    Affinity affinity;
    sched_getaffinity(thread, sizeof affinity.mask_, &affinity.mask_);
    return affinity;
}

const Affinity& Affinity::of_process() {
    static const Affinity process = of_thread(getpid());
    return process;
}

std::vector<int> Affinity::cpus() const {
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (CPU_ISSET(cpu, &mask_))
            cpus.push_back(cpu);
    return cpus;
}

} // namespace pytbbobs
