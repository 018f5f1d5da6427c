#include "scheduler/watch.hpp"

#include "runtime/lifecycle.hpp"
#include "scheduler/observer.hpp"
#include "trace/recorder.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

struct Retired {
    std::mutex mutex;
    std::vector<Watch*> watches;
    std::size_t next_sweep_at = 0;
};
Retired& retired = *new Retired;

// Hooks can change the list, so a visit is taken out before it is ended.
template <class Matches> std::optional<Visit> take_visit(Stay& stay, Matches matches) {
    auto found = std::find_if(stay.visits.rbegin(), stay.visits.rend(), matches);
    if (found == stay.visits.rend())
        return std::nullopt;
    Visit visit = std::move(*found);
    stay.visits.erase(std::next(found).base());
    return visit;
}

} // namespace

Watch::Watch(tbb::task_arena& arena, bool constrained, bool pinned)
    : task_scheduler_observer(arena), id(trace::new_id()), constrained(constrained),
      pinned(pinned) {}

Watch::~Watch() { Ref::steal(weak_arena); }

void Watch::retire() noexcept {
    {
        std::lock_guard lock(mutex_);
        for (auto& subscription : subscriptions_)
            subscription->stop_entries();
    }
    std::lock_guard lock(retired.mutex);
    retired.watches.push_back(this);
}

void Watch::delete_retired() {
    std::vector<std::unique_ptr<Watch>> dead;
    std::lock_guard lock(retired.mutex);
    if (retired.watches.size() < retired.next_sweep_at)
        return;
    // oneTBB detaches an arena's observers as it frees the arena.
    std::erase_if(retired.watches,
                  [&](Watch* watch) { return !watch->is_observing() && dead.emplace_back(watch); });
    retired.next_sweep_at = 2 * retired.watches.size();
}

std::shared_ptr<Subscription> Watch::subscribe(std::shared_ptr<Observer> observer) {
    std::vector<std::shared_ptr<Subscription>> ended;
    std::lock_guard lock(mutex_);
    std::erase_if(subscriptions_, [&](const auto& subscription) {
        return subscription->is_off() && ended.emplace_back(subscription);
    });
    auto subscription = std::make_shared<Subscription>(std::move(observer), last_serial_ + 1);
    subscriptions_.push_back(subscription);
    ++last_serial_;
    subscriptions_changed();
    return subscription;
}

std::shared_ptr<Subscription> Watch::subscription_after(std::uint64_t serial) {
    std::lock_guard lock(mutex_);
    for (auto& subscription : subscriptions_)
        if (subscription->serial > serial)
            return subscription;
    return nullptr;
}

void Watch::update(Stay& stay) noexcept {
    if (stay.in_hooks || stopped())
        return;
    stay.epoch = epoch_.load();
    stay.in_hooks = true;
    auto is_off = [](const Visit& visit) { return visit.subscription->is_off(); };
    while (auto visit = take_visit(stay, is_off))
        visit->subscription->leave(stay, *visit);
    if (stay.restore_early && stay.visits.empty()) {
        stay.mask.apply();
        stay.restore_early = false;
    }
    // Stopping at today's newest ends the loop even if hooks keep enabling observers.
    for (std::uint64_t newest = stay.watch->last_serial_; stay.last_subscription < newest;) {
        auto subscription = stay.watch->subscription_after(stay.last_subscription);
        if (!subscription)
            break;
        stay.last_subscription = subscription->serial;
        Subscription::enter(std::move(subscription), stay);
    }
    stay.in_hooks = false;
}

void Watch::end_visits(Seat& seat, const Subscription& subscription) noexcept {
    auto is_ours = [&](const Visit& visit) { return visit.subscription.get() == &subscription; };
    for (Stay* stay = seat.stay; stay; stay = stay->outer) {
        auto visit = take_visit(*stay, is_ours);
        if (!visit)
            continue;
        bool nested = stay != seat.stay;
        Affinity inner = nested ? Affinity::of_thread() : Affinity();
        bool was_in_hooks = std::exchange(stay->in_hooks, true);
        visit->subscription->leave(*stay, *visit);
        stay->in_hooks = was_in_hooks;
        if (nested) {
            // The hook restored the mask of an outer arena, which has to wait its turn.
            inner.apply();
            stay->restore_on_leaving = stay->restore_early = true;
        }
    }
}

void Watch::on_scheduler_entry(bool is_worker) {
    Stay& stay = Seat::here().push_stay(*this, is_worker);
    ++inside_;
    if (!on_main_thread())
        set_threads_started(true);
    trace::record_instant(trace::Kind::entry, 0, id, is_worker);
    update(stay);
    // oneTBB has marked a joining worker as idle, and asserts against it if a hook has given it a
    // task. A wait for nothing clears the mark.
    if (is_worker && stay.mask_saved) {
        tbb::detail::d1::wait_context nothing(0);
        tbb::detail::d1::wait(nothing, task_context());
    }
}

void Watch::on_scheduler_exit(bool) {
    Seat& seat = Seat::here();
    Stay& stay = *seat.stay;
    Watch& watch = *stay.watch;
    if (stay.mask_saved && !stopped()) {
        // On a pinned arena oneTBB has already put the outer mask back, and a hook that restores
        // what it saw on entry would pin the thread again.
        if (watch.pinned) {
            stay.mask = Affinity::of_thread();
            stay.restore_on_leaving = true;
        }
        stay.in_hooks = true;
        while (auto visit = take_visit(stay, [](const Visit&) { return true; }))
            visit->subscription->leave(stay, *visit);
        if (stay.restore_on_leaving)
            stay.mask.apply();
    }
    trace::record_instant(trace::Kind::exit, 0, watch.id, stay.is_worker);
    seat.pop_stay();
    --watch.inside_;
    if (!forked())
        watch.vacancies.wake();
}

} // namespace pytbbobs
