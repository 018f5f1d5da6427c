#include "wait/notifier.hpp"

#include "wait/condition.hpp"

#include <sched.h>

namespace pytbbobs {

[[gnu::noinline]] void Notifier::notify() noexcept {
    notified_from.store(sched_getcpu(), std::memory_order_relaxed);
    ++notifications;
    waiters.wake();
    if (PyObject* function = callback.exchange(nullptr))
        if (Attached python; python && !call(function))
            report(take_exception(), function);
}

[[gnu::noinline]] bool Notifier::wait(std::uint64_t seen, std::optional<double> timeout) {
    Deadline deadline = deadline_from(timeout);
    if (notified_from.load(std::memory_order_relaxed) == sched_getcpu()) {
        // Two threads that only yield to each other stay on one CPU. The OS looks for an idle one
        // when a thread has slept.
        if (waits_on_that_cpu++ % 32 == 0)
            return sleep(seen, deadline);
        require_running();
        Detached detached;
        std::this_thread::yield();
    }
    return await_condition(waiters, deadline, [&] { return notifications != seen; });
}

[[gnu::noinline]] bool Notifier::sleep(std::uint64_t seen, Deadline deadline) {
    return await_condition(waiters, deadline, [&] { return notifications != seen; }, 0);
}

} // namespace pytbbobs
