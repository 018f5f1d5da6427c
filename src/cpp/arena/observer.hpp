// Observers that can be enabled, disabled and closed from anywhere, hooks included.
#pragma once

#include "arena/arena_observer.hpp"

#include <unordered_set>

namespace pytbbobs {

class Arena;

// One period during which an observer is enabled.
struct Subscription {
    enum class State { on, closing, off };

    Subscription(std::shared_ptr<Observer> observer, std::uint64_t serial, bool dedicated)
        : observer(std::move(observer)), serial(serial), dedicated(dedicated) {}

    static void enter(std::shared_ptr<Subscription> subscription, OccupiedSlot& slot) noexcept;
    void leave(OccupiedSlot& slot, ObserverEntry& entry) noexcept;
    void stop_entries() noexcept {
        State expected = State::on;
        state.compare_exchange_strong(expected, State::closing);
    }
    // A dedicated arena's idle threads have to be woken to notice a change.
    void wake_idle_threads() const {
        if (dedicated && open_entries > 0)
            Parker::wake_all();
    }
    bool is_off() const { return state.load() == State::off; }

    const std::shared_ptr<Observer> observer;
    const std::uint64_t serial;
    const bool dedicated;
    std::atomic<State> state{State::on};
    std::atomic<bool> exits_awaited{false};
    std::atomic<int> open_entries{0};
};

// The ArenaObserver calls the hooks. The base class's own observe() is never used.
class Observer : public tbb::task_scheduler_observer,
                 public std::enable_shared_from_this<Observer> {
  public:
    virtual void on_first_entry(bool /*is_worker*/) {}

    // None of these three blocks or calls a hook. False if the observer was already enabled.
    bool enable(Arena& arena);
    std::shared_ptr<Subscription> stop_entries();
    void disable();

    bool is_enabled();
    bool has_running_hooks() const { return hooks_running_ > 0; }

    // Woken after each hook, and when the observer is disabled.
    WaitList changes;

  protected:
    virtual void on_disabled() {}
    virtual bool unpins_when_disabled() const { return false; }
    std::atomic<bool> wants_first_entry_{false};

  private:
    friend struct Subscription;
    bool is_first_entry();
    template <class Hooks>
    bool run_hooks(OccupiedSlot& slot, ObserverEntry& entry, Subscription::State latest,
                   Hooks hooks);

    tbb::spin_mutex mutex_; // guards the next two
    std::weak_ptr<Subscription> subscription_;
    std::unordered_set<std::uint64_t> threads_seen_;
    std::atomic<int> hooks_running_{0};
};

} // namespace pytbbobs
