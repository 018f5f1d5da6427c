// Tells a blocked thread, or an event loop, that something guarded by a lock has changed.
//
// The waiting side reads `notifications`, looks under the lock, and arms the notifier there. The
// changing side disarms it under the lock, and calls notify() once it has let go.
#pragma once

#include "python/parker.hpp"

namespace pytbbobs {

struct Notifier {
    bool armed = false; // under the lock of whatever changes
    WaitList waiters;
    std::atomic<PyObject*> callback{nullptr}; // borrowed, and called once
    std::atomic<std::uint64_t> notifications{0};

    void notify() noexcept;
    // Blocks until `notifications` has moved on from `seen`. Raises on Ctrl-C and at exit.
    void wait(std::uint64_t seen);
};

} // namespace pytbbobs
