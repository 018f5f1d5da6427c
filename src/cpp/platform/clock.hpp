// Time: a clock cheap enough to read after every body, deadlines, and spinning.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>

#if defined(__x86_64__)
#include <x86intrin.h>
#endif

namespace pytbbobs {

using Ticks = std::int64_t;
using Clock = std::chrono::steady_clock;

inline Ticks ticks() noexcept {
#if defined(__x86_64__)
    return static_cast<Ticks>(__rdtsc());
#else
    return Clock::now().time_since_epoch().count();
#endif
}

// Measured over the life of the process, so it sharpens with time.
double seconds_per_tick() noexcept;

// Rough; for thresholds only.
extern const Ticks microsecond;

// False if `limit` went by first. Pausing leaves a shared core to its other thread. After the first
// few microseconds it also yields, which leaves it a shared CPU.
template <class Ready> bool spin_until(Ticks limit, Ready ready) noexcept {
    for (Ticks start = ticks(); !ready();) {
        Ticks spent = ticks() - start;
        if (spent > limit)
            return false;
        bool yields = spent > 4 * microsecond;
#if defined(__x86_64__)
        for (int turn = 0; turn < (yields ? 16 : 1); ++turn)
            _mm_pause();
#endif
        if (yields)
            std::this_thread::yield();
    }
    return true;
}

// The time `seconds` from now, held below the clock's overflow.
Clock::time_point after(double seconds) noexcept;

// Empty for a wait that has none.
using Deadline = std::optional<Clock::time_point>;
inline Deadline deadline_from(std::optional<double> timeout) noexcept {
    return timeout ? Deadline(after(*timeout)) : std::nullopt;
}
inline bool passed(Deadline deadline) { return deadline && Clock::now() >= *deadline; }

} // namespace pytbbobs
