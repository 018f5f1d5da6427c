#include "wait/notifier.hpp"

#include "wait/condition.hpp"

namespace pytbbobs {

void Notifier::notify() noexcept {
    ++notifications;
    waiters.wake();
    if (PyObject* function = callback.exchange(nullptr))
        if (Attached python; python && !call(function))
            report(take_exception(), function);
}

[[gnu::noinline]] void Notifier::wait(std::uint64_t seen) {
    await_condition(waiters, std::nullopt, [&] { return notifications != seen; });
}

} // namespace pytbbobs
