// The two ways in which the library stops for good: interpreter exit, and fork.
#pragma once

#include <atomic>

namespace pytbbobs {

enum class Phase { running, exiting, forked };
extern std::atomic<Phase> phase;

inline bool stopped() noexcept { return phase.load() != Phase::running; }
inline bool forked() noexcept { return phase.load() == Phase::forked; }

// Raises once stopped. At exit, threads other than the main one get SystemExit, which ends them
// without a traceback.
[[noreturn]] void raise_stopped();
inline void require_running() {
    if (stopped())
        raise_stopped();
}

void init_lifecycle(unsigned long main_thread);
bool on_main_thread() noexcept;

// While set, other threads may hold the scheduler's locks, so a forked child must not use it.
void set_threads_started(bool started) noexcept;

// Stops the library, and gives threads that are inside Python two seconds to come out.
void stop_for_exit();

} // namespace pytbbobs
