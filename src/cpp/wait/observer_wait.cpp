#include "wait/observer_wait.hpp"

#include "wait/condition.hpp"

namespace pytbbobs {

bool await_exits(Observer& observer, std::optional<double> timeout) {
    auto subscription = observer.stop_entries();
    if (!subscription)
        return true;
    subscription->exits_awaited = true;
    subscription->wake_idle_threads();
    ThreadContext& thread = ThreadContext::here();
    ArenaObserver::exit_early(thread, *subscription);
    raise_pending_interrupt();
    if (!thread.in_hook())
        await_condition(observer.changes, deadline_from(timeout),
                        [&] { return subscription->open_entries == 0 || subscription->is_off(); });
    return subscription->open_entries == 0;
}

void await_hooks(Observer& observer) {
    if (!ThreadContext::here().in_hook())
        await_condition(observer.changes, std::nullopt,
                        [&] { return !observer.has_running_hooks(); });
}

} // namespace pytbbobs
