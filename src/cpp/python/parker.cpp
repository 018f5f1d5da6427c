#include "runtime/waiter.hpp"

#include "runtime/affinity.hpp"
#include "runtime/lifecycle.hpp"

#include <pthread.h>

#include <algorithm>
#include <thread>

namespace pytbbobs {
namespace {

constexpr auto tick = std::chrono::milliseconds(100);

struct Registry {
    std::mutex mutex;
    std::vector<Waiter*> waiters;
    bool ticking = false;
};
// Never destroyed: threads left behind at exit still use it.
Registry& registry = *new Registry;

// The ticker is lost in a fork, perhaps while it held the lock.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { new (&registry) Registry; });

thread_local Waiter* innermost_waiter = nullptr;

} // namespace

Deadline deadline_from(std::optional<double> timeout) noexcept {
    return timeout ? Deadline(after(*timeout)) : std::nullopt;
}

tbb::task_group_context& task_context() {
    static auto& context = *new tbb::task_group_context(tbb::task_group_context::isolated);
    return context;
}

Waiter::Waiter(bool ticked) : ticked_(ticked || on_main_thread()), outer_(innermost_waiter) {
    std::lock_guard lock(registry.mutex);
    if (ticked_ && !registry.ticking) {
        std::thread(tick_while_needed).detach();
        registry.ticking = true;
    }
    registry.waiters.push_back(this);
    innermost_waiter = this;
}

Waiter::~Waiter() {
    innermost_waiter = outer_;
    if (forked())
        return;
    std::lock_guard lock(registry.mutex);
    std::erase(registry.waiters, this);
}

// oneTBB's wait has no timeout, so only another thread can end it.
void Waiter::tick_while_needed() {
    Affinity::of_process().apply(); // its creator may be pinned
    for (;;) {
        std::this_thread::sleep_for(tick);
        std::lock_guard lock(registry.mutex);
        registry.ticking = false;
        for (Waiter* waiter : registry.waiters) {
            if (waiter->ticked_) {
                waiter->wake();
                registry.ticking = true;
            }
        }
        if (!registry.ticking)
            return;
    }
}

void Waiter::wake() noexcept {
    std::lock_guard lock(mutex_);
    if (woken_.exchange(true))
        return;
    if (std::exchange(latched_, false))
        latch_.release();
    changed_.notify_one();
}

void Waiter::rearm() noexcept {
    std::lock_guard lock(mutex_);
    woken_ = false;
}

void Waiter::spin(Ticks limit) const noexcept {
    for (Ticks end = ticks() + limit; !woken() && ticks() < end;)
        relax();
}

void Waiter::sleep(Deadline deadline) noexcept {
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

void Waiter::run_tasks() noexcept {
    std::unique_lock lock(mutex_);
    if (!woken()) {
        latched_ = true;
        latch_.reserve();
        lock.unlock();
        tbb::detail::d1::wait(latch_, task_context());
        lock.lock();
    }
    woken_ = false;
}

Waiter* Waiter::innermost() noexcept { return innermost_waiter; }

void Waiter::wake_this_thread() noexcept {
    if (innermost_waiter)
        innermost_waiter->wake();
}

void Waiter::wake_all() noexcept {
    std::lock_guard lock(registry.mutex);
    for (Waiter* waiter : registry.waiters)
        waiter->wake();
}

WaitList::Entry::Entry(WaitList& list, Waiter& waiter) : list_(list), waiter_(waiter) {
    std::lock_guard lock(list.mutex_);
    list.waiters_.push_back(&waiter);
    ++list.size_;
}

WaitList::Entry::~Entry() {
    if (forked())
        return;
    std::lock_guard lock(list_.mutex_);
    std::erase(list_.waiters_, &waiter_);
    --list_.size_;
}

void WaitList::wake() noexcept {
    if (empty())
        return;
    std::lock_guard lock(mutex_);
    for (Waiter* waiter : waiters_)
        waiter->wake();
}

} // namespace pytbbobs
