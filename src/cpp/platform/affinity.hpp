// CPU affinity masks: reading those of a thread or the process, and applying them.
#pragma once

#include <pthread.h>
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
    // The CPUs that any of the process's threads may use now.
    static Affinity of_all_threads();

    // As of_thread(), but into this mask's own memory.
    void read(pid_t thread = 0);
    void apply(pid_t thread = 0) const { sched_setaffinity(thread, bytes(), sets_.data()); }
    void apply_to(pthread_t thread) const { pthread_setaffinity_np(thread, bytes(), sets_.data()); }
    std::vector<int> cpus() const;
    bool empty() const { return sets_.empty(); }

  private:
    std::size_t bytes() const { return sets_.size() * sizeof(cpu_set_t); }

    std::vector<cpu_set_t> sets_; // one holds 1,024 CPUs
};

} // namespace pytbbobs
