#include "python/parker.hpp"

#include "platform/thread.hpp"
#include "python/lifecycle.hpp"

#include <pthread.h>

#include <algorithm>
#include <thread>

namespace pytbbobs {
namespace {

constexpr auto period = std::chrono::milliseconds(100);

struct Registry {
    std::mutex mutex; // guards the rest
    std::vector<Parker*> waiters;
    bool timer_running = false;
    Clock::time_point timer_wakes_at;
    std::condition_variable alarm_set;
};
// Never destroyed: threads left behind at exit still use it.
Registry& registry = *new Registry;

// The timer thread is lost in a fork, perhaps while it held the lock.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { new (&registry) Registry; });

thread_local Parker* innermost_parker = nullptr;

} // namespace

Parker::Parker(bool periodic) : periodic_(periodic || on_main_thread()), outer_(innermost_parker) {
    std::lock_guard lock(registry.mutex);
    registry.waiters.push_back(this);
    innermost_parker = this;
}

Parker::~Parker() {
    innermost_parker = outer_;
    if (forked())
        return;
    std::lock_guard lock(registry.mutex);
    std::erase(registry.waiters, this);
}

void Parker::use_timer() {
    if (!periodic_ || uses_timer_)
        return;
    std::lock_guard lock(registry.mutex);
    uses_timer_ = true;
    start_timer();
}

void Parker::set_alarm(Clock::time_point time) {
    std::lock_guard lock(registry.mutex);
    alarm_ = time;
    start_timer();
    if (!registry.timer_running)
        wake();
    else if (time < registry.timer_wakes_at)
        registry.alarm_set.notify_one();
}

// oneTBB's wait has no timeout, so only another thread can end it. If the OS refuses that thread,
// a periodic wait still ends with its work.
void Parker::start_timer() {
    if (!registry.timer_running)
        registry.timer_running = start_housekeeping_thread("tbb timer", run_timer);
}

void Parker::run_timer() {
    std::unique_lock lock(registry.mutex);
    for (auto next_tick = Clock::now() + period;;) {
        bool ticks = passed(next_tick), is_needed = !ticks;
        registry.timer_wakes_at = next_tick = ticks ? Clock::now() + period : next_tick;
        for (Parker* parker : registry.waiters) {
            bool rings = passed(parker->alarm_);
            if (rings || (ticks && parker->uses_timer_))
                parker->wake();
            if (rings)
                parker->alarm_.reset();
            if (parker->alarm_)
                registry.timer_wakes_at = std::min(registry.timer_wakes_at, *parker->alarm_);
            is_needed |= parker->uses_timer_ || parker->alarm_;
        }
        if (!(registry.timer_running = is_needed))
            return;
        registry.alarm_set.wait_until(lock, registry.timer_wakes_at);
    }
}

[[gnu::noinline]] void Parker::wake() noexcept {
    std::lock_guard lock(mutex_);
    if (woken_.exchange(true))
        return;
    if (std::exchange(latched_, false))
        latch_.open();
    changed_.notify_one();
}

void Parker::rearm() noexcept {
    std::lock_guard lock(mutex_);
    woken_ = false;
}

void Parker::spin(Ticks limit) const noexcept {
    spin_until(limit, [this] { return woken(); });
}

void Parker::sleep(Deadline deadline) noexcept {
    if (periodic_)
        deadline = std::min(deadline.value_or(Clock::time_point::max()), Clock::now() + period);
    {
        std::unique_lock lock(mutex_);
        auto is_woken = [this] { return woken(); };
        if (deadline)
            changed_.wait_until(lock, *deadline, is_woken);
        else
            changed_.wait(lock, is_woken);
    }
    rearm();
}

void Parker::run_tasks() noexcept {
    use_timer();
    std::unique_lock lock(mutex_);
    if (!woken()) {
        latched_ = true;
        latch_.close();
        lock.unlock();
        latch_.run_tasks_until_open();
        lock.lock();
    }
    woken_ = false;
}

Parker* Parker::innermost() noexcept { return innermost_parker; }

void Parker::wake_this_thread() noexcept {
    if (innermost_parker)
        innermost_parker->wake();
}

void Parker::wake_all() noexcept {
    std::lock_guard lock(registry.mutex);
    for (Parker* parker : registry.waiters)
        parker->wake();
}

WaitList::Entry::Entry(WaitList& list, Parker& parker) : list_(list), parker_(parker) {
    std::lock_guard lock(list.mutex_);
    list.waiters_.push_back(&parker);
    ++list.size_;
}

WaitList::Entry::~Entry() {
    if (forked())
        return;
    std::lock_guard lock(list_.mutex_);
    std::erase(list_.waiters_, &parker_);
    --list_.size_;
}

[[gnu::noinline]] void WaitList::wake() noexcept {
    if (empty())
        return;
    std::lock_guard lock(mutex_);
    for (Parker* parker : waiters_)
        parker->wake();
}

} // namespace pytbbobs
