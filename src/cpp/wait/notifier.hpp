// Tells a blocked thread, or an event loop, that something guarded by a lock has changed.
//
// The waiting side reads `notifications`, and arms the notifier before or while it looks under the
// lock. The changing side calls notify_if_armed() once it has let go.
#pragma once

#include "python/parker.hpp"

namespace pytbbobs {

struct Notifier {
    std::atomic<bool> armed{false};
    WaitList waiters;
    std::atomic<PyObject*> callback{nullptr}; // borrowed, and called once
    std::atomic<std::uint64_t> notifications{0};
    std::atomic<int> notified_from{-1}; // a CPU
    std::atomic<unsigned> waits_on_that_cpu{0};

    void notify() noexcept;
    void notify_if_armed() noexcept {
        if (armed.load() && armed.exchange(false))
            notify();
    }
    // Blocks until `notifications` has moved on from `seen`. False at the timeout. Raises on Ctrl-C
    // and at exit.
    bool wait(std::uint64_t seen, std::optional<double> timeout = std::nullopt);
    // As wait(), without spinning first.
    bool sleep(std::uint64_t seen, Deadline deadline);
};

} // namespace pytbbobs
