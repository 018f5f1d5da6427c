#include "scheduler/observer.hpp"

#include "runtime/interrupt.hpp"
#include "scheduler/arena.hpp"

namespace pytbbobs {

// Counting before the test means that await_hooks either sees this call or has prevented it.
template <class Hooks>
bool Observer::run_hooks(Visit& visit, Subscription::State latest, Hooks hooks) {
    ++hooks_running_;
    bool allowed = visit.subscription->state.load() <= latest;
    if (allowed) {
        Frame frame(Frame::Kind::hook, no_region);
        frame.visit = &visit;
        hooks();
    }
    --hooks_running_;
    return allowed;
}

void Subscription::enter(std::shared_ptr<Subscription> subscription, Stay& stay) noexcept {
    Subscription& self = *subscription;
    Observer& observer = *self.observer;
    Visit visit{std::move(subscription)};
    ++self.visits;
    bool entered = observer.run_hooks(visit, State::on, [&] {
        if (!std::exchange(stay.mask_saved, true))
            stay.mask = Affinity::of_thread();
        if (observer.wants_first_entry_ && observer.is_first_entry())
            observer.on_first_entry(stay.is_worker);
        if (!visit.interrupted)
            observer.on_scheduler_entry(stay.is_worker);
    });
    if (entered)
        stay.visits.push_back(std::move(visit));
    else
        --self.visits;
    observer.changes_.wake();
}

void Subscription::leave(Stay& stay, Visit& visit) noexcept {
    // An entry hook cut short by Ctrl-C has not saved what its exit hook would read.
    bool exited = !visit.interrupted && observer->run_hooks(visit, State::closing, [&] {
        observer->on_scheduler_exit(stay.is_worker);
    });
    if (!exited || visit.failed)
        stay.restore_on_leaving = true;
    if (visit.interrupted || (!exited && observer->unpins_when_disabled()))
        stay.restore_early = true;
    if (visit.owner)
        if (Attached python; python)
            Ref::steal(visit.owner);
    --visits;
    observer->changes_.wake();
}

bool Observer::is_first_entry() {
    // Thread ids are reused; these are not.
    static std::atomic<std::uint64_t> threads{0};
    thread_local const std::uint64_t thread = ++threads;
    std::lock_guard lock(mutex_);
    return threads_seen_.insert(thread).second;
}

bool Observer::enable(Arena& arena) {
    if (is_enabled())
        return false;
    disable();
    auto subscription = arena.watch().subscribe(shared_from_this());
    std::lock_guard lock(mutex_);
    subscription_ = subscription;
    return true;
}

std::shared_ptr<Subscription> Observer::stop_entries() {
    std::lock_guard lock(mutex_);
    auto subscription = subscription_.lock();
    if (subscription)
        subscription->stop_entries();
    return subscription;
}

void Observer::disable() {
    auto subscription = stop_entries();
    if (!subscription || subscription->is_off())
        return;
    subscription->state = Subscription::State::off;
    Watch::subscriptions_changed();
    on_disabled();
    changes_.wake();
}

bool Observer::is_enabled() {
    std::shared_ptr<Subscription> subscription;
    std::lock_guard lock(mutex_);
    subscription = subscription_.lock();
    return subscription && subscription->state == Subscription::State::on;
}

bool Observer::await_exits(std::optional<double> timeout) {
    auto subscription = stop_entries();
    if (!subscription)
        return true;
    Seat& seat = Seat::here();
    Watch::end_visits(seat, *subscription);
    raise_pending_interrupt();
    if (!seat.in_hook())
        await_condition(changes_, deadline_from(timeout),
                        [&] { return subscription->visits == 0 || subscription->is_off(); });
    return subscription->visits == 0;
}

void Observer::await_hooks() {
    if (!Seat::here().in_hook())
        await_condition(changes_, std::nullopt, [this] { return hooks_running_ == 0; });
}

} // namespace pytbbobs
