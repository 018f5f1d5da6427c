#include "wait/notifier.hpp"

#include "wait/condition.hpp"

namespace pytbbobs {

[[gnu::noinline]] void Notifier::notify() noexcept {
    ++notifications;
    waiters.wake();
    if (PyObject* function = callback.exchange(nullptr))
        if (Attached python; python && !call(function))
            report(take_exception(), function);
}

[[gnu::noinline]] void Notifier::wait(std::uint64_t seen) {
    await_condition(waiters, std::nullopt, [&] { return notifications != seen; });
}

[[gnu::noinline]] bool Notifier::sleep(std::uint64_t seen, Deadline deadline) {
    return await_condition(waiters, deadline, [&] { return notifications != seen; }, 0);
}

} // namespace pytbbobs
