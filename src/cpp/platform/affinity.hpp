// CPU affinity masks: reading those of a thread or the process, and applying them.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include <vector>

namespace pytbbobs {

class Affinity {
  public:
    Affinity() { CPU_ZERO(&mask_); }
    explicit Affinity(const std::vector<int>& cpus);
    // Zero names the calling thread.
    static Affinity of_thread(pid_t thread = 0);
    // Read once, at the first call, which has to come before anything is pinned.
    static const Affinity& of_process();

    void apply(pid_t thread = 0) const { sched_setaffinity(thread, sizeof mask_, &mask_); }
    std::vector<int> cpus() const;

  private:
    cpu_set_t mask_;
};

} // namespace pytbbobs
