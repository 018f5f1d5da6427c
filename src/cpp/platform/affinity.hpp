// CPU affinity masks: reading those of a thread or the process, and applying them.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include <vector>

namespace pytbbobs {

class Affinity {
  public:
    Affinity() = default;
    explicit Affinity(const std::vector<int>& cpus);
    // Zero names the calling thread.
    static Affinity of_thread(pid_t thread = 0);
    // Read once, at the first call, which has to come before anything is pinned.
    static const Affinity& of_process();

    // As of_thread(), but into this mask's own memory.
    void read(pid_t thread = 0);
    void apply(pid_t thread = 0) const { sched_setaffinity(thread, bytes(), sets_.data()); }
    std::vector<int> cpus() const;

  private:
    std::size_t bytes() const { return sets_.size() * sizeof(cpu_set_t); }

    std::vector<cpu_set_t> sets_; // one holds 1,024 CPUs
};

} // namespace pytbbobs
