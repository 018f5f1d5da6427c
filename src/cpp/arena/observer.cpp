#include "arena/observer.hpp"

#include "arena/arena.hpp"
#include "python/interrupt.hpp"

namespace pytbbobs {

// Counting before the test means that await_hooks either sees this call or has prevented it.
template <class Hooks>
bool Observer::run_hooks(OccupiedSlot& slot, ObserverEntry& entry, Subscription::State latest,
                         Hooks hooks) {
    ++hooks_running_;
    bool allowed = entry.subscription->state.load() <= latest;
    if (allowed) {
        Frame frame(Frame::Kind::hook, no_isolation);
        frame.entry = &entry;
        if (slot.own_mode)
            slot.own_mode->exchange();
        auto before = FloatingPointMode::current();
        hooks();
        if (auto after = FloatingPointMode::current(); after != before) {
            slot.outer_mode = slot.outer_mode.value_or(before);
            bool is_arenas = after == slot.observer->floating_point_mode.load();
            slot.own_mode = is_arenas ? std::nullopt : std::optional(after);
        }
    }
    --hooks_running_;
    return allowed;
}

void Subscription::enter(std::shared_ptr<Subscription> subscription, OccupiedSlot& slot) noexcept {
    Subscription& self = *subscription;
    Observer& observer = *self.observer;
    ObserverEntry entry{std::move(subscription)};
    ++self.open_entries;
    bool entered = observer.run_hooks(slot, entry, State::on, [&] {
        if (!std::exchange(slot.mask_saved, true))
            slot.mask.read();
        if (observer.wants_first_entry_ && observer.is_first_entry())
            observer.on_first_entry(slot.is_worker);
        if (!entry.interrupted)
            observer.on_scheduler_entry(slot.is_worker);
    });
    if (entered)
        slot.open_entries.push_back(std::move(entry));
    else
        --self.open_entries;
    observer.changes.wake();
}

void Subscription::leave(OccupiedSlot& slot, ObserverEntry& entry) noexcept {
    // An entry hook cut short by Ctrl-C has not saved what its exit hook would read.
    bool exited = !entry.interrupted && observer->run_hooks(slot, entry, State::closing, [&] {
        observer->on_scheduler_exit(slot.is_worker);
    });
    if (!exited || entry.failed)
        slot.restore_on_leaving = true;
    // A dedicated thread may never leave.
    if (entry.interrupted || (!exited && observer->unpins_when_disabled()) ||
        (dedicated && slot.restore_on_leaving))
        slot.restore_early = true;
    if (entry.owner)
        if (Attached python; python)
            Ref::steal(entry.owner);
    --open_entries;
    observer->changes.wake();
}

bool Observer::is_first_entry() {
    // Thread ids are reused; these are not.
    static std::atomic<std::uint64_t> last_id{0};
    thread_local const std::uint64_t thread_id = ++last_id;
    std::lock_guard lock(mutex_);
    return threads_seen_.insert(thread_id).second;
}

bool Observer::enable(Arena& arena) {
    if (is_enabled())
        return false;
    disable();
    auto subscription = arena.observer().subscribe(shared_from_this());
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
    ArenaObserver::subscriptions_changed();
    on_disabled();
    subscription->wake_idle_threads();
    changes.wake();
}

bool Observer::is_enabled() {
    std::shared_ptr<Subscription> subscription;
    std::lock_guard lock(mutex_);
    subscription = subscription_.lock();
    return subscription && subscription->state == Subscription::State::on;
}

} // namespace pytbbobs
