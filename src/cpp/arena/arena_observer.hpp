// The one observer that oneTBB calls for each arena. It tracks who holds the slots, and relays
// entries and exits to the arena's other observers.
//
// Relaying is what makes those safe. Attached directly, an observer hangs if it is disabled from
// its own hook, re-enters if it enables another, and gets its exit in the order of the entries,
// which leaves threads pinned.
#pragma once

#include "runtime/waiter.hpp"
#include "scheduler/seat.hpp"

#include <oneapi/tbb/task_scheduler_observer.h>

namespace pytbbobs {

class Observer;

class Watch final : public tbb::task_scheduler_observer {
  public:
    Watch(tbb::task_arena& arena, bool constrained, bool pinned);
    ~Watch() override;

    // Hands the watch over for deletion once the last thread has left the arena.
    void retire() noexcept;
    // Needs an attached thread.
    static void delete_retired();

    std::shared_ptr<Subscription> subscribe(std::shared_ptr<Observer> observer);

    // Applies to this thread's current stay what has been enabled or disabled since it entered.
    // Called before each body, so that none runs on a thread that has not had its entry.
    static void catch_up(Seat& seat) noexcept {
        if (seat.stay && seat.stay->epoch != epoch_.load(std::memory_order_acquire))
            update(*seat.stay);
    }
    static void subscriptions_changed() noexcept { ++epoch_; }
    // Gives this thread its exits from `subscription` without leaving the arena.
    static void end_visits(Seat& seat, const Subscription& subscription) noexcept;

    int threads_inside() const { return inside_.load(); }

    const std::uint32_t id;
    const bool constrained;
    const bool pinned; // oneTBB skips the binding for a constraint that excludes nothing
    WaitList vacancies;
    PyObject* weak_arena = nullptr; // the arena's Python object

  private:
    void on_scheduler_entry(bool is_worker) override;
    void on_scheduler_exit(bool is_worker) override;
    static void update(Stay& stay) noexcept;
    std::shared_ptr<Subscription> subscription_after(std::uint64_t serial);

    static inline std::atomic<std::uint64_t> epoch_{1};
    std::atomic<int> inside_{0};
    tbb::spin_mutex mutex_;
    std::vector<std::shared_ptr<Subscription>> subscriptions_;
    std::atomic<std::uint64_t> last_serial_{0};
};

} // namespace pytbbobs
