// Time: a clock cheap enough to read after every body, deadlines, and the pause of a spin loop.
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

// One turn of a spin. Pausing leaves a shared core to its other thread; yielding, a shared CPU.
inline void spin_pause() noexcept {
#if defined(__x86_64__)
    for (int turn = 0; turn < 64; ++turn)
        _mm_pause();
#endif
    std::this_thread::yield();
}

// Measured over the life of the process, so it sharpens with time.
double seconds_per_tick() noexcept;

// Rough; for thresholds only.
extern const Ticks microsecond;

// The time `seconds` from now, held below the clock's overflow.
Clock::time_point after(double seconds) noexcept;

// Empty for a wait that has none.
using Deadline = std::optional<Clock::time_point>;
inline Deadline deadline_from(std::optional<double> timeout) noexcept {
    return timeout ? Deadline(after(*timeout)) : std::nullopt;
}
inline bool passed(Deadline deadline) { return deadline && Clock::now() >= *deadline; }

} // namespace pytbbobs
