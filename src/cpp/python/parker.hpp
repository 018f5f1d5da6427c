// One thread's wait, which others can end early: for a signal, an interrupt or exit.
#pragma once

#include "runtime/clock.hpp"
#include "runtime/object.hpp"

#include <oneapi/tbb/task_group.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

namespace pytbbobs {

using Deadline = std::optional<Clock::time_point>;
Deadline deadline_from(std::optional<double> timeout) noexcept;
inline bool passed(Deadline deadline) { return deadline && Clock::now() >= *deadline; }

// The context of every task of ours. It is never cancelled: oneTBB's cancellation spreads to
// unrelated work, and skips tasks that have references to give back.
tbb::task_group_context& task_context();

// A wake-up is remembered until the next return from sleep() or run_tasks(), so a caller tests
// its condition and then blocks, with no lock between the two.
class Waiter {
  public:
    // The main thread's waits are always woken every tick, to look for signals.
    explicit Waiter(bool ticked = false);
    ~Waiter();
    Waiter(const Waiter&) = delete;

    void wake() noexcept;
    bool woken() const noexcept { return woken_.load(std::memory_order_acquire); }

    void rearm() noexcept;

    // These block, so the thread is detached.
    void spin(Ticks limit) const noexcept;
    void sleep(Deadline deadline) noexcept;
    void run_tasks() noexcept;

    static Waiter* innermost() noexcept;
    static void wake_this_thread() noexcept;
    static void wake_all() noexcept;

  private:
    static void tick_while_needed();

    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<bool> woken_{false};
    tbb::detail::d1::wait_context latch_{0};
    bool latched_ = false; // only while the thread is in run_tasks()
    bool ticked_;
    Waiter* outer_;
};

// The waiters for one condition.
class WaitList {
  public:
    class Entry {
      public:
        Entry(WaitList& list, Waiter& waiter);
        ~Entry();
        Entry(const Entry&) = delete;

      private:
        WaitList& list_;
        Waiter& waiter_;
    };
    void wake() noexcept;
    bool empty() const { return size_.load() == 0; }

  private:
    std::mutex mutex_;
    std::vector<Waiter*> waiters_;
    std::atomic<int> size_{0};
};

} // namespace pytbbobs
