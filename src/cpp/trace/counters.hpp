// One node's statistics. They are exact, and can be read while the graph runs.
#pragma once

#include <atomic>
#include <cstdint>

namespace pytbbobs {

class Counter {
  public:
    std::int64_t get() const { return value_.load(std::memory_order_relaxed); }
    void set(std::int64_t value) { value_.store(value, std::memory_order_relaxed); }
    std::int64_t add(std::int64_t step) { return value_.fetch_add(step) + step; }
    // For writers that share a lock: no atomic read-modify-write.
    void add_locked(std::int64_t step) { set(get() + step); }
    void raise_to(std::int64_t value) {
        for (auto seen = get(); seen < value && !value_.compare_exchange_weak(seen, value);) {
        }
    }

  private:
    std::atomic<std::int64_t> value_{0};
};

struct Counters {
    Counter calls, failures, dropped, queued, max_queued, busy_ticks;
};

} // namespace pytbbobs
