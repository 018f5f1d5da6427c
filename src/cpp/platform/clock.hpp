// A clock cheap enough to read after every body.
#pragma once

#include <chrono>
#include <cstdint>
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
inline void relax() noexcept {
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

} // namespace pytbbobs
